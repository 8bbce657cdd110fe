"""PyTorch's optimisers as graphs. The host works out their numbers for each step, so a scheduler costs no compile."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any, ClassVar, Self

import torch

from ...ir import Node, require
from ...ir.build import elementwise

WEIGHTS = "weights"

Group = Mapping[str, Any]  # One of an optimiser's `param_groups`.
Nodes = Mapping[str, Node]
# The gradient times a scalar. Each use applies its own, as a product with two readers would have to be stored.
Gradient = Callable[[Node], Node]


@dataclass(frozen=True)
class Rule(ABC):
    """Those settings of a parameter group that decide which arithmetic its update has."""

    counts_steps: ClassVar[bool] = False
    adds_decay: bool  # To the gradient.

    @classmethod
    @abstractmethod
    def of(cls, group: Group) -> Self: ...

    @property
    @abstractmethod
    def state(self) -> tuple[str, ...]:
        """The tensors that it keeps beside each parameter, by their keys in the optimiser's state."""

    @abstractmethod
    def age(self, state: Mapping[str, Any]) -> int:
        """How many steps a parameter has taken, as far as its state tells."""

    @abstractmethod
    def numbers(self, group: Group, age: int) -> dict[str, float]: ...

    @abstractmethod
    def update(self, old: Nodes, gradient: Gradient, numbers: Nodes) -> Nodes:
        """The new weights and state, given a scalar for each of `numbers`."""

    def all_numbers(self, group: Group, age: int) -> dict[str, float]:
        shared = {"sign": -1.0 if group.get("maximize") else 1.0, "decay": float(group["weight_decay"])}
        return shared | self.numbers(group, age)

    def apply(self, old: Nodes, gradient: Node, scale: Node, numbers: Nodes) -> Nodes:
        def times(factor: Node) -> Node:
            term = gradient * (factor * numbers["sign"] * scale)
            return term + old[WEIGHTS] * (factor * numbers["decay"]) if self.adds_decay else term

        return self.update(old, times, numbers)


@dataclass(frozen=True)
class Sgd(Rule):
    has_momentum: bool
    is_nesterov: bool

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(bool(group["weight_decay"]), bool(group["momentum"]), bool(group["nesterov"]))

    @property
    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    def age(self, state: Mapping[str, Any]) -> int:
        return int(state.get("momentum_buffer") is not None)

    def numbers(self, group: Group, age: int) -> dict[str, float]:
        """The first gradient is not damped."""
        intake = 1 - float(group["dampening"]) if age else 1.0
        return {"rate": float(group["lr"]), "momentum": float(group["momentum"]), "intake": intake}

    def update(self, old: Nodes, gradient: Gradient, numbers: Nodes) -> Nodes:
        rate, momentum = numbers["rate"], numbers["momentum"]
        if not self.has_momentum:
            return {WEIGHTS: old[WEIGHTS] - gradient(rate)}
        velocity = old["momentum_buffer"] * momentum + gradient(numbers["intake"])
        change = gradient(rate) + velocity * (rate * momentum) if self.is_nesterov else velocity * rate
        return {"momentum_buffer": velocity, WEIGHTS: old[WEIGHTS] - change}


@dataclass(frozen=True)
class Adam(Rule):
    """And AdamW, whose decay shrinks the weights themselves."""

    counts_steps = True
    keeps_peak: bool

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(bool(group["weight_decay"]) and not group["decoupled_weight_decay"], bool(group["amsgrad"]))

    @property
    def state(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * self.keeps_peak

    def age(self, state: Mapping[str, Any]) -> int:
        return int(state.get("step", 0))

    def numbers(self, group: Group, age: int) -> dict[str, float]:
        rate, (first, second) = float(group["lr"]), map(float, group["betas"])
        correction = sqrt(1 - second ** (age + 1))
        return {
            "first": first,
            "first intake": 1 - first,
            "second": second,
            "root of intake": sqrt(1 - second),
            "rate": rate * correction / (1 - first ** (age + 1)),
            "epsilon": float(group["eps"]) * correction,
            "kept": 1.0 if self.adds_decay else 1 - rate * float(group["weight_decay"]),
        }

    def update(self, old: Nodes, gradient: Gradient, numbers: Nodes) -> Nodes:
        root = gradient(numbers["root of intake"])
        mean = old["exp_avg"] * numbers["first"] + gradient(numbers["first intake"])
        square = old["exp_avg_sq"] * numbers["second"] + root * root
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if self.keeps_peak:
            square = new["max_exp_avg_sq"] = elementwise("max", old["max_exp_avg_sq"], square)
        change = mean * numbers["rate"] / (elementwise("sqrt", square) + numbers["epsilon"])
        return new | {WEIGHTS: old[WEIGHTS] * numbers["kept"] - change}


_RULES: dict[type, type[Rule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}


def rules_of(optimiser: Any) -> list[Rule]:
    """One for each parameter group. A subclass may step in any way, so it is refused too."""
    kind = type(optimiser)
    require(kind in _RULES, f"the optimiser must be SGD, Adam or AdamW of torch.optim, not {kind.__qualname__}")
    has_hooks = optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks
    require(not has_hooks, "the optimiser has hooks on its step, which the device cannot call")
    return list(map(_RULES[kind].of, optimiser.param_groups))
