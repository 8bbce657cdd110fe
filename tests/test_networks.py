"""Whole networks, and graphs of great length."""

from math import prod

import numpy as np
import onnx
import pytest

from benchmarks.networks import NETWORKS, build, random_feeds
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

PUBLISHED_PARAMETERS = {
    "alexnet": 61_100_840,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "vgg16": 138_357_544,
    "mobilenet_v2": 3_504_872,
    "resnext50_32x4d": 25_028_904,
    "efficientnet_b0": 5_288_548,
    "regnet_y_400mf": 4_344_144,
    "regnet_y_800mf": 6_432_512,
    "mobilenet_v3_large": 5_483_032,
    "swin_t": 28_288_354,
    "deeplabv3_resnet50": 42_004_074 - 2_365_205,  # Less the auxiliary head.
    "densenet121": 7_978_856,
    "convnext_tiny": 28_589_128,
    "unet": 7_763_041,
    "yolov8n": 3_157_200,
    "vit_b_16": 86_567_656,
    "bert_base": 109_482_240 - 768 * 769,  # Less the pooler.
    "whisper_encoder": 20_590_592,
    "llama_0_5b": 494_032_768 - (151_936 - 8192) * 896 - 24 * 1152,  # Qwen2.5's, less most tokens and the biases.
}
LARGE = {"llama_0_5b"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in LARGE)) for name in NETWORKS])
def test_a_network_is_valid_and_has_its_published_size(name):
    model = build(name)
    weights = model.graph.initializer
    assert sum(prod(weight.dims) for weight in weights if ".running_" not in weight.name) == PUBLISHED_PARAMETERS[name]

    # As inputs, the weights are checked without being copied.
    model.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    del weights[:]
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_a_network_matches_onnxruntime(name, tmp_path):
    model, feeds = build(name), random_feeds(name, 3, 0)
    assert_outputs_close(run_bundle(compile_model(model, tmp_path, batch=2), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", ["cpu-avx512", "nvidia-hopper"])
def test_resnet50_has_few_launches_and_a_tight_arena(target, tmp_path):
    bundle = compile_model(build("resnet50"), tmp_path, batch=[1, 16], conv="gemm", target=target)
    for number, batch in enumerate([1, 16]):
        assert len([launch for launch in launches(bundle, number) if "split_k" not in launch["kernel"]]) <= 60
        first_block = 4 * batch * 56 * 56 * (256 + 256 + 64)  # Its last conv's input, residual and result.
        assert sum(manifest(bundle)["plans"][number]["arenas"]) <= 1.3 * first_block


def test_a_chain_of_twenty_thousand_nodes(tmp_path):
    ops = [("Add", ["step"]), ("Transpose", []), ("Neg", []), ("Abs", [])]
    names = ["x", *(f"t{n}" for n in range(19_999)), "y"]
    nodes = [node(ops[n % 4][0], [names[n], *ops[n % 4][1]], [names[n + 1]]) for n in range(20_000)]
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    bundle = compile_model(make_model(nodes, {"x": x}, weights={"step": np.float32(0.25)}), tmp_path)
    assert len(launches(bundle)) < 500
    assert_outputs_close(run_bundle(bundle, {"x": x}), {"y": x + 1250})
