"""ONNX's random operators: their distributions, and which draws repeat and which are unrelated."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import nncompiler
from nncompiler import CompileError, onnx_backend
from nncompiler.frontends import open_model
from nncompiler.ir.graph import KEY
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.sizes import dimension
from nncompiler.ir.verifier import verify
from tests.compiled import TARGETS, compile_model, run_compiled
from tests.onnx_models import assert_outputs_close, make_model, node, save

N = 1 << 16
SIGMAS = 4.5  # Chance passes this once in 150,000 times.
X = {"x": np.zeros(N, np.float32)}


def imported(model, folder, shapes=None, outputs=None):
    source = open_model(save(model, folder), outputs=outputs)
    return verify(source.build(shapes or {port.name: port.shape for port in source.inputs}))


def draw(graph, feeds, seed=0, calls=0):
    key = np.array([seed % 2**32, seed >> 32, calls], np.uint32)
    return interpret(graph, {**feeds, KEY: key})


def sample(folder, op_type, feeds=X, opset=17, **attributes):
    inputs = list(feeds) if op_type not in ("RandomNormal", "RandomUniform") else []
    model = make_model([node(op_type, inputs, "y", **attributes)], feeds, opset=opset)
    return draw(imported(model, folder), feeds)["y"]


def assert_share(hits, chance):
    assert abs(hits.mean() - chance) <= SIGMAS * math.sqrt(chance * (1 - chance) / hits.size)


def assert_distributed(values, cdf):
    """By Kolmogorov and Smirnov's distance."""
    shares = cdf(np.sort(values.ravel()).astype(float))
    assert abs(shares - (np.arange(values.size) + 0.5) / values.size).max() < 2.5 / math.sqrt(values.size)


def assert_unrelated(rows):
    """Uniform rows neither correlate, nor are one another's values at other positions."""
    rows = np.asarray(rows, float)
    correlations = np.corrcoef(rows)[np.triu_indices(len(rows), 1)]
    assert abs(correlations).max() < SIGMAS / math.sqrt(rows.shape[1])
    assert len(np.unique(rows[:, :-1] + rows[:, 1:] * 2**24)) == rows[:, 1:].size


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


@pytest.mark.parametrize(("op_type", "given"), [("RandomUniform", {"shape": [N // 8, 8]}), ("RandomUniformLike", {})])
def test_uniform(op_type, given, tmp_path):
    y = sample(tmp_path, op_type, low=-2.0, high=6.0, **given)
    assert (y.dtype, y.shape) == (np.float32, tuple(given.get("shape", [N])))
    assert y.min() >= -2 and y.max() < 6
    assert_distributed(y, lambda x: (x + 2) / 8)
    assert abs(y.mean() - 2) < SIGMAS * math.sqrt(64 / 12 / N)
    assert abs(y.var() - 64 / 12) < SIGMAS * math.sqrt(8**4 / 180 / N)


@pytest.mark.parametrize(("op_type", "given"), [("RandomNormal", {"shape": [N]}), ("RandomNormalLike", {})])
def test_normal(op_type, given, tmp_path):
    z = (sample(tmp_path, op_type, mean=3.0, scale=0.5, **given) - 3) / 0.5
    assert_distributed(z, normal_cdf)
    assert abs(z.mean()) < SIGMAS / math.sqrt(N)
    assert abs(z.var() - 1) < SIGMAS * math.sqrt(2 / N)
    assert_share(abs(z) > 3, 2 * normal_cdf(-3))


def test_the_type_is_that_of_the_input_unless_another_is_named(tmp_path):
    half = sample(tmp_path, "RandomUniformLike", {"x": np.zeros(N, np.float16)})
    assert half.dtype == np.float16 and half.max() == np.nextafter(np.float16(1), np.float16(0))
    assert sample(tmp_path, "RandomNormalLike", {"x": np.zeros(2, int)}, dtype=TensorProto.DOUBLE).dtype == np.float64
    assert sample(tmp_path, "RandomNormalLike", {"x": np.zeros((), np.float32)}).shape == ()
    assert sample(tmp_path, "RandomNormal", shape=[2, 0]).shape == (2, 0)


def test_bernoulli(tmp_path):
    chances = np.array([0, 0.02, 0.7, 1])
    y = sample(tmp_path, "Bernoulli", {"x": np.tile(chances, (N, 1))}, dtype=TensorProto.BOOL)
    assert y.dtype == bool
    for column, chance in zip(y.T, chances, strict=True):
        assert_share(column, chance)


def test_multinomial(tmp_path):
    chances = np.array([[0.1, 0, 0.6, 0.3, 0], [0, 0.25, 0.25, 0.499, 0.001]])
    with np.errstate(divide="ignore"):
        logits = np.float32(np.log(chances) + np.array([[200], [-200]]))
    y = sample(tmp_path, "Multinomial", {"x": logits}, sample_size=N)
    assert (y.dtype, y.shape) == (np.int32, (2, N))
    for (row, choice), chance in np.ndenumerate(chances):
        assert_share(y[row] == choice, chance)
    assert_share((y[0, 1:] == 2) & (y[0, :-1] == 2), 0.36)
    assert_share((y[0] == 2) & (y[1] == 1), 0.15)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("ratio", "is_training"), [(0.25, True), (0, True), (0.25, False)])
def test_dropout(ratio, is_training, is_fed, tmp_path):
    x, settings = np.linspace(1, 2, N, dtype=np.float32), {"r": np.array(ratio, np.float32), "t": np.array(is_training)}
    feeds = {"x": x} | (settings if is_fed else {})
    model = make_model([node("Dropout", "x r t", "y mask")], feeds, ["y", "mask"], None if is_fed else settings)
    graph, kept = imported(model, tmp_path), 1 - ratio * is_training
    results = draw(graph, feeds)
    assert_share(results["mask"], kept)
    np.testing.assert_allclose(results["y"], x * results["mask"] / kept, rtol=1e-6)
    assert bool(graph.state) == (is_fed or kept < 1)


def two_draws(**attributes):
    nodes = [node("RandomUniformLike", "x", name, **attributes) for name in "yz"]
    return make_model([*nodes, node("Neg", "x", "plain")], X, ["y", "z", "plain"], batch="n")


def test_operators_calls_and_seeds_are_unrelated(tmp_path):
    graph, seeded = (imported(two_draws(**given), tmp_path, {"x": (N,)}) for given in ({}, {"seed": 1.0}))
    keys = [(seed, calls) for seed in (0, 1, 2, 1 << 32, 2**64 - 1) for calls in (0, 1, 2)]
    results = [draw(seeded, X), *(draw(graph, X, *key) for key in keys)]
    assert_unrelated([result[name] for result in results for name in "yz"])
    np.testing.assert_array_equal(draw(graph, X, 2, 1)["y"], draw(graph, X, 2, 1)["y"])


def test_neighbouring_elements_are_unrelated(tmp_path):
    y = sample(tmp_path, "RandomUniformLike")
    for lag in (1, 2, 3, 16, 256, 4096):
        assert abs(np.corrcoef(y[lag:], y[:-lag])[0, 1]) < SIGMAS / math.sqrt(N - lag)


@pytest.mark.parametrize("varied", ["seed", "calls"])
def test_one_element_is_uniform_over_seeds_and_over_calls(varied, tmp_path):
    graph = imported(make_model([node("RandomUniform", "", "y", shape=[1])], {}), tmp_path)
    y = np.concatenate([draw(graph, {}, **{varied: n})["y"] for n in range(500)])
    assert_distributed(y, lambda x: x)
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < SIGMAS / math.sqrt(y.size)


def test_the_key_is_the_last_input_and_output_and_counts_calls(tmp_path):
    graph = imported(two_draws(), tmp_path, {"x": (N,)})
    assert (list(graph.inputs), list(graph.outputs), graph.state) == (["x", KEY], [*"yz", "plain", KEY], {KEY: KEY})
    assert draw(graph, X, 7 + (9 << 32), 4)[KEY].tolist() == [7, 9, 5]


def test_a_cut_keeps_the_values_and_only_a_key_that_it_needs(tmp_path):
    whole, cut, plain = (imported(two_draws(), tmp_path, {"x": (N,)}, names) for names in (None, ["z"], ["plain"]))
    np.testing.assert_array_equal(draw(cut, X)["z"], draw(whole, X)["z"])
    assert (list(plain.inputs), list(plain.outputs), plain.state) == (["x"], ["plain"], {})


@pytest.mark.parametrize("op_type", ["RandomUniformLike", "RandomNormalLike", "Bernoulli", "Multinomial"])
def test_a_range_of_shapes_gives_what_each_shape_does(op_type, tmp_path):
    model = make_model([node(op_type, "x", "y")], {"x": np.zeros((1, 1), np.float32)})
    ranged = imported(model, tmp_path, {"x": tuple(dimension(x, range(1, 41), "").extent for x in "nm")})
    for shape in (1, 1), (1, 7), (5, 1), (40, 33):
        feeds = {"x": np.full(shape, 0.5, np.float32)}
        expected = draw(imported(model, tmp_path, {"x": shape}), feeds, 3, 1)["y"]
        np.testing.assert_array_equal(draw(ranged, feeds, 3, 1)["y"], expected, strict=True)


def test_a_value_follows_from_its_position_alone(tmp_path):
    flat, folded = (sample(tmp_path, "RandomNormal", shape=shape) for shape in ([100], [2, 3, 1, 5]))
    np.testing.assert_array_equal(folded.ravel(), flat[:30])


def looped(inner, count, result):
    """A Loop that stacks the last result of `inner`."""
    number, flag = (f"{result}.{name}" for name in ("i", "go"))
    scalars = [
        helper.make_tensor_value_info(*pair, []) for pair in ((number, TensorProto.INT64), (flag, TensorProto.BOOL))
    ]
    outputs = map(helper.make_empty_tensor_value_info, (f"{flag}.on", inner.output[-1]))
    body = helper.make_graph([inner, node("Identity", flag, f"{flag}.on")], "body", scalars, list(outputs))
    return node("Loop", [count, ""], result, body=body)


def test_each_trip_of_nested_loops_draws_anew(tmp_path):
    nest = looped(looped(node("RandomUniform", "", "r", shape=[4096]), "count", "rows"), "count", "y")
    y = draw(imported(make_model([nest], {}, weights={"count": np.array(3)}), tmp_path), {})["y"]
    assert y.shape == (3, 3, 4096)
    assert_unrelated(y.reshape(9, -1))


def test_a_long_loop_draws_on_the_device_what_a_short_one_does(tmp_path):
    """Only the short one is unrolled."""
    nest = looped(node("RandomUniform", "", "r", shape=[1024]), "count", "y")
    short, long = (make_model([nest], {}, weights={"count": np.array(count)}) for count in (3, 40))
    y = run_compiled(long, {}, tmp_path)["y"]
    np.testing.assert_array_equal(y[:3], draw(imported(short, tmp_path), {})["y"])
    assert_unrelated(y)


def test_each_call_of_a_function_draws_anew(tmp_path):
    model = make_model([node("Noise", "x", name, domain="own") for name in "yz"], X, ["y", "z"])
    body = [node("RandomUniformLike", "a", "b")]
    model.functions.append(helper.make_function("own", "Noise", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    results = draw(imported(model, tmp_path), X)
    assert_unrelated([results["y"], results["z"]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("RandomUniform", "", {"shape": [2, -1]}, "negative extent"),
        ("RandomUniform", "", {"shape": [2], "dtype": TensorProto.INT32}, "cannot be of type int32"),
        ("RandomUniformLike", "x", {"low": 2.0}, "'low' of 2 is above its 'high' of 1"),
        ("RandomUniformLike", "x", {"low": -3e38, "high": 3e38}, "too wide for float32"),
        ("RandomNormalLike", "yes", {}, "cannot be of type bool"),
        ("Multinomial", "one", {}, "must be a matrix"),
        ("Multinomial", "x", {"sample_size": 0}, "must be positive"),
        ("Multinomial", "x", {"dtype": TensorProto.FLOAT}, "cannot be of type float32"),
        ("Dropout", "x one yes", {}, "below 1, not 1"),
    ],
)
def test_refusals(op_type, inputs, attributes, message, tmp_path):
    feeds, weights = {"x": np.zeros((2, 3), np.float32)}, {"one": np.float32(1), "yes": np.True_}
    with pytest.raises(CompileError, match=message):
        imported(make_model([node(op_type, inputs, "y", **attributes)], feeds, weights=weights), tmp_path)


def every_operator():
    given = {"RandomUniformLike": "x", "RandomNormalLike": "x", "Bernoulli": "x", "Dropout": "x ratio yes"}
    nodes = [node(op_type, inputs, op_type) for op_type, inputs in given.items()]
    nodes += [node("Multinomial", "x", "Multinomial", sample_size=5), node("RandomNormal", "", "fixed", shape=[3])]
    weights = {"ratio": np.float32(0.4), "yes": np.True_}
    model = make_model(nodes, {"x": np.zeros((1, 1), np.float32)}, [x.output[0] for x in nodes], weights, batch="n")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "m"
    return model


@pytest.mark.parametrize("target", TARGETS)
def test_the_device_draws_what_the_interpreter_does(target, tmp_path):
    seed, dim = 5 + (3 << 32), {"n": range(1, 9), "m": range(1, 71)}
    with nncompiler.load(compile_model(every_operator(), tmp_path, dim=dim, target=target)) as model:
        state = model.new_state(seed=seed)
        for calls, shape in enumerate([(8, 70), (1, 1), (3, 17), (3, 17)]):
            feeds = {"x": np.random.default_rng(0).random(shape, np.float32)}
            graph = imported(every_operator(), tmp_path, {"x": shape})
            for given, key in (state, (seed, calls)), (None, (0, 0)):
                expected = draw(graph, feeds, *key)
                del expected[KEY]
                assert_outputs_close(model.run(feeds, state=given), expected)


def test_the_check_draws_the_same_on_both_sides(tmp_path):
    with nncompiler.load(compile_model(every_operator(), tmp_path, shape={"x": [4, 33]}, check=True)) as model:
        assert [spec.name for spec in model.inputs] == ["x"]
        assert KEY not in [spec.name for spec in model.outputs]


def test_the_backend_draws_anew_in_each_run():
    prepared = onnx_backend.prepare(two_draws())
    assert_unrelated([y for _ in range(2) for y in prepared.run(X)[:2]])


def test_the_backend_refuses_an_argument_that_is_drawn():
    nodes = [node("Multinomial", "x", "drawn", dtype=TensorProto.INT64), node("Reshape", "drawn one", "axes")]
    feeds = {"x": np.zeros((1, 2), np.float32)}
    model = make_model([*nodes, node("Unsqueeze", "x axes", "y")], feeds, weights={"one": np.array([1])})
    with pytest.raises(CompileError, match="depends on a random number"):
        onnx_backend.run_model(model, feeds)
