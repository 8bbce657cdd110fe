"""`python -m benchmarks.quantised`, on small networks of the same kinds."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from benchmarks.networks import Architecture
from benchmarks.networks.blocks import CLASSES, pooled_head
from benchmarks.networks.inputs import Images
from benchmarks.networks.llama import Llama
from benchmarks.ours import Ours
from benchmarks.peers.ort import integer_reference
from benchmarks.quantised import __main__ as command
from benchmarks.quantised.compare import compare
from benchmarks.quantised.cuts import Agreement, compare_layers
from benchmarks.quantised.models import classifiers, decoder, encoder
from benchmarks.timing import Schedule
from tests.onnx_models import onnxruntime_for


def residual(nn, x):
    x = nn.relu(nn.batch_norm("norm", nn.conv("first", x, 16, 3)))
    return pooled_head(nn, "head", nn.add_relu(nn.conv("second", x, 16, 3, bias=True), x))


def dense(nn, x):
    return nn.project("second", nn.gelu(nn.project("first", replace(x, channels=16), 32)), 16)


LLAMA = Llama(width=64, depth=1, heads=4, kv_heads=2, hidden=64, vocabulary=96)
QDQ, QOP = classifiers("small", Architecture(residual, Images(16), output_shape=(CLASSES,)))
DYNAMIC = encoder("dense", Architecture(dense, Images(16), output_shape=(3, 16, 16)))
Q4 = decoder("llama", LLAMA, 4)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def test_the_command_checks_times_and_keeps_its_models(store, tmp_path, monkeypatch, capsys):
    flags = "--models", store, "--batch", "2", "--rounds", "1", "--seconds", "0", "--json", tmp_path / "out.json"
    monkeypatch.setattr(command, "MODELS", [QDQ, QOP, DYNAMIC, Q4])
    flags += "--networks", "small-qdq,llama", "--peer", "onnxruntime"
    monkeypatch.setattr(sys, "argv", ["quantised", *map(str, flags)])
    command.main()
    report = json.loads((tmp_path / "out.json").read_text())
    ratios = [row["peer"]["ms"] / row["ours"]["ms"] for row in report["results"]]
    assert [(row["model"], row["layers"]["tensors"]) for row in report["results"]] == [
        ("small-qdq", 6),  # The branch of the residual sum is not cut.
        ("llama-q4", 0),
        ("llama-q4", 0),
    ]
    assert (report["geometric_mean"], report["worst"]) == pytest.approx((np.prod(ratios) ** (1 / 3), min(ratios)))
    assert "geometric mean" in capsys.readouterr().out
    assert replace(QDQ, quantise=None).file(store) == store / "small-qdq.onnx"


def with_wrong_bias(path, feeds):
    """Stands for a compiler. One channel of the second convolution is a step too high."""
    model = onnx.load(path)
    values = {tensor.name: tensor for tensor in model.graph.initializer}
    conv = [node for node in model.graph.node if node.op_type == "QLinearConv"][1]
    x_scale, w_scale, y_scale, bias = (numpy_helper.to_array(values[conv.input[n]]).copy() for n in (1, 4, 6, 8))
    bias[0] += round(float(y_scale / (x_scale * w_scale[0])))
    values[conv.input[8]].CopyFrom(numpy_helper.from_array(bias, conv.input[8]))
    return integer_reference(model.SerializeToString(), feeds)


def test_a_fault_of_one_step_in_one_channel_is_named(store, tmp_path):
    (case,) = QOP.cases([2])
    assert compare_layers(QOP.file(store), case.feeds, tmp_path, integer_reference).fault is None
    assert "'/second/Add_output_0" in compare_layers(QOP.file(store), case.feeds, tmp_path, with_wrong_bias).fault


def test_dynamic_quantisation_is_cut_at_its_levels_and_zero_points(store, tmp_path):
    (case,) = DYNAMIC.cases([])
    assert compare_layers(DYNAMIC.file(store), case.feeds, tmp_path, integer_reference) == Agreement(tensors=4)


def test_a_bundle_with_one_wrong_image_is_not_timed(store, monkeypatch):
    class Repeating:
        """Gives the last image the output of the first."""

        outputs = ("logits",)

        def __call__(self, x):
            return integer_reference(QOP.file(store), {"x": np.concatenate([x[:-1], x[:1]])})["logits"]

    monkeypatch.setattr("benchmarks.quantised.compare._run_once", lambda ours, *call: integer_reference(*call))
    monkeypatch.setattr("benchmarks.quantised.compare._Bundles.load", lambda *call: (Repeating(), 1))
    right, wrong = compare(QOP, store, [1, 16], Ours(), "onnxruntime", Schedule(1, 0))
    assert right.ratio and wrong.ours.timing is None and wrong.ratio is None


def test_the_decoder_gives_the_same_logits_with_a_past_as_without(store):
    run, feeds = onnxruntime_for(onnx.load(Q4.file(store))), LLAMA.sample(5, 0, np.random.default_rng(0))
    tokens = {name: feeds[name] for name in ("input_ids", "attention_mask", "position_ids")}
    prompt = run(feeds | {name: array[:, :4] for name, array in tokens.items()})
    past = {name.replace("present", "past_key_values"): array for name, array in prompt.items() if name != "logits"}
    step = run(past | tokens | {name: tokens[name][:, 4:] for name in ("input_ids", "position_ids")})
    np.testing.assert_allclose(np.concatenate([prompt["logits"], step["logits"]], 1), run(feeds)["logits"], atol=1e-5)
