"""A checkpoint's list of its files, and the checks that they are whole."""

import errno
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Protocol

import xxhash

from paceline.checkpoint.format.tensor_files import Written, write_file
from paceline.checkpoint.storage.pinning import MANIFEST as MANIFEST, Replaced
from paceline.urls import Location

FORMAT = 1
STATE = "state.json"

_MOST_BYTES = 2**25  # Enough for the manifest of 100,000 processes.
# Any other error may pass, and then a good checkpoint would have been passed over.
_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class Damaged(ValueError):
    """A file is not as it was written. An older checkpoint may still be whole."""


class OpenFolder(Protocol):
    """One checkpoint's files, which stay that checkpoint's whatever another job saves."""

    @property
    def path(self) -> Location: ...

    def reading(self, name: str) -> AbstractContextManager[BufferedIOBase]: ...

    def expect(self, spans: Iterable[tuple[str, int, int]]) -> None:
        """These will be read next, in this order. Each is a file's name, a start and a size."""

    def close(self) -> None: ...


def process_file(rank: int) -> str:
    return f"process-{rank:05}.json"


def tensor_file(rank: int) -> str:
    return f"tensors-{rank:05}.safetensors"


def write_json(path: Location, document: Any) -> Written:
    return write_file(path, [json.dumps(document, allow_nan=False).encode(), b"\n"])


@dataclass(frozen=True)
class Manifest:
    step: int
    processes: int
    files: Mapping[str, Written]

    def encoded(self) -> bytes:
        files = {name: file._asdict() for name, file in sorted(self.files.items())}
        body = {"format": FORMAT, "step": self.step, "processes": self.processes, "files": files}
        return json.dumps(body | {"checksum": _checksum(body)}, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, pinned: OpenFolder) -> "Manifest":
        """Raises `Damaged`, or a plain ValueError for one that must not be passed over."""
        folder, path = pinned.path, pinned.path / MANIFEST
        try:
            with noticing_damage(path), pinned.reading(MANIFEST) as file:
                if (size := _size_of(file)) > _MOST_BYTES:
                    raise Damaged(f"{path} has {size:,} bytes, which is too many for a manifest")
                body = json.loads(file.read(size))
            version, names = body["format"], list(body.get("files", ()))
        except Damaged:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged(f"{path} is not a checkpoint's manifest") from None
        # Before the checksum, which a later format may compute in another way.
        if type(version) is int and version > FORMAT:
            raise ValueError(
                f"{folder} has format {version}, but this Paceline reads up to format {FORMAT}. "
                "Upgrade Paceline."
            )
        for name in filter(_leads_outside, map(str, names)):
            raise ValueError(
                f"{path} lists {name[:200]!r}, but a checkpoint's files must be inside {folder}. "
                "Paceline did not write this manifest."
            )
        if body.pop("checksum", None) != _checksum(body):
            raise Damaged(f"{path} does not match its checksum")
        try:
            files = {name: Written(**entry) for name, entry in body["files"].items()}
            manifest = cls(body["step"], body["processes"], files)
            if len(files) == 2 * manifest.processes + 1 and manifest._has_every_file():
                return manifest
        except (KeyError, TypeError, AttributeError):
            pass
        raise Damaged(f"{path} does not list the files of a checkpoint")

    def verify(self, folder: OpenFolder, rank: int = 0, size: int = 1) -> None:
        """Read this process's share of the files, and raise `Damaged` where one has changed."""
        largest_first = sorted(self.files.items(), key=lambda item: -item[1].size)
        block = memoryview(bytearray(2**20))
        for name, written in largest_first[rank::size]:
            path, digest = folder.path / name, xxhash.xxh3_128()
            with noticing_damage(path), folder.reading(name) as file:
                if (found := _size_of(file)) != written.size:
                    raise Damaged(f"{path} has {found} bytes in place of {written.size}")
                while count := file.readinto(block):
                    digest.update(block[:count])
            if digest.hexdigest() != written.checksum:
                raise Damaged(f"{path} does not match its checksum")

    def _has_every_file(self) -> bool:
        ranks = range(self.processes)
        expected = {STATE, *map(process_file, ranks), *map(tensor_file, ranks)}
        return self.processes > 0 and expected == set(self.files)


def _checksum(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def _leads_outside(name: str) -> bool:
    paths = (PurePosixPath(name), PureWindowsPath(name))
    return any(path.anchor or ".." in path.parts for path in paths)


def _size_of(file: BufferedIOBase) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


@contextmanager
def noticing_damage(path: Location) -> Iterator[None]:
    try:
        yield
    except Replaced:
        raise
    except OSError as error:
        if error.errno not in _DAMAGE:
            advice = "Try again. If the fault stays, move this checkpoint away to load an older one"
            raise OSError(error.errno, f"{error.strerror}. {advice}", str(path)) from None
        raise Damaged(f"{path} cannot be read ({error.strerror})") from None
