"""What AOTAutograd calls in place of one of its graphs."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pyopencl as cl
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..driver.options import Options
from ..frontends.pytorch.tensors import TORCH_DTYPES, array
from ..ir import Graph
from ..ir.interpreter import interpret
from ..runtime import devices, errors
from .memory import Block, memory_of
from .program import Program
from .saving import inverse
from .specialisation import CHECKS, KEY, Alias, Argument, Download, Result, Saved, Specialisation, specialise
from .values import Given, Resident, Ticket, resolve

_PROGRAMS_KEPT = 8


class Function:
    """Compiles `module` for each new form of its arguments, and keeps the programs that ran last."""

    def __init__(self, module: Any, options: Options, first_saved: int | None = None) -> None:
        self._module, self._options, self._first_saved = module, options, first_saved
        self._memory = memory_of(devices.select_device(options.device))
        self._programs: OrderedDict[Hashable, tuple[Specialisation, Program | None]] = OrderedDict()

    def __call__(self, *arguments: Any) -> list[Any]:
        with _disable_current_modes():  # AOTAutograd watches a first call with one that mistakes scalars for numbers.
            return self._call(arguments)

    def _call(self, arguments: Sequence[Any]) -> list[Any]:
        values = [resolve(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        with self._memory.lock:
            try:
                special, program = self._compiled(values)
                outputs = _run_on_host(special.host, values)
                if program:
                    outputs |= self._run(special, program, [_input(x, values, outputs) for x in special.graph.inputs])
            except cl.Error as error:
                device = self._memory.queue.device.name.strip()
                raise errors.DeviceError(f"{device} failed to run the model: {error}") from error
        outputs |= {name: outputs[name].bfloat16() for name in special.bfloat16}
        for check, holds in zip(special.checks, outputs.get(CHECKS, ()), strict=True):
            if not holds:
                raise check.error(check.message)
        return [self._find(result, arguments, outputs) for result in special.results]

    def _compiled(self, values: Sequence[Any]) -> tuple[Specialisation, Program | None]:
        forms = tuple(x.form if isinstance(x, Given | Resident) else x for x in values)
        if forms not in self._programs:
            on_host = [isinstance(x, Given) for x in values]
            special = specialise(self._module, forms, on_host, self._first_saved)
            program = Program(special.graph, self._options, self._memory.queue) if special.graph.outputs else None
            self._programs[forms] = special, program
            if len(self._programs) > _PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(forms)
        return self._programs[forms]

    def _run(self, special: Specialisation, program: Program, inputs: Sequence[Given | Resident]) -> dict[str, Any]:
        """Each output by name: a block if it is saved, and otherwise a tensor."""
        memory, outputs, fetches = self._memory, dict[str, Any](), []
        blocks = list(map(self._send, inputs))
        for name, node in special.graph.outputs.items():
            block: Block | None = None
            if name in special.orders:
                stored = torch.empty(node.shape, dtype=TORCH_DTYPES[node.dtype], device="cpu")
                outputs[name] = stored.permute(inverse(special.orders[name])).detach()  # Not a view, to autograd.
                if node.size:
                    block, fetch = memory.receive(stored)
                    fetches.append(fetch)
            else:
                outputs[name] = block = memory.pool.take(node.type.nbytes) if node.size else None
            blocks.append(block)
        copies = []  # Dropping one would wait for it.
        try:
            program.launch(blocks)
            copies += [fetch() for fetch in fetches]
        finally:
            memory.queue.finish()
        return outputs

    def _send(self, value: Given | Resident) -> Block | None:
        if isinstance(value, Resident):
            return value.block
        return self._memory.send(value.data, value.owner) if value.form.stored.size else None

    def _find(self, result: Result, arguments: Sequence[Any], outputs: Mapping[str, Any]) -> Any:
        match result:
            case Argument(position):
                return arguments[position]
            case Download(name):
                return outputs[name]
            case Saved(name, form, traced):
                return Ticket(Resident(form, outputs[name], self._memory), *traced)
            case Alias(base, view, rest):
                return view(self._find(base, arguments, outputs), *rest)
        return result.value


def _run_on_host(graph: Graph, values: Sequence[Any]) -> dict[str, Any]:
    found = interpret(graph, {name: array(values[int(name)].data) for name in graph.inputs})
    return {name: torch.tensor(value, device="cpu") for name, value in found.items()}


def _input(name: str, values: Sequence[Any], computed: Mapping[str, Any]) -> Any:
    if name == KEY:  # From PyTorch's generator, so that `torch.manual_seed` decides it.
        return resolve(torch.randint(1 << 32, (2,), device="cpu").to(torch.uint32))
    return resolve(computed[name]) if name in computed else values[int(name)]
