"""Find the values whose rounding errors something later would magnify.

Most of a network forgives an error that is small beside a tensor's typical value, and half precision, tensor cores
and Winograd all count on that. A step, a pole or a long angle does not. Each places a demand on its operand, which
travels back through the graph for as far as an error could have come undamped.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache

import numpy as np

from ..ir import Array, Graph, Monoid, Node, Precision
from ..ir.ops import Cast, Constant, Contraction, Control, Elementwise, Loop, Pointwise, Reduce, Select, View
from ..ir.ops.control import carried_pairs
from ..ir.ranges import count_terms
from ..ir.sizes import typical
from ..ir.transform import transform, with_inputs
from .magnitudes import estimate_peaks

_LONGEST_ANGLE, _LONGEST_BF16_ANGLE = 8, 2  # Radians that eleven bits, and eight, hold well enough for their bounds.
_ORDERINGS = Elementwise("lt"), Elementwise("le")
_FEWEST_TO_AVERAGE = 16  # A reduction of this many values has the relative error of the large ones among them.


class Demand(IntEnum):
    NONE = 0
    OPERAND = 1  # A term or the result of a product whose terms may cancel.
    RELATIVE = 2  # Small values must be as right as large ones, as before a logarithm.
    ABSOLUTE = 3  # Every digit counts, as before a comparison: 8.999 must not stand for 9.


def _constant(node: Node, holds: Callable[[Array], Array]) -> bool:
    return isinstance(node.op, Constant) and bool(np.all(holds(node.op.value)))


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


def _tests_finiteness(node: Node) -> bool:
    return len(node.inputs) == 2 and (
        node.inputs[0] is node.inputs[1] or any(_constant(x, np.isinf) for x in node.inputs)
    )


def _is_wide_integer(node: Node) -> bool:
    """Such as positions, of which eleven bits could not tell neighbours apart."""
    while isinstance(node.op, View):
        node = node.inputs[0]
    return isinstance(node.op, Cast) and node.inputs[0].dtype.kind in "iu" and node.inputs[0].dtype.itemsize > 1


def _pole(node: Node) -> Node | None:
    """The operand, if the function grows steep without bound somewhere in its range."""
    match node:
        case Node(Elementwise("log" | "log1p" | "asin" | "acos" | "acosh" | "atanh" | "tan"), (x,)):
            return x
        case Node(Elementwise("pow"), (_, power)) if _constant(power, lambda p: (p >= 1) | (p == 0)):
            return None
        case Node(Elementwise("div"), (_, x)) | Node(Elementwise("sqrt" | "pow"), (x, *_)):
            is_kept_from_zero = x.op == Elementwise("add") and _constant(x.inputs[1], lambda offset: offset >= 0.5)
            return None if is_kept_from_zero else x
    return None


def _passed_on(node: Node, demand: Demand) -> Demand:
    """What a demand on `node` asks of its inputs."""
    varying = [x for x in node.inputs if not isinstance(x.op, Constant)]
    match node:
        case Node(Contraction(), factors):
            is_sum = any(_constant(x, lambda weights: weights >= 0) for x in factors)  # Nothing cancels in it.
            return demand if is_sum else Demand.OPERAND
        case Node(Control()):
            return demand
        case Node(View()) | Node(Elementwise("add" | "sub" | "mul" | "div")) if len(varying) == 1:
            return demand
        case _ if demand is Demand.OPERAND:
            return demand if isinstance(node.op, View) else Demand.NONE
        case Node(Elementwise("sub"), (_, Node(Reduce(Monoid.MAX)))):  # A softmax, whose peak is the same to all.
            return Demand.NONE
    is_damped = node.op == Elementwise("exp") or typical(count_terms(node)) >= _FEWEST_TO_AVERAGE
    return Demand.NONE if demand is Demand.RELATIVE and is_damped else demand


def find_demands(graph: Graph, precision: Precision = Precision.FP32) -> dict[Node, Demand]:
    """For each float tensor on which there is one.

    Training is asked only to round as autocast does. Its demands keep equal values equal, and end at products.
    """
    demands: dict[Node, Demand] = {}
    peaks = cache(lambda: estimate_peaks(graph))
    longest_angle = _LONGEST_BF16_ANGLE if precision is Precision.BF16 else _LONGEST_ANGLE

    def place(demand: Demand, *nodes: Node) -> None:
        demands.update((x, demand) for x in nodes if x.dtype.kind == "f" and demand > demands.get(x, Demand.NONE))

    def visit(node: Node) -> None:
        if graph.is_training and (isinstance(node.op, Contraction) or node.op in _ORDERINGS):
            return
        if node in demands and node.inputs:
            place(_passed_on(node, demands[node]), *node.inputs)
        match node.op:
            case Elementwise("floor" | "ceil" | "rint" | "rem"):
                place(Demand.ABSOLUTE, *node.inputs)
            case Elementwise("sin" | "cos") if max(peaks()[node.inputs[0]]) > longest_angle:
                place(Demand.ABSOLUTE, *node.inputs)
            case Pointwise() if node.dtype.kind != "f" and not (_is_kink(node, graph) or _tests_finiteness(node)):
                place(Demand.ABSOLUTE, *node.inputs)
            case Contraction() if any(map(_is_wide_integer, node.inputs[:2])):
                place(Demand.OPERAND, node)
            case Elementwise() if not graph.is_training and (operand := _pole(node)):
                place(Demand.RELATIVE, operand)

    pairs = [pair for node in graph.nodes if isinstance(node.op, Loop) for pair in carried_pairs(node)]
    while True:  # A demand on what a loop carries is one on the trip before.
        for node in reversed(graph.nodes):
            visit(node)
        behind = {y: demands[x] for x, y in pairs if demands.get(x, Demand.NONE) > demands.get(y, Demand.NONE)}
        if not behind:
            return demands
        demands.update(behind)


def round_correctly(graph: Graph) -> Graph:
    """OpenCL lets a quotient or a root be a few units out, and before a floor 6 / 3 must be 2."""
    demands = find_demands(graph)

    def refine(node: Node, inputs: list[Node]) -> Node:
        match node.op:
            case Elementwise("div" | "sqrt" as function) if demands.get(node) is Demand.ABSOLUTE:
                if node.dtype.itemsize < 8:  # Those of doubles are always correctly rounded.
                    return Elementwise(f"exact_{function}")(*inputs)
        return with_inputs(node, inputs)

    return transform(graph, refine)
