"""Check a quantised plan layer by layer, since later layers amplify one level that is rounded the other way.

The kernels are compared with the graph that they were made from, and that graph with the imported one. In both, the
reference checks each tensor that the other side shows it, and then goes on from that tensor in place of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...ir import Array, CompileError, Graph, Node, Precision, build
from ...ir.interpreter import Trace, interpret
from ...ir.live import bind
from ...ir.ops import Control, Handover, Quantise
from ...ir.types import BYTES, FLOAT16, INT32
from ..compilation import Trial
from .culprits import Replay
from .measures import relative_error
from .ties import rounds, unexplained


def is_quantised(graph: Graph) -> bool:
    return any(isinstance(node.op, Quantise) for node in graph.nodes)


class _Follower:
    """Interprets a graph, and keeps the working of the values that come from nodes for which `is_open` holds.

    `look` is given each node and its value, and may return another value to go on from. That closes its working.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Array],
        is_open: Callable[[Node], bool],
        look: Callable[[Node, Array], Array | None],
    ) -> None:
        self._graph, self._is_open, self._look = graph, is_open, look
        self._workings: dict[Node, Node] = {}
        self.trace = Trace(graph, feeds, self._visit)

    def outputs(self) -> dict[str, Array]:
        results = {node: value for node, value in self.trace if node in self._graph.results}
        return {name: results[node] for name, node in self._graph.outputs.items()}

    def error(self, node: Node, actual: Array, expected: Array, tolerance: float) -> float:
        return unexplained(actual, expected, self._working(node, expected), tolerance)

    def _working(self, node: Node, value: Array) -> Node:
        return self._workings.get(node) or build.constant(value)

    def _visit(self, node: Node, value: Array) -> Array:
        values = self.trace.values
        self._workings = {x: working for x, working in self._workings.items() if x in values and x is not node}
        is_computed = node.inputs and (isinstance(node.op, Handover) or not isinstance(node.op, Control))
        if is_computed and (self._is_open(node) or any(x in self._workings for x in node.inputs)):
            inputs = [self._working(x, self.trace.read(x)) for x in node.inputs]
            is_copy = isinstance(node.op, Handover)
            self._workings[node] = inputs[0] if is_copy else bind(node.op, self.trace.known)(*inputs)
        if (shown := self._look(node, value)) is None:
            return value
        self._workings.pop(node, None)
        return shown


def _difference(actual: Array, expected: Array, error: float) -> str:
    if expected.dtype not in BYTES or actual.shape != expected.shape:
        return f"by {error:.1e}"
    steps = abs(actual.astype(INT32) - expected)
    return f"in {np.count_nonzero(steps)} of {steps.size} levels, by up to {steps.max()}"


def check_kernels(replay: Replay, trial: Trial, tolerance: float) -> tuple[dict[str, Array], float]:
    """The outputs that the device gave, state included, and the largest error of a layer."""
    errors = [0.0]

    def look(node: Node, expected: Array) -> Array | None:
        if (stored := replay.result(node, follower.trace.known)) is None:
            return None
        actual = stored.astype(expected.dtype)
        errors.append(error := follower.error(node, actual, expected, tolerance))
        if error > tolerance:
            raise CompileError(f"{replay.blame(node)}, {_difference(actual, expected, error)}")
        return actual

    follower = _Follower(replay.graph, trial.feeds, lambda node: True, look)
    return follower.outputs(), max(errors)


def _holds_levels(node: Node) -> bool:
    """A zero point that is found at run time counts too."""
    return isinstance(node.op, Quantise) or (bool(node.inputs) and node.dtype in BYTES)


@dataclass
class _Levels:
    """The quantised tensors of one run of a graph, found by the layers that they came from."""

    graph: Graph
    trips: dict[Node, list[Array]] = field(default_factory=lambda: defaultdict(list))
    by_layer: dict[str, dict[Node, None]] = field(default_factory=lambda: defaultdict(dict))

    def note(self, node: Node, value: Array) -> Array:
        if _holds_levels(node):
            self.trips[node].append(value)
            for layer in self.graph.layers_of([node]):
                self.by_layer[layer][node] = None
        return value

    def like(self, levels: Array, layers: tuple[str, ...], trip: int) -> Iterator[tuple[Node, Array]]:
        """Those of as many elements, in the same shape and with the same sign."""
        for node in dict.fromkeys(node for layer in layers for node in self.by_layer[layer]):
            own = self.trips[node][min(trip, len(self.trips[node]) - 1)]
            if own.size == levels.size and own.itemsize == levels.itemsize:
                shift = np.iinfo(levels.dtype).min - np.iinfo(own.dtype).min
                yield node, (own.astype(INT32) + shift).astype(levels.dtype).reshape(levels.shape)


def check_passes(imported: Graph, simplified: Graph, trial: Trial) -> float:
    """The largest error of an output. Levels that the passes did away with are checked through the next ones."""
    has_halves = any(node.dtype == FLOAT16 for node in imported.nodes)
    tolerance = (Precision.FP16 if has_halves else Precision.FP32).bound
    levels, trips, errors = _Levels(simplified), Counter[Node](), [0.0]
    outputs = interpret(simplified, trial.feeds, levels.note)
    agreed: set[tuple[Node, int]] = set()
    disputed: dict[tuple[Node, int], str] = {}  # A layer may have several tensors of one size, so this is not final.
    wrong: list[str] = []

    def look(node: Node, expected: Array) -> Array | None:
        for name in (name for name, output in imported.outputs.items() if output is node):
            error = follower.error(node, outputs[name], expected, tolerance)
            if error <= tolerance:
                errors.append(error)
            elif not (trial.is_extreme and node.dtype.kind == "f"):
                wrong.append(f"output {name!r} {_difference(outputs[name], expected, error)}")
        if _holds_levels(node):
            trips[node] += 1
            for other, actual in levels.like(expected, imported.layers_of([node]), trips[node] - 1):
                if (error := follower.error(node, actual, expected, tolerance)) <= tolerance:
                    agreed.add((other, trips[node]))
                    return actual
                if isinstance(node.op, Quantise) and isinstance(other.op, Quantise):
                    complaint = f"{imported.describe(node)} {_difference(actual, expected, error)}"
                    disputed.setdefault((other, trips[node]), complaint)
        return None

    follower = _Follower(imported, trial.feeds, rounds, look)
    follower.outputs()
    for complaint in (*(complaint for key, complaint in disputed.items() if key not in agreed), *wrong):
        raise CompileError(f"every kernel agrees with the simplified graph, but simplifying changed {complaint}")
    return max(errors)


def check_layers(
    imported: Graph, replay: Replay, trial: Trial, actual: Mapping[str, Array], tolerance: float
) -> tuple[dict[str, Array], float]:
    """As `check_kernels`, for a bundle that gave the `actual` outputs. Raises CompileError if anything is wrong."""
    outputs, error = check_kernels(replay, trial, tolerance)
    for name, value in actual.items():
        if (apart := relative_error(value, outputs[name])) > tolerance:
            raise CompileError(f"output {name!r} is off by {apart:.1e}, but not if the layers run one at a time")
    return outputs, max(error, check_passes(imported, replay.graph, trial))
