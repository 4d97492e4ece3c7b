"""Where this process stands in its job, as its launcher's variables tell it."""

import os
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Placement:
    launcher: str
    rank: int
    size: int
    machine: str | None  # The launcher's name for this machine; None leaves it to the host name.
    address: str
    port: int
    hosts_store: bool  # Whether this process serves the job's key-value store.
    attempt: int = 0


def find_placement() -> Placement | None:
    """None under a plain `python`."""
    env = os.environ
    if "RANK" not in env:
        return None
    return Placement(
        launcher="torchrun",
        rank=int(env["RANK"]),
        size=int(env["WORLD_SIZE"]),
        machine=env.get("GROUP_RANK"),
        address=env["MASTER_ADDR"],
        port=int(env["MASTER_PORT"]),
        hosts_store=env["RANK"] == "0" and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        attempt=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


def launcher_machine() -> str | None:
    """The launcher's name for this machine, for a process group that someone else started."""
    return os.environ.get("GROUP_RANK")
