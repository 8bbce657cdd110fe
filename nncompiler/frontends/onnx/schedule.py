"""Find the nodes that some tensors need, and an order in which to lower them."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from onnx import NodeProto

from ...ir import CompileError, require
from .layer import describe, names


def _producers(nodes: Sequence[NodeProto], given: Collection[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, names(node.output)):
            if name in producers or name in given:
                raise CompileError(f"{describe(node)}: tensor {name!r} is defined twice")
            producers[name] = number
    return producers


def _unknown_output(name: str, known: Iterable[str]) -> CompileError:
    matches = " or ".join(map(repr, get_close_matches(name, list(known))))
    return CompileError(f"there is no tensor named {name!r} to output{matches and f'; did you mean {matches}?'}")


def schedule(nodes: Sequence[NodeProto], given: Collection[str], wanted: Sequence[str]) -> list[NodeProto]:
    """The nodes that compute `wanted` from `given`, each after those that it reads."""
    producers = _producers(nodes, given)
    for name in wanted:
        if name not in producers and name not in given:
            raise _unknown_output(name, [*given, *producers])

    order: list[NodeProto] = []
    is_placed: dict[int, bool] = {}  # False while a node waits for its inputs.
    stack = [(producers[name], False) for name in reversed(wanted) if name in producers]
    while stack:
        number, is_ready = stack.pop()
        node = nodes[number]
        if is_ready:
            is_placed[number] = True
            order.append(node)
        elif number in is_placed:
            require(is_placed[number], f"{describe(node)}: it depends on its own result, so the graph has a cycle")
        else:
            is_placed[number] = False
            stack.append((number, True))
            for name in filter(None, reversed(names(node.input))):
                if name in producers:
                    stack.append((producers[name], False))
                elif name not in given:
                    raise CompileError(f"{describe(node)}: it reads tensor {name!r}, which nothing defines")
    return order
