"""Estimate how large each tensor's values get, by running the graph on a few hundred samples of each.

A proved bound would say nothing, since a float input may hold any number. So this supposes two cases: inputs of about
1, and inputs as large as raw measurements. Pointwise ops act on the samples themselves, which follows a square, a
norm or an activation however the model spells it. Sums and products are modelled by their statistics.
"""

from math import prod, sqrt

import numpy as np

from ..ir import Array, Graph, Monoid, Node
from ..ir.fused import Attention
from ..ir.ops import (
    Broadcast,
    Constant,
    Contraction,
    Elementwise,
    Input,
    Pointwise,
    Reduce,
    Reshape,
    Scan,
    Serial,
    Window,
)
from .ranges import count_terms

LARGEST_HALF = 65504.0

_SAMPLES = 256
_PEAK = 3  # Of that many normal samples.
_FLOAT_INPUTS = np.array([[1.0], [1024.0]])  # Their peak in each case.
_INTEGER_INPUTS = np.array([[1.0], [2.0**20]])  # Such as positions.
_SLACK = 4  # The factor by which the estimate for one layer may be out.


def _root_mean_square(samples: Array) -> Array:
    return np.asarray(np.sqrt(np.square(samples, dtype=float).mean(1, keepdims=True)))


def _settled(samples: Array) -> Array:
    """Weights are trained to suit their inputs, which samples cannot show, and such errors would compound with depth.

    So the estimate for each layer moves some way back towards the size of the graph's inputs, unless it is already
    past any ordinary activation.
    """
    peak = abs(samples).max(1, keepdims=True)
    factor = np.clip(np.clip(peak, 1, _FLOAT_INPUTS) / peak, 1 / _SLACK, _SLACK)
    return np.where(peak > LARGEST_HALF, samples, samples * factor)


def _sample(node: Node, operands: list[Array], random: np.random.Generator) -> Array:
    """A row for each case. Samples in the same column belong to the same element."""
    noise = random.standard_normal((1, _SAMPLES)) / _PEAK
    match node.op:
        case Input() if node.dtype.kind == "f":
            return np.asarray(noise * _FLOAT_INPUTS)
        case Input():
            top = 1 if node.dtype.kind == "b" else np.iinfo(node.dtype).max
            return np.asarray(np.rint(random.random(_SAMPLES) * np.minimum(_INTEGER_INPUTS, top)))
        case Constant(value):
            return np.asarray(value.flat[random.integers(value.size, size=_SAMPLES)] if value.size else 0)
        case Elementwise("mul") if isinstance(node.inputs[1].op, Constant) and node.inputs[1].size > 1:
            return _settled(operands[0] * _root_mean_square(operands[1]))
        case Pointwise():
            return np.asarray(node.op.evaluate(*operands))
        case Reshape() | Broadcast():
            return operands[0]
        case Attention():
            return noise * _PEAK * _root_mean_square(operands[2])
        case Contraction():
            return _settled(noise * _PEAK * prod(map(_root_mean_square, operands)) * sqrt(count_terms(node)))
        case Reduce(Monoid.SUM) | Window(Monoid.SUM) | Scan(monoid=Monoid.SUM):
            x, count = operands[0].astype(float), count_terms(node)
            total = count * x.mean(1, keepdims=True) + sqrt(count) * x.std(1, keepdims=True)
            return np.asarray(total * (1 + noise / 4))
        case Reduce(Monoid.MAX | Monoid.MIN as monoid):
            return np.asarray(monoid.ufunc.reduce(operands[0], 1, keepdims=True))
        case Serial(axis) if node.dtype != node.inputs[0].dtype:
            return random.integers(node.inputs[0].shape[axis] + 1, size=_SAMPLES)
    # The rest move elements about. Of several sources, the largest stands for all.
    sources = np.stack([x for x in operands if x.dtype == node.dtype])
    largest = np.take_along_axis(sources, abs(sources).argmax(0)[None], 0)[0]
    return random.permutation(largest, 1)


def estimate_peaks(graph: Graph) -> dict[Node, tuple[float, float]]:
    """The largest magnitude to expect in each tensor, for small inputs and for large ones."""
    random = np.random.default_rng(0)
    samples: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            found = np.asarray(_sample(node, [samples[x] for x in node.inputs], random)).astype(node.dtype)
            samples[node] = np.broadcast_to(np.nan_to_num(found), (len(_FLOAT_INPUTS), _SAMPLES))
    return {node: tuple(abs(found.astype(float)).max(1).tolist()) for node, found in samples.items()}
