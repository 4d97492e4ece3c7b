"""YAML, put together from ruamel.yaml's events so that limits apply before the work is done."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.documents.rules import (
    MAX_ALIASED_CHARACTERS,
    MAX_DEPTH,
    Key,
    duplicate,
    key_name,
    too_deep,
)
from paceline.extras import require

_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float")}
_NO_BREAK_HINT = "There is a no-break space (U+00A0), as pasting leaves. Type a plain one"
_PLAIN_TAGS = {"!", *(f"{_TAG}{name}" for name in ("str", "seq", "map", "python/tuple"))}


class Unquoted(str):
    """Text whose type is still open: `1.10` is a number for a float and a version for a str."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        """What YAML 1.2 makes of it: None, a bool, an int, a float or the text."""
        text = str(self)
        tag = str(_scalar_reader().resolver.resolve(_yaml().ScalarNode, text, (True, False)))
        try:
            return _typed(text, tag) if tag in _TYPED_TAGS else text
        except (ValueError, LookupError):  # The patterns let through a few non-numbers, as `+_`.
            return text


def resolve(value: Any, key: Key = ()) -> Any:
    """`value` with each `Unquoted` in it replaced by what YAML makes of it."""
    if isinstance(value, Unquoted):
        return value.value
    if len(key) > MAX_DEPTH:
        raise too_deep(key)
    if type(value) is list:
        return [resolve(item, (*key, index)) for index, item in enumerate(value)]
    if type(value) is not dict:
        return value
    mapping = {}
    for name, item in value.items():
        if (plain_name := resolve(name)) in mapping:
            raise duplicate((*key, str(name)))
        mapping[plain_name] = resolve(item, (*key, str(name)))
    return mapping


def parse_yaml(text: str) -> Any:
    yaml = _yaml()
    try:
        return _Composer(yaml.YAML(typ="safe", pure=True).parse(text)).only_document()
    except yaml.error.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        near = text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]
        hint = hint or (f" {_NO_BREAK_HINT}." if any("\xa0" in line for line in near) else "")
        raise ValueError(
            f"not valid YAML at line {mark.line + 1}, column {mark.column + 1}: {problem}.{hint}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(
            f"line {line} holds the control character U+{error.character:04X}. Remove it."
        ) from None


@functools.cache
def _yaml() -> Any:
    return require("ruamel.yaml", extra="config", package="ruamel.yaml")


@functools.cache
def _scalar_reader() -> Any:
    return _yaml().YAML(typ="safe", pure=True)


def _typed(text: str, tag: str) -> Any:
    constructor = _scalar_reader().constructor
    return constructor.yaml_constructors[tag](constructor, _yaml().ScalarNode(tag, text))


class _Node(NamedTuple):
    value: Any
    characters: int  # With aliases written out.
    height: int


class _Composer:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._aliased = 0

    def only_document(self) -> Any:
        documents = [
            self._node(next(self._events), ()).value
            for event in self._events
            if isinstance(event, _yaml().DocumentStartEvent)
        ]
        filled = [document for document in documents if document != ""]
        if len(filled) > 1:
            raise ValueError(f"holds {len(filled)} documents, divided by `---`. Keep one.")
        return filled[0] if filled else None

    def _node(self, event: Any, key: Key) -> _Node:
        yaml = _yaml()
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, key)
        is_scalar = isinstance(event, yaml.ScalarEvent)
        if event.tag not in (None, *_PLAIN_TAGS, *(_TYPED_TAGS if is_scalar else ())):
            raise _fault(event, key, f"the tag {event.tag} is not supported. Give a plain value")
        if is_scalar:
            node = _Node(self._scalar(event, key), len(event.value) + 1, 0)
        elif len(key) >= MAX_DEPTH:
            raise too_deep(key)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(start, (*key, i)) for i, start in enumerate(self._children())]
            node = _collection([item.value for item in items], items)
        else:
            node = self._mapping(key)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), _yaml().CollectionEndEvent):
            yield event

    def _scalar(self, event: Any, key: Key) -> Any:
        if event.tag in _TYPED_TAGS:
            try:
                return _typed(event.value, event.tag)
            except (ValueError, LookupError):
                raise _fault(event, key, f"{event.value!r} does not fit its tag") from None
        is_open = event.tag is None and not event.style
        # YAML takes these for text, which would silently change a key or what it is nested in.
        if is_open and (event.value != event.value.strip("\xa0") or ":\xa0" in event.value):
            raise _fault(event, (), f"{_NO_BREAK_HINT}, or put the text in quotes")
        return Unquoted(event.value) if is_open else str(event.value)

    def _alias(self, event: Any, key: Key) -> _Node:
        node = self._anchors.get(event.anchor)
        if node is None:
            problem = f"the alias *{event.anchor} has no finished anchor above it"
            raise _fault(event, key, f"{problem}. Put it in quotes if it is text")
        self._aliased += node.characters
        if self._aliased > MAX_ALIASED_CHARACTERS:
            problem = f"aliases repeat more than {MAX_ALIASED_CHARACTERS:,} characters"
            raise _fault(event, key, f"{problem}, which is the limit")
        if len(key) + node.height > MAX_DEPTH:
            raise too_deep(key)
        return node

    def _mapping(self, key: Key) -> _Node:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        children = []
        for event in self._children():
            name_node = self._node(event, (*key, "?"))
            name, line = name_node.value, event.start_mark.line + 1
            if name_node.height:
                raise _fault(event, key, "a key must be a single value. Put it in quotes")
            if name in lines:
                raise duplicate((*key, str(name)), f" (lines {lines[name]} and {line})")
            lines[name] = line
            child = self._node(next(self._events), (*key, str(name)))
            children += [name_node, child]
            if isinstance(name, Unquoted) and name == "<<":
                for source in child.value if isinstance(child.value, list) else [child.value]:
                    if not isinstance(source, dict):
                        raise _fault(event, key, "`<<` takes a mapping, or a list of mappings")
                    for merged_name, value in source.items():
                        merged.setdefault(merged_name, value)
            else:
                own[name] = child.value
        return _collection(merged | own, children)


def _collection(value: Any, children: list[_Node]) -> _Node:
    characters = 1 + sum(child.characters for child in children)
    return _Node(value, characters, 1 + max((child.height for child in children), default=0))


def _fault(event: Any, key: Key, problem: str) -> ValueError:
    where = f"{key_name(key)}: " if key else ""
    return ValueError(f"{where}{problem} (line {event.start_mark.line + 1}).")
