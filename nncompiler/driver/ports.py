"""The inputs and outputs that a bundle declares. State is among them."""

from collections.abc import Mapping, Sequence

from ..frontends.source import Source
from ..ir import Node, Port
from ..ir.live import dimensions_of
from ..ir.sizes import Extent, Size, is_live
from ..passes.processing import Processing
from .compilation import Variant


def declared_ports(
    source: Source, variants: Sequence[Variant], processing: Processing
) -> tuple[list[Port], list[Port]]:
    """Inputs and outputs as the model declares them, corrected where the plans say otherwise."""
    inputs = {port.name: port.shape for port in source.inputs if port.shape is not None}
    outputs = dict(source.output_shapes)
    first = variants[0]
    for declared, nodes, changed in (
        (inputs, first.graph.inputs, processing.images),
        (outputs, first.graph.outputs, processing.argmax),
    ):
        for name in declared.keys() & changed:  # Their axes have moved, and only the batch is where it was.
            kept = declared[name][:1] if name in (*first.batched_inputs, *first.batched_outputs) else ()
            declared[name] = (*kept, *nodes[name].shape[len(kept) :])
    named = {extent for port in source.inputs for extent in port.shape or ()}
    named |= {symbol.name for extent in named if isinstance(extent, Size) for symbol in extent.symbols}  # Saved IR.
    names = {symbol.extent: symbol.name for symbol in dimensions_of(first.graph) if symbol.name in named}
    results = _ports([variant.graph.outputs for variant in variants], outputs, first.batched_outputs, names)
    given = _ports([variant.graph.inputs for variant in variants], inputs, first.batched_inputs, names)
    return given, results


def _ports(
    plans: Sequence[Mapping[str, Node]],
    declared: Mapping[str, tuple[int | str | None, ...]],
    batched: Sequence[str],
    names: Mapping[Extent, str],
) -> list[Port]:
    ports = []
    for name, node in plans[0].items():
        is_declared = len(declared.get(name, ())) == node.rank > 0
        shape = list(declared[name] if is_declared else node.shape)
        for axis, extent in enumerate(shape):
            actual = {plan[name].shape[axis : axis + 1] for plan in plans}
            if is_live(node.shape[axis]):
                shape[axis] = extent if isinstance(extent, str) else names.get(node.shape[axis])
            elif axis == 0 and name in batched:
                shape[axis] = extent if is_declared and not isinstance(extent, Size) else None
            elif not isinstance(extent, str | None):
                shape[axis] = node.shape[axis] if len(actual) == 1 else None
        ports.append(Port(name, node.dtype, tuple(shape)))
    return ports
