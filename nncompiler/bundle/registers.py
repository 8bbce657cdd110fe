"""Live extents as a runner computes them: instructions on registers, each placed as early as it can run."""

from typing import Any, TypeAlias

from ..ir.sizes import Condition, Dimension, Extent, Factor, Measured, Size, Symbol, symbols_of
from ..ir.sizes.arithmetic import Common, Excess, Floor, Opaque

Value: TypeAlias = int | dict[str, int]
Instruction: TypeAlias = list[Any]
Step: TypeAlias = dict[str, Any]


class Registers:
    """Symbols are defined in the order in which a run meets them. What needs one is computed where it is defined."""

    def __init__(self) -> None:
        self.count = 0
        self.entry: list[Instruction] = []
        self._registers: dict[Extent, int] = {}
        self._homes: dict[Symbol, list[Instruction]] = {}

    def define(self, symbol: Symbol, home: list[Instruction]) -> int:
        """The register that a runner sets before it runs the instructions in `home`."""
        if symbol in self._homes:
            self._forget(symbol)
        register, self._homes[symbol] = self.fresh(), home
        if isinstance(symbol, Dimension) and symbol.step > 1:
            self._registers[symbol.extent] = register
            self._registers[symbol.size] = self._emit(home, "div", {"size": register}, symbol.step)["size"]
        else:
            self._registers[symbol.size] = register
        return register

    def read(self, symbol: Measured, tensor: Any) -> list[Step]:
        """The steps that read a number back, refuse it if it is out of range, and compute what follows from it."""
        unchecked, early, late = Symbol("unchecked", -(2**31), 2**31, 0), list[Instruction](), list[Instruction]()
        register = self.define(symbol, late)
        self._registers[unchecked.size], self._homes[unchecked] = register, early
        checks = list(map(self.check, symbol.conditions(unchecked.size)))
        self._forget(unchecked)
        return [{"read": register, "tensor": tensor}, {"compute": early}, *checks, {"compute": late}]

    def _forget(self, symbol: Symbol) -> None:
        del self._homes[symbol]
        self._registers = {size: at for size, at in self._registers.items() if symbol not in symbols_of(size)}

    def knows(self, *extents: Extent) -> bool:
        return symbols_of(*extents) <= self._homes.keys()

    def check(self, condition: Condition) -> Step:
        parts = [part if isinstance(part, str) else self.value(part) for part in condition.message]
        return {"check": self.value(condition.slack), "message": parts}

    def aside(self) -> "Registers":
        """For what only a profiler needs. Its instructions all go to its own `entry`, on further registers."""
        other = Registers()
        other.count, other._registers = self.count, dict(self._registers)
        other._homes = dict.fromkeys(self._homes, other.entry)
        return other

    def fresh(self) -> int:
        self.count += 1
        return self.count - 1

    def value(self, extent: Extent) -> Value:
        if not isinstance(extent, Size):
            return int(extent)
        if extent not in self._registers:
            assert self.knows(extent), f"{extent} is needed before it is known"
            home = next(home for symbol, home in reversed(self._homes.items()) if symbol in extent.symbols)
            self._registers[extent] = self._polynomial(extent, home)["size"]
        return {"size": self._registers[extent]}

    def _emit(self, home: list[Instruction], operation: str, a: Value, b: Value) -> dict[str, int]:
        home.append([self.fresh(), operation, a, b])
        return {"size": home[-1][0]}

    def _polynomial(self, size: Size, home: list[Instruction]) -> dict[str, int]:
        *others, (monomial, coefficient) = size.terms
        if others:
            rest = Size(tuple(others))
            return self._emit(home, "add", self.value(rest), self.value(size - rest))
        if coefficient != 1:
            return self._emit(home, "mul", self.value(size // coefficient), coefficient)
        first, *more = monomial
        if more:
            return self._emit(home, "mul", self.value(first.size), self.value(Size(((tuple(more), 1),))))
        return self._factor(first, home)

    def _factor(self, factor: Factor, home: list[Instruction]) -> dict[str, int]:
        first, *others = map(self.value, factor.operands)
        match factor:
            case Floor():
                return self._emit(home, "div", first, *others)
            case Excess():
                return self._emit(home, "max", first, 0)
            case Common():  # The largest, unless one is 0.
                largest, unit = first, self._emit(home, "min", first, 1)
                for other in others:
                    largest, unit = self._emit(home, "max", largest, other), self._emit(home, "min", unit, other)
                return self._emit(home, "mul", largest, unit)
        assert isinstance(factor, Opaque) and isinstance(first, dict)
        return first
