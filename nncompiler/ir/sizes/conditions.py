"""What an op needs of its extents. A fixed extent is checked at once, and a live one by the runners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ..errors import CompileError
from .arithmetic import Extent, high, low


class Condition(NamedTuple):
    """It holds where `slack` is not negative. Otherwise the parts of `message`, joined, say what is wrong."""

    slack: Extent
    message: tuple[str | Extent, ...]

    def __str__(self) -> str:
        return "".join(map(str, self.message))


_collected: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)


@contextmanager
def collecting() -> Iterator[list[Condition]]:
    """Whatever is assumed inside, and may or may not hold."""
    found: list[Condition] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def assume(slack: Extent, *message: str | Extent) -> None:
    """For an op's `infer`, which is run again to collect a graph's conditions. Anywhere else, a live one is lost."""
    if low(slack) < 0:
        if high(slack) < 0:
            raise CompileError(str(Condition(slack, message)))
        if (found := _collected.get()) is not None:
            found.append(Condition(slack, message))


def assume_equal(a: Extent, b: Extent, *message: str | Extent) -> None:
    assume(a - b, *message)
    assume(b - a, *message)


def assume_same(a: Sequence[Extent], b: Sequence[Extent], *message: str | Extent) -> None:
    for pair in ((len(a), len(b)), *zip(a, b, strict=False)):
        assume_equal(*pair, *message)
