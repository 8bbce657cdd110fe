"""What the serial kernels share: they work on the lines that run along one axis."""

from collections.abc import Callable
from typing import TypeAlias

from ...ir import Shape, TensorType
from ...ir.expr import Expr
from ...ir.index import Affine, Index, unravel
from ...ir.types import INT32, replaced
from ..builder import KernelBuilder
from ..launch import Grid, Jobs
from ..layout import Order
from ..storage import Buffer, Space, Store, Tensor

Sink: TypeAlias = Callable[[Index, Expr], Store]


def new_positions(shape: Shape, order: Order) -> Tensor:
    return Tensor.over(Buffer(Space.ARENA, TensorType(INT32, shape)), order)


def launch(
    builder: KernelBuilder,
    template: str,
    how: str,
    shape: Shape,
    order: Order,
    axis: int,
    team: int = 1,
    **context: object,
) -> None:
    """One job for each point of `shape`, done by a work-item or else by a work-group of `team`.

    A template finds its own point with `locate`, and its line's others with `along`.
    """
    extents = [shape[own] for own in order]

    def locate(job: Affine) -> Index:
        index = unravel(job, extents)
        return tuple(index[order.index(own)] for own in range(len(shape)))

    def along(index: Index, position: Affine) -> Index:
        return replaced(index, axis, position)

    jobs = Jobs.distribute(extents, builder.target)
    grid = jobs.grid if team == 1 else Grid(jobs.count * team, team)
    builder.launch(
        f"serial/{template}",
        grid,
        template,
        how,
        jobs=jobs,
        team=team,
        axis=axis,
        locate=locate,
        along=along,
        **context,
    )
