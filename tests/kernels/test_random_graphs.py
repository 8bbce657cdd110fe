"""Random graphs through the whole compiler, against onnxruntime."""

import numpy as np
import pytest

from nncompiler.ir import sizes
from tests.compiled import TARGETS, run_bundle, run_compiled
from tests.kernels.ranged import Ranged
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import seeds


class RandomGraph:
    """Grows a graph of 4-D tensors. Every move reads earlier tensors, mostly the latest, and adds one or a few."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.shapes, self.nodes, self.weights = {"x": self.first_shape()}, [], {}
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        for _ in range(self.random.integers(5, 14)):
            x = self.pick(*self.shapes) if self.random.random() < 0.3 else list(self.shapes)[-1]
            self.pick(*moves)(x, *self.shapes[x])
        read = {name for made in self.nodes for name in made.input}
        outputs = [name for name in self.shapes if name not in read or self.random.random() < 0.08]
        self.finish(outputs)

    def first_shape(self):
        shape = (self.pick(1, 2, 3), self.pick(3, 4, 8, 16), self.pick(4, 6, 7), self.pick(4, 5, 8))
        self.feeds = {"x": self.random.standard_normal(shape, np.float32)}
        return shape

    def finish(self, outputs):
        self.model = make_model(self.nodes, self.feeds, outputs, self.weights)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, value):
        self.weights[f"w{len(self.weights)}"] = np.asarray(value)
        return list(self.weights)[-1]

    def normal(self, *shape, scale=1.0):
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def add(self, op, inputs, shape=None, **attributes):
        """A tensor with no shape is a step within a move, which later moves do not see."""
        name = f"t{len(self.nodes)}"
        self.nodes.append(node(op, inputs, [name], **attributes))
        if shape:
            self.shapes[name] = tuple(shape)
        return name

    def move_conv(self, x, n, c, h, w):
        k, stride, groups = self.pick(1, 3), self.pick(1, 1, 2), self.pick(1, 1, c)
        width = c if groups > 1 else self.pick(c, 4, 6, 16)
        inputs = [x, self.normal(width, c // groups, k, k, scale=(groups / c) ** 0.5 / k), self.normal(width)]
        shape = (n, width, (h - 1) // stride + 1, (w - 1) // stride + 1)
        self.add("Conv", inputs, shape, group=groups, strides=[stride] * 2, pads=[k // 2] * 4)

    move_another_conv = move_conv

    def move_batch_norm(self, x, n, c, h, w):
        variance = self.constant(self.random.uniform(0.5, 2, c).astype(np.float32))
        self.add("BatchNormalization", [x, self.normal(c), self.normal(c), self.normal(c), variance], (n, c, h, w))

    def move_activation(self, x, *shape):
        self.add(self.pick("Relu", "Tanh", "Sigmoid", "HardSwish", "Elu", "Abs"), [x], shape)

    def move_gate(self, x, *shape):
        self.add("Mul", [x, self.add("Sigmoid", [x])], shape)

    def move_combine(self, x, *shape):
        fits = [name for name, own in self.shapes.items() if all(a in (1, b) for a, b in zip(own, shape, strict=True))]
        other = self.pick(*fits, *fits, self.normal(*(self.pick(1, extent) for extent in shape)))
        self.add(self.pick("Add", "Sub", "Mul", "Max"), self.pick([x, other], [other, x]), shape)

    def move_pool(self, x, n, c, h, w):
        stride = self.pick(1, 2)
        shape = (n, c, (h - 1) // stride + 1, (w - 1) // stride + 1)
        self.add(
            self.pick("MaxPool", "AveragePool"), [x], shape, kernel_shape=[3, 3], strides=[stride] * 2, pads=[1] * 4
        )

    def move_reduce(self, x, *shape):
        axes = self.pick([1], [2, 3], [3], [0, 2], [1, 2, 3])
        reduced = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        result = self.add(self.pick("ReduceMean", "ReduceMax", "ReduceL2"), [x], reduced, axes=axes)
        if self.random.random() < 0.7:
            self.add("Add", [x, result], shape)

    def move_softmax(self, x, *shape):
        self.add("Softmax", [x], shape, axis=self.pick(1, 2, 3))

    def move_matmul(self, x, n, c, h, w):
        if self.random.random() < 0.4:
            self.add("MatMul", [x, self.add("Transpose", [self.add("Tanh", [x])], perm=[0, 1, 3, 2])], (n, c, h, h))
        else:
            self.add("MatMul", [x, self.normal(w, 8, scale=w**-0.5)], (n, c, h, 8))

    def move_transpose(self, x, *shape):
        order = self.random.permutation(4).tolist()
        self.add("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def move_reshape(self, x, n, c, h, w):
        shape = self.pick((n, c * h, 1, w), (n, c, w, h), (n, h, w, c), (1, n * c, h, w))
        self.add("Reshape", [x, self.constant(shape)], shape)

    def move_slice(self, x, *shape):
        axis, step = self.pick(1, 2, 3), self.pick(1, 2, -1)
        start = self.random.integers(shape[axis]) // 2 if step > 0 else shape[axis] - 1
        count = len(range(shape[axis])[start::step])
        bounds = [self.constant([value]) for value in (start, 10**6 * step, axis, step)]
        self.add("Slice", [x, *bounds], (*shape[:axis], count, *shape[axis + 1 :]))

    def move_pad(self, x, n, c, h, w):
        top, right = self.pick(0, 1, 2), self.pick(0, 1)
        pads = self.constant([0, 0, top, 0, 0, 0, 0, right])
        self.add("Pad", [x, pads], (n, c, h + top, w + right), mode=self.pick("constant", "edge"))

    def move_concat(self, x, *shape):
        axis = self.pick(1, 1, 3)
        rest = shape[:axis] + shape[axis + 1 :]
        fits = [name for name, own in self.shapes.items() if own[:axis] + own[axis + 1 :] == rest]
        parts = [x, *(self.pick(*fits) for _ in range(self.pick(1, 1, 2, 10) if sizes.high(shape[axis]) < 20 else 1))]
        extent = sum(self.shapes[part][axis] for part in parts)
        self.add("Concat", parts, (*shape[:axis], extent, *shape[axis + 1 :]), axis=axis)

    def move_upsample(self, x, n, c, h, w):
        scales = self.constant(np.array([1, 1, 2, 1], np.float32))
        self.add("Resize", [x, "", scales], (n, c, 2 * h, w), mode=self.pick("nearest", "linear"))


@pytest.mark.parametrize("seed", seeds(24, 80))
def test_random_graph(seed, tmp_path):
    graph = RandomGraph(seed)
    actual = run_compiled(graph.model, graph.feeds, tmp_path, target=TARGETS[seed % 4], fuse=seed % 7 != 0)
    assert_outputs_close(actual, run_onnxruntime(graph.model, graph.feeds))


class RangedGraph(RandomGraph):
    """Its batch, height and width are ranges. Moves that need a fixed extent pass where they meet a live one."""

    def first_shape(self):
        self.ranges = {"n": range(1, 4), "h": range(self.pick(1, 3), 20), "w": range(2, 19, self.pick(1, 2, 4))}
        n, h, w = (sizes.dimension(name, extents, "").extent for name, extents in self.ranges.items())
        return n, self.pick(3, 4, 8, 16), h, w

    def finish(self, outputs):
        self.ranged = Ranged(
            self.nodes, {"x": ("n", self.shapes["x"][1], "h", "w")}, self.ranges, self.weights, outputs
        )

    def normal(self, *shape, scale=1.0):
        return super().normal(*(1 if sizes.is_live(extent) else extent for extent in shape), scale=scale)

    def move_conv(self, x, n, c, h, w):
        sizes.is_live(c) or super().move_conv(x, n, c, h, w)

    move_another_conv = move_conv

    def move_batch_norm(self, x, n, c, h, w):
        sizes.is_live(c) or super().move_batch_norm(x, n, c, h, w)

    def move_matmul(self, x, n, c, h, w):
        self.add("MatMul", [x, self.add("Transpose", [self.add("Tanh", [x])], perm=[0, 1, 3, 2])], (n, c, h, h))

    def move_reshape(self, x, n, c, h, w):
        order = self.constant(self.pick([0, 1, 3, 2], [0, 2, 3, 1], [3, 1, 2, 0]))
        if self.random.random() < 0.5:
            self.add("Reshape", [x, self.constant([0, -1, 1, 0])], (n, c * h, 1, w))
        else:
            shape = [(n, c, h, w)[axis] for axis in self.weights[order]]
            self.add("Reshape", [x, self.add("Gather", [self.add("Shape", [x]), order])], shape)

    def move_slice(self, x, *shape):
        axis, step = self.pick(1, 2, 3), self.pick(2, -1, -3)
        bounds = [self.constant([value]) for value in (0 if step > 0 else -1, 10**12 * step, axis, step)]
        self.add("Slice", [x, *bounds], (*shape[:axis], -(-shape[axis] // abs(step)), *shape[axis + 1 :]))


@pytest.mark.parametrize("seed", seeds(4, 400))
def test_a_ranged_bundle_equals_fixed_ones(seed, tmp_path):
    graph, options = RangedGraph(seed), {"target": TARGETS[seed % 4], "fuse": seed % 7 != 0}
    ranged = graph.ranged
    bundle = ranged.check(tmp_path, graph.random, **options)
    (tmp_path / "fixed").mkdir()
    feeds = ranged.feeds(ranged.points(graph.random)[-1], graph.random)
    assert_outputs_close(run_bundle(bundle, feeds), run_compiled(ranged.model, feeds, tmp_path / "fixed", **options))
