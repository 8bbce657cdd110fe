"""Apply `--shape` and `--dim` to the shapes that a model declares."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir import Port, require
from ...ir.sizes import Dimension, Extent, Size, dimension
from ...ir.types import format_range, format_shape

LARGEST_EXTENT = 2**31 - 1  # Kernels index with int.
NO_NAMES = ("None", "?", "-1")  # Some exporters call every open axis by one of these.

log = logging.getLogger("nncompiler")


class ShapeFlags(NamedTuple):
    """A `range` is served by one plan, and any other sequence gets a plan for each size."""

    batch: Sequence[int]
    shape: Mapping[str, Sequence[int | range]]
    dim: Mapping[str, Sequence[int]]


def format_sizes(sizes: int | Sequence[int]) -> str:
    if isinstance(sizes, range):
        return format_range(sizes)
    return str(sizes) if isinstance(sizes, int) else ",".join(map(str, sizes))


@dataclass(frozen=True)
class Unnamed:
    """A dimension that the model leaves open without naming it."""

    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}[{self.axis}]"


Open = str | Unnamed
Pattern = tuple[Extent | Open, ...]


class Given(NamedTuple):
    """The sizes of a dimension, and the flag that gave them."""

    sizes: Sequence[int]
    flag: str

    @classmethod
    def of(cls, sizes: int | Sequence[int], flag: str) -> "Given":
        if isinstance(sizes, int):
            return cls((sizes,), flag)
        return cls(sizes if isinstance(sizes, range) and len(sizes) > 1 else tuple(dict.fromkeys(sizes)), flag)

    @property
    def is_range(self) -> bool:
        return isinstance(self.sizes, range)

    def extents(self, name: object) -> tuple[Extent, ...]:
        """One for each plan."""
        if isinstance(self.sizes, range):
            return (dimension(str(name), self.sizes, self.flag).extent,)
        return tuple(self.sizes)


def apply_flags(inputs: Sequence[Port], flags: ShapeFlags) -> tuple[dict[str, Pattern], dict[Open, Given]]:
    """The shape of each input, and the sizes of those open dimensions that have a flag."""
    inputs, saved = _name_saved_ranges(inputs)
    names = [port.name for port in inputs]
    for name in flags.shape:
        require(name in names, f"--shape names {name!r}, but the model's inputs are {names}")
    named = sorted({extent for port in inputs for extent in port.shape or () if isinstance(extent, str)})
    for name in flags.dim:
        require(name in named, f"--dim names {name!r}, but the model's named dimensions are {named}")

    given: dict[Open, Given] = {}
    placeholders = [name for name in _placeholders(inputs, flags) if name not in saved]
    patterns = {port.name: _pattern(port, flags.shape.get(port.name), placeholders, given) for port in inputs}
    for name, values in flags.dim.items():
        own = Given.of(values, f"--dim {name}")
        if shaped := given.get(name):
            agrees = shaped.sizes == own.sizes if shaped.is_range else shaped.sizes[0] in own.sizes
            both = f"{format_sizes(shaped.sizes)}, and --dim makes it {format_sizes(values)}"
            require(agrees, f"--shape makes dimension {name!r} {both}")
        given[name] = own
    return patterns, {**saved, **given}


def _name_saved_ranges(inputs: Sequence[Port]) -> tuple[list[Port], dict[Open, Given]]:
    """Saved IR comes with live extents. Each of its dimensions is an open one, with its range for a default."""
    symbols = (symbol for port in inputs for n in port.shape or () if isinstance(n, Size) for symbol in n.symbols)
    found: dict[object, Dimension] = {symbol.extent: symbol for symbol in symbols if isinstance(symbol, Dimension)}
    ports = [replace(x, shape=x.shape and tuple(found[n].name if n in found else n for n in x.shape)) for x in inputs]
    return ports, {symbol.name: Given(symbol.extents, symbol.flag) for symbol in found.values()}


def _placeholders(inputs: Sequence[Port], flags: ShapeFlags) -> list[str]:
    """The names that do not stand for one dimension, such as those to which `--shape` gives several sizes."""
    sizes: dict[str, dict[str, None]] = defaultdict(dict)
    for port in inputs:
        for name, extent in zip(port.shape or (), flags.shape.get(port.name, ()), strict=False):
            if isinstance(name, str) and name not in flags.dim:
                sizes[name][format_sizes(Given.of(extent, "").sizes)] = None
    found = [name for name in sizes if len(sizes[name]) > 1]
    for name in found:
        log.warning("--shape gives the dimensions named %r different sizes, [%s]", name, ", ".join(sizes[name]))
    is_fixed = {name: not any(".." in text for text in sizes[name]) for name in sizes}
    return [*found, *(name for name in NO_NAMES if name not in flags.dim and not is_fixed.get(name))]


def _pattern(
    port: Port, shape: Sequence[int | range] | None, placeholders: Collection[str], given: dict[Open, Given]
) -> Pattern:
    """The input's shape with `--shape` applied, which overrides fixed extents and binds open ones."""
    has_shape = port.shape is not None or shape is not None
    require(has_shape, f"input {port.name!r} has no shape: give --shape {port.name}=SHAPE")
    declared = (None,) * len(shape or ()) if port.shape is None else port.shape
    pattern = [Unnamed(port.name, axis) if n is None or n in placeholders else n for axis, n in enumerate(declared)]
    if shape is None:
        return tuple(pattern)
    spelled = format_shape(map(format_sizes, shape))
    mismatch = f"--shape gives {port.name!r} the shape {spelled}, but it is {format_shape(declared)}"
    require(len(shape) == len(pattern), mismatch)
    for axis, (symbol, extent) in enumerate(zip(pattern, shape, strict=True)):
        own = Given.of(extent, f"--shape {port.name}")
        if isinstance(symbol, Open):
            earlier = given.setdefault(symbol, own).sizes
            both = f"both {format_sizes(earlier)} and {format_sizes(own.sizes)}"
            require(earlier == own.sizes, f"--shape makes dimension {symbol!r} {both}")
        elif own.is_range:
            pattern[axis] = Unnamed(port.name, axis)
            given[Unnamed(port.name, axis)] = own
        else:
            pattern[axis] = own.sizes[0]
    return tuple(pattern)
