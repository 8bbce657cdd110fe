"""What nncompile does with files that are not what they should be: exit 1, the cause, and no output."""

import json

import onnx
import pytest

import nncompiler
from tests.commands.samples import DIGITS, HOSTILE, classifier, floats, hostile_names, is_plain_text, one_layer
from tests.compiled import launches
from tests.onnx_models import make_model, node, save


@pytest.fixture
def refusal(nncompile, tmp_path):
    def call(model, *flags):
        message = nncompile(model, "-o", tmp_path / "out", *flags).refused()
        assert message.startswith("nncompile: ") and message.count("\n") <= 3
        assert not (tmp_path / "out").exists()
        return message

    return call


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (DIGITS.read_bytes()[:5000], "truncated"),
        (b"\x89PNG\r\n\x1a\n" + bytes(64), "not an ONNX model"),
        (b"<!DOCTYPE html>\n<html><title>model.onnx</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    ],
    ids=["empty", "truncated", "picture", "page", "pointer"],
)
def test_a_file_that_is_no_model(content, cause, refusal, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


def test_a_path_that_is_no_model(refusal, tmp_path):
    assert "no such file" in refusal(tmp_path / "gone.onnx")
    assert "not a model in a known format" in refusal(tmp_path)


def test_missing_external_weights(refusal, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="weights.data")
    (tmp_path / "weights.data").unlink()
    message = refusal(path)
    assert "weights.data" in message and "missing" in message


def test_a_cycle(refusal, tmp_path):
    nodes = [node("Add", "x y", "a"), node("Neg", "a", "y")]
    assert "cycle" in refusal(save(make_model(nodes, {"x": floats(1, 4)}), tmp_path))


def test_inconsistent_shapes(refusal, tmp_path):
    model = make_model([node("MatMul", "x w", "y", name="dense")], {"x": floats(2, 3)}, weights={"w": floats(4, 5)})
    message = refusal(save(model, tmp_path))
    assert "'dense'" in message and "3" in message and "4" in message


@pytest.mark.parametrize("flags", ["--shape x=1x2147483648", "--shape x=65536x65537", "--batch 1073741824"])
def test_a_tensor_too_large_for_32_bit_indices(flags, refusal, tmp_path):
    model = save(one_layer("Neg", floats(1, 4)), tmp_path)
    assert "too large for 32-bit indices" in refusal(model, "--target", "generic", *flags.split())


def test_a_tensor_too_large_for_the_target(refusal, nncompile, tmp_path):
    model, target = save(one_layer("Neg", floats(1, 4), name="flip"), tmp_path), tmp_path / "small.json"
    target.write_text(json.dumps({"format_version": 1, "name": "small", "max_allocation": 1 << 20}))
    message = refusal(model, "--target", target, "--shape", f"x=1x{2**18 + 1}")
    assert "layer 'flip' needs a buffer of 1,048,580 bytes, and small allows 1,048,576" in message
    nncompile(model, "-o", tmp_path / "fits", "--target", target, "--shape", f"x=1x{2**18}").succeeded()


def test_a_tensor_too_large_for_the_device(refusal, tmp_path):
    model = save(one_layer("Neg", floats(1, 4)), tmp_path)
    nncompiler.compile(model, tmp_path / "small")
    elements = nncompiler.load(tmp_path / "small").queue.device.max_mem_alloc_size // 4 + 1
    message = refusal(model, "--shape", f"x=1x{elements}")
    assert "needs a buffer of" in message or (elements > 2e9 and "32-bit indices" in message)


def test_an_output_folder_that_cannot_be_made(nncompile, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in nncompile(DIGITS, "-o", tmp_path / "file" / "out").refused()


def test_names_stay_text(nncompile, refusal, tmp_path):
    model, out = save(hostile_names(), tmp_path), tmp_path / "é [bold]\x1b[2J"
    texts = [
        nncompile(model, "-o", tmp_path / "ir", "--emit", "ir").succeeded(),
        refusal(model, "--shape", "z=1"),
        refusal(save(make_model([node("Unheard", "x", "y", name=HOSTILE)], {"x": floats(1)}), tmp_path / "ir")),
    ]
    assert all(is_plain_text(text) and r"[red]*/\n\x1b[2J\u202e é" in text for text in texts)
    assert r"é [bold]\x1b[2J" in nncompile(model, "-o", out).succeeded()
    assert launches(out)[0]["layers"] == [f"layer{HOSTILE}"]
    assert all(path.name.isascii() and path.name.isprintable() for path in out.rglob("*"))
