"""The inputs that a bundle is checked on: seeded ones of three kinds, and the user's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...ir import Array, Graph, Node, Shape, blame, require
from ...ir.archives import read_archive
from ...ir.printer import format_shapes
from ...passes.processing import channel_axis
from ..compilation import Compilation, Trial, Variant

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


def seeded_trials(graph: Graph, loudest: float) -> Iterator[Trial]:
    """Floats are normal; then half zeros, with gaps; then `loudest` times as large, but for those gaps.

    Bytes span their range, and wider integers, which are often indices or masks, are 0 or 1.
    """
    random = np.random.default_rng(0)

    def draw(node: Node, kind: str) -> Array:
        if node.dtype.kind != "f":
            is_byte = node.dtype.itemsize == 1 and node.dtype.kind != "b"
            return np.asarray(random.integers(256 if is_byte else 2, size=node.shape))
        x = np.asarray(random.standard_normal(node.shape))
        if kind == "normal" or node.size < 4:
            return x
        gaps = _stripes(node.shape)
        return np.where(gaps, 0, x.clip(0)) if kind == "sparse" else np.where(gaps, x, x * loudest)

    for kind in ("normal", "sparse", "wide-ranged"):
        feeds = {name: draw(node, kind).astype(node.dtype) for name, node in graph.inputs.items()}
        yield Trial(f"{kind} inputs", feeds, is_extreme=kind != "normal")


def read_trials(unit: Compilation, *, path: Path) -> Compilation:
    """For each plan, the user's inputs if it serves their shapes, as many rows at a time as it takes."""
    variants, ports = unit.variants, unit.variants[0].graph.inputs
    arrays = dict(zip(ports, read_archive(path, list(ports)), strict=True))
    with blame(repr(str(path))):
        for name, port in ports.items():
            require(arrays[name].dtype == port.dtype, f"{name!r} must be {port.dtype}, not {arrays[name].dtype}")
        trials = [[Trial(f"the inputs in {path.name!r}", feeds) for feeds in _cut(arrays, v)] for v in variants]
        served = "; ".join(format_shapes(variant.graph.inputs) for variant in variants)
        require(any(trials), f"it holds {format_shapes(arrays)}, but the plans are for {served}")
    return unit.with_variants([replace(variant, trials=own) for variant, own in zip(variants, trials, strict=True)])


def _cut(arrays: Mapping[str, Array], variant: Variant) -> Iterator[dict[str, Array]]:
    """The last batch is filled up with the first rows."""
    ports, batched = variant.graph.inputs, variant.batched_inputs
    rows = next((len(arrays[name]) for name in batched if arrays[name].ndim), 1)
    step = ports[batched[0]].shape[0] if batched else 1
    wanted = {name: (rows, *port.shape[1:]) if name in batched else port.shape for name, port in ports.items()}
    if all(arrays[name].shape == shape for name, shape in wanted.items()):
        for start in range(0, rows, step):
            taken = np.arange(start, start + step) % rows
            yield {name: arrays[name][taken] if name in batched else arrays[name] for name in ports}
