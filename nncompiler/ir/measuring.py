"""Make extents of numbers that depend on data. Each read stalls the device, so a number is read only once."""

from dataclasses import dataclass, field, replace

from . import build
from .build import elementwise, where
from .errors import CompileError, require
from .folding import MOST_EXTENTS, elements_of, holds, is_small
from .graph import Node
from .ops import Cast
from .scalar import Monoid
from .sizes import Extent, high, is_live, low, maximum, minimum
from .tracing import Tracer, unknowns_of, without_offset
from .types import FLOAT16, FLOAT32, INT32, INT64

ANY_SIGN = -(1 << 30)  # As `least`, for a number that may be negative.
_LARGEST_READ = 2**31 - 128  # A float32 holds it.
_LARGEST_USEFUL = 1 << 24  # A larger bound gives way to --bound.


class UnboundedError(CompileError):
    """An extent depends on the data in `source`, and nothing bounds it."""

    source: Node


@dataclass(frozen=True)
class Measurer:
    """One for a whole import. `bound` is the most that an extent may reach where the graph does not say."""

    bound: int | None
    layer: str = ""
    checked: list[Extent] = field(default_factory=list)  # Their ranges rest on being read: see `GraphBuilder.finish`.
    _known: dict[Extent, Extent] = field(default_factory=dict)
    _tracer: Tracer = field(default_factory=Tracer)

    def at(self, layer: str) -> "Measurer":
        """The same, for a layer that messages will name."""
        return replace(self, layer=layer)

    def nested(self) -> "Measurer":
        """For a body that may run many times or not at all: what it measures is not known outside it."""
        return replace(self, checked=[], _known=dict(self._known))

    def adopt(self, nested: "Measurer") -> None:
        """What that has measured turns out to be needed here."""
        self.checked.extend(nested.checked)
        self._known.update(nested._known)

    def __call__(
        self, x: Node, what: str, least: int = 0, most: int | None = None, *, clamps: bool = False
    ) -> list[Extent]:
        """The elements of a small tensor as extents. Those of floats are rounded towards zero.

        The runners refuse a value below `least` or above `most`, unless the use `clamps`: it then means the same as
        that end. With no `most`, the graph or `bound` must give one. `what` is a noun, such as "length".
        """
        if (elements := elements_of(x)) is not None:
            return list(elements.flat)
        require(is_small(x), f"its {what} must have a fixed shape, and at most {MOST_EXTENTS} elements")
        x = build.cast(x, INT64) if x.dtype.kind == "f" else x
        names = [f"element {at} of " * (x.size > 1) + f"the {what} of {self.layer!r}" for at in range(x.size)]
        return [self._element(x, at, name, least, most, clamps) for at, name in enumerate(names)]

    def count(self, mask: Node) -> Extent:
        """How many of its elements are true."""
        total = build.reduce(Monoid.SUM, build.cast(mask, INT32), range(mask.rank))
        return minimum(self(total, "count", 0, high(mask.size))[0], mask.size)

    def _traced(self, x: Node, at: int) -> Extent:
        number: Extent = self._tracer.elements(x, self._known).item(at)
        return number

    def _element(self, x: Node, at: int, name: str, least: int, most: int | None, clamps: bool) -> Extent:
        number = self._traced(x, at)
        match unknowns_of(number):
            case [only] if max(-only.low, only.high) <= _LARGEST_USEFUL:  # One read gives all that follows from it.
                self._read(only.size, _saturated(_scalar(only.node, only.at)), name, only.low, only.high)
                number = self._traced(x, at)
            case [only] if number == only.size:
                x, at = only.node, only.at
        if not is_live(number):
            return number
        if clamps:
            assert most is not None
            if not unknowns_of(number) and holds(INT32, number):
                return number
            if not is_live(clamped := minimum(maximum(number, least), most)):
                return clamped
            return self._read(clamped, _saturated(_scalar(x, at), least, most), name, low(clamped), high(clamped))
        if not unknowns_of(number) and high(number) <= max(_LARGEST_USEFUL, self.bound or 0):
            return maximum(number, least)
        most, flag = (min(most, high(number)), "") if most is not None else self._bound_of(number, name, x)
        least = min(max(least, low(number)), most - 1)  # A symbol with one value would be a constant, and never read.
        return self._read(number, _saturated(_scalar(x, at)), name, least, most, flag)

    def _bound_of(self, number: Extent, name: str, source: Node) -> tuple[int, str]:
        """With the flag that raises it, if any."""
        if self.bound is not None and high(number) > _LARGEST_USEFUL:
            return self.bound, "--bound"
        if high(number) < -ANY_SIGN:
            return high(number), ""
        error = UnboundedError(name)
        error.source = source
        raise error

    def _read(self, number: Extent, source: Node, name: str, least: int, most: int, flag: str = "") -> Extent:
        bare = without_offset(number)
        if bare not in self._known:
            extent = build.measure(source, name, least, most, flag)
            self.checked.append(extent)
            self._known[bare], self._known[-bare] = extent + bare - number, number - bare - extent
        return self._known[bare] + number - bare


def _scalar(x: Node, at: int) -> Node:
    """What a cast of a float gives for NaN, or out of range, differs between devices. So the float itself is taken."""
    if isinstance(x.op, Cast) and x.dtype in (INT32, INT64) and x.inputs[0].dtype.kind == "f":
        (x,) = x.inputs
    return build.reshape(build.narrow(build.reshape(x, [x.size]), 0, at, 1), ())


def _saturated(x: Node, least: int = -_LARGEST_READ, most: int = _LARGEST_READ) -> Node:
    """As an int32 between these ends. NaN lies beyond every bound."""
    x = build.cast(x, FLOAT32 if x.dtype == FLOAT16 else INT32 if x.dtype.itemsize < 4 else x.dtype)
    if x.dtype == INT32 and most == _LARGEST_READ:
        return x
    within = elementwise("min", x if x.dtype.kind == "u" else elementwise("max", x, least), most)
    if x.dtype.kind == "f":
        within = where(elementwise("eq", x, x), within, _LARGEST_READ)
    return build.cast(within, INT32)
