"""Lets `accelerate.utils` become `paceline.compat.utils` by search and replace."""

from typing import Any

from paceline.compat.shim import names


def __getattr__(name: str) -> Any:
    return names.find(name, __name__)
