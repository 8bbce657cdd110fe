"""Render a template into a kernel, and describe its launch."""

from dataclasses import dataclass, field
from functools import cache, partial
from math import gcd, prod
from typing import Any

import jinja2

from .. import templates
from ..ir import DType, expr, index, require
from ..ir.types import FLOAT16, FLOAT32, FLOAT64, round_up
from ..schedule.storage import Buffer, Symbol
from ..targets import Target
from .opencl import UINT32, Parameter, Printer, lanes, swizzle, value_type

KERNEL_NAME = "KERNEL_NAME"  # Stands in the source until equal kernels have been merged and numbered.
_LONGEST_RUN = 64


@dataclass(frozen=True)
class LocalArray:
    type: str
    name: str
    count: int
    size: int  # Bytes.
    alignment: int


@dataclass(frozen=True)
class Body:
    """The statements of a kernel, and all that they need declared around them."""

    text: str
    tensors: tuple[Parameter, ...]
    scalars: tuple[str, ...]
    arrays: tuple[LocalArray, ...]
    helpers: tuple[tuple[str, str], ...]
    needs_double: bool

    @property
    def local_bytes(self) -> int:
        return sum(array.size for array in self.arrays)


@dataclass(frozen=True)
class Kernel:
    stem: str
    how: str
    source: str
    body: Body | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Grid:
    """A one-dimensional range of work-items. A `work_group` of zero leaves the choice to the driver."""

    items: int
    work_group: int

    @property
    def size(self) -> int:
        return round_up(self.items, self.work_group or 1)

    @property
    def groups(self) -> int:
        return self.size // (self.work_group or 1)


@dataclass(frozen=True)
class Jobs:
    """Independent jobs. Each work-item loops over a `run` of them. Templates visit them with the macro `each`."""

    count: int
    run: tuple[int, ...]  # Nested loops, outermost first.
    grid: Grid
    unrolled: int = 1  # Loops this short are unrolled.

    @classmethod
    def distribute(
        cls, extents: list[int], target: Target, longest_run: int = _LONGEST_RUN, unrolled: int = 1
    ) -> "Jobs":
        """One job for each point of `extents`. A run has a loop for each innermost axis, so its indices come free."""
        count = prod(extents)
        most = min(longest_run, count // (8 * target.compute_units)) if target.is_cpu else 1
        run: list[int] = []
        for extent in reversed(extents):
            run.insert(0, max((n for n in range(1, min(most // prod(run), extent) + 1) if extent % n == 0), default=1))
            if run[0] < extent:
                break
        return cls(count, tuple(n for n in run if n > 1), Grid(count // prod(run), target.work_group), unrolled)

    @property
    def number(self) -> index.Affine:
        counters = index.variable("item", self.grid.items), *index.variables("job", self.run)
        return index.ravel(counters, (self.grid.items, *self.run))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: Grid
    buffers: tuple[Buffer, ...]
    scalars: dict[str, int] = field(default_factory=dict)
    flops: int = 0  # Useful operations, a multiply-add counting two.
    bytes: int = 0  # The least traffic: each tensor once.
    bases: dict[Buffer, int] = field(default_factory=dict)  # The element at which an argument points, if not 0.


def _finalize(value: Any) -> Any:
    """An index or a condition that a template prints becomes C text."""
    return Printer().inline(value) if isinstance(value, expr.Expr) else value


def _symbol(name: str, width: int = 1) -> Symbol:
    return Symbol(name, FLOAT32, lanes(width))


@cache
def environment() -> jinja2.Environment:
    found = jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates.ROOT),
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    found.filters.update(c=_finalize, gcd=gcd)
    found.globals.update(
        variable=index.variable,
        variables=index.variables,
        position=index.affine,
        clamp=index.clamp,
        unravel=index.unravel,
        both=expr.both,
        greatest=expr.greatest,
        lanes=lanes,
        float32=FLOAT32,
        uint32=UINT32,
        vector=lambda width: value_type(FLOAT32, width),
        symbol=_symbol,
        symbols=lambda pattern, count, width: [_symbol(pattern % number, width) for number in range(count)],
        numbered=lambda pattern, count: [pattern % number for number in range(count)],
        swizzle=swizzle,
    )
    return found


def render(
    template: str,
    target: Target,
    grid: Grid,
    stem: str,
    how: str,
    scalars: dict[str, int] | None = None,
    flops: int = 0,
    traffic: int = 0,
    **context: Any,
) -> Launch:
    """`template` holds the body. It reaches global memory only through `assign`, `store` and `pointer`.

    Where it leaves the start of a buffer alone, that offset moves out of the text and into the launch. So the steps of
    an unrolled loop, which differ only in the slices that they read and write, share a kernel.
    """
    new_printer = partial(Printer, target.has_long, target.is_cpu, approximates_halves=bool(target.tensor_cores))
    printer = new_printer()
    body = _body(template, target, printer, tuple(scalars or ()), context)
    if bases := printer.tight_bases():
        printer = new_printer(bases=bases)
        body = _body(template, target, printer, body.scalars, context)
    require(target.has_double or not body.needs_double, f"it computes in float64, which target {target.name!r} lacks")
    require(target.has_half or FLOAT16 not in printer.dtypes, f"it stores float16, which target {target.name!r} lacks")
    traffic = traffic or sum(buffer.type.nbytes for buffer in printer.parameters)
    return Launch(frame(stem, how, body, grid), grid, tuple(printer.parameters), scalars or {}, flops, traffic, bases)


def _body(template: str, target: Target, printer: Printer, scalars: tuple[str, ...], context: dict[str, Any]) -> Body:
    arrays: list[LocalArray] = []

    def local(name: str, dtype: DType, width: int, count: int, alignment: int = 64) -> str:
        size = round_up(max(dtype.itemsize, 4) * width * count, 64)
        arrays.append(LocalArray(value_type(dtype, width), name, count, size, alignment))
        return ""

    hooks = {name: getattr(printer, name) for name in ("assign", "store", "stored", "pointer", "address", "helper")}
    text = (
        environment().get_template(f"kernels/{template}.cl.j2").render(target=target, local=local, **hooks, **context)
    )
    tensors, helpers = tuple(printer.parameters.values()), tuple(sorted(printer.helpers))
    return Body(text, tensors, scalars, tuple(arrays), helpers, FLOAT64 in printer.dtypes)


def frame(stem: str, how: str, body: Body, grid: Grid) -> Kernel:
    template = environment().get_template("kernels/common/kernel.cl.j2")
    return Kernel(stem, how, indent(template.render(name=KERNEL_NAME, body=body, work_group=grid.work_group)), body)


def indent(source: str) -> str:
    """Indent by nesting, so that neither templates nor the printer have to."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        depth -= line[0] in "})"
        lines.append("    " * depth + line)
        depth += line[-1] in "{("
    return "\n".join(lines) + "\n"
