"""What the serial kernels share: they work on the lines that run along one axis."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from ...ir import Node, Shape
from ...ir.expr import Expr
from ...ir.index import Affine, Index, unravel
from ...ir.sizes import Extent, gcd, high, typical
from ...ir.types import INT32, ceil_div, replaced
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid, Jobs
from ..layout import Order
from ..storage import Store, Tensor
from ..vectors import VECTOR_FLOATS

Sink: TypeAlias = Callable[[Index, Expr], Store]

_FEWEST_COLUMNS = 32  # Of a thread's block, so that two threads seldom write one cache line.
_MOST_THREADS = 4  # That a CPU's memory can keep busy with the further passes of a scan in stages.


def enough_lines(target: Target) -> int:
    """How many keep a device busy, if a job goes along each from end to end."""
    return min(target.compute_units, _MOST_THREADS) if target.is_cpu else cost.items_to_fill(target, "reduction")


@dataclass(frozen=True)
class SerialBuilder:
    """For an op along `axis`, whose axes lie in `order`."""

    group: KernelBuilder
    order: Order
    axis: int

    def positions(self, shape: Shape) -> Tensor:
        return self.group.scratch(shape, self.order, INT32)

    @property
    def outer(self) -> Order:
        return self.order[: self.order.index(self.axis)]

    @property
    def inner(self) -> Order:
        """The axes along which lines lie side by side, as the columns of a matrix do."""
        return self.order[self.order.index(self.axis) + 1 :]

    def vector_width(self, node: Node) -> int:
        """How many columns a CPU takes at once. Short vectors would only keep its compiler from making long ones."""
        target = self.group.target
        width = gcd(prod(node.shape[axis] for axis in self.inner), target.lanes(node.dtype))
        return width if target.is_cpu and width >= 4 and node.dtype in (*VECTOR_FLOATS, INT32) else 1

    def threads_for_each(self, shape: Shape) -> int:
        """How many a CPU has for each matrix."""
        return ceil_div(self.group.target.compute_units, max(typical(prod(shape[axis] for axis in self.outer)), 1))

    def launch_columns(
        self, template: str, how: str, shape: Shape, width: int, most: int, /, parts: int = 1, **context: object
    ) -> None:
        """`parts` jobs for each block of columns: on a CPU a thread's share of up to `most`, and on a GPU just one.

        A template finds an element with `place`, from the number of its matrix, its row and its column.
        """
        outer, inner = ([shape[axis] for axis in axes] for axes in (self.outer, self.inner))
        target, vectors, block = self.group.target, prod(inner) // width, 1
        if target.is_cpu:
            share = ceil_div(typical(prod(inner)) * parts, self.threads_for_each(shape))
            block = max(min(ceil_div(min(max(share, _FEWEST_COLUMNS), most), width), high(vectors)), 1)

        def place(matrix: Affine, row: Affine, column: Affine) -> Index:
            index = *unravel(matrix, outer), row, *unravel(column, inner)
            return tuple(index[self.order.index(own)] for own in range(len(shape)))

        extents = [prod(outer), parts, ceil_div(vectors, block)]
        jobs, how = Jobs.distribute(extents, target), f"{how}, {block * width} side by side"
        context |= {"extents": extents, "vectors": vectors, "block": block, "width": width, "place": place}
        self.group.launch(
            f"serial/{template}", jobs.grid, template, how, jobs=jobs, finish=self.group.finish, **context
        )

    def launch(
        self, template: str, how: str, shape: Shape, /, team: int = 1, unless_zero: Extent = 1, **context: object
    ) -> None:
        """One job for each point of `shape`, done by a work-item or else by a work-group of `team`.

        A template finds its own point with `locate`, and its line's others with `along`.
        """
        extents = [shape[own] for own in self.order]

        def locate(job: Affine) -> Index:
            index = unravel(job, extents)
            return tuple(index[self.order.index(own)] for own in range(len(shape)))

        def along(index: Index, position: Affine) -> Index:
            return replaced(index, self.axis, position)

        jobs = Jobs.distribute(extents, self.group.target)
        grid = jobs.grid if team == 1 else Grid(jobs.count * team, team)
        context |= {"axis": self.axis, "locate": locate, "along": along, "finish": self.group.finish}
        self.group.launch(
            f"serial/{template}", grid.only_if(unless_zero), template, how, jobs=jobs, team=team, **context
        )
