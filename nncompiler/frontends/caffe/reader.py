"""Read a Caffe net, and reduce it to what runs at inference."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...ir import Port, Shape, blame, require
from ...ir.types import FLOAT32
from ..common.files import head
from ..common.lowering import Layer
from ..common.network import Network, assemble, check_shape, unread_results
from ..common.text import opens_with
from ..common.weights import weights_file
from ..source import Request
from .blobs import SUFFIXES, Blobs
from .layers import BLOCK_OF, LAYERS, VIEWS
from .messages import layers_of, read_binary, read_prototxt, settings, text
from .schema import V1_TYPES

_TEST = 1
_SOURCES = {"Input", "Data", "AnnotatedData", "DummyData", "HDF5Data", "ImageData", "MemoryData", "WindowData"}
_HARMLESS_BLOCKS = {"loss_param", "sigmoid_param", "tanh_param"}
_FIRST_WORD = r"(name|input|input_dim|force_backward)\s*:|(layers?|input_shape|state)\s*:?\s*\{"
_FIRST_TAGS = (b"\x12", b"\x1a", b"\x32", b"\xa2\x06")  # Of layers, input, state and layer.


def _is_prototxt(path: Path) -> bool:
    return path.suffix.lower() == ".prototxt" or opens_with(path, _FIRST_WORD, comment="#")


def _is_caffemodel(path: Path) -> bool:
    start = head(path)
    if start.startswith(b"\n") and len(start) > 1:  # The net's name comes first, if it has one.
        start = start[2 + start[1] :]
    return path.suffix.lower() == ".caffemodel" or (start.startswith(_FIRST_TAGS) and not start.isascii())


def recognizes(path: Path) -> bool:
    return path.is_file() and (_is_prototxt(path) or _is_caffemodel(path))


def _kind(message: Any) -> str:
    return V1_TYPES[message.type] if isinstance(message.type, int) else text(message.type)


def _matches(rule: Any, state: Any) -> bool:
    return (
        (rule.phase == _TEST or not rule.HasField("phase"))
        and (rule.min_level <= state.level or not rule.HasField("min_level"))
        and (rule.max_level >= state.level or not rule.HasField("max_level"))
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _runs_at_inference(message: Any, state: Any) -> bool:
    included = not message.include or any(_matches(rule, state) for rule in message.include)
    return included and not any(_matches(rule, state) for rule in message.exclude)


def _active_layers(net: Any, *, is_snapshot: bool) -> list[Any]:
    """A snapshot holds only the layers of the training phase, so it lacks whatever would replace them."""
    active = [message for message in layers_of(net) if _runs_at_inference(message, net.state)]
    dropped = [message for message in layers_of(net) if not _runs_at_inference(message, net.state)]
    for message in dropped if is_snapshot else ():
        advice = "give the prototxt as the model"
        require(not message.blobs, f"layer {text(message.name)!r} is only for training, yet has weights: {advice}")
    if not (net.input or any(_kind(message) in _SOURCES for message in active)):
        active[:0] = [message for message in dropped if _kind(message) in _SOURCES][:1]
    return active


def _declared_shapes(message: Any) -> list[Shape]:
    """The shapes of the first tops of a layer that feeds the net. One that reads a database declares none."""
    match _kind(message):
        case "Input":
            shapes = [tuple(shape.dim) for shape in message.input_param.shape]
        case "DummyData":
            block = message.dummy_data_param
            legacy = zip(block.num, block.channels, block.height, block.width, strict=False)
            shapes = [tuple(shape.dim) for shape in block.shape] or list(legacy)
        case "MemoryData":
            block = message.memory_data_param
            return [(block.batch_size, block.channels, block.height, block.width)]
        case _:
            return []
    return shapes * len(message.top) if len(shapes) == 1 else shapes


def _ports(names: Sequence[str], shapes: Sequence[Shape]) -> Iterator[Port]:
    require(len(shapes) <= len(names), f"it gives {len(shapes)} input shape(s) for {len(names)} input(s)")
    for position, name in enumerate(map(text, names)):
        shape = shapes[position] if position < len(shapes) else None
        with blame(f"input {name!r}"):
            check_shape(shape or ())
        yield Port(name, FLOAT32, shape)


def _inputs(net: Any, messages: Sequence[Any]) -> list[Port]:
    dims = tuple(net.input_dim)
    require(len(dims) in (0, 4 * len(net.input)), "input_dim must be given four times for each input")
    shapes = [tuple(shape.dim) for shape in net.input_shape] or [dims[at : at + 4] for at in range(0, len(dims), 4)]
    ports = list(_ports(net.input, shapes))
    for message in messages:
        if _kind(message) in _SOURCES:
            with blame(f"layer {text(message.name)!r}"):
                ports += _ports(message.top, _declared_shapes(message))
    return ports


def _layer(message: Any, blobs: Blobs) -> Layer:
    name, kind = text(message.name), _kind(message)
    block = getattr(message, BLOCK_OF.get(kind, ""), None)
    attributes = {} if block is None else settings(block)
    attributes |= {text(foreign): None for foreign in message.foreign if foreign not in _HARMLESS_BLOCKS}
    bottoms, tops = tuple(map(text, message.bottom)), tuple(map(text, message.top))
    if kind == "SoftmaxWithLoss":
        tops = tops[:1] or (name,)
    return Layer(name, kind, bottoms, tops, attributes, partial(blobs.fetch, name))


def _without_automatic_splits(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Caffe gives each reader of a blob a Split top of its own, and saves the net that way."""
    origins: dict[str, str] = {}
    for layer in layers:
        inputs = tuple(origins.get(name, name) for name in layer.inputs)
        is_automatic = all(re.search(r"_split_\d+$", name) for name in layer.outputs)
        if layer.kind == "Split" and len(inputs) == 1 and is_automatic:
            origins.update(dict.fromkeys(layer.outputs, inputs[0]))
        else:
            yield replace(layer, inputs=inputs)


def _for_inference(layers: Sequence[Layer]) -> tuple[list[Layer], list[str]]:
    """The layers with no use made of labels, and their outputs. What only Accuracy read is an output, labels apart."""
    layers = [replace(x, inputs=x.inputs[1:], outputs=()) if x.kind == "Accuracy" else x for x in layers]
    unlabelled = [replace(x, inputs=x.inputs[:1]) if x.kind == "SoftmaxWithLoss" else x for x in layers]
    return unlabelled, unread_results(layers)


def open_model(path: Path, request: Request) -> Network:
    is_snapshot = not _is_prototxt(path)
    net = read_binary(path, "Net") if is_snapshot else read_prototxt(path)
    messages = _active_layers(net, is_snapshot=is_snapshot)
    require(messages, "it has no layers")
    needs_file = not request.random_weights and (request.weights or not is_snapshot)
    file = weights_file(path, request.weights, SUFFIXES) if needs_file else None
    blobs = Blobs(path, messages, file, random=request.random_weights)
    stated = [_layer(message, blobs) for message in messages if _kind(message) not in _SOURCES]
    layers, outputs = _for_inference(list(_without_automatic_splits(stated)))
    return assemble(
        LAYERS,
        _inputs(net, messages),
        layers,
        request.outputs or outputs,
        keep_unread_inputs=False,
        random_weights=request.random_weights,
        views=VIEWS,
    )
