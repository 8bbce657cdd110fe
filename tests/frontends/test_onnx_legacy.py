"""Models from before opset 7. onnxruntime runs few of them, so NumPy or a modern twin gives the expected values."""

import numpy as np
import pytest
from onnx import helper

from nncompiler import CompileError
from nncompiler.frontends.onnx.operators import legacy
from tests.frontends.onnx_cases import f32, i64, node_case
from tests.onnx_models import assert_close, assert_outputs_close, run_interpreter, save

_random = np.random.default_rng(6)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def old(op_type, *operands, opset=6, **attributes):
    return node_case(op_type, *operands, opset=opset, **attributes)


def modern(op_type, *operands, **attributes):
    return node_case(op_type, *operands, opset=11, **attributes).expected()["y"]


X, C = normal(2, 3, 3, 3), normal(3)  # Equal extents, so that the wrong axis would fit too.
BY_CHANNEL, NORM = C[:, None, None], (*normal(3, 3), np.abs(C))
WINDOW = {"kernel_shape": [2, 2], "pads": [1, 0, 1, 1]}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}
BINARY |= {"Less": np.less, "Greater": np.greater}
LOGICAL = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Equal": np.equal}
CELLS = {name: (X[0], normal(1, 2 * n, 3), normal(1, 2 * n, 2)) for name, n in (("RNN", 1), ("GRU", 3), ("LSTM", 4))}

CASES = {
    **{name: (old(name, abs(X), C, broadcast=1, axis=1), f(abs(X), BY_CHANNEL)) for name, f in BINARY.items()},
    **{name: (old(name, X > 0, C > 0, broadcast=1, axis=1), f(X > 0, BY_CHANNEL > 0)) for name, f in LOGICAL.items()},
    **{
        name: (
            old(name, *operands, hidden_size=2, output_sequence=1, outputs="y h", opset=1),
            modern(name, *operands, hidden_size=2),
        )
        for name, operands in CELLS.items()
    },
    "add_last_axes": (old("Add", X, X[0, 0], broadcast=1), X + X[0, 0]),
    "add_first_axes": (old("Add", X, X[:, :, 0, 0], broadcast=1, axis=0), X + X[:, :, :1, :1]),
    "add_one_element": (old("Add", X, f32([2]), broadcast=1, axis=3), X + 2),
    "add_in_place": (old("Add", X, X, consumed_inputs=[0, 0], opset=1), X + X),
    "average_pool": (old("AveragePool", X, **WINDOW), modern("AveragePool", X, **WINDOW)),
    "batch_norm": (old("BatchNormalization", X, *NORM, is_test=1), modern("BatchNormalization", X, *NORM)),
    "batch_norm_in_place": (
        old("BatchNormalization", X, *NORM, is_test=1, consumed_inputs=[0, 0, 0, 1, 1], opset=1),
        modern("BatchNormalization", X, *NORM),
    ),
    "cast": (old("Cast", X * 9, to="INT32", opset=5), (X * 9).astype(np.int32)),
    "clip": (old("Clip", X, max=0.5, opset=1), np.minimum(X, 0.5)),
    "concat": (old("Concat", X, -X, opset=3), np.concatenate([X, -X], 1)),
    "dropout": (old("Dropout", X, is_test=1, ratio=0.3), X),
    "gemm": (old("Gemm", X[0, 0], X[0, 1], C, broadcast=1, transB=1), X[0, 0] @ X[0, 1].T + C),
    "lp_pool": (old("LpPool", X, p=3.0, opset=1, **WINDOW), modern("LpPool", X, p=3, **WINDOW)),
    "pad": (
        old("Pad", X[0, 0], paddings=[0, 1, 2, 0], mode="edge", opset=1),
        np.pad(X[0, 0], [(0, 2), (1, 0)], "edge"),
    ),
    "prelu": (old("PRelu", X, C), np.where(X < 0, X * BY_CHANNEL, X)),
    "prelu_shared": (old("PRelu", X, f32(0.25)), np.where(X < 0, X / 4, X)),
    "reshape": (old("Reshape", X, shape=[0, -1], opset=4), X.reshape(2, 27)),
    "split": (old("Split", X, outputs="y z", opset=1), X[:1]),
    "split_by_input": (old("Split", X, f32(2, 1), axis=1, outputs="y z", opset=1), X[:, :2]),
    "tile": (old("Tile", X, np.float32(2), np.float32(1), opset=5), np.tile(X, (1, 2, 1, 1))),
    "upsample": (old("Upsample", X, height_scale=2.0, width_scale=3.0), X.repeat(2, 2).repeat(3, 3)),
    "upsample_bilinear": (
        old("Upsample", X, height_scale=2.0, width_scale=1.5, mode="bilinear"),
        node_case("Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7).expected()["y"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case, expected = CASES[name]
    assert_close(run_interpreter(save(case.model, tmp_path), case.feeds)["y"], expected)


def test_every_form_has_a_case():
    assert {case.model.graph.node[0].op_type for case, _ in CASES.values()} >= set(legacy.OPERATORS)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (old("Add", X, C), "'broadcast' is not set"),
        (old("Add", C, X, broadcast=1), "does not broadcast"),
        (old("Add", X, X[0], broadcast=1, axis=2), "does not fit 2x3x3x3 at axis 2"),
        (old("Add", i64(1), f32(1)), "different types"),
        (old("BatchNormalization", X, *NORM), "must set 'is_test'"),
        (old("Dropout", X), "must set 'is_test'"),
        (old("Cast", X, to="REAL", opset=5), "type 'REAL'"),
        (old("Reshape", X, opset=4), "attribute 'shape' is missing"),
        (
            old("Tile", X, np.float32(2), np.float32(1), fed=2, opset=5),
            "repeat count of 'Tile y' depends on the values",
        ),
    ],
)
def test_refusal(case, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        run_interpreter(save(case.model, tmp_path), case.feeds)


@pytest.mark.parametrize(("first", "domain", "last"), [(11, "", 13), (13, "", 11), (13, "ai.onnx", 11)])
def test_an_opset_that_is_listed_twice(first, domain, last, tmp_path):
    """Softmax changed its meaning between the two."""
    case = node_case("Softmax", X, axis=1, opset=first)
    case.model.opset_import.append(helper.make_opsetid(domain, last))
    assert_outputs_close(run_interpreter(save(case.model, tmp_path), case.feeds), case.expected())
