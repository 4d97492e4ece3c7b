"""A checkpoint in an object store, where each byte is verified as it arrives, and fetched once.

A file's own checksum would need all of it, so a save there also records one for each block.
"""

import contextlib
import io
import json
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import xxhash

from paceline.checkpoint.format.manifest import (
    MANIFEST,
    Damaged,
    Manifest,
    process_file,
    tensor_file,
)
from paceline.checkpoint.format.tensor_files import Written
from paceline.checkpoint.storage.pinning import Replaced
from paceline.urls import REQUEST_BYTES, REQUESTS, Url, read_span

BLOCK_BYTES = 256 * 2**10
_DIGITS = 16  # Of a block's checksum.
_KEPT_BLOCKS = 128  # Small tensors share blocks.


def block_checksums(pieces: Iterable[bytes | memoryview]) -> str:
    """Of the file that these make up."""
    found, digest, filled = [], xxhash.xxh3_64(), 0
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            part, rest = rest[: BLOCK_BYTES - filled], rest[BLOCK_BYTES - filled :]
            digest.update(part)
            if not (filled := (filled + len(part)) % BLOCK_BYTES):
                found.append(digest.hexdigest())
                digest.reset()
    return "".join(found) + (digest.hexdigest() if filled else "")


class _Run(NamedTuple):
    """Blocks that one request fetches."""

    name: str
    blocks: range


class UploadedFolder:
    """Any read may raise `Damaged` or `Replaced`. None gives out a byte that is not as saved."""

    def __init__(self, path: Url) -> None:
        self.path = path
        self._files: Mapping[str, Written] = {}
        self._process_files: dict[str, str] = {}
        self._documents: dict[str, bytes] = {}
        self._checksums: dict[str, str] = {}
        self._kept: OrderedDict[tuple[str, int], memoryview] = OrderedDict()
        self._planned: deque[_Run] = deque()
        self._fetching: deque[tuple[_Run, Future[list[memoryview]]]] = deque()
        self._pool = ThreadPoolExecutor(REQUESTS, "paceline-store")

    def verify(self, manifest: Manifest, rank: int) -> None:
        """What one listing can tell. The rest is verified when it is read."""
        self._files = manifest.files
        self._process_files = {tensor_file(n): process_file(n) for n in range(manifest.processes)}
        sizes = self.path.sizes() if rank == 0 else {}
        for name, written in manifest.files.items() if rank == 0 else ():
            if name not in sizes:
                raise self._missing(name)
            if sizes[name] != written.size:
                raise Damaged(
                    f"{self.path / name} has {sizes[name]} bytes in place of {written.size}"
                )

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[io.BufferedIOBase]:
        if name in self._process_files:
            yield _File(self._files[name].size, partial(self._copy, name))
        elif name == MANIFEST:
            with self._noticing_loss(name):
                size = (self.path / name).size()
            yield _File(size, self._copy_manifest)
        else:
            yield io.BytesIO(self._document(name))

    def expect(self, spans: Iterable[tuple[str, int, int]]) -> None:
        self._give_up()
        runs, seen = self._planned, set(self._kept)
        for name, start, size in spans:
            self._load_checksums(name)
            for block in _blocks(start, size):
                if (name, block) in seen:
                    continue
                seen.add((name, block))
                last = runs[-1].blocks if runs and runs[-1].name == name else range(0)
                if last and last.stop == block and len(last) * BLOCK_BYTES < REQUEST_BYTES:
                    runs[-1] = _Run(name, range(last.start, block + 1))
                else:
                    runs.append(_Run(name, range(block, block + 1)))
        self._fetch_ahead()

    def close(self) -> None:
        self._give_up()
        self._kept.clear()
        self._pool.shutdown(wait=False)

    def _copy_manifest(self, start: int, memory: memoryview) -> None:
        with self._noticing_loss(MANIFEST):
            found = read_span(self.path / MANIFEST, start, len(memory))
        memory[: len(found)] = found

    def _copy(self, name: str, start: int, memory: memoryview) -> None:
        if not self._fetching:
            self.expect([(name, start, len(memory))])
        done = 0
        for block in _blocks(start, len(memory)):
            part = self._block(name, block)[(start + done) % BLOCK_BYTES :][: len(memory) - done]
            memory[done : done + len(part)] = part
            done += len(part)

    def _block(self, name: str, block: int) -> memoryview:
        if (name, block) not in self._kept:
            run = self._fetching[0][0] if self._fetching else None
            if run and run.name == name and block in run.blocks:
                fetched = self._fetching.popleft()[1].result()
                self._fetch_ahead()
            else:
                self._load_checksums(name)
                fetched = self._fetch(run := _Run(name, range(block, block + 1)))
            self._kept.update(zip(((name, one) for one in run.blocks), fetched, strict=True))
        self._kept.move_to_end((name, block))
        while len(self._kept) > _KEPT_BLOCKS:
            self._kept.popitem(last=False)
        return self._kept[name, block]

    def _fetch_ahead(self) -> None:
        while self._planned and len(self._fetching) < REQUESTS:
            run = self._planned.popleft()
            self._fetching.append((run, self._pool.submit(self._fetch, run)))

    def _give_up(self) -> None:
        self._planned.clear()
        while self._fetching:
            self._fetching.pop()[1].cancel()

    def _fetch(self, run: _Run) -> list[memoryview]:
        name, blocks = run
        start, stop = blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES
        with self._noticing_loss(name):
            found = (self.path / name).read_bytes(start, min(stop, self._files[name].size))
        expected = self._checksums[name][blocks.start * _DIGITS : blocks.stop * _DIGITS]
        if block_checksums([found]) != expected:
            raise self._changed(name)
        return [
            memoryview(found)[at : at + BLOCK_BYTES] for at in range(0, len(found), BLOCK_BYTES)
        ]

    def _document(self, name: str) -> bytes:
        if name not in self._documents:
            self._documents[name] = b"".join(self._whole(name))
        return self._documents[name]

    def _load_checksums(self, name: str) -> None:
        """A checkpoint that was saved to a folder and copied here has none, and is read twice."""
        if name not in self._checksums:
            recorded = json.loads(self._document(self._process_files[name])).get("blocks")
            self._checksums[name] = recorded or block_checksums(self._whole(name))

    def _whole(self, name: str) -> Iterator[bytes]:
        size, checksum = self._files[name]
        digest, stride = xxhash.xxh3_128(), REQUESTS * REQUEST_BYTES
        for start in range(0, size, stride):
            with self._noticing_loss(name):
                piece = read_span(self.path / name, start, min(stride, size - start))
            digest.update(piece)
            yield piece
        if digest.hexdigest() != checksum:
            raise self._changed(name)

    @contextlib.contextmanager
    def _noticing_loss(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._missing(name) from None

    def _missing(self, name: str) -> Exception:
        if (self.path / MANIFEST).exists():  # A removal begins with it.
            return Damaged(f"{self.path / name} is missing")
        return Replaced(
            f"{self.path} was removed while it was being read. Try again, or read a copy."
        )

    def _changed(self, name: str) -> Damaged:
        return Damaged(f"{self.path / name} does not match its checksum")


def _blocks(start: int, size: int) -> range:
    return range(start // BLOCK_BYTES, -(-(start + size) // BLOCK_BYTES)) if size else range(0)


class _File(io.BufferedIOBase):
    def __init__(self, size: int, copy: Callable[[int, memoryview], None]) -> None:
        self._size, self._copy, self._at = size, copy, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer)[: max(0, self._size - self._at)]
        self._copy(self._at, memory)
        self._at += len(memory)
        return len(memory)

    def read(self, size: int | None = -1) -> bytes:
        memory = bytearray(self._size if size is None or size < 0 else size)
        return bytes(memory[: self.readinto(memory)])
