"""Turn one value into its annotated type. pydantic converts; this says what it may."""

import enum
import os
import sys
from decimal import Decimal, InvalidOperation
from typing import Any

from paceline.config import schema
from paceline.documents import Unquoted, resolve
from paceline.extras import require

_MAX_DIGITS = 100


class Word(Unquoted):
    """A flag's only word, which may also stand for a list of one."""

    __slots__ = ()


class WrongType(Exception):
    """The value is not of this type. Holds the reason, where the type alone does not tell it."""


class Converter:
    """Converts values, building one validator for each type that it meets."""

    def __init__(self) -> None:
        self._pydantic = require("pydantic", extra="config")
        self._adapters: dict[int, tuple[Any, Any]] = {}

    def convert(self, option: Any, given: Any) -> Any:
        cls, value = schema.origin(option), resolve(given)
        if cls in (Any, object):
            return value
        if schema.choices(option):
            return _choose(option, given)
        if cls is type(None):
            if not is_null(given):
                raise WrongType
            return None
        is_class = isinstance(cls, type)
        if is_class and issubclass(cls, str | bytes | os.PathLike):
            if isinstance(given, Word) or (isinstance(given, Unquoted) and value is not None):
                value = str(given)
            elif isinstance(value, os.PathLike) and cls is str:
                value = os.fspath(value)
        elif isinstance(value, bool) and cls is not bool:
            raise WrongType  # Python would take it for 1 or 0.
        elif cls is int and isinstance(given, str):
            value = _whole_number(given, value)
        elif cls is Decimal and isinstance(given, Unquoted):
            value = str(given)
        elif is_class and cls.__module__ == "torch" and cls.__name__ == "dtype":
            # Whoever annotated a field with it has imported torch.
            value = vars(sys.modules["torch"]).get(str(value).removeprefix("torch."))
        elif is_class and cls.__module__ == "torch" and cls.__name__ == "device":
            value = _device(cls, value)
        return self.validate(option, value)

    def validate(self, annotation: Any, value: Any) -> Any:
        # By identity, as not every annotation is hashable; the entry keeps it alive.
        if id(annotation) not in self._adapters:
            rules = self._pydantic.ConfigDict(arbitrary_types_allowed=True, extra="forbid")
            # Inside a tuple, since pydantic takes no rules for a bare TypedDict or model.
            adapter = self._pydantic.TypeAdapter(tuple[annotation], config=rules)
            self._adapters[id(annotation)] = annotation, adapter
        try:
            return self._adapters[id(annotation)][1].validate_python((value,))[0]
        except self._pydantic.ValidationError as error:
            first = error.errors()[0]
            inner = ".".join(map(str, first["loc"][1:])) if isinstance(value, dict) else ""
            if inner:
                raise WrongType(f"{inner}: {first['msg']}") from None
            obvious = first["type"].endswith(("_type", "_parsing", "is_instance_of", "subclass_of"))
            raise WrongType("" if obvious else first["msg"]) from None


def is_null(given: Any) -> bool:
    if isinstance(given, Unquoted):
        return given.value is None or given.lower() == "none"
    return given is None


def _choose(option: Any, given: Any) -> Any:
    choices, value = schema.choices(option), resolve(given)
    for name, choice in choices:
        plain = choice.value if isinstance(choice, enum.Enum) else choice
        same_number = type(plain) is float and type(value) is int
        if value is choice or ((type(plain) is type(value) or same_number) and plain == value):
            return choice
        if isinstance(given, str) and given in (name, plain):
            return choice
    for name, choice in choices:
        spellings = (name.casefold(), str(getattr(choice, "value", name)).casefold())
        if isinstance(given, str) and given.casefold() in spellings:
            return choice
    raise WrongType


def _whole_number(text: str, fallback: Any) -> Any:
    """`1e6` as an int, without the rounding of a float."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return fallback
    whole = number.is_finite() and number.adjusted() < _MAX_DIGITS and number == int(number)
    return int(number) if whole else fallback


def _device(cls: type, value: Any) -> Any:
    try:
        return cls(value) if isinstance(value, str) else value
    except RuntimeError as error:
        raise WrongType(str(error)) from None
