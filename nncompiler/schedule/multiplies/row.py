"""The multiply for one row by encoded weights on an NVIDIA GPU, which is most of a decoder's step."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple, Self

from ...ir.expr import Call, Expr, Fold, call, literal, substitute, walk
from ...ir.index import ZERO, Affine, Atom, unravel, variable
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..approximations import approximate
from ..builder import KernelBuilder
from ..encoded import PANEL, Encoded
from ..launch import Grid
from ..staging import MOST_SUMS
from ..storage import Symbol
from ..vectors import lanes
from .gemm import Edges, Gemm, Multiply

BLOCK = 16  # Of the row's elements. One work-item stages them, and as shorts they share a scale.
_QUADS, _WORDS = PANEL // 4, 4
_MOST_PANELS = 16
_RING_REGISTERS = 36
_SLOTS_AS_SHORTS, _SLOTS_AS_FLOATS = 1.3, 4.0  # Instructions for each weight.
_STAGING_SECONDS = 1e-6
_ONE = literal(1, FLOAT32)


class Sum(NamedTuple):
    """A sum that the row's elements need first, as a norm's do. Its `term` is for a `block` of its steps."""

    name: str
    blocks: int
    term: Expr
    is_late: bool = False  # Whether only the factor of the whole row needs it.


class Run(NamedTuple):
    """The weights of `length` of k, for a `quad` of columns: as `values`, or as `codes` with what each block needs."""

    length: int
    values: list[Expr]
    codes: list[Expr]
    scales: list[Expr]
    bases: list[Expr]

    @classmethod
    def of(cls, weights: Encoded, length: int, is_integer: bool) -> "Run":
        _, k, n = weights.shape
        first, columns = (
            variable("run", k // length) * length,
            variable("quad", ceil_div(n, PANEL) * _QUADS) * 4 + lanes(4),
        )
        if not is_integer:
            return cls(length, [weights.element(ZERO, first + at, columns) for at in range(length)], [], [], [])
        blocks = [first + at for at in range(0, length, BLOCK)]
        codes = [weights.fields(ZERO, block + at, columns, 8) for block in blocks for at in _order(weights)[::4]]
        scales, bases = ([read(ZERO, block, columns) for block in blocks] for read in (weights.scale, weights.base))
        return cls(length, [], codes, scales, bases)


@dataclass(frozen=True)
class RowMultiply(Multiply):
    """Each work-group computes the whole row into local memory, and multiplies it by `panels` of the weights.

    The weights start to arrive before the row is read, and so in a chain before the row is ready.
    """

    panels: int
    threads: int
    is_integer: bool  # Whether the row becomes shorts.

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """Without NVIDIA's dot product it is no faster than the team multiply."""
        is_row = (gemm.batch, gemm.m, gemm.taps) == (1, 1, 1) and gemm.k % (2 * BLOCK) == 0
        if (target.ptx or (target.matrix_unit and target.matrix_unit.holds_operands)) and is_row:
            threads = cost.wide_work_group(target)
            is_integer = gemm.precision.rounds_operands and gemm.integer_depth >= BLOCK
            for panels in range(1, min(_MOST_PANELS, threads // PANEL, ceil_div(gemm.n, PANEL)) + 1):
                found = cls(gemm, panels, threads, is_integer)
                if found.local_bytes <= max(target.usable_local_memory, target.usable_tensor_local_memory):
                    yield found

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        return self if gemm == self.gemm else None

    @property
    def groups(self) -> int:
        return ceil_div(self.gemm.n, PANEL * self.panels)

    @property
    def blocks(self) -> int:
        return self.gemm.k // BLOCK

    @property
    def local_bytes(self) -> int:
        """At most: the row, the sums of the results, those of a norm, and what aligns them."""
        return self.blocks * (40 if self.is_integer else 64) + (16 + 4 * MOST_SUMS) * self.threads + 256

    def seconds(self, target: Target) -> float:
        """A work-group gets no more than its unit's share of the arithmetic, and a little more of the bandwidth."""
        resident = cost.WIDE // self.threads * target.compute_units
        rounds = ceil_div(self.groups, resident)
        stretch = rounds * resident * self.panels * PANEL / self.gemm.n
        slots = _SLOTS_AS_SHORTS if self.is_integer else _SLOTS_AS_FLOATS
        compute = cost.fma_seconds(slots * self.gemm.b_size, target) * stretch
        reading = cost.weight_seconds(self.gemm.b_bytes, target) * target.coefficients["memory"].stream
        start = cost.launch_seconds(target, bool(target.chain_groups)) + (rounds - 1) * _STAGING_SECONDS
        return start + max(compute, reading * stretch**0.5)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        weights, is_integer = edges.encoded, self.is_integer
        run = gcd(max(_WORDS * weights.terms, BLOCK * is_integer), 2 * BLOCK)
        steps = ceil_div(self.gemm.k // run, self.threads // (_QUADS * self.panels))
        team = ceil_div(self.gemm.k // run, steps)
        registers = run * weights.nbytes / self.gemm.b_size
        builder.launch(
            "contraction/gemm_row",
            Grid(self.groups * self.threads, self.threads),
            f"{stem}_row",
            f"{self.gemm} as {'shorts' if is_integer else 'floats'}, {self.panels} panel(s) by teams of {team}",
            flops=self.gemm.flops,
            ptx=builder.target.ptx,
            is_streaming=True,
            tile=self,
            edges=edges,
            weights=weights,
            run=Run.of(weights, run, is_integer),
            team=team,
            steps=steps,
            slots=min(max(int(_RING_REGISTERS / registers), 2), steps),
            order=_order(weights) if is_integer else None,
            **_staging(edges),
        )


def _order(weights: Encoded) -> list[int]:
    """That in which the bytes of `fields` meet the elements of a block."""
    stride = weights.stride(8)
    starts = (word + part for word in range(0, BLOCK, weights.terms) for part in range(stride))
    return [start + byte * stride for start in starts for byte in range(4)]


def _staging(edges: Edges) -> dict[str, object]:
    """The row's `elements` in one block, a `factor` that they leave out, and the `sums` that those refer to by name."""

    def block(count: int) -> Affine:
        return variable("block", count // BLOCK) * BLOCK + lanes(BLOCK)

    row, sums = edges.a(ZERO, ZERO, block(edges.gemm.k)), list[Sum]()
    while fold := next((expr for expr in walk(row) if isinstance(expr, Fold)), None):
        extents = [atom.extent for atom in fold.over if isinstance(atom, Atom)]
        term = substitute(fold.body, dict(zip(fold.over, unravel(block(prod(extents)), extents), strict=True)))
        sums.append(Sum(f"total{len(sums)}", prod(extents) // BLOCK, term))
        row = substitute(row, {fold: Symbol(sums[-1].name, fold.dtype)})
    elements, factor = _factored(row) if sums else (row, _ONE)
    early = {x.name for expr in (elements, *(each.term for each in sums)) for x in walk(expr) if isinstance(x, Symbol)}
    sums = [each._replace(is_late=each.name not in early) for each in sums]
    elements = approximate(elements) if edges.gemm.precision.rounds_operands else elements
    return {"elements": elements, "factor": factor, "sums": sums}


def _factored(row: Expr) -> tuple[Expr, Expr]:
    """As the product of what varies along the row, and what does not."""
    match row:
        case Call("mul" | "div" as function, (left, right), dtype) if dtype == FLOAT32:
            if not right.variables:
                varying, factor = _factored(left)
                return varying, call(function, factor, right)
            if function == "mul":
                (x, a), (y, b) = _factored(left), _factored(right)
                return call("mul", x, y), call("mul", a, b)
    return (row, _ONE) if row.variables or row.dtype != FLOAT32 else (_ONE, row)
