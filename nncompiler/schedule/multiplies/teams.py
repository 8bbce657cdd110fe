"""The multiply for a few rows by encoded weights on a GPU, which reads the codes once, in wide loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Self

from ...ir.sizes import Extent
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..encoded import PANEL
from ..launch import Grid
from .gemm import Edges, Gemm, Multiply

_ROWS = (1, 2, 4)
_TEAMS = (2, 4, 8, 16, 32, 64)
_QUADS = PANEL // 4
_USUAL_RUN = 32
_WAITING = 1.25  # It loads nothing ahead, and so reaches less of the bandwidth.
_DECODING, _ROW = 4.0, 2.2  # Issue slots for each weight: to decode it, and for each row that it meets.
_RUN_CYCLES, _LEVEL_CYCLES = 800, 60  # The wait for a run's codes, and for one level of a team's sum.


@dataclass(frozen=True)
class TeamMultiply(Multiply):
    """A `team` of work-items shares out k, for `rows` by four columns."""

    rows: int
    team: int
    threads: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        for rows, team in product(_ROWS, _TEAMS):
            found = cls(gemm, rows, team, max(target.work_group // (_QUADS * team), 1) * _QUADS * team)
            fits = found.threads <= target.max_work_group and found.local_bytes <= target.usable_local_memory
            if fits and gemm.pooled_rows == 1 and rows < 2 * gemm.m and team <= 2 * ceil_div(gemm.k, _USUAL_RUN):
                yield found

    @property
    def panels(self) -> int:
        """Of one work-group."""
        return self.threads // (_QUADS * self.team)

    @property
    def tiles(self) -> tuple[Extent, Extent, Extent]:
        return self.gemm.batch, ceil_div(self.gemm.n, PANEL * self.panels), ceil_div(self.gemm.m, self.rows)

    @property
    def groups(self) -> Extent:
        batch, across, down = self.tiles
        return batch * across * down

    @property
    def local_bytes(self) -> int:
        return 16 * self.rows * self.threads

    @property
    def grid(self) -> Grid:
        return Grid(self.groups * self.threads, self.threads)

    @property
    def registers(self) -> int:
        return 52 + 15 * self.rows

    def seconds(self, target: Target) -> float:
        gemm, levels = self.gemm, self.team.bit_length()
        runs = ceil_div(gemm.k, _USUAL_RUN * self.team)
        instructions = runs * 4 * _USUAL_RUN * (_DECODING + _ROW * self.rows) + levels * (6 * self.rows + 4) + 50
        share = self.local_bytes / 4 / target.local_memory
        resident = cost.resident_groups(self.threads, self.registers, share, target)
        work = instructions * self.threads / cost.lanes_per_unit(target)
        alone = instructions + runs * _RUN_CYCLES + levels * _LEVEL_CYCLES
        compute = cost.queued_seconds(self.groups, resident, work, alone, target)
        reading = cost.weight_seconds(gemm.b_bytes, target) * target.coefficients["memory"].stream * _WAITING
        is_chained = cost.joins_chain(self.grid, self.local_bytes, self.registers, gemm.b_bytes, gemm.flops, target)
        return cost.launch_seconds(target, is_chained) + cost.overlap(compute, reading)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        builder.launch(
            "contraction/gemm_teams",
            self.grid,
            f"{stem}_stream",
            f"{self.gemm} in tiles of {self.rows}x4, each by a team of {self.team}",
            flops=self.gemm.flops,
            tile=self,
            gemm=self.gemm,
            edges=edges,
            weights=edges.encoded,
            a_width=next((width for width in (4, 2) if edges.channel_run(width)), 1),
            c_width=gcd(self.gemm.n, 4),
        )
