"""The loop generator: one kernel for any store whose value is built from loads, calls and folds.

The store is written in one variable for each axis. Scheduling it is substituting those variables: by a work-item's
row, by loop counters, and by the lane of a vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..ir.expr import TRUE, Call, E, Expr, Fold, call, literal, substitute, walk
from ..ir.index import ZERO, Affine, Atom, Division, Index, Variable, affine, atoms, unravel, variable
from ..ir.scalar import FUNCTIONS
from ..ir.sizes import Extent, gcd, high, is_live, typical
from ..ir.types import BYTES, FLOAT16, FLOAT32, FLOAT64, HALVES, INT8, INT32, DType, arithmetic_dtype, ceil_div
from ..targets import Target
from . import cost
from .launch import Grid, Jobs, Launch, Template
from .storage import Load, Store, Symbol
from .transposing import Transposition
from .vectors import VECTOR_DTYPES, VECTOR_FLOATS, WORD_PRODUCTS, covering, lane_of, lanes, may_overlap

_LARGEST_GROUP = 256  # NVIDIA reports this as the limit of every kernel.
_MOST_UNROLLED = 8  # Steps of a team's member. Its loads are then in flight together, and serve every reduction.
_LONGEST_RUN = 1024  # Steps of one work-item on a CPU.
_LONG_LINE = 256
_LARGEST_BLOCK = 64
_INTEGER_OPERATIONS = {"mul": 1} | dict.fromkeys(WORD_PRODUCTS, 7)  # Those that count, in the term of a fold.


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Extent
    unroll: int = 0


@dataclass(frozen=True)
class Reduction:
    """One fold: `term` is combined into `total` over `loops`. Lanes that lie along the fold are then combined too."""

    fold: Fold
    loops: list[Loop]
    term: Expr
    total: Symbol
    result: Symbol
    tail: Expr | None  # The term for the positions that fill no whole vector.
    name: str  # Of the variable, or the array, that holds `total`.
    parked: tuple[Store | None, Store | None]  # Stored on the way, in the loops and in the tail. The terms load it.

    @property
    def width(self) -> int:
        return self.total.lane.high + 1

    @property
    def result_width(self) -> int:
        return self.result.lane.high + 1

    @property
    def identity(self) -> Expr:
        return literal(self.fold.monoid.identity(self.fold.dtype), self.fold.dtype)

    @property
    def across_lanes(self) -> Expr:
        values = [self.total.rebuild(affine(lane)) for lane in range(self.width)]
        while len(values) > 1:
            values = [self.combine(*values[at : at + 2]) for at in range(0, len(values), 2)]
        return values[0]

    def combine(self, *values: Expr) -> Expr:
        return call(self.fold.monoid.value, *values)

    def like(self, name: str) -> Symbol:
        return Symbol(name, self.fold.dtype, self.result.lane)


@dataclass(frozen=True)
class Nest:
    """A store for every value of `rows`, outermost first. It may also vary along the variables that its folds sweep."""

    rows: tuple[Atom, ...]
    store: Store
    target: Target

    @cached_property
    def folds(self) -> list[Fold]:
        return [expr for expr in walk(self.store) if isinstance(expr, Fold)]

    @cached_property
    def addresses(self) -> list[Affine]:
        """Those of the innermost loop."""
        scope = self.folds[0] if self.folds else self.store
        return [expr.offset for expr in walk(scope) if isinstance(expr, Load | Store)]

    @cached_property
    def sweep(self) -> tuple[Atom, ...]:
        """The variables that the folds share, with the one that is nearest in memory last."""
        over = [atom for atom in (self.folds[0].over if self.folds else ()) if isinstance(atom, Atom)]
        return tuple(
            sorted(over, key=lambda atom: -abs(typical(self.addresses[0].stride(atom) or 0)) if self.addresses else 0)
        )

    @cached_property
    def lanes_sweep(self) -> bool:
        """Whether lanes and neighbouring work-items lie along the folds, and not along the rows."""

        def scattered(atom: Atom) -> int:
            return sum(address.stride(atom) not in (0, 1) for address in self.addresses)

        return bool(self.sweep) and (not self.rows or scattered(self.sweep[-1]) < scattered(self.rows[-1]))

    @property
    def is_cpu(self) -> bool:
        return self.target.is_cpu and not self.target.local_memory

    @cached_property
    def has_vectors(self) -> bool:
        """A CPU's compiler vectorises a plain loop over the other types by itself, but not every fold."""
        dtypes = [fold.dtype for fold in self.folds] or [self.store.buffer.type.dtype]
        others = (INT32, FLOAT64) if self.is_cpu and self.folds and self.store.guard is TRUE else ()
        return all(dtype in (*(VECTOR_DTYPES if self.moves_bytes else VECTOR_FLOATS), *others) for dtype in dtypes)

    @cached_property
    def has_tail(self) -> bool:
        """A CPU sweeps a long line of odd length in whole vectors, and what is left over one at a time."""
        is_line = self.is_cpu and self.has_vectors and self.lanes_sweep and len(self.sweep) == 1
        return (
            is_line and high(self.sweep[0].extent) > 2 * self.most_lanes and self.sweep[0].extent % self.most_lanes != 0
        )

    @cached_property
    def width(self) -> int:
        if not self.lane_axes or not self.has_vectors:
            return 1
        return self.most_lanes if self.has_tail or self.overlaps else self.even_width

    @property
    def lane_axes(self) -> tuple[Atom, ...]:
        return self.sweep if self.lanes_sweep else self.rows

    @cached_property
    def even_width(self) -> int:
        """The widest vectors that leave nothing over."""
        axes = self.lane_axes
        widest = gcd(prod(atom.extent for atom in axes), self.most_lanes)
        if axes[-1].extent % widest:  # Lanes may still run on into the next axis, if memory does.
            lane = lanes(widest)
            trial = _bind(axes, variable("flat", prod(atom.extent for atom in axes) // widest) * widest + lane)
            if not self.folds and self._is_dense(trial, lane):
                return widest
        return gcd(axes[-1].extent, widest)

    @cached_property
    def overlaps(self) -> bool:
        """A CPU covers a row of odd length with whole vectors, of which the last repeats part of the one before."""
        if not (self.is_cpu and self.rows and self.has_vectors) or self.lanes_sweep or is_live(self.rows[-1].extent):
            return False
        return self.even_width < self.most_lanes < self.rows[-1].extent and may_overlap(self.store)

    @cached_property
    def block(self) -> int:
        """How many neighbouring vectors a CPU folds at once, so that a sweep down columns reads whole cache lines."""
        is_long = self.is_cpu and self.folds and self.rows and not self.lanes_sweep and self.usual_steps >= 16
        if not is_long or is_live(vectors := self.row_extents[-1]):
            return 1
        most = min(_LARGEST_BLOCK, self.usual_rows // self.target.compute_units)
        if {address.stride(self.rows[-1]) for address in self.addresses} - {0} != {1}:
            return 1
        if self.overlaps:  # A whole block is then repeated, so it is kept to a small part of the row.
            return max(min(most, vectors // 8), 1)
        return max((count for count in range(1, most + 1) if vectors % count == 0), default=1)

    @property
    def job_extents(self) -> list[int]:
        return [*self.row_extents[:-1], *(last // self.block for last in self.row_extents[-1:])]

    @cached_property
    def parked(self) -> Expr | None:
        """An exponential that the last fold and the store share. A CPU keeps it in the result's place in between."""
        fits = self.is_cpu and self.store.buffer.type.dtype == FLOAT32 and may_overlap(self.store)
        if not (fits and self.lanes_sweep and self.store.offset.variables.issuperset(self.sweep)):
            return None
        last = self.folds[-1]
        after = set(walk(self.store, seen=set(self.folds)))
        shared = (x for x in walk(last.body, seen=set(self.folds)) if x in after and x.dtype == FLOAT32)
        return next((x for x in shared if isinstance(x, Call) and x.function == "exp"), None)

    @cached_property
    def moved_dtypes(self) -> set[DType]:
        """In the innermost loop."""
        scope = self.folds[0] if self.folds else self.store
        return {expr.buffer.type.dtype for expr in walk(scope) if isinstance(expr, Load | Store)}

    @property
    def moves_bytes(self) -> bool:
        return not self.moved_dtypes.isdisjoint(BYTES)

    @cached_property
    def is_latency_bound(self) -> bool:
        """Whether steps mostly wait for the one before. A CPU then works on two registers at a time."""
        if self.folds:
            return self.lanes_sweep and typical(self.sweep[-1].extent) >= _LONG_LINE
        is_long = bool(self.rows) and typical(self.rows[-1].extent) >= _LONG_LINE
        return is_long and any(isinstance(x, Call) and x.function in ("erf", "exp", "tanh") for x in walk(self.store))

    @property
    def most_lanes(self) -> int:
        if self.is_cpu and self.is_latency_bound:
            return min(2 * self.target.vector_width, 16)
        stores_bytes = not self.folds and self.store.buffer.type.dtype in BYTES
        is_all_bytes = stores_bytes or (self.moves_bytes and self.moved_dtypes.issubset(BYTES))
        moves_halves = not self.moved_dtypes.isdisjoint(HALVES)
        return self.target.lanes(INT8 if is_all_bytes else FLOAT16 if moves_halves else FLOAT32)

    def _is_dense(self, binding: dict[Expr, Expr], lane: Affine) -> bool:
        return all(substitute(address, binding).stride(atoms([lane])[0]) in (0, 1) for address in self.addresses)

    @cached_property
    def row_extents(self) -> list[int]:
        extents = [atom.extent for atom in self.rows]
        if self.lanes_sweep or not extents:
            return extents
        if extents[-1] % self.width and not self.overlaps:
            return [prod(extents) // self.width]
        return [*extents[:-1], extents[-1] // self.width]

    @cached_property
    def steps(self) -> Extent:
        return prod(atom.extent for atom in self.sweep) // (self.width if self.lanes_sweep else 1)

    @cached_property
    def usual_steps(self) -> int:
        return max(typical(self.steps), 1)

    @cached_property
    def usual_rows(self) -> int:
        return max(typical(prod(self.row_extents)), 1)

    @cached_property
    def largest_group(self) -> int:
        if self.is_elastic:
            return _power_of_two_below(self.target.work_group)
        fits = self.target.usable_local_memory // (max(8, 4 * self.width) * max(len(self.folds), 1))
        return _power_of_two_below(min(_LARGEST_GROUP, self.target.max_work_group, fits))

    @property
    def adjacent_rows(self) -> int:
        """Work-items side by side, when rows are what is adjacent in memory. Fewer leave more work-groups."""
        return _power_of_two_below(min(max(self.usual_rows // self.target.compute_units, 2), 8))

    @cached_property
    def may_shuffle(self) -> bool:
        return self.target.work_group > 1 and all(fold.dtype == FLOAT32 for fold in self.folds)

    @cached_property
    def is_elastic(self) -> bool:
        """Whether a team has only its sub-group to share totals in, and so gets no larger than that turns out to be."""
        return self.may_shuffle and self.lanes_sweep and self.target.sub_group > 0 and not self.target.local_memory

    @cached_property
    def shuffles(self) -> tuple[str, int]:
        """With whose instructions a sub-group passes its totals from register to register, if any, and its size."""
        target = self.target
        if self.may_shuffle and target.chain_groups and target.ptx:  # Its chains need that anyway.
            is_whole = target.work_group % cost.WARP == 0 and self.largest_group >= cost.WARP
            return ("ptx", cost.WARP) if is_whole else ("", 0)
        if self.may_shuffle and target.block_reads and target.local_memory:
            return "intel", cost.INTEL_SUB_GROUP
        is_possible = self.may_shuffle and target.sub_group and not target.chain_groups
        return ("any", min(target.sub_group, cost.WARP)) if is_possible else ("", 0)

    @cached_property
    def team(self) -> int:
        """How many work-items share a row."""
        spare = cost.items_to_fill(self.target, "reduction") // self.usual_rows
        if self.lanes_sweep:
            _, sub_group = self.shuffles
            needs_no_barrier = self.is_elastic or self.usual_steps <= _MOST_UNROLLED * sub_group
            most = sub_group if needs_no_barrier else max(spare, 32)
            return _power_of_two_below(min(self.largest_group, self.usual_steps // 2, most))
        most = min(self.largest_group // self.adjacent_rows, self.usual_steps // 4, spare)
        return 1 if self.usual_steps < 32 else _power_of_two_below(most)

    @property
    def flops(self) -> int:
        """Each arithmetic call counts once for every value of the variables that it depends on."""

        def calls(expr: Expr, of_floats: bool) -> list[Call]:
            return [
                e for e in walk(expr) if isinstance(e, Call) and (arithmetic_dtype(e.dtype).kind == "f") == of_floats
            ]

        floats = (e for e in calls(self.store, of_floats=True) if e.function in FUNCTIONS)
        terms = [fold.body for fold in self.folds]
        integers = (e for term in terms for e in calls(term, of_floats=False))
        work = [*floats, *terms, *(e for e in integers for _ in range(_INTEGER_OPERATIONS.get(e.function, 0)))]
        return sum(prod(atom.extent for atom in expr.variables if isinstance(atom, Atom)) for expr in work)

    def _sweep_loops(self) -> tuple[list[Loop], dict[Expr, Expr]]:
        width = self.width if self.lanes_sweep else 1
        if self.team > 1:
            unroll = next((count for count in (16, 8) if self.usual_steps >= 2 * count * self.team), 0)
            return [Loop("r", self.steps, unroll)], _bind(self.sweep, variable("r", self.steps) * width + lanes(width))
        loops: list[Loop] = []
        binding: dict[Expr, Expr] = {}
        for number, atom in enumerate(self.sweep):
            step = width if atom is self.sweep[-1] else 1
            extent = atom.extent // step
            loops.append(Loop(f"r{number}", extent, extent if not is_live(self.steps) and self.steps <= 9 else 0))
            binding[atom] = variable(f"r{number}", extent) * step + lanes(step)
        return loops, binding

    @property
    def tail_loops(self) -> list[Loop]:
        return [Loop("r", self.sweep[0].extent % self.width, 1)] if self.has_tail else []

    def _bind_rows(self, job: Affine) -> tuple[dict[Expr, Expr], dict[str, Expr]]:
        """With the repeats that `covering` asks of the job."""
        if self.lanes_sweep:
            return _bind(self.rows, job), {}
        within = variable("b", self.block) * self.width + lanes(self.width)
        if not self.overlaps:
            return _bind(self.rows, job * self.block * self.width + within), {}
        *outer, last = unravel(job, self.job_extents)
        start, repeats = covering(last, self.rows[-1].extent, self.block * self.width, "again")
        return dict(zip(self.rows, (*outer, start + within), strict=True)), repeats

    def bind(self, row: Affine) -> tuple[list[Reduction], Store, Store | None]:
        """The reductions, the store, and the store of the tail."""
        loops, binding = self._sweep_loops()
        binding |= self._bind_rows(row)[0]

        def in_tail(expr: E) -> E | None:
            tails = (variable(loop.name, loop.extent) + self.steps * self.width for loop in self.tail_loops)
            return next((substitute(expr, binding | {self.sweep[0]: position}) for position in tails), None)

        reductions, store = [], self.store
        for number, fold in enumerate(self.folds):
            body, parked = fold.body, None
            if self.parked and fold is self.folds[-1]:
                parked = Store(store.buffer, store.offset, self.parked, TRUE)
                again: dict[Expr, Expr] = {x: x for x in self.folds}
                again[self.parked] = Load(store.buffer, store.offset, TRUE)
                body, store = substitute(body, again), substitute(store, again)
            term, name = substitute(body, binding), f"total{number}"
            lane = lanes(self.width) if self.lanes_sweep or lane_of(term) else ZERO
            total = result = Symbol(f"{name}[b]" if self.block > 1 else name, fold.dtype, lane)
            if self.lanes_sweep and self.width > 1:
                result = Symbol(f"result{number}", fold.dtype)
            parks = (substitute(parked, binding), in_tail(parked)) if parked else (None, None)
            reductions.append(Reduction(fold, loops, term, total, result, in_tail(body), name, parks))
            binding[fold] = result
        return reductions, substitute(store, binding), in_tail(store)

    def launch(self, stem: str) -> Launch[Template]:
        turns = self.is_cpu or (stem == "pack" and bool(self.target.ptx))
        if turns and not self.folds and (turn := Transposition.of(self.rows, self.store, self.target)):
            jobs = Jobs.distribute(turn.extents, self.target)
            how = f"{jobs.count} tiles of {turn.side}x{turn.side}, transposed"
            return Launch(turn.template(jobs, self.target), jobs.grid, stem, how, flops=self.flops)
        longest_run = _LONGEST_RUN // (self.usual_steps * self.block)
        jobs = Jobs.distribute(self.job_extents, self.target, longest_run, unrolled=1 if self.folds else 4)
        grid, rows_per_group = jobs.grid, 1
        if self.team > 1:
            least = 1 if self.lanes_sweep else self.adjacent_rows
            rows_per_group = max(least, min(self.target.work_group, self.largest_group) // self.team)
            group = rows_per_group * self.team
            grid = Grid(ceil_div(jobs.count, rows_per_group) * group, group)
        how = f"{jobs.count * self.block} rows in vectors of {self.width}"
        how += f"; {len(self.folds)} reduction(s) of {self.steps} steps by teams of {self.team}" if self.folds else ""
        has_columns = not self.store.variables.isdisjoint(self.sweep)
        shuffles, sub_group = self.shuffles if self.team > 1 else ("", 0)
        is_elastic = self.team > 1 and self.is_elastic
        laps = ceil_div(self.steps, self.team) if shuffles and not (is_live(self.steps) or is_elastic) else 0
        laps *= laps <= _MOST_UNROLLED
        template = Template.of(
            "loops/nest",
            self.target,
            jobs=jobs,
            bind=self.bind,
            columns=self._sweep_loops()[0] if has_columns else [],
            tail=self.tail_loops,
            repeats=lambda row: self._bind_rows(row)[1],
            block=self.block,
            team=self.team,
            rows_per_group=rows_per_group,
            member_stride=1 if self.lanes_sweep else rows_per_group,
            shuffles=shuffles,
            sub_group=sub_group,
            is_elastic=is_elastic,
            laps=laps,
            loads_first=bool(laps) and has_columns and cost.is_brief(grid.size, 0, 0, self.target),
        )
        return Launch(template, grid, stem, how, flops=self.flops, ptx=self.target.ptx if shuffles == "ptx" else 0)


def _bind(axes: Sequence[Atom], flat: Affine) -> dict[Expr, Expr]:
    return dict(zip(axes, unravel(flat, [atom.extent for atom in axes]), strict=True))


def _joined_sweep(store: Store) -> Store:
    """With the last two variables of its folds as one, wherever they only count through one run, such as an image."""
    folds = [expr for expr in walk(store) if isinstance(expr, Fold)]
    if not folds or len(over := folds[0].over) < 2 or any(fold.over != over for fold in folds):
        return store
    pair = [atom for atom in over[-2:] if isinstance(atom, Variable) and not is_live(atom.extent)]
    if len(pair) < 2:
        return store
    flat = variable(pair[1].name, pair[0].extent * pair[1].extent)
    (run,), binding = atoms([flat]), _bind(pair, flat)
    for fold in folds:
        binding[fold] = Fold(fold.monoid, (*over[:-2], run), substitute(fold.body, binding), fold.dtype)
    joined = substitute(store, binding)
    is_split = any(isinstance(expr, Division) and run in expr.variables for expr in walk(joined))
    return store if is_split else _joined_sweep(joined)


def _power_of_two_below(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


def loop_launch(stem: str, rows: Index, store: Store, target: Target) -> Launch[Template]:
    return Nest(atoms(rows), _joined_sweep(store) if target.is_cpu else store, target).launch(stem)
