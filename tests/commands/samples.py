"""Small models for the commands' tests. They are few, because each new kernel takes time to build."""

from pathlib import Path

import numpy as np

from tests.onnx_models import make_model, node

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "tests" / "models" / "digits.onnx"
HOSTILE = '<b onx="1">\'[red]*/\n\x1b[2J\u202e é'


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def classifier(rows=1, batch=None):
    """3x6x8 images to five scores: two kernels when fused, named `conv`, `relu`, `flatten` and `dense`."""
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1], name="conv"),
        node("Relu", "c", "features", name="relu"),
        node("Reshape", "features rows", "flat", name="flatten"),
        node("MatMul", "flat d", "y", name="dense"),
    ]
    weights = {
        "w": floats(4, 3, 3, 3, seed=1),
        "b": floats(4, seed=2),
        "d": floats(192, 5, seed=3),
        "rows": np.array([-1 if batch else rows, 192]),
    }
    return make_model(nodes, {"x": floats(rows, 3, 6, 8)}, weights=weights, batch=batch)


def one_layer(op_type, x, *, batch=None, **attributes):
    return make_model([node(op_type, "x", "y", **attributes)], {"x": x}, batch=batch)


def with_open_axis(model, axis, name):
    model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def hostile_names():
    """Every name in it is markup, a terminal escape and a line break at once."""
    x, y = f"x{HOSTILE}", f"../y{HOSTILE}"
    return make_model([node("Neg", [x], [y], name=f"layer{HOSTILE}")], {x: floats(1, 4)}, [y])


def table_rows(text):
    """The cells of the first table in a command's output, split at spaces."""
    lines = text.splitlines()
    body = lines[next(number for number, line in enumerate(lines) if line.startswith("──")) + 1 :]
    return [line.split() for line in body[: next((n for n, line in enumerate(body) if not line), len(body))]]


def is_plain_text(text):
    return all(line.isprintable() for line in text.split("\n"))
