"""What AOTAutograd calls in place of one of its graphs."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from ..driver.options import Options
from ..frontends.pytorch.graphs import placeholders
from ..frontends.pytorch.symbols import Symbols, allowed_range, evaluate, is_symbolic, symbol_of
from ..frontends.pytorch.tensors import TORCH_DTYPES, array
from ..ir import Graph
from ..ir.interpreter import interpret
from ..ir.sizes import Extent, is_live
from ..runtime import devices
from .memory import Block, memory_of
from .program import Program, running_on
from .ranges import NEEDS_FIXED_SIZES, Ranges, warn_of_fixed_sizes
from .saving import inverse
from .specialisation import CHECKS, KEY, Alias, Argument, Download, Result, Saved, Specialisation, draw_key, specialise
from .values import Given, Point, Resident, Ticket, resolve

_PROGRAMS_KEPT = 8
_LARGEST_SIZE = 1 << 24  # PyTorch has symbols for other integers too, such as seeds.

_Compiled = tuple[Specialisation, Program | None]


class Function:
    """Compiles `module` for each new form of its arguments, and keeps the programs that ran last."""

    def __init__(self, module: Any, options: Options, ranges: Ranges, first_saved: int | None = None) -> None:
        self._module, self._options, self._first_saved = module, options, first_saved
        self._ranges: Ranges | None = ranges  # Until the graph proves to need fixed sizes.
        self._traced = [node.meta.get("val") for node in placeholders(module)]
        self._symbols = {  # Each with the argument and the place among its numbers at which it is found, and its range.
            symbol.name: (position, place, allowed_range(number))
            for position, traced in enumerate(self._traced)
            for place, number in enumerate(_numbers(traced))
            if (symbol := symbol_of(number)) is not None
        }
        self._memory = memory_of(devices.select_device(options.device))
        self._programs: OrderedDict[Hashable, _Compiled] = OrderedDict()

    def __call__(self, *arguments: Any) -> list[Any]:
        with _disable_current_modes():  # AOTAutograd watches a first call with one that mistakes scalars for numbers.
            return self._call(arguments)

    def _call(self, arguments: Sequence[Any]) -> list[Any]:
        values = [resolve(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        with self._memory.lock, running_on(self._memory.queue):
            (special, program), point = self._serve(values, self._point(arguments, values))
            outputs = _run_on_host(special.host, values)
            outputs |= {name: torch.tensor(evaluate(x, point.sizes)).float() for name, x in special.reals.items()}
            if program:
                inputs = [_input(name, values, outputs) if x.size else None for name, x in special.graph.inputs.items()]
                outputs |= self._run(special, program, inputs, point)
        outputs |= {name: outputs[name].bfloat16() for name in special.bfloat16}
        for check, holds in zip(special.checks, outputs.get(CHECKS, ()), strict=True):
            if not holds:
                raise check.error(check.message)
        return [self._find(result, arguments, outputs, point) for result in special.results]

    def _point(self, arguments: Sequence[Any], values: Sequence[Any]) -> Point:
        """A backward pass keeps to the extents of its forward pass, which are in the forms of what that saved."""
        saved = next((x.point for x in values if isinstance(x, Resident)), Point({}, {}))
        sizes = {name: _numbers(arguments[position])[place] for name, (position, place, _) in self._symbols.items()}

        def extent(name: str, size: int) -> Extent:
            least, most = self._symbols[name][2]
            if self._ranges and least <= size <= _LARGEST_SIZE and self._ranges.varies(name, size):
                return self._ranges.extent(name, least, most, name)
            return size

        return Point(
            {**sizes, **saved.sizes}, {**{name: extent(name, n) for name, n in sizes.items()}, **saved.extents}
        )

    def _serve(self, values: Sequence[Any], point: Point) -> tuple[_Compiled, Point]:
        fixed = Point(point.sizes, point.sizes)
        if not (self._ranges and is_live(*point.extents.values())):
            return self._compiled(values, list(map(_fixed_form, values)), {}), fixed
        try:
            forms = [_live_form(*pair, Symbols(point.extents)) for pair in zip(values, self._traced, strict=True)]
            return self._compiled(values, forms, point.extents), point
        except NEEDS_FIXED_SIZES as reason:
            found = self._serve(values, fixed)
            self._ranges = None
            warn_of_fixed_sizes(reason)
            return found

    def _compiled(self, values: Sequence[Any], forms: Sequence[Any], extents: Mapping[str, Extent]) -> _Compiled:
        key = *forms, *extents.items()
        if key not in self._programs:
            on_host = [isinstance(x, Given) for x in values]
            special = specialise(self._module, forms, on_host, self._first_saved, extents)
            program = Program(special.graph, self._options, self._memory.queue) if special.graph.outputs else None
            self._programs[key] = special, program
            if len(self._programs) > _PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _run(
        self, special: Specialisation, program: Program, inputs: Sequence[Given | Resident | None], point: Point
    ) -> dict[str, Any]:
        """Each output by name: a block if it is saved, and otherwise a tensor."""
        memory, outputs, fetches = self._memory, dict[str, Any](), []
        blocks = list(map(self._send, inputs))
        for name, node in special.graph.outputs.items():
            type = point.fixed(node.type)
            if name in special.orders:
                stored = torch.empty(type.shape, dtype=TORCH_DTYPES[node.dtype], device="cpu")
                outputs[name] = stored.permute(inverse(special.orders[name])).detach()  # Not a view, to autograd.
            if name in special.orders and type.size:
                block, fetch = memory.receive(stored)
                fetches.append(fetch)
                blocks.append(block)
            else:
                blocks.append(memory.pool.take(type.nbytes) if node.size else None)
                outputs.setdefault(name, blocks[-1])
        copies = []  # Dropping one would wait for it.
        try:
            program.launch(blocks, point.sizes)
            copies += [fetch() for fetch in fetches]
        finally:
            memory.queue.finish()
        return outputs

    def _send(self, value: Given | Resident | None) -> Block | None:
        if isinstance(value, Given):
            return self._memory.send(value.data, value.owner) if value.form.stored.size else self._memory.pool.take(0)
        return value.block if value else None

    def _find(self, result: Result, arguments: Sequence[Any], outputs: Mapping[str, Any], point: Point) -> Any:
        match result:
            case Argument(position):
                return arguments[position]
            case Download(name):
                return outputs[name]
            case Saved(name, form, traced):
                return Ticket(Resident(form, outputs[name], self._memory, point), *point.fixed(traced))
            case Alias(base, view, rest):
                return view(self._find(base, arguments, outputs, point), *_evaluated(rest, point))
        return _evaluated(result.value, point)


def _numbers(argument: Any) -> Sequence[Any]:
    return argument.shape if isinstance(argument, torch.Tensor) else [argument]


def _fixed_form(value: Any) -> Any:
    return value.fixed_form if isinstance(value, Resident) else value.form if isinstance(value, Given) else value


def _live_form(value: Any, traced: Any, symbols: Symbols) -> Any:
    """None for a number that follows from the sizes."""
    if isinstance(value, Given):
        return value.form_for(tuple(map(symbols.extent, traced.shape)))
    return value.form if isinstance(value, Resident) else None if symbols.knows(traced) else value


def _evaluated(numbers: Any, point: Point) -> Any:
    return fx.node.map_aggregate(numbers, lambda x: evaluate(x, point.sizes) if is_symbolic(x) else x)


def _run_on_host(graph: Graph, values: Sequence[Any]) -> dict[str, Any]:
    found = interpret(graph, {name: array(values[int(name)].data) for name in graph.inputs})
    return {name: torch.tensor(value, device="cpu") for name, value in found.items()}


def _input(name: str, values: Sequence[Any], computed: Mapping[str, Any]) -> Any:
    if name == KEY:
        return resolve(draw_key())
    return resolve(computed[name]) if name in computed else values[int(name)]
