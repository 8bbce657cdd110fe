"""Which loops and branches are resolved while a model is read, and which are refused."""

import json

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir import CompileError, ops
from nncompiler.ir.graph import KEY
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.saving import load_graph, save_graph
from nncompiler.ir.scopes import Scopes
from nncompiler.ir.sizes import dimension
from nncompiler.ir.verifier import verify
from tests.frontends.onnx_loop_cases import LOOP_CASES, normal, parse, recurrent
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save

LENGTH = dimension("n", range(2, 41), "--dim n").extent


def graph_of(model, folder, bound=None):
    source = open_model(save(model, folder), bound=bound)
    shapes = {x.name: tuple(n if isinstance(n, int) else LENGTH for n in x.shape) for x in source.inputs}
    return verify(source.build(shapes))


def loops_in(graph):
    return [node.op for node in graph.nodes if isinstance(node.op, ops.Loop)]


def assert_matches(graph, model, **feeds):
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))


def test_the_size_of_a_graph_does_not_follow_its_steps(tmp_path):
    short, long, longer = (graph_of(recurrent("LSTM", n, 1, "bidirectional"), tmp_path) for n in (32, 33, 100_000))
    assert not loops_in(short)
    assert len(long.nodes) == len(longer.nodes) < 120


def test_a_condition_on_constants_gives_a_counted_loop(tmp_path):
    model = parse(
        """(float[3] x) => (float[3] y, float[?, 3] all) {
        end, y, all = Loop("", yes, three, x) <body = b (int64 i, bool go, k, v) => (on, more, next, out) {
            more = Add(k, three)  on = Less(more, top)  next = Cos(v)  out = Neg(v) }> }""",
        top=np.int64(500),
    )
    graph = graph_of(model, tmp_path)
    assert [(loop.counter.trips, loop.goes_on, loop.carried) for loop in loops_in(graph)] == [(166, 1, 1)]
    assert_matches(graph, model, x=normal(3))


@pytest.mark.parametrize(
    "text",
    [
        """empty = SequenceEmpty()
        list = Loop(forty, yes, empty) <body = b (int64 i, bool go, items) => (on, more) {
            time = Cast<to = 1>(i)  item = Mul(x, time)  more = SequenceInsert(items, item)  on = Identity(go) }>
        y = ConcatFromSequence<axis = 0>(list)""",
        """size = Loop(forty, yes, second) <body = b (int64 i, bool go, k) => (on, more) {
            sum = Add(k, i)  more = Mod(sum, three)  on = Identity(go) }>
        y = Tile(x, size)""",
    ],
    ids=["a sequence", "a shape"],
)
def test_a_long_loop_is_unrolled_where_it_must_be(text, tmp_path):
    model = parse(f"(float[3] x) => (float[?] y) {{ {text} }}")
    graph = graph_of(model, tmp_path)
    assert not loops_in(graph)
    assert_matches(graph, model, x=normal(3))


def test_what_every_trip_computes_alike_is_computed_once(tmp_path):
    graph = graph_of(LOOP_CASES["no_trips_no_checks"].model, tmp_path)
    homes = Scopes(graph).of
    assert [node.op.function for node in homes if isinstance(node.op, ops.Elementwise) and homes[node].repeats] == [
        "mul"
    ]


def test_a_branch_in_a_loop_does_not_draw_in_what_only_it_reads(tmp_path):
    homes = Scopes(graph_of(LOOP_CASES["what_is_safe_only_in_its_branch"].model, tmp_path, bound=3)).of
    (product,) = (node for node in homes if isinstance(node.op, ops.MatMul))
    assert not any(scope.repeats for scope in homes[product].path)


def test_layers_keep_their_names_however_often_a_body_is_read(tmp_path):
    graph = graph_of(LOOP_CASES["decoder_that_appends"].model, tmp_path)
    names = graph.layers_of(graph.nodes)
    assert "Loop state/Tanh next" in names and not any("#" in name for name in names)


def test_noise_is_the_same_whether_or_not_a_loop_is_unrolled(tmp_path):
    model = parse(
        """(float[n, 3] x) => (float[?, 3] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (row) => (noise) { noise = RandomUniformLike(row) }> }"""
    )
    feeds, source = {"x": normal(5, 3), KEY: np.uint32([7, 0, 0])}, open_model(save(model, tmp_path))
    rolled, unrolled = (interpret(source.build({"x": (n, 3)}), feeds)["y"] for n in (LENGTH, 5))
    np.testing.assert_array_equal(rolled, unrolled)
    assert len(np.unique(rolled)) == 15


def branches(condition, then, otherwise, rows="n"):
    return parse(
        f"""(float[{rows}, 8] x, bool flag) => (float[?, ?] y) {{
        shape = Shape(x)  count = Gather(shape, zero)  {condition}
        y = If(c) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}> }}"""
    )


def test_a_branch_that_the_ranges_rule_out_is_never_read(tmp_path):
    graph = graph_of(branches("c = Greater(count, one)", "a = Neg(x)", "b = Det(x)"), tmp_path)
    assert not loops_in(graph)
    np.testing.assert_array_equal(interpret(graph, {"x": normal(4, 8), "flag": np.array(True)})["y"], -normal(4, 8))


@pytest.mark.parametrize(("rows", "loops"), [(4, 0), (100_000, 2)])
def test_only_cheap_branches_are_both_computed(rows, loops, tmp_path):
    graph = graph_of(branches("c = Not(flag)", "a = MatMul(x, r)", "b = Neg(x)", rows), tmp_path)
    assert (len(loops_in(graph)), len(graph.measures)) == (loops, loops // 2)


def loop(body, results="y"):
    return parse(
        f"""(float[n, 3] x) => (float[?] y) {{ shape = Shape(x)  count = Gather(shape, zero)
        {results} = Loop(count, yes, x) <body = b (int64 i, bool go, v) => {body}> }}"""
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (loop("(go, w) { w = Unsqueeze(v, first) }"), r"a trip takes float32\[n, 3\] and gives float32\[1, n, 3\]"),
        (loop("(go, w, v) { w = Concat<axis = 0>(v, x) }", "z, y"), "it stacks .* which differs between trips"),
        (loop("(on, v) { on = Less(v, half) }"), "its condition must be a single value"),
        (branches("c = Not(flag)", "a = Neg(x)", "b = Unsqueeze(x, first)"), "so its condition must be known"),
        (
            parse("""(float[3] x, int64 n) => (float[?] y) { list = SequenceConstruct(x)
                all = Loop(n, yes, list) <body = b (int64 i, bool go, v) => (go, w) { w = SequenceInsert(v, x) }>
                y = ConcatFromSequence<axis = 0>(all) }"""),
            "to carry a sequence, its trip count must be known at compile time, but .* input 'n'",
        ),
    ],
)
def test_a_refusal_says_why(model, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        graph_of(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("Stacked", lambda entry: entry["attributes"].update(trips=41), "cannot make 41 trips"),
        ("Last", lambda entry: entry["attributes"].update(trips=entry["attributes"]["counter"]), "inside a loop"),
        ("Loop", lambda entry: entry["inputs"].reverse(), "does not fit the loop"),
    ],
)
def test_damaged_saved_ir_is_refused(kind, change, message, tmp_path):
    save_graph(graph_of(recurrent("RNN", 40, 1, "forward"), tmp_path), tmp_path)
    saved = json.loads((tmp_path / "graph.json").read_text())
    change(next(entry for entry in saved["nodes"] if entry["op"] == kind))
    (tmp_path / "graph.json").write_text(json.dumps(saved))
    with pytest.raises(CompileError, match=message):
        load_graph(tmp_path / "graph.json")
