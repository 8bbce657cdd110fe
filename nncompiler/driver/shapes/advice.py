"""The flags to suggest for dimensions that have none. Names and ranks say what is usual, and the graph what can be."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from ...ir import Port
from ...ir.sizes import Dimension, Extent, high, low, symbols_of
from .family import ShapeFamily
from .flags import Given, Unnamed, format_sizes
from .relations import Relations

_LENGTH, _CACHE, _IMAGE, _VOLUME = range(1, 513), range(512), range(32, 1025, 32), range(16, 129, 16)
_AUDIO = range(1, 160001)
_BY_NAME = {"past|cache": _CACHE, "height|width": _IMAGE, "samples|audio|wave": _AUDIO}
_BY_RANK = {4: _IMAGE, 5: _VOLUME}
_MOST_TRIED, _PLAIN_SIZE = 2048, 256

Sizes = Mapping[Dimension, Sequence[int]]


def suggest_ranges(
    family: ShapeFamily, inputs: Sequence[Port], carried: Collection[str], relations: Relations
) -> Sizes:
    return {
        symbol: _fitted(_usual(symbol, family, inputs, carried), symbol, family, relations)
        for symbol in family.unflagged
    }


def suggest_sizes(ranges: Sizes) -> Sizes:
    """For a model that takes no range."""
    return {symbol: [min(own, key=lambda n: abs(n - _PLAIN_SIZE))] for symbol, own in ranges.items()}


def as_flags(family: ShapeFamily, sizes: Sizes) -> str:
    """`--dim` for a dimension with a name, and `--shape` for an input that has any other."""
    origins = family.unflagged.items()
    shaped = dict.fromkeys(origin.input for _, origin in origins if isinstance(origin, Unnamed))
    covered = symbols_of(*(extent for name in shaped for extent in family.shapes[name]))
    dims = {str(origin): sizes[symbol] for symbol, origin in origins if symbol not in covered}
    flags = [
        _flag("--shape", name, "x".join(_spelled(n, family, sizes) for n in family.shapes[name])) for name in shaped
    ]
    return " ".join([*flags, *(_flag("--dim", name, format_sizes(own)) for name, own in dims.items())])


def _flag(flag: str, name: str, value: str) -> str:
    return f"{flag}{'=' if name.startswith('-') else ' '}{shlex.quote(f'{name}={value}')}"


def _spelled(extent: Extent, family: ShapeFamily, sizes: Sizes) -> str:
    """An extent that follows from others has to be spelled too, as the range that it can take."""
    if extent == family.rows.extent:
        extent = next(iter(family.batches), 1)
    for symbol in symbols_of(extent):
        if isinstance(symbol, Dimension) and symbol.extent == extent:
            return format_sizes(sizes.get(symbol, symbol.extents))
    return format_sizes(Given.of(range(low(extent), high(extent) + 1), "").sizes)


def _usual(symbol: Dimension, family: ShapeFamily, inputs: Sequence[Port], carried: Collection[str]) -> range:
    port = next(port for port in inputs if symbol.extent in family.shapes[port.name])
    shape = family.shapes[port.name]
    if port.name in carried:
        return _CACHE
    for words, usual in _BY_NAME.items():
        if re.search(words, symbol.name, re.IGNORECASE):
            return usual
    is_spatial = len(symbols_of(*shape[1:])) > 1 and port.dtype.kind != "i"
    return _BY_RANK.get(len(shape), _LENGTH) if is_spatial else _LENGTH


def _fitted(usual: range, symbol: Dimension, family: ShapeFamily, relations: Relations) -> Sequence[int]:
    """As much of the `usual` range as the model takes, or else any sizes that it does."""
    others = family.unflagged.keys() - {symbol}
    for tried in (usual[:_MOST_TRIED], symbol.extents):
        allowed = relations.allowed(symbol, tried, others)
        if allowed[:1] == [1] and allowed[1:2] != [2]:  # It would only be broadcast.
            del allowed[0]
        if len(allowed) == 1:
            return allowed
        if allowed:
            step = allowed[1] - allowed[0]
            last = next((n for n, after in pairwise(allowed) if after != n + step), allowed[-1])
            goes_on = last + step > tried[-1] and tried != symbol.extents
            return range(allowed[0], (usual[-1] if goes_on else last) + 1, step)
    return usual
