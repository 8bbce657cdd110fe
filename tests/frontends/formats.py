"""Write small models in the formats other than ONNX, and run them through the IR interpreter.

The binary writers share nothing with the readers: they follow the formats' own descriptions.
"""

import json
import struct

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir import CompileError
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.verifier import verify
from tests.onnx_models import make_model, node, run_onnxruntime


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def positive(*shape, seed=0):
    return np.abs(rand(*shape, seed=seed)) + np.float32(0.5)


def ort(op_type, *arrays, **attributes):
    """One ONNX operator, as onnxruntime computes it."""
    feeds = {f"x{number}": np.ascontiguousarray(array) for number, array in enumerate(arrays) if array is not None}
    names = [f"x{number}" if array is not None else "" for number, array in enumerate(arrays)]
    return run_onnxruntime(make_model([node(op_type, names, "y", **attributes)], feeds), feeds)["y"]


def run(path, feeds, **options):
    source = open_model(path, **options)
    graph = source.build({port.name: feeds[port.name].shape for port in source.inputs})
    verify(graph)
    return interpret(graph, feeds)


def build(path, **options):
    """The graph for the declared input shapes."""
    source = open_model(path, **options)
    return source.build({port.name: port.shape for port in source.inputs})


def refusal(path, **options):
    with pytest.raises(CompileError) as caught:
        build(path, **options)
    return str(caught.value)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


# NNEF


def nnef_tensor(array, item_type=0):
    extents = [*array.shape, *[0] * (8 - array.ndim)]
    header = struct.pack("<4B12I", 0x4E, 0xEF, 1, 0, array.nbytes, array.ndim, *extents, 8 * array.itemsize, item_type)
    return header.ljust(128, b"\0") + array.tobytes()


def nnef_text(body, inputs, outputs, weights=None, fragments=""):
    types = {"f": "scalar", "i": "integer", "b": "logical"}
    lines = [f"{name} = external<{types[x.dtype.kind]}>(shape = {list(x.shape)});" for name, x in inputs.items()]
    lines += [f"{name} = variable(shape = {list(w.shape)}, label = 'w/{name}');" for name, w in (weights or {}).items()]
    return (
        "version 1.0;\nextension KHR_enable_fragment_definitions, KHR_enable_operator_expressions;\n"
        f"{fragments}\ngraph test({', '.join(inputs)}) -> ({', '.join(outputs)})\n{{\n"
        + "\n".join([*lines, body, "}\n"])
    )


def save_nnef(folder, body, inputs, outputs=("y",), weights=None, fragments=""):
    for name, array in (weights or {}).items():
        write(folder / "w" / f"{name}.dat", nnef_tensor(array))
    write(folder / "graph.nnef", nnef_text(body, inputs, outputs, weights, fragments))
    return folder


# DLPrimitives


def operator(type, inputs="x", output="y", name=None, params=None, **options):
    entry = {"name": name or output, "type": type, "inputs": inputs.split(), "outputs": [output], "options": options}
    return entry | ({"params": params} if params else {})


def dlpw(weights):
    tensors, data = {}, b""
    for name, array in weights.items():
        tensors[name] = {"dtype": "float", "shape": list(array.shape), "start": len(data), "size": array.nbytes}
        data += array.tobytes()
    header = json.dumps({"tensors": tensors}).encode()
    return b"DLPW" + struct.pack(">I", len(header)) + header + data


def save_dlprim(folder, operators, inputs, outputs=("y",), weights=None):
    types = {"f": "float", "i": "int"}
    declared = [{"name": name, "shape": list(x.shape), "dtype": types[x.dtype.kind]} for name, x in inputs.items()]
    if weights:
        write(folder / "net.dlp", dlpw(weights))
    document = {"inputs": declared, "outputs": list(outputs), "operators": operators}
    return write(folder / "net.json", json.dumps(document, indent=1))


# Caffe


def varint(value):
    value &= (1 << 64) - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def proto(*fields):
    """A protobuf message from (number, value) pairs."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            encoded += varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(data)) + data
    return encoded


def blob(array):
    return proto((7, proto(*((1, extent) for extent in array.shape))), (5, array.tobytes()))


def caffemodel(weights):
    return proto(*((100, proto((1, name), *((7, blob(w)) for w in arrays))) for name, arrays in weights.items()))


def layer(type, settings="", bottoms="x", tops="y", name=None):
    wires = [f'bottom: "{bottom}"' for bottom in bottoms.split()] + [f'top: "{top}"' for top in tops.split()]
    return f'layer {{\n name: "{name or tops.split()[0]}" type: "{type}" {" ".join(wires)}\n {settings}\n}}\n'


def save_caffe(folder, layers, inputs, weights=None):
    shapes = {name: f"input_param {{ shape {{ dim: {list(x.shape)} }} }}" for name, x in inputs.items()}
    if weights:
        write(folder / "net.caffemodel", caffemodel(weights))
    return write(folder / "net.prototxt", "".join(layer("Input", s, "", name) for name, s in shapes.items()) + layers)


# NNIR


def save_nnir(folder, nodes, inputs, weights=None, declarations=()):
    def record(role, name, array):
        type = {"f": "F", "i": "I"}[array.dtype.kind] + f"{8 * array.itemsize:03}"
        return f"{role}|{name};{type};{','.join(map(str, array.shape))};NCHW"

    lines = [record("input", name, x) for name, x in inputs.items()] + list(declarations)
    for name, array in (weights or {}).items():
        lines.append(record("initializer", name, array))
        write(folder / "binary" / f"{name}.raw", array.tobytes())
    write(folder / "graph.nnir", "\n".join(lines + [f"node|{line}" for line in nodes]) + "\n")
    return folder


# One convolution, batch norm and ReLU, in every format. Each function returns the file that holds the graph.

X = rand(2, 4, 6, 6)
FILTER, BIAS = rand(8, 4, 3, 3), rand(8)
MEAN, VARIANCE, GAMMA, BETA = rand(8, seed=1), positive(8, seed=2), rand(8, seed=3), rand(8, seed=4)


def block_onnx():
    nodes = [
        node("Conv", "x w b", "c", pads=[1] * 4),
        node("BatchNormalization", "c gamma beta mean variance", "n"),
        node("Relu", "n", "y"),
    ]
    weights = {"w": FILTER, "b": BIAS, "gamma": GAMMA, "beta": BETA, "mean": MEAN, "variance": VARIANCE}
    return make_model(nodes, {"x": X}, weights=weights)


def _rows():
    vectors = {"b": BIAS, "mean": MEAN, "variance": VARIANCE, "beta": BETA, "gamma": GAMMA}
    return {"w": FILTER} | {name: vector[None] for name, vector in vectors.items()}


def block_nnef(folder):
    body = "c = conv(x, w, b);\nn = batch_normalization(c, mean, variance, beta, gamma, epsilon = 1e-5);\ny = relu(n);"
    return save_nnef(folder, body, {"x": X}, weights=_rows()) / "graph.nnef"


def block_nnir(folder):
    nodes = ["conv|x,w,b|c|kernel_shape=3,3;pads=1,1,1,1", "batch_norm|c,gamma,beta,mean,variance|n|", "relu|n|y|"]
    return save_nnir(folder, nodes, {"x": X}, _rows()) / "graph.nnir"


def block_dlprim(folder):
    operators = [
        operator("Convolution2D", "x", "c", channels_out=8, kernel=3, pad=1),
        operator("BatchNorm", "c", "n"),
        operator("Activation", "n", "y", activation="relu"),
    ]
    weights = {"c.0": FILTER, "c.1": BIAS, "n.0": MEAN, "n.1": VARIANCE, "n.2": GAMMA, "n.3": BETA}
    return save_dlprim(folder, operators, {"x": X}, weights=weights)


def block_caffe(folder):
    layers = (
        layer("Convolution", "convolution_param { num_output: 8 kernel_size: 3 pad: 1 }", "x", "c")
        + layer("BatchNorm", "", "c", "n")
        + layer("Scale", "scale_param { bias_term: true }", "n", "n", name="s")
        + layer("ReLU", "", "n", "y")
    )
    weights = {"c": [FILTER, BIAS], "n": [MEAN * 4, VARIANCE * 4, np.float32([4])], "s": [GAMMA, BETA]}
    return save_caffe(folder, layers, {"x": X}, weights)


BLOCKS = {"nnef": block_nnef, "nnir": block_nnir, "dlprim": block_dlprim, "caffe": block_caffe}
