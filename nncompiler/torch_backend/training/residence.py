"""The banks on the device, from when they are uploaded until PyTorch has their values again."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import torch

from ...frontends.pytorch.tensors import TORCH_DTYPES, array
from ...ir import require
from ..memory import Block, Memory
from .absence import Absence, uninterrupted, unwatched
from .banks import Bank
from .graph import bank_port
from .optimisers import WEIGHTS
from .setup import Setup


class Residence:
    """A bank that changes has two sides. A step reads one and writes the other, and counts only once it is accepted."""

    def __init__(self, setup: Setup, optimiser: Any, banks: tuple[Bank, ...], memory: Memory) -> None:
        self.setup, self.banks, self.steps = setup, banks, 0
        self._optimiser, self._memory = optimiser, memory
        self._absence: Absence | None = None
        self._versions: dict[Any, int] = {}  # Of each tensor that is absent.
        self._states: dict[int, dict[str, Any]] = {}  # The optimiser's, for each parameter that is trained.
        self._ages = {}
        for bank in banks:
            if cohort := bank.role.cohort:
                self._states |= {x.number: dict(optimiser.state.get(setup.tensors[x.number], {})) for x in bank.members}
                self._ages[cohort] = cohort.rule.age(self._states[bank.members[0].number])
        self._sides = {port: self._upload(bank, kind) for port, bank, kind in self._buffers()}

    def _buffers(self) -> Iterator[tuple[str, Bank, str]]:
        return ((bank_port(n, kind), bank, kind) for n, bank in enumerate(self.banks) for kind in bank.kinds)

    def _tensor(self, number: int, kind: str) -> Any:
        return self.setup.tensors[number] if kind == WEIGHTS else self._states[number].get(kind)

    def _upload(self, bank: Bank, kind: str) -> tuple[Block, Block]:
        flat = torch.from_numpy(np.zeros(bank.type.shape, bank.role.dtype))  # NumPy asks for huge pages.
        for number, view in bank.split_tensor(flat).items():
            if (tensor := self._tensor(number, kind)) is not None:
                message = f"the optimiser's {kind} for {self.setup.names[number]!r} has the shape {tuple(tensor.shape)}"
                require(tensor.shape == view.shape, f"{message}, and not {tuple(view.shape)}")
                view.copy_(tensor.detach())
        block = self._memory.upload(flat)
        return block, self._memory.pool.take(flat.nbytes) if bank.role.changes else block

    def blocks(self, *, is_next: bool) -> Mapping[str, Block]:
        """Those that have the present values, or those that are to get the next."""
        side = (self.steps + is_next) % 2
        return {port: sides[side] for port, sides in self._sides.items()}

    def numbers(self) -> list[float]:
        groups, cohorts = self._optimiser.param_groups, filter(None, (bank.role.cohort for bank in self.banks))
        each = (x.rule.all_numbers(groups[x.group], self._ages[x] + self.steps) for x in cohorts)
        return [number for own in each for number in own.values()]

    def versions_hold(self) -> bool:
        """Whether nothing has written to an absent tensor through an alias that it took earlier."""
        with unwatched():
            return [tensor._version for tensor in self._versions] == list(self._versions.values())

    def accept(self, recall: Callable[[], None]) -> None:
        """Count the step that has just run. From the first on, PyTorch's values are out of date."""
        if self._absence:
            self.steps += 1
            return
        with uninterrupted():
            self._complete_states()
            tensors = [*self.setup.tensors, *(x for state in self._states.values() for x in state.values())]
            self._versions = {x: x._version for x in tensors if isinstance(x, torch.Tensor)}
            self._absence, self.steps = Absence(list(self._versions), recall), 1

    def _complete_states(self) -> None:
        """An optimiser makes its state at its first step."""
        for bank in self.banks:
            for member in bank.members if bank.role.cohort and bank.kinds[1:] else ():
                assert bank.role.cohort
                parameter, state = self.setup.tensors[member.number], self._states[member.number]
                if bank.role.cohort.rule.counts_steps:
                    state["step"] = torch.as_tensor(state.get("step", 0.0), device="cpu")
                state |= {kind: torch.empty_like(parameter) for kind in bank.kinds[1:] if state.get(kind) is None}
                self._optimiser.state[parameter].update(state)

    def end(self) -> None:
        """Give PyTorch the values. If that fails, they are still on the device."""
        if not self._absence:
            return
        with uninterrupted(), unwatched(), torch.no_grad():
            written = {tensor for tensor, version in self._versions.items() if tensor._version != version}
            changed = []
            for port, bank, kind in (buffer for buffer in self._buffers() if buffer[1].role.changes):
                flat = torch.empty(bank.type.shape, dtype=TORCH_DTYPES[bank.role.dtype], device="cpu")
                cl.enqueue_copy(self._memory.queue, array(flat), self.blocks(is_next=False)[port].buffer)
                for number, view in bank.split_tensor(flat).items():
                    if (tensor := self._tensor(number, kind)) not in written:
                        changed.append(tensor)
                        tensor.data.copy_(view)
            for number, state in self._states.items():
                if (cohort := self.setup.cohorts[number]).rule.counts_steps:
                    state["step"].data.fill_(self._ages[cohort] + self.steps)

            torch.autograd.graph.increment_version(changed)
            self._absence.end()
            self._absence = None
        if written:
            message = "a tensor was written through an old alias while it was on the device, so it has lost those steps"
            warnings.warn(f"{message}: call sync() first", stacklevel=1)
