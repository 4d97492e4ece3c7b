"""Weights that the script writes to, outside the optimizer: keeping them alike on all ranks.

A write through `.data` leaves no mark, so the replicas' hashes are compared now and then. A weight
that was found written is watched from then on, and each step merges the ranks' writes to it.
"""

import functools
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from paceline._torch.autograd import hooks_of
from paceline._torch.tensors import local
from paceline.group import Communicator
from paceline.model.parameters import holders
from paceline.model.placement import broadcast_from_main
from paceline.tensors.determinism import refusal
from paceline.tensors.device import is_readable
from paceline.tensors.memory import as_bytes, is_dense
from paceline.tensors.nested import listed
from paceline.tensors.rng import derive_seed

_WHAT = "the comparison of the processes' weights"
_EARLY_PROBES, _PROBE_EVERY = (1, 3, 10), 100  # Steps.


class WriteMerger:
    """Gives each element the value of the lowest rank that changed it, and warns where needed.

    With `bitwise` it allows no rounding, raises in place of warning, and checks a lone rank too.
    """

    def __init__(self, comm: Communicator, model: nn.Module, *, bitwise: bool = False) -> None:
        self._comm = comm
        self._bitwise = bitwise
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        places = holders(model)
        self.renormed = {p for p, at in places.items() if any(_renorms(one) for one, _ in at)}
        # A lookup reads only the rows that it has just written, so the order does not matter.
        self._orderless = {p for p in self.renormed if all(_renorms(one) for one, _ in places[p])}
        self.probed = set(self.renormed)  # Those whose writes need no second run.
        self._due: list[Tensor] = []
        self._told: set[Tensor] = set()

    @torch.no_grad()
    def merge(
        self, parameter: Tensor, before: Tensor, after: Tensor, *, ran: bool, repeats: bool = False
    ) -> Tensor:
        """Every member calls it. `ran`: this rank had a batch. `repeats`: for the second time."""
        comm = self._comm
        if comm.size == 1 and not self._bitwise:
            return after
        changed = (after != before) & (before == before)  # A NaN stays what it is.
        first = torch.where(changed, comm.rank, comm.size).int().contiguous()
        with comm.tracked("the merging of writes to a weight"):
            comm.tensors.all_reduce(first, "min")
            # Adding -0 changes no bit, where +0 would change a -0.
            merged = torch.where(first == comm.rank, after, -after.new_zeros(())).contiguous()
            comm.tensors.all_reduce(merged)
        merged = torch.where(first == comm.size, before, merged)
        if parameter not in self._orderless and parameter not in self._told:
            close = functools.partial(_close, exactly=self._bitwise)
            differs = bool((~close(after, merged) & (changed | ran)).any())
            differs |= repeats and not close(after, before).all()
            if any(comm.all_gather(_WHAT, bool(differs))):
                self._due.append(parameter)
        return merged

    def warn(self, more: Collection[Tensor] = ()) -> None:
        """Of those whose merged writes differ from one process's, each once."""
        fresh, self._due = [p for p in (*self._due, *more) if p not in self._told], []
        names = listed([self._names[p] for p in fresh], str)
        if fresh and self._bitwise:
            raise refusal(
                f"the script changes {names} outside the optimizer, in a way that depends on the "
                "process or on how many batches it runs",
                "Make the change after engine.step(), alike on every process",
            )
        self._told.update(fresh)
        if fresh and self._comm.rank == 0:
            warnings.warn(
                f"The script changes {names} outside the "
                "optimizer, in a way that depends on the process or on the batches that it runs. "
                "All processes now take the lowest one's values, but the result differs from one "
                "process's. Make the change after engine.step(), alike on every process.",
                RuntimeWarning,
                stacklevel=2,
            )


class ReplicaSync:
    """For the parameters of which every member holds the same values. All make the same calls.

    Attributes:
        is_probing: whether this step's first forward pass is to be followed by `adopt_new_writes`.
    """

    def __init__(
        self, comm: Communicator, model: nn.Module, parameters: Iterable[Tensor], *, bitwise: bool
    ) -> None:
        self._comm = comm
        self._merger = WriteMerger(comm, model, bitwise=bitwise)
        watches = comm.size > 1 or bitwise
        self._parameters = [p for p in parameters if watches and is_plain(local(p))]
        self._watched = [p for p in self._parameters if p in self._merger.renormed]
        self._before: list[Tensor] | None = None
        self._hashes: list[int] = []
        self.steps = 0
        self.is_probing = False

    @property
    def awaits_merge(self) -> bool:
        return self._before is not None

    def hold(self) -> None:
        """Before the model runs. Whatever ran since the last `merge` is merged with it."""
        if self._watched and self._before is None:
            self._before = [_values(parameter).clone() for parameter in self._watched]

    def merge(self, *, ran: bool = False, repeats: bool = False) -> None:
        held, self._before = self._before, None
        for parameter, before in zip(self._watched, held or (), strict=False):
            after = _values(parameter)
            after.copy_(self._merger.merge(parameter, before, after, ran=ran, repeats=repeats))
        if held:
            self._merger.warn()

    def begin(self) -> None:
        self.merge()
        self.steps += 1
        self.is_probing = self.steps in _EARLY_PROBES or not self.steps % _PROBE_EVERY
        if self.is_probing:
            self.check()
        self.hold()

    def end(self, counts: list[int]) -> None:
        """`counts` are each rank's batches. One without any has missed what the others wrote."""
        self.merge(ran=counts[self._comm.rank] > 0)
        if all(counts):
            return
        comm, ran = self._comm, [rank for rank, count in enumerate(counts) if count]
        if self.is_probing or comm.device.type == "cpu":
            self.check(ran)
        else:  # Comparing would make the host wait for the device. Sending does not.
            with comm.tracked(_WHAT):
                weights = map(_values, self._parameters)
                broadcast_from_main(comm, weights, ran[0], takes=not counts[comm.rank])

    def check(self, ran: list[int] | None = None) -> None:
        """Make the replicas equal. It warns where those of the ranks that `ran` were not."""
        self.merge()
        if not self._parameters:
            return
        self._hashes = hashes = hashes_of(self._parameters)
        if len(set(self._comm.all_gather(_WHAT, derive_seed(hashes)))) == 1:
            return
        ran = ran or list(range(self._comm.size))
        found = list(zip(*self._comm.all_gather(_WHAT, hashes), strict=True))
        pairs = list(zip(self._parameters, found, strict=True))
        self._merger.warn([p for p, each in pairs if len({each[rank] for rank in ran}) > 1])
        self._adopt([parameter for parameter, each in pairs if len(set(each)) > 1], ran[0])

    def adopt_new_writes(self) -> bool:
        """After a probe's forward pass: whether any rank changed a weight for the first time.

        All then take rank 0's values of it.
        """
        if not self._parameters:
            return False
        known = self._merger.probed
        rows = enumerate(
            zip(self._parameters, hashes_of(self._parameters), self._hashes, strict=True)
        )
        mine = [index for index, (p, now, before) in rows if now != before and p not in known]
        written = sorted(set().union(*self._comm.all_gather(_WHAT, mine)))
        if written:
            self.merge()
            self._adopt(new := [self._parameters[index] for index in written], 0)
            known.update(new)
            self.hold()
        return bool(written)

    def _adopt(self, parameters: list[Tensor], source: int) -> None:
        with self._comm.tracked(_WHAT):
            broadcast_from_main(self._comm, map(_values, parameters), source)
        self._watched = list(dict.fromkeys([*self._watched, *parameters]))
        self._hashes = hashes_of(self._parameters)


def warn_of_late_hooks(model: nn.Module, comm: Communicator) -> None:
    def is_users(hook: Any) -> bool:
        module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        return module.partition(".")[0] not in ("paceline", "deepspeed")

    hooked = [
        name
        for name, parameter in model.named_parameters()
        if any(map(is_users, (hooks_of(parameter).after_adding or {}).values()))
    ]
    if hooked and comm.rank == 0:
        warnings.warn(
            f"The post-accumulate-grad hooks on {listed(hooked, str)} see a part of the gradient "
            "that depends on the number of processes. Use register_hook for each batch's "
            "gradient, or read .grad after engine.backward for the whole.",
            RuntimeWarning,
            stacklevel=2,
        )


def _renorms(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def _values(parameter: Tensor) -> Tensor:
    return local(parameter).data


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")


def _close(ours: Tensor, theirs: Tensor, *, exactly: bool) -> Tensor:
    """Doing a thing twice, such as normalising, may round otherwise."""
    inexact = ours.is_floating_point() or ours.is_complex()
    error = 8 * torch.finfo(ours.dtype).eps if inexact and not exactly else 0
    scale = float(theirs.abs().nan_to_num(posinf=0).max()) if theirs.numel() else 0
    return torch.isclose(ours, theirs, rtol=0, atol=error * scale, equal_nan=True)


def hashes_of(parameters: list[Tensor]) -> list[int]:
    found: list[Any] = []
    for values in map(_values, parameters):
        raw = as_bytes(values if is_dense(values) else values.contiguous())
        if is_readable(raw):
            found.append(xxhash.xxh3_64_intdigest(raw.numpy().data))
        else:
            found.append(raw.view(torch.int32 if values.itemsize >= 4 else torch.uint8).sum())
    sums = [one for one in found if isinstance(one, Tensor)]
    read = iter(torch.stack(sums).tolist() if sums else ())
    return [next(read) if isinstance(one, Tensor) else one for one in found]
