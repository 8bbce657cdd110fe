"""PyTorch's layers, written into an ONNX graph as its exporter writes them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Floats: TypeAlias = NDArray[np.float32]
Weights: TypeAlias = Mapping[str, Floats]

OPSET = 17


@dataclass(frozen=True)
class Tensor:
    """A value in the graph.

    `power` estimates its mean square under random weights. The next conv or dense layer divides that out, which keeps
    activations of order 1 at any depth.
    """

    name: str
    channels: int
    power: float = 1.0


class Layers:
    """A model under construction. Parameters come from `weights` by name, or are drawn from `seed` if there is none."""

    def __init__(self, name: str, weights: Weights | None = None, seed: int = 0) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        self._model = helper.make_model(
            helper.make_graph([], name, [], []), opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
        )
        self._graph = self._model.graph
        self._weights = weights
        self._random = np.random.default_rng(seed)
        self._scope = ""
        self._names: Counter[str] = Counter()

    def input(self, name: str, channels: int, height: int, width: int) -> Tensor:
        self._graph.input.append(_batched(name, channels, height, width))
        return Tensor(name, channels)

    def finish(self, y: Tensor, name: str) -> onnx.ModelProto:
        """Return the model whose output, called `name`, is `y`: a row for each item of the batch."""
        (producer,) = (node for node in self._graph.node if y.name in node.output)
        producer.output[0] = name
        self._graph.output.append(_batched(name, y.channels))
        return self._model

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
    ) -> Tensor:
        """A square convolution, padded by half its kernel unless `padding` says otherwise."""
        self._scope = name
        parameters = [self._filters(x, (channels, x.channels // groups, kernel, kernel))]
        if bias:
            parameters.append(self._offsets("bias", channels))
        window = _window(kernel, stride, kernel // 2 if padding is None else padding)
        return Tensor(self._node("Conv", x.name, *parameters, dilations=[1, 1], group=groups, **window), channels)

    def linear(self, name: str, x: Tensor, channels: int) -> Tensor:
        self._scope = name
        parameters = self._filters(x, (channels, x.channels)), self._offsets("bias", channels)
        return Tensor(self._node("Gemm", x.name, *parameters, alpha=1.0, beta=1.0, transB=1), channels)

    def batch_norm(self, name: str, x: Tensor, gain: float = 1.0) -> Tensor:
        """Inference-mode batch norm, whose random parameters scale `x` by about `gain`."""
        self._scope = name
        parameters = (
            self._parameter("weight", (x.channels,), 0.7 * gain, 1.2 * gain),
            self._offsets("bias", x.channels),
            self._offsets("running_mean", x.channels),
            self._parameter("running_var", (x.channels,), 0.5, 1.5),
        )
        y = self._node("BatchNormalization", x.name, *parameters, epsilon=1e-5, momentum=0.9, training_mode=0)
        return Tensor(y, x.channels, x.power * gain**2)

    def relu(self, x: Tensor) -> Tensor:
        return Tensor(self._node("Relu", x.name), x.channels, x.power / 2)

    def relu6(self, x: Tensor) -> Tensor:
        bounds = [self._node("Constant", value=numpy_helper.from_array(np.array(b, np.float32))) for b in (0, 6)]
        return Tensor(self._node("Clip", x.name, *bounds), x.channels, x.power / 2)

    def silu(self, x: Tensor) -> Tensor:
        return replace(self.gate(x, by=x), power=x.power / 2)

    def gate(self, x: Tensor, by: Tensor) -> Tensor:
        """x * sigmoid(by)."""
        return Tensor(self._node("Mul", x.name, self._node("Sigmoid", by.name)), x.channels, 0.3 * x.power)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(self._node("Add", a.name, b.name), a.channels, a.power + b.power)

    def add_relu(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        """The end of a ResNet block. Shortcuts are mostly positive already, so the ReLU takes little power away."""
        return replace(self.relu(self.add(branch, shortcut)), power=0.85 * shortcut.power + branch.power / 2)

    def max_pool(self, x: Tensor, kernel: int, stride: int, padding: int = 0) -> Tensor:
        y = self._node("MaxPool", x.name, ceil_mode=0, dilations=[1, 1], **_window(kernel, stride, padding))
        return Tensor(y, x.channels, 1.5 * x.power)

    def average_pool(self, x: Tensor, kernel: int) -> Tensor:
        return replace(x, name=self._node("AveragePool", x.name, **_window(kernel, kernel, 0)))

    def global_average_pool(self, x: Tensor) -> Tensor:
        return replace(x, name=self._node("GlobalAveragePool", x.name))

    def flatten(self, x: Tensor, pixels: int = 1) -> Tensor:
        return Tensor(self._node("Flatten", x.name, axis=1), x.channels * pixels, x.power)

    def _node(self, op: str, *inputs: str, **attributes: object) -> str:
        """Append a node named after the latest layer with parameters; return the name of its result."""
        stem = f"/{self._scope.replace('.', '/')}/{op}"
        name = f"{stem}_{self._names[stem]}" if self._names[stem] else stem
        self._names[stem] += 1
        node = self._graph.node.add(op_type=op, name=name, input=inputs, output=[f"{name}_output_0"])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in sorted(attributes.items()))
        return f"{name}_output_0"

    def _filters(self, x: Tensor, shape: tuple[int, ...]) -> str:
        bound = sqrt(3 / (prod(shape[1:]) * x.power))
        return self._parameter("weight", shape, -bound, bound)

    def _offsets(self, key: str, channels: int) -> str:
        return self._parameter(key, (channels,), -0.15, 0.15)

    def _parameter(self, key: str, shape: tuple[int, ...], low: float, high: float) -> str:
        """Add an initializer: the supplied one, or else one uniform between `low` and `high`."""
        name = f"{self._scope}.{key}"
        if self._weights is None:
            values = self._random.random(shape, np.float32)
            values *= high - low
            values += low
        elif name in self._weights and self._weights[name].shape == shape:
            values = self._weights[name].astype(np.float32, copy=False)
        else:
            raise ValueError(f"{self._graph.name} needs a weight named {name} of shape {shape}")
        self._graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT, raw_data=values.tobytes())
        return name


def _batched(name: str, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def _window(kernel: int, stride: int, padding: int) -> dict[str, Sequence[int]]:
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
