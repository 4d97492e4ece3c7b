"""What `PartialState`, `AcceleratorState` and `Accelerator` all say about the processes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paceline.compat.constants import DistributedType
from paceline.compat.data import loops

Function = Callable[..., Any]


class Processes:
    device: torch.device
    distributed_type: DistributedType
    num_processes: int
    process_index: int
    local_process_index: int

    @property
    def use_distributed(self) -> bool:
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        return self.process_index == self.num_processes - 1

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each machine."""
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        wait_for_everyone()

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return _in_turn(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return _in_turn(self.is_local_main_process)

    def on_main_process(self, function: Function | None = None) -> Function:
        return _only(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        return _only(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        return _only(self.is_last_process, function)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        return _only(self.process_index == process_index or not self.use_distributed, function)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        chosen = self.local_process_index == local_process_index
        return _only(chosen or not self.use_distributed, function)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This process's run of `inputs`; the first processes get one more where it is uneven.

        With `apply_padding`, shorter runs are filled up to the longest.
        """
        if isinstance(inputs, Mapping) and len({len(value) for value in inputs.values()}) > 1:
            lengths = {key: len(value) for key, value in inputs.items()}
            raise ValueError(f"The values to split must have one length, but have {lengths}.")
        loops.leave_batches()
        yield self._share(inputs, apply_padding) if self.use_distributed else inputs

    def _share(self, inputs: Any, pad: bool) -> Any:
        if isinstance(inputs, Mapping):
            return {key: self._share(value, pad) for key, value in inputs.items()}
        each, extra = divmod(len(inputs), self.num_processes)
        start = self.process_index * each + min(self.process_index, extra)
        stop = start + each + (self.process_index < extra)
        missing = int(pad and 0 < extra <= self.process_index)
        positions = [*range(start, stop), *[stop - 1] * missing]
        if isinstance(inputs, torch.Tensor | np.ndarray):
            return inputs[positions] if missing else inputs[start:stop]
        if isinstance(inputs, list | tuple | range):
            share = [inputs[position] for position in positions]
            return tuple(share) if isinstance(inputs, tuple) else share
        if (datasets := sys.modules.get("datasets")) and isinstance(inputs, datasets.Dataset):
            return inputs.select(positions)
        raise TypeError(
            f"A {type(inputs).__name__} cannot be split between processes. "
            "Pass a list, a tuple, a tensor, a datasets.Dataset, or a dict of those."
        )


@contextlib.contextmanager
def _in_turn(goes_first: bool) -> Iterator[None]:
    if not goes_first:
        loops.together().barrier("main_process_first")
    yield
    if goes_first:
        loops.together().barrier("main_process_first")


def _only(here: bool, function: Function | None) -> Function:
    if function is None:
        return functools.partial(_only, here)
    return function if here else functools.wraps(function)(lambda *args, **kwargs: None)


def wait_for_everyone() -> None:
    loops.together().barrier("wait_for_everyone")


def writes_files(on_each_node: bool) -> bool:
    world = loops.world()
    return (world.node if on_each_node else world).is_main
