"""Give the first layer of a quantised network channels enough for a matrix unit to copy."""

from math import prod

from ..ir import Graph, Node, build
from ..ir.ops import Constant, IntegerConv, Sliding
from ..ir.types import ceil_div
from .rewrite import Uses, rewrite

_CHUNK = 16  # Bytes that are copied at a time.


def _space_to_depth(x: Node, window: tuple[Sliding, ...], cells: list[int], before: list[int]) -> Node:
    """Each of `cells` blocks of one stride becomes a pixel, with a chunk of channels. Whatever is added is zero."""
    axes = list(zip(window, cells, before, x.shape[2:], strict=True))
    padded = build.pad(x, [(0, 0), (0, 0), *((first, n * axis.stride - first - own) for axis, n, first, own in axes)])
    cut = build.reshape(padded, (*x.shape[:2], *(extent for axis, n, *_ in axes for extent in (n, axis.stride))))
    blocks = build.transpose(cut, (0, *range(3, cut.rank, 2), 1, *range(2, cut.rank, 2)))
    depth = prod(blocks.shape[1 : -len(window)])
    deep = build.reshape(blocks, (x.shape[0], depth, *cells))
    return build.pad(deep, [(0, 0), (0, _CHUNK - depth), *[(0, 0)] * len(window)])


def _deepen(node: Node, uses: Uses) -> Node | None:
    """The launch that quantises the image does the rearranging, so it costs nothing."""
    match node:
        case Node(IntegerConv(window, 1), (x, Node(Constant()) as w)) if all(axis.dilation == 1 for axis in window):
            if w.shape[1] < _CHUNK // 2 <= w.shape[1] * prod(axis.stride for axis in window) <= _CHUNK:
                taps = [ceil_div(axis.size, axis.stride) for axis in window]
                cells = [outputs + count - 1 for outputs, count in zip(node.shape[2:], taps, strict=True)]
                image = _space_to_depth(x, window, cells, [axis.before for axis in window])
                return IntegerConv(tuple(map(Sliding, taps)))(image, _space_to_depth(w, window, taps, [0] * len(taps)))
    return None


def deepen_images(graph: Graph) -> Graph:
    return rewrite(graph, [_deepen])
