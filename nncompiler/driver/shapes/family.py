"""Find the batch among a model's open dimensions, and the sets of shapes that differ only in it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ...ir import Port, Shape
from ...ir.live import bind
from ...ir.sizes import Dimension, Extent, dimension, high, is_live, symbols_of
from .flags import LARGEST_EXTENT, Given, Open, Pattern, ShapeFlags, apply_flags

_DEFAULT_ROWS = range(1, 17)
_ROOM = 4096  # How far a dimension with no flag is taken to reach, past all the others together.


@dataclass(frozen=True)
class ShapeFamily:
    """Input shapes that differ only in the batch size."""

    shapes: Mapping[str, Shape]
    rows: Dimension  # It stands for the batch in `shapes`, and has the range that a live batch gets with no flag.
    batches: tuple[Extent, ...]  # The sizes that were asked for, if any. Beside a range there is one at most.
    is_symbolic: bool  # Whether the model leaves any first dimension open.
    unflagged: Mapping[Dimension, Open]  # In `shapes`, until it is found what each follows from.

    @property
    def batched(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if shape[:1] == (self.rows.extent,)]

    @property
    def has_ranges(self) -> bool:
        """Besides that of the batch."""
        return bool(symbols_of(*(extent for shape in self.shapes.values() for extent in shape)) - {self.rows})

    def at(self, batch: Extent) -> dict[str, Shape]:
        return {name: bind(shape, {self.rows: batch}) for name, shape in self.shapes.items()}

    def up_to(self, rows: int) -> Extent:
        """A live batch."""
        return dimension(self.rows.name, range(1, rows + 1), self.rows.flag).extent

    def deriving(self, symbol: Dimension, extent: Extent) -> "ShapeFamily":
        shapes = {name: bind(shape, {symbol: extent}) for name, shape in self.shapes.items()}
        left = {other: origin for other, origin in self.unflagged.items() if other is not symbol}
        return replace(self, shapes=shapes, unflagged=left)


def families(inputs: Sequence[Port], flags: ShapeFlags, carried: Collection[str] = ()) -> list[ShapeFamily]:
    """One family for each combination of `--dim` sizes. The `carried` inputs are state."""
    patterns, given = apply_flags(inputs, flags)
    symbols = list(dict.fromkeys(s for pattern in patterns.values() for s in pattern if isinstance(s, Open)))
    batch = _batch_symbols(patterns, given, carried, bool(flags.batch))
    flagged = [symbol for symbol in symbols if symbol in given and symbol not in batch]
    name = next((symbol for symbol in batch if isinstance(symbol, str)), "(batch)" if "batch" in symbols else "batch")
    rows = dimension(name, _DEFAULT_ROWS, "--batch")

    asked = Given.of(flags.batch, "--batch") if flags.batch else next((given[s] for s in batch if s in given), None)
    is_list = asked and not asked.is_range and (flags.batch or len(asked.sizes) > 1)
    if asked and is_list and any(given[symbol].is_range for symbol in flagged):  # So that there is one plan to compile.
        asked = Given.of(range(1, min(max(asked.sizes), LARGEST_EXTENT) + 1), asked.flag)
    batches = tuple(sorted(asked.extents(rows.name))) if asked else ()
    is_symbolic = any(isinstance(s, Open) or is_live(s) for pattern in patterns.values() for s in pattern[:1])

    def family(sizes: Sequence[Extent]) -> ShapeFamily:
        values = dict(zip(flagged, sizes, strict=True)) | dict.fromkeys(batch, rows.extent)
        reach = range(1, sum(map(high, sizes)) + _ROOM + 1)
        unflagged = {dimension(str(symbol), reach, ""): symbol for symbol in symbols if symbol not in values}
        values |= {symbol: stand_in.extent for stand_in, symbol in unflagged.items()}
        shapes = {name: tuple(_extent(s, values) for s in pattern) for name, pattern in patterns.items()}
        return ShapeFamily(shapes, rows, batches, is_symbolic, unflagged)

    return list(map(family, product(*(given[symbol].extents(symbol) for symbol in flagged))))


def _extent(entry: Extent | Open, values: Mapping[Open, Extent]) -> Extent:
    """Saved IR may have an extent that follows from its dimensions."""
    if isinstance(entry, Open):
        return values[entry]
    named = (symbol for symbol in symbols_of(entry) if isinstance(symbol, Dimension) and symbol.name in values)
    return bind(entry, {symbol: values[symbol.name] // symbol.step for symbol in named})


def _batch_symbols(
    patterns: Mapping[str, Pattern], given: Mapping[Open, Given], carried: Collection[str], is_asked: bool
) -> list[Open]:
    """The open dimensions that only ever come first in a caller's inputs, unless the user has given them sizes apart.

    One that has the model's only range is a length, unless a batch `is_asked` for.
    """
    callers = [pattern for name, pattern in patterns.items() if name not in carried]
    inner = {symbol for pattern in callers for symbol in pattern[1:]}
    leading = [p[0] for p in callers if p and isinstance(p[0], Open) and p[0] not in inner]
    sizes = {symbol: given[symbol].sizes for symbol in leading if symbol in given}
    first = sizes.get(leading[0]) if leading else None
    if 0 in (first or ()):
        return []
    if isinstance(first, range):
        is_beside_range = any(own.is_range for symbol, own in given.items() if symbol not in leading)
        return leading[:1] if is_asked or is_beside_range else []
    return [symbol for symbol in leading if sizes.get(symbol, first) == first]
