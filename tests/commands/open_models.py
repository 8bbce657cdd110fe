"""Small models with open dimensions, in the manner of real exports."""

import numpy as np
from onnx import helper

from tests.onnx_models import make_model, node

F32, I64 = np.dtype(np.float32), np.dtype(np.int64)
HEADS, DEPTH, WORDS = 2, 4, 11
WIDTH = HEADS * DEPTH


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, I64)


def open_model(nodes, inputs, outputs=("y",), weights=None):
    """`inputs` maps names to shapes, in which an open extent is a name or None, or to a type and a shape."""
    model = make_model(nodes, {}, outputs, weights)
    for name, declared in inputs.items():
        dtype, shape = declared if isinstance(declared, tuple) else (F32, declared)
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
    return model


def tagger(batch="batch", length="seq"):
    """Each position is scaled by its mask, and told the mean of its row."""
    nodes = [
        node("MatMul", "x w", "dense", name="dense"),
        node("Unsqueeze", "mask last", "column"),
        node("Mul", "dense column", "masked"),
        node("ReduceMean", "masked", "mean", axes=[1]),
        node("Atan", "mean", "context", name="arc"),
        node("Add", "masked context", "y"),
    ]
    inputs = {"x": [batch, length, 6], "mask": [batch, length]}
    return open_model(nodes, inputs, weights={"w": normal(6, 5), "last": ints(-1)})


def tagger_feeds(rows, length):
    return {"x": normal(rows, length, 6), "mask": normal(rows, length)}


def segmenter(shape=("n", 3, "height", "width")):
    """With a skip connection, which fits only where both sides are even."""
    nodes = [
        node("Conv", "x w1", "fine", pads=[1] * 4),
        node("MaxPool", "fine", "pooled", kernel_shape=[2, 2], strides=[2, 2]),
        node("ConvTranspose", "pooled w2", "raised", strides=[2, 2]),
        node("Concat", "fine raised", "joined", axis=1),
        node("Conv", "joined w3", "y"),
    ]
    weights = {"w1": normal(4, 3, 3, 3), "w2": normal(4, 4, 2, 2), "w3": normal(5, 8, 1, 1)}
    return open_model(nodes, {"x": list(shape)}, weights=weights)


def decoder(layers=2, *, cuts_mask=False):
    """Causal attention over a cache. Its mask has the name that tracing one new token gives."""
    weights = {
        "table": normal(WORDS, WIDTH),
        "heads": ints(0, 0, HEADS, DEPTH),
        "merged": ints(0, 0, WIDTH),
        "inner": ints(1, 2),
        **{name: np.int64(value) for name, value in (("zero", 0), ("one", 1), ("two", 2))},
        **{f"[{value}]": ints(value) for value in (0, 1)},
        "never": np.float32(-1e9),
    }
    nodes = [
        node("Gather", "table ids", "h0"),
        node("Shape", "ids", "ids_shape"),
        node("Gather", "ids_shape one", "seq"),
        node("Shape", "past.0.key", "past_shape"),
        node("Gather", "past_shape two", "past"),
        node("Add", "past seq", "total"),
        node("Range", "past total one", "queries"),
        node("Range", "zero total one", "keys"),
        node("Unsqueeze", "queries [1]", "column"),
        node("GreaterOrEqual", "column keys", "causal"),
        node("Unsqueeze", "total [0]", "end"),
        node("Slice", "mask [0] end [1]", "cut") if cuts_mask else node("Identity", "mask", "cut"),
        node("Unsqueeze", "cut inner", "padding"),
        node("Greater", "padding zero", "present"),
        node("And", "causal present", "allowed"),
    ]
    inputs = {"ids": (I64, ["batch", "seq"]), "mask": (I64, ["batch", "past + 1"])}
    outputs = ["logits"]
    for n in range(layers):
        for seed, part in enumerate(("query", "key", "value")):
            weights[f"w{part}{n}"] = normal(WIDTH, WIDTH, seed=3 * n + seed) / 3
            nodes += [
                node("MatMul", f"h{n} w{part}{n}", f"flat_{part}{n}", name=f"{part}{n}"),
                node("Reshape", f"flat_{part}{n} heads", f"split_{part}{n}"),
                node("Transpose", f"split_{part}{n}", f"{part}{n}", perm=[0, 2, 1, 3]),
            ]
        for part in ("key", "value"):
            inputs[f"past.{n}.{part}"] = ["batch", HEADS, "past", DEPTH]
            outputs.append(f"present.{n}.{part}")
            nodes.append(node("Concat", f"past.{n}.{part} {part}{n}", f"present.{n}.{part}", axis=2))
        nodes += [
            node("Transpose", f"present.{n}.key", f"across{n}", perm=[0, 1, 3, 2]),
            node("MatMul", f"query{n} across{n}", f"scores{n}"),
            node("Where", f"allowed scores{n} never", f"masked{n}"),
            node("Softmax", f"masked{n}", f"odds{n}"),
            node("MatMul", f"odds{n} present.{n}.value", f"mixed{n}"),
            node("Transpose", f"mixed{n}", f"back{n}", perm=[0, 2, 1, 3]),
            node("Reshape", f"back{n} merged", f"attended{n}"),
            node("Add", f"h{n} attended{n}", f"h{n + 1}"),
        ]
    nodes.append(node("MatMul", f"h{layers} head", "logits"))
    return open_model(nodes, inputs, outputs, {**weights, "head": normal(WIDTH, WORDS)})


def voice_detector():
    """As Silero's: no open dimension has a name, the rate picks an encoder, and an LSTM's state is one tensor."""

    def encoder(stride):
        steps = [
            node("Conv", f"wave filter{stride}", f"bands{stride}", strides=[stride]),
            node("Abs", f"bands{stride}", f"levels{stride}"),
        ]
        return helper.make_graph(steps, f"by{stride}", [], [helper.make_empty_tensor_value_info(f"levels{stride}")])

    nodes = [
        node("Unsqueeze", "input one", "wave"),
        node("Equal", "sr wide", "is_wide"),
        node("If", "is_wide", "levels", then_branch=encoder(16), else_branch=encoder(8)),
        node("Transpose", "levels", "frames", perm=[2, 0, 1]),
        node("Split", "state", "h c"),
        node("LSTM", ["frames", "w", "r", "", "", "h", "c"], ["", "hn", "cn"], hidden_size=8),
        node("Concat", "hn cn", "stateN", axis=0),
        node("Squeeze", "hn zero", "hidden"),
        node("MatMul", "hidden head", "score"),
        node("Sigmoid", "score", "output"),
    ]
    weights = {
        **{f"filter{stride}": normal(6, 1, stride) / 4 for stride in (8, 16)},
        "w": normal(1, 32, 6) / 2,
        "r": normal(1, 32, 8),
        "head": normal(8, 1),
        "zero": ints(0),
        "one": ints(1),
        "wide": np.int64(16000),
    }
    inputs = {"input": [None, None], "state": [2, None, 8], "sr": (I64, [])}
    return open_model(nodes, inputs, ["output", "stateN"], weights)
