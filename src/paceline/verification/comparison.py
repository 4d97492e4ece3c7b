"""The first point at which two runs of a script part."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from paceline.verification import causes
from paceline.verification.records import (
    Accelerating,
    Call,
    Collective,
    Forward,
    Loaded,
    Loader,
    Record,
    Reduced,
    Summaries,
    Summary,
    Trace,
    Updated,
)


class Parting(NamedTuple):
    where: str
    what: str
    cause: str

    def __str__(self) -> str:
        return f"The runs part {self.where}: {self.what}.\n{self.cause}"


def processes(count: int) -> str:
    return f"{count} process{'es' * (count != 1)}"


class Comparison:
    """Goes through what the run on `few` processes did, in its order."""

    def __init__(self, few: Trace, many: Trace) -> None:
        self._few = few
        self._many = many
        self._first_calls: dict[Hashable, Call] = {}  # By engine.

    def first_parting(self) -> Parting | None:
        checks: dict[type[Record], Any] = {
            Loader: self._loader,
            Loaded: self._loaded,
            Call: self._call,
            Forward: self._forward,
            Reduced: self._reduced,
            Updated: self._updated,
        }
        caveat = ""
        for ours in self._few.timeline:
            theirs = self._many.find(type(ours), ours.key)
            if isinstance(ours, Call) and not theirs and self._has_other_model():
                return Parting(_where(ours), "the model's shapes differ", causes.SHAPES)
            if theirs and type(ours) in checks and (found := checks[type(ours)](ours, theirs)):
                if accelerators := self._few.all(Accelerating):
                    is_raised = any(one.is_raised for one in accelerators)
                    cause = causes.for_accelerate(found.cause, is_raised, is_late=bool(caveat))
                    return Parting(found.where, found.what, cause)
                return Parting(found.where, found.what, found.cause + caveat)
            if isinstance(ours, Updated) and self._calls(ours.call)[0].tolerance:
                caveat = causes.AMPLIFIED
        return None

    def unfinished_collective(self) -> Parting | None:
        """After a failure on many: a collective in the loss, which idle ranks never joined."""
        for call in self._many.all(Call)[-1:]:
            for made in self._many.find(Collective, call.key)[:1]:
                what = "some processes wait in a collective that others do not make"
                return Parting(_where(call), what, causes.of_collective(made))
        return None

    def shared_updates(self) -> int:
        """That both runs made, with the engine that made the most."""
        shared = [one for one in self._few.all(Updated) if self._many.find(Updated, one.key)]
        return max((one.number for one in shared), default=0)

    def both(self, ours: object, theirs: object) -> str:
        return f"{ours} on {processes(self._few.processes)} and {theirs} on {self._many.processes}"

    def _loader(self, ours: Loader, theirs: Sequence[Loader]) -> Parting | None:
        """By the main process's, since the others may read nothing."""
        if ours.length == theirs[0].length:
            return None
        what = f"the loader's number of batches is {self.both(ours.length, theirs[0].length)}"
        return Parting(f"before step 0, at {ours.line}", what, causes.SPLIT_LOADER)

    def _loaded(self, ours: Loaded, theirs: Sequence[Loaded]) -> Parting | None:
        where, reads_own = f"at step {ours.step}", theirs[0].reads_own
        if ours.total != theirs[0].total:
            what = f"its number of batches is {self.both(ours.total, theirs[0].total)}"
            return Parting(where, what, causes.OWN_READING if reads_own else causes.STEP_SIZE)
        if (
            position := _first_other(_joined(self._few.find(Loaded, ours.key)), _joined(theirs))
        ) is None:
            return None
        generators = self._few.find(Loader, ours.loader)[0].generators
        cause = causes.OWN_READING if reads_own else causes.of_loading(generators)
        what = f"batch {position} comes from the loader with other values"
        return Parting(where, what, cause + self._threads())

    def _call(self, ours: Call, theirs: Sequence[Call]) -> Parting | None:
        self._first_calls.setdefault(ours.engine, ours)
        where, batches = _where(ours), _joined(theirs)
        own = _joined(self._few.find(Call, ours.key))
        drew = any(call.drew for call in (ours, *theirs))
        if ours.updates != theirs[0].updates:
            what = f"the number of updates so far is {self.both(ours.updates, theirs[0].updates)}"
            return Parting(where, what, causes.STEP_SIZE)
        if ours.total != theirs[0].total:
            what = f"its number of batches is {self.both(ours.total, theirs[0].total)}"
            return Parting(where, what, causes.SLICED_LIST if ours.is_list else causes.STEP_SIZE)
        if (position := _first_other(own, batches)) is not None:
            if sorted(own.values()) == sorted(batches.values()):
                what = f"batch {position} is another of the step's, since their order differs"
                return Parting(where, what, causes.SLICED_LIST)
            has_steps = bool(self._few.all(Loaded))
            cause = causes.of_batches(is_list=ours.is_list, drew=drew, has_steps=has_steps)
            return Parting(where, f"backward gets other values as batch {position}", cause)
        for kind in ("weights", "buffers"):
            if name := self._differing(kind, ours, ours, theirs):
                is_first = ours.number == 1
                cause = causes.START + self._threads() if is_first else causes.of_edits(drew)
                return Parting(where, f"the {kind[:-1]} {name} differs as the step begins", cause)
        return None

    def _forward(self, ours: Forward, theirs: Sequence[Forward]) -> Parting | None:
        calls, other = self._calls(ours.call), theirs[0]
        for name in ("loss", "weight"):
            here, there = getattr(ours, name), getattr(other, name)
            if not _is_close(here, there, calls[0].tolerance):
                what = f"the {name} of batch {ours.position} is {self.both(here, there)}"
                earlier = [one for one in self._few.all(Forward) if one.call == ours.call]
                cause = self._common_cause(calls) or causes.of_loss(
                    ours, other, earlier, drew=any(call.drew for call in calls)
                )
                return Parting(_where(calls[0]), what, cause)
        return None

    def _reduced(self, ours: Reduced, theirs: Sequence[Reduced]) -> Parting | None:
        call, *_ = calls = self._calls(ours.key)
        if name := self._differing("gradients", call, ours, theirs):
            cause = self._common_cause(calls) or causes.GRADIENT
            return Parting(_where(call), f"the gradient of {name} differs", cause)
        if name := self._differing("buffers", call, ours, theirs):
            cause = self._common_cause(calls) or causes.BUFFER
            return Parting(_where(call), f"the buffer {name} differs after backward", cause)
        if not _is_close(ours.loss, theirs[0].loss, call.tolerance):
            what = f"its loss is {self.both(ours.loss, theirs[0].loss)}"
            return Parting(_where(call), what, causes.UNKNOWN)
        return None

    def _updated(self, ours: Updated, theirs: Sequence[Updated]) -> Parting | None:
        call = self._calls(ours.call)[0]
        if call.number != (calls := self._many.find(Call, theirs[0].call)[0].number):
            what = f"the number of backward calls so far is {self.both(call.number, calls)}"
            return Parting(f"at update {ours.number}", what, causes.STEP_SIZE)
        where, drew = f"in the update of step {call.step}", any(one.drew for one in (ours, *theirs))
        if name := self._differing("gradients", call, ours, theirs):
            what = f"the gradient of {name} has changed since backward, and differs"
            return Parting(where, what, causes.of_edits(drew))
        for other in theirs:
            # An optimizer may keep a figure of its own among them, which is rounded.
            for name in ours.settings if not call.tolerance or ours.number == 1 else ():
                if (here := ours.settings[name]) != (there := other.settings.get(name)):
                    return Parting(where, f"{name} is {self.both(here, there)}", causes.SETTINGS)
        if not _is_close(ours.norm, theirs[0].norm, call.tolerance):
            what = f"the gradient's norm is {self.both(ours.norm, theirs[0].norm)}"
            return Parting(where, what, causes.GRADIENT)
        if name := self._differing("weights", call, ours, theirs):
            return Parting(where, f"the weight {name} differs after it", causes.UPDATE)
        return None

    def _has_other_model(self) -> bool:
        """An engine is known by its shapes, and each run has one that the other lacks."""
        ours, theirs = ({call.engine for call in one.all(Call)} for one in (self._few, self._many))
        return bool(ours - theirs and theirs - ours)

    def _calls(self, key: Hashable) -> list[Call]:
        return [*self._few.find(Call, key), *self._many.find(Call, key)]

    def _common_cause(self, calls: list[Call]) -> str | None:
        if made := self._many.find(Collective, calls[0].key):
            return causes.of_collective(made[0])
        if not calls[0].tolerance and (
            others := {one.threads for one in calls} - {calls[0].threads}
        ):
            return causes.of_threads(self.both(calls[0].threads, others.pop()))
        return None

    def _threads(self) -> str:
        return causes.EARLY_THREADS if self._few.threads != self._many.threads else ""

    def _differing(
        self, kind: str, call: Call, ours: Record, theirs: Iterable[Record]
    ) -> str | None:
        """The name of the first tensor of that kind which differs on any rank."""
        here: Summaries = getattr(ours, kind)
        allowed = self._allowances(kind, call, here) if call.tolerance else {}
        for other in theirs:
            there: Summaries = getattr(other, kind)
            for name in here | there:
                if name in here and name in there:
                    if not _is_within(here[name], there[name], allowed.get(name)):
                        return name
                elif kind == "gradients":  # Of the others, a rank gives only those that it holds.
                    return name
        return None

    def _allowances(self, kind: str, call: Call, now: Summaries) -> dict[str, float]:
        """How far rounding may take each of them, where the bits may differ.

        Adam moves a weight whose gradient is mere rounding, as a bias before BatchNorm, as far as
        any other. So weights are judged together, and buffers may be off as far as any weight is.
        """
        rounding = {name: call.tolerance * _distance(one, None) for name, one in now.items()}
        if kind == "buffers":
            theirs = self._many.find(Call, call.key)[0].weights
            pairs = ((one, theirs[name]) for name, one in call.weights.items() if name in theirs)
            drift = max((abs(gap) for pair in pairs for gap in _gaps(*pair)), default=0.0)
            return {name: rounding[name] + 2 * drift * now[name].elements ** 0.5 for name in now}
        first = self._first_calls[call.engine].weights if kind == "weights" else {}
        moved = math.hypot(*(_distance(one, first.get(name, one)) for name, one in now.items()))
        return dict.fromkeys(now, math.hypot(*rounding.values()) + moved / 2)


def _where(call: Call) -> str:
    return f"at step {call.step}, at {call.line}"


def _joined(by_rank: Iterable[Loaded | Call]) -> dict[int, int]:
    return {position: one for record in by_rank for position, one in record.batches.items()}


def _first_other(ours: dict[int, int], theirs: dict[int, int]) -> int | None:
    """A rank that failed may not have recorded its own."""
    return next((at for at in sorted(theirs) if ours.get(at) != theirs[at]), None)


def _is_close(ours: float, theirs: float, tolerance: float) -> bool:
    if not (math.isfinite(ours) or math.isfinite(theirs)):
        return True
    # The absolute part is for a loss whose terms nearly cancel.
    return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 100)


def _is_within(ours: Summary, theirs: Summary, allowance: float | None) -> bool:
    if ours.digest == theirs.digest:
        return True
    alike = allowance is not None and ours.elements == theirs.elements
    return alike and _distance(ours, theirs) <= (allowance or 0)


def _distance(ours: Summary, theirs: Summary | None) -> float:
    """An estimate from the samples."""
    return math.hypot(*_gaps(ours, theirs)) * math.sqrt(ours.elements / max(len(ours.sample), 1))


def _gaps(ours: Summary, theirs: Summary | None) -> list[float]:
    """From zero, where there is no other. Two elements that are not finite count as equal."""
    others = [0.0] * len(ours.sample) if theirs is None else theirs.sample
    pairs = zip(ours.sample, others, strict=False)
    return [a - b for a, b in pairs if math.isfinite(a) or (theirs and math.isfinite(b))]
