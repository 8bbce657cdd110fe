"""The choices that a compile makes for a whole plan, and that the tuner may overrule.

A stage offers one by calling `Decisions.choose`. The tuner learns of it by compiling, and then tries each other value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, TypeVar, cast

from ..targets import Target

Value: TypeAlias = bool | int | float | str
Settings: TypeAlias = Mapping[str, int | str]

V = TypeVar("V", bound=Value)


def target_choices(target: Target, own: Target) -> Iterator[tuple[str, Iterable[Value]]]:
    """Fields and "section.coefficient"s of a target, with values to try. `own` describes the device.

    None may be a limit: a tuned bundle must run wherever the untuned one does.
    """
    yield "compute_units", [own.compute_units]
    if target.chain_groups:
        yield "chain_groups", [0] if target.is_cpu else [0, 2, 3, 6]
    if target.chain_groups and not target.is_cpu:
        for name in ("launch", "rounds"):
            value = getattr(target.coefficients["chain"], name)
            yield f"chain.{name}", [value * 2, value / 2]
    if not target.is_cpu:
        yield "launch_us", [target.launch_us * 3, target.launch_us / 3]
        for name, value in vars(target.coefficients["items_to_fill_unit"]).items():
            yield f"items_to_fill_unit.{name}", [value * 4, value / 4]


class Winner(NamedTuple):
    """The fastest candidate of a layer, timed alone."""

    settings: Settings
    gain: float = 1.0  # The time of the cost model's pick, over its own.
    is_chained: bool = False  # Whether it, or that pick, would be a link of a chain. Alone, neither ran as it will.
    is_repair: bool = False  # Whether that pick failed, or was wrong.


WINNERS_OF = "winners of plan"
# Which winners a plan takes. The other layers are left to the cost model.
WINNERS: dict[str, Callable[[Winner], bool]] = {
    "all": lambda winner: winner.gain != 1 or winner.is_repair or not winner.is_chained,
    "unchained": lambda winner: not winner.is_chained,
    "clear": lambda winner: winner.gain >= 1.2,
    "none": lambda winner: False,
}


@dataclass(frozen=True)
class Decisions:
    """With neither `taken` nor `winners`, a compile gives the untuned bundle."""

    taken: Mapping[str, Value] = field(default_factory=dict)
    winners: Mapping[str, Winner] = field(default_factory=dict)  # By the key of each problem.
    offered: dict[str, list[Value]] = field(default_factory=dict, init=False, compare=False)  # The values not taken.

    def choose(self, name: str, usual: V, others: Iterable[V]) -> V:
        """The name must stay the same from one compile of a model to the next. Those that share one go together."""
        values = dict.fromkeys([usual, *others])
        chosen = cast(V, self.taken[name]) if self.taken.get(name) in values else usual
        self.offered[name] = [value for value in values if value != chosen]
        return chosen

    def with_taken(self, changes: Mapping[str, Value]) -> "Decisions":
        return replace(self, taken={**self.taken, **changes})

    def amend(self, target: Target, own: Target) -> Target:
        """The target that the stages schedule for."""
        for name, others in list(target_choices(target, own)):
            section, _, last = name.rpartition(".")
            usual = getattr(target.coefficients[section] if section else target, last)
            if (value := self.choose(name, usual, others)) != usual:
                costs = {title: vars(values) for title, values in target.coefficients.items()}
                change = {"costs": costs | {section: costs[section] | {last: value}}} if section else {name: value}
                target = replace(target, **change)
        return target

    def winners_among(self, keys: Iterable[str], plan: int) -> dict[str, Winner]:
        known = {key: self.winners[key] for key in keys if key in self.winners}
        kept = {rule: {key: one for key, one in known.items() if takes(one)} for rule, takes in WINNERS.items()}
        name = f"{WINNERS_OF} {plan}"
        chosen = kept[self.choose(name, "all", WINNERS)]
        distinct = {frozenset(own): rule for rule, own in reversed(kept.items()) if own != chosen}
        self.offered[name] = list(reversed(distinct.values()))
        return chosen
