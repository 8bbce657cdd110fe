"""The results of a run, as two tables and as JSON."""

import json
from dataclasses import asdict, dataclass, field
from math import isfinite
from statistics import geometric_mean

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ..report import format_ratio
from ..timing import Timing
from .compare import Method, Row, Speed

PHASES = ("prompt", "decode")
LEGEND = """
peak: the compile's resident memory. weights: the bundle's over the file. first call: with no program built before.
error: the relative distance of the logits from the reference, at the worst position. ±: half the range of the rounds.
GB/s: the weights and the cache that a step reads, over its time. flash: the peer's faster setting of flash attention.
"""


@dataclass
class Report:
    device: str
    ours: str
    peer: str | None
    method: Method
    rows: list[Row] = field(default_factory=list)

    def mean_ratio(self, *phases: str) -> float | None:
        """None with no peer, or if it would have to leave out a failed check."""
        ratios = [row.speeds[phase].ratio if row.speeds else None for row in self.rows for phase in phases]
        return geometric_mean(filter(None, ratios)) if ratios and all(ratios) else None

    def means(self) -> dict[str, float | None]:
        return {phase: self.mean_ratio(phase) for phase in PHASES} | {"both": self.mean_ratio(*PHASES)}

    def __rich__(self) -> Group:
        lengths = f"a prompt of {self.method.prompt}, and {self.method.steps} steps after it"
        sides = {"device": self.device, "ours": self.ours, "peer": self.peer, "tokens": lengths}
        heading = "".join(f"{name:6}  {text}\n" for name, text in sides.items() if text)
        return Group(Text(heading), self._costs(), "", self._speeds(), Text(LEGEND.rstrip(), style="dim"))

    def _costs(self) -> Table:
        table = _table(["model"], ["file GB", "compile s", "peak GB", "weights", "load s", "first call s", "error"])
        for row in self.rows:
            compiled = f"{row.compiled.seconds:.1f}", f"{row.compiled.peak_bytes / 1e9:.2f}"
            weights = f"{row.compiled.weight_bytes / row.file_bytes:.2f}x"
            starting = f"{row.load_seconds:.1f}", f"{row.first_call_seconds:.1f}"
            error = f"{row.error:.1e}" if row.speeds else f"[red]{row.error:.1e}[/]"
            table.add_row(Text(row.model), f"{row.file_bytes / 1e9:.2f}", *compiled, weights, *starting, error)
        return table

    def _speeds(self) -> Table:
        table = _table(["model", "phase"], ["tokens/s", "GB/s", *(["llama.cpp", "flash", "ratio"] * bool(self.peer))])
        for row in self.rows:
            for phase, speed in row.speeds.items():
                moved = f"{_bytes_per_second(row) / 1e9:,.1f}" if phase == "decode" else ""
                peer = (
                    (_rate(speed, speed.peer), speed.flash_attention, format_ratio(speed.ratio)) if speed.peer else ()
                )
                table.add_row(Text(row.model), phase, _rate(speed, speed.ours), moved, *peer)
        if self.peer:
            table.add_row()
            for phase, ratio in self.means().items():
                table.add_row("geometric mean", phase, *[""] * 4, format_ratio(ratio), style="bold")
        return table

    def to_json(self) -> str:
        sides = {"device": self.device, "ours": self.ours, "peer": self.peer, "method": asdict(self.method)}
        results = list(map(_record, self.rows))
        return json.dumps({**sides, "geometric_mean": self.means(), "results": results}, indent=2) + "\n"


def one_line(row: Row) -> str:
    rates = (f"{phase} {speed.rate(speed.ours):,.1f} tokens/s" for phase, speed in row.speeds.items())
    return f"{row.model}: {', '.join([f'error {row.error:.1e}', *rates])}"


def _table(labels: list[str], numbers: list[str]) -> Table:
    return Table(*labels, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)


def _rate(speed: Speed, timing: Timing) -> str:
    return f"{speed.rate(timing):,.1f} {f'±{timing.spread:.0%}':>4}"


def _bytes_per_second(row: Row) -> float:
    speed = row.speeds["decode"]
    return row.step_bytes * speed.rate(speed.ours)


def _record(row: Row) -> dict[str, object]:
    speeds = {
        phase: asdict(speed) | {"tokens_per_second": speed.rate(speed.ours), "ratio": speed.ratio}
        for phase, speed in row.speeds.items()
    }
    error, moved = row.error if isfinite(row.error) else None, _bytes_per_second(row) if speeds else None
    return asdict(row) | {"error": error, "speeds": speeds, "bytes_per_second": moved}
