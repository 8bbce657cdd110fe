"""Subgraphs and functions: scopes, labels, limits, and what cannot be unrolled."""

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.frontends.common import limits
from nncompiler.ir import CompileError, ops
from tests.frontends.onnx_cases import i64
from tests.frontends.onnx_composite_cases import COMPOSITE_CASES, function, loop_body, subgraph, with_functions
from tests.onnx_models import assert_close, make_model, node, run_interpreter, save

X = np.float32([[1, -2, 3]])
FEEDS = {"x": X, "c": np.array(True), "n": np.array(2)}
STEPS = np.zeros((30, 1, 1), np.float32)
CONSTANTS = {"yes": np.array(True), "zero": np.int64(0), "many": np.int64(2**62), "axes": i64(0)}
NEGATE = loop_body([node("Neg", "v", "w"), node("Abs", "v", "seen")], "v", "go w seen")


def model_of(nodes, *functions, outputs=("y",), opset=17):
    return with_functions(make_model(nodes, FEEDS, outputs, CONSTANTS, opset=opset), *functions)


def refusal(model, folder):
    with pytest.raises(CompileError) as caught:
        run_interpreter(save(model, folder), FEEDS | {"steps": STEPS})
    return str(caught.value)


def branches(then, otherwise):
    return {"then_branch": subgraph([then], "", "a"), "else_branch": subgraph([otherwise], "", "a")}


def test_a_branch_that_is_never_taken_may_hold_anything(tmp_path):
    choice = node("If", "yes", "y", **branches(node("Neg", "x", "a"), node("Det", "x", "a")))
    assert_close(run_interpreter(save(model_of([choice]), tmp_path), FEEDS)["y"], -X)


def test_a_cut_keeps_what_a_subgraph_reads(tmp_path):
    choice = node("If", "yes", "z", **branches(node("Neg", "late", "a"), node("Abs", "late", "a")))
    path = save(model_of([choice, node("Relu", "x", "late"), node("Det", "z", "y")]), tmp_path)
    assert [port.name for port in open_model(path, outputs=["z"]).inputs] == ["x"]
    assert_close(run_interpreter(path, FEEDS, ["z"])["z"], -np.maximum(X, 0))


def test_a_loop_that_never_runs_gives_its_start_and_an_empty_stack(tmp_path):
    model = model_of([node("Loop", "zero yes x", "y all", body=NEGATE)], outputs=["y", "all"])
    outputs = run_interpreter(save(model, tmp_path), FEEDS)
    assert_close(outputs["y"], X)
    assert_close(outputs["all"], np.empty((0, 1, 3), np.float32))


def graph_of(name, folder):
    case = COMPOSITE_CASES[name]
    source = open_model(save(case.model, folder))
    return [source.build({name: x.shape for name, x in case.feeds.items()}) for _ in range(2)]


def test_a_local_function_shows_its_layers_and_a_standard_one_is_one_layer(tmp_path):
    local, standard = graph_of("local_functions", tmp_path)[0], graph_of("attention_grouped", tmp_path)[0]
    assert "Outer nested/Leaky r/LeakyRelu b" in local.layers_of(local.nodes)
    assert standard.layers_of(standard.nodes) == ("Attention y",)


def test_builds_share_the_weights_of_a_subgraph(tmp_path):
    first, second = (
        next(x.op.value for x in graph.nodes if isinstance(x.op, ops.Constant))
        for graph in graph_of("if_fed_True", tmp_path)
    )
    assert np.shares_memory(first, second)


@pytest.mark.parametrize(
    ("culprit", "cause"),
    [
        (node("If", "c", "y", **branches(node("Neg", "x", "a"), node("Size", "x", "a"))), "int64[]"),
        (node("If", "c", "y", **branches(node("Neg", "x", "a"), node("Det", "x", "a"))), "Det: 'Det a'"),
        (node("If", "c", "y", **branches(node("Neg", "x", "a"), node("Neg", "ghost", "a"))), "tensor 'ghost'"),
        (node("Loop", "n yes x", "y", body=NEGATE), "trip count depends on the values of input 'n', and no bound"),
        (node("Loop", "many c x", "y", body=NEGATE), "depends on the values of input 'c'"),
        (node("Loop", ["", "", "x"], "y", body=NEGATE), "never ends"),
        (node("Loop", "many yes x x", "y", body=NEGATE), "its body must take 4 input(s), not 3"),
        (node("Scan", "x", "y", body=NEGATE, num_scan_inputs=2), "does not have 2 input(s) to scan"),
        (node("NonMaxSuppression", "x x", "y"), "boxes 1x3 do not fit scores 1x3"),
        (node("RotaryEmbedding", "x x x", "y"), "ONNX does not define it"),
        (node("Einsum", "x x", "y", equation="ij,jk,kl"), "does not take 2 operand(s)"),
        (node("Einsum", "x", "y", equation="ii"), "stands for both 1 and 3"),
        (node("Einsum", "x", "y", equation="ij->ik"), "stray letter"),
        (node("GatherND", "x n", "y"), "do not fit"),
        (node("LSTM", "x x x", "y"), "must have rank 3"),
        (node("SequenceLength", "x", "y"), "'x' cannot be of type float32"),
    ],
)
def test_a_refusal_names_its_node(culprit, cause, tmp_path):
    culprit.name = "culprit"
    message = refusal(model_of([culprit], opset=23), tmp_path)
    assert "'culprit'" in message and cause in message


def test_a_sequence_cannot_be_an_output(tmp_path):
    assert "output 'y': only a tensor" in refusal(model_of([node("SequenceConstruct", "x", "y")]), tmp_path)


def call(name, source="x", result="y"):
    return node(name, source, result, domain="local")


def test_a_function_that_calls_itself(tmp_path):
    assert "64 levels deep" in refusal(model_of([call("F")], function("F", [call("F")], "x", "y")), tmp_path)


DOUBLING = [function(f"F{n}", [call(f"F{n + 1}", "x", "t"), call(f"F{n + 1}", "t")], "x", "y") for n in range(40)]
STATES = [f"h{number}" for number in range(40)]
RECURRENCES = [node("RNN", "steps w w", ["", state]) for state in STATES]


@pytest.mark.parametrize(
    "model",
    [
        model_of([call("F0")], *DOUBLING, function("F40", [node("Neg", "x", "y")], "x", "y")),
        model_of([node("Loop", "many yes x", "y", body=NEGATE)]),
        model_of([node("Loop", "many yes x", "y", body=loop_body([], "v", "go v"))]),
        make_model([*RECURRENCES, node("Sum", STATES, "y")], {"steps": STEPS}, weights={"w": STEPS[:1]}),
    ],
    ids=["functions", "loop", "empty loop", "many recurrences"],
)
def test_what_unrolls_too_far(model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 500)
    assert "more than 500 layers" in refusal(model, tmp_path)


def test_a_map_needs_sequences_of_one_length(tmp_path):
    nodes = [
        node("SequenceConstruct", "x", "one"),
        node("SequenceConstruct", "x x", "two"),
        node("SequenceMap", "one two", "sums", body=subgraph([node("Add", "a b", "sum")], "a b", "sum")),
        node("ConcatFromSequence", "sums", "y", axis=0),
    ]
    assert "its sequences differ in length" in refusal(model_of(nodes), tmp_path)
