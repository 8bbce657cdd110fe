"""What the serial kernels share: they work on the lines that run along one axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ...ir import Shape
from ...ir.expr import Expr
from ...ir.index import Affine, Index, unravel
from ...ir.sizes import Extent
from ...ir.types import INT32, replaced
from ..builder import KernelBuilder
from ..launch import Grid, Jobs
from ..layout import Order
from ..storage import Store, Tensor

Sink: TypeAlias = Callable[[Index, Expr], Store]


@dataclass(frozen=True)
class SerialBuilder:
    """For an op along `axis`, whose axes lie in `order`."""

    group: KernelBuilder
    order: Order
    axis: int

    def positions(self, shape: Shape) -> Tensor:
        return self.group.scratch(shape, self.order, INT32)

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
