"""Programs of torch.export, saved or in memory. Their weights become constants."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ...ir import CompileError, Graph, Port, Shape, TensorType, blame, build, require
from .decompositions import decompositions, spelling_out_lstm
from .graphs import lower_graph, placeholders, results
from .guards import require_any_batch, require_fixed, require_traced_sizes, restore_guards
from .operators import Session
from .operators.call import as_bfloat16
from .tensors import constant, dtype_of, is_bfloat16


@dataclass(frozen=True)
class Exported:
    program: Any
    inputs: tuple[Port, ...]
    fixed: Mapping[str, Any]  # The value of each placeholder that is not an input.
    outputs: Mapping[str, Any]  # FX nodes.

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return {name: _declared(node.meta["val"]) for name, node in self.outputs.items()}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        require_fixed(shapes)
        builder, module = build.GraphBuilder(), self.program.graph_module
        given = {port.name: builder.input(port.name, TensorType(port.dtype, shapes[port.name])) for port in self.inputs}
        narrow = (x.name for x in placeholders(module) if x.name in given and is_bfloat16(x.meta["val"]))
        given |= {name: as_bfloat16(given[name]) for name in narrow}  # A bundle takes them as float32.
        require_traced_sizes(self.program, shapes)
        values = lower_graph(
            module, [{**self.fixed, **given}[x.name] for x in placeholders(module)], builder, Session()
        )
        return builder.finish({name: values[node] for name, node in self.outputs.items()})

    def build_for_any_batch(self, shapes: Mapping[str, Shape], batch: int) -> Graph:
        batched = [name for name, shape in shapes.items() if shape[:1] == (batch,)]
        require_any_batch(self.program, shapes, batch)
        self.build({**shapes, **{name: (1, *shapes[name][1:]) for name in batched}})  # A squeeze may drop one row.
        return self.build(shapes)


def _declared(tensor: Any) -> tuple[int | str | None, ...]:
    """An extent that is computed from others has no name."""
    return tuple(n if isinstance(n, int) else str(n) if str(n).isidentifier() else None for n in tensor.shape)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """PyTorch raises errors of every type, and logs them at length first."""
    earlier = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of its own use of its own code.
            yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise CompileError(f"{what}: {type(error).__name__}: {first_line}") from error
    finally:
        logging.disable(earlier)


def open_program(program: Any, wanted: Sequence[str] | None) -> Exported:
    with refusing("PyTorch cannot decompose the program"), spelling_out_lstm(program.graph_module):
        restore_guards(program)
        program = program.run_decompositions(dict(decompositions()))
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    inputs, fixed = [], {}
    for spec, node in zip(signature.input_specs, placeholders(program.graph_module), strict=True):
        traced = node.meta.get("val")
        with blame(f"input {spec.target or node.name!r}"):
            if spec.kind != InputKind.USER_INPUT:
                require(isinstance(state.get(spec.target), torch.Tensor), "it is not a tensor")
                fixed[node.name] = constant(state[spec.target])
            elif isinstance(traced, torch.Tensor):
                inputs.append(Port(node.name, dtype_of(traced), _declared(traced)))
            else:
                require(hasattr(spec.arg, "value"), "a number that changes must be passed as a tensor")
                fixed[node.name] = spec.arg.value
    changed = [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    require(not changed, f"it changes {', '.join(map(str, changed[:3]))}, which a bundle cannot: call eval() first")
    return Exported(program, tuple(inputs), fixed, _outputs(program, wanted))


def _outputs(program: Any, wanted: Sequence[str] | None) -> dict[str, Any]:
    """Outputs are named by position. `wanted` may name the program's other nodes too."""

    def is_tensor(node: Any) -> bool:
        return isinstance(node, torch.fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)

    tensors = list(filter(is_tensor, results(program.graph_module)))
    own = {"output" if len(tensors) == 1 else f"output_{number}": node for number, node in enumerate(tensors)}
    require(own, "the program returns no tensor")
    known = {node.name: node for node in program.graph.nodes if is_tensor(node)} | own
    for name in wanted or ():
        require(name in known, f"it has no tensor named {name!r}; its outputs are {list(own)}")
    return {name: known[name] for name in wanted or own}


def load_program(path: Path, wanted: Sequence[str] | None) -> Exported:
    with refusing("it is not a program that torch.export.save wrote, or it is damaged"):
        program = torch.export.load(path)
    return open_program(program, wanted)
