"""PyTorch's tensors and types as ours. A bfloat16 tensor is a float32 one whose values are all those of bfloat16."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ...ir import Array, DType, Node, build, require
from ...ir.types import DTYPES, FLOAT32

TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()} | {torch.bfloat16: FLOAT32}


def dtype_of(tensor: Any) -> DType:
    require(tensor.dtype in _DTYPES, f"tensors of type {tensor.dtype} are not supported")
    require(tensor.layout == torch.strided, f"tensors of layout {tensor.layout} are not supported")
    return _DTYPES[tensor.dtype]


def is_bfloat16(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


def widened(tensor: Any) -> Any:
    """In a type of ours."""
    return tensor.float() if is_bfloat16(tensor) else tensor


def array(tensor: Any) -> Array:
    """It shares the memory of a tensor that is on the CPU, and must not be used once that has been resized.

    `Tensor.numpy` would forbid resizing for good, so it is called on an alias with a storage object of its own.
    """
    if not tensor.numel():
        return np.zeros(tensor.shape, dtype_of(tensor))
    return np.asarray(from_dlpack(to_dlpack(tensor.detach().cpu().resolve_neg())).numpy(), dtype_of(tensor))


def constant(tensor: Any) -> Node:
    dtype_of(tensor)
    return build.constant(array(widened(tensor)))


def _hint(size: Any) -> int:
    """The value that a symbolic size had while it was traced."""
    return size if isinstance(size, int) else size.node.hint or 0


def memory_order(tensor: Any) -> tuple[int, ...]:
    """Axes from the outermost in memory to the innermost. One of extent 1 lies inside any other of its stride."""
    strides, shape = list(map(_hint, tensor.stride())), list(map(_hint, tensor.shape))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def fills_storage(tensor: Any) -> bool:
    """Whether it has the first elements of its storage, each of them once."""
    size = 1
    for axis in reversed(memory_order(tensor)):
        if _hint(tensor.shape[axis]) > 1 and _hint(tensor.stride(axis)) != size:
            return False
        size *= _hint(tensor.shape[axis])
    return _hint(tensor.storage_offset()) == 0
