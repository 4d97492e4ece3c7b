"""A key-value store in an elastic job's rendezvous, which a rank reaches through its launcher."""

import base64
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.03


class RelayedStore(dist.Store):
    """It is built on two requests: read a value with its version, and replace that version."""

    timeout: timedelta

    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__()
        self._ask = ask

    def set(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda _: _bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._read(key)[0] or b""

    def add(self, key: str, value: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + value)) or 0)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        def replace(old: bytes | None) -> bytes | None:
            return _bytes(desired) if (old or b"") == _bytes(expected) else old

        found = self._update(key, replace)
        return _bytes(expected) if found is None else found

    def delete_key(self, key: str) -> bool:
        existed = self.check([key])
        self._update(key, lambda _: None)
        return existed

    deleteKey = delete_key  # The name by which a `PrefixStore` calls it.

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._read(key)[0] is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        seconds = (timeout or self.timeout).total_seconds()
        deadline = time.monotonic() + seconds
        for key in keys:
            while not self.check([key]):
                if time.monotonic() > deadline:
                    raise dist.DistStoreError(f"The key {key!r} was not set in {seconds:g} s.")
                time.sleep(_POLL_SECONDS)

    def _read(self, key: str) -> tuple[bytes | None, int]:
        text, version = self._ask("read", key)
        return None if text is None else base64.b64decode(text), version

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        while True:
            old, version = self._read(key)
            new = change(old)
            text = None if new is None else base64.b64encode(new).decode()
            if new == old or self._ask("replace", key, text, version):
                return new


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
