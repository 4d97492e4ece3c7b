"""Setting environment variables for a while, for libraries that read nothing else."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def patched(**values: str | None) -> Iterator[None]:
    """None unsets a variable. Whatever else the block sets stays."""
    earlier = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(earlier)


def _assign(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
