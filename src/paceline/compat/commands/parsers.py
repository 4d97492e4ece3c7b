"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from typing import Any


def new_parser(
    subparsers: Any, name: str, purpose: str, func: Callable[[Any], object], **options: Any
) -> argparse.ArgumentParser:
    """A parser of its own if `subparsers` is None, as libraries ask for one."""
    options = {"description": f"{purpose[0].upper()}{purpose[1:]}.", **options}
    parser: argparse.ArgumentParser
    if subparsers is None:
        parser = argparse.ArgumentParser(f"paceline accelerate {name}", **options)
    else:
        parser = subparsers.add_parser(name, help=purpose, **options)
    parser.set_defaults(func=func)
    return parser


def add_flag(parser: argparse.ArgumentParser, name: str, *short: str, **options: Any) -> None:
    """With underscores, and with hyphens, which the help leaves out."""
    options = {"dest": name, **options}
    parser.add_argument(f"--{name}", *short, **options)
    if "_" in name:
        options["help"] = argparse.SUPPRESS
        parser.add_argument(f"--{name.replace('_', '-')}", **options)
