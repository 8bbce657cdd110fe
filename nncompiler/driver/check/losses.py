"""Measure what `--quantize` costs a model's outputs."""

from contextlib import suppress
from dataclasses import replace
from math import prod

from ...ir import CompileError, Graph, Node
from ...ir.interpreter import interpret
from ...ir.ops import Contraction
from ...ir.ranges import count_terms
from ...ir.scopes import Scopes
from ...ir.sizes import substitute, typical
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


def measure_loss(graph: Graph, compressor: Compressor) -> Loss:
    """The outputs are left out if no input is affordable, or if the model refuses the seeded one."""
    loss = compressor.loss(graph)
    points = [x for x in Points(graph, lambda _: True).chosen() if loss.tensors and _work(graph, x) <= _AFFORDABLE]
    errors = {}
    with suppress(CompileError):
        for feeds in (normal_feeds(graph, point) for point in points[-1:]):
            actual, expected = interpret(graph, feeds), interpret(compressor.restored(graph), feeds)
            floats = (name for name, y in expected.items() if y.dtype.kind == "f" and y.shape == actual[name].shape)
            errors = {name: relative_error(actual[name], expected[name]) for name in floats if name not in graph.state}
    return replace(loss, output=max(errors.items(), key=lambda pair: pair[1], default=None))
