"""Whole networks as quantisers write them: every product is an integer one, and only bytes lie between the layers."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir import Precision
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import Contraction, IntegerProduct
from nncompiler.ir.types import BYTES
from nncompiler.passes.joins import concat_in_place
from nncompiler.schedule.lowering import form_groups
from nncompiler.targets import find_target
from tests.kernels.contractions import normal
from tests.kernels.quantised import run_quantised
from tests.onnx_models import assert_outputs_close, save
from tests.passes.quantised_models import Net

U8, S8, I64 = np.uint8, np.int8, np.int64


def network(n, activation=lambda x: x, weights=lambda w: w):
    """`activation` and `weights` mark where a model that was trained quantised has its QDQ pairs."""

    def conv(x, channels, filters, size=3, **attributes):
        w = normal(n.random, filters, channels // attributes.get("group", 1), size, size)
        w /= np.float32(np.sqrt(w[0].size))
        return n("Conv", x, weights(w), normal(n.random, filters), **{"pads": [size // 2] * 4, **attributes})

    a = activation
    stem = a(n("MaxPool", n("Relu", conv(a(n.floats(1, 3, 32, 32)), 3, 16)), kernel_shape=[2, 2], strides=[2, 2]))
    x = a(conv(stem, 16, 16, 1))
    x = a(n("Mul", x, a(n("Sigmoid", x))))
    x = a(n("Clip", conv(a(n("Pad", x, I64([0, 0, 0, 0, 0, 0, 2, 2]))), 16, 16, group=16, pads=[0] * 4), 0.0, 6.0))
    x = a(n("Relu", n("Add", a(conv(x, 16, 16, 1)), stem)))
    small = a(n("LeakyRelu", conv(a(n("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])), 16, 8)))
    x = a(n("Concat", x, a(n("Resize", small, "", np.float32([1, 1, 2, 2]))), axis=1))
    x = a(n("Flatten", a(n("GlobalAveragePool", a(n("Relu", conv(x, 24, 32)))))))
    x = a(n("Relu", n("Gemm", x, weights(normal(n.random, 24, 32)), normal(n.random, 24), transB=1)))
    x = a(n("Reshape", x, I64([1, 24, 1, 1])))
    return n.model(conv(x, 24, 10, 1))


def by_onnxruntime(form, activations):
    def write(folder):
        class Samples(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        model, feeds = network(n := Net()), iter([n.feeds])
        quantization.quantize_static(
            save(onnx.shape_inference.infer_shapes(model), folder),
            folder / "quantised.onnx",
            Samples(),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType[activations],
        )
        return folder / "quantised.onnx"

    return write


def as_trained(zero, weight_zero):
    def write(folder):
        def weights(w):
            scales = abs(w).reshape(len(w), -1).max(1) / np.float32(127)
            return n.qdq(w, scales, np.full(len(w), weight_zero), axis=0)

        n = Net()
        return save(network(n, lambda x: n.qdq(x, float(n.random.uniform(0.03, 0.05)), zero), weights), folder)

    return write


STYLES = {
    "onnxruntime QDQ": by_onnxruntime("QDQ", "QInt8"),
    "onnxruntime QOperator": by_onnxruntime("QOperator", "QUInt8"),
    "PyTorch": as_trained(U8(61), S8(0)),
    "TensorRT": as_trained(S8(0), S8(0)),
    "TFLite": as_trained(S8(-128), S8(0)),
}


@pytest.mark.parametrize("style", STYLES)
def test_only_bytes_are_stored(style, tmp_path):
    path, feeds = STYLES[style](tmp_path), {"x0": normal(np.random.default_rng(1), 1, 3, 32, 32)}
    graph = concat_in_place(simplify(open_model(path).build({"x0": (1, 3, 32, 32)}), fuse=True), fuse=True)
    assert_outputs_close(interpret(graph, feeds), run_quantised(onnx.load(path), feeds))
    assert [isinstance(x.op, IntegerProduct) for x in graph.nodes if isinstance(x.op, Contraction)] == [True] * 8
    *inner, _ = form_groups(graph, target=find_target("cpu-avx2", None), precision=Precision.FP32, fuse=True).groups
    assert len(inner) <= 16
    assert all(group.root.dtype in BYTES for group in inner)
