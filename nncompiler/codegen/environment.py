"""What kernel templates can call."""

from contextvars import ContextVar
from functools import cache
from typing import Any

import jinja2

from .. import templates
from ..ir import DType, expr, index, sizes
from ..ir.types import FLOAT32, INT32, UINT32
from ..schedule.storage import Symbol
from ..schedule.vectors import lanes
from .activations import is_long
from .opencl import Printer
from .types import swizzle, value_type

_printer: ContextVar[Printer] = ContextVar("printer")


def render(template: str, printer: Printer | None = None, /, **context: Any) -> str:
    """The printer collects the live extents that the template prints."""
    token = _printer.set(printer or Printer())
    try:
        return _environment().get_template(f"kernels/{template}.cl.j2").render(context)
    finally:
        _printer.reset(token)


def _finalize(value: Any) -> Any:
    """An index, a condition or a live extent that a template prints becomes C text."""
    printer = _printer.get()
    if isinstance(value, expr.Expr):
        return Printer(inlines_math=printer.inlines_math, sizes=printer.sizes, helpers=printer.helpers).inline(value)
    return printer.size(value) if sizes.is_live(value) else value


def _symbol(name: str, width: int = 1, dtype: DType = FLOAT32) -> Symbol:
    return Symbol(name, dtype, lanes(width))


def _symbols(pattern: str, count: int, width: int, dtype: DType = FLOAT32) -> list[Symbol]:
    return [_symbol(pattern % number, width, dtype) for number in range(count)]


@cache
def _environment() -> jinja2.Environment:
    found = templates.environment().overlay(finalize=_finalize)
    found.filters.update(c=_finalize, gcd=sizes.gcd)
    found.globals.update(
        variable=index.variable,
        variables=index.variables,
        position=index.affine,
        clamp=index.clamp,
        unravel=index.unravel,
        high=sizes.high,
        is_live=sizes.is_live,
        both=expr.both,
        padded=expr.padded,
        lanes=lanes,
        is_long=is_long,
        float32=FLOAT32,
        int32=INT32,
        uint32=UINT32,
        value_type=value_type,
        vector=lambda width: value_type(FLOAT32, width),
        symbol=_symbol,
        symbols=_symbols,
        numbered=lambda pattern, count: [pattern % number for number in range(count)],
        swizzle=swizzle,
    )
    return found
