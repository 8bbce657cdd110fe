"""Apply an operator's ordinary lowering to tensors whose shapes depend on data.

The lowering runs twice on stand-ins, which have a different prime for every count each time. If it makes the same
primitives and constants both times, then it used those extents only as shapes, and each primitive can be lifted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import CompileError, Node, TensorType, require
from ...ir.bounded import Bounded, Count, as_bounded, lift
from ...ir.graph import postorder
from ...ir.ops import Broadcast, Input, Reshape
from .operators.arguments import NeedsValuesError
from .values import Value

_PRIMES = (211, 499)
_STAND_IN = ""  # No input of a model has this name.
_UNFIT = "it cannot take a tensor whose shape depends on run-time data"


class _Trace(NamedTuple):
    given: dict[Node, Bounded]
    made: list[Node]
    results: list[Node]

    @property
    def program(self) -> list[object]:
        """Everything but the shapes."""
        number = {node: position for position, node in enumerate([*self.given, *self.made])}
        ops = [(type(x.op), x.rank) if isinstance(x.op, Reshape | Broadcast) else x.op for x in self.made]
        return [*ops, *([number[x] for x in nodes] for nodes in (*(x.inputs for x in self.made), self.results))]


def _trace(lower: Callable[[Sequence[Value]], Sequence[Value]], inputs: Sequence[Value], prime: int) -> _Trace:
    given = {x: as_bounded(x) for x in inputs if isinstance(x, Node)}

    def stand_in(x: Bounded) -> Node:
        node = Input(_STAND_IN, TensorType(x.dtype, tuple(prime if isinstance(a, Count) else a for a in x.extents)))()
        given[node] = x
        return node

    arguments = [stand_in(x) if isinstance(x, Bounded) else x for x in inputs]
    try:
        values = lower(arguments)
    except NeedsValuesError as error:
        require(_STAND_IN not in error.inputs, "an argument that it needs at compile time depends on run-time data")
        raise
    except CompileError as error:
        raise CompileError(f"{_UNFIT} (with {prime} for each such extent, {error})") from None
    results = [value for value in values if isinstance(value, Node)]
    require(len(results) == len(values), _UNFIT)
    return _Trace(given, postorder(results, known=given), results)


def lower_lifted(lower: Callable[[Sequence[Value]], Sequence[Value]], inputs: Sequence[Value]) -> list[Bounded]:
    first, second = (_trace(lower, inputs, prime) for prime in _PRIMES)
    require(first.program == second.program, _UNFIT)
    lifted = dict(first.given)
    for node, twin in zip(first.made, second.made, strict=True):
        open_axes = [axis for axis in range(node.rank) if node.shape[axis] != twin.shape[axis]]
        lifted[node] = lift(node, open_axes, [lifted[x] for x in node.inputs])
    return [lifted[node] for node in first.results]
