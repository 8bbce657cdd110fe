"""The results of a run, as a table and as JSON."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isfinite
from statistics import geometric_mean

from rich.console import Group
from rich.markup import escape
from rich.table import Column, Table
from rich.text import Text

from .cells import Cell
from .compare import Comparison, Outcome
from .networks import GROUPS
from .workers import Failure

TABLE_WIDTH = 200  # Room for every peer: on a narrower console, rich would cut figures short.


@dataclass
class Report:
    device: str
    ours: str
    peers: dict[str, str]
    cells: list[Cell]
    results: dict[Cell, Comparison | Failure] = field(default_factory=dict)

    @property
    def comparisons(self) -> list[Comparison]:
        return [row for row in map(self.results.get, self.cells) if isinstance(row, Comparison)]

    @property
    def missing(self) -> dict[Cell, str]:
        """The cells that have no comparison, and why."""
        results = {cell: self.results.get(cell, Failure("not reached")) for cell in self.cells}
        return {cell: result.reason for cell, result in results.items() if isinstance(result, Failure)}

    def mean_ratio(self, peer: str, cells: Iterable[Cell]) -> float | None:
        """The geometric mean over those of the cells whose network the peer has.

        None if there are none, or if it would have to leave out a failed check or a missing cell.
        """
        ratios = []
        for row in map(self.results.get, cells):
            if not isinstance(row, Comparison):
                return None
            if peer in row.peers:
                ratios.append(row.ratio(peer))
        return geometric_mean(filter(None, ratios)) if ratios and None not in ratios else None

    def _groups(self) -> dict[str, list[Cell]]:
        """The groups that are a part of this run, with all their networks."""
        networks = {cell.network for cell in self.cells}
        return {
            group: [cell for cell in self.cells if cell.network in members]
            for group, members in GROUPS.items()
            if set(members) < networks
        }

    def __rich__(self) -> Group:
        sides = {"device": self.device, "ours": self.ours, **self.peers}
        heading = "".join(f"{name:{max(map(len, sides))}}  {text}\n" for name, text in sides.items())
        notes = dict.fromkeys(
            f"{peer} has no {row.network}, and its mean leaves that out: {reason}."
            for row in self.comparisons
            for peer, reason in row.absent.items()
        )
        failures = (f"No result for {cell}: {reason}." for cell, reason in self.missing.items())
        legend = "\nratio: the peer's time over ours. ±: half the range of the rounds' medians."
        return Group(Text(heading), self._table(), Text("\n".join([legend, *notes, *failures]), style="dim"))

    def _table(self) -> Table:
        numbers = ["batch", "ours ms", "error"]
        numbers += [name for peer in self.peers for name in (f"{peer} ms", "error", "ratio")]
        table = Table("network", *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
        for row in self.comparisons:
            cells = (cell for peer in self.peers for cell in _cells(row, peer))
            table.add_row(row.network, str(row.batch), format_time(row.ours), format_error(row.ours), *cells)
        batches = sorted({cell.batch for cell in self.cells})
        means = {("geometric mean", str(size)): [c for c in self.cells if c.batch == size] for size in batches}
        if len(batches) > 1:
            means["geometric mean", "all"] = self.cells
        means |= {(f"  of {group}", "all"): members for group, members in self._groups().items()}
        table.add_row()
        for labels, members in means.items():
            cells = (cell for peer in self.peers for cell in ("", "", format_ratio(self.mean_ratio(peer, members))))
            table.add_row(*labels, "", "", *cells, style="bold")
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
        means = {peer: self.mean_ratio(peer, self.cells) for peer in self.peers}
        summary = {"device": self.device, "ours": self.ours, "peers": self.peers, "geometric_mean": means}
        missing = [{"network": c.network, "batch": c.batch, "reason": reason} for c, reason in self.missing.items()]
        return json.dumps({**summary, "results": results, "missing": missing}, indent=2) + "\n"


def one_line(row: Comparison | Failure) -> str:
    if isinstance(row, Failure):
        return f"[red]failed[/]: {escape(row.reason)}"
    times = [f"{name} {format_time(outcome)}" for name, outcome in {"ours": row.ours, **row.peers}.items()]
    return ", ".join(times + [f"{peer} absent" for peer in row.absent])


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
