"""The results of a run, as a table and as JSON."""

import json
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ..compare import Outcome
from ..report import format_error, format_ratio, format_time, record
from .compare import Row

LEGEND = """
weights: the bundle's over the model's file. ratio: the peer's time over ours. /s: images or tokens a second.
steps, share: the most that a level is off by, and the largest share of a tensor's levels that is off, layer by layer.
error: the relative distance of the worst item of the whole output from the reference. ±: half the range of the rounds.
"""


@dataclass
class Report:
    device: str
    ours: str
    peer: str
    peer_description: str
    rows: list[Row] = field(default_factory=list)

    def summary(self) -> dict[str, float | None]:
        """Of the ratios. None if it would have to leave out a failed check."""
        ratios = [row.ratio for row in self.rows if row.ratio]
        is_whole = bool(ratios) and len(ratios) == len(self.rows)
        return {
            name: of(ratios) if is_whole else None for name, of in (("geometric mean", geometric_mean), ("worst", min))
        }

    def __rich__(self) -> Group:
        sides = {"device": self.device, "ours": self.ours, self.peer: self.peer_description}
        heading = "".join(f"{name:{max(map(len, sides))}}  {text}\n" for name, text in sides.items())
        numbers = ["weights", "steps", "share", "bound"]
        numbers += [name for side in ("ours", self.peer) for name in (f"{side} ms", "/s", "error")]
        columns = [Column(name, justify="right") for name in (*numbers, "ratio")]
        table = Table("model", "case", *columns, box=None, pad_edge=False)
        for row in self.rows:
            layers = (str(row.layers.steps), f"{row.layers.share:.0e}") if row.layers.tensors else ("-", "-")
            checks = f"{row.weights:.2f}x", *layers, f"{row.bound:.1e}"
            times = *_cells(row.ours, row.items), *_cells(row.peer, row.items)
            table.add_row(row.model, row.case, *checks, *times, format_ratio(row.ratio))
        table.add_row()
        for name, ratio in self.summary().items():
            table.add_row(name, *[""] * len(columns), format_ratio(ratio), style="bold")
        return Group(Text(heading), table, Text(LEGEND.rstrip(), style="dim"))

    def to_json(self) -> str:
        results = [
            {**asdict(row), "ours": record(row.ours), "peer": record(row.peer), "ratio": row.ratio} for row in self.rows
        ]
        summary = {name.replace(" ", "_"): ratio for name, ratio in self.summary().items()}
        sides = {"device": self.device, "ours": self.ours, "peer": self.peer_description}
        return json.dumps({**sides, **summary, "results": results}, indent=2) + "\n"

    def one_line(self, row: Row) -> str:
        return f"{row.model}, {row.case}: ours {format_time(row.ours)}, {self.peer} {format_time(row.peer)}"


def _cells(outcome: Outcome, items: int) -> tuple[str, str, str]:
    rate = f"{1000 * items / outcome.timing.ms:,.0f}" if outcome.timing else "-"
    return format_time(outcome), rate, format_error(outcome)
