"""PyTorch's symbolic numbers as live extents. Each is a SymPy expression in the sizes that a graph was traced with."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import sympy
import torch

from ...ir import Node, TensorType, build, require
from ...ir.sizes import Extent, high, maximum, minimum
from ...ir.types import FLOAT32

Sizes = Mapping[str, int]  # By the names of their symbols.

_LARGEST_INT = (1 << 31) - 1
_FUNCTIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def symbol_of(value: Any) -> Any:
    """SymPy's symbol, if the value is a whole number that stands for nothing else."""
    return value.node.expr if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol else None


def allowed_range(value: Any) -> tuple[int, float]:
    """Of such a number: the least and the most for which the trace holds. PyTorch traces 0 and 1 apart."""
    known = value.node.shape_env.bound_sympy(value.node.expr)
    return int(max(float(known.lower), 2)), float(known.upper)


def evaluate(value: Any, sizes: Sizes) -> Any:
    """As a Python number."""
    kind: type = value.node.pytype
    return kind(_substituted(value.node.expr, sizes))


def _substituted(expression: Any, sizes: Sizes) -> Any:
    return expression.xreplace({x: sympy.Integer(sizes[x.name]) for x in expression.free_symbols if x.name in sizes})


@dataclass
class Symbols:
    """The extent that each symbol stands for in one graph of ours."""

    extents: Mapping[str, Extent] = field(default_factory=dict)
    reals: dict[str, Any] = field(default_factory=dict)  # The inputs that the host must `evaluate` for each run.

    def knows(self, value: Any) -> bool:
        names = (symbol.name for symbol in value.node.expr.free_symbols) if is_symbolic(value) else [""]
        return bool(self.extents) and all(name in self.extents for name in names)

    def value(self, value: Any, builder: build.GraphBuilder) -> Extent | float | Node:
        """A float that follows a live extent becomes an input, as the host has float64 to work it out in."""
        fixed = {name: extent for name, extent in self.extents.items() if isinstance(extent, int)}
        if not _substituted(value.node.expr, fixed).free_symbols:
            number: float = evaluate(value, fixed)
            return number
        if isinstance(value, torch.SymFloat):
            self.reals[name := f"real {len(self.reals)}"] = value
            return builder.input(name, TensorType(FLOAT32, ()))
        extent = self.extent(value)
        require(high(abs(extent)) <= _LARGEST_INT, f"{value} may not fit 32 bits")
        return extent

    def extent(self, value: Any) -> Extent:
        return value if isinstance(value, int) else self._extent(value.node.expr)

    def _extent(self, expression: Any) -> Extent:
        if expression.is_Symbol:
            require(expression.name in self.extents, f"no input has the size {expression}")
            return self.extents[expression.name]
        if expression.is_Integer:
            return int(expression)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return reduce(operator.mul, [self._extent(expression.base)] * int(expression.exp))
        require(type(expression).__name__ in _FUNCTIONS, f"{expression} is not known until run time")
        return reduce(_FUNCTIONS[type(expression).__name__], map(self._extent, expression.args))
