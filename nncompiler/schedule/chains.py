"""Join runs of small launches into one kernel each.

An enqueue costs the host about as long as a small layer takes on a large GPU, so at small batch sizes the host would
set the pace. A CPU's driver puts its threads to sleep between launches, and waking them takes as long.
Within a chain, counters in memory order the layers instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from ..codegen.kernel import KERNEL_NAME, Body, Grid, Kernel, environment, indent
from ..ir import Array
from ..ir.expr import literal
from ..ir.index import variable
from ..ir.types import INT32, TensorType
from ..targets import Target
from . import cost
from .limits import BYTES_PER_TENSOR
from .loops import loop_launch
from .storage import Buffer, Space, Tensor

_FEWEST_LINKS, _MOST_LINKS = 3, 256
_MOST_BODIES = 64
_CPU_WORKERS = 1024  # A driver deals them to its threads many at a time. Those that start too late end at once.
_COUNTER_GAP = 64  # Ints. Each counter has a cache line to itself.
_LINE = 128
_ROW_HEAD = 5  # Ints before the arguments in a row of a table of links.
_MOST_CONSTANT_BYTES = 16 << 10  # For all of a plan's tables, which may share a program. NVIDIA allows that 64 KiB.


@dataclass(frozen=True)
class Argument:
    """A tensor in its place: `offset` elements into the buffer number `index` of a space."""

    space: Space
    index: int
    offset: int = 0
    span: range = range(0)  # Its bytes.

    @property
    def memory(self) -> tuple[Space, int]:
        return self.space, self.index


@dataclass(frozen=True)
class Call:
    """A launch whose tensors have their places."""

    kernel: Kernel
    grid: Grid
    arguments: tuple[Argument, ...]
    scalars: tuple[int, ...] = ()
    algorithm: str = "chain"
    layers: tuple[str, ...] = ()
    flops: int = 0
    bytes: int = 0
    links: tuple["Call", ...] = ()  # What a chain stands for.


Store = Callable[[Array], Argument]  # Puts an array among the weights.


def chain_calls(
    calls: Sequence[Call], arenas: Sequence[int], target: Target, store: Store
) -> tuple[list[Call], list[int]]:
    """The calls and the arenas with chains in place. Their counters get an arena, which a first call clears.

    Tables of links are read fastest as constants in the kernels' text. Where they would take too much constant memory,
    as in a long unrolled loop, they are stored with the weights, and chains that differ in nothing else share a kernel.
    """
    rows = [_ROW_HEAD + len(call.arguments) + len(call.scalars) for call in calls if _joins(call, target)]
    stores_tables = len(rows) * max(rows, default=0) * INT32.itemsize > _MOST_CONSTANT_BYTES
    result: list[Call] = []
    counters = 0
    for joins, run in groupby(calls, lambda call: _joins(call, target)):
        for links in _cut(run, target, extra_arguments=1 + stores_tables):
            if joins and len(links) >= _FEWEST_LINKS:
                own_counters = Argument(Space.ARENA, len(arenas), counters)
                result.append(_chain(links, own_counters, target, store if stores_tables else None))
                counters += (1 + (target.compute_units if target.is_cpu else 1)) * _COUNTER_GAP
            else:
                result += links
    if not counters:
        return result, list(arenas)
    tensor, index = Tensor.over(Buffer(Space.ARENA, TensorType(INT32, (counters,)))), (variable("i", counters),)
    clear = loop_launch("chain_reset", index, tensor.store(index, literal(0, INT32)), target)
    reset = Call(clear.kernel, clear.grid, (Argument(Space.ARENA, len(arenas)),), bytes=clear.bytes)
    return [reset, *result], [*arenas, clear.bytes]


def _joins(call: Call, target: Target) -> bool:
    """A CPU runs a layer of any size as well inside a chain as alone."""
    body, grid = call.kernel.body, call.grid
    if target.is_cpu:
        return bool(target.chain_groups) and grid.work_group == 1
    return bool(
        body and cost.joins_chain(grid.work_group, grid.groups, body.local_bytes, call.bytes, call.flops, target)
    )


def _cut(calls: Iterable[Call], target: Target, extra_arguments: int) -> Iterator[list[Call]]:
    """Runs that each fit one kernel: its arguments, its table of links, and the patience of a driver's compiler."""
    run: list[Call] = []
    memories: set[tuple[Space, int]] = set()
    kernels: set[Kernel] = set()
    for call in calls:
        own = {argument.memory for argument in call.arguments}
        is_full = len(run) == _MOST_LINKS or (target.is_cpu and len(kernels | {call.kernel}) > _MOST_BODIES)
        if run and (is_full or (len(memories | own) + extra_arguments) * BYTES_PER_TENSOR > target.max_argument_bytes):
            yield run
            run, memories, kernels = [], set(), set()
        run.append(call)
        memories |= own
        kernels.add(call.kernel)
    yield run


def _chain(links: Sequence[Call], counters: Argument, target: Target, store: Store | None) -> Call:
    memories = list(dict.fromkeys(a.memory for link in links for a in link.arguments))
    weights = next((memory for memory in memories if memory[0] is Space.WEIGHTS), None)
    bodies: dict[Body, str] = {}
    cases: dict[tuple[Body, tuple[int, ...]], int] = {}
    table = []
    for link, end in zip(links, accumulate(link.grid.groups for link in links), strict=True):
        assert link.kernel.body
        bodies[link.kernel.body] = f"{link.kernel.stem.replace('_', ' ')}, {link.kernel.how}"
        sources = tuple(memories.index(a.memory) for a in link.arguments)
        case = cases.setdefault((link.kernel.body, sources), len(cases))
        span = max((a.span for a in link.arguments if a.memory == weights), key=len, default=range(0))
        offsets = [argument.offset for argument in link.arguments]
        table.append(
            [end - link.grid.groups, end, case, span.start // _LINE, span.stop // _LINE, *offsets, *link.scalars]
        )
    width = max(map(len, table))
    stored = [store(np.array([row + [0] * (width - len(row)) for row in table], INT32))] if store else []

    source = (
        environment()
        .get_template(f"kernels/chain/{'cpu' if target.is_cpu else 'gpu'}.cl.j2")
        .render(
            name=KERNEL_NAME,
            target=target,
            work_group=target.work_group,
            bodies=list(bodies),
            methods=list(bodies.values()),
            cases=list(cases),
            links=table,
            is_stored=bool(stored),
            memories=[f"{space}{index}" for space, index in memories],
            weights=weights and f"{weights[0]}{weights[1]}",
            pool_bytes=max(16, *(body.local_bytes for body in bodies)),
            counter_gap=_COUNTER_GAP,
        )
    )
    groups = min(_CPU_WORKERS if target.is_cpu else target.chain_groups * target.compute_units, table[-1][1])
    return Call(
        Kernel("chain", f"{len(links)} launches in turn, by {groups} work-groups", indent(source)),
        Grid(groups * target.work_group, target.work_group),
        (*(Argument(*memory) for memory in memories), *stored, counters),
        layers=tuple(dict.fromkeys(layer for link in links for layer in link.layers)),
        flops=sum(link.flops for link in links),
        bytes=sum(link.bytes for link in links),
        links=tuple(links),
    )
