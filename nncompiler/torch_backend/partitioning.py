"""Split AOTAutograd's joint graph into a forward and a backward pass, as eager PyTorch would have run them."""

import operator
from typing import Any

import torch
from functorch.compile import default_partition
from torch.utils.checkpoint import CheckpointPolicy


def partition(joint: Any, inputs: Any, **options: Any) -> Any:
    for node in joint.graph.nodes:
        if "recompute" in node.meta and not _is_repeatable(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, inputs, **options)


def _is_repeatable(node: Any) -> bool:
    """Inside a checkpoint, a random draw would differ, and a batch norm would find its statistics overwritten."""
    if node.target is operator.getitem:
        return _is_repeatable(node.args[0])
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_attention = "attention" in str(node.target)  # It has that tag, but only its form without dropout is lowered.
    return is_attention or not (is_random or node.target is torch.ops.aten._native_batch_norm_legit_functional.default)
