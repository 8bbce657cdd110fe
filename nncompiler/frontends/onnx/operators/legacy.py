"""The forms before opset 7 that mean something else than their successors. Any other takes its successor's lowering."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from ....ir import Node, build, nn, require
from ....ir.measuring import Measurer
from ....ir.types import format_shape
from ..tensors import DTYPES, type_name
from . import elementwise, normalization, random, recurrent, resize, shapes, windows
from .arguments import Lowering, choose, integer, scalar
from .signatures import forwards_to

_TYPES = {type_name(code).upper(): dtype for code, dtype in DTYPES.items()}
_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_TRAINING = "training mode is not supported, and a model for inference must set 'is_test'"


class Superseded(NamedTuple):
    until: int  # The first opset that no longer has this form.
    lowering: Lowering


def _broadcasting(op_type: str) -> Lowering:
    successor = cast(Callable[[Node, Node], Node], elementwise.OPERATORS[op_type])

    def lowering(a: Node, b: Node, *, broadcast: int, axis: int | None = None) -> Node:
        """Only `b` is stretched. Its axes line up with those of `a` from `axis` on, or else with the last ones."""
        require(a.dtype == b.dtype, f"its operands have different types: {a.dtype} and {b.dtype}")
        mismatch = f"shapes {format_shape(a.shape)} and {format_shape(b.shape)} differ, and 'broadcast' is not set"
        a = a if broadcast else build.expect(a, b.shape, mismatch)
        if broadcast and axis is not None and b.size != 1:
            rank = a.rank - build.normalize_axis(axis, a.rank)
            require(
                b.rank <= rank, f"shape {format_shape(b.shape)} does not fit {format_shape(a.shape)} at axis {axis}"
            )
            b = nn.with_rank(b, rank)
        return successor(a, nn.stretched(b, a))

    return lowering


def prelu(x: Node, slope: Node) -> Node:
    """A vector of slopes lies along the channels, not along the last axis."""
    return nn.prelu(x, nn.per_channel(slope, x) if slope.rank == 1 < x.rank and slope.size > 1 else slope)


def batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    is_test: int,
    epsilon: float,
    momentum: float,
    spatial: int,
) -> Node | list[Node]:
    require(is_test, _TRAINING)
    return normalization.batch_norm(
        x, scale, bias, mean, variance, outputs=1, epsilon=epsilon, momentum=momentum, spatial=spatial
    )


def dropout(x: Node, *, is_test: int, ratio: float) -> list[Node]:
    require(is_test or ratio == 0, _TRAINING)
    return random.dropout_with_float_mask(x)


@forwards_to(recurrent.gru)
def gru(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    *,
    direction: str,
    linear_before_reset: int = 0,
    **common: Any,
) -> list[Node]:
    """The schema of opset 1 misspells its default direction."""
    direction = "forward" if direction == "foward" else direction
    return recurrent.gru(x, w, r, b, lengths, h, direction=direction, linear_before_reset=linear_before_reset, **common)


def split(
    x: Node, lengths: Node | None = None, *, outputs: int, split: Sequence[int] = (), axis: int = 0
) -> list[Node]:
    require(not (lengths and split), "it has 'split' both as an input and as an attribute")
    return shapes.split_(x, lengths or split, outputs=outputs, axis=axis)


def tile(x: Node, tiles: Node, axis: Node) -> Node:
    along, count = build.normalize_axis(int(scalar(axis, "axis")), x.rank), integer(tiles, "tiles")
    return nn.tile(x, [count if own == along else 1 for own in range(x.rank)])


def upsample(x: Node, *, measure: Measurer, height_scale: float, width_scale: float, mode: str) -> Node:
    modern = choose("mode", mode, {"nearest": "nearest", "bilinear": "linear"})
    return resize.upsample(x, [1, 1, height_scale, width_scale], measure=measure, mode=modern)


OPERATORS: dict[str, Superseded] = {
    **{name: Superseded(7, _broadcasting(name)) for name in _BROADCASTING},
    "AveragePool": Superseded(7, partial(windows.average_pool, count_include_pad=0)),
    "BatchNormalization": Superseded(7, batch_norm),
    "Cast": Superseded(6, lambda x, to: build.cast(x, choose("type", to, _TYPES))),
    "Concat": Superseded(4, lambda *parts, axis=1: build.concat(parts, axis)),
    "Dropout": Superseded(7, dropout),
    "GRU": Superseded(3, gru),
    "Pad": Superseded(2, lambda x, paddings, mode, value: shapes.pad(x, paddings, value, mode=mode)),
    "PRelu": Superseded(7, prelu),
    "Split": Superseded(2, split),
    "Tile": Superseded(6, tile),
    "Upsample": Superseded(7, upsample),
}
