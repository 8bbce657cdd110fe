"""Choose what may be rounded: which tensors `--precision fp16` stores as halves, and which products stay exact.

Like layout, half precision is a property of storage alone: kernels compute in float whatever they load. The graph
keeps its types, no conversion is ever a node, and a model's inputs and outputs stay as they are.
"""

import numpy as np

from ..ir import Graph, Monoid, Node
from ..ir.ops import Constant, Contraction, Elementwise, Pointwise, Reduce, Select, View, Window
from ..ir.types import FLOAT16, FLOAT32

_HALF_RANGE = (2.0**-10, 65504.0)  # For the largest weight. Below it, too many of the others would be subnormal.


def _is_statistic(node: Node) -> bool:
    return isinstance(node.op, Reduce) or (isinstance(node.op, Window) and node.op.monoid is not Monoid.MAX)


def _moves_elements(node: Node) -> bool:
    return isinstance(node.op, View | Window) and not _is_statistic(node)


def product_precision(node: Node, precision: str) -> str:
    """What a contraction may round its operands to. Weights that halves cannot hold keep it in float."""
    weights = node.inputs[1].op
    if node.dtype == FLOAT16:
        return "fp16"
    if precision == "fp16" and isinstance(weights, Constant):
        largest = max(-np.min(weights.value), np.max(weights.value))
        return precision if _HALF_RANGE[0] <= largest <= _HALF_RANGE[1] else "tf32"
    return precision


def _is_discrete(node: Node) -> bool:
    is_step = isinstance(node.op, Elementwise) and node.op.function in ("floor", "ceil", "rint")
    return is_step or (isinstance(node.op, Pointwise) and node.dtype.kind != "f")


def _follows(node: Node, x: Node, steps: int = 4) -> bool:
    is_step = steps > 0 and isinstance(node.op, Elementwise)
    return node is x or (is_step and any(_follows(operand, x, steps - 1) for operand in node.inputs))


def _is_kink(test: Node, graph: Graph) -> bool:
    """Whether it only chooses between two functions of a value by that value's sign, as in a leaky ReLU or an ELU."""
    match test:
        case Node(Elementwise("lt" | "le"), (x, Node(Constant(zero))) | (Node(Constant(zero)), x)) if not zero.any():
            choices = (
                isinstance(user.op, Select) and all(_follows(branch, x) for branch in user.inputs[1:])
                for user in graph.users[test]
            )
            return test not in graph.results and all(choices)
    return False


def find_exact(graph: Graph) -> set[Node]:
    """The products that are compared or cut to integers, at most a bias later, and what lies between.

    Models count this way, and an 8.999 that should be 9 would change the answer. Plain float sums of whole numbers
    are exact, but those of Winograd and of tensor cores are not.
    """
    judged: set[Node] = set()
    for node in reversed(graph.nodes):
        is_bias = node.op == Elementwise("add") and isinstance(node.inputs[1].op, Constant)
        if (_is_discrete(node) and not _is_kink(node, graph)) or (
            node in judged and (is_bias or isinstance(node.op, View))
        ):
            judged.update(node.inputs)
    exact: set[Node] = set()
    for node in graph.nodes:
        if node in judged and (isinstance(node.op, Contraction) or not exact.isdisjoint(node.inputs[:1])):
            exact.add(node)
    return exact


def choose_halves(graph: Graph, precision: str) -> set[Node]:
    """The activations on their way to a product, which would round them anyway.

    What a sum or a norm reads or yields stays float unless a product reads it directly, because squares, variances
    and masked scores overflow a half. So does everything after the last product.
    """
    if precision != "fp16":
        return set()
    multiplied: set[Node] = set()  # A product reads its very elements.
    upstream: set[Node] = set()  # A product comes after it.
    summed: set[Node] = set()  # A statistic reads it before any product does.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Contraction):
            upstream.update(node.inputs)
            factors, masks = node.inputs[:3], node.inputs[3:]  # Only attention has more than two inputs.
            multiplied.update(factors if product_precision(node, precision) == "fp16" else ())
            summed.update(masks)
        else:
            upstream.update(node.inputs if node in upstream else ())
            multiplied.update(node.inputs if node in multiplied and _moves_elements(node) else ())
            summed.update(node.inputs if _is_statistic(node) or (node in summed and node not in multiplied) else ())

    activations: set[Node] = set()  # A product comes before it, with no statistic between.
    for node in graph.nodes:
        if isinstance(node.op, Contraction) or (not _is_statistic(node) and not activations.isdisjoint(node.inputs)):
            activations.add(node)
    return {node for node in multiplied | ((activations & upstream) - summed) if node.dtype == FLOAT32}
