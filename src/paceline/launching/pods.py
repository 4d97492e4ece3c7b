"""torchrun's `PET_*` variables, by which Kubeflow and others tell each pod its place in a job."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from paceline.launching.cores import usable_cores
from paceline.launching.job import machine_range

_PER_DEVICE = ("auto", "gpu", "xpu")


def pod_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Job` that the variables give and `flags` do not. Raises ValueError."""
    if _get("TORCHELASTIC_RUN_ID"):  # They were meant for the launcher that started this process.
        return {}
    readers: dict[str, Callable[[], object]] = {"processes": _processes, "restarts": _restarts}
    machines = flags.get("machines")
    is_elastic = flags.get("rendezvous") is not None
    found: dict[str, Any] = {}
    if machines is None and is_elastic:
        found = machine_range(text) if (text := _get("PET_NNODES")) else {}
    elif machines is None:
        found = {"machines": _machines()}
    if not is_elastic and (machines or found.get("machines") or 1) > 1:
        readers |= {"machine_rank": _machine_rank, "address": _address, "port": _port}
    found |= {name: read() for name, read in readers.items() if flags.get(name) is None}
    if (found.get("machines") or 1) > 1:
        for name, variable in (("machine_rank", "PET_NODE_RANK"), ("address", "PET_MASTER_ADDR")):
            if name in found and found[name] is None:
                raise ValueError(
                    f"PET_NNODES={_get('PET_NNODES')}, but {variable} is not set. The launcher "
                    "needs each machine's rank and the address of machine 0, which an elastic "
                    "policy leaves out. Set it or pass its flag, or pass --rendezvous."
                )
    return {name: value for name, value in found.items() if value is not None}


def unused_rank_notices(machines: int | None) -> list[str]:
    """Older operators give a pod only RANK and WORLD_SIZE, which may also count processes."""
    size, is_a_rank = _get("WORLD_SIZE"), _get("LOCAL_RANK") or _get("SLURM_STEP_ID")
    if machines is not None or is_a_rank or not _get("RANK") or size in (None, "1"):
        return []
    return [
        f"RANK={_get('RANK')} and WORLD_SIZE={size} are set, but this machine will train alone. "
        "If they count machines, give the launcher their number, this one's rank and the address "
        "of machine 0 as flags."
    ]


def _machines() -> int | None:
    if _get("PET_STANDALONE") not in (None, "0"):
        return 1
    text = _get("PET_NNODES")
    if text is None:
        return None
    if not (found := re.fullmatch(r"([1-9][0-9]*)(?::\1)?", text)):
        raise ValueError(
            f"PET_NNODES={text!r}: the launcher needs a fixed number of machines, 1 or more. "
            "Set one, or pass --rendezvous with a shared folder or etcd://HOST:PORT."
        )
    return int(found[1])


def _processes() -> int | None:
    text = _get("PET_NPROC_PER_NODE")
    if text in _PER_DEVICE:
        return None
    return usable_cores() if text == "cpu" else _number("PET_NPROC_PER_NODE")


def _restarts() -> int | None:
    return _number("PET_MAX_RESTARTS")


def _machine_rank() -> int | None:
    return _number("PET_NODE_RANK")


def _address() -> str | None:
    return _endpoint()[0] or _get("PET_MASTER_ADDR")


def _port() -> int | None:
    return _endpoint()[1] or _number("PET_MASTER_PORT")


def _endpoint() -> tuple[str | None, int | None]:
    """As in torchrun, it wins over the address and the port. That of etcd is no machine's."""
    text = _get("PET_RDZV_ENDPOINT")
    if text is None or _get("PET_RDZV_BACKEND") not in (None, "static", "c10d"):
        return None, None
    if not (found := re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]+))?", text)):
        raise ValueError(f"PET_RDZV_ENDPOINT={text!r}: it must be HOST or HOST:PORT.")
    return found[1] or found[2], int(found[3]) if found[3] else None


def _number(name: str) -> int | None:
    if (text := _get(name)) is not None and not text.isdecimal():
        raise ValueError(f"{name}={text!r}: it must be a whole number.")
    return None if text is None else int(text)


def _get(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
