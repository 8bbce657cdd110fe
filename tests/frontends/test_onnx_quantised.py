"""DynamicQuantizeLinear to the bit, and what the 8-bit operators refuse."""

import numpy as np
import pytest

from nncompiler import CompileError
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, run_interpreter, run_onnxruntime, save
from tests.passes.quantised_models import Net

F32, U8, S8 = np.float32, np.uint8, np.int8


@pytest.mark.parametrize("shape", [(), (1,), (50,), (3, 40, 7), (2, 3, 4, 4)])
@pytest.mark.parametrize("spread", [np.positive, np.abs, lambda x: -abs(x), np.zeros_like], ids=list("xpnz"))
def test_dynamic_quantisation(shape, spread, tmp_path):
    n = Net()
    model = n.model(n("DynamicQuantizeLinear", n.feed(spread(normal(n.random, *shape))), outputs=3))
    assert_outputs_close(run_interpreter(save(model, tmp_path), n.feeds), run_onnxruntime(model, n.feeds), tolerance=0)


def layer(n, op, **changes):
    x, w = ((1, 2, 3, 3), (4, 2, 1, 1)) if "Conv" in op else ((3, 2), (2, 4))
    given = {"x": n.bytes(*x), "xs": 0.1, "xz": U8(3), "w": np.ones(w, S8), "ws": 0.2, "wz": S8(0)}
    given |= {"ys": 0.3, "yz": U8(0), "b": np.zeros(4, np.int32), "real": n.floats(*x)} | changes
    names = {
        "QuantizeLinear": "real ys yz",
        "DequantizeLinear": "x xs xz",
        "QLinearConv": "x xs xz w ws wz ys yz b",
        "QLinearMatMul": "x xs xz w ws wz ys yz",
        "QLinearAdd": "x xs xz x xs xz ys yz",
        "QGemm": "x xs xz w ws wz b ys yz",
    }.get(op, "x w xz wz")
    return (n.contrib if op in ("QLinearAdd", "QGemm") else n)(op, *(given[name] for name in names.split()))


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        *[
            (op, {"ys": bad}, f"cannot quantise with a scale of {bad}")
            for op in ("QuantizeLinear", "QLinearConv", "QLinearMatMul", "QLinearAdd", "QGemm")
            for bad in (0.0, np.nan, -np.inf)
        ],
        ("QuantizeLinear", {"ys": F32([1, 0]), "yz": U8([0, 0])}, "a scale of 0"),
        ("QuantizeLinear", {"ys": F32([1, 2, 3])}, "does not fit axis 1"),
        ("QuantizeLinear", {"yz": np.int32(0)}, "int32"),
        ("DequantizeLinear", {"xz": S8(0)}, "zero point of type int8"),
        ("DequantizeLinear", {"xz": U8([1, 2, 3])}, "does not fit axis 1"),
        ("DequantizeLinear", {"xs": np.int32(1)}, "int32"),
        ("QLinearConv", {"xs": F32([1, 2])}, "one scale for its input, not 2"),
        ("QLinearConv", {"ys": F32([1, 2, 3, 4])}, "one scale for its result, not 4"),
        ("QLinearConv", {"yz": U8([])}, "one zero point for its result, not 0"),
        ("QLinearConv", {"ws": F32([1, 2, 3])}, "shape 3 does not fit"),
        ("QGemm", {"ws": np.int32(1)}, "a scale must be floating point"),
        ("QLinearConv", {"b": F32([1, 2, 3, 4])}, "cannot be of type float32"),
        ("QLinearMatMul", {"ws": F32([1, 2, 3])}, "does not broadcast"),
        ("QLinearMatMul", {"xs": U8(1)}, "cannot be of type uint8"),
        ("QLinearMatMul", {"wz": U8(0)}, "zero point of type uint8 does not fit int8"),
        ("QGemm", {"wz": S8([1, 2, 3])}, "does not broadcast"),
        ("ConvInteger", {"xz": U8([1, 2])}, "one zero point for its input, not 2"),
        ("QGemm", {"w": np.ones((2, 4), F32), "wz": 0.0}, "only 8-bit integers, not float32"),
    ],
)
def test_refusal(op, changes, message, tmp_path):
    n = Net()
    with pytest.raises(CompileError, match=f"{op}0.*{message}"):
        run_interpreter(save(n.model(layer(n, op, **changes)), tmp_path), n.feeds)
