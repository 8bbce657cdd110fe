"""One operator with its operands and attributes, and the model that holds just that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

_OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}

Bounds = tuple[Any, Any]  # Two numbers, or two rows of them for the last axis.


@dataclass(frozen=True)
class Random:
    """A tensor that is drawn only when its case runs: uniformly from `between`, or else from a normal distribution."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    between: Bounds | None = None
    is_distinct: bool = False
    is_weight: bool = False

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        if self.between is None:
            return rng.standard_normal(self.shape, np.float32).astype(self.dtype)
        if self.is_distinct:
            return rng.choice(np.arange(*self.between, dtype=self.dtype), self.shape, replace=False)
        values = rng.uniform(*self.between, self.shape)
        return np.asarray(values if self.dtype.kind == "f" else np.floor(values), self.dtype)

    def __str__(self) -> str:
        return f"{'' if self.dtype == np.float32 else self.dtype}[{','.join(map(str, self.shape))}]"


def real(*shape: int, between: Bounds | None = None, dtype: DTypeLike = np.float32) -> Random:
    return Random(shape, np.dtype(dtype), between)


def whole(*shape: int, between: tuple[int, int] = (0, 100), dtype: DTypeLike = np.int64) -> Random:
    return Random(shape, np.dtype(dtype), between)


def distinct(*shape: int, below: int) -> Random:
    return Random(shape, np.dtype(np.int64), (0, below), is_distinct=True)


def mask(*shape: int) -> Random:
    return Random(shape, np.dtype(bool), (0, 2))


def weight(tensor: Random) -> Random:
    return replace(tensor, is_weight=True)


def weights(*shape: int) -> Random:
    """Small enough for a product by them to keep its activations from saturating."""
    return weight(real(*shape, between=(-0.1, 0.1)))


class Case:
    """An operand is a `Random`, None if it is left out, or a constant. Python's floats stand for float32.

    `operator` is a name, after its domain if that is not the standard one. `tolerance` bounds the error of an output
    relative to its norm. It is None where the outputs are random, so that only their means and spreads can agree.
    `version` is the standard opset. Subgraphs see the operands, and then what is `captured`, as x0, x1 and so on.
    """

    def __init__(
        self,
        operator: str,
        *operands: Any,
        outputs: int = 1,
        version: int = _OPSETS[""],
        captured: Sequence[Random] = (),
        tolerance: float | None = 1e-4,
        **attributes: Any,
    ) -> None:
        self.domain, _, self.operator = operator.rpartition(".")
        self.operands, self.attributes = operands, attributes
        self.outputs, self.version, self.captured, self.tolerance = outputs, version, captured, tolerance

    def __str__(self) -> str:
        operands = (_brief(x) for x in self.operands[:4] if x is not None)
        attributes = (f"{name}={_brief(value)}" for name, value in self.attributes.items())
        return " ".join([f"{self.domain}.{self.operator}".lstrip("."), *operands, *attributes])

    def build(self) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
        """The model and its inputs."""
        rng = np.random.default_rng(0)
        tensors = [*self.operands, *self.captured]
        names = ["" if x is None else f"x{number}" for number, x in enumerate(tensors)]
        feeds, constants = {}, []
        for name, x in zip(names, tensors, strict=True):
            if isinstance(x, Random) and not x.is_weight:
                feeds[name] = x.draw(rng)
            elif x is not None:
                constants.append(numpy_helper.from_array(x.draw(rng) if isinstance(x, Random) else _constant(x), name))
        results = [f"y{number}" for number in range(self.outputs)]
        node = helper.make_node(
            self.operator, names[: len(self.operands)], results, domain=self.domain, **self.attributes
        )
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        graph = helper.make_graph([node], self.operator, inputs, outputs, constants)
        opsets = {self.domain: _OPSETS[self.domain], "": self.version}
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def _constant(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == float and isinstance(value, float | list) else array


def _brief(value: Any) -> str:
    if isinstance(value, onnx.GraphProto):
        return str(value.name)
    text = str(value).replace(" ", "")
    return text if len(text) <= 24 else "..."
