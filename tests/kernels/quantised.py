"""Random quantised convolutions and matrix products, in each form that ONNX has for them, with their results."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime

from tests.kernels.contractions import CHANNELS, normal, random_geometry
from tests.onnx_models import assert_close, make_model, node

FORMS = ("integer", "operator", "qdq")  # ConvInteger, QLinearConv, and Conv between DequantizeLinear and QuantizeLinear


def run_quantised(model, feeds, *, signed=False):
    """The outputs by name from onnxruntime, with QDQ layers in floats, and x86 kernels whose sums do not saturate.

    Those are not needed for `signed` activations, and do not take them.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.x64quantprecision", "0" if signed else "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    rewrites = ["ReluQuantRewrite", "ClipQuantRewrite", "DoubleQDQPairsRemover"]  # These change results.
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], disabled_optimizers=rewrites
    )
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_within_a_step(actual, expected, *, name="output"):
    """A value that lies on the edge between two levels may take either, but few do."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    steps = abs(actual.astype(int) - expected)
    assert steps.max(initial=0) <= 1, f"{name} is off by {steps.max()} steps"
    assert steps.sum() <= 1 + steps.size // 500, f"{name} differs in {steps.sum()} of {steps.size} elements"


@dataclass(frozen=True)
class Layer:
    """A model with the one output "y", its inputs, and what an independent implementation makes of them."""

    model: onnx.ModelProto
    feeds: dict
    expected: np.ndarray
    is_exact: bool

    def check(self, outputs):
        (assert_close if self.is_exact else assert_within_a_step)(outputs["y"], self.expected)


@dataclass(frozen=True)
class Product:
    """A "Conv" or a "MatMul" with no values yet."""

    op: str
    x: tuple
    w: tuple
    attributes: dict = field(default_factory=dict)

    @property
    def channels(self):
        return self.w[0 if self.op == "Conv" else -1]

    def by_filter(self, values):
        """One value, or one for each channel, to broadcast against the weights."""
        return values.reshape(-1, *[1] * (len(self.w) - 1)) if self.op == "Conv" else values

    def by_channel(self, values):
        """The same, against the result."""
        return values.reshape(-1, *[1] * (len(self.w) - 2)) if self.op == "Conv" else values

    def sums(self, x, w, x_zero, w_zero):
        """By NumPy, in doubles, which hold them exactly."""
        x, w = x.astype(float) - x_zero, w.astype(float) - self.by_filter(w_zero)
        return (_convolve(x, w, **self.attributes) if self.op == "Conv" else x @ w).astype(np.int32)


def _convolve(x, w, group=1, strides=None, dilations=None, pads=None):
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in [*strides, *dilations]))]
    summed = [1, *range(2 + rank, windows.ndim)], range(1, w.ndim)
    parts = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(*part, summed) for part in parts], -1), -1, 1)


def levels(random, dtype, *shape):
    """Over the whole range of the type."""
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def _zero(random, dtype, *shape):
    """The middle of the range, its lowest level, or any."""
    lowest = np.iinfo(dtype).min
    kinds = np.full(shape, lowest + 128, dtype), np.full(shape, lowest, dtype), levels(random, dtype, *shape)
    return kinds[random.integers(3)]


def _scale(random, *shape):
    return np.asarray(random.uniform(0.01, 0.03, shape), np.float32)


def _fitted(random, values, dtype):
    """A scale and a zero point that spread the values over the levels, and saturate a few."""
    zero = np.iinfo(dtype).min + random.choice([0, 128, random.integers(64, 192)])
    return {"ys": np.float32(max(abs(values).max(), 1e-3) / 150), "yz": np.array(zero, dtype)}


def _operands(random, product, form):
    """onnxruntime's operators take no unsigned weights with signed inputs, and one zero point for all filters."""
    x_type = random.choice(["uint8", "int8"])
    w_type = "int8" if form == "operator" and x_type == "int8" else random.choice(["int8", "int8", "uint8"])
    each = (product.channels,) if random.random() < 0.6 and (product.op == "Conv" or len(product.w) == 2) else ()
    w_zero = _zero(random, w_type, *each) if random.random() < 0.5 else np.full(each, 128 * (w_type == "uint8"), w_type)
    if form == "operator" and product.op == "Conv":
        w_zero = np.full_like(w_zero, w_zero.flat[0])
    return {
        "x": levels(random, x_type, *product.x),
        "xs": _scale(random),
        "xz": _zero(random, x_type),
        "w": levels(random, w_type, *product.w),
        "ws": _scale(random, *each),
        "wz": w_zero,
    }


def _operator_nodes(random, product, values, sums):
    inputs = "a xs xz w ws wz ys yz"
    if product.op == "Conv" and random.random() < 0.7:
        values["b"], inputs = random.integers(-9000, 9000, product.channels, np.int32), inputs + " b"
    values |= _fitted(random, sums * values["xs"] * product.by_channel(values["ws"]), values["x"].dtype)
    return [node(f"QLinear{product.op}", inputs, "f", **product.attributes)]


def _qdq_nodes(random, product, values, sums):
    """With a bias of floats or of int32, and perhaps a residual and an activation."""
    is_conv, step = product.op == "Conv", values["xs"] * values["ws"]
    nodes = [
        node("DequantizeLinear", "a xs xz", "xr"),
        node("DequantizeLinear", "w ws wz", "wr", axis=0 if is_conv else -1),
    ]
    if random.random() < 0.6:
        values |= {"bq": random.integers(-9000, 9000, product.channels, np.int32), "bs": step}
        nodes.append(node("DequantizeLinear", "bq bs", "b", axis=0))
    else:
        values["b"] = normal(random, product.channels)
    nodes.append(node(product.op, "xr wr b" if is_conv else "xr wr", "c", **product.attributes))
    nodes.append(node("Identity", "c", "d") if is_conv else node("Add", "c b", "d"))
    values |= _fitted(random, sums * product.by_channel(step), random.choice(["uint8", "int8"]))
    if random.random() < 0.5:
        dtype = values["x"].dtype
        values |= {"r": levels(random, dtype, *sums.shape), "rs": values["ys"] * _scale(random) * 20}
        values["rz"] = _zero(random, dtype)
        nodes += [node("DequantizeLinear", "r rs rz", "rr"), node("Add", "d rr", "e")]
    activation = random.choice(["Identity", "Relu", "Clip", "LeakyRelu"])
    bounds = {"least": np.float32(0), "most": values["ys"] * np.float32(60.3)} if activation == "Clip" else {}
    values |= bounds
    return [*nodes, node(activation, [nodes[-1].output[0], *bounds], "g"), node("QuantizeLinear", "g ys yz", "f")]


def layer(random, product, form=None, **given):
    """`product` in one of the FORMS. Its input and its result are sometimes channels-last, as between two layers.

    `given` fixes any of the operands x and w, their scales xs and ws, and their zero points xz and wz.
    """
    form = form or random.choice(FORMS)
    values = _operands(random, product, form) | given
    sums = product.sums(*(values[name] for name in ("x", "w", "xz", "wz")))
    if form == "integer":
        nodes = [node(f"{product.op}Integer", "a w xz wz", "f", **product.attributes)]
    else:
        nodes = (_operator_nodes if form == "operator" else _qdq_nodes)(random, product, values, sums)
    first, last = (
        [0, *range(2, rank), 1] if product.op == "Conv" and random.random() < 0.7 else list(range(rank))
        for rank in (len(product.x), sums.ndim)
    )
    nodes = [
        node("Transpose", "x", "a", perm=np.argsort(first).tolist()),
        *nodes,
        node("Transpose", "f", "y", perm=last),
    ]
    values["x"] = np.ascontiguousarray(values["x"].transpose(first))
    feeds = {name: values.pop(name) for name in ("x", "r") if name in values}
    weights = {name: value for name, value in values.items() if any(name in each.input for each in nodes)}
    model, is_signed = make_model(nodes, feeds, weights=weights), feeds["x"].dtype == np.int8
    expected = sums.transpose(last) if form == "integer" else run_quantised(model, feeds, signed=is_signed)["y"]
    return Layer(model, feeds, expected, is_exact=form != "qdq")


def random_conv(random, form=None, *, depthwise=False):
    kernel, pixels, window, (groups, depth, width) = random_geometry(random, depthwise, [*CHANNELS, 64, 128])
    attributes = {name: values.tolist() for name, values in window.items()}
    x, w = (random.integers(1, 4), groups * depth, *pixels), (groups * width, depth, *kernel)
    return layer(random, Product("Conv", x, w, attributes | {"group": int(groups)}), form)


def random_matmul(random, form=None):
    m, n = random.choice([1, 1, 2, 7, 33, 130]), random.choice([*CHANNELS, 200])
    k = random.choice([1, 3, 16, 50, 128, 300])
    left, right = [((), ()), ((3,), ()), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))][random.integers(5)]
    return layer(random, Product("MatMul", (*left, m, k), (*right, k, n)), form)
