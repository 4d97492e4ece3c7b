"""A group's transports, and the tracked exchanges on which its calls and the other parts build."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from paceline.group.context import DistributedContext
from paceline.group.monitor.diagnosis import RULE, describe_calls
from paceline.group.monitor.flight_recorder import Call, FlightRecorder, OutOfStepError, TrackedCall
from paceline.group.packing import NOTHING, pack, unpack
from paceline.group.transport import LoneTransport, Transport

_Signed = tuple[memoryview, bytes]  # A message and its tag, which are joined only as they are sent.
_LOOP_ADVICE = (
    "Processes run a `shard` or `predict` loop different numbers of times, so they cannot make a "
    "call together inside it. Collect the results, and gather once, after the loop."
)


class Communicator:
    """What lies under a `Group`. `what` names a call in errors, and must be the same on every rank.

    Attributes:
        ranks: the members' ranks in the whole job.
        host: carries messages between the CPUs, and so never waits for a GPU's stream.
        tensors: carries the engine's tensors between devices.
    """

    host: Transport
    tensors: Transport

    def __init__(
        self,
        context: DistributedContext,
        name: str,
        ranks: list[int],
        process_group: dist.ProcessGroup | None = None,
        *,
        alone: "Communicator | None" = None,
        node: "Communicator | None" = None,
        recorder: FlightRecorder | None = None,
    ) -> None:
        self.context = context
        self.device = context.device
        self.name = name
        self.ranks = ranks
        self.rank = ranks.index(context.rank)
        self.size = len(ranks)
        if self.size == 1:
            self.host, self.tensors = LoneTransport(torch.device("cpu")), LoneTransport(self.device)
        self.recorder = recorder or context.recorder
        self.recorder.add_group(name, ranks)
        self._children = 0
        self._process_group = process_group
        self._alone = alone
        self._node = node
        self._loops_begun = 0
        self._open_loops: list[int] = []

    @property
    def alone(self) -> "Communicator":
        return self._alone or self

    @property
    def node(self) -> "Communicator":
        return self._node or self

    @property
    def process_group(self) -> dist.ProcessGroup:
        """Under a plain `python`, first use starts torch's default group."""
        if self._process_group is None:
            if not dist.is_initialized():
                backend = self.context.backend
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            self._process_group = dist.group.WORLD
        assert self._process_group is not None
        return self._process_group

    @functools.cached_property
    def gather_device(self) -> torch.device:
        """Where DTensors are gathered. NCCL takes none on the CPU, and gloo crashes on a GPU's."""
        over_gloo = f"{self.device.type}:gloo" in dist.get_backend_config(self.process_group)
        return torch.device("cpu") if over_gloo else self.device

    def child_name(self) -> str:
        """For the next communicator that all of these ranks make."""
        self._children += 1
        return f"{self.name}.{self._children}"

    def tracked(self, what: str) -> AbstractContextManager[object]:
        """Put around collectives that wait for the other members. It sends nothing itself."""
        if self.size == 1:
            return contextlib.nullcontext()
        return TrackedCall(self.recorder, self.name, what)

    def advance(self, what: str) -> None:
        """Note one more collective of a tracked call, such as a sharded layer's."""
        if self.size > 1:
            self.recorder.advance(self.name, what)

    def begin_loop(self) -> int:
        """A number for a loop whose length differs between members. All begin the same loops."""
        self._loops_begun += 1
        return self._loops_begun

    @contextlib.contextmanager
    def inside_loop(self, loop: int) -> Iterator[None]:
        self._open_loops.append(loop)
        try:
            yield
        finally:
            if loop in self._open_loops:
                self._open_loops.remove(loop)

    def end_loops(self) -> None:
        """One has run out. Those in a `zip` with it stay suspended, and other ones on each rank."""
        self._open_loops.clear()

    @contextlib.contextmanager
    def agreed(self, what: str, size: int = 0) -> Iterator[int]:
        """Like `tracked`, but first checks that all make this call. Gives the largest `size`."""
        with TrackedCall(self.recorder, self.name, what) as call:
            yield self._agree(call, size)

    def barrier(self, what: str) -> None:
        if self.size > 1:
            with self.agreed(what):
                pass

    def broadcast(self, what: str, value: Any, source: int = 0) -> Any:
        if self.size == 1:
            return value
        signed = self._signed(pack([value]) if self.rank == source else NOTHING)
        with self.agreed(what, _length(signed)) as size:
            message = _bytes_tensor(size, *signed)
            self.host.broadcast(message, source)
        return value if self.rank == source else unpack(self._verified(message.numpy().data))[0]

    def all_gather(self, what: str, value: Any) -> list[Any]:
        """Every member's value, by rank."""
        if self.size == 1:
            return [value]
        return [unpack(packed)[0] for packed in self.exchange(what, pack([value]))]

    def exchange(self, what: str, packed: memoryview) -> list[memoryview]:
        if self.size == 1:
            return [packed]
        signed = self._signed(packed)
        with self.agreed(what, _length(signed)) as longest:
            return self._exchange(signed, longest)

    def all_to_all(self, what: str, parts: Sequence[memoryview]) -> list[memoryview]:
        """Send `parts[rank]`, which may be empty, to that member alone. Gives each sender's."""
        if self.size == 1:
            return list(parts)
        sent = [self._signed(NOTHING if to == self.rank else one) for to, one in enumerate(parts)]
        lengths = list(map(_length, sent))
        with self.agreed(what):
            message = _bytes_tensor(sum(lengths), *(part for one in sent for part in one))
            rows = self.host.all_to_all_uneven(message, lengths)
        received = [self._verified(row.numpy().data) for row in rows]
        received[self.rank] = parts[self.rank]
        return received

    def scatter(self, what: str, values: Sequence[Any] | None) -> Any:
        """This member's of the `values` that rank 0 passes."""
        parts = [NOTHING] * self.size
        if values is not None:
            parts[1:] = [pack([value]) for value in values[1:]]
        packed = self.all_to_all(what, parts)[0]
        return unpack(packed)[0] if values is None else values[0]

    def _signed(self, packed: memoryview) -> _Signed:
        """Whatever may be unpickled is sent this way. An empty message stays empty."""
        return packed, self.context.signer.tag(packed) if packed else b""

    def _verified(self, received: memoryview) -> memoryview:
        return self.context.signer.verified(received) if received else received

    def _exchange(self, signed: _Signed, longest: int) -> list[memoryview]:
        message = _bytes_tensor(8 + longest, _length(signed).to_bytes(8), *signed)
        rows = (row.data for row in self.host.all_gather(message).numpy())
        return [self._verified(row[8 : 8 + int.from_bytes(row[:8])]) for row in rows]

    def _agree(self, call: Call, size: int) -> int:
        # Every call opens with this one message, so different calls meet here, harmlessly.
        signature = xxhash.xxh32_intdigest(f"{call.number} {call.what}".encode())
        loop = self._open_loops[-1] if self._open_loops else 0
        header = torch.tensor([signature, -signature, loop, -loop, size], device="cpu")
        self.host.all_reduce(header, "max")
        highest, lowest, last_loop, first_loop, largest = header.tolist()
        if highest != -lowest or last_loop != -first_loop:
            self._explain(call, loop, same_call=highest == -lowest)
        return int(largest)

    def _explain(self, call: Call, loop: int, same_call: bool) -> None:
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        signed = self._signed(pack([call, loop, stack]))
        longest = torch.tensor([_length(signed)], device="cpu")
        self.host.all_reduce(longest, "max")
        found = map(unpack, self._exchange(signed, int(longest)))
        calls, loops, stacks = zip(*found, strict=True)
        # A process may leave a loop early and keep its iterator, while another runs it out.
        if same_call and len(set(loops) - {0}) == 1 and all(other == stack for other in stacks):
            return
        # All know of this fault and raise it; the watchdog must not find it a second time.
        self.recorder.history.clear()
        self.recorder.counts[self.name] = max(other.number for other in calls)
        advice = _LOOP_ADVICE if len(set(loops)) > 1 else RULE
        raise OutOfStepError(describe_calls(dict(zip(self.ranks, calls, strict=True)), advice))


def _length(signed: _Signed) -> int:
    return sum(map(len, signed))


def _bytes_tensor(size: int, *parts: bytes | memoryview) -> torch.Tensor:
    message = torch.zeros(size, dtype=torch.uint8, device="cpu")
    memory, start = message.numpy().data, 0
    for part in filter(None, parts):
        memory[start : start + len(part)] = part
        start += len(part)
    return message
