"""JSON as DLPrimitives reads it: with comments and trailing commas."""

from collections.abc import Mapping
from typing import Any

from ...ir import CompileError, blame, require
from ..common.lowering import convert
from ..common.text import check_nesting, syntax_error

_SKIPPED = r""""(?:[^"\\\n]|\\.)*+"?|//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in members, f"one object has the key {key!r} twice")
        members[key] = value
    return members


def parse(text: str) -> dict[str, Any]:
    from jsonyx import JSONSyntaxError, allow, loads  # Only this format waits for the import.

    check_nesting(text, skipping=_SKIPPED)
    try:
        document = loads(
            text, allow=allow.COMMENTS | allow.TRAILING_COMMA | allow.SURROGATES, hooks={"object": _object}
        )
    except JSONSyntaxError as error:
        raise syntax_error(error.lineno or 1, f"{error.msg} at column {error.colno}") from None
    except ValueError:
        raise CompileError("it holds a number with too many digits") from None
    if not isinstance(document, dict):
        raise CompileError("it must hold one JSON object")
    return document


def member(entry: Mapping[str, Any], key: str, annotation: Any, default: Any = None) -> Any:
    """A member of an object, checked against a type. With no default it must be there."""
    require(key in entry or default is not None, f"{key!r} is missing")
    with blame(repr(key)):
        return convert(entry[key], annotation) if key in entry else default
