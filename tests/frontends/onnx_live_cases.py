"""Cases that compute with their inputs' shapes, as exporters write for dimensions that are left open."""

from itertools import product

import numpy as np
from onnx import TensorProto, helper

from tests.frontends.onnx_cases import adder, f32, graph_case, i64, node_case
from tests.onnx_models import node

LIVE_CASES = {}

add = adder(LIVE_CASES, node_case)
_random = np.random.default_rng(14)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def add_graph(name, nodes, feeds, outputs="y", opset=19, **weights):
    """The nodes may read the shape of `x`, and its first extent as `n`, the float `f` and the vector `ns`."""
    start = [node("Shape", "x", "shape"), node("Gather", "shape zero", "n"), node("Gather", "shape first", "ns")]
    start.append(node("Cast", "n", "f", to=TensorProto.FLOAT))
    basics = {"zero": np.int64(0), "one": np.int64(1), "first": i64(0), "minus": i64(-1)}
    case = LIVE_CASES[name] = graph_case(start + nodes, feeds, outputs, basics | weights, opset=opset)
    case.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _ranges():
    x, steps = {"x": normal(5, 3)}, node("Range", "a b c", "y")
    for name, bounds in {"up": "zero n one", "down": "n one back", "from_the_end": "n last one"}.items():
        nodes = [node("Add", "n three", "last"), node("Range", bounds, "y")]
        add_graph(f"range_{name}", nodes, x, back=np.int64(-2), three=np.int64(3))
    for start, step in (0, 1), (0.5, 0.75), (9, -1.5):
        add_graph(
            f"range_{start}_{step}", [node("Identity", "f", "b"), steps], x, a=np.float32(start), c=np.float32(step)
        )
    nodes = [node("Range", "two last one", "at"), node("Add", "n two", "last"), node("Unsqueeze", "at first", "row")]
    add_graph(
        "position_table",
        [*nodes[1::-1], nodes[2], node("Gather", "table row", "y")],
        x,
        table=normal(9, 2),
        two=np.int64(2),
    )
    add_graph("last_row", [node("Sub", "n one", "at"), node("Gather", "x at", "y")], x)
    add_graph("one_hot_of_live_depth", [node("OneHot", "at n values", "y")], x, at=i64(0, 3, -1), values=f32(0, 1))
    add_graph("top_half", [node("Div", "ns two", "k"), node("TopK", "x k", "y at", axis=0)], x, "y at", two=i64(2))


def _shapes():
    x, pair = {"x": normal(5, 3)}, {"x": normal(4), "z": normal(4, 6)}
    for name, parts in {"rest_first": "minus ns", "rest_last": "ns minus", "swapped": "three ns"}.items():
        add_graph(
            f"reshape_{name}",
            [node("Concat", parts, "to", axis=0), node("Reshape", "x to", "y", allowzero=1)],
            x,
            three=i64(3),
        )
    nodes = [node("Sub", "ns two", "k"), node("Concat", "k six", "to", axis=0), node("Reshape", "z to", "y")]
    add_graph("reshape_by_zero_or_minus_one", nodes, pair | {"x": normal(6)}, two=i64(2), six=i64(6))
    for step in (1, 2, -1, -2):
        nodes = [node("Sub", "ns five", "a"), node("Sub", "five ns", "b"), node("Slice", "z a b first step", "y")]
        add_graph(f"slice_between_extents_{step}", nodes, pair, five=i64(5), step=i64(step))
    nodes = [node("Neg", "ns", "start"), node("Slice", "z start end", "y")]
    add_graph("slice_the_last_few", nodes, pair, end=i64(2**63 - 1))
    nodes = [
        node("Sub", "ns two", "rest"),
        node("Concat", "two rest", "parts", axis=0),
        node("Split", "x parts", "a b"),
    ]
    add_graph("split_off_two", nodes, x, "a b", two=i64(2))
    for mode in ("constant", "edge", "reflect"):
        nodes = [node("Neg", "ns", "m"), node("Mod", "m four", "after"), node("Concat", "first after", "pads", axis=0)]
        add_graph(
            f"pad_to_a_multiple_{mode}",
            [*nodes, node("Pad", ["x", "pads", "", "first"], "y", mode=mode)],
            x,
            four=i64(4),
        )
    nodes = [
        node("Sub", "ns three", "k"),
        node("Concat", "k k", "pads", axis=0),
        node("Pad", ["z", "pads", "", "minus"], "y"),
    ]
    add_graph("pad_or_crop", nodes, pair, three=i64(3))
    add_graph(
        "tile_by_an_extent", [node("Concat", "ns two", "times", axis=0), node("Tile", "z times", "y")], pair, two=i64(2)
    )
    nodes = [
        node("Concat", "ns ns", "square", axis=0),
        node("ConstantOfShape", "square", "zeros"),
        node("Exp", "zeros", "ones"),
    ]
    add_graph("causal_mask", [*nodes, node("Trilu", "ones one", "y")], x)
    for rounding, factor in product(("Floor", "Ceil", "Round"), (0.7, 1 / 3, 2.5)):
        nodes = [node("Mul", "f by", "a"), node("Add", "a shift", "b"), node(rounding, "b", "c")]
        nodes += [node("Cast", "c", "count", to=TensorProto.INT64), node("Range", "zero count one", "y")]
        add_graph(f"length_by_{rounding}_{factor:.1f}", nodes, x, by=np.float32(factor), shift=np.float32(1))


def _resizes():
    x = {"x": normal(1, 2, 5, 4), "like": normal(1, 2, 7, 9)}
    sized = [node("Shape", "like", "sizes"), ["x", "", "", "sizes"]]
    transforms = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    forms = [
        {"mode": "linear"},
        {"mode": "cubic"},
        {"nearest_mode": "floor"},
        {"nearest_mode": "round_prefer_ceil"},
        {},
    ]
    for transform, form in product(transforms, forms):
        name, form = "_".join([transform, *form.values()]), form | {"coordinate_transformation_mode": transform}
        add_graph(f"resize_like_{name}", [sized[0], node("Resize", sized[1], "y", **form)], x)
        add(f"resize_whole_{name}", "Resize", x["x"], None, f32(1, 1, 2, 3), opset=19, **form)
    add_graph("resize_like_antialiased", [sized[0], node("Resize", sized[1], "y", mode="linear", antialias=1)], x)
    add_graph("grid_like", [sized[0], node("AffineGrid", "x sizes", "y")], x | {"x": normal(1, 2, 3)}, opset=20)


def _attention():
    """A decoder's step, whose mask has the total length."""
    past = {"past_k": normal(2, 2, 5, 16), "past_v": normal(2, 2, 5, 16)}
    new = {"x": normal(2, 3, 64), "k": normal(2, 3, 32), "v": normal(2, 3, 32)}
    names = ["x", "k", "v", "", "past_k", "past_v"]
    nodes = [node("Attention", names, "y keys values", q_num_heads=4, kv_num_heads=2, is_causal=1)]
    add_graph("attention_with_a_past", nodes, new | past, "y keys values", opset=23)
    nodes = [node("Shape", "past_k", "old"), node("Gather", "old two", "start"), node("Gather", "shape one", "count")]
    nodes += [
        node("Add", "start count", "end"),
        node("Range", "start end one", "at"),
        node("Unsqueeze", "at first", "row"),
    ]
    angles = {"cos": normal(20, 8), "sin": normal(20, 8), "two": np.int64(2)}
    single = {name: value[:1] for name, value in (new | past).items()}
    rotary = node("RotaryEmbedding", "x cos sin row", "y", num_heads=4)
    add_graph(
        "rotary_after_a_past", [*nodes, rotary], {"x": single["x"], "past_k": single["past_k"]}, opset=23, **angles
    )
    nodes += [node("Cast", "end", "total", to=TensorProto.INT32), node("Sub", "total ones", "lasts")]
    for name, options in {"plain": {}, "window": {"local_window_size": 2}}.items():
        names = "x k v past_k past_v lasts total cos sin"
        how = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, **options}
        grouped = node("GroupQueryAttention", names, "y keys values", **how)
        add_graph(f"grouped_attention_{name}", [*nodes, grouped], single, "y keys values", ones=np.int32([1]), **angles)
    names, how = ["x", "x", "x", "", "", "", "past_k", "past_v"], {"num_heads": 2, "unidirectional": 1}
    heads = node("MultiHeadAttention", names, "y keys values", domain="com.microsoft", **how)
    add_graph("heads_with_a_past", [heads], {"x": new["k"]} | past, "y keys values")


for _add_cases in (_ranges, _shapes, _resizes, _attention):
    _add_cases()
