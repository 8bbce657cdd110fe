"""ONNX's backend interface."""

import numpy as np
import pytest

from nncompiler import CompileError, InputError, onnx_backend
from tests.frontends.onnx_cases import i64
from tests.onnx_models import assert_close, make_model, node

X = np.float32([[1, -2, 3], [-4, 5, -6]])


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each compile that succeeds."""
    done, compile = [], onnx_backend.compile
    monkeypatch.setattr(onnx_backend, "compile", lambda *args, **options: done.append(compile(*args, **options)))
    return done


def test_only_what_decides_a_shape_is_compiled_in(compiles):
    nodes = [node("Gather", "x at", "rows"), node("Reshape", "rows to", "y")]
    prepared = onnx_backend.prepare(make_model(nodes, {"x": X, "at": i64(0, 0), "to": i64(3, 2)}))
    assert not compiles
    for x, at, to, count in [
        (X, [1, 0], [3, 2], 1),
        (-X, [1, 1], [3, 2], 1),
        (X, [0, 1], [1, 6], 2),
        (X, [0, 0], [3, 2], 2),
    ]:
        assert_close(prepared.run([x, i64(*at), i64(*to)]).y, x[at].reshape(to))
        assert len(compiles) == count
    assert prepared.specialised == {"to"}


def test_each_shape_of_an_open_input_is_served():
    prepared = onnx_backend.prepare(make_model([node("Neg", "x", "y")], {"x": X}, batch="n"))
    assert_close(prepared.run(X)[0], -X)
    assert_close(prepared.run({"x": X[:1]})["y"], -X[:1])


def test_an_input_with_a_default_may_be_fed():
    model = make_model([node("Add", "x b", "y")], {"x": X, "b": X}, weights={"b": X})
    assert_close(onnx_backend.run_model(model, [X])[0], X + X)
    assert_close(onnx_backend.run_model(model, {"x": X, "b": X * X})[0], X + X * X)


def test_one_node():
    (y,) = onnx_backend.run_node(node("Clip", ["x", "", "top"], "y"), [X, np.float32(2)], opset_version=13)
    assert_close(y, np.minimum(X, 2))


def test_a_data_dependent_rank_is_refused_and_not_computed_on_the_host():
    model = make_model([node("NonZero", "x", "found"), node("Squeeze", "found", "y")], {"x": X})
    with pytest.raises(CompileError, match="run-time data"):
        onnx_backend.run_model(model, [X])


@pytest.mark.parametrize("inputs", [[], [X, X], {"z": X}, [X.T], [X[0]], [X.astype(np.float64)]])
def test_inputs_that_do_not_fit(inputs):
    with pytest.raises(InputError, match="'x'"):
        onnx_backend.run_model(make_model([node("Neg", "x", "y")], {"x": X}), inputs)


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("no such device")
