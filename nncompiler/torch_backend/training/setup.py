"""What is being trained, and all about it that a compiled step takes for granted."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...frontends.pytorch.tensors import dtype_of
from ...ir import blame, require
from .optimisers import Rule, rules_of

_PLAIN = frozenset([bool, int, float, str])


class Subject(NamedTuple):
    model: Any
    loss_function: Any
    optimiser: Any
    captured: list[Any]  # The other tensors that tracing has found the step to use, such as those of a closure.

    def modules(self) -> list[Any]:
        """A loss that is a module may have parameters and buffers too."""
        found = [x for x in (self.model, self.loss_function) if isinstance(x, torch.nn.Module)]
        for module in found:
            found += filter(_exists, module._modules.values())
        return found

    def settings(self) -> tuple[Any, ...]:
        """It changes with whatever the Python code of a step is known to depend on, such as a module's mode."""
        plain = [value for module in self.modules() for value in vars(module).values() if type(value) in _PLAIN]
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return autocast, *plain

    def parts(self) -> list[Any]:
        """The modules, their hooks and all tensors. The list changes if any of them is replaced, but not if written."""
        found = self.modules()
        for module in found.copy():
            found += module._parameters.values()
            found += module._buffers.values()
            found += module._forward_hooks.values()
            found += module._forward_pre_hooks.values()
        for group in self.optimiser.param_groups:
            found += *group["params"], None
        return found + self.captured

    def state(self) -> list[Any]:
        return [value for entry in self.optimiser.state.values() for value in entry.values()]


def _exists(value: Any) -> bool:
    return value is not None


class Cohort(NamedTuple):
    """Parameters of one group that have taken equally many steps, and so are updated with the same numbers."""

    group: int
    rule: Rule
    first: int  # The number of one of them among the tensors.


@dataclass(frozen=True, eq=False)
class Setup:
    """The tensors of a subject while the host has them."""

    parts: list[Any]  # Kept alive, so that their ids stay theirs.
    tensors: list[Any]
    names: list[str]
    cohorts: Mapping[int, Cohort]  # Of each tensor that is trained.

    @property
    def key(self) -> Hashable:
        return *map(id, self.parts), *((x.shape, x.dtype) for x in self.tensors), *self.cohorts.items()


def survey(subject: Subject) -> Setup:
    parts, optimiser = subject.parts(), subject.optimiser
    tensors = list({id(x): x for x in parts if isinstance(x, torch.Tensor)}.values())
    known = {id(x): name for name, x in (*subject.model.named_parameters(), *subject.model.named_buffers())}
    names, numbers = [known.get(id(x), f"tensor {n}") for n, x in enumerate(tensors)], _numbered(tensors)
    owners: dict[int, str] = {}
    for name, tensor in zip(names, tensors, strict=True):
        with blame(repr(name)):
            require(not torch.nn.parameter.is_lazy(tensor), "it has no shape yet: call the model once first")
            require(
                tensor.is_cpu, f"it is on {tensor.device}: leave the model on the CPU, and give train_step a device"
            )
            require(not tensor.grad_fn, "it was computed from parameters before the step: compute it in `forward`")
            dtype_of(tensor)
            owner = owners.setdefault(tensor.data_ptr(), name)  # Asking also recalls it from any other step.
            is_tied = owner != name and tensor.numel() and tensor.requires_grad
            require(not is_tied, f"it shares its memory with {owner!r}: tie them as one parameter")

    cohorts: dict[int, Cohort] = {}
    for place, (group, rule) in enumerate(zip(optimiser.param_groups, rules_of(optimiser), strict=True)):
        by_age: dict[int, Cohort] = {}
        for parameter in (x for x in group["params"] if x.requires_grad and x.numel()):
            number, age = numbers[id(parameter)], rule.age(optimiser.state.get(parameter, {}))
            with blame(f"parameter {names[number]!r}"):
                _check_trainable(parameter)
            cohorts[number] = by_age.setdefault(age, Cohort(place, rule, number))
    require(cohorts, "the optimiser has no parameter that requires a gradient")
    return Setup(parts, tensors, names, cohorts)


def _numbered(tensors: list[Any]) -> dict[int, int]:
    return {id(tensor): number for number, tensor in enumerate(tensors)}


def _check_trainable(parameter: Any) -> None:
    advice = "keep the model in float32, and give train_step a precision"
    require(parameter.dtype in (torch.float32, torch.float64), f"it is {parameter.dtype}: {advice}")
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    require(not has_hooks, "it has a hook on its gradient, which the device cannot call")
