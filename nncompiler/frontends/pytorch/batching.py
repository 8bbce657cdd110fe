"""Whether a program that was traced with an open batch took a path that holds for every batch size."""

import ast
import re
from typing import Any

import numpy as np
import torch

from ...ir import require

_LARGEST_BATCH = 1 << 20
_DEPENDS = "it depends on the batch size"
_BATCH_IN_GUARD = re.compile(r"L(\[[^\]]*\]|\.\w+)+\.size\(\)\[0\]")
_ARITHMETIC = (ast.Expression, ast.Compare, ast.BinOp, ast.Constant, ast.Name, ast.Load, ast.cmpop)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)


def require_any_batch(program: Any, symbols: set[Any]) -> None:
    """`symbols` stand for the batch size. Tracing leaves each choice as a range, a guard, or a value in the graph."""
    for limits in filter(None, map(program.range_constraints.get, symbols)):
        require(limits.lower <= 2 and limits.upper >= _LARGEST_BATCH, _DEPENDS)
    require(all(map(_always_holds, getattr(program, "_guards_code", ()))), _DEPENDS)
    for node in program.graph.nodes:
        value = node.meta.get("val")
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                require(_is_multiple(size.node.expr, symbols), _DEPENDS)


def _is_multiple(expression: Any, symbols: set[Any]) -> bool:
    """Whether it is the batch size times a number, or does not depend on it at all."""
    batch = next(iter(symbols))
    value = expression.subs(dict.fromkeys(symbols, batch))
    return not value.has(batch) or value == batch or (value.is_Mul and not (value / batch).has(batch))


def _always_holds(guard: str) -> bool:
    """A guard is Python text. One that is only arithmetic on the batch size is tried on every size."""
    text = _BATCH_IN_GUARD.sub("batch", guard)
    if text == guard:
        return True
    tree = ast.parse(text, mode="eval")
    if not all(isinstance(part, _ARITHMETIC + _OPERATORS) for part in ast.walk(tree)):
        return False
    try:
        return bool(
            np.all(eval(compile(tree, "guard", "eval"), {"__builtins__": {}, "batch": np.arange(2, _LARGEST_BATCH)}))
        )
    except (NameError, TypeError, ValueError, ArithmeticError):
        return False
