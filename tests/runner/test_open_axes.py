"""Outputs whose shapes depend on the data come back trimmed, by every way of running a bundle."""

import numpy as np
import pyopencl.array as cl_array
import pytest

import nncompiler
from nncompiler import onnx_backend
from nncompiler.cli import nnrun
from tests.compiled import compile_model, hopper_target
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.runner.harness import CModel, tensors

NAMES = ("where", "doubled", "rows")


def feeds_with(count):
    x = np.zeros(12, np.float32)
    x[np.random.default_rng(count).permutation(12)[:count]] = np.arange(1, count + 1)
    return {"x": x.reshape(4, 3)}


NODES = [
    node("NonZero", "x", "where"),
    node("Add", "x x", "doubled"),
    node("Gather", "where first", "numbers"),
    node("Gather", "x numbers", "rows"),
]
MODEL = make_model(NODES, feeds_with(0), NAMES, {"first": np.int64(0)})


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return compile_model(MODEL, tmp_path_factory.mktemp("open"), check=True)


def assert_right(outputs, feeds):
    assert_outputs_close(dict(zip(NAMES, outputs, strict=True)), run_onnxruntime(MODEL, feeds))


def test_a_check_leaves_the_counters_of_a_chain_alone(tmp_path):
    bundle = compile_model(MODEL, tmp_path, target=hopper_target(tmp_path, chain_groups=4), check=True)
    assert list(bundle.glob("kernels/*_chain.cl"))


@pytest.mark.parametrize("count", [0, 5, 12])
def test_both_runners_trim(run, bundle, count):
    assert_right(run(bundle, feeds_with(count)), feeds_with(count))


def test_device_arrays_come_back_trimmed(bundle):
    with nncompiler.load(bundle) as model:
        assert [spec.shape for spec in model.outputs] == [(2, None), (4, 3), (None, 3)]
        results = {count: model(cl_array.to_device(model.queue, feeds_with(count)["x"])) for count in (7, 0, 3)}
        for count, outputs in results.items():
            assert_right([array.get() for array in outputs], feeds_with(count))


@pytest.mark.parametrize("function", ["run", "enqueue"])
def test_c_sets_the_shapes_and_writes_no_padding(bundle, library, function):
    with nncompiler.load(bundle) as python, CModel(library, bundle, python.queue) as model:
        x = feeds_with(5)["x"]
        arrays = [x, np.full((2, 12), 77), np.full((4, 3), 77, np.float32), np.full((12, 3), 77, np.float32)]
        described = tensors(arrays[1:])
        model.call("describe_outputs", tensors([x]), described)
        assert [(tensor.shape, tensor.size) for tensor in described] == [(a.shape, a.nbytes) for a in arrays[1:]]
        if function == "enqueue":
            arrays = [cl_array.to_device(python.queue, array) for array in arrays]
        outputs = tensors(arrays[1:])
        for _ in range(2):
            model.call(function, tensors(arrays[:1]), outputs)
        wholes = [(array.get() if function == "enqueue" else array).ravel() for array in arrays[1:]]
        parts = [np.split(whole, [np.prod(tensor.shape)]) for whole, tensor in zip(wholes, outputs, strict=True)]
        assert_right([used.reshape(tensor.shape) for (used, _), tensor in zip(parts, outputs, strict=True)], {"x": x})
        assert all((rest == 77).all() for _, rest in parts)


def test_nnrun_and_the_backend(bundle, tmp_path):
    feeds = feeds_with(5)
    np.save(tmp_path / "x.npy", feeds["x"])
    assert nnrun.main([str(bundle), str(tmp_path / "x.npy"), "-o", str(tmp_path / "out.npz")]) == 0
    assert_right(np.load(tmp_path / "out.npz").values(), feeds)
    prepared = onnx_backend.prepare(MODEL)
    assert_right(prepared.run(feeds), feeds)
    assert not prepared.specialised
