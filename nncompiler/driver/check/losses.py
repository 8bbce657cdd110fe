"""Measure what `--quantize` costs a model's outputs."""

from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from ...ir import Array, CompileError, Graph, Node
from ...ir.interpreter import interpret
from ...ir.ops import Cast, Contraction, Gather, Input, Rearrangement
from ...ir.ranges import count_terms
from ...ir.scopes import Scopes
from ...ir.sizes import substitute, typical
from ...ir.stored import decodes_behind
from ...passes.compression import Compressor, Loss
from .measures import relative_error
from .points import Point, Points
from .trials import normal_feeds

_AFFORDABLE = 2 * 10**9  # Elements for the interpreter to compute.
_TERMS_PER_ELEMENT = 64  # Of a product, which NumPy computes that much faster.


def _work(graph: Graph, point: Point) -> int:
    def once(node: Node) -> int:
        terms = count_terms(node) // _TERMS_PER_ELEMENT if isinstance(node.op, Contraction) else 0
        return typical(substitute(node.size, point)) * (1 + terms)

    homes = Scopes(graph).of.items()
    return sum(once(node) * prod(x.counter.most for x in home.path if x.counter) for node, home in homes if node.inputs)


def _feeds(graph: Graph, point: Point) -> dict[str, Array]:
    """An input that picks rows of encoded tables ranges over them, as the first few are seldom ordinary tokens."""
    rows: dict[str, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Gather) and decodes_behind(node.inputs[0]):
            indices, count = node.inputs[1], node.inputs[0].shape[node.op.axis]
            while isinstance(indices.op, Rearrangement | Cast):
                indices = indices.inputs[0]
            if isinstance(indices.op, Input):
                rows[indices.op.name] = min(count, rows.get(indices.op.name, count))
    feeds, random = normal_feeds(graph, point), np.random.default_rng(0)
    return feeds | {
        name: random.integers(n, size=feeds[name].shape).astype(feeds[name].dtype) for name, n in rows.items()
    }


def measure_loss(graph: Graph, compressor: Compressor) -> Loss:
    """The outputs are left out if no input is affordable, or if the model refuses the seeded one."""
    loss = compressor.loss(graph)
    if not (restored := compressor.restored(graph)):
        return loss
    points = [x for x in Points(graph, lambda _: True).chosen() if loss.tensors and _work(graph, x) <= _AFFORDABLE]
    errors = {}
    with suppress(CompileError):
        for feeds in (_feeds(graph, point) for point in points[-1:]):
            actual, expected = interpret(graph, feeds), interpret(restored, feeds)
            floats = (name for name, y in expected.items() if y.dtype.kind == "f" and y.shape == actual[name].shape)
            errors = {name: relative_error(actual[name], expected[name]) for name in floats if name not in graph.state}
    return replace(loss, output=max(errors.items(), key=lambda pair: pair[1], default=None))
