"""`compute`: every metric's value over a group, from one exchange."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline.group import Group, comm_of
from paceline.metrics import accumulators
from paceline.metrics.accumulators import Accumulator
from paceline.tensors import metric_states as states


def compute(group: Group, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each metric's value over all that the members of `group` have given it.

    Every member calls it, with the same names, and gets the same values. The metrics are left as
    they were, so it can be repeated, at any level: `world.alone`, `world.node` or `world`.
    A single number comes as a Python number, and any other tensor on the CPU.
    """
    comm = comm_of(group)
    if not isinstance(metrics, Mapping) or states.is_torchmetric(metrics):
        raise TypeError(
            f"metrics is a {type(metrics).__name__}: expected a dict of metrics by name, "
            'as in {"loss": mean}.'
        )
    kinds = {name: type(metric).__name__ for name, metric in metrics.items()}
    shares = {name: _share(name, metric) for name, metric in metrics.items()}
    gathered = comm.all_gather("metrics.compute", (kinds, shares))
    for rank, (other_kinds, _) in enumerate(gathered):
        if other_kinds != gathered[0][0]:
            raise ValueError(
                f"Process {comm.ranks[0]} computes {gathered[0][0]}, but process "
                f"{comm.ranks[rank]} computes {other_kinds}. Build every metric on every process, "
                "even one that sees no data."
            )
    return {
        name: _result(metric, [other_shares[name] for _, other_shares in gathered])
        for name, metric in metrics.items()
    }


def _share(name: str, metric: Any) -> Any:
    if isinstance(metric, Accumulator):
        return accumulators.share_of(metric)
    if states.is_torchmetric(metric):
        return states.snapshot(metric)
    raise TypeError(
        f"metrics[{name!r}] is a {type(metric).__name__}: expected a Mean, Sum, Min or Max, or a "
        "torchmetrics metric."
    )


def _result(metric: Any, shares: list[Any]) -> Any:
    if isinstance(metric, Accumulator):
        return accumulators.result_of(metric, shares)
    return _plain(states.result_of(metric, shares))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else value.cpu()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value
