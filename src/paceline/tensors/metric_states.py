"""The states of torchmetrics metrics: taking them out, merging them and putting them back.

torchmetrics' own synchronisation takes several collectives for each state, and hangs where
processes hold different numbers of items. This applies the same rules to states already gathered.
It lives here because both metrics and checkpoints need it.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from paceline.tensors.sharded import PerProcess, inherited

Part: TypeAlias = dict[str, Any]  # What one process holds of one metric, as plain data.
Snapshot: TypeAlias = dict[str, Part | None]  # By the metric's path; None where it saw nothing.

# What a few metrics learn in `update`, outside their states.
_LEARNED = ("orig_dtype", "num_classes", "rmse_map", "_is_initialized", "_num_vals_seen")
_TAKEN_OVER = "_taken_over_"


class Resumable:
    """A `state_dict` of all that a torchmetrics metric has seen. Go on using the metric itself.

    The metric's own leaves that out. `Checkpoints` does this by itself for a metric that it is
    given, so only an object of yours that holds one needs it. It loads on any number of processes.
    """

    def __init__(self, metric: Any) -> None:
        if not holds_only_torchmetrics(metric):
            raise TypeError(
                f"Resumable takes a torchmetrics metric, not a {type(metric).__name__}. "
                "Hand Mean, Sum, Min and Max to Checkpoints as they are."
            )
        self._metric = metric

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "torchmetrics", "share": PerProcess(snapshot(self._metric))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore(self._metric, inherited(self._plan_load(state)["share"]))

    def _plan_load(self, saved: Any) -> dict[str, Any]:
        if not isinstance(saved, Mapping) or saved.get("kind") != "torchmetrics":
            raise _other_kind(self._metric, "It was not saved from a torchmetrics metric.")
        share = inherited(saved["share"])
        _parts_by_metric(self._metric, share)
        # Without the others' shares, which would be read only to be dropped.
        return {**saved, "share": PerProcess(None, share=share)}


def holds_only_torchmetrics(obj: object) -> bool:
    """Whether it is a metric, a collection, or one of torch's containers full of them."""
    if is_torchmetric(obj):
        return True
    children = list(obj.children()) if isinstance(obj, nn.ModuleDict | nn.ModuleList) else []
    return bool(children) and all(map(holds_only_torchmetrics, children))


def is_torchmetric(metric: object) -> bool:
    library = sys.modules.get("torchmetrics")  # Whoever holds one has imported it.
    return library is not None and isinstance(metric, library.Metric | library.MetricCollection)


def snapshot(root: Any) -> Snapshot:
    return {path: _part(metric) for path, metric in _members(root).items()}


def result_of(root: Any, snapshots: Sequence[Snapshot]) -> Any:
    """What `root` computes from all the snapshots. Its own states come back afterwards."""
    with contextlib.ExitStack() as stack:
        for metric, parts in _parts_by_metric(root, snapshots):
            stack.enter_context(_lent(metric))
            _fill(metric, parts)
            for name in _stacked(metric):
                if len(rows := _rows(parts, name)) > 1:
                    setattr(metric, name, torch.stack(rows).to(metric.device))
        return root.compute()


def restore(root: Any, snapshots: Sequence[Snapshot]) -> None:
    """Make `root` hold all the snapshots, ready for further updates."""
    found = _parts_by_metric(root, snapshots)
    for member in filter(is_torchmetric, root.modules()):
        member.reset()
    for metric, parts in found:
        _fill(metric, parts)
        if parts and "_is_initialized" in parts[0]["learned"]:  # It sized its states by the data.
            metric._defaults |= {n: torch.zeros_like(getattr(metric, n)) for n in _names(metric)}
        # Stacked states cannot be updated further, so the other rows wait in a state of their own.
        for name in _stacked(metric):
            if others := _rows(parts, name)[1:]:
                metric.add_state(_TAKEN_OVER + name, [], dist_reduce_fx=None)
                setattr(metric, _TAKEN_OVER + name, _placed(others, metric))


def _members(root: Any) -> dict[str, Any]:
    """`root` and the metrics that it wraps or collects."""
    metric_class = sys.modules["torchmetrics"].Metric
    return {path: each for path, each in root.named_modules() if isinstance(each, metric_class)}


def _names(metric: Any) -> list[str]:
    return [name for name in metric._defaults if not name.startswith(_TAKEN_OVER)]


def _stacked(metric: Any) -> list[str]:
    """The tensor states without a reduction, which `compute` takes as one row for each process."""
    unreduced = (name for name in _names(metric) if metric._reductions[name] is None)
    return [name for name in unreduced if isinstance(metric._defaults[name], Tensor)]


def _rows(parts: list[Part], name: str) -> list[Tensor]:
    states = [part["states"] for part in parts]
    return [row for each in states for row in (each[name], *each.get(_TAKEN_OVER + name, ()))]


def _part(metric: Any) -> Part | None:
    states = {name: getattr(metric, name) for name in metric._defaults}
    states |= {name: list(each) for name, each in states.items() if isinstance(each, list)}
    # The count does not tell alone: wrappers keep none, and FID keeps real features over a reset.
    untouched = (_is_default(states[name], default) for name, default in metric._defaults.items())
    if not metric._update_count and all(untouched):
        return None
    learned = {name: vars(metric)[name] for name in _LEARNED if name in vars(metric)}
    if "orig_dtype" in learned:
        learned["orig_dtype"] = str(learned["orig_dtype"]).removeprefix("torch.")
    return {"updates": metric._update_count, "states": states, "learned": learned}


def _is_default(state: Any, default: Any) -> bool:
    if isinstance(state, Tensor):
        return isinstance(default, Tensor) and torch.equal(state, default.to(state))
    return bool(state == default)


def _parts_by_metric(root: Any, snapshots: Sequence[Snapshot]) -> list[tuple[Any, list[Part]]]:
    members = _members(root)
    for other in snapshots:
        if other.keys() != members.keys():
            raise _other_kind(root, f"That has the parts {list(other)}, and this {list(members)}.")
        for path, part in other.items():
            if part and (misfit := _misfit(members[path], part["states"])):
                raise _other_kind(root, misfit)
    return [
        (metric, [part for other in snapshots if (part := other[path])])
        for path, metric in members.items()
    ]


def _misfit(metric: Any, states: Mapping[str, Any]) -> str | None:
    for name in _names(metric):
        if name not in states:
            return f"That has the states {list(states)}, and this {_names(metric)}."
        ours, theirs = metric._defaults[name], states[name]
        # A default of one element may grow by broadcasting; a larger one counts classes or bins.
        sized = isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.numel() > 1
        rule = getattr(metric._reductions[name], "__name__", None)
        if sized and rule == "dim_zero_sum" and ours.shape != theirs.shape:
            return f"That has {name} of shape {tuple(theirs.shape)}, and this {tuple(ours.shape)}."
    return None


def _other_kind(root: Any, how: str) -> ValueError:
    return ValueError(
        f"This {type(root).__name__} was given the states of another kind of metric. {how} "
        "Build the metric alike on every process, and in every run that resumes it."
    )


@contextlib.contextmanager
def _lent(metric: Any) -> Iterator[None]:
    names = [*metric._defaults, *_LEARNED, "_update_count", "_to_sync"]
    before = {name: vars(metric)[name] for name in names if name in vars(metric)}
    metric._to_sync, metric._computed = False, None
    try:
        yield
    finally:
        vars(metric).update(before, _computed=None)


def _fill(metric: Any, parts: list[Part]) -> None:
    if not parts:
        return
    updates = [part["updates"] for part in parts]
    metric._update_count = sum(updates)
    for name, value in parts[0]["learned"].items():
        if name == "orig_dtype":
            metric.orig_dtype = getattr(torch, value)
        elif name != "num_classes" or metric.num_classes is None:
            setattr(metric, name, _placed(value, metric))
    for name in _names(metric):
        states = [_placed(part["states"][name], metric) for part in parts]
        setattr(metric, name, _merged(states, updates, metric._reductions[name]))


def _placed(state: Any, metric: Any) -> Any:
    if isinstance(state, Tensor):
        return state.detach().to(metric.device, copy=True)
    if not isinstance(state, list):
        return state
    device = "cpu" if metric.compute_on_cpu else metric.device
    return [item.to(device) if isinstance(item, Tensor) else item for item in state]


def _merged(states: list[Any], updates: list[int], reduction: Any) -> Any:
    if isinstance(states[0], list):
        return _interleaved(states, updates)
    if len(states) == 1 or reduction is None:
        return states[0]
    rule = getattr(reduction, "__name__", None)
    if rule == "dim_zero_cat":
        return torch.cat(torch.atleast_1d(states))
    stacked = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, states)))
    if rule == "dim_zero_mean" and not stacked.is_floating_point():
        return stacked.sum(0) // len(states)
    return reduction(stacked)


def _interleaved(lists: list[list[Any]], updates: list[int]) -> list[Any]:
    """The items in the order that one process would have seen them, given batches of one size.

    Order matters where a metric breaks ties by it, as mean average precision does.
    """
    sizes = (-(-len(items) // max(count, 1)) for items, count in zip(lists, updates, strict=True))
    size = max(1, *sizes)
    batches = ([items[i : i + size] for i in range(0, len(items), size)] for items in lists)
    turns = itertools.zip_longest(*batches, fillvalue=())
    return [item for turn in turns for batch in turn for item in batch]
