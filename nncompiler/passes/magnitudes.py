"""Estimate how large each tensor's values get, by running the graph on a few hundred samples of each.

A proved bound would say nothing, since a float input may hold any number. So this supposes two cases: inputs of about
1, and inputs as large as raw measurements. Pointwise ops act on the samples themselves, which follows a square, a
norm or an activation however the model spells it. Sums and products are modelled by their statistics.
"""

from collections.abc import Mapping
from math import prod, sqrt

import numpy as np

from ..ir import Array, Graph, Monoid, Node, ops
from ..ir.fused import Attention
from ..ir.ops.control import carried_pairs
from ..ir.ops.encoded import is_decode
from ..ir.ranges import count_terms
from ..ir.scopes import Scope, Scopes
from ..ir.sizes import high, typical
from ..ir.stored import Stored, arrays_of

LARGEST_HALF = 65504.0
# For the largest value in a tensor of halves. Below it, too many of the others would be subnormal.
_LEAST_WEIGHT, LEAST_ACTIVATION = 2.0**-10, 2.0**-13
_LEAST_FACTOR, _LEAST_SUM = 2.0**-7, 2.0**-2  # The same for half arithmetic, which may take subnormals for zero.

Peaks = tuple[float, float]  # The largest magnitude to expect, for small inputs and for large ones.

_SAMPLES = 256
_PEAK = 3  # Of that many normal samples.
_FLOAT_INPUTS = np.array([[1.0], [1024.0]])  # Their peak in each case.
_INTEGER_INPUTS = np.array([[1.0], [2.0**20]])  # Such as positions.
_LOOP_WORK = 2048  # Nodes that are sampled again for the later trips of a loop.
_SLACK = 4  # The factor by which the estimate for one layer may be out.


def weights_fit_half(weights: Array) -> bool:
    return bool(_LEAST_WEIGHT <= max(-np.min(weights, initial=0), np.max(weights, initial=0)) <= LARGEST_HALF)


def stored_fit_half(weights: Stored) -> bool:
    return _LEAST_WEIGHT <= weights.largest <= LARGEST_HALF


def sums_fit_half(result: Peaks, *factors: Peaks) -> bool:
    """Whether the terms of a product, and the sums of a few of them, keep clear of both ends of half's range."""
    is_large_enough = min(result) >= _LEAST_SUM and all(min(peaks) >= _LEAST_FACTOR for peaks in factors)
    return is_large_enough and max(result) <= LARGEST_HALF / _SLACK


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
        case ops.Input() if node.dtype.kind == "f":
            return np.asarray(noise * _FLOAT_INPUTS)
        case ops.Input():
            top = 1 if node.dtype.kind == "b" else np.iinfo(node.dtype).max
            return np.asarray(np.rint(random.random(_SAMPLES) * np.minimum(_INTEGER_INPUTS, top)))
        case ops.Constant(value):
            return np.asarray(value.flat[random.integers(value.size, size=_SAMPLES)] if value.size else 0)
        case ops.Decode() as op if is_decode(node) and node.size:
            return op.pick(random.integers(node.size, size=_SAMPLES), *arrays_of(node))
        case ops.Decode():
            return operands[1]
        case ops.Extents(elements):
            return random.choice(list(map(high, elements)), _SAMPLES)
        case ops.Positions(count):
            return random.integers(high(count) + 1, size=_SAMPLES)
        case ops.Band():
            return random.random(_SAMPLES) < 0.5
        case ops.Elementwise("mul") if isinstance(node.inputs[1].op, ops.Constant) and node.inputs[1].size > 1:
            return _settled(operands[0] * _root_mean_square(operands[1]))
        case ops.Pointwise():
            return np.asarray(node.op.evaluate(*operands))
        case ops.Loop(counter):
            return np.asarray(counter.most)
        case ops.Reshape() | ops.Broadcast():
            return operands[0]
        case Attention():
            return noise * _PEAK * _root_mean_square(operands[2])
        case ops.Contraction():
            return _settled(
                noise * _PEAK * prod(map(_root_mean_square, operands)) * sqrt(max(typical(count_terms(node)), 0))
            )
        case ops.Reduce(Monoid.SUM) | ops.Window(Monoid.SUM) | ops.Scan(monoid=Monoid.SUM):
            x, count = operands[0].astype(float), max(typical(count_terms(node)), 0)
            total = count * x.mean(1, keepdims=True) + sqrt(count) * x.std(1, keepdims=True)
            return np.asarray(total * (1 + noise / 4))
        case ops.Reduce(Monoid.MAX | Monoid.MIN as monoid):
            return np.asarray(monoid.ufunc.reduce(operands[0], 1, keepdims=True))
        case ops.Serial(axis) if node.dtype != node.inputs[0].dtype:
            return random.integers(high(node.inputs[0].shape[axis]) + 1, size=_SAMPLES)
    # The rest move elements about. Of several sources, the largest stands for all.
    sources = np.stack([x for x in operands if x.dtype == node.dtype])
    largest = np.take_along_axis(sources, abs(sources).argmax(0)[None], 0)[0]
    return random.permutation(largest, 1)


def _appended_state(graph: Graph) -> set[Node]:
    """The inputs that hold only what earlier calls appended, and that are read only together with the newest part."""
    pairs = ((graph.inputs[input], graph.outputs[output]) for output, input in graph.state.items())
    return {old for old, new in pairs if isinstance(new.op, ops.Concat) and graph.users[old] == [new]}


def estimate_peaks(graph: Graph) -> dict[Node, Peaks]:
    random, shape = np.random.default_rng(0), (len(_FLOAT_INPUTS), _SAMPLES)
    samples: dict[Node, Array] = {}
    peaks = {node: np.zeros(len(_FLOAT_INPUTS)) for node in graph.nodes}
    empty = dict.fromkeys(_appended_state(graph), np.zeros(shape))

    def follow(scope: Scope) -> None:
        """A loop is followed for as many trips as is quick."""
        trips = min(scope.counter.most, 2 + _LOOP_WORK // len(list(scope.nodes))) if scope.counter else 1
        trips = 1 if any(outer.repeats for outer in scope.path[:-1]) else trips
        handed: Mapping[Node, Array] = empty
        for _ in range(max(trips, 1)):
            for item in scope.items:
                if isinstance(item, Scope):
                    follow(item)
                    continue
                found = handed[item] if item in handed else _sample(item, [samples[x] for x in item.inputs], random)
                samples[item] = np.broadcast_to(np.nan_to_num(np.asarray(found).astype(item.dtype)), shape)
                peaks[item] = np.maximum(peaks[item], abs(samples[item].astype(float)).max(1))
            handed = {x: samples[y] for x, y in carried_pairs(scope.loop)} if scope.loop else {}

    with np.errstate(all="ignore"):
        follow(Scopes(graph).top)
    return {node: (float(small), float(large)) for node, (small, large) in peaks.items()}
