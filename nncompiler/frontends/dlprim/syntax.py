"""JSON as DLPrimitives reads it: with // comments and trailing commas."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from ...ir import CompileError, blame, require
from ..common.lowering import convert
from ..common.text import check_nesting, line_at, syntax_error

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = r"//[^\n]*+"
_TRAILING_COMMA = r",(?=\s*+[\]}])"


def _blank(pattern: str, text: str) -> str:
    """Matches outside strings become spaces, so that errors keep their positions."""
    if not re.search(pattern, text):
        return text
    return re.sub(f"({_STRING})|{pattern}", lambda match: match[1] or " " * len(match[0]), text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in members, f"one object has the key {key!r} twice")
        members[key] = value
    return members


def _refuse_constant(text: str, word: str) -> NoReturn:
    position = re.sub(_STRING, lambda match: " " * len(match[0]), text).find(word)
    raise syntax_error(line_at(text, position), f"{word} is not a JSON number")


def parse(text: str) -> dict[str, Any]:
    text = _blank(_TRAILING_COMMA, _blank(_COMMENT, text))
    check_nesting(text, skipping=_STRING)
    try:
        document = json.loads(text, object_pairs_hook=_object, parse_constant=partial(_refuse_constant, text))
    except json.JSONDecodeError as error:
        raise syntax_error(error.lineno, f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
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
