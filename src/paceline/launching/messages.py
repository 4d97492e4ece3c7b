"""What the launcher, the forkserver, the agent and the processes tell each other."""

import enum
import signal
import socket
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self


class LaunchError(Exception):
    """The machines could not form a job."""


class Role(enum.IntEnum):
    """A failure's part in the job's end. The launcher prints the first of the lowest."""

    CAUSE = 0
    COVERED_CAUSE = 1  # Its clean-up then raised a symptom.
    AFTER_SYMPTOM = 2  # It was raised during the clean-up after a symptom.
    SYMPTOM = 3  # It only says that another process is gone or out of step.


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a process, or the launch itself, failed."""

    headline: str
    details: str = ""
    status: int = 1  # For the launcher to exit with.
    role: Role = Role.CAUSE
    is_deliberate: bool = False  # It exited with a status of its own choosing.
    lost_machine: int | None = None  # The rank of a machine that has gone silent.
    exception: bytes | None = None  # Pickled, for `launch` to raise again.

    @classmethod
    def from_exit(cls, who: str, code: int) -> Self:
        """`code` is negative for a death by signal, as in `subprocess`."""
        if code >= 0:
            return cls(
                headline=f"{who} exited with status {code}.", status=code, is_deliberate=True
            )
        hint = " If nobody sent it, memory probably ran out." if -code == signal.SIGKILL else ""
        return cls(headline=f"{who} was killed by {signal_name(-code)}.{hint}", status=128 - code)

    def as_json(self) -> dict[str, Any]:
        """For other machines, which never unpickle what a launcher sends."""
        return asdict(self) | {"exception": None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), role=Role(fields["role"]), exception=None)

    def __str__(self) -> str:
        return f"{self.headline}\n{self.details}".rstrip()


@dataclass(frozen=True)
class Start:
    """Agent to forkserver: fork a process for each rank, with these variables."""

    variables: dict[int, dict[str, str]]


@dataclass(frozen=True)
class Kill:
    """Agent to forkserver: send a signal to these ranks."""

    ranks: list[int]
    number: int


@dataclass(frozen=True)
class Sweep:
    """Agent to forkserver: end the processes and all that they started. It comes back when done."""


@dataclass(frozen=True)
class Signalled:
    """Launcher to forkserver, and on to the agent: the job was sent a signal."""

    number: int


@dataclass(frozen=True)
class Report:
    """Process to agent: a failure, or the pickled result of a function."""

    rank: int
    content: Failure | bytes


@dataclass(frozen=True)
class Exited:
    """Forkserver to agent."""

    rank: int
    code: int


@dataclass(frozen=True)
class Outcome:
    """Agent to launcher, last of all. Before it come only notices, as strings."""

    failure: Failure | None = None
    results: dict[int, bytes] = field(default_factory=dict)


def process_name(variables: dict[str, str]) -> str:
    """For a process of this machine, from the variables that it was started with."""
    where = f" on {socket.gethostname()}" if variables["GROUP_WORLD_SIZE"] != "1" else ""
    return f"Process {variables['RANK']} of {variables['WORLD_SIZE']}{where}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
