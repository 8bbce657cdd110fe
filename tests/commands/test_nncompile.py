"""The nncompile command and nncompiler.compile, as a user meets them."""

import inspect
import json
import os
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest

import nncompiler
from nncompiler.bundle.kernels import KernelFiles
from nncompiler.driver.options import Options
from nncompiler.targets import shipped_targets
from tests.commands.samples import DIGITS, classifier, floats, one_layer, table_rows, with_open_axis
from tests.compiled import launches, manifest, run_bundle
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, run_onnxruntime, save


def input_shapes(bundle):
    return [plan["inputs"][0]["shape"] for plan in manifest(bundle)["plans"]]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "give a MODEL and -o DIR"),
        ("m.onnx", "give a MODEL and -o DIR"),
        ("m.onnx -o d --prec fp16", "unrecognized"),
        ("m.onnx -o d --precision int8", "invalid choice"),
        ("m.onnx -o d --batch 0", "positive sizes"),
        ("m.onnx -o d --batch 1,,2", "positive sizes"),
        ("m.onnx -o d --shape 1x3", "NAME=SHAPE"),
        ("m.onnx -o d --shape x=1x3 --shape x=2x3", "given twice"),
        ("m.onnx -o d --dim seq", "NAME=SIZES"),
        ("m.onnx -o d --weights w --random-weights", "not allowed with"),
        ("m.onnx -o d --emit ir --check", "no bundle to check"),
        ("m.onnx -o d --mean 1", "need --image"),
        ("m.onnx -o d --image x --scale 1/0", "expected numbers"),
        ("m.onnx -o d --image x --mean nan", "expected numbers"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, complaint, nncompile):
    assert complaint in nncompile(*arguments.split()).refused(2)


def test_version(nncompile):
    assert nncompile("--version").succeeded() == f"nncompiler {nncompiler.__version__}\n"


def test_the_summary(nncompile, tmp_path, out):
    model = save(classifier(), tmp_path)
    text = nncompile(model, "-o", out, "--batch", "3,1", "--conv", "direct", "--target", "generic").succeeded()
    assert text.startswith("Target: generic")
    assert [row[0] for row in table_rows(text)[:6:2]] == ["cpu", "gpu", "mobile"]
    assert [row[:5] + row[-2:] for row in table_rows(text)[6:8]] == [
        ["plain", shape, "4", "2", "2", "1", "direct"] for shape in ("1x3x6x8", "3x3x6x8")
    ]
    assert f"Weights: {(out / 'weights.bin').stat().st_size / 1000:.1f} kB. Serves any batch size." in text


def test_no_fuse_gives_each_layer_its_own_launch(nncompile, tmp_path, out):
    nncompile(save(classifier(), tmp_path), "-o", out, "--no-fuse", "--target", "generic").succeeded()
    assert [launch["layers"] for launch in launches(out)] == [["conv"], ["relu"], ["flatten"], ["dense"]]


def test_the_function_takes_every_flag_and_writes_the_same_bytes(nncompile, tmp_path, out):
    keywords = set(inspect.signature(nncompiler.compile).parameters) - {"model", "output", "example_inputs"}
    assert keywords == {field.name for field in fields(Options)}
    flags = "--batch 2,8 --no-fuse --conv gemm --image x --mean 8 --scale 1/16 --argmax logits --target cpu-avx2"
    nncompile(DIGITS, "-o", out, *flags.split()).succeeded()
    options = {"image": "x", "mean": 8, "scale": [1 / 16], "argmax": "logits", "target": "cpu-avx2"}
    nncompiler.compile(str(DIGITS), tmp_path / "same", batch=np.array([8, 2]), fuse=False, conv="gemm", **options)
    assert contents(tmp_path / "same") == contents(out)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 0},
        {"batch": "16"},
        {"batch": [1.5]},
        {"precision": "int8"},
        {"shape": {"x": (-1, 1, 8, 8)}},
        {"dim": {"batch": []}},
        {"image": "x", "mean": "128"},
        {"argmax": {"logits": "1"}},
    ],
    ids=str,
)
def test_the_function_refuses_wrong_values(options, out):
    with pytest.raises(nncompiler.CompileError):
        nncompiler.compile(DIGITS, out, **options)
    assert not out.exists()


def test_batch_rebatches_a_fixed_model(nncompile, tmp_path, out):
    model = classifier(rows=3)
    nncompile(save(model, tmp_path), "-o", out, "--batch", "1,2").succeeded()
    assert input_shapes(out) == [[1, 3, 6, 8], [2, 3, 6, 8]]
    x = floats(3, 3, 6, 8, seed=9)
    assert_outputs_close(run_bundle(out, {"x": x}), run_onnxruntime(model, {"x": x}))


def test_an_open_batch_gets_a_ladder(nncompile, tmp_path, out):
    nncompile(save(classifier(batch="n"), tmp_path), "-o", out).succeeded()
    assert [shape[0] for shape in input_shapes(out)] == [1, 4, 16]
    assert manifest(out)["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 3, 6, 8]}]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (node("Softmax", "x", "y", axis=0, name="culprit"), "layer 'culprit': it works across the rows"),
        (node("Add", "x w", "y", name="culprit"), "layer 'culprit': it treats the rows of the batch differently"),
        (node("Transpose", "x", "y"), "output 'y' does not have the batch as its first dimension"),
    ],
)
def test_batch_says_why_it_cannot_rebatch(layer, reason, nncompile, tmp_path, out):
    model = save(make_model([layer], {"x": floats(2, 3)}, weights={"w": floats(2, 3)}), tmp_path)
    assert reason in nncompile(model, "-o", out, "--batch", "4").refused()
    assert "Serves these shapes" in nncompile(model, "-o", out, "--batch", "2").succeeded()


def test_rows_that_mix_get_exactly_the_plans_asked_for(nncompile, tmp_path, out):
    model, x = one_layer("Softmax", floats(2, 3), axis=0, batch="n"), floats(4, 3)
    nncompile(save(model, tmp_path), "-o", out, "--batch", "2,4").succeeded()
    assert_outputs_close(run_bundle(out, {"x": x}), run_onnxruntime(model, {"x": x}))
    with pytest.raises(nncompiler.InputError, match="--batch"):
        nncompiler.load(out)(x[:3])


def test_shape_binds_overrides_or_restates(nncompile, tmp_path, out):
    fixed = one_layer("Neg", floats(1, 4))
    for model, shape in (
        (fixed, [1, 4]),
        (fixed, [2, 6]),
        (with_open_axis(one_layer("Neg", floats(1, 4)), 1, "s"), [1, 7]),
    ):
        nncompile(save(model, tmp_path), "-o", out, "--shape", "x={}x{}".format(*shape)).succeeded()
        assert input_shapes(out) == [shape]


def test_dim_gives_a_plan_to_each_combination(nncompile, tmp_path, out):
    model = with_open_axis(one_layer("Neg", floats(1, 4), batch="n"), 1, "seq")
    nncompile(save(model, tmp_path), "-o", out, "--dim", "seq=4,7", "--batch", "1,2").succeeded()
    assert input_shapes(out) == [[1, 4], [2, 4], [1, 7], [2, 7]]
    assert nncompiler.load(out).inputs[0].shape == ("n", "seq")
    assert_close(nncompiler.load(out)(floats(4, 7)), -floats(4, 7))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "such as: --dim seq=1..512"),
        ("--shape z=1x4", "the model's inputs are ['x']"),
        ("--shape x=1x4x4", "but it is 1xseq"),
        ("--dim length=4", "the model's named dimensions are ['seq']"),
        ("--shape x=1x4 --dim seq=8", "--shape makes dimension 'seq' 4, and --dim makes it 8"),
        ("--dim seq=4 --outputs nowhere", "'nowhere'"),
        ("--dim seq=4,8 --emit ir", "writes one graph"),
        ("--dim seq=4 --target tpu", "unknown target 'tpu'"),
        ("--dim seq=4 --device no-such-device", "no OpenCL device matches"),
    ],
)
def test_flags_that_do_not_fit_the_model(flags, cause, nncompile, tmp_path, out):
    model = save(with_open_axis(one_layer("Neg", floats(1, 4)), 1, "seq"), tmp_path)
    assert cause in nncompile(model, "-o", out, *flags.split()).refused()
    assert not out.exists()


def test_outputs_picks_inner_tensors_in_the_order_given(nncompile, tmp_path, out):
    model, feeds = classifier(), {"x": floats(1, 3, 6, 8)}
    nncompile(save(model, tmp_path), "-o", out, "--outputs", "y,features").succeeded()
    model.graph.output.add(name="features")
    assert_outputs_close(run_bundle(out, feeds), run_onnxruntime(model, feeds))


def test_emitted_ir_is_read_back_and_rebatched(nncompile, tmp_path, out):
    model, feeds = classifier(batch="n"), {"x": floats(2, 3, 6, 8)}
    assert "Wrote IR" in nncompile(save(model, tmp_path), "-o", tmp_path / "ir", "--emit", "ir").succeeded()
    assert {"graph.json", "weights.safetensors"} <= {path.name for path in (tmp_path / "ir").iterdir()}
    nncompile(tmp_path / "ir", "-o", out, "--batch", "2").succeeded()
    assert_outputs_close(run_bundle(out, feeds), run_onnxruntime(model, feeds))


def test_check_passes(nncompile, tmp_path, out):
    text = nncompile(save(classifier(), tmp_path), "-o", out, "--check").succeeded()
    assert f"Check passed on {nncompiler.load(out).queue.device.name.strip()}" in text


def test_check_names_the_first_bad_layer_and_keeps_the_old_bundle(nncompile, tmp_path, out, monkeypatch):
    nodes = [node("Neg", "x", "a", name="first"), node("Sin", "a", "b", name="second"), node("Neg", "b", "y")]
    command = save(make_model(nodes, {"x": floats(1, 4)}), tmp_path), "-o", out, "--no-fuse", "--check"
    nncompile(*command).succeeded()
    before, honest = contents(out), KernelFiles.sources

    def sabotaged(self):
        return ((name, text.replace("sin(", "cos(")) for name, text in honest(self))

    monkeypatch.setattr(KernelFiles, "sources", sabotaged)
    assert "the first layer that differs is 'second'" in nncompile(*command).refused()
    assert contents(out) == before


def test_list_devices_marks_the_one_that_runners_choose(nncompile, tmp_path, out):
    nncompile(save(classifier(), tmp_path), "-o", out).succeeded()
    (chosen,) = [row for row in table_rows(nncompile("--list-devices").succeeded()) if row[-1] == "yes"]
    assert nncompiler.load(out, chosen[0]).queue.device == nncompiler.load(out).queue.device
    assert " ".join(manifest(out)["target"]["name"].split()) in " ".join(chosen)


def test_a_saved_description_compiles_the_same_bundle_as_the_device(nncompile, tmp_path, out):
    model, description = save(classifier(), tmp_path), tmp_path / "device.json"
    assert f"--target {description}" in nncompile("--list-devices", "-o", description).succeeded()
    nncompile(model, "-o", out).succeeded()
    nncompile(model, "-o", tmp_path / "elsewhere", "--target", description).succeeded()
    assert manifest(tmp_path / "elsewhere") == manifest(out)


def test_every_listed_target_compiles(nncompile, tmp_path, out):
    names = [row[0] for row in table_rows(nncompile("--list-targets").succeeded())]
    assert "generic" in names and names == list(shipped_targets())
    for name in names:
        nncompile(save(classifier(), tmp_path), "-o", out, "--target", name).succeeded()
        assert manifest(out)["target"]["name"] == name


def test_a_target_file(nncompile, tmp_path, out):
    model, target, feeds = classifier(), tmp_path / "board.json", {"x": floats(1, 3, 6, 8)}
    described = {"format_version": 1, "name": "board", "max_work_group": 4, "work_group": 4}
    target.write_text(json.dumps(described))
    assert "Target: board" in nncompile(save(model, tmp_path), "-o", out, "--target", target).succeeded()
    assert max(launch["local_size"] for launch in launches(out)) == 4
    assert_outputs_close(run_bundle(out, feeds), run_onnxruntime(model, feeds))
    target.write_text(json.dumps({**described, "lanes": 8}))
    assert "unknown fields ['lanes']" in nncompile(save(model, tmp_path), "-o", out, "--target", target).refused()


def test_with_no_driver_compiling_works_and_checking_says_what_to_install(tmp_path, out):
    """A new process, in which the OpenCL loader finds no platform, as on a machine with none."""
    script = (
        "import sys, pyopencl\n"
        "def none(): raise pyopencl.LogicError('clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR')\n"
        "pyopencl.get_platforms = none\n"
        "from nncompiler.cli.nncompile import main\n"
        "print(main(sys.argv[1:]), main([*sys.argv[1:], '--check']), main(['--list-devices']))\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NNCOMPILER_DEVICE"}
    command = [sys.executable, "-c", script, save(classifier(), tmp_path), "-o", out]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Target: generic") and done.stdout.endswith("\n0 1 1\n")
    assert done.stderr.count("no OpenCL device was found: install") == 2
