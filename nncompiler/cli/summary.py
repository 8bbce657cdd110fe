"""What nncompile prints when it is done."""

from collections import Counter
from pathlib import Path

from rich.filesize import decimal

from ..driver.compilation import Compilation, Variant
from ..ir import Graph
from ..ir.live import dimensions_of
from ..ir.ops import Convolution
from ..ir.printer import format_shapes
from ..ir.sizes import Extent, high, is_live, low
from ..ir.types import format_range, format_shape
from ..passes.compression import Loss
from ..schedule.plan import PlacedPlan, each_call
from .common import print_table, say


def print_summary(compiled: Compilation, emit: str, directory: Path, seconds: float) -> None:
    if compiled.bundle is None:
        graph = compiled.variants[0].graph
        shapes = format_shapes(graph.inputs)
        _print_loss(compiled.loss)
        what = "NNEF" if emit == "nnef" else f"IR of {len(graph.nodes)} nodes"
        say(f"Wrote {what} for {shapes} to {directory} in {seconds:.1f} s")
        return

    manifest = compiled.bundle.manifest
    say(f"Target: {manifest['target']['name']} ({manifest['target']['description'] or 'no description'})")
    columns = ("Inputs", ">Layers", ">Fused", ">Launches", ">Arena", "Convolutions")
    if compiled.forms:
        rows = [(name, *row) for name, own in compiled.forms.items() for row in map(_row, own.variants, own.plans)]
        print_table(("Form", *columns), rows)
    else:
        print_table(columns, map(_row, compiled.variants, compiled.plans))
    weights = decimal((directory / "weights.bin").stat().st_size)
    say(f"Weights: {weights}. Serves {_served(compiled)}.")
    _print_loss(compiled.loss)
    if state := manifest.get("state"):
        say(f"State: {len(state)} tensor(s) of {decimal(sum(entry['bytes'] for entry in state))} at most.")
    if programs := compiled.bundle.programs.values():
        say(f"Prebuilt for {compiled.prebuilt_for}: {decimal(sum(len(program.entry) for program in programs))}.")
    if compiled.checked:
        say("Check passed on {}: largest error {:.1e}".format(*compiled.checked))
    say(f"Wrote {directory} in {seconds:.1f} s")


def _print_loss(loss: Loss | None) -> None:
    if loss and loss.worst:
        worst = "at worst {1:.1e}, in {0}".format(*loss.worst)
        say(f"Quantised {loss.tensors} weight(s) to {loss.format}: relative error {loss.weights:.1e}; {worst}.")
        measured = loss.output and "at worst {1:.1e}, in {0!r}".format(*loss.output)
        say(f"Error of the outputs on a seeded input: {measured or 'not measured'}.")
    elif loss:
        say("Quantised nothing: no large product or embedding has float weights.")


def _served(compiled: Compilation) -> str:
    """Such as "any batch size, seq=1..512"."""
    if compiled.language and compiled.bundle:
        return f"a context of {compiled.language.context} tokens, in {compiled.bundle.manifest['precision']}"
    is_flexible = all(variant.batched_inputs for variant in compiled.variants)
    ranges = {  # The last plan has the whole of each.
        symbol.name: f"{symbol.name}={format_range(symbol.extents)}"
        for variant in compiled.variants
        for symbol, (name, axis) in dimensions_of(variant.graph).items()
        if axis or name not in variant.batched_inputs
    }
    return ", ".join(["any batch size"] * is_flexible + list(ranges.values())) or "these shapes"


def _inputs(graph: Graph) -> str:
    """Those that a caller gives, with a range for each live extent."""

    def spelled(extent: Extent) -> object:
        return f"{low(extent)}..{high(extent)}" if is_live(extent) else extent

    given = (node for name, node in graph.inputs.items() if name not in graph.state.values())
    return ", ".join(format_shape(map(spelled, node.shape)) for node in given)


def _row(variant: Variant, placed: PlacedPlan[str]) -> tuple[object, ...]:
    plan = placed.plan
    anchors = ((step.algorithm, step.group.anchor) for step in plan.steps)
    chosen = Counter(name for name, anchor in anchors if anchor and isinstance(anchor.op, Convolution))
    return (
        _inputs(plan.graph),
        variant.layers,
        len(plan.steps),
        len(list(each_call(placed.calls))),
        decimal(sum(placed.arenas)),
        ", ".join(f"{count} {name}" for name, count in chosen.most_common()) or "none",
    )
