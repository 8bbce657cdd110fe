"""The inputs that a bundle is checked on: seeded ones of three kinds, and the user's own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...ir import Array, Graph, Shape, TensorType, blame, require
from ...ir.archives import read_archive
from ...ir.live import bind, dimensions_of
from ...ir.printer import format_shapes
from ...ir.sizes import high
from ...ir.types import format_range
from ...passes.processing import channel_axis
from ..compilation import Compilation, Trial, Variant
from .points import Point, Points

_PERIOD = 11


def _stripes(shape: Shape) -> Array:
    """True in all channels of bands of positions. They are wider than a window, and do not keep step with tiles."""
    if len(shape) >= 4:
        axes = set(range(1, len(shape))) - {channel_axis(shape)}
    else:
        axes = set(sorted(range(len(shape)), key=lambda axis: shape[axis])[-1:])
    stripes, positions = np.zeros(shape, bool), np.indices(shape, sparse=True)
    for axis in axes:
        stripes |= 2 * (positions[axis] % _PERIOD) > min(shape[axis], _PERIOD)
    return stripes


def _draw(type: TensorType, random: np.random.Generator, kind: str = "normal", loudest: float = 1) -> Array:
    """Bytes span their range, and wider integers, which are often indices or masks, are 0 or 1."""
    if type.dtype.kind != "f":
        is_byte = type.dtype.itemsize == 1 and type.dtype.kind != "b"
        return np.asarray(random.integers(256 if is_byte else 2, size=type.shape)).astype(type.dtype)
    x = np.asarray(random.standard_normal(type.shape))
    if kind != "normal" and type.size >= 4:
        gaps = _stripes(type.shape)
        x = np.where(gaps, 0, x.clip(0)) if kind == "sparse" else np.where(gaps, x, x * loudest)
    return x.astype(type.dtype)


def _given(graph: Graph, point: Point) -> dict[str, TensorType]:
    """The inputs of a caller."""
    return {name: bind(x.type, point) for name, x in graph.inputs.items() if name not in graph.state.values()}


def _new_state(graph: Graph, point: Point) -> dict[str, Array]:
    return {
        name: np.zeros(bind(graph.inputs[name].shape, point), graph.inputs[name].dtype) for name in graph.state.values()
    }


def normal_feeds(graph: Graph, point: Point) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {name: _draw(type, random) for name, type in _given(graph, point).items()} | _new_state(graph, point)


def seeded_trials(graph: Graph, loudest: float, serves: Callable[[Mapping[str, Shape]], bool]) -> Iterator[Trial]:
    """Floats are normal. At the last size they are then half zeros, with gaps, and then loud but for those gaps."""
    random = np.random.default_rng(0)
    points = Points(graph, lambda point: serves({name: x.shape for name, x in _given(graph, point).items()})).chosen()
    for point in points:
        for kind in ("normal", "sparse", "wide-ranged") if point is points[-1] else ("normal",):
            feeds = {name: _draw(type, random, kind, loudest) for name, type in _given(graph, point).items()}
            yield Trial(f"{kind} inputs", feeds | _new_state(graph, point), is_extreme=kind != "normal")


def next_trial(graph: Graph, trial: Trial, outputs: Mapping[str, Array], *, seed: int) -> Trial | None:
    """New inputs of the same sizes, if there is state and it has room for them. Extreme ones are not carried on."""
    held = {input: outputs[output] for output, input in graph.state.items()}
    point = None if trial.is_extreme or not held else _point_of(graph, trial.feeds | held)
    if point is None or any(bind(graph.inputs[name].shape, point) != value.shape for name, value in held.items()):
        return None
    random = np.random.default_rng(seed)
    return Trial(trial.name, {name: _draw(type, random) for name, type in _given(graph, point).items()} | held)


def _point_of(graph: Graph, arrays: Mapping[str, Array]) -> Point | None:
    """If they are within its ranges. A dimension that only a missing array has takes its low end."""
    point: Point = {}
    for symbol, (name, axis) in dimensions_of(graph).items():
        extent = next(iter(arrays[name].shape[axis:]), -1) if name in arrays else symbol.extents[0]
        if extent not in symbol.extents:
            return None
        point[symbol] = extent // symbol.step
    return point


def read_trials(unit: Compilation, *, path: Path) -> Compilation:
    """For each plan, the user's inputs if it serves their shapes, as many rows at a time as it takes."""
    variants, ports = unit.variants, _given(unit.variants[0].graph, {})
    arrays = dict(zip(ports, read_archive(path, list(ports)), strict=True))
    with blame(repr(str(path))):
        for name, port in ports.items():
            require(arrays[name].dtype == port.dtype, f"{name!r} must be {port.dtype}, not {arrays[name].dtype}")
        trials = [[Trial(f"the inputs in {path.name!r}", feeds) for feeds in _cut(arrays, v)] for v in variants]
        served = "; ".join(dict.fromkeys(map(_served, (variant.graph for variant in variants))))
        require(any(trials), f"it holds {format_shapes(arrays)}, but the plans are for {served}")
    return unit.with_variants([replace(variant, trials=own) for variant, own in zip(variants, trials, strict=True)])


def _served(graph: Graph) -> str:
    ranges = ", ".join(f"{symbol.name}={format_range(symbol.extents)}" for symbol in dimensions_of(graph))
    return format_shapes({name: graph.inputs[name] for name in _given(graph, {})}) + f" with {ranges}" * bool(ranges)


def _cut(arrays: Mapping[str, Array], variant: Variant) -> Iterator[dict[str, Array]]:
    """A last batch that the plan does not take is filled up with the first rows."""
    graph, batched = variant.graph, variant.batched_inputs
    rows = {arrays[name].shape[:1] for name in batched} or {(1,)}
    if len(rows) > 1 or () in rows:
        return
    (count,), batch = rows.pop(), graph.inputs[batched[0]].shape[0] if batched else 1
    for start in range(0, count, high(batch)):
        for size in (min(count - start, high(batch)), high(batch)):
            taken = np.arange(start, start + size) % count
            part = {name: array[taken] if name in batched else array for name, array in arrays.items()}
            point = _point_of(graph, part)
            if point is not None and all(part[name].shape == type.shape for name, type in _given(graph, point).items()):
                yield part | _new_state(graph, point)
                break
