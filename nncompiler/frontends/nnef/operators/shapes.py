"""Operators that make tensors or move their elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.types import format_shape
from ...common.lowering import Table
from ...common.network import check_shape
from ...common.weights import stored_weight
from ..tensors import element_type
from .borders import Border, Padding, extend


def constant(*, shape: Sequence[int], value: Sequence[Any], dtype: str) -> Node:
    """A single value stays a view, so that it takes no room and can follow the batch size."""
    check_shape(shape)
    require(len(value) in (1, prod(shape)), f"{len(value)} values do not fill shape {format_shape(shape)}")
    values = np.array(value, element_type(dtype))
    return build.broadcast(build.constant(values.reshape(() if len(value) == 1 else shape)), shape)


def slice_(x: Node, *, axes: Sequence[int], begin: Sequence[int], end: Sequence[int], stride: Sequence[int]) -> Node:
    """An end of 0 means the end of the axis, if every stride is 1."""
    steps = stride or [1] * len(axes)
    require(len(axes) == len(begin) == len(end) == len(steps), "axes, begin, end and stride differ in length")
    for axis, start, stop, step in zip(axes, begin, end, steps, strict=True):
        x = build.slice_axis(x, axis, start, None if stop == 0 and set(steps) == {1} else stop, step)
    return x


def unstack(x: Node, *, results: int, axis: int) -> list[Node]:
    extent = x.shape[build.normalize_axis(axis, x.rank)]
    require(extent == results, f"it gives {extent} output(s), not {results}")
    return [build.squeeze(part, [axis]) for part in nn.split(x, axis, [1] * extent)]


def pad(x: Node, *, padding: Padding, border: Border, value: float) -> Node:
    require(border != "ignore", "it cannot pad with the border 'ignore'")
    require(len(padding) == x.rank, f"its padding has {len(padding)} entries for {x.rank} axes")
    return extend(x, [(before, after) for before, after in padding], border, value)


def copy_n(x: Node, *, results: int, times: int) -> list[Node]:
    require(times == results, f"it gives {times} output(s), not {results}")
    return [x] * times


OPERATORS: Table = {
    "variable": stored_weight,
    "constant": constant,
    "copy": lambda x: x,
    "copy_n": copy_n,
    "reshape": lambda x, *, shape, axis_start, axis_count: nn.reshape_axes(x, shape, axis_start, axis_count),
    "squeeze": lambda x, *, axes: build.squeeze(x, axes),
    "unsqueeze": lambda x, *, axes: build.unsqueeze(x, axes),
    "transpose": lambda x, *, axes: build.transpose(x, [*axes, *range(len(axes), x.rank)]),
    "concat": lambda *parts, axis: build.concat(parts, axis),
    "stack": lambda *parts, axis: build.concat([build.unsqueeze(part, [axis]) for part in parts], axis),
    "split": lambda x, *, axis, ratios: nn.split(x, axis, ratios),
    "unstack": unstack,
    "slice": slice_,
    "tile": lambda x, *, repeats: nn.tile(x, repeats),
    "pad": pad,
    "gather": lambda x, indices, *, axis: build.gather(x, indices, axis),
}
