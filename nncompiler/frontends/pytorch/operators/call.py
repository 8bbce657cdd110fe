"""What a lowering may ask for besides its arguments. It gets a Call if it has a keyword named `call`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ....ir import CompileError, DType, Monoid, Node, Shape, build, require
from ....ir.interpreter import static_value
from ....ir.nn import random
from ....ir.ops import Constant, Elementwise, Sliding
from ....ir.types import FLOAT32

Lowering: TypeAlias = Callable[..., Any]
Table: TypeAlias = dict[str, Lowering]
Value: TypeAlias = Node | float
Ints: TypeAlias = Sequence[int]


class Check(NamedTuple):
    """What eager PyTorch would raise if the scalar `holds` turned out false."""

    holds: Node
    error: type[Exception]
    message: str


@dataclass
class Session:
    """What the operators of one graph share."""

    key: random.Key | None = None
    draws: int = 0
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Call:
    session: Session
    name: str
    dtypes: Sequence[DType | None]  # Of the results.
    source_order: Callable[
        [], tuple[int, ...] | None
    ]  # How the first argument fills its storage in PyTorch, if it does.
    is_bfloat16: bool  # Whether that is the type in which PyTorch yields its result, or compares.

    @property
    def dtype(self) -> DType:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def uniform(self, shape: Shape) -> Node:
        if self.session.key is None:
            raise CompileError("it draws random numbers, which a bundle cannot: call eval() on the model first")
        self.session.draws += 1
        return random.uniform(random.stream(self.session.key, self.session.draws), shape)

    def check(self, holds: Node, error: type[Exception], message: str) -> None:
        """Require every element of `holds`: now if they are known, and otherwise on each run."""
        everywhere = build.reduce(Monoid.MIN, holds, range(holds.rank), keepdims=False)
        if isinstance(holds.op, Constant):
            require(static_value(everywhere), message)
        else:
            self.session.checks.append(Check(everywhere, error, f"{self.name}: {message}"))


def tensor(value: Value, dtype: DType) -> Node:
    """A whole number that `dtype` cannot hold wraps around."""
    return build.cast(value if isinstance(value, Node) else build.constant(value), dtype)


def as_bfloat16(value: Value) -> Node:
    x, rounding = tensor(value, FLOAT32), Elementwise("round_bfloat16")
    return x if x.op == rounding else build.apply(rounding, x)


def filled(shape: Ints, value: Value, dtype: DType) -> Node:
    return build.broadcast(tensor(value, dtype), shape)


def per_axis(values: Ints | int, rank: int) -> list[int]:
    """One number may stand for all the spatial axes."""
    given = [values] if isinstance(values, int) else list(values)
    return given * rank if len(given) == 1 else given


def sliding_window(
    rank: int, kernel: Ints, stride: Ints, padding: Ints | int, dilation: Ints | int = 1
) -> list[Sliding]:
    """A pool may leave its stride empty, for that of its kernel."""
    axes = zip(*(per_axis(values, rank) for values in (kernel, stride or kernel, dilation, padding)), strict=True)
    return [Sliding(size, step, gap, pad, pad) for size, step, gap, pad in axes]
