"""What nncompile prints when it is done."""

from collections import Counter
from pathlib import Path

from rich.filesize import decimal

from ..compiler import Outcome
from ..ir.ops import Convolution
from ..ir.types import format_shape
from .common import console, printable, table


def print_summary(outcome: Outcome, directory: Path, seconds: float) -> None:
    out = console()
    if outcome.target is None:
        graph = outcome.variants[0].graph
        shapes = " ".join(f"{name}={format_shape(node.shape)}" for name, node in graph.inputs.items())
        out.print(printable(f"Wrote IR of {len(graph.nodes)} nodes for {shapes} to {directory} in {seconds:.1f} s"))
        return

    plans = table("Inputs", ">Layers", ">Fused", ">Launches", ">Arena", "Convolutions")
    for variant, plan in zip(outcome.variants, outcome.plans, strict=True):
        anchors = ((step.algorithm, step.group.anchor) for step in plan.steps)
        chosen = Counter(name for name, anchor in anchors if anchor and isinstance(anchor.op, Convolution))
        plans.add_row(
            ", ".join(format_shape(node.shape) for node in plan.graph.inputs.values()),
            str(variant.layers),
            str(len(plan.steps)),
            str(sum(len(step.launches) for step in plan.steps)),
            decimal(sum(plan.arenas)),
            ", ".join(f"{count} {name}" for name, count in chosen.most_common()) or "none",
        )
    out.print(printable(f"Target: {outcome.target.name} ({outcome.target.description or 'no description'})"))
    out.print(plans, soft_wrap=False)
    is_flexible = all(variant.batched_inputs for variant in outcome.variants)
    out.print(
        f"Weights: {decimal(outcome.weight_bytes)}. Serves {'any batch size' if is_flexible else 'these shapes'}."
    )
    if outcome.checked_on:
        out.print(f"Check passed on {outcome.checked_on}: largest error {outcome.largest_error:.1e}")
    out.print(printable(f"Wrote {directory} in {seconds:.1f} s"))
