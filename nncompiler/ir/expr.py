"""Expressions: what a kernel computes for one element, addresses and values alike.

Expressions are interned, so equal ones are the same object and common subexpressions come for free.
Index arithmetic, with its simplifier, is in `index`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from .interning import Interning
from .scalar import FUNCTIONS, Monoid
from .types import BOOL, DType


class Expr(metaclass=Interning):
    dtype: DType

    @property
    def operands(self) -> "tuple[Expr, ...]":
        return ()

    def rebuild(self, *operands: Any) -> "Expr":
        """The same operation on other operands, simplified."""
        return self

    @cached_property
    def variables(self) -> "frozenset[Expr]":
        return frozenset().union(*(operand.variables for operand in self.operands))

    def __and__(self, other: "Expr") -> "Expr":
        return both(self, other)


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    bits: bytes  # Bits, because 0.0 == -0.0 and NaN != NaN would confuse interning.
    dtype: DType

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0].item()


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """One of `scalar.FUNCTIONS`, "cast", "select", or one of the few that only the printer knows."""

    function: str
    arguments: tuple[Expr, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def rebuild(self, *operands: Expr) -> Expr:
        if self.function == "select":
            return select(*operands)
        return both(*operands) if self.function == "and" else Call(self.function, operands, self.dtype)


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    """`body` combined over every value of the variables in `over`."""

    monoid: Monoid
    over: tuple[Expr, ...]
    body: Expr
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def rebuild(self, body: Expr) -> Expr:
        return Fold(self.monoid, self.over, body, self.dtype)

    @cached_property
    def variables(self) -> frozenset[Expr]:
        return self.body.variables.difference(self.over)


def literal(value: float, dtype: DType) -> Literal:
    return Literal(np.array(value, dtype).tobytes(), dtype)


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def call(function: str, *arguments: Expr) -> Expr:
    if function in ("min", "max") and arguments[0] is arguments[1]:
        return arguments[0]
    return Call(function, arguments, BOOL if FUNCTIONS[function].is_predicate else arguments[0].dtype)


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Call("cast", (value,), dtype)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or chosen is otherwise:
        return chosen
    return otherwise if condition is FALSE else Call("select", (condition, chosen, otherwise), chosen.dtype)


def padded(value: Expr, inside: Expr) -> Expr:
    """Zero where `inside` is false."""
    return select(inside, value, literal(0, value.dtype))


def both(*conditions: Expr) -> Expr:
    """The conjunction of any number of conditions."""
    flat: dict[Expr, None] = {}
    for condition in conditions:
        is_conjunction = isinstance(condition, Call) and condition.function == "and"
        flat.update(dict.fromkeys(condition.operands if is_conjunction else (condition,)))
    flat.pop(TRUE, None)
    if FALSE in flat:
        return FALSE
    return Call("and", tuple(flat), BOOL) if len(flat) > 1 else next(iter(flat), TRUE)


E = TypeVar("E", bound=Expr)


def substitute(expr: E, replacements: Mapping[Any, Expr]) -> E:
    done: dict[Expr, Expr] = dict(replacements)

    def visit(node: Expr) -> Expr:
        if node not in done:
            operands = tuple(map(visit, node.operands))
            done[node] = node if operands == node.operands else node.rebuild(*operands)
        return done[node]

    return cast(E, visit(expr))


def walk(expr: Expr, seen: set[Expr] | None = None) -> Iterator[Expr]:
    """Every distinct subexpression, operands first."""
    seen = set() if seen is None else seen
    if expr not in seen:
        seen.add(expr)
        for operand in expr.operands:
            yield from walk(operand, seen)
        yield expr
