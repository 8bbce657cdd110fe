"""Stable sorts of positions, in which no run keeps more than the `count` that can still be wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt, prod
from operator import itemgetter
from typing import Any

import numpy as np

from ...ir import Shape
from ...ir.expr import Expr, call
from ...ir.graph import Operand
from ...ir.index import Index
from ...ir.ops import Sort
from ...ir.sizes import high, minimum, typical
from ...ir.types import BOOL, INT32, arithmetic_dtype, ceil_div, replaced
from ..storage import Symbol
from .common import SerialBuilder, Sink, enough_lines

_WAYS = 16  # Runs that one launch merges. More would mean fewer launches, but more comparisons.
_WAYS_WHEN_BUSY = 4  # For a sort so large that its comparisons outweigh its launches.
_SHORTEST_HEAP_RUN = 8192  # Less is not worth another thread and a merge.
_SHORTEST_PARTITION_RUN = 64
_SHORTEST_RADIX_LINE = 64  # Each pass has 256 tallies to add up.
_RADIX_SHARE = 16  # A heap is faster if it keeps less than one in this many.


def sort(builder: SerialBuilder, x: Operand, op: Sort, finish: Sink) -> None:
    """A CPU makes one long run for each thread and a GPU starts from runs of one. Both then merge their runs.

    Where much of a line is wanted, a CPU compares nothing, and sorts by the bytes of the keys.
    """
    sorter, extent = _Sorter(builder, x, op), high(x.shape[op.axis])
    if x.dtype == BOOL:
        return sorter.partition(finish)
    length, target = typical(sorter.extent), builder.group.target
    if target.is_cpu and target.has_long and _SHORTEST_RADIX_LINE <= length <= _RADIX_SHARE * typical(op.count):
        return sorter.by_bytes(finish)
    run = 1
    source: Callable[[Index], Expr] = itemgetter(op.axis)  # A run of one holds its own position.
    if target.is_cpu:
        lines = max(typical(prod(replaced(x.shape, op.axis, 1))), 1)
        threads = min(ceil_div(target.compute_units, lines), _WAYS)
        run = max(ceil_div(extent, threads), _SHORTEST_HEAP_RUN)
        if run >= extent:
            return sorter.select(extent, finish)
        positions = builder.positions(sorter.slots(run))
        sorter.select(run, positions.store)
        source = positions.load
    while True:
        is_busy = not target.is_cpu and typical(prod(sorter.slots(run))) >= 2 * enough_lines(target)
        ways = _WAYS_WHEN_BUSY if is_busy else _WAYS
        if run * ways >= extent:
            return sorter.merge(run, ways, source, finish)
        positions = builder.positions(sorter.slots(run * ways))
        sorter.merge(run, ways, source, positions.store)
        run, source = run * ways, positions.load


@dataclass(frozen=True)
class _Sorter:
    builder: SerialBuilder
    x: Operand
    op: Sort

    @property
    def extent(self) -> int:
        return self.x.shape[self.op.axis]

    def slots(self, run: int) -> Shape:
        """Room for what is kept of each run."""
        return replaced(self.x.shape, self.op.axis, ceil_div(self.extent, run) * minimum(run, self.op.count))

    def one_for_each(self, run: int) -> Shape:
        return replaced(self.x.shape, self.op.axis, ceil_div(self.extent, run))

    def precedes(self, a: str, b: str) -> Expr:
        """Whether the key in one variable comes strictly before that in another."""
        low, high = (Symbol(name, self.x.dtype) for name in ((b, a) if self.op.descending else (a, b)))
        is_less = call("lt", low, high)
        return call("or", is_less, call("eq", low, low) & call("ne", high, high)) if low.dtype.kind == "f" else is_less

    def _launch(self, template: str, how: str, shape: Shape, run: int, **context: Any) -> None:
        self.builder.launch(
            template,
            f"{how}, in lines of {self.extent}",
            shape,
            unless_zero=self.op.count,
            extent=self.extent,
            run=run,
            runs=ceil_div(self.extent, run),
            kept=minimum(run, self.op.count),
            dtype=self.x.dtype,
            precedes=self.precedes,
            origin=Symbol("origin", INT32),
            x=self.x,
            **context,
        )

    def merge(self, run: int, ways: int, source: Callable[[Index], Expr], sink: Sink) -> None:
        how, merged = f"merging runs of {run}, {ways} at a time", minimum(run * ways, self.op.count)
        self._launch("sort", how, self.slots(run), run, ways=ways, merged=merged, source=source, sink=sink)

    def select(self, run: int, sink: Sink) -> None:
        order = (*(axis for axis in self.builder.order if axis != self.op.axis), self.op.axis)
        dtype = arithmetic_dtype(self.x.dtype)
        self._launch(
            "sort_heap",
            f"a heap of the best {minimum(run, self.op.count)} in each run of {run}",
            self.one_for_each(run),
            run,
            keys=self.builder.group.scratch(self.slots(run), order, dtype),
            origins=self.builder.group.scratch(self.slots(run), order, INT32),
            key=lambda name: Symbol(name, dtype),
            place=lambda name: Symbol(name, INT32),
            sink=sink,
        )

    def by_bytes(self, sink: Sink) -> None:
        dtype, lines = arithmetic_dtype(self.x.dtype), replaced(self.x.shape, self.op.axis, 1)
        word, room = np.dtype(f"u{max(dtype.itemsize, 4)}"), (prod(lines), 2, self.extent)
        self.builder.launch(
            "sort_radix",
            f"a radix sort of each line of {self.extent}",
            lines,
            unless_zero=self.op.count,
            extent=self.extent,
            count=self.op.count,
            descending=self.op.descending,
            dtype=dtype,
            keys=self.builder.group.scratch(room, dtype=word).buffer,
            origins=self.builder.group.scratch(room, dtype=INT32).buffer,
            origin=Symbol("origin", INT32),
            x=self.x,
            sink=sink,
        )

    def partition(self, sink: Sink) -> None:
        """Truth values need no comparisons: each run counts its leaders, and then knows where all its elements go."""
        target = self.builder.group.target
        extent = high(self.extent)
        run = max(
            ceil_div(extent, 4 * target.compute_units) if target.is_cpu else isqrt(extent), _SHORTEST_PARTITION_RUN
        )
        tallies = self.builder.positions(self.one_for_each(run))
        context = {"tallies": tallies, "leads": int(self.op.descending), "count": self.op.count}
        self._launch("sort_tally", f"counting in runs of {run}", tallies.shape, run, **context)
        self._launch("sort_partition", f"placing runs of {run}", tallies.shape, run, sink=sink, **context)
