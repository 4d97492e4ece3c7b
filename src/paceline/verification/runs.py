"""Running the script on many processes and on few, and the verdict."""

import dataclasses
import enum
import functools
import os
import signal
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from paceline.environment import patched
from paceline.launching.cores import usable_cores
from paceline.launching.job import Job
from paceline.launching.launcher import say, supervise
from paceline.launching.messages import Failure
from paceline.verification import causes
from paceline.verification.comparison import Comparison, Parting, processes
from paceline.verification.records import (
    Accelerating,
    Building,
    Call,
    Resumed,
    Stopped,
    Trace,
    Updated,
)

_REFUSED = "not supported by Paceline's Accelerate API"
_INTERRUPTS = {128 + signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")}


class Status(enum.IntEnum):
    """argparse takes 2."""

    AGREE = 0
    PART = 1
    FAILED = 3


class Verdict(NamedTuple):
    status: int
    words: str


_NO_UPDATE = Verdict(
    Status.FAILED,
    "The script made no update with a paceline.Engine, or with the optimizer of a model that "
    "an Accelerator has prepared outside DeepSpeed. So there is nothing to compare.",
)


class Interrupted(Exception):
    def __init__(self, failure: Failure) -> None:
        self.verdict = Verdict(failure.status, str(failure))


class Run(NamedTuple):
    trace: Trace
    failure: Failure | None

    @property
    def updates(self) -> int:
        """Of the engine that made the most."""
        return max((one.number for one in self.trace.all(Updated)), default=0)


@dataclasses.dataclass
class Verification:
    """`job` has the script, and the larger number of processes."""

    job: Job
    updates: int
    _forces_bitwise: bool = True
    _may_resume: bool = True
    _stands_in: bool = True

    def run(self) -> Verdict:
        try:
            return self._verdict()
        except Interrupted as interrupted:
            return interrupted.verdict

    def _verdict(self) -> Verdict:
        count = self.job.processes or 1
        many = self._run(count, threads=1)
        accelerators = many.trace.all(Accelerating)
        if self._stands_in and not accelerators and _REFUSED in str(many.failure):
            say("It needs more of Accelerate than Paceline serves, so it runs again on that.")
            self._stands_in = False
            return self._verdict()
        engines = many.trace.all(Building)
        asks_bitwise = all(engine.asks_bitwise for engine in engines)
        was_forced = self._forces_bitwise and not asks_bitwise
        if many.failure and was_forced:
            return self._as_written(many.failure)
        resumed = [one.step for one in many.trace.all(Resumed) if one.step is not None]
        if resumed and not (many.updates or many.failure) and self._may_resume:
            say("It resumed a finished run, so it runs again without its checkpoints.")
            self._may_resume = False
            return self._verdict()
        if not (many.updates or many.failure):
            return _NO_UPDATE
        # The promise is for the data axis. Another tensor axis rounds and draws otherwise.
        tensor = max([1, *(one.tensor for one in engines), *(one.tensor for one in accelerators)])
        if tensor == count and not many.failure:
            return Verdict(
                Status.FAILED,
                f"All {count} processes split one model, so there is no data axis to compare. "
                f"Give the grid a fixed size, and pass a multiple of it, such as -n {2 * count}.",
            )
        # A script that promises its bits must keep them with the threads that `python` has.
        threads = max(1, usable_cores() // tensor) if engines and asks_bitwise else 1
        steps = tuple(one.batches for one in accelerators)
        few = self._run(1 if tensor == count else tensor, threads, steps)
        return (
            self._as_written(few.failure) if few.failure and was_forced else verdict_of(few, many)
        )

    def _as_written(self, failure: Failure) -> Verdict:
        """The script may use what `bitwise` refuses. If not, it will show its own error."""
        reason = str(failure).splitlines()[-1]
        say(f"That did not run with bitwise=True, so it runs again as it is written.\n  {reason}")
        self._forces_bitwise = False
        return self._verdict()

    def _run(self, count: int, threads: int, steps: tuple[int, ...] = ()) -> Run:
        say(f"Running the script on {processes(count)}.")
        variables = {
            "OMP_NUM_THREADS": str(threads),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # For the order of sets.
            "WANDB_MODE": "disabled",  # For a script that calls wandb itself.
        }
        with tempfile.TemporaryDirectory(prefix="paceline-verify-") as name, patched(**variables):
            settings = Path(name), self.updates, self._forces_bitwise, self._may_resume
            setup = functools.partial(
                _install_probes, *settings, steps if self._stands_in else None
            )
            failure = supervise(dataclasses.replace(self.job, processes=count, setup=setup)).failure
            trace = Trace(Path(name), count, threads)
        if failure is not None and failure.status in _INTERRUPTS:
            raise Interrupted(failure)
        # A process that is ended may take a moment longer than another, and see that one as lost.
        return Run(trace, None if len(trace.find(Stopped, None)) == count else failure)


def _install_probes(*settings: Any) -> None:
    from paceline.verification.probes import install  # It imports torch.

    install(*settings)


def verdict_of(few: Run, many: Run) -> Verdict:
    on_few, on_many = (processes(run.trace.processes) for run in (few, many))
    if few.failure is not None:
        return Verdict(Status.FAILED, f"{few.failure}\n\nThe script fails by itself, on {on_few}.")
    resumed = [[one.step for one in run.trace.all(Resumed)] for run in (few, many)]
    if any(ours != theirs for ours, theirs in zip(*resumed, strict=False)):
        words = "Another job saved a checkpoint between the two runs. Verify when it has ended."
        return Verdict(Status.FAILED, words)
    comparison = Comparison(few.trace, many.trace)
    parting = comparison.first_parting()
    if many.failure is not None:
        words = f"{many.failure}\n\nThe script runs on {on_few}, but fails on {on_many}."
        if parting := parting or comparison.unfinished_collective():
            return Verdict(Status.PART, f"{words}\n{parting}")
        is_out_of_step = "OutOfStepError" in many.failure.details
        return Verdict(Status.PART if is_out_of_step else Status.FAILED, words)
    ended = [run.updates for run in (few, many) if not run.trace.all(Stopped)]
    if parting is None and ended and min(ended) < max(few.updates, many.updates):
        what = f"the number of updates is {comparison.both(few.updates, many.updates)}"
        parting = Parting("at their end", what, causes.OTHER_LENGTH)
    if parting is not None:
        return Verdict(Status.PART, str(parting))
    if not (updates := comparison.shared_updates()):
        return _NO_UPDATE
    span = f"{updates} update{'s' * (updates != 1)}"
    if steps := [step for step in resumed[0] if step is not None]:
        span += f" after the checkpoint of step {steps[-1]}"
    tolerance = max(call.tolerance for call in few.trace.all(Call))
    how = f"to a tolerance of {tolerance:g}" if tolerance else "bit for bit"
    return Verdict(Status.AGREE, f"The runs on {on_few} and on {on_many} agree {how}, for {span}.")
