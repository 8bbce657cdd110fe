"""What the Python runner and the C runner must do alike."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest

import nncompiler
from nncompiler.runtime import devices
from tests.compiled import compile_model, launches, manifest
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime
from tests.runner.harness import Refused, edit_manifest, small_expected, small_feeds, small_model

FEEDS = small_feeds(4)


def assert_all_close(actual, expected):
    for value, (name, wanted) in zip(actual, expected.items(), strict=True):
        assert_close(value, wanted, name=name)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 11])
def test_any_batch_size_is_split_and_padded(run, small, rows):
    feeds = small_feeds(rows)
    assert_all_close(run(small, feeds), small_expected(feeds))


def test_inputs_in_column_order(run, small):
    feeds = {name: np.asfortranarray(value) for name, value in FEEDS.items()}
    assert_all_close(run(small, feeds), small_expected(FEEDS))


def test_a_bundle_for_vnni_runs_with_or_without_it(run, tmp_path):
    x, w = (np.random.default_rng(0).integers(256, size=(48, 48), dtype=np.uint8).view(kind) for kind in ("u1", "i1"))
    model = make_model([node("MatMulInteger", "x w", "y")], {"x": x}, weights={"w": w})
    bundle = compile_model(model, tmp_path, target="cpu-avx2,dot_product=vnni")
    assert any("vpdpbusd" in path.read_text() for path in bundle.glob("kernels/*.cl"))
    assert_all_close(run(bundle, {"x": x}), {"y": x.astype(np.int32) @ w})


@pytest.fixture(scope="module")
def mixing(tmp_path_factory):
    """A model whose rows depend on each other, with a scalar input and a plan for each of two lengths."""
    feeds = {"x": np.zeros((2, 3), np.float32), "k": np.zeros((), np.float32)}
    model = make_model([node("ReduceSum", "x", "s", keepdims=0), node("Mul", "s k", "y")], feeds)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "seq"
    return model, compile_model(model, tmp_path_factory.mktemp("mixing"), dim={"seq": [3, 5]})


def test_each_shape_finds_its_plan_and_no_other_is_served(run, mixing):
    model, bundle = mixing
    for length in (3, 5):
        feeds = {"x": np.arange(2 * length, dtype=np.float32).reshape(2, -1), "k": np.array(1.5, np.float32)}
        assert_all_close(run(bundle, feeds), run_onnxruntime(model, feeds))
    expected = r"takes x=2x3 k=scalar or x=2x5 k=scalar, but it was given x=1x3 k=scalar.*--shape x=1x3"
    with pytest.raises(Refused, match=expected):
        run(bundle, feeds | {"x": np.zeros((1, 3), np.float32)})


def test_weights_in_several_buffers(run, tmp_path):
    """The target also leaves the size of work-groups to the driver."""
    (tmp_path / "tiny.json").write_text(json.dumps({"format_version": 1, "name": "tiny", "max_allocation": 20_000}))
    random, feeds = np.random.default_rng(0), {"x": FEEDS["x"]}
    weights = {name: random.standard_normal((64, 64), np.float32) for name in "uv"}
    nodes = [node("MatMul", "x u", "h"), node("Tanh", "h", "t"), node("MatMul", "t v", "y")]
    model = make_model(nodes, feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target=tmp_path / "tiny.json")
    assert len(manifest(bundle)["weights"]["segments"]) == 2
    assert_all_close(run(bundle, feeds), run_onnxruntime(model, feeds))


def test_weights_that_are_loaded_in_pieces(run, tmp_path):
    random, feeds = np.random.default_rng(0), {"x": np.arange(0, 9001, 100)}
    weights = {name: random.random((9001, 300), np.float32) for name in "uv"}
    nodes = [node("Gather", "u x", "a"), node("Gather", "v x", "b"), node("Sub", "a b", "y")]
    model = make_model(nodes, feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target="generic,max_allocation=12000000")
    assert len(manifest(bundle)["weights"]["segments"]) == 2
    assert_all_close(run(bundle, feeds), run_onnxruntime(model, feeds))
    rewrite(bundle / "weights.bin", lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:])
    with pytest.raises(Refused, match=r"weights\.bin is damaged"):
        run(bundle, feeds)


def test_kernels_with_scalar_arguments(run, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((1, 16, 8, 8), np.float32)}
    weights = {"w": random.standard_normal((16, 16, 3, 3), np.float32)}
    model = make_model([node("Conv", "x w", "y")], feeds, weights=weights)
    bundle = compile_model(model, tmp_path, conv="winograd", target="generic")
    assert any(launch["scalars"] for launch in launches(bundle))
    assert_all_close(run(bundle, feeds), run_onnxruntime(model, feeds))


def test_every_element_type_arrives_and_leaves_intact(run, tmp_path):
    codes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4"]
    feeds = {f"x{n}": (np.arange(6).reshape(2, 3) * 25).astype(code) for n, code in enumerate(codes)}
    nodes = [node("Transpose", name, f"{name}t") for name in feeds]
    bundle = compile_model(make_model(nodes, feeds, [f"{name}t" for name in feeds]), tmp_path)
    for actual, given in zip(run(bundle, feeds), feeds.values(), strict=True):
        np.testing.assert_array_equal(actual, given.T, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((4, 64))}, "input 'x' must be float32, not float64"),
        ({"x": np.zeros((4, 63), np.float32)}, "takes x=Nx64 n=Nx3, but it was given x=4x63 n=4x3.*--shape x=4x63"),
        ({"x": np.zeros(64, np.float32)}, "given x=64 n=4x3. Input 'x' lacks the batch axis: reshape it to 1x64$"),
        ({"n": np.zeros((4, 1, 3), np.int32)}, "given x=4x64 n=4x1x3. Input 'n' must have rank 2, not 3$"),
        ({"n": np.zeros((), np.int32)}, "given x=4x64 n=scalar. Input 'n' must have rank 2, not 0$"),
        ({"n": np.zeros((3, 3), np.int32)}, "given x=4x64 n=3x3. N must be the same for every input$"),
    ],
)
def test_wrong_inputs(run, small, change, message):
    with pytest.raises(Refused, match=message):
        run(small, FEEDS | change)


def test_a_bundle_survives_a_move_and_new_line_endings(run, copy, tmp_path):
    moved = copy.rename(tmp_path / "a folder's näme")
    for path in [moved / "manifest.json", *moved.glob("kernels/*.cl")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert_all_close(run(moved, FEEDS), small_expected(FEEDS))


def test_device_specs(run, small):
    """The indices are those that the runner lists, as they depend on the drivers that it sees."""
    name = devices.select_device().name.strip()
    for spec in ("9:9", "abacus"):
        with pytest.raises(Refused, match=f"no OpenCL device matches '{spec}': choose one of ") as refusal:
            run(small, FEEDS, spec)
    indices = re.search(rf"(\d+:\d+) {re.escape(name)}", str(refusal.value))[1]
    for spec in (indices, name[1:].swapcase()):
        assert_all_close(run(small, FEEDS, spec), small_expected(FEEDS))


def test_the_environment_sets_only_the_default_device(run, small, monkeypatch):
    name = devices.select_device().name
    monkeypatch.setenv("NNCOMPILER_DEVICE", "abacus")
    with pytest.raises(Refused, match="no OpenCL device matches 'abacus'"):
        run(small, FEEDS)
    assert_all_close(run(small, FEEDS, name), small_expected(FEEDS))


def first_kernel(bundle):
    return min(bundle.glob("kernels/*.cl"))


def rewrite(path, change):
    changed = change(path.read_bytes())
    assert changed != path.read_bytes()
    path.write_bytes(changed)


DAMAGE = {
    "truncated weights": ("weights.bin", lambda data: data[:-1], r"weights.bin has \d+ bytes and should have \d+"),
    "longer weights": ("weights.bin", lambda data: data + b"\0", r"weights.bin has \d+ bytes and should have \d+"),
    "one bit of the weights": ("weights.bin", lambda data: bytes([data[0] ^ 1]) + data[1:], "weights.bin is damaged"),
    "empty manifest": ("manifest.json", lambda data: b"", "manifest.json is damaged"),
    "truncated manifest": ("manifest.json", lambda data: data[:-40], "manifest.json is damaged"),
    "text after the manifest": ("manifest.json", lambda data: data + b"{}", "manifest.json is damaged"),
    "nested manifest": ("manifest.json", lambda data: b"[" * 100_000, "manifest.json is damaged"),
    "other JSON": ("manifest.json", lambda data: b'{"name": "an app"}', "manifest.json is damaged"),
    "one offset": ("manifest.json", lambda data: data.replace(b'set": 0', b'set": 4', 1), "manifest.json is damaged"),
    "future version": (
        "manifest.json",
        lambda data: re.sub(rb'"format_version": \d+', b'"format_version": 99', data, count=1),
        r"format version 99, and this runner reads .*\d: use the runner that came with the bundle",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_refused(run, copy, damage):
    name, change, message = DAMAGE[damage]
    rewrite(copy / name, change)
    with pytest.raises(Refused, match=message):
        run(copy, FEEDS)


@pytest.mark.parametrize("pattern", ["manifest.json", "weights.bin", "kernels/k000*"])
def test_missing_files_are_named(run, copy, pattern):
    (path,) = copy.glob(pattern)
    path.unlink()
    with pytest.raises(Refused, match=f"cannot read .*{path.name}: No such file"):
        run(copy, FEEDS)


def test_the_weights_of_another_bundle_are_refused(run, copy, tmp_path):
    other = compile_model(small_model(seed=1), tmp_path, batch=[1, 4])
    shutil.copy(other / "weights.bin", copy)
    with pytest.raises(Refused, match=r"weights\.bin is damaged, or belongs to another bundle"):
        run(copy, FEEDS)


def test_the_kernels_of_another_bundle_are_refused(run, copy, tmp_path):
    model = small_model()
    model.graph.node[1].op_type = "Sigmoid"
    other = compile_model(model, tmp_path, batch=[1, 4])
    assert manifest(other)["kernels"].keys() == manifest(copy)["kernels"].keys()
    shutil.copytree(other / "kernels", copy / "kernels", dirs_exist_ok=True)
    with pytest.raises(Refused, match=r"kernels/k\w+\.cl is damaged, or belongs to another bundle"):
        run(copy, FEEDS)


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"work_group": 1 << 30}, rf"work-groups of {1 << 30}, and the limit is (\d+): add ,max_work_group=\1 "),
        ({"allocation": 1 << 50}, rf"a buffer of {1 << 50} bytes, and the limit is \d+"),
        ({"extensions": ["cl_khr_fp6"]}, "cl_khr_fp6"),
        ({"ptx": 990}, r"PTX for an NVIDIA GPU of compute capability 99\.0 or later$"),
    ],
)
def test_a_device_that_lacks_what_the_bundle_needs(run, copy, needs, reason):
    edit_manifest(copy, lambda manifest: (manifest["requires"].update(needs), manifest["target"].update(name="big")))
    with pytest.raises(Refused, match=f"cannot run this bundle, which was compiled for target 'big'.*needs {reason}"):
        run(copy, FEEDS)


@pytest.mark.parametrize("change", [lambda needs: needs.update(ptx=None), lambda needs: needs.pop("ptx", None)])
def test_ptx_that_is_null_or_absent_is_no_requirement(run, copy, change):
    edit_manifest(copy, lambda manifest: change(manifest["requires"]))
    assert_all_close(run(copy, FEEDS), small_expected(FEEDS))


def test_a_kernel_that_the_driver_cannot_build_is_named(run, copy):
    path, source = first_kernel(copy), b"#error not for this device\n"
    path.write_bytes(source)
    edit_manifest(copy, lambda manifest: manifest["kernels"].update({path.stem: zlib.crc32(source)}))
    with pytest.raises(Refused, match=f"(?s)compiled for target .*cannot build {path.stem}.*not for this device"):
        run(copy, small_feeds(1))


def test_kernels_that_do_not_build_together_are_built_apart(run, tmp_path):
    bundle = compile_model(small_model(), tmp_path, batch=4, target="generic")
    sources = {path: b"constant int twice = 1;\n" + path.read_bytes() for path in bundle.glob("kernels/*.cl")}
    assert len(sources) == 2
    for path, source in sources.items():
        path.write_bytes(source)
    edit_manifest(
        bundle, lambda manifest: manifest["kernels"].update({p.stem: zlib.crc32(sources[p]) for p in sources})
    )
    assert_all_close(run(bundle, FEEDS), small_expected(FEEDS))


def test_the_manifest_states_what_the_kernels_need(tmp_path):
    feeds = {"x": np.zeros((4, 1000))}
    model = make_model([node("Add", "x w", "y")], feeds, weights={"w": np.arange(1000.0)})
    bundle = compile_model(model, tmp_path, target="nvidia-hopper")
    group = int(re.search(r"reqd_work_group_size\((\d+)", first_kernel(bundle).read_text())[1])
    assert manifest(bundle)["requires"] == {
        "work_group": group,
        "allocation": 8192,
        "extensions": ["cl_khr_fp64"],
        "ptx": None,
    }


def test_a_loaded_model_does_not_read_its_folder_again(copy):
    with nncompiler.load(copy) as model:
        shutil.rmtree(copy)
        assert_all_close(model(*FEEDS.values()), small_expected(FEEDS))


def test_a_launch_may_start_inside_an_input_or_an_output(run, tmp_path):
    feeds = {"x": FEEDS["x"]}
    bounds = {"start": np.int64([32]), "end": np.int64([64]), "axis": np.int64([1])}
    nodes = [node("Slice", "x start end axis", "a"), node("Exp", "a", "b"), node("Neg", "x", "c")]
    model = make_model([*nodes, node("Concat", "c b", "y", axis=1)], feeds, weights=bounds)
    bundle = compile_model(model, tmp_path, batch=[3])
    assert [[tensor["offset"] for tensor in launch["tensors"]] for launch in launches(bundle)] == [[0, 0], [64, 32]]
    assert_all_close(run(bundle, feeds), run_onnxruntime(model, feeds))
