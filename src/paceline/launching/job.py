"""What to start, and where."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Job:
    """One machine's part of a job. It runs exactly one of `script`, `module` and `function`.

    Attributes:
        processes: on this machine; None is one per GPU.
        machines: None is as many as SLURM or MPI started launchers, and otherwise one.
            With a `rendezvous`, it is the most that the job takes.
        min_machines: the fewest that it runs on; None is `machines`.
        rendezvous: a shared folder or `etcd://HOST:PORT`. It makes the job elastic.
        address: of machine 0, or in an elastic job of this machine.
        silence: after how many seconds without a sign of life a machine counts as lost.
        wait: how many seconds a launcher waits for enough machines.
        grace: how many seconds the processes have to finish after SIGTERM, and a
            checkpoint's write after an exception.
        preload: whether torch may be imported once, before the processes are forked.
        also_preload: modules to import after torch. They must start no thread and no device.
        setup: called in each process before the script, with the launcher's variables set.
    """

    script: str | None = None
    module: str | None = None
    function: Callable[[], object] | None = None
    arguments: Sequence[str] = ()
    processes: int | None = None
    machines: int | None = None
    min_machines: int | None = None
    rendezvous: str | None = None
    machine_rank: int | None = None
    address: str | None = None
    port: int | None = None
    restarts: int = 0
    grace: float = 60.0
    silence: float = 30.0
    wait: float = 600.0
    preload: bool = True
    also_preload: Sequence[str] = ()
    setup: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if [self.script, self.module, self.function].count(None) != 2:
            raise ValueError("Give either a script, or a module with -m.")
        if self.script is not None and not os.path.exists(self.script):
            raise ValueError(f"There is no script {self.script!r} in {os.getcwd()}.")
        _check_range("processes", self.processes, 1)
        _check_range("machines", self.machines, 1)
        _check_range("port", self.port, 1, 65535)
        _check_range("restarts", self.restarts, 0)
        _check_seconds("grace", self.grace, 0)
        _check_seconds("silence", self.silence, 1)
        _check_seconds("wait", self.wait, 1)
        if self.rendezvous is None:
            self._check_fixed()
        else:
            self._check_elastic(self.rendezvous)

    def _check_elastic(self, rendezvous: str) -> None:
        etcd_location(rendezvous)
        if self.machines is None:
            raise ValueError(
                f"rendezvous={rendezvous!r} needs the number of machines too, as in --machines 2:4."
            )
        _check_range("min_machines", self.min_machines, 1, self.machines)
        if self.machine_rank is not None or self.port is not None:
            raise ValueError(
                "With a rendezvous, the machines choose their ranks and ports themselves. "
                "Leave out --machine-rank and --port."
            )

    def _check_fixed(self) -> None:
        if self.min_machines not in (None, self.machines):
            raise ValueError(
                f"machines={self.min_machines}:{self.machines}: a range of machines needs a place "
                "that outlives any of them. Add --rendezvous with a shared folder, or with "
                "etcd://HOST:PORT."
            )
        if self.machines is None and (self.machine_rank or self.address):
            raise ValueError("A machine rank or an address needs the number of machines too.")
        _check_range("machine_rank", self.machine_rank, 0, (self.machines or 1) - 1)
        if (self.machines or 1) > 1 and (self.machine_rank is None or not self.address):
            raise ValueError(
                f"machines={self.machines}: each launcher also needs its own machine rank, from 0 "
                f"to {(self.machines or 1) - 1}, and the address of machine 0."
            )


def machine_range(text: str) -> dict[str, int]:
    """The fields of a `Job` for "N" or "MIN:MAX"."""
    found = re.fullmatch(r"(?:([0-9]+):)?([-+]?[0-9]+)", text.strip())
    if found is None or (found[1] and not 1 <= int(found[1]) <= int(found[2])):
        raise ValueError(
            f"machines={text!r}: give a whole number, or MIN:MAX with MIN from 1 to MAX, as in 2:4."
        )
    return {"machines": int(found[2])} | ({"min_machines": int(found[1])} if found[1] else {})


def etcd_location(rendezvous: str) -> tuple[str, int, str] | None:
    """The host, the port and the job's name; None for a folder."""
    # As a folder, a mistyped address would give each machine a job of its own.
    if rendezvous.strip() and not re.search(
        r"://|^\s*(?i:etcd):|^[^/]*:[0-9]+(/|\s*$)", rendezvous
    ):
        return None
    form = r"etcd://(?:\[([^\]]+)\]|([\w.-]+)):([0-9]{1,5})(?:/([\w.-]*))?"
    if not (found := re.fullmatch(form, rendezvous)) or not 0 < int(found[3]) < 65536:
        raise ValueError(
            f"rendezvous={rendezvous!r}: give a folder that all machines share, etcd://HOST:PORT, "
            "or etcd://HOST:PORT/NAME with a name of letters, digits, dots and dashes."
        )
    return found[1] or found[2], int(found[3]), found[4] or "default"


def _check_seconds(name: str, value: float, least: int) -> None:
    if not least <= value < 1e6:
        raise ValueError(f"{name}={value!r}: give a number of seconds, from {least} to 1e6.")


def _check_range(name: str, value: int | None, least: int, most: float = math.inf) -> None:
    if value is not None and (type(value) is not int or not least <= value <= most):
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name}={value!r}: give a whole number, {allowed}.")
