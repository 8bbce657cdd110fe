"""A bundle serves any batch size only where that gives the numbers that the model would."""

import numpy as np
import pytest

import nncompiler
from tests.compiled import compile_model, manifest, run_bundle
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

WEIGHTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "many": np.int64([2000]),
    "flat": np.int64([1, -1]),
    "rows": np.int64([-1, 4]),
    "back": np.int64([-1, 3, 4]),
    "seven": np.int64([7]),
    "two": np.int64([2]),
    "all": np.int64([2**63 - 1]),
    "open": np.int64([-1]),
    "start": np.int64(0),
    "step": np.int64(1),
    "three": np.int64(3),
    "columns": np.int64([0, 1, 2]),
    "tail": np.int64([1, 4]),
    "token": np.float32([[[1, 2, 3, 4]]]),
    "w": np.arange(16, dtype=np.float32).reshape(4, 4),
}
SIZE = node("Shape", "x", "n", end=1)

RAMP = [SIZE, node("Squeeze", "n", "m"), node("Range", "start m step", "ramp")]


def negated_if(*nodes):
    """x, or -x if the nodes make `c` true."""
    return [*nodes, node("Neg", "x", "minus"), node("Where", "c minus x", "y")]


INDEPENDENT = {
    "rows picked by their numbers": [
        *(*RAMP, node("Unsqueeze", "ramp one", "r"), node("Mul", "r three", "a"), node("Add", "a columns", "i")),
        *(node("Reshape", "x rows", "b"), node("Gather", "b i", "y")),
    ],
    "pairs of row and column numbers": [
        *(*RAMP, node("Unsqueeze", "ramp one", "r"), node("Max", "r columns", "a"), node("Shape", "a", "s")),
        *(node("Expand", "r s", "b"), node("Unsqueeze", "b open", "i")),
        *(node("Expand", "columns s", "c"), node("Unsqueeze", "c open", "j")),
        *(node("Concat", "i j", "pairs", axis=-1), node("GatherND", "x pairs", "y")),
    ],
    "slices of every row": [SIZE, node("Slice", "x zero all zero", "a"), node("Slice", "a zero n zero", "y")],
    "a test that no batch size passes": negated_if(SIZE, node("Equal", "n open", "c")),
    "rows merged and split again": [
        node("Reshape", "x rows", "a"),
        node("MatMul", "a w", "b"),
        node("Reshape", "b back", "y"),
    ],
    "the batch moved inwards": [
        node("Transpose", "x", "a", perm=[1, 0, 2]),
        node("Softmax", "a", "b", axis=0),
        node("Transpose", "b", "y", perm=[1, 0, 2]),
    ],
    "a token for each row": [
        *(SIZE, node("Concat", "n tail", "s", axis=0)),
        *(node("Expand", "token s", "t"), node("Concat", "t x", "y", axis=1)),
    ],
}
DEPENDENT = {
    "a softmax over the batch": [node("Softmax", "x", "y", axis=0)],
    "the batch size as data": [SIZE, node("Cast", "n", "f", to=1), node("Div", "x f", "y")],
    "a batch of one written into a reshape": [node("Reshape", "x flat", "y")],
    "only the first rows": [node("Slice", "x zero many zero", "y")],
    "a squeeze that drops a batch of one": [node("Squeeze", "x", "y")],
    "a branch on one size": negated_if(SIZE, node("Equal", "n seven", "c")),
    "a branch on large sizes": negated_if(SIZE, node("Greater", "n many", "c")),
    "a branch on even sizes": negated_if(SIZE, node("Mod", "n two", "r"), node("Equal", "r zero", "c")),
    "a branch on the size of a part": negated_if(
        node("Slice", "x one all zero", "a"), node("Shape", "a", "s", end=1), node("Equal", "s seven", "c")
    ),
    "late rows picked twice": [*RAMP, node("Min", "ramp many", "i"), node("Gather", "x i", "y")],
    "a join along the batch": [node("Concat", "x x", "y", axis=0)],
}


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 3, 4), np.float32)}


def model_of(nodes, batch="n"):
    used = {name: value for name, value in WEIGHTS.items() if any(name in made.input for made in nodes)}
    return make_model(nodes, rows(1), weights=used, batch=batch)


@pytest.mark.parametrize(
    ("name", "declared"), [*((name, "n") for name in INDEPENDENT), *((name, None) for name in list(INDEPENDENT)[-3:])]
)
def test_independent_rows_run_at_any_batch_size(name, declared, tmp_path):
    bundle = compile_model(model_of(INDEPENDENT[name], declared), tmp_path, batch=4)
    for count in (1, 7):
        assert_outputs_close(run_bundle(bundle, rows(count)), run_onnxruntime(model_of(INDEPENDENT[name]), rows(count)))


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_run_only_at_the_compiled_sizes(name, tmp_path):
    model = model_of(DEPENDENT[name])
    bundle = compile_model(model, tmp_path, batch=[1, 2])
    for count in (1, 2):
        assert_outputs_close(run_bundle(bundle, rows(count)), run_onnxruntime(model, rows(count)))
    with pytest.raises(nncompiler.InputError, match="--shape x=3x3x4"):
        nncompiler.load(bundle).run(rows(3))


@pytest.mark.parametrize(("side", "planned"), [(8, [1, 6, 12]), (96, [1, 3])])
def test_a_cpu_takes_a_batch_in_portions_that_fit_its_cache(side, planned, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((13, 2, side, side), np.float32)}
    weights = {"w": random.standard_normal((4, 2, 3, 3), np.float32)}
    model = make_model([node("Conv", "x w", "y", pads=[1] * 4)], feeds, weights=weights, batch="n")
    target = "cpu-avx2,compute_units=1,shared_cache=1000000,cache=1000"
    bundle = compile_model(model, tmp_path, target=target, batch=[1, 6, 12], check=True)
    assert [plan["inputs"][0]["shape"][0] for plan in manifest(bundle)["plans"]] == planned
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
