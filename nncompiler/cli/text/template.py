"""A model's chat template. It is a program from a stranger, so it runs in Jinja's sandbox."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common import CommandError

Message = Mapping[str, str]  # Its role and its content.


class ChatTemplate:
    """It sees what transformers would show it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        sandbox.filters["tojson"] = _to_json
        names = {**special_tokens, "raise_exception": _raise, "strftime_now": time.strftime}
        with _failures():
            self._template = sandbox.from_string(source, names)

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the assistant's reply starts."""
        with _failures():
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja's own would print as nothing."""
        raise SecurityError(f"it reaches for {attribute!r} of a {type(obj).__name__}")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except SecurityError as error:
        raise CommandError(f"the sandbox refuses the chat template: {error}") from None
    except TemplateSyntaxError as error:
        raise CommandError(f"the chat template is not valid, at line {error.lineno}: {error.message}") from None
    except Exception as error:  # Its expressions can raise whatever Python's can.
        raise CommandError(f"the chat template failed: {error}") from None
