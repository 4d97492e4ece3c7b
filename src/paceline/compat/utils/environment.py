"""Accelerate's environment variables. transformers reads them too, so the launcher sets them."""

import contextlib
import inspect
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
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


def get_int_from_env(env_keys: Iterable[str], default: int) -> int:
    """The first of these variables that is set and not negative."""
    numbers = (whole_number(name) for name in env_keys)
    return next((number for number in numbers if number is not None and number >= 0), default)


def enable_fsdp_ram_efficient_loading() -> None:
    """Have transformers load weights on the main process alone. It does so only under FSDP."""
    os.environ.setdefault("ACCELERATE_USE_FSDP", "True")
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "True"


def disable_fsdp_ram_efficient_loading() -> None:
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "False"


def convert_dict_to_env_variables(current_env: Mapping[str, str]) -> list[str]:
    """Lines of `NAME=value`, as in DeepSpeed's `.deepspeed_env`, which has no way to quote."""
    lines = []
    for name, value in current_env.items():
        if name and value and not re.search(r"[;<> \n]", name + value):
            lines.append(f"{name}={value}\n")
        else:  # Without the value, which may be a secret.
            logging.getLogger("accelerate.utils.environment").warning(
                "The variable %r is left out: it is empty, or holds a space, a line break, "
                "';', '<' or '>'.",
                name,
            )
    return lines


def patch_environment(**kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """Set variables, their names in capitals, for the length of a block."""
    return patched(**{name.upper(): str(value) for name, value in kwargs.items()})


@contextlib.contextmanager
def _restored(prefix: str) -> Iterator[None]:
    """Undo whatever the block does to the variables whose names start with `prefix`."""
    earlier = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
    try:
        yield
    finally:
        for name in os.environ.keys() - earlier.keys():
            if name.startswith(prefix):
                del os.environ[name]
        os.environ.update(earlier)


@contextlib.contextmanager
def clear_environment() -> Iterator[None]:
    """Run a block without any variables. Those that it sets are dropped afterwards."""
    with _restored(""):
        os.environ.clear()
        yield


def purge_accelerate_environment(func_or_cls: Any) -> Any:
    """Decorate a test, or a class of tests, so that its changes to ACCELERATE_* end with it."""
    if not isinstance(func_or_cls, type):
        return _restored("ACCELERATE_")(func_or_cls)
    base: Any = func_or_cls
    own_hook = vars(base).get("__init_subclass__")

    def on_subclass(cls: type, /, **kwargs: Any) -> None:
        if own_hook is None:
            super(base, cls).__init_subclass__(**kwargs)
        else:
            own_hook.__func__(cls, **kwargs)
        _purge_tests(cls)

    _purge_tests(base)
    base.__init_subclass__ = classmethod(on_subclass)
    return base


def _purge_tests(cls: type) -> None:
    for name in dir(cls):
        method = inspect.getattr_static(cls, name, None)
        is_test = name.startswith("test") or name in ("setUp", "tearDown")
        if is_test and inspect.isfunction(method):
            setattr(cls, name, purge_accelerate_environment(method))
