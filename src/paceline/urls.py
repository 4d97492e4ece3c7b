"""Paths in an object store, or on any other file system of fsspec's, with bounded retries."""

import contextlib
import errno
import fnmatch
import functools
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeAlias, TypeVar

import fsspec

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger("paceline")

PATIENCE_SECONDS = 120.0  # For how long a request is made again.
FIRST_PATIENCE_SECONDS = 10.0  # At the start, a store that does not answer is more likely a typo.
REQUESTS = 8  # At once.
REQUEST_BYTES = 8 * 2**20

_LASTING = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EISDIR, errno.ENOTDIR)


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """Where it has a method of `Path`'s, that does the same. Failures are OSErrors that name it."""

    text: str

    def __str__(self) -> str:
        return re.sub(r"^(\s*\w+://[^/:@]*):[^/]*@", r"\1:***@", self.text)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        return Url(self.text.removesuffix("/") + f"/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        scheme, _, path = self.text.partition("://")
        return Url(f"{scheme}://{path.rpartition('/')[0]}") if "/" in path else self

    def check(self) -> None:
        """Raise now if the store cannot be used. The path itself need not exist."""
        with contextlib.suppress(FileNotFoundError):
            if self._ask(lambda store: store.ls(self.text), FIRST_PATIENCE_SECONDS):
                return
        if not _has_buckets(store := self._store()):
            return
        bucket = store.split_path(self.text)[0]
        try:
            self._ask(lambda store: store.info(bucket), FIRST_PATIENCE_SECONDS)
        except FileNotFoundError:
            words = f"There is no bucket {bucket!r}. Create it, or check its name and the endpoint"
            raise FileNotFoundError(errno.ENOENT, words, str(self)) from None
        except PermissionError:
            pass  # The keys may be good for one prefix only, and that could be listed.

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def iterdir(self) -> list["Url"]:
        """Empty if it is missing, since a store has no empty folders."""
        return [self / name for name in self._listing()]

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for name in fnmatch.filter(self._listing(), first):
            yield from (self / name).glob(rest) if rest else [self / name]

    def sizes(self) -> dict[str, int]:
        """Of the files in this folder."""
        return {name: one["size"] for name, one in self._listing().items() if one["type"] == "file"}

    def size(self) -> int:
        return int(self._ask(lambda store: store.size(self.text)))

    def version(self) -> object:
        """Changes when the file is replaced."""
        return self._ask(lambda store: store.ukey(self.text))

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        if stop is not None and stop <= (start or 0):
            return b""  # S3 answers an empty range with the whole object.
        return bytes(self._ask(lambda store: store.cat_file(self.text, start=start, end=stop)))

    def write(self, fill: Callable[[BinaryIO], T]) -> T:
        """Upload what `fill` writes. It is called again for each retry."""

        def upload(store: Any) -> T:
            with self._with_parent(store).open(self.text, "wb") as file:
                try:
                    return fill(file)
                except BaseException:
                    if isinstance(file, fsspec.spec.AbstractBufferedFile):
                        file.closed = True  # Closing it would publish the part that was written.
                        with contextlib.suppress(Exception):
                            file.discard()
                    raise

        return self._ask(upload)

    def write_bytes(self, contents: bytes, patience: float | None = None) -> None:
        self._ask(lambda store: self._with_parent(store).pipe_file(self.text, contents), patience)

    def create(self, contents: bytes) -> None:
        """Write it whole, or raise FileExistsError if someone else has."""
        try:
            self._ask(
                lambda one: self._with_parent(one).pipe_file(self.text, contents, mode="create")
            )
        except OSError as error:
            # Not every store says that the name is taken, and a retry may find its own first try.
            if error.errno not in (errno.EEXIST, errno.EINVAL) or not self.exists():
                raise
            if self.read_bytes() != contents:
                raise FileExistsError(errno.EEXIST, "It exists already", str(self)) from None

    def unlink(self) -> None:
        """Missing is as good."""
        with contextlib.suppress(FileNotFoundError):
            self._ask(lambda store: store.rm_file(self.text))

    def remove_files(self) -> None:
        """Remove a folder that holds only files."""
        at_once(Url.unlink, [self / name for name in self.sizes()])
        if not _has_buckets(store := self._store()):
            with contextlib.suppress(OSError):
                store.rmdir(self.text)

    def _kind(self) -> str | None:
        try:  # fsspec's `exists` takes any failure for a missing file.
            return str(self._ask(lambda store: store.info(self.text))["type"])
        except FileNotFoundError:
            return None

    def _listing(self) -> dict[str, dict[str, Any]]:
        try:
            found = self._ask(lambda store: store.ls(self.text, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        itself = self._store()._strip_protocol(self.text).strip("/")
        inside = (one for one in found if one["name"].strip("/") != itself)
        return {one["name"].rstrip("/").rpartition("/")[2]: one for one in inside}

    def _with_parent(self, store: Any) -> Any:
        if not _has_buckets(store):  # There, this would create a bucket whose name is a typo.
            store.makedirs(self.parent.text, exist_ok=True)
        return store

    def _store(self) -> Any:
        scheme, _, path = self.text.partition("://")
        return _client(f"{scheme}://{path.partition('/')[0]}", os.getpid())

    def _ask(self, request: Callable[[Any], T], patience: float | None = None) -> T:
        store, patience = self._store(), PATIENCE_SECONDS if patience is None else patience
        failed_at, pause = None, 0.2
        while True:
            try:
                return request(store)
            except Exception as error:
                if (lasting := self._lasting(error)) is error:
                    raise
                if lasting is not None:
                    raise lasting from error
                is_first, failed_at = failed_at is None, failed_at or time.monotonic()
                said = f"{type(error).__name__}: {error}"
                if (left := failed_at + patience - time.monotonic()) <= 0:
                    words = f"The store has failed for {patience:g} s ({said})"
                    raise OSError(errno.EIO, words, str(self)) from error
                if is_first:
                    logger.warning("%s: %s. Trying again for up to %g s.", self, said, patience)
            # Not from the `random` module's generator, which is the script's.
            time.sleep(min(left, pause * secrets.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, 10)

    def _lasting(self, error: Exception) -> Exception | None:
        """What to raise, unless the error may pass."""
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            words = (
                f"The store refuses this job ({error}). Give every machine credentials for it; "
                "for S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
            return OSError(errno.EACCES, words, str(self))
        for kind, code in ((FileNotFoundError, errno.ENOENT), (FileExistsError, errno.EEXIST)):
            if isinstance(error, kind):
                return OSError(code, os.strerror(code), str(self))
        if isinstance(error, OSError) and error.errno in _LASTING:
            return OSError(error.errno, error.strerror, str(self))
        if isinstance(error, NotImplementedError):
            return OSError(errno.ENOTSUP, "This kind of store cannot do that", str(self))
        is_a_mistake = isinstance(error, ValueError | TypeError | MemoryError)
        return error if is_a_mistake or "Validation" in type(error).__name__ else None


Location: TypeAlias = Path | Url


def location_of(given: str | os.PathLike[str]) -> Location:
    text = os.fspath(given)
    found = re.match(r"([a-zA-Z][\w+.-]*)((?:::[\w+.-]+)*):(//?)(.*)", text.lstrip(), re.DOTALL)
    if not found or (found[3] == "/" and found[1] not in fsspec.available_protocols()):
        return Path(given).expanduser()
    scheme, chained, slashes, path = found.groups()
    if text != text.strip():
        raise ValueError(f"{str(Url(text))!r} begins or ends with white space. Remove that.")
    if scheme in ("file", "local"):
        return Path(fsspec.core.strip_protocol(text))
    if slashes == "/":
        raise ValueError(
            f"{text!r} has lost a slash, as a URL does in a pathlib.Path. Give the URL as text: "
            f"'{scheme}://{path}'."
        )
    if chained or not path.strip("/"):
        rule = "a cache would hide what other jobs write" if chained else "it names no place"
        raise ValueError(f"{Url(text)} cannot be used: {rule}. Give a URL like s3://bucket/run.")
    if scheme.lower() not in fsspec.available_protocols():
        raise ValueError(
            f"{Url(text)} has the protocol {scheme!r}, which fsspec does not know. Give a folder, "
            "or a URL like s3://bucket/run or gs://bucket/run."
        )
    return Url(f"{scheme.lower()}://{path.rstrip('/')}")


def size_of(path: Location) -> int:
    return path.size() if isinstance(path, Url) else path.stat().st_size


def read_span(path: Location, start: int, size: int) -> bytes:
    """Fewer bytes where the file ends first."""
    if isinstance(path, Path):
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(size)
    stop = start + size
    starts = range(start, stop, REQUEST_BYTES)
    return b"".join(at_once(lambda at: path.read_bytes(at, min(at + REQUEST_BYTES, stop)), starts))


def at_once(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Side by side, since each request to a store spends most of its time waiting."""
    with ThreadPoolExecutor(REQUESTS, "paceline-store") as pool:
        return list(pool.map(request, items))


@functools.cache
def _client(root: str, pid: int) -> Any:
    """One for each process, since a client does not survive a fork."""
    store, _ = fsspec.core.url_to_fs(root, skip_instance_cache=True)
    store.dircache.use_listings_cache = False  # It would hide what other processes write.
    return store


def _has_buckets(store: Any) -> bool:
    return hasattr(store, "split_path")
