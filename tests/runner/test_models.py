"""Both runners on the models in tests/models, against onnxruntime."""

import numpy as np
import onnx
import pytest

import nncompiler
from tests.onnx_models import assert_close, run_onnxruntime
from tests.runner.harness import ROOT, cmake_build, run_program

PLANS = (1, 2, 4, 8, 16, 32, 64)
ODD_SIZES = (3, 5, 13, 47, 131)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "models").glob("*.onnx")), ids=lambda path: path.stem)
def test_both_runners_agree_with_onnxruntime_and_each_other(path, fuse, program, tmp_path):
    bundle, source, random = tmp_path / "bundle", onnx.load(path), np.random.default_rng(0)
    nncompiler.compile(path, bundle, fuse=fuse, batch=PLANS)
    own_program = cmake_build(bundle, bundle / "out") / "run"
    with nncompiler.load(bundle) as model:
        for rows in PLANS + ODD_SIZES:
            feeds = {s.name: random.uniform(0, 16, (rows, *s.shape[1:])).astype(s.dtype) for s in model.inputs}
            from_python = model.run(feeds)
            from_c = run_program(program if rows == ODD_SIZES[-1] else own_program, bundle, feeds)
            for (name, expected), actual in zip(run_onnxruntime(source, feeds).items(), from_c, strict=True):
                assert_close(actual, expected, name=f"{name} at batch {rows}")
                np.testing.assert_array_equal(from_python[name], actual, strict=True)
