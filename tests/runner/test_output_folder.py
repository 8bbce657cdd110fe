"""A compile replaces a bundle in one step, and touches nothing that it did not write."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import nncompiler
from nncompiler.bundle.directory import staged
from tests.onnx_models import assert_outputs_close, node, run_interpreter, run_onnxruntime, save
from tests.runner.harness import (
    ROOT,
    CModel,
    edit_manifest,
    execute,
    run_python,
    small_expected,
    small_feeds,
    small_model,
    snapshot,
    succeed,
)
from tests.runner.interrupt import OPTIONS

FEEDS = small_feeds(1)


@pytest.fixture
def model(tmp_path):
    """Its weights are not those of the `small` bundle."""
    return save(small_model(seed=1), tmp_path)


@pytest.mark.parametrize("how", ["kill", "fail"])
def test_a_compile_stopped_at_any_step_leaves_one_whole_bundle(how, model, copy, library, tmp_path):
    mine = {"notes.txt": b"mine", "kernels/k900_mine.cl": b"mine"}
    for name, contents in mine.items():
        (copy / name).write_bytes(contents)
    runs = tmp_path / "runs"
    succeed(sys.executable, "-B", "-m", "tests.runner.interrupt", how, model, copy, runs, cwd=ROOT)
    before, after, seeds = snapshot(copy), snapshot(runs / "fresh") | mine, []
    expected = [small_expected(FEEDS, seed) for seed in range(2)]
    for bundle in sorted(runs.glob("[0-9]*"), key=lambda path: int(path.name)):
        y, m = run_python(bundle, FEEDS)
        seeds.append(int(np.allclose(y, expected[1]["y"], atol=1e-3)))
        assert_outputs_close({"y": y, "m": m}, expected[seeds[-1]])
        with CModel(library, bundle) as c_model:
            np.testing.assert_array_equal(c_model(*FEEDS.values())[0], y)
        if seeds[-1] == 0 and how == "fail":
            assert snapshot(bundle) == before
        elif seeds[-1] == 0:
            assert before.items() <= snapshot(bundle).items()
        with pytest.raises(ZeroDivisionError), staged(bundle):  # Even a compile that fails cleans up after the last.
            raise ZeroDivisionError
        assert snapshot(bundle) == (before, after)[seeds[-1]]
    assert min(seeds.count(0), seeds.count(1)) > 10


def test_a_kill_at_any_step_leaves_saved_ir_whole(model, tmp_path):
    """The old graph has a layer more, so neither graph fits the other's weights."""
    old = small_model()
    old.graph.node.extend([node("Add", "x bias", "biased")])
    old.graph.initializer.append(numpy_helper.from_array(np.float32(1), "bias"))
    old.graph.node[0].input[0] = "biased"
    (tmp_path / "old").mkdir()
    nncompiler.compile(save(old, tmp_path / "old"), tmp_path / "old", emit="ir", batch=1)
    runs = tmp_path / "runs"
    succeed(sys.executable, "-B", "-m", "tests.runner.interrupt", "kill", model, tmp_path / "old", runs, "ir", cwd=ROOT)
    expected, states = [run_onnxruntime(old, FEEDS), small_expected(FEEDS, seed=1)], set()
    for folder in runs.glob("[0-9]*"):
        outputs = run_interpreter(folder, FEEDS)
        is_new = bool(np.allclose(outputs["y"], expected[1]["y"], atol=1e-3))
        assert_outputs_close(outputs, expected[is_new])
        states.add((is_new, (folder / "graph.json").exists()))
    assert states == {(False, True), (True, True), (True, False)}


@pytest.mark.parametrize("limit", [1000, 40_000])
def test_a_write_that_is_cut_short(model, copy, limit):
    """The first limit stops the weights, and the second stops the C library."""
    before = snapshot(copy)
    code = (
        f"import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
        "from nncompiler.cli.nncompile import main; sys.exit(main())"
    )
    result = execute(sys.executable, "-B", "-c", code, model, "-o", copy, "--target", "generic")
    assert result.returncode == 1
    assert "cannot write to" in result.stderr
    assert snapshot(copy) == before


def test_a_failure_leaves_no_new_folder(model, tmp_path):
    with pytest.raises(nncompiler.CompileError):
        nncompiler.compile(model, tmp_path / "a" / "b", name="main")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("name", "emit"),
    [
        *[(name, "bundle") for name in ("main.c", "CMakeLists.txt", "__init__.py", "manifest.json", "weights.bin")],
        *[("kernels", "bundle"), ("runner.py/inner", "bundle"), ("graph.json", "ir"), ("weights.safetensors", "ir")],
    ],
)
def test_a_file_of_the_users_is_never_overwritten(model, tmp_path, name, emit):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    before = snapshot(tmp_path / "out")
    with pytest.raises(nncompiler.CompileError, match=f"did not write.*: {name.split('/')[0]}\\. Move"):
        nncompiler.compile(model, tmp_path / "out", emit=emit, **OPTIONS)
    assert snapshot(tmp_path / "out") == before


def test_an_edited_runner_is_neither_overwritten_nor_removed(model, copy):
    (copy / "model.c").write_text("/* Mine now. */")
    with pytest.raises(nncompiler.CompileError, match=r"edited since: model\.c\."):
        nncompiler.compile(model, copy, target="generic")
    nncompiler.compile(model, copy, **OPTIONS)
    assert (copy / "model.c").read_text() == "/* Mine now. */"
    assert not (copy / "model.h").exists()


@pytest.mark.parametrize("pattern", ["manifest.json", "weights.bin", "kernels/k000*"])
def test_compiling_again_repairs_damage(small, copy, tmp_path, pattern):
    (path,) = copy.glob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    nncompiler.compile(save(small_model(), tmp_path), copy, batch=[1, 4])
    assert snapshot(copy) == snapshot(small)


def test_a_manifest_cannot_claim_files_outside_its_folder(model, copy, tmp_path):
    (tmp_path / "empty.txt").touch()
    edit_manifest(copy, lambda manifest: manifest["runners"].update({"../empty.txt": 0}))
    nncompiler.compile(model, copy, **OPTIONS)
    assert (tmp_path / "empty.txt").exists()


def test_saved_ir_and_a_bundle_share_a_folder(model, copy):
    before = snapshot(copy)
    for _ in range(2):
        nncompiler.compile(model, copy, emit="ir")
    assert dict(snapshot(copy).items() - before.items()).keys() == {"graph.json", "weights.safetensors"}
    assert before.items() <= snapshot(copy).items()


def test_compiles_into_one_folder_take_turns(model, tmp_path):
    names = ["a", "b", "c", "d"]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: nncompiler.compile(model, tmp_path / "out", **OPTIONS | {"name": name}), names))
    (header,) = (tmp_path / "out").glob("*.h")
    nncompiler.compile(model, tmp_path / "alone", **OPTIONS | {"name": header.stem})
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "alone")
