"""What the forms of attention for a decoder's step share. They split the keys, and a second launch merges the parts."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from ...ir.index import ZERO, variable
from ...targets import Target
from ..builder import KernelBuilder
from ..launch import Jobs
from .attention import FusedAttention


@dataclass(frozen=True)
class SplitAttention(FusedAttention):
    beats_decomposition = True
    target: Target

    @property
    @abstractmethod
    def width(self) -> int:
        """The channels that one job of the merge takes."""

    @property
    @abstractmethod
    def exp(self) -> str | None:
        """The helper that takes a softmax's powers, unless the built-in does."""

    def _is_shared(self, builder: KernelBuilder, heads: int) -> bool:
        """Whether each run of so many heads has the same keys and values. Only their addresses tell."""
        edges, member = self._edges(builder, []), variable("member", heads)
        reads = (
            edges[name](variable("g", self.batch // heads) * heads + member, ZERO, ZERO) for name in ("key", "value")
        )
        return self.batch % heads == 0 and all(member.atom not in read.variables for read in reads)

    def _context(self, builder: KernelBuilder, parts: int) -> dict[str, Any]:
        """For both templates. A part leaves its weighted `sums`, and as `statistics` its peak and total."""
        rows = parts, self.batch, self.queries
        scratch = {"sums": builder.scratch((*rows, self.channels)), "statistics": builder.scratch((*rows, 2))}
        return {"tile": self, **scratch, **self._edges(builder, list(map(builder.operand, self.node.inputs[3:])))}

    def _merge(self, builder: KernelBuilder, context: dict[str, Any]) -> None:
        extents = [self.batch, self.queries, self.channels // self.width]
        jobs, how = Jobs.distribute(extents, self.target), f"{context['sums'].shape[0]} part(s) of the keys"
        builder.launch("attention/merge", jobs.grid, "attention_merge", how, jobs=jobs, extents=extents, **context)
