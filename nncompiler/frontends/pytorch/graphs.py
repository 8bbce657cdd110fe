"""Lower an FX graph of ATen operators. Its symbolic sizes become plain numbers on the way, or live extents."""

import inspect
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...ir import CompileError, Node, blame, build, require
from ...ir.sizes import is_live
from ...ir.types import format_shape
from ..common.lowering import signature_of
from .decompositions import lowering_for
from .operators import Call, Session
from .operators.call import as_bfloat16
from .symbols import Symbols
from .tensors import constant, dtype_of, fills_storage, is_bfloat16, memory_order

_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad")
_DYNAMO_ROOT = re.compile(r"^L\['\w+'\]\.?")
_NUMBER_MODULES = ("_operator", "builtins", "math", "torch")  # Of the functions that compute sizes from sizes.


def lower_graph(
    module: Any, arguments: Sequence[Any], builder: build.GraphBuilder, session: Session, symbols: Symbols | None = None
) -> dict[Any, Any]:
    """The value of each FX node: a node for a tensor, a Python number or an extent for a number, or a list of those."""
    _require_operators(module.graph)
    values = dict(zip(placeholders(module), arguments, strict=True))
    for node in module.graph.nodes:
        with blame(_describe(node)):
            if node.op == "get_attr":
                values[node] = constant(operator.attrgetter(node.target)(module))
            elif symbols and symbols.knows(node.meta.get("val")):
                values[node] = symbols.value(node.meta["val"], builder)
            elif node.op == "call_function":
                positional, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = _call(node, positional, keywords, session)
            if node in values:
                values[node] = _as_traced(values[node], node.meta.get("val", values[node]), _computes(node))
                builder.label(_layer(node), [x for x in _listed(values[node]) if isinstance(x, Node)])
    return values


def placeholders(module: Any) -> list[Any]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def results(module: Any) -> list[Any]:
    return list(next(node for node in reversed(module.graph.nodes) if node.op == "output").args[0])


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_python(target: Any) -> bool:
    return inspect.isroutine(target) and target.__module__ in _NUMBER_MODULES


def _computes(node: Any) -> bool:
    """Whether it may yield values that no tensor had before."""
    return node.op == "call_function" and not (_is_python(node.target) or getattr(node.target, "is_view", False))


def _require_operators(graph: Any) -> None:
    missing: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "call_function" and not (_is_python(node.target) or lowering_for(node.target)):
            missing.setdefault(str(node.target), _describe(node))
    plural = "s are" if len(missing) > 1 else " is"
    require(not missing, f"the following operator{plural} not supported: {', '.join(missing.values())}")


def _module_path(node: Any) -> str | None:
    """Where in the model an operator lies, or the one that it is the gradient of."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return _DYNAMO_ROOT.sub("", list(stack.values())[-1][0]) if stack else None


def _layer(node: Any) -> str:
    return _module_path(node) or str(node.name)


def _describe(node: Any) -> str:
    if node.op != "call_function":
        return f"tensor {node.name!r}"
    name = node.target.__name__ if inspect.isroutine(node.target) else str(node.target)
    return f"{name} (in {path})" if (path := _module_path(node)) else name


def _call(node: Any, arguments: Sequence[Any], keywords: dict[str, Any], session: Session) -> Any:
    if _is_python(node.target):
        require(not any(isinstance(x, Node) for x in arguments), "it computes with a number that depends on data")
        require(not is_live(*arguments), "it computes with a size that is not known until run time")
        return node.target(*arguments, **keywords)
    lowering = lowering_for(node.target)
    assert lowering
    options = {name: value for name, value in keywords.items() if name not in _PLACEMENT and value is not None}
    if "call" in signature_of(lowering).parameters:
        dtypes = [dtype_of(x) if isinstance(x, torch.Tensor) else None for x in _listed(node.meta.get("val"))]
        options["call"] = Call(
            session, _describe(node), dtypes, lambda: _storage_order(node.args[0].meta["val"]), _works_in_bfloat16(node)
        )
    try:
        signature_of(lowering).bind(*arguments, **options)
    except TypeError as error:
        raise CompileError(f"this form of it is not supported ({error})") from None
    return lowering(*arguments, **options)


def _works_in_bfloat16(node: Any) -> bool:
    """A comparison works in the common type of its operands, in which a number has no say."""
    result = node.meta.get("val")
    if getattr(result, "dtype", None) != torch.bool:
        return is_bfloat16(result)
    operands = [x.meta.get("val") for x in node.args[:2] if isinstance(x, fx.Node)]
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    return any(map(is_bfloat16, tensors)) and torch.result_type(tensors[0], tensors[-1]) == torch.bfloat16


def _storage_order(tensor: Any) -> tuple[int, ...] | None:
    return memory_order(tensor) if fills_storage(tensor) else None


def _as_traced(value: Any, traced: Any, is_computed: bool) -> Any:
    """`value` in the type that PyTorch worked out for it, once its shape is known to agree with PyTorch's too."""
    if isinstance(traced, list | tuple):
        return [_as_traced(*pair, is_computed) for pair in zip(value, traced, strict=True)]
    if not isinstance(traced, torch.Tensor):
        return value
    pairs = zip(value.shape, traced.shape, strict=True)
    agrees = value.rank == traced.ndim and all(ours == theirs for ours, theirs in pairs if isinstance(theirs, int))
    require(agrees, f"its shape is {format_shape(value.shape)}, and PyTorch traced it as {format_shape(traced.shape)}")
    return as_bfloat16(value) if is_computed and is_bfloat16(traced) else build.cast(value, dtype_of(traced))
