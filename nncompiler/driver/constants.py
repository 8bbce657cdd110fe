"""`--set`: fix inputs at compile time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..frontends.source import ReadsShapes, ReadsValues, Source
from ..ir import Array, CompileError, DType, Graph, Node, Port, Shape, blame, build, require
from ..ir.archives import read_array
from ..ir.ops import Input
from ..ir.transform import transform, with_inputs
from ..ir.types import format_shape
from .shapes import NO_NAMES


def set_inputs(source: Source, *, constants: Mapping[str, object]) -> Source:
    """Each value is a number, a nested list of them, an array, or the path of a .npy file."""
    ports, values = {port.name: port for port in source.inputs}, {}
    sizes: dict[object, int] = {}
    for name, given in constants.items():
        require(name in ports, f"--set names {name!r}, but the model's inputs are {list(ports)}")
        with blame(f"--set {name!r}"):
            values[name] = _fitted(given, ports[name])
            for symbol, extent in zip(ports.pop(name).shape or (), values[name].shape, strict=False):
                if isinstance(symbol, str) and symbol not in NO_NAMES:
                    earlier = sizes.setdefault(symbol, extent)
                    require(earlier == extent, f"it makes dimension {symbol!r} both {earlier} and {extent}")
    left = (replace(port, shape=port.shape and tuple(sizes.get(n, n) for n in port.shape)) for port in ports.values())
    if isinstance(source, ReadsValues):
        source = source.with_values(values)
        kept = {port.name for port in source.inputs}
        return _Fixed(source, tuple(port for port in left if port.name in kept), {})
    return _Fixed(source, tuple(left), values)


def _fitted(given: object, port: Port) -> Array:
    """An array must have the input's own type and rank. Plain numbers take them, where that leaves no doubt."""
    given = read_array(Path(given)) if isinstance(given, str | os.PathLike) else given
    if isinstance(given, np.ndarray):
        require(given.dtype == port.dtype, f"the input is {port.dtype}, and the array is {given.dtype}")
        value = np.array(given, order="C")
    else:
        value = _converted(given, port.dtype)
        shape = [n if isinstance(n, int) else -1 if value.size > 1 else 1 for n in port.shape or ()]
        is_line = port.shape is not None and sum(n != 1 for n in shape) <= 1
        if value.ndim <= 1 and is_line and prod(shape) in (-1, value.size):
            value = value.reshape(shape)
    if port.shape is not None:
        pairs = zip(port.shape, value.shape, strict=False)
        fits = value.ndim == len(port.shape) and all(n == own for n, own in pairs if isinstance(n, int))
        require(fits, f"the input is {format_shape(port.shape)}, and the value is {format_shape(value.shape)}")
    return value


def _converted(given: object, dtype: DType) -> Array:
    """Floats are rounded to the type. Nothing else may change."""
    elements = np.array(given, object)
    for number in elements.flat:
        if not isinstance(number, int | float | np.number | np.bool_) or isinstance(number, np.complexfloating):
            raise CompileError("give a number, a list of numbers with rows of one length, an array or a .npy file")
        require(_holds(dtype, number), f"the input is {dtype}, which cannot hold {number}")
    return elements.astype(dtype)


def _holds(dtype: DType, number: Any) -> bool:
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(number) < np.inf
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(least <= number <= most and number == int(number))


@dataclass(frozen=True)
class _Fixed:
    """A source with fewer inputs. Those of `values` are replaced once it has been imported."""

    source: Source
    inputs: tuple[Port, ...]
    values: Mapping[str, Array]

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return self.source.output_shapes

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        return self._without_inputs(self.source.build(self._with_values(shapes)))

    def build_for_any_batch(self, shapes: Mapping[str, Shape], batch: int) -> Graph:
        if not isinstance(self.source, ReadsShapes):
            return self.build(shapes)
        return self._without_inputs(self.source.build_for_any_batch(self._with_values(shapes), batch))

    def _with_values(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {**shapes, **{name: value.shape for name, value in self.values.items()}}

    def _without_inputs(self, graph: Graph) -> Graph:
        def fixed(node: Node, inputs: list[Node]) -> Node:
            if isinstance(node.op, Input) and node.op.name in self.values:
                return build.constant(self.values[node.op.name])
            return with_inputs(node, inputs)

        graph = transform(graph, fixed) if self.values else graph
        return replace(graph, inputs={name: x for name, x in graph.inputs.items() if name not in self.values})
