"""Tune whole plans: race each other value of each choice against the best plan so far, and that against the untuned."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest
from statistics import geometric_mean, median

from . import racing
from .decisions import WINNERS_OF, Decisions, Value, Winner
from .entrants import Entrant
from .field import Field
from .rig import Rig
from .subject import Subject
from .winners import Verdict

Change = tuple[str, Value]
Offered = Mapping[str, Sequence[Value]]

_SECONDS_FOR_EACH = 0.1  # That a race goes on for, once it has had its fewest rounds.
_FINAL_SECONDS = 0.5
_PAR = 0.97  # By noise, a case that tuning has not changed may measure this low.

_log = logging.getLogger(__name__)


def untried(offered: Offered, verdict: Verdict) -> list[Change]:
    """Which winners to take, since the rest builds on that. Then one value of every choice, then a second."""
    turns = zip_longest(*([(name, value) for value in values] for name, values in offered.items()))
    changes = [change for turn in turns for change in turn if change and change not in verdict.tried]
    return sorted(changes, key=lambda change: not change[0].startswith(WINNERS_OF))


class PlanTuner(AbstractContextManager["PlanTuner"]):
    """The leader is the best plan with the latest winners. The verdict is the best with any."""

    def __init__(self, rig: Rig, subject: Subject, verdict: Verdict) -> None:
        self._rig, self._key, self._verdict = rig, subject.key, verdict
        self.field = Field(rig, subject)
        self._gains: dict[str, Value] = {}  # Changes that each gained alone, and are yet to be tried together.

    def __exit__(self, *error: object) -> None:
        self.field.close()

    def order(self, winners: Mapping[str, Winner], offered: Offered) -> None:
        """Start to compile the untuned bundle, and on the other cores what the first heat will want."""
        leader = Decisions(self._verdict.leading, winners)
        changed = (leader.with_taken(dict([change])) for change in untried(offered, self._verdict))
        self.field.order([Decisions(), leader, self._verdict.decisions, *changed])

    def run(self, winners: Mapping[str, Winner], digest: str, offered: Offered, deadline: float) -> None:
        """Heat after heat, until nothing is left to try or no further one would end by the deadline.

        New winners, which their `digest` tells, get a heat however little time is left.
        """
        verdict, field, is_new = self._verdict, self.field, self._verdict.raced != digest
        if is_new:  # Which of the earlier winners were worth taking says nothing of these.
            verdict.leading = {name: x for name, x in verdict.leading.items() if not name.startswith(WINNERS_OF)}
            verdict.tried = {change for change in verdict.tried if not change[0].startswith(WINNERS_OF)}
        while (changes := untried(offered, verdict)) or self._gains or is_new:
            if not (room := field.room(deadline)) and not is_new:
                return
            self._rig.report(f"whole plans, {len(changes)} changes to go")
            leader = Decisions(verdict.leading, winners)
            together = [leader.with_taken(self._gains)] * bool(self._gains)
            changes = changes[: max(room - len(together) - is_new, 0)]
            given = [leader, verdict.decisions, *together, *(leader.with_taken(dict([x])) for x in changes)]
            entered = field.enter(given, deadline, due=2 * is_new)
            if len(entered) < (2 if is_new else 3):
                return
            changed = dict(zip(changes, entered[2 + len(together) :], strict=False))
            offered = self._heat(list(zip(given, entered, strict=False)), changed, deadline) or offered
            verdict.raced, is_new = digest, False
            self._rig.store.remember_verdict(self._key, verdict)

    def _heat(
        self,
        entries: Sequence[tuple[Decisions, Entrant | None]],
        changed: Mapping[Change, Entrant | None],
        deadline: float,
    ) -> Offered:
        """The leader comes first, and the verdict second. Returns the choices of the new leader, if any plan ran."""
        verdict, untuned = self._verdict, self.field.untuned
        (leading, leader), (_, holder), *challengers = entries
        if self.field.disagrees(leading) and any(winner.is_repair for winner in leading.winners.values()):
            # A layer of the untuned plan is known to be wrong, and it shows in the outputs. Speed is beside the point.
            verdict.decisions, verdict.seconds, self._gains = leading, [], {}
            verdict.tried |= changed.keys()
            self.field.keep_only([])
            return {}
        decisions = {untuned: Decisions(), **{one: own for own, one in reversed(entries) if one}}
        times = self._race(decisions, [untuned, *filter(None, (leader, holder))], deadline)

        bar, rivals = leader or untuned, {one: own for own, one in reversed([entries[0], *challengers]) if one}
        first = racing.champion({one: times[one] for one in (bar, *rivals)}, bar)
        verdict.leading = rivals.get(first, leading).taken
        gains = {x: racing.gain(times[y], times[bar]) for x, y in changed.items() if y and _beats(times, y, bar)}
        best_values = dict(sorted(gains, key=gains.__getitem__))
        self._gains = {name: value for name, value in best_values.items() if verdict.leading.get(name) != value}
        verdict.tried |= changed.keys() - self._gains.items()

        best = racing.champion(times, holder or untuned)
        if seconds := self._final(best, deadline) if best is not untuned else []:
            verdict.decisions, verdict.seconds = verdict.decisions if best is holder else decisions[best], seconds
        elif best in (holder, untuned) or not holder:
            verdict.decisions, verdict.seconds = Decisions(), []
        self.field.keep_only([first, best])
        return first.draft.offered if first in rivals else {}

    def _race(
        self, entrants: Mapping[Entrant, Decisions], kept: Collection[Entrant], deadline: float
    ) -> dict[Entrant, list[float]]:
        def seconds(entrant: Entrant) -> float:
            return geometric_mean(map(entrant.time, range(len(self.field.cases))))

        until = min(racing.now() + _SECONDS_FOR_EACH * len(entrants), deadline - _FINAL_SECONDS)
        times = racing.race({one: partial(seconds, one) for one in entrants}, until, kept, deadline - _FINAL_SECONDS)
        for one, own in entrants.items():
            gain = racing.gain(times[one], times[self.field.untuned])
            _log.info("%.3fx with %d winners and %s", gain, len(own.winners), own.taken)
        return times

    def _final(self, best: Entrant, deadline: float) -> list[tuple[float, float]]:
        """The fastest of many may owe that to luck, so it meets the untuned bundle again, on each case by itself.

        Returns the seconds of both, if it wins one and loses none.
        """
        pair, cases = (self.field.untuned, best), range(len(self.field.cases))
        finals = []
        for case in cases:
            until = min(racing.now() + _FINAL_SECONDS / len(cases), deadline)
            times = racing.race({one: partial(one.time, case) for one in pair}, until, pair, deadline)
            finals.append([times[one] for one in pair])
        wins = any(racing.beats(y, x) for x, y in finals)
        loses = any(racing.beats(x, y) or racing.gain(y, x) < _PAR for x, y in finals)
        return [(median(x), median(y)) for x, y in finals] if wins and not loses else []


def _beats(times: Mapping[Entrant, Sequence[float]], entrant: Entrant, other: Entrant) -> bool:
    return racing.beats(times[entrant], times[other])
