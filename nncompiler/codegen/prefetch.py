"""Loads that a kernel starts long before it needs them."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..ir.expr import TRUE, E, Expr, substitute, walk
from ..ir.index import ZERO, affine
from ..ir.types import BYTES, HALVES, UINT32
from ..schedule.storage import Load, Space, Symbol
from ..schedule.vectors import aligned_load, lane_of
from .opencl import Printer
from .types import stored_type, value_type


@dataclass(frozen=True)
class _Held:
    type: str
    name: str
    load: Load
    symbol: Symbol
    packed: Load | None = None  # The first lane, if it is a vector that moves as words.


class Prefetch:
    """The loads of some expressions, in `slots` sets of registers. The C variable `slot` says which set is meant.

    Narrow elements are widened only where they are used, as any work on a load would wait for it.
    """

    def __init__(
        self,
        printer: Printer,
        name: str,
        exprs: Iterable[Expr],
        slots: int = 1,
        *,
        is_early: bool = False,
        once: bool = False,
    ) -> None:
        """If it `is_early`, nothing but weights can be read yet. What is read only `once` need not stay in a cache."""
        self._printer, self._slots, self._once, seen = printer, slots, once and printer.has_ptx, set[Expr]()
        loads = [x for expr in exprs for x in walk(expr, seen) if isinstance(x, Load)]
        loads = [x for x in loads if not any(isinstance(y, Load) for part in x.operands for y in walk(part))]
        loads = [x for x in loads if x.buffer.space is Space.WEIGHTS or not is_early]
        self._held = [self._hold(f"{name}{number}", load) for number, load in enumerate(loads)]

    def _hold(self, name: str, load: Load) -> _Held:
        lane, text = lane_of(load), f"{name}[slot]"
        width, lanes = (lane.extent, affine(lane)) if lane else (1, ZERO)
        first, type = aligned_load(load, width) if load.guard is TRUE else None, self._printer.type(load.dtype, width)
        if not first or width * load.dtype.itemsize not in (4, 8, 16):
            return _Held(type, name, load, Symbol(text, load.dtype, lanes))
        if load.dtype in HALVES:
            text = f"{self._printer.unpacker(load.dtype, width)}({text})"
        else:
            text = f"as_{stored_type(load.dtype, width)}({text})"
            text = f"convert_{type}({text})" if load.dtype in BYTES else text
        words = value_type(UINT32, width * load.dtype.itemsize // 4)
        return _Held(words, name, load, Symbol(text, load.dtype, lanes), first)

    def declare(self) -> str:
        """With zeros: a register that only a branch sets would stay alive all round the loop of a chain."""
        return "\n".join(f"{held.type} {held.name}[{self._slots}] = {{({held.type})(0)}};" for held in self._held)

    def start(self) -> str:
        return "\n".join(map(self._start, self._held))

    def _start(self, held: _Held) -> str:
        printer, width = self._printer, held.symbol.lane.high + 1
        if held.packed is None:
            return printer.assign(f"{held.name}[slot]", held.load, width)
        read = printer.helper("load_once", held.type) if self._once else "*"
        return f"{held.name}[slot] = {read}((global const {held.type}*)({self._address(held.packed, width)}));"

    def addresses(self) -> list[str]:
        """Of the aligned vectors among the loads."""
        widths = ((held.load, held.symbol.lane.high + 1) for held in self._held)
        return [self._address(first, width) for load, width in widths if (first := aligned_load(load, width))]

    def _address(self, load: Load, width: int) -> str:
        printer = self._printer
        return f"{printer.buffer(load.buffer)} + {printer.inline(printer.address(load.buffer, load.offset, width))}"

    def __call__(self, expr: E) -> E:
        """With those registers in place of the loads."""
        return substitute(expr, {held.load: held.symbol for held in self._held})
