"""Parse prototxt and caffemodel files, and take plain values out of their messages."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format, unknown_fields
from google.protobuf.message import DecodeError

from ...ir import CompileError, require
from ..common.limits import LARGEST_PROTOBUF, require_node_count, require_size
from ..common.text import check_nesting, read_text, syntax_error
from .schema import BLOCKS, EXTENDED_BLOCKS, new_message

_SKIPPED = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#[^\n]*+"""
_TOKEN = re.compile(rf"{_SKIPPED}|(?:\b(?P<name>\w++)(?:\s|:|#[^\n]*+)*+)?(?P<open>[{{<])|(?P<close>[}}>])")
_LAYER_START = re.compile(r"^[ \t]*+layers?[\s:]*+\{", re.MULTILINE)
_NO_EFFECT = {
    *("engine", "force_nd_im2col", "moving_average_fraction", "stable_prod_grad"),
    *("save_file", "save_output_param", "visualize", "visualize_threshold"),
}


def _foreign_name(block: str, body: str) -> str | None:
    """What the schema lacks: the block itself, or a field that a fork has added to it."""
    if block not in BLOCKS:
        return block
    if block in EXTENDED_BLOCKS:
        try:
            text_format.Parse(body, new_message(block))
        except text_format.ParseError as error:
            missing = re.search(r'has no field named "(\w+)"', str(error))
            return missing[1] if missing else None
    return None


def _mark_foreign_blocks(text: str) -> str:
    """Replace each block of parameters that the schema lacks with `foreign: "its name"`, on the same lines.

    Protobuf can only skip every unknown field, misspellings included, or none. This way a layer from a fork parses,
    and can be listed or cut off, while a layer that we do know cannot lose a setting unnoticed.
    """
    pieces, copied, depth = [], 0, 0
    block: re.Match[str] | None = None
    for token in _TOKEN.finditer(text):
        name = token["name"] or ""
        if depth == 1 and token["open"] and (name.endswith("_param") or name == "layer"):
            block = token
        depth += bool(token["open"]) - bool(token["close"])
        if block and depth == 1:
            if foreign := _foreign_name(block["name"], text[block.end() : token.start()]):
                newlines = "\n" * text.count("\n", block.start(), token.end())
                pieces += [text[copied : block.start()], f'foreign: "{foreign}" {newlines}']
                copied = token.end()
            block = None
    return "".join([*pieces, text[copied:]])


def layers_of(net: Any) -> list[Any]:
    require(not (net.layer and net.layers), "it mixes 'layer' with the older 'layers'")
    require_node_count(len(net.layer) + len(net.layers))
    return [*net.layer, *net.layers]


def read_prototxt(path: Path) -> Any:
    text = read_text(path)
    check_nesting(text, skipping=_SKIPPED)
    require_node_count(len(_LAYER_START.findall(text)))  # An estimate, as parsing is slow.
    try:
        return text_format.Parse(_mark_foreign_blocks(text), new_message("Net"))
    except text_format.ParseError as error:
        message = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace("caffe.", "")
        raise syntax_error(error.GetLine() or text.count("\n") + 1, message[:200]) from None


def read_binary(path: Path, message: str) -> Any:
    require_size("it holds", path.stat().st_size, LARGEST_PROTOBUF)
    parsed = new_message(message)
    try:
        parsed.ParseFromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise CompileError("this is not a caffemodel, or it is truncated or damaged") from None
    return parsed


def text(value: str | bytes) -> str:
    """Protobuf hands over as bytes a name that is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode("latin-1")


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if field.message_type:
        return list(value.dim) if field.message_type.name == "Shape" else settings(value)
    return value if isinstance(value, int | float) else list(value)


def settings(block: Any) -> dict[str, Any]:
    """The fields that are set in a block of parameters, and that bear on inference, with those of inner blocks.

    Protobuf files a value that it cannot read as an unknown field, which would look as if it were not set.
    """
    known = block.DESCRIPTOR.fields_by_number
    unknown: Any = unknown_fields.UnknownFieldSet(block)
    unread = {known[f.field_number].name for f in unknown if f.field_number in known}
    fields = {field.name: (field, value) for field, value in block.ListFields()}
    names = (name for name in [*fields, *unread] if name not in _NO_EFFECT and not name.endswith("filler"))
    found = {name: "a value that Caffe does not have" if name in unread else _plain(*fields[name]) for name in names}
    for name, inner in list(found.items()):
        if isinstance(inner, dict):
            del found[name]
            found |= inner
    return found
