"""A store that reads across the rows that it writes goes a square tile at a time, turned in registers.

Element by element, it would touch a new cache line for each lane.
"""

from dataclasses import dataclass

from ..ir.expr import Expr, substitute, walk
from ..ir.index import Affine, Atom, unravel, variable
from ..ir.sizes import gcd, is_live
from ..targets import Target
from .launch import Jobs, Template
from .storage import Load, Store, Symbol
from .vectors import VECTOR_DTYPES, covering, lanes, may_overlap

_LEAST_SIDE = 8
_MOST_LOADS = 4
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Transposition:
    """The store is adjacent in memory along the last of `rows`, and `loads` are along the one that is `across`."""

    rows: tuple[Atom, ...]
    across: Atom
    side: int
    loads: tuple[Load, ...]
    store: Store
    neighbours: int  # A GPU's work-items that lie side by side across, so that their loads are as adjacent as stores.

    @classmethod
    def of(cls, rows: tuple[Atom, ...], store: Store, target: Target) -> "Transposition | None":
        if len(rows) < 2 or store.buffer.type.dtype not in VECTOR_DTYPES or store.offset.stride(rows[-1]) != 1:
            return None
        plain = [x for x in walk(store) if type(x) is Load and x.dtype in VECTOR_DTYPES]
        strided = [x for x in plain if x.offset.stride(rows[-1]) not in (0, 1) and not _is_indirect(x)]
        sides = [max(target.vector_width, _LEAST_SIDE), _LEAST_SIDE]
        sides = sides if target.is_cpu else [target.lanes(store.buffer.type.dtype)]
        for across in reversed(rows[:-1]):
            loads = tuple(x for x in strided if x.offset.stride(across) == 1)
            for side in sides if 0 < len(loads) <= _MOST_LOADS and may_overlap(store) else ():
                if all(_is_covered(axis, side) for axis in (across, rows[-1])):
                    neighbours = 1 if target.is_cpu else gcd(across.extent // side, _NEIGHBOURS)
                    return cls(rows, across, side, loads, store, neighbours)
        return None

    @property
    def extents(self) -> list[int]:
        steps = {self.across: self.side * self.neighbours, self.rows[-1]: self.side}
        return [*(axis.extent // steps.get(axis, 1) for axis in self.rows), *[self.neighbours] * (self.neighbours > 1)]

    def bind(self, tile: Affine) -> tuple[list[list[Expr]], Store, dict[str, Expr]]:
        """The vectors that each load reads, the store of one `line` once they are turned, and the job's repeats."""
        place = unravel(tile, self.extents)
        corner, repeats = dict(zip(self.rows, place, strict=False)), {}
        if self.neighbours > 1:
            corner[self.across] = corner[self.across] * self.neighbours + place[-1]
        for axis, counter in (self.across, "across"), (self.rows[-1], "along"):
            corner[axis], own = covering(corner[axis], axis.extent, self.side, counter)
            repeats.update(own)

        def at(across: Affine | int, along: Affine | int) -> dict[Expr, Expr]:
            moved = {self.across: corner[self.across] + across, self.rows[-1]: corner[self.rows[-1]] + along}
            return dict((corner | moved).items())

        lane = lanes(self.side)
        vectors: list[list[Expr]] = [[substitute(x, at(lane, line)) for line in range(self.side)] for x in self.loads]
        turned = {x: Symbol(f"tile{number}[line]", x.dtype, lane) for number, x in enumerate(self.loads)}
        return vectors, substitute(self.store, {**at(variable("line", self.side), lane), **turned}), repeats

    def template(self, jobs: Jobs, target: Target) -> Template:
        return Template.of(
            "loops/transpose", target, jobs=jobs, unrolls=not target.is_cpu, side=self.side, bind=self.bind
        )


def _is_indirect(load: Load) -> bool:
    return any(isinstance(x, Load) for x in walk(load.offset))


def _is_covered(axis: Atom, side: int) -> bool:
    """Whether whole tiles cover it, of which the last may overlap the one before a little."""
    return axis.extent % side == 0 or (not is_live(axis.extent) and axis.extent > 2 * side)
