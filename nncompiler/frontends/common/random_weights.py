"""Random weights for a model that has none, so that it can be compiled and profiled.

No formula for drawing weights suits every network: one that holds a plain stack steady makes a residual one overflow,
and denormals distort timings. So every weight starts near one, which suits a scale, a variance or a bias alike. Then
calibration runs the network once, and each filter is centred and scaled to give results of unit size.
"""

import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import numpy as np

from ...ir import Array, Graph, Node, Shape, TensorType, build
from ...ir.interpreter import evaluate
from ...ir.live import symbols_in
from ...ir.ops import Constant, Contraction, Input
from ...ir.sizes import high
from .limits import LARGEST_CALIBRATION_TENSOR, require_size

_CALIBRATION_EXTENTS = (256, 64, sys.maxsize)


def draw(name: str, type: TensorType) -> Array:
    """The name is the seed, so a weight does not depend on the rest of the model. Integers may be indices: all zero."""
    if type.dtype.kind != "f":
        return np.zeros(type.shape, type.dtype)
    values = np.random.default_rng(zlib.crc32(ascii(name).encode())).random(type.size, np.float32)
    values *= 0.5
    values += 0.75
    return values.reshape(type.shape).astype(type.dtype, copy=False)


def smaller_shapes(shapes: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """Input shapes that would make calibration quicker, best first: one sample, of a small image."""
    bounds = {name: tuple(map(high, shape)) for name, shape in shapes.items()}
    for cap in _CALIBRATION_EXTENTS:
        yield {name: (1, *s[1:2], *(min(n, cap) for n in s[2:])) if s else s for name, s in bounds.items()}
    if bounds != shapes:
        yield bounds


def _filters(graph: Graph) -> dict[Node, int]:
    """Each contraction with a constant operand, and that operand's position."""
    operands = ((node, enumerate(node.inputs)) for node in graph.nodes if isinstance(node.op, Contraction))
    return {node: position for node, inputs in operands for position, x in inputs if isinstance(x.op, Constant)}


def _peak(graph: Graph) -> int:
    return max((node.type.bound.nbytes for node in graph.nodes if not isinstance(node.op, Constant)), default=0)


def _stands_for(proxy: Graph, graph: Graph) -> bool:
    own, wanted = ([node.inputs[at].type for node, at in _filters(g).items()] for g in (proxy, graph))
    return own == wanted and _peak(proxy) <= LARGEST_CALIBRATION_TENSOR


def _rescaled(node: Node, arrays: list[Array], position: int) -> tuple[Array, Array]:
    """A contraction's new filter, and its result with that filter."""
    filter = arrays[position]
    if filter.min() < filter.max():
        filter = arrays[position] = filter - filter.dtype.type(filter.mean(dtype=np.float64))
        result = evaluate(node, arrays)
        size = float(np.sqrt(np.square(result, dtype=np.float64).mean()))
        if 0 < size < np.inf:
            filter /= size
            return filter, result / size
    return filter, evaluate(node, arrays)


def _calibrated_filters(graph: Graph) -> Iterator[Array]:
    """The new filters, in the order of the graph."""
    random, filters = np.random.default_rng(0), _filters(graph)
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if symbols_in(node) or not all(x in values for x in node.inputs):
            continue  # Detections, which no layer reads.
        arrays = [values[x] for x in node.inputs]
        if isinstance(node.op, Input):
            noise = random.standard_normal(node.shape) if node.dtype.kind == "f" else np.zeros(node.shape)
            values[node] = np.asarray(noise, node.dtype)
        elif node in filters:
            filter, values[node] = _rescaled(node, arrays, filters[node])
            yield filter
        else:
            values[node] = evaluate(node, arrays)
        for x in set(node.inputs):
            if graph.users[x][-1] is node:
                del values[x]


def calibrate(graph: Graph, smaller: Iterable[Graph]) -> Graph:
    """`graph` with rescaled filters. The run uses the first of `smaller` that can stand for it, if any."""
    positions = _filters(graph)
    if not positions:
        return graph
    proxy = next((other for other in chain(smaller, [graph]) if _stands_for(other, graph)), graph)
    require_size(
        "to make weights up the model is run once: its largest tensor takes", _peak(proxy), LARGEST_CALIBRATION_TENSOR
    )
    filters = dict(zip(positions, _calibrated_filters(proxy), strict=True))
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = [new[x] for x in node.inputs]
        if node in filters:
            inputs[positions[node]] = build.constant(filters[node])
        new[node] = node.op(*inputs) if inputs else node
    layers = {new[node]: names for node, names in graph.layers.items()}
    return graph.rebuilt(new, layers)
