"""The results of a run, as a table and as JSON."""

import json
from dataclasses import dataclass, field
from math import isfinite
from statistics import geometric_mean

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from .compare import Comparison, Outcome

TABLE_WIDTH = 200  # Room for every peer: on a narrower console, rich would cut figures short.


@dataclass
class Report:
    device: str
    ours: str
    peers: dict[str, str]
    comparisons: list[Comparison] = field(default_factory=list)

    def mean_ratio(self, peer: str, batch: int | None = None) -> float | None:
        """The geometric mean over the networks that the peer has, for one batch size or for all.

        None if there are none, or if it would have to leave out a failed check.
        """
        ratios = [row.ratio(peer) for row in self.comparisons if peer in row.peers and batch in (None, row.batch)]
        return geometric_mean(filter(None, ratios)) if ratios and None not in ratios else None

    def __rich__(self) -> Group:
        sides = {"device": self.device, "ours": self.ours, **self.peers}
        heading = "".join(f"{name:{max(map(len, sides))}}  {text}\n" for name, text in sides.items())
        notes = dict.fromkeys(
            f"{peer} has no {row.network}, and its mean leaves that out: {reason}."
            for row in self.comparisons
            for peer, reason in row.absent.items()
        )
        legend = "\nratio: the peer's time over ours. ±: half the range of the rounds' medians."
        return Group(Text(heading), self._table(), Text("\n".join([legend, *notes]), style="dim"))

    def _table(self) -> Table:
        numbers = ["batch", "ours ms", "error"]
        numbers += [name for peer in self.peers for name in (f"{peer} ms", "error", "ratio")]
        table = Table("network", *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
        for row in self.comparisons:
            cells = (cell for peer in self.peers for cell in _cells(row, peer))
            table.add_row(row.network, str(row.batch), format_time(row.ours), format_error(row.ours), *cells)
        batches = sorted({row.batch for row in self.comparisons})
        table.add_row()
        for batch in [*batches, None] if len(batches) > 1 else batches:
            cells = (cell for peer in self.peers for cell in ("", "", format_ratio(self.mean_ratio(peer, batch))))
            table.add_row("geometric mean", str(batch or "all"), "", "", *cells, style="bold")
        return table

    def to_json(self) -> str:
        results = [
            {
                "network": row.network,
                "batch": row.batch,
                "ours": record(row.ours),
                "peers": {peer: {**record(outcome), "ratio": row.ratio(peer)} for peer, outcome in row.peers.items()},
                "absent": row.absent,
            }
            for row in self.comparisons
        ]
        means = {peer: self.mean_ratio(peer) for peer in self.peers}
        summary = {"device": self.device, "ours": self.ours, "peers": self.peers, "geometric_mean": means}
        return json.dumps({**summary, "results": results}, indent=2) + "\n"


def one_line(row: Comparison) -> str:
    times = [f"{name} {format_time(outcome)}" for name, outcome in {"ours": row.ours, **row.peers}.items()]
    return f"{row.network}, batch {row.batch}: {', '.join(times + [f'{peer} absent' for peer in row.absent])}"


def _cells(row: Comparison, peer: str) -> tuple[str, str, str]:
    if peer in row.absent:
        return "-", "-", "-"
    return format_time(row.peers[peer]), format_error(row.peers[peer]), format_ratio(row.ratio(peer))


def format_time(outcome: Outcome) -> str:
    return f"{outcome.timing.ms:.3f} {f'±{outcome.timing.spread:.0%}':>4}" if outcome.timing else "[red]wrong[/]"


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def format_error(outcome: Outcome) -> str:
    return f"{outcome.error:.1e}"


def record(outcome: Outcome) -> dict[str, object]:
    return {
        "error": outcome.error if isfinite(outcome.error) else None,
        "ms": outcome.timing and outcome.timing.ms,
        "rounds_ms": outcome.timing and outcome.timing.rounds_ms,
    }
