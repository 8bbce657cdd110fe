"""Cases for operators that are made of primitives whose kernels other tests cover, so the interpreter is enough."""

from itertools import product

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.frontends.onnx_cases import BY_REFERENCE, adder, f32, graph_case, i64, node_case
from tests.onnx_models import Case, node

COMPOSITE_CASES: dict[str, Case] = {}

add, add_graph = adder(COMPOSITE_CASES, node_case), adder(COMPOSITE_CASES, graph_case)
_random = np.random.default_rng(6)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def indices(*shape, extent):
    return _random.integers(-extent, extent, shape)


def octets(*shape, dtype=np.uint8):
    return _random.integers(0, 256, shape).astype(dtype)


def subgraph(nodes, inputs, outputs, weights=None):
    """`inputs` and `outputs` are names separated by spaces, or else declared values."""
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, names.split())) if isinstance(names, str) else names
        for names in (inputs, outputs)
    )
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    return helper.make_graph(nodes, "body", inputs, outputs, initializers)


def loop_body(nodes, carried, outputs, weights=None):
    """It takes the counter `i`, the condition `go` and float tensors."""
    types = [("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, [])]
    types += [(name, TensorProto.FLOAT, None) for name in carried.split()]
    return subgraph(nodes, [helper.make_tensor_value_info(*type) for type in types], outputs, weights)


def function(name, nodes, inputs, outputs, attributes=(), **defaults):
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    defaults = [helper.make_attribute(*pair) for pair in defaults.items()]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, imports, attributes, defaults)


def with_functions(model, *functions):
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def referring(inner, **references):
    """A node in a function whose float attributes are those of the call."""
    for name, outer in references.items():
        inner.attribute.add(name=name, ref_attr_name=outer, type=helper.AttributeProto.FLOAT)
    return inner


def _gathers_and_scatters():
    x = normal(3, 4, 5)
    add("gather_elements_corner", "GatherElements", x, indices(2, 7, 3, extent=4), axis=1, fed=2, opset=11)
    add("gather_elements_int32", "GatherElements", x, indices(6, 4, 5, extent=3).astype(np.int32), axis=-3)
    add("gather_nd_slices", "GatherND", x, indices(2, 6, 2, extent=3), fed=2, opset=11)
    add("gather_nd_batched", "GatherND", x, indices(3, 2, 1, extent=4), batch_dims=1, fed=2, opset=12)
    add("gather_nd_one_element", "GatherND", x, i64(1, -2, 4), fed=2)

    distinct = np.argsort(normal(2, 4, 3), axis=1)[:, :3] - 4
    add("scatter_opset9", "Scatter", x, distinct + 4, normal(2, 3, 3), axis=1, fed=3, opset=9)
    add("scatter_elements_corner", "ScatterElements", x, distinct, normal(2, 3, 3), axis=-2, fed=3, opset=11)
    add("scatter_nd_rows", "ScatterND", x, i64(2, -1, 0, 1).reshape(2, 2), normal(2, 5), fed=3, opset=11)
    for how, reference in [
        *product(("add", "mul", "max", "min"), [{"opset": 18}]),
        ("mean", {"opset": 29, **BY_REFERENCE}),
    ]:
        options = {"reduction": how, "fed": 3, **reference}
        add(
            f"scatter_elements_{how}",
            "ScatterElements",
            x,
            indices(3, 4, 9, extent=5),
            normal(3, 4, 9),
            axis=2,
            **options,
        )
        whole, updates = ((values * 9).astype(np.int32) for values in (x, normal(4, 5, 5)))
        add(f"scatter_nd_{how}", "ScatterND", whole, indices(4, 5, 2, extent=3), updates, **options)
    for mode, starts in (("linear", i64(0, 2, 1)), ("circular", i64(3, 9, 1))):
        add(
            f"tensor_scatter_{mode}",
            "TensorScatter",
            x,
            normal(3, 2, 5),
            starts,
            mode=mode,
            fed=3,
            opset=24,
            **BY_REFERENCE,
        )


def _indexing():
    x = normal(3, 4, 5)
    add("top_k_opset1", "TopK", x.round(), outputs="y i", k=3, axis=1, opset=9)
    add("top_k_opset10", "TopK", x, i64(5), outputs="y i", opset=10)
    add("top_k_smallest", "TopK", (x * 2).astype(np.int64), i64(2), outputs="y i", axis=0, largest=0, opset=11)
    for exclusive, reverse in product((0, 1), repeat=2):
        flags = {"exclusive": exclusive, "reverse": reverse}
        add(f"cum_sum_{exclusive}{reverse}", "CumSum", x, np.int32(-2), opset=11, **flags)
    add("cum_prod", "CumProd", x, np.int64(2), exclusive=1, opset=26, **BY_REFERENCE)
    add("one_hot_opset9", "OneHot", i64(0, 3, 7, 2).reshape(2, 2), np.int64(4), f32(-1, 2), axis=1, opset=9)
    add("one_hot_floats", "OneHot", f32(-1, 2.5, -9), f32(4), f32(0, 1), opset=11)
    add("trilu_upper", "Trilu", x)
    add("trilu_fed_diagonal", "Trilu", x, np.array(-1), upper=0, fed=2)
    add("eye_like", "EyeLike", x[0], k=-1, dtype=TensorProto.INT64, opset=9)
    add("reverse_sequence", "ReverseSequence", x, i64(3, 1, 2, 3), fed=2, opset=10)
    add("reverse_sequence_by_row", "ReverseSequence", x, i64(4, 1, 2), batch_axis=0, time_axis=1, fed=2)
    add("compress", "Compress", x, np.array([False, True, True]), axis=1, opset=9)
    add("compress_flat", "Compress", x, normal(50) > 0)
    nodes = [node("NonZero", "mask", "at"), node("Gather", "x at", "y")]
    add_graph("non_zero_of_a_constant", nodes, {"x": x}, weights={"mask": np.eye(3, dtype=np.float32)[::-1]})
    for direction in ("LEFT", "RIGHT"):
        add(f"shift_{direction.lower()}", "BitShift", octets(4, 8), np.arange(8, dtype=np.uint8), direction=direction)


def _einsums():
    shapes = {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
        "ij,jk,kl": [(2, 3), (3, 4), (4, 5)],
        "...ii->...i": [(2, 3, 3)],
        "iji": [(3, 2, 3)],
        "bA": [(2, 3)],
        "i,j->ji": [(2,), (3,)],
        "...ij,...jk": [(1, 4, 2, 3), (5, 1, 3, 2)],
        "abc, bd -> da": [(2, 3, 4), (3, 5)],
        "ij,ij->": [(2, 3), (2, 3)],
        "ij,ij->i": [(2, 1), (2, 3)],
        "a...b,b->...a": [(2, 3, 4, 5), (5,)],
        ",i": [(), (3,)],
    }
    for equation, operands in shapes.items():
        arrays = [normal(*shape) for shape in operands]
        reference = lambda _, feeds, equation=equation: {"y": np.asarray(np.einsum(equation, *feeds.values()))}  # noqa: E731
        add(f"einsum {equation}", "Einsum", *arrays, equation=equation, fed=len(arrays), reference=reference)


def _sampling():
    x, grid = normal(2, 3, 5, 6), normal(2, 4, 7, 2) * 1.5
    for mode, padding, corners in product(("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        add(f"grid_sample_{mode}_{padding}_{corners}", "GridSample", x, grid, fed=2, opset=20, **options)
    add("grid_sample_opset16", "GridSample", x, grid, fed=2, opset=16)
    add("grid_sample_3d", "GridSample", normal(1, 2, 3, 4, 1), normal(1, 2, 3, 2, 3), fed=2, opset=20)

    for size, corners in product([(1, 3, 4, 5), (2, 1, 1, 7), (1, 2, 3, 1, 4)], (0, 1)):
        theta = normal(size[0], len(size) - 2, len(size) - 1)
        add(f"affine_grid_{size}_{corners}", "AffineGrid", theta, i64(*size), align_corners=corners, opset=20)

    x, images = normal(2, 3, 12, 14), i64(1, 0, 1, 1, 0, 0)
    rois = f32(0, 0, 27, 23, 3.3, 5, 9, 6.1, -30, -9, 70, 50, 8, 8, 8.2, 8.1, 20, 15, 40, 31, 4, 2, 4, 2).reshape(6, 4)
    size = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "fed": 3}
    for ratio, opset in product((0, 2), (10, 16)):
        add(
            f"roi_align_ratio{ratio}_opset{opset}",
            "RoiAlign",
            x,
            rois,
            images,
            sampling_ratio=ratio,
            opset=opset,
            **size,
        )
    add("roi_align_max", "RoiAlign", x, rois, images, sampling_ratio=2, mode="max", **size)

    window = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    operands = normal(2, 4, 6, 5), normal(6, 2, 3, 2), normal(2, 24, 3, 4) * 2, normal(6), normal(2, 12, 3, 4)
    add("deform_conv", "DeformConv", *operands, group=2, offset_group=2, fed=5, opset=19, **window)
    add("col2im", "Col2Im", normal(2, 12, 12), i64(6, 5), i64(3, 2), opset=18, **window)
    # With one axis, onnxruntime mixes up the channels.
    add("col2im-gaps", "Col2Im", normal(1, 4, 4), i64(14), i64(2), opset=18, strides=[3], dilations=[2], **BY_REFERENCE)
    add("col2im-3d", "Col2Im", normal(1, 12, 18), i64(4, 5, 4), i64(2, 3, 2), opset=18, strides=[1, 1, 2])
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "p at", **window), node("MaxUnpool", "p at", "y", **window)]
    add_graph("max_unpool", nodes, {"x": x}, opset=9)


def _recurrences():
    def operands(gates, directions, *optional):
        shapes = {"bias": (directions, 8 * gates), "state": (directions, 3, 4), "peepholes": (directions, 12)}
        rest = [np.int32([5, 2, 4]) if name == "lengths" else name and normal(*shapes[name]) for name in optional]
        return normal(5, 3, 2), normal(directions, 4 * gates, 2), normal(directions, 4 * gates, 4), *rest

    for (op_type, gates, states), direction in product(
        [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)], ("forward", "reverse", "bidirectional")
    ):
        name, count = f"{op_type.lower()}_{direction}", 1 + (direction == "bidirectional")
        options = {"outputs": "y h c"[: 1 + 2 * states], "hidden_size": 4, "direction": direction}
        add(name, op_type, *operands(gates, count), opset=7, **options)
        full = operands(gates, count, "bias", "lengths", *["state"] * states)
        add(f"{name}_ragged", op_type, *full, fed=len(full), clip=1.5, **options)
    options = {"outputs": "y h", "hidden_size": 4}
    add("gru_linear_before_reset", "GRU", *operands(3, 1, "bias"), linear_before_reset=1, **options)
    add("lstm_peepholes", "LSTM", *operands(4, 1, "bias", None, "state", "state", "peepholes"), **options)
    add("lstm_coupled", "LSTM", *operands(4, 1, "bias"), input_forget=1, **options)
    chosen = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    add(
        "lstm_activations",
        "LSTM",
        *operands(4, 1),
        activations=["HardSigmoid", "Tanh", "LeakyRelu"],
        **chosen,
        **options,
    )
    add("lstm_batch_first", "LSTM", *operands(4, 1, "bias"), layout=1, **options, **BY_REFERENCE)


def _quantization():
    x, scale, zero = normal(2, 3, 8) * 9, np.float32(0.05), np.uint8(100)
    add("quantize_opset10", "QuantizeLinear", x, scale, zero, opset=10)
    add("quantize_ties_to_even", "QuantizeLinear", f32(-3, -1, 1, 3, 5), np.float32(2), np.int8(1))
    add("quantize_by_axis", "QuantizeLinear", x, f32(0.1, 0.2, 0.05), np.int8([0, -9, 9]), fed=3, opset=13)
    add("quantize_in_blocks", "QuantizeLinear", x, abs(normal(2, 3, 3)), axis=2, block_size=3, opset=21)
    add("dequantize_opset10", "DequantizeLinear", octets(2, 5), scale, zero, opset=10)
    add("dequantize_by_axis", "DequantizeLinear", octets(2, 5), f32(2, 3), octets(2), axis=0, fed=3, opset=13)
    add("dynamic_quantize", "DynamicQuantizeLinear", x, outputs="y scale zero", opset=11)

    add(
        "integer_matmul", "MatMulInteger", octets(2, 3, 700), octets(700, 4), np.array(zero), octets(4), fed=3, opset=10
    )
    extreme = np.full((2, 1001), 255, np.uint8)
    add("integer_matmul_beyond_float", "MatMulInteger", extreme, extreme.T, fed=2, **BY_REFERENCE)
    a, b, out = (octets(3, 9), scale, zero), (octets(9, 4), abs(normal(4)) / 50, octets(4)), (np.float32(0.7), zero)
    add("quantized_matmul", "QLinearMatMul", *a, *b, *out, opset=10)
    image, w, window = octets(2, 4, 5, 5), octets(6, 2, 3, 3), {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    add("integer_conv", "ConvInteger", image, w, zero, zero, **window)
    bias = np.int32(normal(6) * 999)
    add("quantized_conv", "QLinearConv", image, scale, zero, w, abs(normal(6)) / 50, zero, *out, bias, **window)


def _control():
    x = normal(2, 3)
    branches = {
        "then_branch": subgraph([node("Mul", "x two", "a")], "", "a", {"two": np.float32(2)}),
        "else_branch": subgraph([node("Sqrt", "x", "b")], "", "b"),
    }
    for taken in (True, False):
        choice = [node("If", "c", "y", **branches)]
        add_graph(f"if_fed_{taken}", choice, {"x": x, "c": np.array([taken])}, opset=11)
        add_graph(f"if_constant_{taken}", choice, {"x": x}, weights={"c": np.array(taken)}, opset=7)

    step = [node("Add", "total x", "more"), node("Less", "i last", "again"), node("Neg", "more", "seen")]
    body = loop_body(step, "total", "again more seen")
    constants = {"last": np.int64(2), "yes": np.array(True), "nine": np.int64(9), "two": np.int64(2)}
    for name, control in {"counted": ["two", "yes"], "cut_short": ["nine", "yes"], "while": ["", "yes"]}.items():
        add_graph(f"loop_{name}", [node("Loop", [*control, "x"], "y all", body=body)], {"x": x}, "y all", constants)
    inner = loop_body([node("Identity", "go", "on"), node("Mul", "v total", "w")], "v", "on w")
    outer = loop_body(
        [node("Identity", "go", "again"), node("Loop", "i yes x", "more", body=inner)], "total", "again more"
    )
    add_graph(
        "loop_in_loop",
        [node("Loop", "four yes x", "y", body=outer)],
        {"x": x},
        weights={**constants, "four": np.int64(4)},
    )

    body = subgraph(
        [node("Add", "total row", "more"), node("Mul", "more other", "seen")], "total row other", "more seen"
    )
    feeds = {"start": normal(3), "a": normal(3, 4), "b": normal(4, 3)}
    axes = {"scan_input_axes": [-1, 0], "scan_input_directions": [0, 1], "scan_output_axes": [1]}
    scan = node("Scan", "start a b", "y all", body=body, num_scan_inputs=2, scan_output_directions=[1], **axes)
    add_graph("scan", [scan], feeds, "y all")
    scan = node("Scan", ["", "x", "a", "b"], "y all", body=body, num_scan_inputs=2, directions=[1, 0])
    add_graph("scan_opset8", [scan], {"x": x, "a": normal(2, 4, 3), "b": normal(2, 4, 3)}, "y all", opset=8)


def _containers():
    nodes = [
        node("SplitToSequence", "x two", "parts", axis=1),
        node("SequenceAt", "parts back", "last"),
        node("SequenceErase", "parts", "fewer"),
        node("SequenceInsert", "fewer last back", "more"),
        node("ConcatFromSequence", "more", "y", axis=1),
        node("SequenceLength", "more", "n"),
        node("SequenceEmpty", "", "empty"),
        node("SequenceInsert", "empty x", "one"),
        node("ConcatFromSequence", "one", "a", axis=-1, new_axis=1),
        node("SequenceConstruct", "x y", "pair"),
        node("ConcatFromSequence", "pair", "b", axis=0),
    ]
    add_graph("sequences", nodes, {"x": normal(2, 5)}, "y n a b", {"two": np.int64(2), "back": np.int64(-1)})
    steps = [node("Mul", "item other", "a"), node("Add", "a whole", "b"), node("Sub", "item x", "c")]
    floats = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("item", "other", "whole", "b", "c")
    ]
    nodes = [
        node("SequenceConstruct", "p q", "items"),
        node("SequenceConstruct", "x q", "others"),
        node("SequenceMap", "items others x", "sums differences", body=subgraph(steps, floats[:3], floats[3:])),
        node("ConcatFromSequence", "sums", "y", axis=0),
        node("ConcatFromSequence", "differences", "z", axis=0),
    ]
    add_graph("sequence_map", nodes, {"p": normal(2, 3), "q": normal(4, 3), "x": normal(3)}, "y z")
    nodes = [
        node("Optional", "x", "some"),
        node("OptionalHasElement", "some", "has"),
        node("OptionalGetElement", "some", "y"),
    ]
    add_graph("optionals", nodes, {"x": normal(2)}, "y has", opset=15)


def _functions():
    q, k = normal(2, 4, 3, 8), normal(2, 2, 5, 8)
    add("attention_grouped", "Attention", q, k, normal(2, 2, 5, 6), normal(3, 5), softcap=2.0, fed=4, opset=23)
    add(
        "rotary_embedding",
        "RotaryEmbedding",
        q,
        normal(9, 4),
        normal(9, 4),
        i64(0, 8, 3, 1, 2, 2).reshape(2, 3),
        fed=4,
        opset=23,
    )
    add(
        "cross_entropy_opset12",
        "SoftmaxCrossEntropyLoss",
        normal(4, 3),
        i64(2, 0, 1, 1),
        f32(1, 2, 3),
        fed=2,
        opset=12,
        ignore_index=0,
    )

    leaky = [referring(node("LeakyRelu", "a", "b"), alpha="slope"), node("Clip", "b low", "c"), node("Neg", "c", "d")]
    outer = [referring(node("Leaky", "p q", "r unused", domain="local"), slope="steep"), node("Abs", "r", "s")]
    calls = [
        node("Leaky", "x", "plain negated", domain="local"),
        node("Leaky", "x floor", "clipped unused", domain="local", slope=2.0),
        node("Outer", "x floor", "nested", domain="local", steep=0.1),
    ]
    add_graph("local_functions", calls, {"x": normal(3, 4)}, "plain negated clipped nested", {"floor": np.float32(-1)})
    functions = function("Leaky", leaky, "a low", "c d", slope=0.5), function("Outer", outer, "p q", "s", ["steep"])
    with_functions(COMPOSITE_CASES["local_functions"].model, *functions)


def _selections():
    """test_onnx_bounded.py and kernels/test_selection.py go further."""
    add("suppression", "NonMaxSuppression", normal(2, 30, 4), normal(2, 3, 30), i64(9), f32(0.2), fed=2, opset=11)
    add("unique", "Unique", indices(4, 5, extent=4), outputs="y first inverse counts", opset=11)


def _signals():
    add("dft", "DFT", normal(2, 7, 3, 2), np.int64(9))
    add("dft_real", "DFT", normal(2, 3, 12, 1), np.int64(10), np.int64(-2), onesided=1, opset=20)
    for length in (8, 9):
        spectrum = normal(2, 5, 2), np.int64(length)
        add(f"dft_inverse_{length}", "DFT", *spectrum, onesided=1, inverse=1, opset=20, **BY_REFERENCE)
    add("dft_inverse_complex", "DFT", normal(2, 7, 3, 2), inverse=1)
    add("dft_inverse_real_padded", "DFT", normal(2, 5, 1), np.int64(8), inverse=1, opset=20)
    add("stft", "STFT", normal(2, 50, 1), np.int64(6), normal(16))
    add("stft_complex", "STFT", normal(1, 30, 2), np.int64(7), None, np.int64(8), onesided=0, **BY_REFERENCE)
    sizes = np.int64(20), np.int64(400), np.int64(16000), np.float32(20), np.float32(8000)
    add("mel_weights", "MelWeightMatrix", *sizes, fed=0)


for _add_cases in (
    *(_gathers_and_scatters, _indexing, _einsums, _sampling, _recurrences, _quantization),
    *(_control, _containers, _functions, _selections, _signals),
):
    _add_cases()
