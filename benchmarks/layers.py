"""PyTorch's layers, written into an ONNX graph as its exporter writes them."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod, sqrt

from .graph import Graph, Tensor


class Layers(Graph):
    def conv(
        self,
        name: str,
        x: Tensor,
        channels: int,
        kernel: int,
        stride: int = 1,
        *,
        padding: int | None = None,
        groups: int = 1,
        bias: bool = False,
        dilation: int = 1,
        axes: int = 2,
    ) -> Tensor:
        """A convolution that is alike along its `axes`, padded by half its window unless `padding` says otherwise."""
        self.scope = name
        parameters = [self._filters(x, (channels, x.channels // groups, *[kernel] * axes))]
        if bias:
            parameters.append(self._offsets("bias", channels))
        window = _window(kernel, stride, kernel // 2 * dilation if padding is None else padding, axes)
        y = self.node("Conv", x.name, *parameters, dilations=[dilation] * axes, group=groups, **window)
        return Tensor(y, channels)

    def conv_transpose(self, name: str, x: Tensor, channels: int, stride: int) -> Tensor:
        """A transposed convolution whose windows tile its result."""
        self.scope = name
        bound = _bound(x, x.channels)
        filters = self.parameter("weight", (x.channels, channels, stride, stride), -bound, bound)
        operands = x.name, filters, self._offsets("bias", channels)
        y = self.node("ConvTranspose", *operands, dilations=[1, 1], group=1, **_window(stride, stride, 0))
        return Tensor(y, channels)

    def linear(self, name: str, x: Tensor, channels: int) -> Tensor:
        """A dense layer on a matrix."""
        self.scope = name
        parameters = self._filters(x, (channels, x.channels)), self._offsets("bias", channels)
        return Tensor(self.node("Gemm", x.name, *parameters, alpha=1.0, beta=1.0, transB=1), channels)

    def project(self, name: str, x: Tensor, channels: int, gain: float = 1.0, prefix: str = "") -> Tensor:
        """A dense layer on the last of three or more axes, with a result of about the size `gain`."""
        weight = self._matrix(name, x, channels, gain, prefix)
        y = self.node("Add", self._offsets(f"{prefix}bias", channels), self.node("MatMul", x.name, weight))
        return Tensor(y, channels, gain**2)

    def multiply(self, name: str, x: Tensor, channels: int, gain: float = 1.0) -> Tensor:
        """`project` without a bias."""
        return Tensor(self.node("MatMul", x.name, self._matrix(name, x, channels, gain)), channels, gain**2)

    def embedding(self, name: str, indices: str, rows: int, channels: int) -> Tensor:
        self.scope = name
        return Tensor(self.node("Gather", self.parameter("weight", (rows, channels), -1, 1), indices), channels, 1 / 3)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, scale: float | None = None
    ) -> Tensor:
        """scaled_dot_product_attention on [batch, head, token, channel], given a `key` with its last two swapped."""
        root = query.channels**-0.25 if scale is None else sqrt(scale)
        query, key = (self.apply("Mul", x, self.constant(root)) for x in (query, key))
        scores = self.node("MatMul", query.name, key.name)
        if mask is None:
            shares = self.node("Softmax", scores, axis=-1)
        else:
            bias = self.node("Where", mask.name, self.constant([0]), self.constant([-inf]))
            shares = self.node("Softmax", self.node("Add", scores, bias), axis=-1)
            shares = self.node("Where", self.node("IsNaN", shares), self.constant([0]), shares)
        return Tensor(self.node("MatMul", shares, value.name), value.channels, value.power / 2)

    def batch_norm(self, name: str, x: Tensor, gain: float = 1.0, epsilon: float = 1e-5) -> Tensor:
        """Inference-mode batch norm, whose random parameters scale `x` by about `gain`."""
        self.scope = name
        parameters = (
            *self._affine(x, gain),
            self._offsets("running_mean", x.channels),
            self.parameter("running_var", (x.channels,), 0.5, 1.5),
        )
        y = self.node("BatchNormalization", x.name, *parameters, epsilon=epsilon, momentum=0.9, training_mode=0)
        return Tensor(y, x.channels, x.power * gain**2)

    def layer_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        self.scope = name
        return Tensor(self.node("LayerNormalization", x.name, *self._affine(x), axis=-1, epsilon=epsilon), x.channels)

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        """For opset 18 and later."""
        self.scope = name
        mean = self.node("ReduceMean", self.node("Pow", x.name, self.constant(2)), self.integers([-1]), keepdims=1)
        y = self.node("Div", x.name, self.node("Sqrt", self.node("Add", mean, self.constant(epsilon))))
        return Tensor(self.node("Mul", y, self.parameter("weight", (x.channels,), 0.7, 1.2)), x.channels)

    def relu(self, x: Tensor) -> Tensor:
        return Tensor(self.node("Relu", x.name), x.channels, x.power / 2)

    def relu6(self, x: Tensor) -> Tensor:
        return Tensor(self.node("Clip", x.name, self.constant(0), self.constant(6)), x.channels, x.power / 2)

    def silu(self, x: Tensor) -> Tensor:
        return replace(self.gate(x, by=x), power=x.power / 2)

    def hard_swish(self, x: Tensor) -> Tensor:
        return Tensor(self.node("HardSwish", x.name), x.channels, x.power / 2)

    def gelu(self, x: Tensor) -> Tensor:
        erf = self.node("Erf", self.node("Div", x.name, self.constant(sqrt(2))))
        doubled = self.node("Mul", x.name, self.node("Add", erf, self.constant(1)))
        return Tensor(self.node("Mul", doubled, self.constant(0.5)), x.channels, 0.43 * x.power)

    def gate(self, x: Tensor, by: Tensor) -> Tensor:
        """x * sigmoid(by)."""
        return Tensor(self.node("Mul", x.name, self.node("Sigmoid", by.name)), x.channels, 0.3 * x.power)

    def hard_gate(self, x: Tensor, by: Tensor) -> Tensor:
        """hardsigmoid(by) * x."""
        return Tensor(
            self.node("Mul", self.node("HardSigmoid", by.name, alpha=1 / 6), x.name), x.channels, 0.3 * x.power
        )

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(self.node("Add", a.name, b.name), a.channels, a.power + b.power)

    def add_relu(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        """The end of a ResNet block. Shortcuts are mostly positive already, so the ReLU takes little power away."""
        return replace(self.relu(self.add(branch, shortcut)), power=0.85 * shortcut.power + branch.power / 2)

    def max_pool(self, x: Tensor, kernel: int, stride: int, padding: int = 0) -> Tensor:
        y = self.node("MaxPool", x.name, ceil_mode=0, dilations=[1, 1], **_window(kernel, stride, padding))
        return Tensor(y, x.channels, 1.5 * x.power)

    def average_pool(self, x: Tensor, kernel: int) -> Tensor:
        return self.apply("AveragePool", x, **_window(kernel, kernel, 0))

    def global_average_pool(self, x: Tensor) -> Tensor:
        return self.apply("GlobalAveragePool", x)

    def upsample(self, x: Tensor, factor: int) -> Tensor:
        """Repeat each pixel."""
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.apply("Resize", x, "", self.constant([1, 1, factor, factor]), **modes)

    def interpolate(self, x: Tensor, like: Tensor) -> Tensor:
        """Resize bilinearly, to the height and width of `like`."""
        kept = self.slice(self.apply("Shape", x), 0, 0, 2)
        sizes = self.node("Concat", kept.name, self.extent(like, 2), self.extent(like, 3), axis=0)
        return self.apply("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="half_pixel")

    def _filters(self, x: Tensor, shape: tuple[int, ...]) -> str:
        bound = _bound(x, prod(shape[1:]))
        return self.parameter("weight", shape, -bound, bound)

    def _matrix(self, name: str, x: Tensor, channels: int, gain: float, prefix: str = "") -> str:
        self.scope = name
        bound = gain * _bound(x, x.channels)
        return self.parameter(f"{prefix}weight", (channels, x.channels), -bound, bound, transposed=True)

    def _affine(self, x: Tensor, gain: float = 1.0) -> tuple[str, str]:
        return self.parameter("weight", (x.channels,), 0.7 * gain, 1.2 * gain), self._offsets("bias", x.channels)

    def _offsets(self, key: str, channels: int) -> str:
        return self.parameter(key, (channels,), -0.15, 0.15)


def _bound(x: Tensor, terms: int) -> float:
    """The bound on uniform weights under which a sum of `terms` products with `x` has unit power."""
    return sqrt(3 / (terms * x.power))


def _window(kernel: int, stride: int, padding: int, axes: int = 2) -> dict[str, Sequence[int]]:
    return {"kernel_shape": [kernel] * axes, "strides": [stride] * axes, "pads": [padding] * 2 * axes}
