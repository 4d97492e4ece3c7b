"""What makes a kernel give the same bits each time, and what those bits still depend on."""

import contextlib
from collections.abc import Iterator

import torch
import torch.utils.deterministic

from paceline._torch.compile import compile_for_each_shape
from paceline.tensors.hardware import model_name, stop_trying_algorithms

# A CPU kernel takes this many elements at a time, at most, and may round the rest otherwise.
VECTOR_WIDTH = 64


def refusal(why: str, cure: str = "Leave that out") -> ValueError:
    return ValueError(f"bitwise=True cannot be kept: {why}. {cure}, or go without bitwise.")


def make_deterministic() -> None:
    """For the whole process, since the script's own code feeds the model too."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    stop_trying_algorithms()
    # FSDP's hooks keep a model off this path, and a sharded weight is not cached.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.set_autocast_cache_enabled(False)
    compile_for_each_shape()
    # Threads cut a sum into as many parts, and a launcher divides the cores among the processes.
    torch.set_num_threads(1)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Threads would cut a shard at other elements than the whole tensor."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def platform_of(device: torch.device) -> dict[str, str]:
    """Checkpoints hold these keys."""
    return {"device": model_name(device), "torch": f"{torch.__version__} ({_commit()})"}


def _commit() -> str:
    return str(torch.version.git_version)[:8]
