"""The sizes for which an exported program holds. Tracing leaves each choice as a range, a guard, or a value."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_unflatten

from ...ir import Shape, require
from ...ir.sizes import is_live
from ...ir.types import format_shape
from .graphs import placeholders

_LARGEST_BATCH = 1 << 20
_DEPENDS = "it depends on the batch size"
_IN_NUMPY = {"FloorDiv": np.floor_divide, "CleanDiv": np.floor_divide, "Mod": np.mod, "PythonMod": np.mod}


def restore_guards(program: Any) -> None:
    """A saved program has its guards only as text. Running them on its symbolic inputs records them again."""
    if getattr(program, "_guards_code", None):
        pairs = zip(program.graph_signature.input_specs, placeholders(program.graph_module), strict=True)
        inputs = [getattr(s.arg, "value", x.meta.get("val")) for s, x in pairs if s.kind == InputKind.USER_INPUT]
        program = copy.copy(program)
        program.example_inputs = tree_unflatten(inputs, program.call_spec.in_spec)  # They may not have been saved.
        program.module()._guards_fn(*inputs)


def require_fixed(shapes: Mapping[str, Shape]) -> None:
    """The guards can be held only to one size at a time."""
    for name, shape in shapes.items():
        advice = "give it a list of sizes, or export the model to ONNX"
        require(not is_live(*shape), f"input {name!r} of a PyTorch program cannot have a range: {advice}")


def require_traced_sizes(program: Any, shapes: Mapping[str, Shape]) -> None:
    """The program says nothing of any others. PyTorch lets 1 pass for 2."""
    traced, values = _traced(program, shapes), _solve(program, shapes)
    for name, tensor in traced.items():
        for size, extent in zip(shapes[name], tensor.shape, strict=True):
            if limits := program.range_constraints.get(_expression(extent)):
                is_inside = (limits.lower <= size or limits.lower <= 2) and size <= limits.upper
                require(is_inside, f"input {name!r} was exported for sizes in {limits}, not for {size}")
            exported = f"input {name!r} was exported as {'x'.join(map(str, tensor.shape))}"
            fits = _expression(extent).subs(values) == size
            require(fits, f"{exported}: export it again for {format_shape(shapes[name])}")
    for guard in _guards(program, shapes):
        given = ", ".join(f"{name!r} as {format_shape(shapes[name])}" for name in traced)
        require(guard.subs(values) == sympy.true, f"it was exported for sizes where {guard}, not for {given}")


def require_any_batch(program: Any, shapes: Mapping[str, Shape], batch: int) -> None:
    """It must take the same path at every batch size as it does for `shapes`."""
    leading = (x.shape[0] for name, x in _traced(program, shapes).items() if shapes[name][:1] == (batch,))
    sizes = {_expression(size) for size in leading}
    require(all(size.is_Symbol for size in sizes), _DEPENDS)
    for limits in filter(None, map(program.range_constraints.get, sizes)):
        require(limits.lower <= 2 and limits.upper >= _LARGEST_BATCH, _DEPENDS)
    symbol = sympy.Dummy(integer=True, positive=True)
    values = _solve(program, shapes) | dict.fromkeys(sizes, symbol)
    require(all(_always_holds(guard.subs(values), symbol) for guard in _guards(program, shapes)), _DEPENDS)
    for node in program.graph.nodes:
        value = node.meta.get("val")
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                require(_is_multiple(size.node.expr.subs(values), symbol), _DEPENDS)


def _traced(program: Any, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    return {node.name: node.meta["val"] for node in placeholders(program.graph_module) if node.name in shapes}


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def _solve(program: Any, shapes: Mapping[str, Shape]) -> dict[Any, Any]:
    """The value of each symbol. An input's extent may be a multiple of one, plus a number."""
    values: dict[Any, Any] = {}
    for name, tensor in _traced(program, shapes).items():
        for size, extent in zip(shapes[name], map(_expression, tensor.shape), strict=True):
            if len(extent.free_symbols) == 1 and extent.is_polynomial():
                (symbol,) = extent.free_symbols
                if step := extent.coeff(symbol):
                    values.setdefault(symbol, (size - extent.subs(symbol, 0)) // step)
    return values


def _guards(program: Any, shapes: Mapping[str, Shape]) -> list[Any]:
    sizes = (size for tensor in _traced(program, shapes).values() for size in tensor.shape)
    environments = {size.node.shape_env for size in sizes if not isinstance(size, int)}
    guards = [found.replace(guard.expr) for found in environments for guard in found.guards]
    return [guard for guard in guards if not _rules_out_one(guard)]


def _rules_out_one(guard: Any) -> bool:
    """PyTorch asks that of a size when it picks strides, which the IR does not have."""
    return isinstance(guard, sympy.Ne) and guard.lhs.is_Symbol and guard.rhs == 1


def _is_multiple(value: Any, batch: Any) -> bool:
    """Whether it is the batch size times a number, or does not depend on it at all."""
    return not value.has(batch) or value == batch or (value.is_Mul and not (value / batch).has(batch))


def _always_holds(guard: Any, batch: Any) -> bool:
    """One that is only arithmetic on the batch size is tried on every size."""
    try:
        return bool(np.all(sympy.lambdify(batch, guard, [_IN_NUMPY, "numpy"])(np.arange(2, _LARGEST_BATCH))))
    except (NameError, NotImplementedError, TypeError, ValueError, ArithmeticError):
        return False
