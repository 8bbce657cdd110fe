"""What nncompile prints when it is done."""

from collections import Counter
from pathlib import Path

from rich.filesize import decimal

from ..driver.compilation import Compilation, Variant
from ..ir.ops import Convolution
from ..ir.printer import format_shapes
from ..ir.types import format_shape
from ..schedule.plan import PlacedPlan
from .common import print_table, say


def print_summary(compiled: Compilation, directory: Path, seconds: float) -> None:
    if compiled.bundle is None:
        graph = compiled.variants[0].graph
        shapes = format_shapes(graph.inputs)
        say(f"Wrote IR of {len(graph.nodes)} nodes for {shapes} to {directory} in {seconds:.1f} s")
        return

    manifest = compiled.bundle.manifest
    say(f"Target: {manifest['target']['name']} ({manifest['target']['description'] or 'no description'})")
    columns = ("Inputs", ">Layers", ">Fused", ">Launches", ">Arena", "Convolutions")
    print_table(columns, map(_row, compiled.variants, compiled.plans))
    is_flexible = all(variant.batched_inputs for variant in compiled.variants)
    weights = decimal(sum(manifest["weights"]["segments"]))
    say(f"Weights: {weights}. Serves {'any batch size' if is_flexible else 'these shapes'}.")
    if compiled.checked:
        say("Check passed on {}: largest error {:.1e}".format(*compiled.checked))
    say(f"Wrote {directory} in {seconds:.1f} s")


def _row(variant: Variant, placed: PlacedPlan[str]) -> tuple[object, ...]:
    plan = placed.plan
    anchors = ((step.algorithm, step.group.anchor) for step in plan.steps)
    chosen = Counter(name for name, anchor in anchors if anchor and isinstance(anchor.op, Convolution))
    return (
        ", ".join(format_shape(node.shape) for node in plan.graph.inputs.values()),
        variant.layers,
        len(plan.steps),
        len(placed.calls),
        decimal(sum(placed.arenas)),
        ", ".join(f"{count} {name}" for name, count in chosen.most_common()) or "none",
    )
