"""The cost model's coefficients come from the target."""

import json

import numpy as np
import pytest

from nncompiler import CompileError
from nncompiler.targets import find_target
from tests.compiled import compile_model, launches, manifest
from tests.kernels.contractions import normal
from tests.onnx_models import make_model, node


def compile_with(costs, folder):
    random = np.random.default_rng(0)
    model = make_model(
        [node("MatMul", "x w", "y")], {"x": normal(random, 512, 512)}, weights={"w": normal(random, 512, 512)}
    )
    (folder / "target.json").write_text(json.dumps(find_target("amd-rdna", None).to_json() | {"costs": costs}))
    return compile_model(model, folder, target=folder / "target.json")


@pytest.mark.parametrize(("costs", "algorithm"), [("hopper", "gemm"), ({}, "gemm"), ({"simt": {"fma": 1e4}}, "direct")])
def test_coefficients_steer_the_choice(costs, algorithm, tmp_path):
    bundle = compile_with(costs, tmp_path)
    assert launches(bundle)[0]["algorithm"] == algorithm
    assert manifest(bundle)["target"]["costs"] == costs


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ("pascal", r"one of \['hopper'\]"),
        (3, "costs has the wrong type"),
        ({"sitm": {}}, "no section 'sitm'"),
        ({"simt": 1}, "no section 'simt' of that form"),
        ({"simt": {"fmas": 1}}, "no coefficient simt.fmas"),
        ({"simt": {"fma": 0}}, "simt.fma is out of range"),
        ({"simt": {"fma": "1"}}, "simt.fma is out of range"),
    ],
)
def test_bad_costs_are_refused(costs, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        compile_with(costs, tmp_path)
