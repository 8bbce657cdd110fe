"""When a size stops being compiled in, and how much room it gets from then on."""

import warnings

from ..ir import CompileError, TensorType, build
from ..ir.sizes import Dimension, Extent, symbols_of
from ..ir.types import UINT8

_LEAST_BOUND = 16
_HEADROOM = 1.25

# What compiling for a range may raise. NumPy has errors of its own for an extent that is not a number.
NEEDS_FIXED_SIZES = (CompileError, TypeError, ValueError)


class Ranges:
    """A size is fixed until it first varies. Its bound is then a power of two, which moves only when it is passed."""

    def __init__(self, *, expects_change: bool = False) -> None:
        self._expects_change = expects_change
        self._largest: dict[str, int] = {}  # Of the sizes that have set a bound, and so what kernels are chosen for.
        self._bounds: dict[str, int] = {}

    def varies(self, name: str, size: int) -> bool:
        """Take note of a size."""
        largest = self._largest.setdefault(name, size)
        if size > self._bounds.get(name, 0) and (size != largest or self._expects_change):
            room = largest if size < largest else max(int(size * _HEADROOM), _LEAST_BOUND)
            self._largest[name], self._bounds[name] = max(size, largest), 1 << (room - 1).bit_length()
        return name in self._bounds

    def extent(self, name: str, least: int, most: float, symbol: str) -> Extent:
        """For a size that varies, and that the model allows within these limits."""
        bound = int(min(self._bounds[name], most))
        return Dimension(symbol, least, bound, min(max(self._largest[name], least), bound), 1, 0, name).size


def declare(builder: build.GraphBuilder, *extents: Extent) -> list[str]:
    """A plan finds each of its dimensions in the shape of an input, so each gets an empty one. Returns their names."""
    sizes = {f"size {symbol.name}": symbol.size for symbol in sorted(symbols_of(*extents), key=str)}
    for name, size in sizes.items():
        builder.input(name, TensorType(UINT8, (size, 0)))
    return list(sizes)


def warn_of_fixed_sizes(reason: Exception) -> None:
    warnings.warn(f"nncompiler compiles this model again for each new shape: {reason}", stacklevel=2)
