"""NNIR's operators against onnxruntime and NumPy."""

import numpy as np
import pytest

from nncompiler.frontends.nnir.operators import OPERATORS
from tests.frontends.formats import ort, positive, rand, refusal, run, save_nnir, write
from tests.onnx_models import assert_close, assert_outputs_close

X, P = rand(2, 4, 7, 6), positive(2, 4, 7, 6)
FEEDS = {"x": X, "p": P, "small": rand(2, 4, 3, 2)}
W, UP, FC, B, C, V = rand(6, 2, 3, 1), rand(4, 6, 2, 2), rand(6, 4, 7, 6), rand(6), rand(4), positive(4)
WEIGHTS = {"w": W, "up": UP, "swapped": UP.reshape(6, 4, 2, 2), "fc": FC, "columns": rand(168, 6)}
WEIGHTS |= {"b": B[None], "c": C[None], "v": V[None], "repeats": np.int64([[1, 2, 1, 3]])}
CHANNEL, SPREAD = C[:, None, None], V[:, None, None]
POOL = "kernel_shape=3,3;strides=2,2;pads=1,1,1,1"


def pooled(op_type, x=X, pads=1, **attributes):
    return ort(op_type, x, kernel_shape=[3, 3], strides=[2, 2], pads=[pads] * 4, **attributes)


def conv():
    return ort("Conv", X, W, B, group=2, strides=[2, 2], pads=[1, 1, 0, 0])


CONV = "conv|x,w,b|y|group=2;strides=2,2;pads=1,1,0,0;kernel_shape=1,3"
CASES = {
    CONV: conv,
    f"{CONV};mode=1": lambda: np.maximum(conv(), 0),
    f"{CONV};mode=1;alpha=0.25": lambda: ort("LeakyRelu", conv(), alpha=0.25),
    "conv_transpose|x,up,b|y|strides=2,2": lambda: ort("ConvTranspose", X, UP, B, strides=[2, 2]),
    "conv_transpose|x,swapped|y|": lambda: ort("ConvTranspose", X, UP),
    f"max_pool|x|y|{POOL};dim_round_mode=ceil": lambda: pooled("MaxPool", ceil_mode=1),
    f"max_pool|x|y|{POOL};border_mode=constant": lambda: pooled("MaxPool", np.pad(X, [(0, 0)] * 2 + [(1, 1)] * 2), 0),
    f"avg_pool|x|y|{POOL};border_mode=ignore;mode=1": lambda: np.maximum(pooled("AveragePool"), 0),
    f"avg_pool|x|y|{POOL};border_mode=constant": lambda: pooled("AveragePool", count_include_pad=1),
    "global_avg_pool|x|y|": lambda: X.mean((2, 3), keepdims=True),
    "gemm|x,fc,b|y|transB=1;broadcast=1;alpha=2.0;beta=0.5": lambda: (
        2 * X.reshape(2, -1) @ FC.reshape(6, -1).T + 0.5 * B
    ).reshape(2, 6, 1, 1),
    "matmul|x,columns|y|beta=0.0": lambda: (X.reshape(2, -1) @ WEIGHTS["columns"]).reshape(2, 6, 1, 1),
    "batch_norm|x,c,v,c,v|y|epsilon=0.1": lambda: ort("BatchNormalization", X, C, V, C, V, epsilon=0.1),
    "lrn|x|y|size=3;alpha=0.5;beta=0.75;bias=2.0;mode=1": lambda: ort("LRN", X, size=3, alpha=0.5, beta=0.75, bias=2.0),
    "lrn|x|y|size=3;mode=0": lambda: (
        X / (1 + ort("AveragePool", X * X, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1))
    ),
    "relu|x|y|alpha=0.5": lambda: np.maximum(X, 0),
    "leaky_relu|x|y|alpha=0.5": lambda: ort("LeakyRelu", X, alpha=0.5),
    "sigmoid|x|y|": lambda: ort("Sigmoid", X),
    "softmax|x|y|axis=0": lambda: ort("Softmax", X, axis=1),
    "exp|x|y|": lambda: np.exp(X),
    "log|p|y|": lambda: np.log(P),
    "sum|x,p,x|y|": lambda: X + P + X,
    "add|x,c|y|": lambda: X + CHANNEL,
    "sub|c,x|y|": lambda: CHANNEL - X,
    "mul|x,p|y|": lambda: X * P,
    "div|x,v|y|": lambda: X / SPREAD,
    "min|x,c|y|": lambda: np.minimum(X, CHANNEL),
    "max|x,c|y|": lambda: np.maximum(X, CHANNEL),
    "muladd|x,c,v|y|": lambda: X * CHANNEL + SPREAD,
    "clamp|x|y|min=-0.5;max=1.0": lambda: X.clip(-0.5, 1),
    "clamp|x,c,v|y|": lambda: X.clip(CHANNEL, SPREAD),
    "less|x,c|y|": lambda: np.uint8(X < CHANNEL),
    "greater|x,c|y|": lambda: np.uint8(X > CHANNEL),
    "less_equal|x,c|y|": lambda: np.uint8(X <= CHANNEL),
    "greater_equal|x,c|y|": lambda: np.uint8(X >= CHANNEL),
    "equal|x,x|y|": lambda: np.ones(X.shape, np.uint8),
    "not_equal|x,x|y|": lambda: np.zeros(X.shape, np.uint8),
    "concat|x,p|y|": lambda: np.concatenate([X, P], 1),
    "concat|x,p|y|axis=2": lambda: np.concatenate([X, P], 2),
    "slice|x|a,y|": lambda: X[:, 2:],
    "reshape|x,gone|y|shape=0,-1": lambda: X.reshape(2, -1, 1, 1),
    "flatten|x|y|axis=1": lambda: X.reshape(2, -1, 1, 1),
    "squeeze|c|y|axes=0": lambda: C,
    "unsqueeze|c|y|axes=0": lambda: C.reshape(1, 1, 4, 1),
    "transpose|x|y|axes=0,2,3,1": lambda: X.transpose(0, 2, 3, 1),
    "permute|x|y|order=0,3,1,2": lambda: X.transpose(0, 3, 1, 2),
    "copy|x|y|": lambda: X,
    "crop|x,small|y|axis=2;offset=0,0,1,3": lambda: X[:, :, 1:4, 3:5],
    "tile|x,repeats|y|": lambda: np.tile(X, (1, 2, 1, 3)),
    "upsample|x|y|": lambda: X.repeat(2, 2).repeat(2, 3),
    "cast|p|y|to=6": lambda: P.astype(np.int32),
    "argmax|x|y|axis=1;keepdims=0": lambda: X.argmax(1)[..., None],
    "reduce_min|x|y|axes=2,3": lambda: X.min((2, 3), keepdims=True),
}


@pytest.mark.parametrize("node", CASES)
def test_operator(node, tmp_path, caplog):
    assert_close(run(save_nnir(tmp_path, [node], FEEDS, WEIGHTS), FEEDS)["y"], CASES[node]())
    assert not caplog.records


def test_every_operator_has_a_case():
    assert {node.partition("|")[0] for node in CASES} == set(OPERATORS) - {"initializer"}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (f"avg_pool|x|y|{POOL}", lambda: pooled("AveragePool")),
        (f"avg_pool|x|y|{POOL};dim_round_mode=ceil", lambda: pooled("AveragePool", ceil_mode=1, count_include_pad=1)),
        ("lrn|x|y|size=3", lambda: ort("LRN", X, size=3, alpha=1.0, beta=1.0)),
    ],
)
def test_what_the_file_leaves_open_gets_a_warning(node, expected, tmp_path, caplog):
    assert_close(run(save_nnir(tmp_path, [node], FEEDS), FEEDS)["y"], expected())
    assert "assuming" in caplog.text


def test_declared_outputs_set_the_choice_and_the_rank(tmp_path):
    folder = save_nnir(
        tmp_path, ["flatten|x|y|axis=1", "relu|y|z|"], {"x": X}, declarations=["output|y;F032;2,168;NCHW"]
    )
    assert_outputs_close(run(folder, FEEDS), {"y": X.reshape(2, -1)})


def test_a_half_precision_model_may_keep_constants_in_float(tmp_path):
    half = {"x": np.float16([[1, 2, 3, 4]]).reshape(1, 4, 1, 1)}
    folder = save_nnir(tmp_path, ["muladd|x,k,k|y|"], half, {"k": np.float32([[0.5, 1, 2, 3]])})
    assert_close(run(folder, half)["y"], np.float16([1, 3, 8, 15]).reshape(1, 4, 1, 1))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("max_pool|x|y|kernel_shape=3,2", "kernel_shape [3, 2] are ambiguous"),
        ("conv|x,w|y|group=2;pads=1,0,1,0", "pads [1, 0] are ambiguous"),
        ("conv|x,w|y|group=2;border_mode=reflect", "attribute 'border_mode'"),
        ("conv|x,w|y|stride=2,2", "attribute 'stride': it is not supported"),
        ("conv|x,w|y|", "layer 'y' (conv): weights 6x2x3x1 do not fit input 2x4x7x6"),
    ],
)
def test_bad_nodes_are_refused(node, message, tmp_path):
    assert message in refusal(save_nnir(tmp_path, [node], FEEDS, WEIGHTS))


def test_an_initializer_stays_within_the_folder(tmp_path):
    write(tmp_path / "secret.raw", C.tobytes())
    declarations = ["initializer|../../secret;F032;1,4;NCHW"]
    folder = save_nnir(tmp_path / "model", ["add|x,../../secret|y|"], {"x": X}, {"c": C[None]}, declarations)
    assert "outside the model's folder" in refusal(folder)
