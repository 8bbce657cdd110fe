"""What nncompile prints when it is done."""

from collections import Counter
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ..driver.compiler import Outcome
from ..driver.specialise import Variant
from ..ir.ops import Convolution
from ..ir.printer import format_shapes
from ..ir.types import format_shape
from ..schedule.plan import Plan
from .common import print_table, say


def print_summary(outcome: Outcome, directory: Path, seconds: float) -> None:
    if outcome.target is None:
        graph = outcome.variants[0].graph
        shapes = format_shapes(graph.inputs)
        say(f"Wrote IR of {len(graph.nodes)} nodes for {shapes} to {directory} in {seconds:.1f} s")
        return

    say(f"Target: {outcome.target.name} ({outcome.target.description or 'no description'})")
    columns = ("Inputs", ">Layers", ">Fused", ">Launches", ">Arena", "Convolutions")
    print_table(columns, map(_row, outcome.variants, outcome.plans, outcome.manifest["plans"]))
    is_flexible = all(variant.batched_inputs for variant in outcome.variants)
    weights = decimal(sum(outcome.manifest["weights"]["segments"]))
    say(f"Weights: {weights}. Serves {'any batch size' if is_flexible else 'these shapes'}.")
    if outcome.checked_on:
        say(f"Check passed on {outcome.checked_on}: largest error {outcome.largest_error:.1e}")
    say(f"Wrote {directory} in {seconds:.1f} s")


def _row(variant: Variant, plan: Plan, written: dict[str, Any]) -> tuple[object, ...]:
    anchors = ((step.algorithm, step.group.anchor) for step in plan.steps)
    chosen = Counter(name for name, anchor in anchors if anchor and isinstance(anchor.op, Convolution))
    return (
        ", ".join(format_shape(node.shape) for node in plan.graph.inputs.values()),
        variant.layers,
        len(plan.steps),
        len(written["launches"]),
        decimal(sum(written["arenas"])),
        ", ".join(f"{count} {name}" for name, count in chosen.most_common()) or "none",
    )
