"""Comparing a quantised model with onnxruntime layer by layer.

Each quantised tensor is cut into an output and an input, and the input is given onnxruntime's value. One run then
checks every layer, and no layer sees a step that an earlier one rounded the other way.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ..compare import TOLERANCES, relative_error
from ..networks.inputs import Feeds
from ..peers.ort import integer_reference

MOST_DIFFERING = 1e-3  # Of a tensor's levels. Near-ties are far rarer, and truncation moves half of them.
FEW = 2  # As many may differ in a tensor of any size.
GIVEN = ".given"  # Ends the name of the input that stands for a tensor.


@dataclass(frozen=True)
class Agreement:
    """Over all the quantised tensors: the most steps that a level is off by, and the largest share that is off."""

    tensors: int = 0
    steps: int = 0
    share: float = 0.0
    fault: str | None = None  # The first tensor that is further off than it may be.


def compare_layers(path: Path, feeds: Feeds, folder: Path, run: Callable[[Path, Feeds], Feeds]) -> Agreement:
    """`run` compiles a model's file for these inputs, and gives its outputs."""
    model = onnx.load(path)
    cuts = _find_cuts(model.graph)
    if not cuts:
        return Agreement()
    outputs = [output.name for output in model.graph.output]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    expected = integer_reference(model.SerializeToString(), feeds)
    _cut(model.graph, {name: expected[name] for name in cuts})
    onnx.save(model, folder / "cut.onnx")
    actual = run(folder / "cut.onnx", feeds | {name + GIVEN: expected[name] for name in cuts})
    return _agreement(actual, expected, cuts | dict.fromkeys(outputs, 0))


def _agreement(actual: Feeds, expected: Feeds, allowed: Mapping[str, int]) -> Agreement:
    steps, shares, faults = [0], [], []
    for name, most in allowed.items():
        if expected[name].dtype.kind == "f" or actual[name].shape != expected[name].shape:
            if (error := relative_error(actual[name], expected[name])) > TOLERANCES["fp32"]:
                faults.append(f"{name!r} is off by {error:.1e}")
            continue
        off = abs(actual[name].astype(np.int16) - expected[name])
        count = int(np.count_nonzero(off))
        steps.append(int(off.max()))
        shares.append(count / off.size)
        if steps[-1] > most or count > max(FEW, MOST_DIFFERING * off.size):
            faults.append(f"{count} of the {off.size} levels of {name!r} are off, by up to {steps[-1]}")
    return Agreement(len(shares), max(steps), max(shares, default=0.0), next(iter(faults), None))


def _quantises(node: NodeProto) -> bool:
    return node.op_type.startswith("QLinear") or node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm")


def _find_cuts(graph: onnx.GraphProto) -> dict[str, int]:
    """The tensors to cut, and the steps that each may be off by.

    The branch of a residual sum stays whole, as it is one kernel with that sum. One step of the branch may be several
    of the sum's.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def only_reader(node: NodeProto | None, op_type: str) -> NodeProto | None:
        found = readers[node.output[0]] if node else []
        return found[0] if len(found) == 1 and found[0].op_type == op_type else None

    def scale(node: NodeProto) -> float:
        return float(numpy_helper.to_array(constants[node.input[1 if node.op_type == "QuantizeLinear" else 6]]).item())

    cuts = {name: 1 for node in graph.node if _quantises(node) for name in node.output}
    sums: set[str] = set()
    for node in reversed(graph.node):
        spelled_out = only_reader(only_reader(only_reader(node, "DequantizeLinear"), "Add"), "QuantizeLinear")
        total = spelled_out or only_reader(node, "QLinearAdd")
        if node.op_type in ("QuantizeLinear", "QLinearConv") and total and total.output[0] not in sums:
            sums.add(total.output[0])
            del cuts[node.output[0]]
            if total.output[0] in cuts:
                cuts[total.output[0]] = ceil(scale(node) / scale(total))
    outputs = {output.name for output in graph.output}
    return {name: steps for name, steps in cuts.items() if name not in outputs}


def _cut(graph: onnx.GraphProto, values: Mapping[str, NDArray[Any]]) -> None:
    """Whatever read one of these tensors now reads an input."""
    sources = {name: name + GIVEN for name in values}
    nodes = []
    for name, value in values.items():
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name + GIVEN, kind, value.shape))
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
        nodes.append(node)
        if node.op_type == "QuantizeLinear" and (name := node.output[0]) in values:
            # An exact round trip lets the compiler choose how to hold the tensor, as it does in the whole model.
            nodes.append(helper.make_node("DequantizeLinear", [name + GIVEN, *node.input[1:]], [f"{name}.real"]))
            nodes.append(helper.make_node("QuantizeLinear", [f"{name}.real", *node.input[1:]], [f"{name}.again"]))
            sources[name] = f"{name}.again"
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(copies.node)
