"""What NNEF, DLPrimitives JSON, Caffe and NNIR have in common."""

import json
import os
import re
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import nncompiler
from nncompiler.frontends import open_model
from nncompiler.frontends.common import limits
from nncompiler.frontends.common.text import decode
from nncompiler.ir.interpreter import Trace
from tests.compiled import launches, run_bundle
from tests.frontends.formats import (
    BIAS,
    BLOCKS,
    FILTER,
    X,
    block_onnx,
    build,
    caffemodel,
    dlpw,
    layer,
    nnef_tensor,
    operator,
    ort,
    rand,
    refusal,
    run,
    save_dlprim,
    write,
)
from tests.onnx_models import assert_close, assert_outputs_close, run_onnxruntime, save

FEEDS = {"x": X}
COMMENTS = {"nnef": "#", "nnir": "#", "dlprim": "//", "caffe": "#"}
UNICODE = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


@pytest.fixture(params=BLOCKS)
def format(request):
    if request.param == "nnef" and not find_spec("nnef"):
        pytest.skip("the nnef package is not installed")
    return request.param


@pytest.fixture
def model(format, tmp_path):
    return BLOCKS[format](tmp_path / "mes modèles (1)")


def assert_is_the_block(outputs, feeds=FEEDS):
    assert list(outputs) == ["y"]
    assert_close(outputs["y"], run_onnxruntime(block_onnx(), feeds)["y"])


def remove_weights(model):
    for path in set(model.parent.iterdir()) - {model}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def edit(model, old, new):
    text = model.read_text()
    assert old in text
    return write(model, text.replace(old, new, 1))


def test_ranges(model, tmp_path):
    shape = {"x": [1, X.shape[1], range(4, 13), range(4, 13)]}
    nncompiler.compile(model, tmp_path / "bundle", shape=shape)
    for rows, height, width in (1, 4, 11), (3, 12, 5):
        feeds = {"x": rand(rows, X.shape[1], height, width)}
        reference = block_onnx()
        reference.graph.input[0].type.tensor_type.ClearField("shape")
        assert_outputs_close(run_bundle(tmp_path / "bundle", feeds), run_onnxruntime(reference, feeds))
    nncompiler.compile(model, tmp_path / "bundle", shape=shape, random_weights=True)
    assert 0.1 < run_bundle(tmp_path / "bundle", feeds)["y"].std() < 10


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (operator("Squeeze", all=True), "its rank depends on which extents"),
        (operator("InnerProduct", outputs=2), "must not depend on a range"),
        (operator("Interpolation", scale_y=2, scale_x=2, method="nearest"), "it needs a fixed extent"),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_layers_that_cannot_take_a_range(last, cause, tmp_path):
    path = save_dlprim(tmp_path, [last], FEEDS)
    with pytest.raises(nncompiler.CompileError, match=cause):
        nncompiler.compile(path, tmp_path / "bundle", shape={"x": [1, 3, range(1, 9), 4]}, random_weights=True)


def test_one_network_compiles_to_the_same_launches(model, tmp_path):
    def summary(path, bundle):
        nncompiler.compile(path, bundle)
        code = [re.sub(r"(?s)/\*.*?\*/", "", file.read_text()) for file in sorted(bundle.glob("kernels/*.cl"))]
        return [{key: value for key, value in launch.items() if key != "layers"} for launch in launches(bundle)], code

    assert summary(model, tmp_path / "ours") == summary(save(block_onnx(), tmp_path), tmp_path / "onnx")
    assert {name for launch in launches(tmp_path / "ours") for name in launch["layers"]} - {"s"} == {"c", "n", "y"}
    assert_is_the_block(run_bundle(tmp_path / "ours", FEEDS))


def test_a_fixed_batch_is_rebatched_and_runs_unfused(model, tmp_path):
    nncompiler.compile(model, tmp_path / "bundle", batch=[1], fuse=False)
    assert len(launches(tmp_path / "bundle")) >= 3
    assert_is_the_block(run_bundle(tmp_path / "bundle", FEEDS))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("latin-1", "\n")])
def test_text_as_people_save_it(encoding, newline, model, format):
    comment = f"{COMMENTS[format]} modèle \"'{{[ fragment x_param {{"
    text = model.read_text()
    if format == "dlprim":
        text = re.sub(r"(\S)(\n\s*[\]}])", r"\1, // last\2", text).replace('"kernel": 3', '"kernel": 3.0')
    text = f"{comment}\n\n" + text.replace("\n", f" \t\n{comment}\n")
    write(model, text.replace("\n", newline).encode(encoding))
    for path in [path for path in model.parent.rglob("*") if path.is_file()]:
        path.rename(path.with_suffix(path.suffix.upper()))
    assert_is_the_block(run(model.with_suffix(model.suffix.upper()), FEEDS))


@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), ("", "latin-1"), *(("\ufeff", x) for x in UNICODE)])
@pytest.mark.parametrize("name", ["é", "sortie_modèle", "©µ\x80ÿ"])
def test_a_name_is_the_same_in_every_encoding(name, mark, encoding, tmp_path):
    text = f'input: "{name}"\r\ninput_shape {{ dim: 2 }}\rlayer {{ type: "ReLU" bottom: "{name}" top: "y" }}\n\x1a'
    path = write(tmp_path / "net.txt", (mark + text).encode(encoding))
    assert [port.name for port in open_model(path).inputs] == [name]


def test_a_long_file_is_told_by_content_wherever_its_characters_lie(tmp_path):
    text = BLOCKS["caffe"](tmp_path).read_text() + "\n#"
    for padding in ("", " "):
        path = write(tmp_path / "net.txt", (text + padding + "\N{ROCKET}" * 5000).encode("utf-16"))
        assert_is_the_block(run(path, FEEDS))


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_byte_order_mark_alone_is_empty_text(encoding, caplog):
    assert decode("\ufeff".encode(encoding)) == decode(b"") == ""
    assert not caplog.text


@pytest.mark.parametrize("damage", [lambda data: data[2:], lambda data: data[:-1]], ids=["unmarked", "truncated"])
def test_utf_16_that_cannot_be_read_is_refused(damage, model):
    write(model, damage(model.read_text().encode("utf-16")))
    assert "it is not a text file, or it is damaged" in refusal(model)


def test_the_format_is_told_by_content(model, format):
    assert_is_the_block(run(model.parent if format in ("nnef", "nnir") else model, FEEDS))
    assert_is_the_block(run(model.rename(model.with_suffix(".txt")), FEEDS))


def test_saved_ir_is_told_apart_from_a_network_of_the_same_name(tmp_path):
    network = BLOCKS["dlprim"](tmp_path)
    nncompiler.compile(network, tmp_path / "ir", emit="ir")
    assert_is_the_block(run(tmp_path / "ir" / "graph.json", FEEDS))
    assert_is_the_block(run(network.rename(tmp_path / "graph.json"), FEEDS, weights=tmp_path / "net.dlp"))


def test_saved_ir_stays_within_its_folder(tmp_path):
    nncompiler.compile(BLOCKS["dlprim"](tmp_path), tmp_path / "ir", emit="ir")
    weights = tmp_path / "ir" / "weights.safetensors"
    weights.symlink_to(weights.rename(tmp_path / "elsewhere"))
    assert "outside the model's folder" in refusal(tmp_path / "ir")


def test_a_syntax_error_names_file_and_line(model, format):
    lines = model.read_text().split("\n")
    write(model, "\r\n".join([*lines[:5], "what is this ?", *lines[5:]]))
    assert re.search(rf"{model.name}'?: line 6: ", refusal(model.parent if format in ("nnef", "nnir") else model))


def test_a_weight_of_the_wrong_shape_names_the_layer_and_both_shapes(model, format):
    wrong = rand(8, 4, 3, 2)
    name, content, stored = {
        "nnef": ("w/w.dat", nnef_tensor(wrong), "8x4x3x2"),
        "nnir": ("binary/w.raw", wrong.tobytes(), "192 values"),
        "dlprim": ("net.dlp", dlpw({"c.0": wrong}), "8x4x3x2"),
        "caffe": ("net.caffemodel", caffemodel({"c": [wrong]}), "8x4x3x2"),
    }[format]
    write(model.parent / name, content)
    assert re.search(f"layer 'c' .*stored as {stored}.*needs 8x4x3x3", refusal(model))


def test_unknown_layers_are_listed_together_and_can_be_cut_off(model, format):
    if format == "nnef":
        edit(model, "graph test", "fragment Odd(a: tensor<scalar>) -> (b: tensor<scalar>);\ngraph test")
        edit(model, "y = relu(n);", "o = Odd(n); u = update(w, w); p = Odd(o); y = add(p, u);")
    elif format == "nnir":
        edit(model, "node|relu|n|y|", "node|Odd|n|o|top_k=1\nnode|update|o|u|\nnode|Odd|u|p|")
    elif format == "dlprim":
        document = json.loads(model.read_text())
        document["operators"][2:] = [
            operator("Odd", "n", "o"),
            operator("update", "o", "u"),
            operator("Odd", "u", "y", "p"),
        ]
        write(model, json.dumps(document))
    else:
        odd = layer("Odd", "odd_param { nested { size: 1 } }", "y", "o")
        write(model, model.read_text() + odd + layer("update", "", "o", "u") + layer("Odd", "", "u", "p"))
    assert "not supported:\n  Odd: 'o', 'p'\n  update: 'u'\n--outputs" in refusal(model)
    outputs = run(model, FEEDS, outputs=["c", "x"])
    assert list(outputs) == ["c", "x"]
    assert_close(outputs["c"], ort("Conv", X, FILTER, BIAS, pads=[1] * 4))


def test_an_unknown_output_gets_a_suggestion(tmp_path):
    assert "no tensor named 'cc' to output; did you mean 'c'?" in refusal(BLOCKS["caffe"](tmp_path), outputs=["cc"])


def test_missing_weights_are_an_error_unless_they_are_random(model):
    remove_weights(model)
    assert "--random-weights" in refusal(model)
    first, second = (run(model, FEEDS, random_weights=True)["y"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert 0.1 < first.std() < 10


def test_weights_are_honoured_or_refused(model, format, tmp_path):
    if format in ("nnef", "nnir"):
        assert "--weights does not apply" in refusal(model, weights=model)
        return
    (beside,) = set(model.parent.iterdir()) - {model}
    elsewhere = beside.rename(tmp_path / "trained.bin")
    beside.symlink_to(elsewhere)
    assert "outside the model's folder" in refusal(model)
    assert_is_the_block(run(model, FEEDS, weights=elsewhere))
    assert "no such file" in refusal(model, weights=tmp_path / "absent")
    assert "Git LFS pointer" in refusal(model, weights=write(elsewhere, "version https://git-lfs.github.com/spec/v1"))


@pytest.mark.parametrize("option", ["weights", "random_weights"])
def test_onnx_refuses_other_weights(option, tmp_path):
    path = save(block_onnx(), tmp_path)
    assert "does not apply to ONNX" in refusal(path, **{option: path if option == "weights" else True})


@pytest.mark.parametrize("is_residual", [False, True])
def test_random_weights_keep_a_deep_network_in_range(is_residual, tmp_path):
    conv = {"channels_out": 8, "kernel": 3, "pad": 1, "bias": False, "activation": "relu"}
    operators = [operator("Convolution2D", "x", "y", "stem", **conv)]
    for depth in range(300):
        operators.append(operator("Convolution2D", "y", "t" if is_residual else "y", f"conv{depth}", **conv))
        operators += [operator("Elementwise", "t y", "y", f"add{depth}")] * is_residual
    graph = build(save_dlprim(tmp_path, operators, FEEDS), random_weights=True)
    sizes = [np.abs(value[value != 0]) for node, value in Trace(graph, FEEDS) if node.inputs]
    assert min(size.max() for size in sizes) > 0.1 and max(size.max() for size in sizes) < np.finfo(np.float16).max
    assert min(size.min() for size in sizes) > np.finfo(np.float32).tiny


def test_text_beyond_the_size_limit_is_refused(model):
    os.truncate(model, limits.LARGEST_TEXT + 1)
    assert "the limit is 16,777,216" in refusal(model)


@pytest.mark.parametrize("name", ["huge.onnx", "huge.caffemodel"])
def test_protobuf_beyond_the_size_limit_is_refused(name, tmp_path):
    os.truncate(write(tmp_path / name, b"\1"), limits.LARGEST_PROTOBUF + 1)
    assert "the limit is 2,147,483,647" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["deep.json", "deep.prototxt", "graph.nnef"])
def test_nesting_beyond_the_limit_is_refused(name, tmp_path):
    assert "line 65: it nests more than 64 levels" in refusal(write(tmp_path / name, "{\n" * 100_000))


def test_more_layers_than_the_limit_are_refused(model, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 2)
    with pytest.raises(nncompiler.CompileError, match="more than 2 layers"):
        open_model(model)


def test_weights_beyond_the_limit_are_not_drawn(tmp_path):
    path = save_dlprim(tmp_path, [operator("InnerProduct", outputs=2_000_000_000)], FEEDS)
    assert "the limit is 68,719,476,736" in refusal(path, random_weights=True)
