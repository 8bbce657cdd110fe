"""Move pooling into the convolution before it, so that the larger image is never stored."""

from collections.abc import Mapping

import numpy as np

from ...ir import Graph, Node
from ...ir.fused import PooledConv
from ...ir.ops import Constant, Conv, Elementwise, Select
from .offer import Offer


def _is_uniform(node: Node, above: float = -np.inf) -> bool:
    """Whether it is a finite constant, greater than `above`, and the same for all pixels."""
    if not isinstance(node.op, Constant) or node.shape[2:] not in ((), (1, 1)):
        return False
    return bool(np.all((above < node.op.value) & (node.op.value < np.inf)))


def _rising_step(node: Node) -> list[Node]:
    """If `node` is a function that never falls as its input grows: its nodes from the last, and then that input."""
    match node:
        case Node(Elementwise("add" | "sub" | "max" | "min"), (x, bound)) if _is_uniform(bound):
            return [node, x]
        case Node(Elementwise("mul" | "div"), (x, factor)) if _is_uniform(factor, above=0):
            return [node, x]
        case Node(Select(), (Node(Elementwise("lt"), (x, Node(Constant(zero)))) as test, leak, kept)):
            is_leaky = leak.op == Elementwise("mul") and leak.inputs[0] is x and _is_uniform(leak.inputs[1], above=0)
            return [node, leak, test, x] if is_leaky and kept is x and zero.size == 1 and zero == 0 else []
    return []


def _conv_and_steps(pool: Node, graph: Graph) -> list[Node]:
    """The convolution that only `pool` reads, and the rising steps between them. A maximum commutes with those."""
    chain = [pool.inputs[0]]
    while step := _rising_step(chain[-1]):
        chain[-1:] = step
    readers = {pool, *chain}
    is_private = all(readers.issuperset(graph.users[node]) and node not in graph.results for node in chain)
    is_conv = type(chain[-1].op) is Conv and chain[-1].shape == chain[0].shape
    return chain[::-1] if is_private and is_conv else []


def fuse_max_pool(old: Node, graph: Graph, new: Mapping[Node, Node]) -> Offer | None:
    if not (old.op == PooledConv.pooling() and (chain := _conv_and_steps(old, graph))):
        return None
    conv, *steps = chain
    assert isinstance(conv.op, Conv)
    pooled = {conv: PooledConv(conv.op.window, conv.op.groups)(*new[conv].inputs)}
    for step in steps:
        pooled[step] = step.op(*(pooled.get(x, new[x]) for x in step.inputs))
    origins = {made: [node] for node, made in pooled.items()} | {pooled[chain[-1]]: [chain[-1], old]}
    return Offer(pooled[conv], pooled[chain[-1]], origins)
