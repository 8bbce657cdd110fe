"""The one error that the compiler raises for input it will not take."""

from collections.abc import Iterator
from contextlib import contextmanager


class CompileError(Exception):
    """A model or an option is refused. The message names the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CompileError(message)


@contextmanager
def blame(where: str) -> Iterator[None]:
    """Prefix any refusal raised inside with the place that it concerns."""
    try:
        yield
    except CompileError as error:
        error.args = (f"{where}: {error}",)
        raise
