"""The table of live extents, in which each entry is a symbol, or an operation on numbers and earlier entries."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from ..errors import CompileError, blame, require
from ..graph import Node
from ..sizes import Counter, Dimension, Extent, Factor, Measured, Size, common, counter, is_live, maximum
from ..sizes.arithmetic import Common, Excess, Floor

_INT32_LIMIT, _INT64_LIMIT = 2**31, 2**63
_MOST_INTRICATE = 1 << 18  # Far above real models.


def _divide(numerator: Extent, divisor: Extent) -> Extent:
    require(is_live(divisor) or divisor > 0, f"it divides by {divisor}")
    return numerator // divisor


def _maximum(a: Extent, b: Extent) -> Extent:
    """As it was saved, even if it could be simplified: it may have been kept so to make a long sum one factor."""
    return Excess(a).size if isinstance(a, Size) and a.high > 0 == b else maximum(a, b)


_OPERATIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": _divide,
    "max": _maximum,
    "common": common,
}
_intricacies: "WeakKeyDictionary[Size, int]" = WeakKeyDictionary()


def _intricacy(a: Extent) -> int:
    """About the work of spelling it out or finding its bounds. That of a product is at most the product of theirs."""
    if not isinstance(a, Size):
        return 1
    if a not in _intricacies:
        factors = {factor: 2 + sum(map(_intricacy, factor.operands)) for factor in a.factors}
        _intricacies[a] = sum(prod(map(factors.__getitem__, monomial)) for monomial, _ in a.terms)
    return _intricacies[a]


def require_simple(factors: Iterable[Extent]) -> None:
    """A few lines of a file could otherwise multiply out to a polynomial of any length."""
    require(prod(map(_intricacy, factors)) <= _MOST_INTRICATE, "its live extents are too intricate for saved IR")


class SizeWriter:
    """`measures` has the number of the node behind each measured symbol. They enter the table in that order."""

    def __init__(self, measures: Mapping[Measured, int]) -> None:
        self._measures, self._waiting = measures, iter(measures)
        self._entries: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}
        self._written: dict[Factor, object] = {}

    def write(self, a: Extent | Counter) -> object:
        if isinstance(a, Counter):
            return self._factor(a)
        if not isinstance(a, Size):
            return int(a)
        require_simple([a])
        terms = [
            self._operation("mul", [n] * (n != 1 or not monomial) + list(map(self._factor, monomial)))
            for monomial, n in a.terms
        ]
        return self._operation("add", terms)

    def finish(self) -> list[dict[str, Any]]:
        """A measure that nothing uses still refuses a value that is out of its range."""
        for symbol in self._measures:
            self._factor(symbol)
        return self._entries

    def _factor(self, factor: Factor) -> object:
        while factor not in self._written:
            upcoming = next(self._waiting) if isinstance(factor, Measured) else factor
            self._written[upcoming] = self._define(upcoming)
        return self._written[factor]

    def _define(self, factor: Factor) -> object:
        operands = list(map(self.write, factor.operands))
        match factor:
            case Dimension(name, _, _, typical, step, offset, flag):
                limits = {"low": factor.extents[0], "high": factor.extents[-1], "step": step}
                extent = {"op": "dim", "name": name, **limits, "typical": typical * step + offset, "flag": flag}
                return self._operation("div", [self._entry(extent)] + [step] * (step > 1))
            case Measured(name, least, most, typical, _, flag):
                limits = {"node": self._measures[factor], "low": int(least), "high": int(most)}
                return self._entry({"op": "measure", "name": name, **limits, "typical": int(typical), "flag": flag})
            case Counter(trips=trips, most=most, parent=parent):
                loop = {"trips": self.write(trips), "most": int(most), "parent": parent and self._factor(parent)}
                self._entries.append({"op": "counter", **loop})  # Equal loops are still two.
                return {"size": len(self._entries) - 1}
            case Floor():
                return self._operation("div", operands)
            case Excess():
                return self._operation("max", [*operands, 0])
            case Common():
                return self._operation("common", operands)
        raise CompileError(f"saved IR cannot hold the extent {factor}")

    def _operation(self, name: str, operands: Sequence[object]) -> object:
        return operands[0] if len(operands) == 1 else self._entry({"op": name, "of": operands})

    def _entry(self, entry: dict[str, Any]) -> object:
        text = json.dumps(entry)
        if text not in self._numbers:
            self._numbers[text] = len(self._entries)
            self._entries.append(entry)
        return {"size": self._numbers[text]}


class SizeReader:
    """It reads the table only as far as it is asked to, because a measure needs its node. `nodes` grows meanwhile."""

    def __init__(self, entries: Sequence[Mapping[str, Any]], nodes: Mapping[int, Node]) -> None:
        self._entries, self._nodes = entries, nodes
        self._values: list[Extent] = []
        self._names: set[str] = set()
        self._measures: dict[Measured, Node] = {}
        self._counters: dict[int, Counter] = {}

    def read(self, reference: Mapping[str, Any]) -> Extent:
        number = _integer(reference, "size", 0, len(self._entries))
        self._read_up_to(number + 1)
        return self._values[number]

    def read_counter(self, reference: Mapping[str, Any]) -> Counter:
        self.read(reference)
        return self._counters[reference["size"]]

    def finish(self) -> dict[Measured, Node]:
        self._read_up_to(len(self._entries))
        return self._measures

    def _read_up_to(self, count: int) -> None:
        for number in range(len(self._values), count):
            entry = self._entries[number]
            with blame(f"size {number}"):
                symbols = {"dim": self._dimension, "measure": self._measure, "counter": self._counter}
                self._values.append(symbols.get(entry["op"], self._operation)(entry))

    def _dimension(self, entry: Mapping[str, Any]) -> Extent:
        name, least, most, typical, flag = _symbol(entry, 0)
        step = _integer(entry, "step", 1, _INT32_LIMIT)
        require((most - least) % step == 0, f"steps of {step} do not lead from {least} to {most}")
        require(name not in self._names, f"two dimensions are named {name!r}")
        self._names.add(name)
        return Dimension(name, least // step, most // step, typical // step, step, least % step, flag).extent

    def _measure(self, entry: Mapping[str, Any]) -> Extent:
        name, least, most, typical, flag = _symbol(entry, -_INT32_LIMIT)
        require(entry["node"] in self._nodes, f"it is needed before node {entry['node']!r}, which it measures")
        symbol = Measured(name, least, most, typical, self._nodes[entry["node"]], flag)
        self._measures[symbol] = symbol.source
        return symbol.size

    def _counter(self, entry: Mapping[str, Any]) -> Extent:
        parent = entry["parent"] and self._counters[entry["parent"]["size"]]
        made = counter(self._operand(entry["trips"]), _integer(entry, "most", 0, _INT32_LIMIT), parent or None)
        self._counters[len(self._values)] = made
        return made.size

    def _operation(self, entry: Mapping[str, Any]) -> Extent:
        name = entry["op"]
        require(name in _OPERATIONS, f"unknown operation {name!r}")

        def apply(a: Extent, b: Extent) -> Extent:
            require_simple([a, b] if name in ("mul", "div") else [])
            result = _OPERATIONS[name](a, b)
            require_simple([result])
            coefficients = [n for _, n in result.terms] if isinstance(result, Size) else [result]
            require(max(map(abs, coefficients)) < _INT64_LIMIT, "it does not fit in 64 bits")
            return result

        return reduce(apply, map(self._operand, entry["of"]))

    def _operand(self, value: Any) -> Extent:
        if isinstance(value, dict):
            return self._values[_integer(value, "size", 0, len(self._values))]
        require(type(value) is int, f"expected a number or a size, found {value!r}")
        return int(value)


def _integer(entry: Mapping[str, Any], member: str, start: int, stop: int) -> int:
    value = entry[member]
    fits = type(value) is int and start <= value < stop
    require(fits, f"{member!r} must be a whole number from {start} and below {stop}, not {value!r}")
    return int(value)


def _symbol(entry: Mapping[str, Any], floor: int) -> tuple[str, int, int, int, str]:
    """Its name, its least, greatest and typical values, and its flag."""
    require(type(entry["name"]) is type(entry["flag"]) is str, "its name and its flag must be text")
    least = _integer(entry, "low", floor, _INT32_LIMIT)
    most = _integer(entry, "high", least, _INT32_LIMIT)
    return entry["name"], least, most, _integer(entry, "typical", least, most + 1), entry["flag"]
