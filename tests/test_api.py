"""The public surface is a promise: a released line of api.txt may be added to, never taken away.

After adding to the surface on purpose, run `python -m tests.test_api` to rewrite the snapshot.
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("api.txt")
PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ["paceline", "paceline.metrics", "paceline.tracking", "paceline.config"]
COMPAT_CLASSES = ["Accelerator", "PartialState", "GeneralTracker"]
COMMANDS = ["launch", "verify", "plan", "export", "accelerate"]


def signature(function):
    """Without annotations, whose text differs between versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    text = str(inspect.Signature([one for one in bare if not one.name.startswith("_")]))
    return re.sub(r"<(?:Signals\.(\w+): \d+|function (\w+) at \w+)>", r"\1\2", text)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield f"{name}: {' '.join(value.__members__)}"
    elif inspect.isclass(value):
        yield f"{name}{signature(value.__init__) if is_built_by_users(value) else ''}"
        for member in members(value):
            found = inspect.getattr_static(value, member, None)
            found = found.__func__ if isinstance(found, classmethod | staticmethod) else found
            is_field = member in getattr(value, "__dataclass_fields__", ())
            yield from describe(f"{name}.{member}", None if is_field else found)
    else:
        yield f"{name}{signature(value) if inspect.isfunction(value) else ''}"


def is_built_by_users(kind):
    returned_only = kind.__name__ in ("Group", "Grid", "Step", "Result", "Update")
    return inspect.isfunction(kind.__init__) and not (returned_only or kind.__name__ == "Sink")


def members(kind):
    if kind.__module__.startswith("paceline.compat") and kind.__name__ not in COMPAT_CLASSES:
        return []  # Only those that Accelerate has too are public.
    own = [base for base in kind.__mro__ if base.__module__.startswith("paceline")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    if dataclasses.is_dataclass(kind) and is_built_by_users(kind):
        names -= set(kind.__dataclass_fields__)  # The signature has them.
    return sorted(name for name in names if not name.startswith("_"))


def flags(name, parser):
    for action in parser._actions:
        yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}"
        if isinstance(action.choices, dict):
            for word, inner in action.choices.items():
                yield from flags(f"{name} {word}", inner)


def surface():
    for module in map(importlib.import_module, [*MODULES, "paceline.compat"]):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in COMMANDS:
        parser = importlib.import_module(f"paceline.cli.{command}")._parser()
        yield from flags(f"$ paceline {command}", parser)


def test_the_public_surface_is_the_snapshot():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


def test_the_manual_lists_every_public_name():
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)[`(]", PAGE.read_text()))
    for module in map(importlib.import_module, MODULES):
        assert set(module.__all__) <= listed


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
