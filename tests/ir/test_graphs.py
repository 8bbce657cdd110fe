"""The printer, the verifier and saved IR."""

import json

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir import CompileError, Graph, Node, TensorType, build
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.printer import format_graph
from nncompiler.ir.saving import load_graph, save_graph
from nncompiler.ir.types import FLOAT32
from nncompiler.ir.verifier import verify
from nncompiler.passes.batch import same_graph
from tests.kernels.test_random_graphs import RandomGraph
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save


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


@pytest.mark.parametrize("seed", range(20))
def test_saved_ir_reads_back_whole(seed, tmp_path):
    case = RandomGraph(seed)
    graph = open_model(save(case.model, tmp_path)).build({"x": case.feeds["x"].shape})
    save_graph(graph, tmp_path)
    loaded = load_graph(tmp_path / "graph.json")
    assert same_graph(loaded, graph)
    assert loaded.layers_of(loaded.nodes) == graph.layers_of(graph.nodes)
    assert_outputs_close(interpret(loaded, case.feeds), run_onnxruntime(case.model, case.feeds))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(format_version=2), "format version 2"),
        (lambda saved: saved["nodes"][2].update(inputs=[0, 2]), "not an earlier node"),
        (lambda saved: saved["nodes"][2].update(op="Mystery"), "unknown op 'Mystery'"),
        (lambda saved: saved["nodes"][2]["type"].update(shape=[3, 2]), "not the type recorded"),
        (lambda saved: saved["nodes"][2].pop("attributes"), "damaged"),
    ],
)
def test_damaged_ir_is_refused(damage, message, tmp_path):
    save_graph(scaled(), tmp_path)
    saved = json.loads((tmp_path / "graph.json").read_text())
    damage(saved)
    (tmp_path / "graph.json").write_text(json.dumps(saved))
    with pytest.raises(CompileError, match=message):
        load_graph(tmp_path / "graph.json")


def test_the_interpreter_refuses_an_input_of_another_type():
    with pytest.raises(CompileError, match=r"input 'x' is float32\[2, 3\], not float64"):
        interpret(scaled(), {"x": np.zeros((2, 3))})
