"""The printer and the verifier."""

from dataclasses import replace

import numpy as np
import pytest

from nncompiler.ir import CompileError, Graph, Node, TensorType, build
from nncompiler.ir.graph import KEY
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import Input, Positions
from nncompiler.ir.printer import format_graph
from nncompiler.ir.sizes import dimension
from nncompiler.ir.types import FLOAT32, INT32
from nncompiler.ir.verifier import verify


def scaled():
    builder = build.GraphBuilder()
    y = builder.input("x", TensorType(FLOAT32, (2, 3))) * 2
    builder.label("double", [y])
    return builder.finish({"y": y})


def test_the_printer_shows_types_values_and_layers():
    assert format_graph(scaled()).splitlines() == [
        "%0: float32[2, 3] = Input('x')",
        "%1: float32[1, 1] = Constant([2.0])",
        "%2: float32[2, 3] = Elementwise(%0, %1, function=mul)  # 'double'",
        "return 'y': %2",
    ]


def test_the_verifier_refuses_a_wrong_type_and_an_undeclared_input():
    graph = scaled()
    y = graph.outputs["y"]
    with pytest.raises(CompileError, match=r"its type is float32\[6\]"):
        verify(Graph(graph.inputs, {"y": Node(y.op, y.inputs, TensorType(FLOAT32, (6,)))}))
    with pytest.raises(CompileError, match="input 'x' is not declared"):
        verify(Graph({}, graph.outputs))


def counted():
    """It counts up to its input, then up to the length of that, and keeps the sum as state."""
    builder = build.GraphBuilder()
    x = builder.input("x", TensorType(INT32, (dimension("n", range(2, 9, 2), "--dim n").extent,)))
    total = builder.input("total", TensorType(INT32, ()))
    first = build.measure(total, "first", 0, 5)
    second = build.measure(build.constant(first, INT32), "second", 0, 7)
    graph = builder.finish({"y": build.positions(second), "same": x, "next": total})
    return replace(graph, state={"next": "total"}, layers={})


def test_the_printer_shows_dimensions_measures_and_state():
    assert format_graph(verify(counted())).splitlines() == [
        "dim n in 2..8:2",
        "%0: int32[2*[n/2]] = Input('x')",
        "%1: int32[] = Input('total')",
        "measure first = %1 in 0..5",
        "%2: int32[] = Extents(elements=(first,), type=int32[])",
        "measure second = %2 in 0..7",
        "%3: int32[second] = Positions(count=second)",
        "return 'y': %3, 'same': %0, 'next': %1",
        "state 'next' -> 'total'",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"measures": {}}, "uses the extent second, which is neither"),
        (lambda g: {"measures": dict(reversed(g.measures.items()))}, "uses the extent first, which is neither"),
        (lambda g: {"measures": dict.fromkeys(g.measures, g.inputs["x"])}, "not an int32 scalar"),
        (lambda g: {"outputs": {"y": Positions(dimension("m", range(9), "").extent)()}}, "uses the extent m,"),
        (lambda g: {"state": {"gone": "total"}}, "'gone' cannot feed input 'total': the graph does not have both"),
        (lambda g: {"state": {"next": "x"}}, r"int32\[\] is never int32\[2"),
        (lambda g: {"state": {"y": "x", "same": "x"}}, "two outputs feed the same input"),
        (lambda g: {"outputs": {"y": build.positions(9)}, "state": {"y": "x"}}, r"int32\[9\] is never"),
        (lambda g: {"inputs": g.inputs | {KEY: Input(KEY, TensorType(INT32, (3,)))()}}, "must be state, of type uint"),
    ],
)
def test_the_verifier_refuses_wrong_measures_and_state(change, message):
    graph = counted()
    with pytest.raises(CompileError, match=message):
        verify(replace(graph, **change(graph)))


def test_the_interpreter_refuses_an_input_of_another_type():
    with pytest.raises(CompileError, match=r"input 'x' is float32\[2, 3\], not float64"):
        interpret(scaled(), {"x": np.zeros((2, 3))})
