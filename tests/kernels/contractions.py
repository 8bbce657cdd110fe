"""Random convolutions and matrix products, and a way to force the algorithm that computes them."""

import numpy as np

from nncompiler.schedule import algorithms
from tests.onnx_models import make_model, node, run_onnxruntime

CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 20, 24, 32, 48, 70)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


class NoCandidateError(Exception):
    pass


def force(monkeypatch, random, accepts, *, leniently=False):
    """Make the compiler take a random candidate that `accepts` likes, however slow. Returns those taken.

    `leniently`, a product that has none keeps the usual choice.
    """
    taken = []

    def choose(*problem):
        choices = [found for found in algorithms.candidates(*problem) if accepts(found)]
        if not choices and leniently:
            return algorithms.candidates(*problem)[0]
        if not choices:
            raise NoCandidateError(problem[0])
        taken.append(choices[random.integers(len(choices))])
        return taken[-1]

    monkeypatch.setattr(algorithms, "choose", choose)
    return taken


def sandwich(random, op, x, w, **attributes):
    """The op with a bias, a residual and an activation, sometimes between layers so that it works channels-last."""
    weights, feeds = {"w": w}, {"x": x}
    before = [node("Neg", "x", "a")] if random.random() < 0.7 else []
    nodes = [*before, node(op, "a w" if before else "x w", "c", **attributes)]
    shape = run_onnxruntime(make_model(nodes, feeds, ["c"], weights), feeds)["c"].shape
    weights["b"] = normal(random, *(shape[-1:] if op == "MatMul" else (shape[1], *[1] * (len(shape) - 2))))
    feeds["r"] = normal(random, *shape)
    nodes += [node("Add", "c b", "d"), node("Add", "d r", "e"), node("LeakyRelu", "e", "f")]
    is_last = op != "MatMul" and random.random() < 0.7
    nodes.append(
        node("Transpose", "f", "y", perm=[0, *range(2, len(shape)), 1] if is_last else list(range(len(shape))))
    )
    return make_model(nodes, feeds, weights=weights), feeds


def random_geometry(random, depthwise, channels=CHANNELS):
    """A kernel, an image and the attributes of a window; and the groups, with the inputs and outputs of each."""
    rank = random.choice([1, 2, 2, 2, 3])
    kernel, strides = random.integers(1, 6 - rank // 3 * 2, rank), random.integers(1, 4, rank)
    dilations = random.choice([1, 1, 1, 2, 3], rank)
    spans = (kernel - 1) * dilations + 1
    pads = np.concatenate([random.integers((spans + 1) // 2), random.integers((spans + 1) // 2)])
    pixels = spans + random.integers(0, (40, 14, 4)[rank - 1], rank)
    if depthwise:
        groups, depth, width = random.choice(CHANNELS[1:]), random.choice([1, 1, 1, 4]), random.choice([1, 1, 2, 3, 4])
    else:
        groups, depth, width = random.choice([1, 1, 1, 2, 3]), *random.choice(channels, 2)
    return kernel, pixels, {"strides": strides, "dilations": dilations, "pads": pads}, (groups, depth, width)


def random_conv(random, *, transposed=False, depthwise=False):
    kernel, pixels, attributes, (groups, depth, width) = random_geometry(random, depthwise)
    if transposed:
        strides, spans = attributes["strides"], (kernel - 1) * attributes["dilations"] + 1
        attributes["output_padding"], pixels = random.integers(strides), pixels - spans + 1
    x = normal(random, random.integers(1, 4), groups * depth, *pixels)
    w = normal(random, *((groups * depth, width) if transposed else (groups * width, depth)), *kernel)
    attributes = {name: values.tolist() for name, values in attributes.items()}
    return sandwich(random, "ConvTranspose" if transposed else "Conv", x, w, group=int(groups), **attributes)


def random_winograd(random):
    kernel, (depth, width) = random.choice([3, 3, 5]), random.choice(CHANNELS, 2)
    x = normal(random, random.integers(1, 4), depth, *random.integers(kernel, 24, 2))
    pads = random.integers(0, kernel // 2 + 2, 4).tolist()
    return sandwich(random, "Conv", x, normal(random, width, depth, kernel, kernel), pads=pads)


def random_matmul(random):
    m, k, n = random.choice([1, 1, 2, 7, 33, 130]), random.choice([1, 3, 16, 50, 300]), random.choice([*CHANNELS, 200])
    left, right = [((), ()), ((3,), ()), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))][random.integers(5)]
    return sandwich(random, "MatMul", normal(random, *left, m, k), normal(random, *right, k, n))


def random_product(random, seed):
    """By turns a convolution, a matrix product and a transposed convolution."""
    return random_matmul(random) if seed % 3 == 1 else random_conv(random, transposed=seed % 3 == 2)
