"""Get whole bundles ready to race, within a deadline: compile them on all cores, build, load and check them."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile

import pyopencl as cl

from ..ir import Array, CompileError
from ..runtime.errors import InputError, RunnerError
from . import racing
from .decisions import Decisions
from .entrants import Draft, Entrant, draft
from .forks import Forks
from .rig import Rig
from .subject import Case, Subject

_FEWEST_IN_A_HEAT = 4
_TURNS_FOR_EACH, _OTHER_TURNS, _SPARE_SECONDS = 3, 25, 1.0  # What the races of a heat take, about.


class Field:
    def __init__(self, rig: Rig, subject: Subject) -> None:
        self._rig, self._subject = rig, subject
        self._forks = Forks(partial(draft, subject, rig.folder), rig.pool.count)
        self._size = max(rig.pool.count, _FEWEST_IN_A_HEAT)
        self._ordered: dict[str, Callable[[float], Draft | CompileError | None]] = {}  # By names of decisions.
        self._drafts: dict[str, Draft | CompileError] = {}
        self._loaded: dict[str, Entrant] = {}  # By their digests.
        self._expected: list[list[Array]] = []
        self._wave_seconds = 0.0  # To build a program on every core.
        self._race_seconds = 0.0
        self.cases: list[Case] = []
        self.rejected: set[str] = set()  # The digests of the plans whose outputs were not the untuned one's.

    def close(self) -> None:
        with self._forks:
            for entrant in self._loaded.values():
                entrant.close()

    def order(self, given: Iterable[Decisions]) -> None:
        """Start to compile as many of these as there are cores."""
        for name, own in list({_name(own): own for own in given}.items())[: self._forks.count]:
            self._ordered[name] = self._forks.submit(own)

    def start(self, deadline: float) -> bool:
        """Run the untuned bundle, which the others must agree with. False if it takes no case, or if time runs out."""
        if not (drafts := self._draft([Decisions()], deadline, deadline, due=1)):
            return False
        if isinstance(first := drafts[0], CompileError):
            raise first
        started = racing.now()
        self._rig.build(first.launched)
        try:
            self.untuned = self._loaded[first.digest] = Entrant(self._rig, first)
            for options in self._subject.cases():
                self._take_one(options)
            self.untuned.get_ready(self.cases)
        except InputError:
            return False
        ready = racing.now()
        for case in range(len(self.cases)):
            self.untuned.time(case)
        self._size = min(self._size, max(self._rig.memory // max(first.size, 1) - 2, 1))
        self._wave_seconds = ready - started
        self._race_seconds = _SPARE_SECONDS + (_TURNS_FOR_EACH * self._size + _OTHER_TURNS) * (racing.now() - ready)
        return bool(self.cases)

    def _take_one(self, cases: Iterable[Case]) -> None:
        for case in cases:
            with suppress(InputError):
                self._expected.append(self.untuned.answers(case))
                self.cases.append(case)
                return

    @property
    def heat_seconds(self) -> float:
        """To try one more plan, or one on every core."""
        return self.untuned.draft.seconds + self._wave_seconds + self._race_seconds

    def room(self, deadline: float) -> int:
        """How many new plans a heat that starts now may have."""
        heats = (deadline - racing.now()) / self.heat_seconds
        return min(self._size, int(max(heats, 0)) * self._forks.count + len(self._ordered))

    def enter(self, given: Sequence[Decisions], deadline: float, due: int) -> list[Entrant | None]:
        """Those that there is time to race, with None for each that fails. The first `due` have until the very end."""
        last, entered = deadline - self._race_seconds, list[Entrant | None]()
        for wave in self._waves(self._draft(given, last, deadline, due)):
            started, is_new = racing.now(), bool(self._missing(wave))
            is_late = started + self._wave_seconds * is_new > last
            if is_late:  # Those that need no new kernel may still run.
                owed = wave[: max(due - len(entered), 0)]
                self._rig.build(self._missing(owed))
                wave = list(takewhile(lambda one: not self._missing([one]), wave))
            elif is_new:
                self._rig.build(self._missing(wave))
                self._wave_seconds = max(racing.now() - started, self._wave_seconds / 2)
            for one in wave:
                if racing.now() > last and len(entered) >= due:
                    return entered
                entered.append(self._load(one) if isinstance(one, Draft) else None)
            if is_late:
                break
        return entered

    def _draft(self, given: Sequence[Decisions], last: float, deadline: float, due: int) -> list[Draft | CompileError]:
        names = list(map(_name, given))
        for name, own in zip(names, given, strict=True):
            if name not in self._drafts and name not in self._ordered:
                self._ordered[name] = self._forks.submit(own)
        for number, name in enumerate(names):
            if name not in self._drafts:
                if (found := self._ordered[name](deadline if number < due else last)) is None:
                    break
                self._drafts[name] = found
                del self._ordered[name]
        return [self._drafts[name] for name in takewhile(self._drafts.__contains__, names)]

    def _missing(self, drafts: Iterable[Draft | CompileError]) -> dict[str, str]:
        launched = (item for one in drafts if isinstance(one, Draft) for item in one.launched.items())
        return {name: source for name, source in launched if name not in self._rig.built}

    def _waves(self, drafts: Iterable[Draft | CompileError]) -> Iterator[list[Draft | CompileError]]:
        """Runs that need about a program for each core."""
        wave: list[Draft | CompileError] = []
        for one in drafts:
            wave.append(one)
            if len(self._missing(wave)) >= self._rig.pool.count:
                yield wave
                wave = []
        if wave:
            yield wave

    def _load(self, draft: Draft) -> Entrant | None:
        """If it runs, and gives what the untuned bundle does."""
        if draft.digest not in self._loaded.keys() | self.rejected:
            with suppress(cl.Error, RunnerError), ExitStack() as stack:
                entrant = Entrant(self._rig, draft)
                stack.callback(entrant.close)
                found = zip(map(entrant.answers, self.cases), self._expected, strict=True)
                if all(len(x) == len(y) and all(map(self._subject.agrees, x, y)) for x, y in found):
                    entrant.get_ready(self.cases)
                    self._loaded[draft.digest] = entrant
                    stack.pop_all()
                else:
                    self.rejected.add(draft.digest)
        return self._loaded.get(draft.digest)

    def disagrees(self, decisions: Decisions) -> bool:
        found = self._drafts.get(_name(decisions))
        return isinstance(found, Draft) and found.digest in self.rejected

    def keep_only(self, kept: Collection[Entrant]) -> None:
        """And the untuned bundle. Any other that is wanted again is compiled again."""
        for entrant in [entrant for entrant in self._loaded.values() if entrant not in (*kept, self.untuned)]:
            self._loaded.pop(entrant.draft.digest).close()
        for name, one in list(self._drafts.items()):
            if isinstance(one, Draft):
                one.weights.unlink(missing_ok=True)
                if one.digest not in self._loaded:
                    del self._drafts[name]
        self._ordered.clear()


def _name(decisions: Decisions) -> str:
    return json.dumps([decisions.taken, decisions.winners], sort_keys=True)
