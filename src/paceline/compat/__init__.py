"""Accelerate's API on Paceline's parts. `install()` makes `import accelerate` lead here.

Every supported name imports from this module, whichever of Accelerate's it comes from.
"""

from typing import Any as _Any

from paceline.compat.shim import names as _names
from paceline.compat.shim.finder import install

__all__ = ["install", *_names.HOMES]


def __getattr__(name: str) -> _Any:
    return _names.find(name, __name__)


def __dir__() -> list[str]:
    return sorted(__all__)
