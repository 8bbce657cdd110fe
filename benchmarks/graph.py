"""An ONNX graph under construction: its inputs, nodes and parameters, and the operators that only move data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

Floats: TypeAlias = NDArray[np.float32]
Weights: TypeAlias = Mapping[str, Floats]
Extent: TypeAlias = int | str  # A number, or the name of a vector that holds one at run time.

OPSET = 17
END = 2**63 - 1  # Where a slice stops if it runs to the end.
TRANSPOSED = ".T"  # Ends the name of an initializer that holds a parameter's transpose.


@dataclass(frozen=True)
class Tensor:
    """A value in the graph.

    `power` estimates its mean square under random weights. The next conv or dense layer divides that out, which keeps
    activations of order 1 at any depth.
    """

    name: str
    channels: int
    power: float = 1.0


class Graph:
    """Parameters come from `weights` by name, or are drawn from `seed` if there is none.

    `scope` is the path of the latest layer with parameters, after which nodes and parameters are named.
    """

    def __init__(self, name: str, weights: Weights | None = None, seed: int = 0, opset: int = OPSET) -> None:
        opsets = [helper.make_opsetid("", opset)]
        self._model = helper.make_model(
            helper.make_graph([], name, [], []), opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
        )
        self._graph = self._model.graph
        self._weights = weights
        self._random = np.random.default_rng(seed)
        self._names: Counter[str] = Counter()
        self.scope = ""

    def input(self, name: str, *shape: int | str, dtype: DTypeLike = np.float32) -> Tensor:
        """An input with this shape for each item of the batch. A name stands for an extent that is left open."""
        self._graph.input.append(_batched(name, shape, dtype))
        return Tensor(name, shape[0] if isinstance(shape[0], int) else 0)

    def output(self, y: Tensor, name: str, shape: Sequence[int | str] | None = None) -> Tensor:
        """Rename `y`, which nothing reads yet, as an output: a row for each item, unless `shape` says otherwise."""
        (producer,) = (node for node in self._graph.node if y.name in node.output)
        producer.output[0] = name
        self._graph.output.append(_batched(name, shape or [y.channels], np.float32))
        return replace(y, name=name)

    def finish(self, y: Tensor, name: str, shape: Sequence[int | str] | None = None) -> onnx.ModelProto:
        """Return the model whose first output is `y`."""
        self.output(y, name, shape)
        self._graph.output.sort(key=lambda output: output.name != name)
        return self._model

    def node(self, op: str, *inputs: str, **attributes: object) -> str:
        """Append a node, and return the name of its result."""
        return self._append(op, inputs, 1, attributes)[0]

    def apply(self, op: str, x: Tensor, *operands: str, **attributes: object) -> Tensor:
        """Append a node whose result has the channels and the power of `x`."""
        return replace(x, name=self.node(op, x.name, *operands, **attributes))

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def parameter(self, key: str, shape: tuple[int, ...], low: float, high: float, *, transposed: bool = False) -> str:
        """Add an initializer: the supplied one, or else one uniform between `low` and `high`."""
        name = f"{self.scope}.{key}" if self.scope else key
        if self._weights is None:
            values = self._random.random(shape, np.float32)
            values *= high - low
            values += low
        elif name in self._weights and self._weights[name].shape == shape:
            values = self._weights[name].astype(np.float32, copy=False)
        else:
            raise ValueError(f"{self._graph.name} needs a weight named {name} of shape {shape}")
        return self.initializer(name + TRANSPOSED, values.T) if transposed else self.initializer(name, values)

    def initializer(self, name: str, values: Floats) -> str:
        kind = onnx.TensorProto.FLOAT
        self._graph.initializer.add(name=name, dims=values.shape, data_type=kind, raw_data=values.tobytes())
        return name

    def extent(self, x: Tensor, axis: int) -> str:
        """The size of an axis at run time, which is how an exported graph learns its batch."""
        size = self.node("Gather", self.node("Shape", x.name), self.integers(axis), axis=0)
        return self.node("Unsqueeze", size, self.integers([0]))

    def reshape(self, x: Tensor, *shape: Extent) -> Tensor:
        return self.apply("Reshape", x, self._shape(shape), allowzero=0)

    def expand(self, x: Tensor, *shape: Extent) -> Tensor:
        return self.apply("Expand", x, self._shape(shape))

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        return self.apply("Transpose", x, perm=order)

    def select(self, x: Tensor, axis: int, index: int) -> Tensor:
        return self.apply("Gather", x, self.integers(index), axis=axis)

    def slice(self, x: Tensor, axis: int, start: int, stop: int = END, step: int = 1) -> Tensor:
        return self.apply("Slice", x, *(self.integers([n]) for n in (start, stop, axis, step)))

    def roll(self, x: Tensor, axis: int, shift: int) -> Tensor:
        return self.apply("Concat", self.slice(x, axis, -shift), self.slice(x, axis, 0, -shift).name, axis=axis)

    def flatten(self, x: Tensor, pixels: int = 1) -> Tensor:
        return replace(self.apply("Flatten", x, axis=1), channels=x.channels * pixels)

    def concat(self, *parts: Tensor) -> Tensor:
        """Join along the channels, which are axis 1."""
        channels = sum(part.channels for part in parts)
        power = sum(part.channels * part.power for part in parts) / channels
        return Tensor(self.node("Concat", *(part.name for part in parts), axis=1), channels, power)

    def split(self, x: Tensor, *channels: int) -> list[Tensor]:
        """The inverse of `concat`."""
        names = self._append("Split", (x.name, self.integers(channels)), len(channels), {"axis": 1})
        return [Tensor(name, size, x.power) for name, size in zip(names, channels, strict=True)]

    def _shape(self, shape: Sequence[Extent]) -> str:
        if all(isinstance(size, int) for size in shape):
            return self.integers(shape)
        return self.node("Concat", *(self.integers([s]) if isinstance(s, int) else s for s in shape), axis=0)

    def _append(self, op: str, inputs: Sequence[str], results: int, attributes: Mapping[str, Any]) -> list[str]:
        stem = f"/{self.scope.replace('.', '/')}/{op}"
        name = f"{stem}_{self._names[stem]}" if self._names[stem] else stem
        self._names[stem] += 1
        outputs = [f"{name}_output_{index}" for index in range(results)]
        node = self._graph.node.add(op_type=op, name=name, input=inputs, output=outputs)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in sorted(attributes.items()))
        return outputs


def state_dict(model: onnx.ModelProto) -> Weights:
    """The parameters of a finished graph, with the names and shapes that they have in PyTorch."""
    arrays = ((tensor.name, numpy_helper.to_array(tensor)) for tensor in model.graph.initializer)
    return {name.removesuffix(TRANSPOSED): array.T if name.endswith(TRANSPOSED) else array for name, array in arrays}


def _batched(name: str, shape: Sequence[int | str], dtype: DTypeLike) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])
