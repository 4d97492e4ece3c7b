"""Accelerate's environment variables. transformers reads them too, so the launcher sets them."""

import contextlib
import os
from typing import Any

from paceline.environment import patched

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")


def text(name: str) -> str | None:
    return os.environ.get(name) or None


def flag(name: str, default: bool = False) -> bool:
    value = text(name)
    return default if value is None else truth(value, name)


def whole_number(name: str) -> int | None:
    value = text(name)
    if value in (None, "auto"):
        return None
    try:
        return int(str(value))
    except ValueError:
        raise ValueError(f"{name}={value!r}: give a whole number.") from None


def truth(value: object, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"{name}={value!r}: write true or false.")
    return word in _TRUE


def str_to_bool(value: str, to_bool: bool = False) -> int | bool:
    found = truth(value, "value")
    return found if to_bool else int(found)


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    return flag(key, default)


def parse_choice_from_env(key: str, default: str = "no") -> str:
    return os.environ.get(key, str(default))


def patch_environment(**kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """Set variables, their names in capitals, for the length of a block."""
    return patched(**{name.upper(): str(value) for name, value in kwargs.items()})
