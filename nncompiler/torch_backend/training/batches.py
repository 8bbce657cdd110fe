"""The arguments of one step."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...runtime.errors import InputError

Axis: TypeAlias = tuple[int, int]  # The number of one of a batch's tensors, and one of its axes.


class Batch:
    """Tensors, in any nesting of lists, tuples and dicts. The other values among them are compiled in."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if len(arguments) + bool(keywords) < 2 or not arguments:
            raise InputError("a step takes the model's inputs, and then the target")
        self._leaves, self._nesting = tree_flatten((arguments, keywords))
        for leaf in self._leaves:
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise InputError(f"a batch must be made of tensors, but it has a {type(leaf).__name__}")
            if isinstance(leaf, torch.Tensor) and not (leaf.is_cpu and leaf.numel()):
                fault = "is empty" if leaf.is_cpu else f"is on {leaf.device}, and must be on the CPU"
                raise InputError(f"a tensor of the batch, of shape {tuple(leaf.shape)}, {fault}")
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.shapes = tuple(tensor.shape for tensor in self.tensors)

    @property
    def kind(self) -> Hashable:
        """All but the sizes and the elements."""
        return self._nesting, *((x.dtype, x.ndim) if isinstance(x, torch.Tensor) else repr(x) for x in self._leaves)

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        """The arguments and the keywords."""
        rest = iter(tensors)
        return tree_unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in self._leaves], self._nesting)
