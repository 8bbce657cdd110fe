"""What onnxruntime-genai's models leave to its runtime. Both functions edit the model before it is read."""

from pathlib import Path

from onnx import ModelProto

from ....ir import CompileError
from ....ir.interpreter import static_value
from ...source import Request
from ..reader import read_model


def keep_whole_cache(model: ModelProto) -> None:
    """GroupQueryAttention may be told to evict what has left its window. That changes no logit."""
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("GroupQueryAttention", "sliding_window_cache"):
                attribute.i = 0


def keep_short_angles(model: ModelProto, path: Path) -> int | None:
    """The length up to which they hold, if it has other rotary angles for longer sequences, as Phi-3 does.

    At that length the runtime computes the whole cache again, which no bundle does.
    """
    conditions = {
        x for node in model.graph.node if node.op_type == "If" and "cos_cache" in node.output for x in node.input
    }
    for node in model.graph.node:
        if node.op_type == "Greater" and len(node.input) == 2 and conditions.intersection(node.output):
            node.input[0] = name = node.input[1]
            source = read_model(model, path, Request(outputs=[name]))
            limit = None if source.inputs else static_value(source.build({}).outputs[name])
            if limit is None or limit.size != 1:
                raise CompileError(f"the length {name!r}, at which its rotary angles change, must be a constant")
            return int(limit.item())
    return None
