"""Random ops after a slice among zeros, against the same in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from nncompiler.ir import Monoid, TensorType, build
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import MatMul
from nncompiler.ir.types import FLOAT64
from nncompiler.passes.sparse_gradients import skip_zero_gradients
from nncompiler.passes.trimming import trim_to_slices


class Chain:
    """A tensor as a node and as an array."""

    def __init__(self, seed):
        self.random, self.builder, self.feeds = np.random.default_rng(seed), build.GraphBuilder(), {}

    def given(self, shape):
        name = str(len(self.feeds))
        value = self.feeds[name] = self.random.normal(size=shape)
        return self.builder.input(name, TensorType(FLOAT64, value.shape)), value

    def activation(self, shape):
        """The result of a product, which can be trimmed."""
        (a, left), (b, right) = self.given((int(np.prod(shape[:-1])), 2)), self.given((2, shape[-1]))
        return build.reshape(build.matmul(a, b), shape), (left @ right).reshape(shape)

    def among_zeros(self, shape, axis, start, count):
        x, value = self.given([count if own == axis else n for own, n in enumerate(shape)])
        pads = [(start, n - start - count) if own == axis else (0, 0) for own, n in enumerate(shape)]
        return build.pad(x, pads), np.pad(value, pads)

    def step(self, x, value):
        random, shape = self.random, value.shape
        axis = int(random.integers(len(shape)))
        match random.integers(12):
            case 0 | 1 | 2:
                rows = int(random.choice([n for n in range(1, value.size + 1) if value.size % n == 0]))
                columns = int(random.choice([n for n in (1, 2, 3, 4, 6) if value.size // rows % n == 0]))
                target = (rows, -1) if random.integers(2) else (rows, columns, -1)
                return build.reshape(x, target), value.reshape(target)
            case 3:
                order = random.permutation(len(shape)).tolist()
                return build.transpose(x, order), value.transpose(order)
            case 4:
                monoid, function = (Monoid.SUM, np.sum) if random.integers(3) else (Monoid.MAX, np.max)
                return build.reduce(monoid, x, [axis]), function(value, axis, keepdims=True)
            case 5:
                y, other = self.activation((*shape[:-2], shape[-1], 3))
                return build.matmul(x, y), value @ other
            case 6:
                y, other = self.activation((*[1] * len(shape[:-2]), 4, shape[-2]))
                return build.matmul(y, x), other @ value
            case 7:
                y, other = self.activation(shape)
                if random.integers(2):
                    return build.where(build.elementwise("lt", y, 0), x, 0), np.where(other < 0, value, 0)
                return build.where(build.elementwise("lt", y, 0), x, y), np.where(other < 0, value, other)
            case 8:
                y, other = self.among_zeros(shape, axis, int(random.integers(shape[axis])), 1)
                return (x + y, value + other) if random.integers(2) else (x * y, value * other)
            case 9:
                y, other = self.activation([n if random.integers(3) else 1 for n in shape])
                return x / y - x * x, value / other - value * value
        y, other = self.activation([n if random.integers(3) else 1 for n in shape])
        return (y * x, other * value) if random.integers(4) else (x + y, value + other)


def thinned(builder, result, forward=()):
    graph = replace(builder.finish({"y": result}), is_training=True)
    return trim_to_slices(skip_zero_gradients(graph, forward))


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_ops_keep_their_values(first):
    for seed in range(first, first + 100):
        chain, axis = Chain(seed), seed % 3
        x, expected = chain.among_zeros((4, 6, 4), axis, int(chain.random.integers(3)), 1 + seed % 2)
        for _ in range(6):
            x, expected = chain.step(x, expected)
        actual = interpret(thinned(chain.builder, x), chain.feeds)["y"]
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, err_msg=f"seed {seed}")


def test_a_weight_gradient_and_its_activation_shrink_to_the_slice():
    chain = Chain(0)
    gradient, hidden = chain.among_zeros((4, 6, 5), 1, 2, 1)[0], chain.activation((24, 7))[0]
    graph = thinned(chain.builder, build.matmul(build.transpose(build.reshape(gradient, (24, 5)), (1, 0)), hidden))
    assert [x.inputs[0].shape for x in graph.nodes if isinstance(x.op, MatMul)] == [(4, 2), (5, 4)]


def test_the_forward_pass_keeps_its_nans():
    chain = Chain(0)
    padded = chain.among_zeros((4,), 0, 0, 1)[0]
    product = padded * build.constant([1, np.inf, 1, 1], FLOAT64)
    with np.errstate(invalid="ignore"):
        assert np.isnan(interpret(thinned(chain.builder, product, {padded, product}), chain.feeds)["y"][1])
