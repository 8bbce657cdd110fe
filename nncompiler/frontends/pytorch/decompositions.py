"""Which operators PyTorch spells out in terms of others, and the lowering for each of the rest."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from . import bags, fused, searching
from .operators import OPERATORS, Lowering

_BEYOND_CORE = (
    *("_addmm_activation", "addmv", "bucketize", "dist", "ldexp", "linalg_vector_norm"),
    *("narrow_copy", "permute_copy", "tril_indices", "triu_indices", "unbind_copy"),
    *("upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest2d", "upsample_trilinear3d", "as_strided_copy"),
)


def lowering_for(operator: Any) -> Lowering | None:
    namespace, _, name = str(operator).partition(".")  # As in "aten.add.Tensor".
    name = name if namespace == "aten" else f"{namespace}.{name}"
    return OPERATORS.get(name) or OPERATORS.get(name.rpartition(".")[0])


@cache
def decompositions() -> dict[Any, Any]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE])
    table = {**dict(core_aten_decompositions().items()), **further, **bags.RULES, **fused.RULES, **searching.RULES}
    return {operator: rule for operator, rule in table.items() if not lowering_for(operator)}


def spelling_out_lstm(module: Any) -> AbstractContextManager[object]:
    """While oneDNN is enabled, PyTorch traces an LSTM in this FX module as one operator with an opaque workspace."""
    if any("lstm" in str(node.target) for node in module.graph.nodes if node.op == "call_function"):
        without_onednn: AbstractContextManager[object] = torch.backends.mkldnn.flags(False, allow_tf32=None)
        return without_onednn
    return nullcontext()
