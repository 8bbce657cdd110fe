"""From a model's declared inputs and the user's flags to the shapes that get plans."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ..ir import Port, Shape, require
from ..ir.sizes import Extent, dimension, is_live
from ..ir.types import format_shape

LARGEST_EXTENT = 2**31 - 1  # Kernels index with int.
_DEFAULT_ROWS = 16  # Of a live batch.

log = logging.getLogger("nncompiler")


class ShapeFlags(NamedTuple):
    """A `range` is served by one plan, and any other sequence gets a plan for each size."""

    batch: Sequence[int]
    shape: Mapping[str, Sequence[int | range]]
    dim: Mapping[str, Sequence[int]]


def format_range(extents: range) -> str:
    return f"{extents[0]}..{extents[-1]}" + (f":{extents.step}" if extents.step > 1 else "")


def _format_sizes(sizes: Sequence[int]) -> str:
    return format_range(sizes) if isinstance(sizes, range) else ",".join(map(str, sizes))


@dataclass(frozen=True)
class ShapeFamily:
    """Input shapes that differ only in the batch size."""

    shapes: Mapping[str, tuple[int | None, ...]]  # None stands for the batch.
    batches: tuple[Extent, ...]  # The sizes that were asked for, if any. With ranges there is one at most.
    is_symbolic: bool  # Whether the model leaves any first dimension open.

    @property
    def batched(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if None in shape]

    @property
    def is_ranged(self) -> bool:
        return is_live(*self.batches, *(n for shape in self.shapes.values() for n in shape if n))

    def at(self, batch: int) -> dict[str, Shape]:
        return {name: tuple(batch if n is None else n for n in shape) for name, shape in self.shapes.items()}


@dataclass(frozen=True)
class _Unnamed:
    """A dimension that the model leaves open without naming it."""

    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}[{self.axis}]"


Symbol = str | _Unnamed
Pattern = tuple[int | Symbol, ...]


class _Given(NamedTuple):
    """The sizes of a dimension, and the flag that gave them."""

    sizes: Sequence[int]
    flag: str

    @classmethod
    def of(cls, sizes: int | Sequence[int], flag: str) -> "_Given":
        if isinstance(sizes, int):
            return cls((sizes,), flag)
        return cls(sizes if isinstance(sizes, range) and len(sizes) > 1 else tuple(dict.fromkeys(sizes)), flag)

    @property
    def is_range(self) -> bool:
        return isinstance(self.sizes, range)

    def extents(self, name: object) -> tuple[Extent, ...]:
        if isinstance(self.sizes, range):
            return (dimension(str(name), self.sizes, self.flag).extent,)
        return tuple(self.sizes)


def families(inputs: Sequence[Port], flags: ShapeFlags) -> list[ShapeFamily]:
    """One family for each combination of `--dim` sizes."""
    names = [port.name for port in inputs]
    for name in flags.shape:
        require(name in names, f"--shape names {name!r}, but the model's inputs are {names}")
    named = sorted({extent for port in inputs for extent in port.shape or () if isinstance(extent, str)})
    for name in flags.dim:
        require(name in named, f"--dim names {name!r}, but the model's named dimensions are {named}")

    bound: dict[Symbol, _Given] = {}
    placeholders = _placeholders(inputs, flags)
    patterns = {port.name: _pattern(port, flags.shape.get(port.name), placeholders, bound) for port in inputs}
    for name, values in flags.dim.items():
        given = _Given.of(values, f"--dim {name}")
        if shaped := bound.get(name):
            agrees = shaped.sizes == given.sizes if shaped.is_range else shaped.sizes[0] in given.sizes
            both = f"{_format_sizes(shaped.sizes)}, and --dim makes it {_format_sizes(values)}"
            require(agrees, f"--shape makes dimension {name!r} {both}")
        bound[name] = given

    batch_symbols = _batch_symbols(list(patterns.values()), bound)
    others = [s for s in dict.fromkeys(s for p in patterns.values() for s in p) if not isinstance(s, int)]
    others = [symbol for symbol in others if symbol not in batch_symbols]
    for port in inputs:
        unbound = [symbol for symbol in patterns[port.name] if symbol in others and symbol not in bound]
        dims = "".join(f" --dim {symbol}=N" for symbol in unbound if isinstance(symbol, str))
        advice = f"give --shape {port.name}=SHAPE" + (f", or{dims}" if dims.count("=N") == len(unbound) else "")
        require(not unbound, f"input {port.name!r} has open dimensions, {format_shape(port.shape or ())}: {advice}")

    has_ranges = any(bound[symbol].is_range for symbol in others if not isinstance(symbol, int))
    batches = _batches(flags.batch, batch_symbols, bound, has_ranges)
    is_symbolic = any(pattern and not isinstance(pattern[0], int) for pattern in patterns.values())
    found = []
    for sizes in product(*(bound[symbol].extents(symbol) for symbol in others if not isinstance(symbol, int))):
        values_of: dict[int | Symbol, int] = dict(zip(others, sizes, strict=True))
        shapes = {
            name: tuple(s if isinstance(s, int) else values_of.get(s) for s in pattern)
            for name, pattern in patterns.items()
        }
        found.append(ShapeFamily(shapes, batches, is_symbolic))
    return found


def _batches(
    flag: Sequence[int], symbols: Sequence[Symbol], bound: Mapping[Symbol, _Given], has_ranges: bool
) -> tuple[Extent, ...]:
    """Beside a range, a list of batch sizes becomes a range too, so that there is only one plan to compile."""
    given = _Given.of(flag, "--batch") if flag else next((bound[s] for s in symbols if s in bound), None)
    if has_ranges and given is None and symbols:
        given = _Given.of(range(1, _DEFAULT_ROWS + 1), "--batch")
    elif has_ranges and given and not given.is_range and (flag or len(given.sizes) > 1):
        given = _Given.of(range(1, min(max(given.sizes), LARGEST_EXTENT) + 1), given.flag)
    name = next((symbol for symbol in symbols if isinstance(symbol, str)), "batch")
    return tuple(sorted(given.extents(name))) if given else ()


def _placeholders(inputs: Sequence[Port], flags: ShapeFlags) -> list[str]:
    """The names to which `--shape` gives several sizes. Some exporters call every open axis "None"."""
    sizes: dict[str, set[int | range]] = defaultdict(set)
    for port in inputs:
        for name, extent in zip(port.shape or (), flags.shape.get(port.name, ()), strict=False):
            if isinstance(name, str) and name not in flags.dim:
                sizes[name].add(extent)
    found = [name for name in sizes if len(sizes[name]) > 1]
    for name in found:
        log.warning(
            "--shape gives the dimensions named %r different sizes, %s",
            name,
            sorted(sizes[name], key=lambda n: n if isinstance(n, int) else n[-1]),
        )
    return found


def _pattern(
    port: Port, given: Sequence[int | range] | None, placeholders: Collection[str], bound: dict[Symbol, _Given]
) -> Pattern:
    """The input's shape with `--shape` applied, which overrides fixed extents and binds open ones."""
    require(
        port.shape is not None or given is not None, f"input {port.name!r} has no shape: give --shape {port.name}=SHAPE"
    )
    declared = (None,) * len(given or ()) if port.shape is None else port.shape
    pattern = [_Unnamed(port.name, axis) if extent is None else extent for axis, extent in enumerate(declared)]
    if given is not None:
        spelled = format_shape(format_range(n) if isinstance(n, range) else n for n in given)
        mismatch = f"--shape gives {port.name!r} the shape {spelled}, but it is {format_shape(declared)}"
        require(len(given) == len(pattern), mismatch)
        for axis, (symbol, extent) in enumerate(zip(pattern, given, strict=True)):
            sizes = _Given.of(extent, f"--shape {port.name}")
            if isinstance(symbol, int) and not sizes.is_range:
                pattern[axis] = sizes.sizes[0]
            elif isinstance(symbol, int) or symbol in placeholders:
                pattern[axis] = _Unnamed(port.name, axis)
                bound[_Unnamed(port.name, axis)] = sizes
            else:
                earlier = bound.setdefault(symbol, sizes).sizes
                both = f"both {_format_sizes(earlier)} and {_format_sizes(sizes.sizes)}"
                require(earlier == sizes.sizes, f"--shape makes dimension {symbol!r} {both}")
    return tuple(pattern)


def _batch_symbols(patterns: Sequence[Pattern], bound: Mapping[Symbol, _Given]) -> list[Symbol]:
    """The open dimensions that only ever come first, unless the user has given them sizes apart."""
    inner = {symbol for pattern in patterns for symbol in pattern[1:]}
    leading = [p[0] for p in patterns if p and not isinstance(p[0], int) and p[0] not in inner]
    given = {symbol: bound[symbol].sizes for symbol in leading if symbol in bound}
    sizes = given.get(leading[0]) if leading else None
    if isinstance(sizes, range):  # Two ranges are two dimensions, even if they are equal.
        leading = [symbol for symbol in leading if symbol == leading[0] or symbol not in given]
    return [symbol for symbol in leading if given.get(symbol, sizes) == sizes and 0 not in (sizes or ())]
