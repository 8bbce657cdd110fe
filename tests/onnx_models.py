"""Write small ONNX models, run them through an independent implementation, and compare results."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.verifier import verify


def node(op_type, inputs, outputs, **attributes):
    """A node. Inputs and outputs are lists of names, or names separated by spaces."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def make_model(nodes, inputs, outputs=("y",), weights=None, *, opset=17, batch=None):
    """`inputs` and `weights` map names to arrays. `batch` names the first axis of every input, making it symbolic."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), (batch, *value.shape[1:]) if batch else value.shape
        )
        for name, value in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def save(model, folder):
    path = Path(folder) / "model.onnx"
    onnx.save(model, path)
    return path


def onnxruntime_for(model):
    """A function from feeds to the outputs by name. Graph rewrites are off, so that the model runs as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def run_onnxruntime(model, feeds):
    return onnxruntime_for(model)(feeds)


def run_onnx_reference(model, feeds):
    """The outputs by name from ONNX's own evaluator, for what onnxruntime does not implement."""
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(model).run(None, feeds)
    return {output.name: np.asarray(value) for output, value in zip(model.graph.output, values, strict=True)}


def run_interpreter(path, feeds, outputs=None):
    """The outputs by name from our frontend and the IR interpreter."""
    source = open_model(path, outputs=outputs)
    graph = source.build({port.name: feeds[port.name].shape for port in source.inputs})
    verify(graph)
    return interpret(graph, feeds)


@dataclass(frozen=True)
class Case:
    """A model, its inputs, and the independent implementation that knows its outputs."""

    model: onnx.ModelProto
    feeds: dict
    reference: object = run_onnxruntime

    def expected(self):
        return self.reference(self.model, self.feeds)


def assert_close(actual, expected, *, tolerance=1e-4, name="output"):
    """Same type and shape; integers exact; NaN and infinity in the same places; relative L2 error within tolerance."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    )
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite, err_msg=f"{name}: NaN or infinity is misplaced")
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=name)
    got, wanted = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    error, size = np.linalg.norm(got - wanted), np.linalg.norm(wanted)
    assert error <= tolerance * size, f"{name} is off by {error:.3g} in a norm of {size:.3g}"


def assert_outputs_close(actual, expected, *, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert_close(actual[name], value, tolerance=tolerance, name=repr(name))
