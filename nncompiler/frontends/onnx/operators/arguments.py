"""Read the arguments of a lowering that must be known at compile time, be they attributes or inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from ....ir import Array, CompileError, Node, require
from ....ir.build import normalize_axis
from ....ir.graph import KEY, postorder
from ....ir.interpreter import static_value
from ....ir.live import find_measures
from ....ir.ops import Extents, Input
from ....ir.sizes import Extent, is_live
from ..values import Value

Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
Table: TypeAlias = dict[str, Lowering | Mapping[int, Lowering]]
Ints: TypeAlias = Node | Sequence[int] | None
Floats: TypeAlias = Node | Sequence[float] | None

T = TypeVar("T")

EXTENT_LIMIT = 2**31  # Positions along an axis are int32.
CUT = "--outputs can cut the graph before it"


class NeedsValuesError(CompileError):
    """A shape or a choice depends on the values of `inputs`. The model might compile if those were constants."""

    inputs: frozenset[str] = frozenset()


def depends_on_data(nodes: Sequence[Node], subject: str, advice: str = f"; {CUT}") -> NeedsValuesError:
    sources = postorder([*nodes, *find_measures(nodes).values()])
    read = {source.op.name for source in sources if isinstance(source.op, Input)}
    names, unnamed = sorted(read - {KEY}), "a random number" if KEY in read else "what is known only at run time"
    cause = f"the values of input {', '.join(map(repr, names))}" if names else unnamed
    error = NeedsValuesError(f"{subject}depends on {cause}{advice}")
    error.inputs = frozenset(names)
    return error


def needs_values(node: Node, what: str) -> NeedsValuesError:
    return depends_on_data([node], f"{what} must be known at compile time, but ")


def known(value: Node | Sequence[float] | None, name: str) -> Array:
    """The elements of an argument as a vector, which is empty if the argument is left out."""
    if not isinstance(value, Node):
        return np.array(value or ()).ravel()
    array = static_value(value)
    if array is None:
        raise needs_values(value, f"its {name!r}")
    return array.ravel()


def _elements(value: Node | Sequence[float] | None, name: str) -> Array:
    return value.op.array.ravel() if isinstance(value, Node) and isinstance(value.op, Extents) else known(value, name)


def ints(value: Ints, name: str) -> list[Extent]:
    """Any of them may be live."""
    return [n if is_live(n) else int(n) for n in _elements(value, name)]


def scalar(value: Node, name: str) -> Array:
    """Its `item()` may be a live extent."""
    require(value.size == 1, f"its {name!r} must be a single value, not {value.size}")
    return _elements(value, name).reshape(())


def integer(value: Node, name: str) -> Extent:
    number = scalar(value, name).item()
    return number if is_live(number) else int(number)


def distinct_axes(axes: Ints, rank: int) -> list[int]:
    """The given axes, counted from the front and in their given order."""
    given = ints(axes, "axes")
    normalized = [normalize_axis(axis, rank) for axis in given]
    require(len(set(normalized)) == len(given), f"axes {given} repeat")
    return normalized


def axes_from(axis: int, rank: int) -> range:
    return range(normalize_axis(axis, rank), rank)


def counted(values: Sequence[T], count: int, name: str) -> Sequence[T]:
    require(len(values) == count, f"its {name!r} must have {count} value(s), not {len(values)}")
    return values


def choose(name: str, value: str, choices: Mapping[str, T]) -> T:
    require(value in choices, f"{name} {value!r} is not one of {', '.join(map(repr, choices))}")
    return choices[value]
