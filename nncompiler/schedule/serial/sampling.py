"""Sampling. The whole device sums up short runs of logits, and one team then reads only the runs that can matter."""

from collections.abc import Callable
from math import inf
from typing import Any

from ...ir import Node, build
from ...ir.expr import Expr, Fold, call, literal, select
from ...ir.index import Affine, affine, atoms, variable
from ...ir.scalar import Monoid
from ...ir.types import FLOAT32, INT32, ceil_div
from ...targets import Target
from ..storage import Tensor
from .common import SerialBuilder

_RUN = 32
_LARGEST_TEAM = 256


def _team(runs: int, target: Target) -> int:
    """Each member needs under two words of local memory."""
    most = 1 if target.is_cpu else min(target.max_work_group, target.usable_local_memory // 16, _LARGEST_TEAM, runs)
    return 1 << max(most.bit_length() - 1, 0)


def _weight(logit: Expr, greatest: Expr, temperature: Expr) -> Expr:
    below = call("div", call("sub", logit, greatest), temperature)
    return select(call("eq", logit, greatest), literal(1, FLOAT32), call("exp", below))


def sample(builder: SerialBuilder, node: Node) -> None:
    group, (given, *settings) = builder.group, node.inputs
    runs = ceil_div(given.size, _RUN)
    logits = group.operand(build.pad(given, [(0, runs * _RUN - given.size)], fill=-inf))
    run, place = variable("i", runs), variable("r", _RUN)

    def summary(stem: str, monoid: Monoid, term: Callable[[Expr], Expr]) -> Tensor:
        tensor, fold = group.scratch((runs,)), Fold(monoid, atoms([place]), term(logit(run * _RUN + place)), FLOAT32)
        group.loop(stem, (run,), tensor.store((run,), fold))
        return tensor

    def logit(position: Affine) -> Expr:
        return logits((position,))

    team, peaks = _team(runs, group.target), summary("peaks", Monoid.MAX, lambda x: x)
    context: dict[str, Any] = {"run": _RUN, "runs": runs, "logit": logit, "peaks": peaks}
    if not settings:
        return builder.launch("sample_best", f"the greatest of {given.size} logits", (1,), team, **context)

    numbers = [group.read(settings[0], (affine(number),)) for number in range(settings[0].size)]
    masses = summary("masses", Monoid.SUM, lambda x: _weight(x, peaks.load((run,)), numbers[0]))
    share = ceil_div(runs, team)
    room = (share * _RUN * team,)
    return builder.launch(
        "sample_draw",
        f"a draw from {given.size} logits",
        (1,),
        team,
        **context,
        vocabulary=given.size,
        share=share,
        masses=masses,
        settings=numbers,
        weight=_weight,
        values=group.scratch(room).buffer,
        weights=group.scratch(room).buffer,
        origins=group.scratch(room, dtype=INT32).buffer,
    )
