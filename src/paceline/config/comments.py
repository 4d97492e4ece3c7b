"""Find what a dataclass's source says about each field, for `--help`."""

import ast
import inspect
import io
import itertools
import textwrap
import tokenize
from typing import Any

from paceline.extras import require


def summary(cls: Any) -> str:
    """The docstring's prose, without its list of fields."""
    parsed = _docstring(cls)
    return "\n\n".join(filter(None, [parsed.short_description, parsed.long_description]))


def field_help(cls: Any) -> dict[str, str]:
    """By field: its `help` metadata, else its docstring or comment, else the class docstring's."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if "__dataclass_fields__" in vars(base):
            found |= {entry.arg_name: entry.description or "" for entry in _docstring(base).params}
            found |= _from_source(base)
    for name, field in cls.__dataclass_fields__.items():
        if "help" in field.metadata:
            found[name] = field.metadata["help"]
    return {name: " ".join(text.split()) for name, text in found.items()}


def _docstring(cls: Any) -> Any:
    text = cls.__doc__ or ""
    generated = text.startswith(f"{cls.__name__}(")  # `dataclass` fills in the signature.
    return require("docstring_parser", extra="config").parse("" if generated else text)


def _from_source(cls: Any) -> dict[str, str]:
    try:
        source = textwrap.dedent(inspect.getsource(cls))
        (definition,) = ast.parse(source).body
    except (OSError, TypeError, SyntaxError):  # Typed at a prompt, or made by a function.
        return {}
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}
    found = {}
    for statement, following in itertools.pairwise([*getattr(definition, "body", []), None]):
        if not isinstance(statement, ast.AnnAssign) or not isinstance(statement.target, ast.Name):
            continue
        above, line = [], statement.lineno - 1
        while line in comments and comments[line].line.lstrip().startswith("#"):
            above.append(comments[line])
            line -= 1
        beside = comments.get(statement.end_lineno or 0)
        text = " ".join(each.string.lstrip("#: ") for each in ([beside] if beside else above[::-1]))
        if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            text = str(following.value.value)
        if text and not text.startswith(("noqa", "type:")):
            found[statement.target.id] = text
    return found
