"""Sending functions to other processes, those of scripts and notebook cells too."""

import io
import linecache
import marshal
import os
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


def dumps(value: object) -> bytes:
    """As `cloudpickle.dumps`, but tracebacks and errors still show each function's own lines."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class Pickled:
    """A call that stays bytes until it is made, so that the forkserver imports no user code."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = dumps((function, args))

    def __call__(self) -> Any:
        function, args = pickle.loads(self._call)
        return function(*args)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, CodeType):
            return super().reducer_override(obj)
        # A notebook keeps a cell's text in `linecache`, under the name of no real file.
        source = None if os.path.exists(obj.co_filename) else linecache.cache.get(obj.co_filename)
        return _code, (marshal.dumps(obj), source if source and len(source) > 1 else None)


def _code(marshalled: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if source is not None:
        linecache.cache.setdefault(code.co_filename, source)
    return code
