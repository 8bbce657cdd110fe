"""Reshape what no single kernel does well: very long reductions and scans, and results with no producer."""

from dataclasses import replace
from math import isqrt, prod

from ..ir import Graph, Monoid, Node, build
from ..ir.ops import Control, Either, Loop, Reduce, Reshape, Scan
from ..ir.scopes import Scopes
from ..ir.sizes import high, typical
from ..ir.transform import transform, with_inputs
from ..ir.types import arithmetic_dtype, ceil_div, replaced

_LONGEST_REDUCTION = 4096
_LONG_AXIS = 1024  # Of several that are so long, the last is reduced first: it is likely to be adjacent in memory.
_LONGEST_SCAN = 256


def split_reductions(graph: Graph, *, enough_lines: int) -> Graph:
    """Reduce and scan in stages, which gives every compute unit a share and keeps rounding errors from piling up.

    A scan with `enough_lines` to keep the device busy stays whole.
    """

    def wants_stages(scan: Node, axis: int) -> bool:
        lines = typical(prod(replaced(scan.shape, axis, 1)))
        return high(scan.shape[axis]) > _LONGEST_SCAN and lines < enough_lines and _regroups_safely(scan)

    def split(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, Reduce) and _terms(inputs[0], node.op.axes) > _LONGEST_REDUCTION:
            wide = build.cast(inputs[0], arithmetic_dtype(node.dtype))
            return build.cast(_reduce_in_stages(node.op.monoid, wide, node.op.axes), node.dtype)
        if isinstance(node.op, Scan) and wants_stages(node, node.op.axis):
            wide = build.cast(inputs[0], arithmetic_dtype(node.dtype))
            return build.cast(_scan_in_stages(node.op.monoid, wide, node.op.axis), node.dtype)
        return with_inputs(node, inputs)

    return transform(graph, split)


def _terms(x: Node, axes: tuple[int, ...]) -> int:
    return high(prod(x.shape[axis] for axis in axes))


def _reduce_in_stages(monoid: Monoid, x: Node, axes: tuple[int, ...]) -> Node:
    if _terms(x, axes) <= _LONGEST_REDUCTION:
        return build.reduce(monoid, x, axes)
    axis = max(reversed(axes), key=lambda axis: min(high(x.shape[axis]), _LONG_AXIS))
    if high(x.shape[axis]) <= _LONGEST_REDUCTION:
        return _reduce_in_stages(monoid, build.reduce(monoid, x, [axis]), axes)
    runs = _cut_into_runs(monoid, x, axis, _LONGEST_REDUCTION)
    return _reduce_in_stages(monoid, build.reduce(monoid, runs, [axis + 1], keepdims=False), axes)


def _cut_into_runs(monoid: Monoid, x: Node, axis: int, longest: int) -> Node:
    """`axis` as two, of about equal extents. The monoid's identity fills up the last run."""
    extent = x.shape[axis]
    run = min(1 << isqrt(high(extent)).bit_length(), longest)
    x = build.pad(x, [(0, -extent % run if own == axis else 0) for own in range(x.rank)], fill=monoid.identity(x.dtype))
    return build.reshape(x, (*x.shape[:axis], ceil_div(extent, run), run, *x.shape[axis + 1 :]))


def _regroups_safely(scan: Node) -> bool:
    """One run of a product may overflow where the running product does not."""
    return isinstance(scan.op, Scan) and (scan.op.monoid is not Monoid.PRODUCT or scan.dtype.kind != "f")


def _scan_in_stages(monoid: Monoid, x: Node, axis: int) -> Node:
    """Scan each run alone, then scan the runs' totals to find what precedes each."""
    if high(x.shape[axis]) <= _LONGEST_SCAN:
        return build.scan(monoid, x, axis)
    runs = build.scan(monoid, _cut_into_runs(monoid, x, axis, _LONGEST_SCAN), axis + 1)
    totals = build.slice_axis(runs, axis + 1, -1, None)
    shift = [(1, -1) if own == axis else (0, 0) for own in range(totals.rank)]
    before = _scan_in_stages(monoid, build.pad(totals, shift, fill=monoid.identity(x.dtype)), axis)
    padded = replaced(x.shape, axis, prod(runs.shape[axis : axis + 2]))
    whole = build.reshape(build.elementwise(monoid.value, runs, before), padded)
    return build.slice_axis(whole, axis, 0, x.shape[axis])


def copy(x: Node) -> Node:
    return Reshape(x.shape)(x)


def separate_outputs(graph: Graph) -> Graph:
    """Give every output a node of its own to compute it, even one that is an input, a constant or another output."""
    kept = {name: graph.outputs[name] for name in graph.in_place}
    taken = set(kept.values())

    def own(node: Node) -> Node:
        is_in_a_slot = isinstance(node.op, Control) and not isinstance(node.op, Either)
        is_shared = node in taken or not node.inputs or is_in_a_slot
        taken.add(node)
        return copy(node) if is_shared else node

    outputs = {name: kept.get(name) or own(node) for name, node in graph.outputs.items()}
    homes = Scopes(graph).of
    measures = {
        symbol: node if isinstance(node.op, Loop) else copy(node) if isinstance(node.op, Control) else own(node)
        for symbol, node in graph.measures.items()
        if node in homes
    }
    return replace(graph, outputs=outputs, measures=measures)
