"""From a model's declared inputs and the user's flags to the concrete shapes that get plans."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ..ir import Port, Shape, require
from ..ir.types import format_shape

log = logging.getLogger("nncompiler")


class ShapeFlags(NamedTuple):
    batch: Sequence[int]
    shape: Mapping[str, Shape]
    dim: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class ShapeFamily:
    """Input shapes that differ only in the batch size."""

    shapes: Mapping[str, tuple[int | None, ...]]  # None stands for the batch.
    batches: tuple[int, ...]  # The sizes that were asked for, if any.
    is_symbolic: bool  # Whether the model leaves any first dimension open.

    @property
    def batched(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if None in shape]

    def at(self, batch: int) -> dict[str, Shape]:
        return {name: tuple(batch if n is None else n for n in shape) for name, shape in self.shapes.items()}


@dataclass(frozen=True)
class _Unnamed:
    """A dimension that the model leaves open without naming it."""

    input: str
    axis: int


Symbol = str | _Unnamed
Pattern = tuple[int | Symbol, ...]


def families(inputs: Sequence[Port], flags: ShapeFlags) -> list[ShapeFamily]:
    """One family for each combination of `--dim` sizes."""
    names = [port.name for port in inputs]
    for name in flags.shape:
        require(name in names, f"--shape names {name!r}, but the model's inputs are {names}")
    named = sorted({extent for port in inputs for extent in port.shape or () if isinstance(extent, str)})
    for name in flags.dim:
        require(name in named, f"--dim names {name!r}, but the model's named dimensions are {named}")

    bound: dict[Symbol, tuple[int, ...]] = {}
    placeholders = _placeholders(inputs, flags)
    patterns = {port.name: _pattern(port, flags.shape.get(port.name), placeholders, bound) for port in inputs}
    for name, values in flags.dim.items():
        shaped = bound.get(name, values)[0]
        listed = ",".join(map(str, values))
        require(shaped in values, f"--shape makes dimension {name!r} {shaped}, and --dim makes it {listed}")
        bound[name] = tuple(dict.fromkeys(values))

    batch_symbols = _batch_symbols(list(patterns.values()), bound)
    batches = tuple(sorted(set(flags.batch or next((bound[s] for s in batch_symbols if s in bound), ()))))
    others = [s for s in dict.fromkeys(s for p in patterns.values() for s in p) if not isinstance(s, int)]
    others = [symbol for symbol in others if symbol not in batch_symbols]
    for port in inputs:
        unbound = [symbol for symbol in patterns[port.name] if symbol in others and symbol not in bound]
        dims = "".join(f" --dim {symbol}=N" for symbol in unbound if isinstance(symbol, str))
        advice = f"give --shape {port.name}=SHAPE" + (f", or{dims}" if dims.count("=N") == len(unbound) else "")
        require(not unbound, f"input {port.name!r} has open dimensions, {format_shape(port.shape or ())}: {advice}")

    is_symbolic = any(pattern and not isinstance(pattern[0], int) for pattern in patterns.values())
    found = []
    for sizes in product(*(bound[symbol] for symbol in others if not isinstance(symbol, int))):
        values_of: dict[int | Symbol, int] = dict(zip(others, sizes, strict=True))
        shapes = {
            name: tuple(s if isinstance(s, int) else values_of.get(s) for s in pattern)
            for name, pattern in patterns.items()
        }
        found.append(ShapeFamily(shapes, batches, is_symbolic))
    return found


def _placeholders(inputs: Sequence[Port], flags: ShapeFlags) -> list[str]:
    """The names to which `--shape` gives several sizes. Some exporters call every open axis "None"."""
    sizes: dict[str, set[int]] = defaultdict(set)
    for port in inputs:
        for name, extent in zip(port.shape or (), flags.shape.get(port.name, ()), strict=False):
            if isinstance(name, str) and name not in flags.dim:
                sizes[name].add(extent)
    found = [name for name in sizes if len(sizes[name]) > 1]
    for name in found:
        log.warning("--shape gives the dimensions named %r different sizes, %s", name, sorted(sizes[name]))
    return found


def _pattern(
    port: Port, given: Shape | None, placeholders: Collection[str], bound: dict[Symbol, tuple[int, ...]]
) -> Pattern:
    """The input's shape with `--shape` applied, which overrides fixed extents and binds open ones."""
    require(
        port.shape is not None or given is not None, f"input {port.name!r} has no shape: give --shape {port.name}=SHAPE"
    )
    declared = (None,) * len(given or ()) if port.shape is None else port.shape
    pattern = [_Unnamed(port.name, axis) if extent is None else extent for axis, extent in enumerate(declared)]
    if given is not None:
        mismatch = f"--shape gives {port.name!r} the shape {format_shape(given)}, but it is {format_shape(declared)}"
        require(len(given) == len(pattern), mismatch)
        for axis, (symbol, extent) in enumerate(zip(pattern, given, strict=True)):
            if isinstance(symbol, int):
                pattern[axis] = extent
            elif symbol in placeholders:
                pattern[axis] = _Unnamed(port.name, axis)
                bound[_Unnamed(port.name, axis)] = (extent,)
            else:
                earlier = bound.setdefault(symbol, (extent,))[0]
                require(earlier == extent, f"--shape makes dimension {symbol!r} both {earlier} and {extent}")
    return tuple(pattern)


def _batch_symbols(patterns: Sequence[Pattern], bound: Mapping[Symbol, tuple[int, ...]]) -> list[Symbol]:
    """The open dimensions that only ever come first, unless the user has given them sizes apart."""
    inner = {symbol for pattern in patterns for symbol in pattern[1:]}
    leading = [p[0] for p in patterns if p and not isinstance(p[0], int) and p[0] not in inner]
    sizes = bound.get(leading[0]) if leading else None
    return [symbol for symbol in leading if bound.get(symbol, sizes) == sizes and 0 not in (sizes or ())]
