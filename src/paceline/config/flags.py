"""Flags over a file. tyro reads the command line; the words then take a file's way into types."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from paceline import documents
from paceline.config import comments, schema
from paceline.config.building import build, in_file
from paceline.config.schema import KIND
from paceline.config.values import Word, is_null
from paceline.config.writing import plain
from paceline.documents import Key, Unquoted, key_name, shortened
from paceline.extras import require

T = TypeVar("T")

_FILE = "config"
_FILE_HELP = "A YAML, JSON or TOML file of these settings. Later files beat it, and flags beat all."


def parse(cls: type[T], argv: Sequence[str] | None = None) -> T:
    """Build the dataclass `cls` from flags (`--optim.lr 3e-4`) laid over `--config FILE`.

    `optim.lr=3e-4` is a flag too. Of several files, each is laid over those before it.
    `argv` defaults to the script's own arguments. Like any command line, this prints and exits:
    with status 0 for `--help`, and with status 2 where a flag or the file does not fit.
    """
    schema.check_class(cls)
    if isinstance(argv, str):
        raise TypeError(
            f"argv={shortened(argv, 200)!r}: expected a list of words, as shlex.split(argv) gives."
        )
    if _FILE in schema.settings_of(cls):
        raise TypeError(f"{cls.__name__}.{_FILE} clashes with the flag --{_FILE} FILE. Rename it.")
    argv = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    flags = _flags([cls], (), None, ())
    paths, argv = _files_and_flags(argv, flags)
    words = _read_command_line(cls, flags, argv)
    files: list[tuple[str, Any]] = []
    # `--strategy fsdp` sets the kind alone, and leaves the section's other keys to the file.
    for flag in _walk(flags):
        if len(flag.classes) > 1 and schema.find_kind(flag.classes, words.get(flag.key, [0])[0]):
            words.setdefault((*flag.key, KIND), words.pop(flag.key))

    def place(key: Key) -> str:
        flagged = any(key[: len(flag)] == flag for flag in words)
        if not files or flagged:
            return f"--{key_name(key)}" if key else ""
        inside = [f"--{key_name(flag)}" for flag in words if flag[: len(key)] == key]
        path = max(reversed(files), key=lambda file: _depth_in(file[1], key))[0]
        return in_file(path, key) + (f" (with {', '.join(inside)})" if inside else "")

    try:
        files += [(path, documents.read(path, as_written=True)) for path in paths]
        values: dict[Any, Any] = {}
        for _, later in files:
            values = _merged(values, later, flags)
        return build(cls, _lay_over(values, flags, words), place)
    except (ValueError, OSError) as error:
        print(shortened(f"error: {error}"), file=sys.stderr)
        raise SystemExit(2) from error


@dataclasses.dataclass
class _Flag:
    """One key. Where a union's dataclasses share a key, they share its flag."""

    key: Key
    annotations: list[Any] = dataclasses.field(default_factory=list)
    help: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Kinds, by text.
    classes: list[Any] = dataclasses.field(default_factory=list)
    preset: Any = None
    inner: "list[_Flag]" = dataclasses.field(default_factory=list)

    @property
    def options(self) -> list[Any]:
        return [option for each in self.annotations for option in schema.options(each)]

    @property
    def takes_words(self) -> bool:
        """False for a plain section, which only its inner flags set."""
        return len(self.options) > 1 or not self.inner


def _flags(classes: list[Any], key: Key, preset: Any, outer: tuple[Any, ...]) -> list[_Flag]:
    flags: dict[str, _Flag] = {}
    if len(classes) > 1:
        chosen = type(preset) in classes
        default = f"default: {schema.kind_of(type(preset))}" if chosen else "no default"
        kinds: Any = Literal.__getitem__(tuple(map(schema.kind_of, classes)))
        flags[KIND] = _Flag((*key, KIND), [kinds], {f"({default})": []})
    for cls in classes:
        texts = comments.field_help(cls)
        label = [schema.kind_of(cls)] if len(classes) > 1 else []
        for name, setting in schema.settings_of(cls).items():
            if name == KIND and label:
                continue
            inherits = type(preset) is cls and setting.stored
            default = getattr(preset, name) if inherits else setting.default()
            flag = flags.setdefault(name, _Flag((*key, name)))
            flag.annotations.append(setting.annotation)
            inner = schema.sections(setting.annotation)
            if isinstance(default, tuple(inner)):
                inner, flag.preset = [*inner, type(default)], default
            flag.classes = list(dict.fromkeys([*flag.classes, *inner]))
            text = f"{texts.get(name, '')} {_default_text(setting.annotation, default)}"
            flag.help.setdefault(text.strip(), []).extend(label)
    for flag in flags.values():
        if not set(flag.classes) & {*outer, *classes}:  # A class within itself has no last flag.
            flag.inner = _flags(flag.classes, flag.key, flag.preset, (*outer, *classes))
    return list(flags.values())


def _default_text(annotation: Any, default: Any) -> str:
    if default is dataclasses.MISSING:
        return "" if schema.is_section(schema.origin(annotation)) else "(required)"
    if schema.is_section(type(default)):
        return ""
    value = plain(annotation, default)
    text = value if isinstance(value, str) and value else json.dumps(value, default=repr)
    return f"(default: {shortened(text, 400)})"


def _walk(flags: list[_Flag]) -> Iterator[_Flag]:
    for flag in flags:
        yield flag
        yield from _walk(flag.inner)


def _files_and_flags(argv: list[str], flags: list[_Flag]) -> tuple[list[str], list[str]]:
    """The paths after `--config`, and the other words, with each `key=value` as a flag.

    A word that the flag before it takes as a value stays one, as in `--name a=b`.
    """
    by_name = {key_name(flag.key).replace("-", "_"): flag for flag in _walk(flags)}
    paths, rest, words = [], [], iter(argv)
    room = 0.0  # How many more values the last flag takes.
    for word in words:
        name, equals, value = word.partition("=")
        if name == f"--{_FILE}" and (path := value if equals else next(words, None)) is not None:
            paths.append(path)
            room = 0
            continue
        if word.startswith("--"):
            flag = by_name.get(name[2:].replace("-", "_"))
            room = 0 if equals or flag is None else _room(flag)
        elif room:
            room -= 1
        elif equals and re.fullmatch(r"[^\W\d][\w.-]*", name):
            paths += [value] * (name == _FILE)
            rest += [f"--{word}"] * (name != _FILE)
            continue
        rest.append(word)
    return paths, rest


def _room(flag: _Flag) -> float:
    """For words with a `=`, which are never a bool's."""
    if any(map(schema.is_collection, flag.options)):
        return math.inf
    return int(any(schema.origin(option) not in (bool, type(None)) for option in flag.options))


def _merged(earlier: Any, later: Mapping[Any, Any], flags: list[_Flag]) -> dict[Any, Any]:
    """Sections merge key by key. Any other value, a dict too, replaces the earlier one whole."""
    values = {**earlier, **later}
    for flag in flags:
        name = flag.key[-1]
        if not (flag.inner and name in earlier and name in later):
            continue
        old, new = (_as_section(flag, one[name]) for one in (earlier, later))
        if old is not None and new is not None:
            old = _with_kind(flag, old, new[KIND]) if len(flag.classes) > 1 and KIND in new else old
            values[name] = _merged(old, new, flag.inner)
    return values


def _as_section(flag: _Flag, value: Any) -> Mapping[Any, Any] | None:
    if len(flag.classes) > 1 and schema.find_kind(flag.classes, value):
        return {KIND: value}
    is_heading = isinstance(value, Unquoted) and not value and type(None) not in flag.options
    return {} if is_heading else value if isinstance(value, Mapping) else None


def _depth_in(values: Any, key: Key) -> int:
    """How many of the key's parts a file has."""
    for depth, name in enumerate(key):
        if not isinstance(values, Mapping) or name not in values:
            return depth
        values = values[name]
    return len(key)


def _read_command_line(cls: Any, flags: list[_Flag], argv: list[str]) -> dict[Key, list[str]]:
    """The words after each flag that was given."""
    tyro = require("tyro", extra="config")

    def argument(key: Key, nargs: int | str, metavar: str, text: str) -> Any:
        words = tyro.constructors.PrimitiveConstructorSpec(
            nargs=nargs,
            metavar=metavar,
            instance_from_str=list,
            is_instance=lambda _: True,
            str_from_instance=lambda _: [],
        )
        names = tyro.conf.arg(name=key_name(key), help=text, help_behavior_hint="")
        return Annotated[object, words, names]

    arguments: dict[Key, Any] = {(_FILE,): argument((_FILE,), 1, "FILE", _FILE_HELP)}
    for flag in _walk(flags):
        if flag.takes_words:
            several = any(schema.is_collection(o) or schema.origin(o) is bool for o in flag.options)
            nargs = "*" if several else 1
            arguments[flag.key] = argument(flag.key, nargs, _metavar(flag), _help(flag))
    fields = [(f"flag{i}", each, None) for i, each in enumerate(arguments.values())]
    given = tyro.cli(
        dataclasses.make_dataclass(cls.__name__, fields),
        args=argv,
        description=comments.summary(cls),
        use_underscores=True,
    )
    found = zip(arguments, dataclasses.astuple(given), strict=True)
    return {key: words for key, words in found if words is not None}


def _help(flag: _Flag) -> str:
    parts = [f"[{', '.join(kinds)}] {text}" if kinds else text for text, kinds in flag.help.items()]
    if len(flag.classes) > 1:
        parts.append(f"Short for --{key_name((*flag.key, KIND))}.")
    return " ".join(parts).strip()


def _metavar(flag: _Flag) -> str:
    kinds = [schema.kind_of(cls) for cls in flag.classes] if len(flag.classes) > 1 else []
    others = [option for option in flag.options if not (flag.inner and schema.sections(option))]
    spellings = [schema.describe(option) for option in others]
    return "|".join(dict.fromkeys([*kinds, *spellings]))


def _lay_over(given: Any, flags: list[_Flag], words: dict[Key, list[str]]) -> dict[Any, Any]:
    """A copy of the file's section `given`, with the flags' values in it."""
    values = dict(given)
    for flag in flags:
        name = flag.key[-1]
        if flag.key in words:
            values[name] = _value(flag, words[flag.key])
        kind = words.get((*flag.key, KIND)) if len(flag.classes) > 1 else None
        if not kind and not any(inner.key in words for inner in _walk(flag.inner)):
            continue
        section = values.get(name)
        if is_null(section):
            section = {}
        elif isinstance(section, str) and len(flag.classes) > 1:
            section = {KIND: section}
        elif not isinstance(section, Mapping):
            raise ValueError(f"{key_name(flag.key)} is {section!r}, so flags cannot set its keys.")
        section = _with_kind(flag, section, kind[0]) if kind else section
        values[name] = _lay_over(section, flag.inner, words)
    return values


def _with_kind(flag: _Flag, section: Mapping[Any, Any], kind: str) -> dict[Any, Any]:
    """`section` under another kind, less the keys that only its former kind has."""
    old = schema.find_kind(flag.classes, section[KIND]) if KIND in section else type(flag.preset)
    new = schema.find_kind(flag.classes, kind)
    gone = set()
    if old in flag.classes and new is not None:
        gone = schema.settings_of(old).keys() - schema.settings_of(new).keys()
    return {name: value for name, value in section.items() if name not in gone} | {KIND: kind}


def _value(flag: _Flag, words: list[str]) -> Any:
    if not words:
        return True if bool in map(schema.origin, flag.options) else []
    if len(words) > 1:
        return [Unquoted(word) for word in words]
    (word,) = words
    scalars_only = all(
        schema.choices(option) or schema.origin(option) in (str, int, float, bool, type(None))
        for option in flag.options
    )
    is_path = any(schema.describe(option) == "path" for option in flag.options)
    takes_nested = any(schema.is_collection(o) or schema.is_mapping(o) for o in flag.options)
    if word.lstrip().startswith(("{", "[")) and not scalars_only and (takes_nested or not is_path):
        try:
            return documents.parse(word, "yaml")
        except ValueError as error:
            raise ValueError(f"--{key_name(flag.key)}: {error}") from None
    return Word(word) if word else word
