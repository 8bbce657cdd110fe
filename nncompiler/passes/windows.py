"""Cut a window down to the taps that can land on its input."""

from dataclasses import replace

import numpy as np

from ..ir import Node, build
from ..ir.ops import Constant, Conv, Sliding, Window
from .rewrite import Uses


def clip_pool(node: Node, uses: Uses) -> Node | None:
    """Padding takes no part in a pool. Where every window holds a whole line, that is a reduction."""
    if not isinstance(op := node.op, Window):
        return None
    (x,) = node.inputs
    sliding = [axis for axis, own in enumerate(op.window) if own != Sliding()]
    if covered := [axis for axis in sliding if op.window[axis].covers(x.shape[axis])]:
        pooled = build.reduce(op.monoid, x, covered)
        if covered != sliding:
            rest = tuple(Sliding() if axis in covered else own for axis, own in enumerate(op.window))
            pooled = Window(op.monoid, rest)(pooled)
        return build.broadcast(pooled, node.shape)
    window = tuple(own.clipped(extent)[0] for own, extent in zip(op.window, x.shape, strict=True))
    return None if window == op.window else Window(op.monoid, window)(x)


def clip_convolution(node: Node, uses: Uses) -> Node | None:
    """A tap that meets only padding adds nothing, provided that its weights are finite."""
    match node:
        case Node(Conv() as op, (x, Node(Constant() as weights) as w)):
            clips = [own.clipped(extent) for own, extent in zip(op.window, x.shape[2:], strict=True)]
            window = tuple(own for own, _ in clips)
            if window != op.window and np.isfinite(weights.value).all():
                for axis, (own, first) in enumerate(clips, 2):
                    w = build.narrow(w, axis, first, own.size)
                return replace(op, window=window)(x, w)
    return None
