"""What each rank has for itself, left in a store so that it outlives the rank.

A background thread deposits a mark's `PerProcess` values. Those that are `alike`, such as the
global generators, go only when they change. So most jobs deposit once, and no step ever waits.
"""

import base64
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from paceline.checkpoint.format.values import (
    Decoder,
    Encoder,
    Place,
    dtype_name,
    dtype_named,
    spell,
)
from paceline.checkpoint.rescue.marks import MOST_COPIED_BYTES, Mark, Own
from paceline.group.monitor.flight_recorder import FlightRecorder
from paceline.group.threads import start_daemon
from paceline.tensors.device import is_readable
from paceline.tensors.memory import as_bytes
from paceline.tensors.sharded import ShardedValue

logger = logging.getLogger("paceline")

_SLOTS = 4  # A lost rank may have been a few marks ahead of the survivors.
_MOST_BYTES = 2**19  # Of one value. With its escapes, etcd takes little more.
_REMEMBERED_CHANGES = 1024
_CATCH_UP_SECONDS = 3.0


class Unknown(Exception):
    """What a lost rank had cannot be told. The message says why."""


class _Pending(NamedTuple):
    serial: int
    own: list[Own]
    shared: dict[str, Any]


class _Digests(NamedTuple):
    serial: int
    own: list[int]
    shared: dict[str, int]


class Deposits:
    """`shared` names the objects that might differ between ranks without saying so."""

    def __init__(
        self, store: dist.Store, recorder: FlightRecorder, shared: Collection[str]
    ) -> None:
        self._store, self._recorder, self._shared = store, recorder, shared
        self._changes: deque[_Digests] = deque(maxlen=_REMEMBERED_CHANGES)
        self._pending: list[_Pending] = []
        self._is_closed = self._is_busy = self._has_warned = False
        self._sent: dict[str, tuple[int, str]] = {}  # How often each has changed, and the last.
        self._news = threading.Condition()
        start_daemon("deposits", self._work)

    def add(self, mark: Mark) -> None:
        with self._news:
            self._pending.append(_Pending(mark.serial, mark.own, self._shared_of(mark)))
            self._news.notify_all()

    def catch_up(self, seconds: float = _CATCH_UP_SECONDS) -> bool:
        with self._news:
            return self._news.wait_for(lambda: not (self._pending or self._is_busy), seconds)

    def close(self) -> None:
        with self._news:
            self._is_closed = True
            self._news.notify_all()

    def shared_digests(self, mark: Mark) -> dict[str, int]:
        return _shared_digests(self._shared_of(mark))

    def own_of(self, read: Callable[[str], Any], rank: int, mark: Mark) -> list[Any]:
        """The values of `mark.own` on a rank that cannot be asked. Raises `Unknown`.

        Where that rank's last deposit is older than the mark, an `alike` value is still known if
        this rank's has not changed since then, or was the same as that rank's then.
        """
        keys = (_key(rank, "entry", slot) for slot in range(_SLOTS))
        found = list(filter(None, map(read, keys)))
        earlier = [one for one in found if one["serial"] <= mark.serial]
        if not earlier:
            raise Unknown(f"process {rank} had not yet passed on what it has for itself")
        last = max(earlier, key=lambda one: one["serial"])
        self.catch_up()
        then = next((d for d in reversed(self._changes.copy()) if d.serial <= last["serial"]), None)
        if then is None or len(last["own"]) != len(mark.own) or len(then.own) != len(mark.own):
            raise Unknown(f"what process {rank} has for itself is not known")
        for name, digest in last["shared"].items() if rank == 0 else ():
            if then.shared[name] != digest:
                raise Unknown(f"{name} differed between the processes, and process 0's is lost")
        values = []
        for ours, was, key, theirs in zip(
            mark.own, then.own, last["keys"], last["own"], strict=True
        ):
            if key is None:
                raise Unknown(f"process {rank}'s {spell(ours.place)} is too large to pass on")
            if last["serial"] == mark.serial or (ours.alike and _digest(_packed(ours)) == was):
                if _digest(text := read(key)) == theirs:  # Or a later one has taken its slot.
                    values.append(_Inline().decode(json.loads(text)))
                    continue
            elif ours.alike and theirs == was:
                values.append(ours.value)
                continue
            raise Unknown(f"process {rank} had not yet passed on its {spell(ours.place)}")
        return values

    def _shared_of(self, mark: Mark) -> dict[str, Any]:
        return {name: mark.trees[name] for name in self._shared}

    def _work(self) -> None:
        while True:
            with self._news:
                self._is_busy = False
                self._news.notify_all()
                self._news.wait_for(lambda: self._pending or self._is_closed)
                if self._is_closed:
                    return
                pending, self._pending, self._is_busy = self._pending, [], True
            try:
                self._deposit(pending)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                if not (self._has_warned or self._recorder.failure):
                    self._has_warned = True
                    logger.warning(
                        f"Process {self._recorder.rank} could not pass on its own state, so a save "
                        f"on failure may lack it: {error}"
                    )

    def _deposit(self, pending: list[_Pending]) -> None:
        """Only the newest goes out, so that a slow store holds nothing up."""
        is_due = "entry" not in self._sent
        for serial, own, shared in pending:
            packed = list(map(_packed, own))
            now = _Digests(serial, list(map(_digest, packed)), _shared_digests(shared))
            last = self._changes[-1] if self._changes else None
            if last is None or last[1:] != now[1:]:
                self._changes.append(now)
                is_due |= last is None or last.own != now.own or self._recorder.rank == 0
            is_due |= not all(one.alike for one in own)
        # After an abort, what was read from a device may never have been summed.
        if is_due and self._recorder.failure is None:
            keys = [self._put(f"value-{index}", one) for index, one in enumerate(packed)]
            entry = {"serial": serial, "keys": keys, "own": now.own, "shared": now.shared}
            self._put("entry", json.dumps(entry))

    def _put(self, name: str, text: str | None) -> str | None:
        """Gives its key. What has not changed is not sent again."""
        if text is None:
            return None
        count, last = self._sent.get(name, (-1, None))
        key = _key(self._recorder.rank, name, count := count + (text != last))
        if text != last:
            self._store.set(key, text if name == "entry" else json.dumps(text))
            self._sent[name] = count, text
        return key


def _key(rank: int, name: str, count: int) -> str:
    return f"own/{rank}/{name}/{count % _SLOTS}"


class _TooLarge(Exception):
    pass


class _Inline(Encoder, Decoder):
    """JSON in which a tensor's key holds its bytes."""

    def tensor(self, tensor: Any, place: Place = ()) -> Any:
        if isinstance(tensor, str):
            return self.contents(tensor)
        if isinstance(tensor, ShardedValue) or tensor.nbytes > MOST_COPIED_BYTES:
            raise _TooLarge  # The mark has no copy of it, so it may have changed since.
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        raw = base64.b64encode(as_bytes(plain).numpy().data).decode()
        return f"{dtype_name(tensor.dtype)} {','.join(map(str, tensor.shape))} {raw}"

    def contents(self, key: str) -> Tensor:
        dtype, sizes, raw = key.split(" ")
        shape = [int(size) for size in sizes.split(",") if size]
        tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
        as_bytes(tensor).numpy().data[:] = base64.b64decode(raw)
        return tensor

    def per_process(self, value: Any, place: Place = ()) -> NoReturn:
        raise TypeError(f"{spell(place)} is a PerProcess inside another. Keep the outer one.")


class _Outline(_Inline):
    """Only what can be read at no cost: values, and small tensors on the CPU."""

    def tensor(self, tensor: Any, place: Place = ()) -> Any:
        is_cheap = type(tensor) is Tensor and is_readable(tensor) and tensor.numel() <= 64
        return super().tensor(tensor, place) if is_cheap else ""

    def per_process(self, value: Any, place: Place = ()) -> Any:
        return 0


def _packed(own: Own) -> str | None:
    try:
        text = json.dumps(_Inline().encode(own.value, own.place))
    except _TooLarge:
        return None
    return text if len(text) <= _MOST_BYTES else None


def _digest(text: str | None) -> int:
    return xxhash.xxh3_64_intdigest((text or "").encode())


def _shared_digests(trees: dict[str, Any]) -> dict[str, int]:
    return {name: _digest(ascii(_Outline().encode(tree, (name,)))) for name, tree in trees.items()}
