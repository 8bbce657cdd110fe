"""The results of a run, as a table and as JSON."""

import json
from dataclasses import dataclass, field
from math import isfinite
from statistics import geometric_mean

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from .compare import Comparison, Outcome


@dataclass
class Report:
    device: str
    ours: str
    peer: str
    comparisons: list[Comparison] = field(default_factory=list)

    def mean_ratio(self, batch: int | None = None) -> float | None:
        """The geometric mean for one batch size or for all; None if it would have to leave out a failed check."""
        ratios = [row.ratio for row in self.comparisons if batch in (None, row.batch)]
        return None if None in ratios else geometric_mean(filter(None, ratios))

    def __rich__(self) -> Group:
        numbers = ("batch", "ours ms", "peer ms", "ratio", "error", "peer error")
        table = Table("network", *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
        for row in self.comparisons:
            times = _time(row.ours), _time(row.peer)
            table.add_row(row.network, str(row.batch), *times, _ratio(row.ratio), _error(row.ours), _error(row.peer))
        batches = sorted({row.batch for row in self.comparisons})
        table.add_row()
        for batch in [*batches, None] if len(batches) > 1 else batches:
            table.add_row("geometric mean", str(batch or "all"), "", "", _ratio(self.mean_ratio(batch)), style="bold")
        return Group(
            Text(f"device  {self.device}\nours    {self.ours}\npeer    {self.peer}\n"),
            table,
            Text("\nratio: peer time over ours. ±: half the range of the rounds' medians.", style="dim"),
        )

    def to_json(self) -> str:
        results = [
            {
                "network": row.network,
                "batch": row.batch,
                "ratio": row.ratio,
                "ours": _record(row.ours),
                "peer": _record(row.peer),
            }
            for row in self.comparisons
        ]
        summary = {"device": self.device, "ours": self.ours, "peer": self.peer, "geometric_mean": self.mean_ratio()}
        return json.dumps({**summary, "results": results}, indent=2) + "\n"


def one_line(row: Comparison) -> str:
    return f"{row.network}, batch {row.batch}: ours {_time(row.ours)}, peer {_time(row.peer)}"


def _time(outcome: Outcome) -> str:
    return f"{outcome.timing.ms:.3f} {f'±{outcome.timing.spread:.0%}':>4}" if outcome.timing else "[red]wrong[/]"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _error(outcome: Outcome) -> str:
    return f"{outcome.error:.1e}"


def _record(outcome: Outcome) -> dict[str, object]:
    return {
        "error": outcome.error if isfinite(outcome.error) else None,
        "ms": outcome.timing and outcome.timing.ms,
        "rounds_ms": outcome.timing and outcome.timing.rounds_ms,
    }
