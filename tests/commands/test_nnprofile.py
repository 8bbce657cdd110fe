"""The nnprofile command. No test holds a time to a limit: they check what is measured, and the sums on it."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from nncompiler.cli import nnprofile as command
from nncompiler.cli.report import charts
from nncompiler.ir import ops
from nncompiler.profiling import peaks as peaks_module
from nncompiler.profiling import sweep
from nncompiler.profiling.results import Bound, Device, Peaks, Profile, Timing, Work
from nncompiler.runtime import devices, errors
from nncompiler.targets import bench as bench_module
from nncompiler.targets import find_target
from tests.commands.samples import (
    HOSTILE,
    classifier,
    floats,
    hostile_names,
    is_plain_text,
    one_layer,
    table_rows,
    with_open_axis,
)
from tests.compiled import compile_model, launches
from tests.kernels.contractions import force
from tests.onnx_models import make_model, node, save

PEAKS = Peaks(fp32=1e11, fp16=None, tensor_tf32=None, tensor_fp16=1e12, read_bandwidth=2e10, copy_bandwidth=1e10)


class Page(HTMLParser):
    """A page's elements with their attributes, and its text."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag):
        return sum(name == tag for name, _ in self.elements)


@pytest.fixture
def profile(nnprofile, tmp_path, monkeypatch):
    """The text and the JSON of a brief run, on a device with known peaks."""
    monkeypatch.setattr(command, "measure_peaks", lambda device, seconds: PEAKS)

    def call(*arguments, startup=False):
        flags = ["--seconds", "0", "--json", tmp_path / "profile.json", *([] if startup else ["--no-startup"])]
        return nnprofile(*arguments, *flags).succeeded(), json.loads((tmp_path / "profile.json").read_text())

    return call


@pytest.mark.parametrize(
    ("target", "algorithm", "rows"), [("cpu-avx2", "gemm", 6), ("generic", "direct", 6), ("nvidia", "gemm", 1)]
)
def test_an_integer_product_counts_its_operations(target, algorithm, rows, profile, tmp_path, monkeypatch):
    feeds, weights = {"x": np.ones((rows, 32), np.int8)}, {"w": np.ones((32, 8), np.int8)}
    force(
        monkeypatch, np.random.default_rng(0), lambda found: found.name == algorithm and "splits" not in found.settings
    )
    model = make_model([node("MatMulInteger", "x w", "y")], feeds, weights=weights)
    _, found = profile(compile_model(model, tmp_path, target=target), "--layers", "--html", tmp_path / "page.html")
    assert [kernel["flops"] for kernel in found["batches"][0]["kernels"]] == [2 * rows * 32 * 8]


def test_a_fixed_batch_model_is_compiled_for_each_size(profile, tmp_path):
    text, found = profile(save(classifier(rows=3), tmp_path), "--batch", "2,1")
    assert (found["model"], found["precision"], found["peaks"]) == ("model.onnx", "fp32", None)
    assert text.startswith(f"Device: {devices.select_device().name.strip()}")
    for size, batch, row in zip((1, 2), found["batches"], table_rows(text), strict=True):
        total = batch["seconds"]["total"]
        assert (batch["batch"], batch["shapes"]) == (size, {"x": [size, 3, 6, 8]})
        assert 0 < total["p10"] <= total["median"] <= total["p90"]
        assert batch["samples_per_second"] == pytest.approx(size / total["median"])
        assert batch["memory_bytes"]["inputs_and_outputs"] == 4 * size * (3 * 6 * 8 + 5)
        assert batch["memory_bytes"]["arenas"] >= 4 * size * 192 and batch["memory_bytes"]["weights"] >= 4 * 1072
        printed = [float(row[column].replace(",", "")) for column in (0, 1, 3, 4, 5, 6)]
        whole, device, copies = (1e3 * batch["seconds"][part]["median"] for part in ("total", "device", "transfers"))
        assert printed == pytest.approx([size, whole, whole / size, 1e3 * size / whole, device, copies], rel=6e-3)


def test_the_default_ladder(profile, tmp_path):
    _, found = profile(save(one_layer("Neg", floats(1, 4)), tmp_path))
    assert [batch["batch"] for batch in found["batches"]] == [1, 2, 4, 8, 16, 32, 64]


def test_a_model_that_cannot_be_rebatched(profile, nnprofile, tmp_path):
    model = one_layer("Softmax", floats(2, 3), axis=0)
    text, found = profile(save(model, tmp_path))
    assert [batch["batch"] for batch in found["batches"]] == [2] and "across the rows" in text
    assert "across the rows" in nnprofile(save(model, tmp_path), "--batch", "2,4").refused()
    assert "serves only batch sizes [2]" in nnprofile(compile_model(model, tmp_path), "--batch", "2,4").refused()


def test_model_flags_apply(profile, tmp_path):
    model = save(with_open_axis(one_layer("Neg", floats(1, 4)), 1, "seq"), tmp_path)
    text, _ = profile(model, "--dim", "seq=4,7", "--batch", "1", "--html", tmp_path / "page.html")
    assert [row[-1] for row in table_rows(text)] == ["x=1x4", "x=1x7"]
    assert Page(tmp_path / "page.html").count("input") == 2


def test_start_up_is_measured_away_from_the_users_caches(profile, tmp_path, monkeypatch):
    bundle = compile_model(one_layer("Neg", floats(1, 4)), tmp_path)
    for variable in ("NNCOMPILER_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "cache"))
    text, found = profile(bundle, startup=True)
    startup = found["batches"][0]["startup_seconds"]
    assert table_rows(text)[0][-2:] == [f"{startup['cold']:.2f}", f"{startup['warm']:.2f}"]
    assert not (tmp_path / "cache").exists()


def test_kernels_of_a_bundle(profile, tmp_path):
    bundle = compile_model(classifier(), tmp_path, batch=[1, 2], target="cpu-avx2")
    assert [batch["batch"] for batch in profile(bundle)[1]["batches"]] == [1, 2]
    text, found = profile(bundle, "--batch", "4", "--layers")  # Two runs of the larger plan.
    kernels = found["batches"][0]["kernels"]
    assert [layer for kernel in kernels for layer in kernel["layers"]] == ["conv", "relu", "flatten", "dense"]
    assert [kernel["launches"] for kernel in kernels] == [2, 2]
    assert [kernel["flops"] for kernel in kernels] == [4 * 2 * 192 * 27, 4 * 2 * 192 * 5]
    assert [kernel["bytes"] for kernel in kernels] == [2 * launch["bytes"] for launch in launches(bundle, 1)]
    for kernel, row in zip(kernels, table_rows(text[text.index("Kernels for x=4x3x6x8") :]), strict=False):
        floors = {"fp32": kernel["flops"] / 1e11, "memory": kernel["bytes"] / 2e10}
        assert kernel["share_of_peak"] == pytest.approx(max(floors.values()) / kernel["seconds"])
        assert row[-2:] == [f"{kernel['share_of_peak']:.0%}", max(floors, key=floors.get)]
    assert "the device has no cl_khr_fp16" in text


def test_the_sweep(profile, tmp_path, monkeypatch):
    conv = sweep.Conv(2, 8, 4, 16, 3, stride=2)
    problems = [sweep.Gemm(8, 16, 32), conv, sweep.Gemm(4096, 4096, 4096)]
    problems += [sweep.Gradient(conv, "data"), sweep.Gradient(conv, "filter")]
    monkeypatch.setattr(sweep, "_problems", lambda batches: problems)
    _, found = profile("--peak", "--html", tmp_path / "page.html")
    assert [(row["layers"], row["flops"], row["bytes"]) for row in found["sweep"]] == [
        (["gemm 8x16x32"], 2 * 8 * 16 * 32, 4 * (256 + 512 + 128)),
        *(
            ([f"{kind}conv 3x3/2 2x4x8x8 to 16"], 2 * (2 * 4 * 4 * 16) * 36, 4 * (512 + 576 + 512))
            for kind in ("", "backward-data ", "backward-filter ")
        ),
    ]
    assert Page(tmp_path / "page.html").count("circle") == 4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_problem_of_the_sweep_counts_the_operations_of_its_graph(precision):
    for problem in sweep.problems([1], replace(PEAKS, fp32=1e10, tensor_fp16=1e9), precision):
        (product,) = [each for each in problem.graph().nodes if isinstance(each.op, ops.Contraction)]
        x, w = product.inputs
        y, filters = {ops.ConvTranspose: (x, w), ops.FilterGradient: (w, product)}.get(type(product.op), (product, w))
        assert problem.flops == 2 * y.size * filters.size // y.shape[1]
        x = x.inputs[0] if isinstance(x.op, ops.Pad) else x
        assert problem.elements == x.size + w.size + product.size
        assert problem.flops <= {"fp32": 1e9, "fp16": 1e8}[precision]


@pytest.mark.parametrize("work_group", [1, 64], ids=["loops", "lanes"])
def test_the_peak_kernels_do_the_work_that_is_counted(work_group, monkeypatch):
    """Each checks its own result. Either form runs on any device with no tensor cores."""
    device, describe = devices.select_device(), peaks_module.describe
    if work_group == 1 and describe(device).tensor_cores:
        pytest.skip("tensor cores need whole warps")
    monkeypatch.setattr(peaks_module, "describe", lambda device: describe(device).amended({"work_group": work_group}))
    monkeypatch.setattr(bench_module, "_SMALLEST_BUFFER", 1 << 20)
    found = peaks_module.measure_peaks(device, 0)
    assert min(found.fp32, found.read_bandwidth, found.copy_bandwidth) > 0
    assert (found.fp16 is not None) == ("cl_khr_fp16" in device.extensions.split())


def test_a_peak_kernel_that_skips_work_is_not_believed():
    bench = bench_module.Bench(devices.select_device(), find_target("auto", None), 0)
    kernel = bench._build("arithmetic", scalar="float", width=1, chains=2, unroll=1)
    with pytest.raises(errors.DeviceError, match=r"gave 4\.0 in place of 8"):
        bench._rate(kernel, lanes=1, per_step=4)


@pytest.mark.parametrize(
    ("is_product", "precision", "traffic", "expected"),
    [
        (True, "fp32", 1e8, Bound("fp32", 0.5)),
        (True, "fp16", 1e8, Bound("tensor fp16", 0.05)),
        (True, "tf32", 1e8, Bound("fp32", 0.5)),
        (False, "fp16", 1e8, Bound("fp32", 0.5)),
        (True, "fp16", 5e9, Bound("memory", 0.25)),
    ],
)
def test_which_peak_bounds_a_kernel(is_product, precision, traffic, expected):
    assert PEAKS.bound(Work("k", (), "gemm", is_product, 1, 5e10, traffic, 1.0), precision) == expected


def test_spread():
    timing = Timing.of(range(95, 106))
    assert (timing, timing.spread) == (Timing(100, 96, 104, 11), 0.08)


def test_a_kernel_at_its_peak_lies_on_the_roof():
    at_the_ridge = Work("k", (), "gemm", True, 1, 10**11, 2 * 10**10, 1.0)
    chart = charts.roofline([at_the_ridge], Profile(Device("", "", ""), "fp32", peaks=PEAKS))
    assert (chart.dots[0].x, chart.dots[0].y) == chart.lines[0].points[1]


def test_a_model_that_only_copies(profile, tmp_path):
    model = save(make_model([], {"x": floats(1, 4)}, ["x"]), tmp_path)
    _, found = profile(model, "--batch", "1", "--layers", "--html", tmp_path / "page.html")
    assert [kernel["flops"] for kernel in found["batches"][0]["kernels"]] == [0]


def test_the_page_is_self_contained_and_names_stay_text(profile, tmp_path):
    model = save(hostile_names(), tmp_path).rename(tmp_path / "<script>\x1b.onnx")
    text, found = profile(model, "--batch", "1,2", "--layers", "--html", tmp_path / "page.html")
    assert is_plain_text(text) and 'layer<b onx="1">\'[red]*/\\n\\x1b[2J\\u202e é' in text
    assert found["model"] == model.name and found["batches"][0]["kernels"][0]["layers"] == [f"layer{HOSTILE}"]

    page = Page(tmp_path / "page.html")
    assert (page.count("svg"), page.count("script"), page.count("link")) == (3, 0, 0)
    assert not any(attributes.keys() & {"onx", "src", "href"} for _, attributes in page.elements)
    assert "<script>\\x1b.onnx" in page.text and 'layer<b onx="1">' in page.text
    assert is_plain_text(page.text) and "url(" not in page.text


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "give a MODEL_OR_BUNDLE"),
        ("--peak --layers", 2, "give a MODEL_OR_BUNDLE"),
        ("--peak --shape x=1", 2, "--shape needs a model"),
        ("bundle --precision fp16", 2, "--precision cannot change a compiled bundle"),
        ("bundle --seconds -1", 2, "expected a time"),
        ("bundle --json gone/profile.json", 1, "cannot write"),
        ("bundle", 1, "damaged"),
        ("gone.onnx", 1, "no such file"),
    ],
)
def test_refusals(arguments, status, cause, nnprofile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle" / "manifest.json").write_text("{")
    assert cause in nnprofile(*arguments.split()).refused(status)
