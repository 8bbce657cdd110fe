"""What kernel templates can call."""

from functools import cache
from math import gcd
from typing import Any

import jinja2

from .. import templates
from ..ir import expr, index
from ..ir.types import FLOAT32, UINT32
from ..schedule.storage import Symbol
from ..schedule.vectors import lanes
from .opencl import Printer, swizzle, value_type


def render(template: str, /, **context: Any) -> str:
    return _environment().get_template(f"kernels/{template}.cl.j2").render(context)


def _finalize(value: Any) -> Any:
    """An index or a condition that a template prints becomes C text."""
    return Printer().inline(value) if isinstance(value, expr.Expr) else value


def _symbol(name: str, width: int = 1) -> Symbol:
    return Symbol(name, FLOAT32, lanes(width))


@cache
def _environment() -> jinja2.Environment:
    found = templates.environment().overlay(finalize=_finalize)
    found.filters.update(c=_finalize, gcd=gcd)
    found.globals.update(
        variable=index.variable,
        variables=index.variables,
        position=index.affine,
        clamp=index.clamp,
        unravel=index.unravel,
        both=expr.both,
        lanes=lanes,
        float32=FLOAT32,
        uint32=UINT32,
        value_type=value_type,
        vector=lambda width: value_type(FLOAT32, width),
        symbol=_symbol,
        symbols=lambda pattern, count, width: [_symbol(pattern % number, width) for number in range(count)],
        numbered=lambda pattern, count: [pattern % number for number in range(count)],
        swizzle=swizzle,
    )
    return found
