"""Saved IR: what is written reads back whole, and what is damaged is refused."""

import json
import operator
import random
from dataclasses import replace

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir import CompileError, Monoid, TensorType, build
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.live import dimensions_of
from nncompiler.ir.printer import format_graph
from nncompiler.ir.saving import load_graph, save_graph
from nncompiler.ir.sizes import common, dimension, maximum, minimum
from nncompiler.ir.types import FLOAT32, INT32
from nncompiler.passes.batch import same_graph
from tests.ir.test_graphs import scaled
from tests.kernels.test_random_graphs import RandomGraph
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save

PAST, SEQ = dimension("past", range(10), "--dim past"), dimension("seq", range(1, 14, 3), "--shape x")


def live():
    """Two ranges, an input that follows from them, state, and a measure that rests on another."""
    builder = build.GraphBuilder()
    shapes = {"x": SEQ.extent, "cache": PAST.extent, "mask": PAST.extent + SEQ.extent}
    x, cache, mask = (builder.input(name, TensorType(FLOAT32, (extent,))) for name, extent in shapes.items())
    joined = build.concat([cache, x], 0)
    count = build.measure(build.cast(build.reduce(Monoid.SUM, mask, [0], keepdims=False), INT32), "count", 0, 22)
    total = build.reduce(Monoid.SUM, build.positions(count), [0], keepdims=False)
    length = build.measure(total, "length", 0, 50, "--bound")
    outputs = {"odd": build.slice_axis(joined, 0, 1, count, 2), "ramp": build.positions(length), "present": joined}
    return replace(builder.finish(outputs), state={"present": "cache"})


def read_back(graph, folder, damage=lambda saved: None):
    save_graph(graph, folder)
    saved = json.loads((folder / "graph.json").read_text())
    damage(saved)
    (folder / "graph.json").write_text(json.dumps(saved))
    return load_graph(folder / "graph.json")


@pytest.mark.parametrize("seed", range(20))
def test_saved_ir_reads_back_whole(seed, tmp_path):
    case = RandomGraph(seed)
    graph = open_model(save(case.model, tmp_path)).build({"x": case.feeds["x"].shape})
    save_graph(graph, tmp_path)
    loaded = load_graph(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text())["format_version"] == 1
    assert same_graph(loaded, graph)
    assert loaded.layers_of(loaded.nodes) == graph.layers_of(graph.nodes)
    assert_outputs_close(interpret(loaded, case.feeds), run_onnxruntime(case.model, case.feeds))


def test_ranges_measures_and_state_read_back_whole(tmp_path):
    graph = live()
    loaded = read_back(graph, tmp_path)
    assert json.loads((tmp_path / "graph.json").read_text())["format_version"] == 2
    assert format_graph(loaded) == format_graph(graph)
    assert list(dimensions_of(loaded)) == [SEQ, PAST]
    assert [(x.name, x.typical, x.flag) for x in loaded.measures] == [
        (x.name, x.typical, x.flag) for x in graph.measures
    ]
    for past, seq, count in (0, 1, 0), (9, 13, 10), (2, 4, 5):
        joined, mask = np.arange(past + seq, dtype=np.float32), np.float32(np.arange(past + seq) < count)
        expected = {"odd": joined[1:count:2], "ramp": np.arange(sum(range(count)), dtype=np.int32), "present": joined}
        assert_outputs_close(interpret(loaded, {"x": joined[past:], "cache": joined[:past], "mask": mask}), expected)


def test_a_measure_that_no_shape_uses_is_kept(tmp_path):
    graph = live()
    loaded = read_back(replace(graph, outputs={"present": graph.outputs["present"]}), tmp_path)
    with pytest.raises(CompileError, match=r"length is 78, .* up to 50: compile with a larger --bound"):
        interpret(loaded, {"x": np.ones(13, np.float32), "cache": np.ones(0, np.float32), "mask": np.ones(13, "f4")})


@pytest.mark.parametrize("seed", range(20))
def test_any_arithmetic_on_extents_reads_back_the_same(seed, tmp_path):
    draw, made = random.Random(seed), [PAST.extent, SEQ.extent]
    functions = [maximum, minimum, common, operator.add, operator.sub, lambda a, b: a // maximum(b, 1)]
    for _ in range(8):
        made.append(draw.choice(functions)(draw.choice(made), draw.choice([*made, 2, 3, 7])))
    builder = build.GraphBuilder()
    builder.input("x", TensorType(FLOAT32, (PAST.extent, SEQ.extent)))
    graph = builder.finish({"y": build.constant([*made, made[-1] * made[-2]])})
    assert same_graph(read_back(graph, tmp_path), graph)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(format_version=3), "format version 3; this release reads up to 2"),
        (lambda saved: saved["nodes"][2].update(inputs=[0, 2]), "not an earlier node"),
        (lambda saved: saved["nodes"][2].update(op="Mystery"), "unknown op 'Mystery'"),
        (lambda saved: saved["nodes"][2]["type"].update(shape=[3, 2]), "not the type recorded"),
        (lambda saved: saved["nodes"][2].pop("attributes"), "damaged"),
        (lambda saved: saved["outputs"].extend(saved["outputs"]), "two outputs have the same name"),
        (lambda saved: saved["outputs"][0].update(open_axes=[0]), "no output counts the open axes"),
    ],
)
def test_damaged_ir_is_refused(damage, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        read_back(scaled(), tmp_path, damage)


def first(saved, op):
    return next(entry for entry in saved["sizes"] if entry["op"] == op)


def repeated(*steps):
    """Damage that appends these operations many times, where `None` stands for the size before."""

    def damage(saved):
        for op, *operands in steps * 70:
            last = {"size": len(saved["sizes"]) - 1}
            saved["sizes"].append({"op": op, "of": [last if x is None else x for x in operands]})

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("sizes"), "node 0: 'size' must be a whole number from 0 and below 0"),
        (lambda saved: first(saved, "dim").update(low=16), "'high' must be a whole number from 16"),
        (lambda saved: first(saved, "dim").update(high=2**31), "'high' must be"),
        (lambda saved: first(saved, "dim").update(high=14), "steps of 3 do not lead from 1 to 14"),
        (lambda saved: first(saved, "dim").update(step=0), "'step' must be"),
        (lambda saved: first(saved, "dim").update(name="past"), "two dimensions are named 'past'"),
        (lambda saved: first(saved, "dim").update(flag=1), "must be text"),
        (lambda saved: first(saved, "div").update(op="pow"), "size 1: unknown operation 'pow'"),
        (lambda saved: first(saved, "div").update(of=[{"size": 1}, 3]), "size 1: 'size' must be .* below 1"),
        (lambda saved: first(saved, "div").update(of=[{"size": 0}, 0]), "it divides by 0"),
        (lambda saved: first(saved, "div").update(of=[{"size": 0}, 1.5]), "expected a number or a size"),
        (lambda saved: first(saved, "measure").update(node=len(saved["nodes"]) - 1), "needed before node"),
        (lambda saved: first(saved, "measure").update(node=0), "not an int32 scalar"),
        (lambda saved: saved["outputs"][0].update(feeds="nothing"), "does not have both"),
        (repeated(("mul", None, None)), "too intricate|64 bits"),
        (repeated(("add", None, None)), "64 bits"),
        (lambda saved: saved["nodes"][0]["attributes"]["type"].update(shape=[{"size": 0}] * 64), "too intricate"),
    ],
)
def test_damaged_extents_are_refused(damage, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        read_back(live(), tmp_path, damage)


def test_any_one_damaged_value_is_refused_or_leaves_a_sound_graph(tmp_path):
    def places(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from places(item) if isinstance(item, dict | list) else ()

    def damage(saved):
        holder, key = draw.choice(list(places(saved)))
        holder[key] = draw.choice([None, True, -1, 0, 3, 2**70, 0.5, "x", [], {}, {"size": draw.randrange(9)}])

    draw, graph, refused = random.Random(0), live(), 0
    for _ in range(300):
        try:
            format_graph(read_back(graph, tmp_path, damage))
        except CompileError:
            refused += 1
    assert 200 < refused < 300
