"""Devices that are not present, from what their drivers would report."""

import ctypes
import math
from types import SimpleNamespace

import pyopencl as cl
import pytest

from nncompiler.runtime import devices
from nncompiler.runtime.errors import DeviceError
from nncompiler.runtime.quirks import Build
from nncompiler.targets import find_target, gpus, rating
from nncompiler.targets.discovery import describe

BOARD = {
    "name": "Board ",
    "platform": SimpleNamespace(name="Platform", version="1"),
    "driver_version": "1",
    "type": cl.device_type.GPU,
    "profile": "EMBEDDED_PROFILE",
    "extensions": "",
    "max_work_group_size": 2048,
    "max_work_item_sizes": [12, 12, 12],
    "max_mem_alloc_size": 64 << 20,
    "global_mem_size": 128 << 20,
    "global_mem_cache_size": 32 << 10,
    "local_mem_type": cl.device_local_mem_type.GLOBAL,
    "local_mem_size": 128 << 20,
    "max_parameter_size": 256,
    "max_compute_units": 1,
    "max_clock_frequency": 300,
    "single_fp_config": 0,
    "image_support": 1,
}
HOPPER = BOARD | {
    "profile": "FULL_PROFILE",
    "extensions": "cl_khr_fp64 cl_nv_device_attribute_query",
    "max_work_item_sizes": [1024, 1024, 64],
    "compute_capability_major_nv": 9,
    "compute_capability_minor_nv": 0,
}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Stands for the measurement: each takes the next of these GFLOP/s."""
    speeds = [24.0]
    monkeypatch.setenv(Build.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(rating, "Bench", lambda *_: SimpleNamespace(multiply_adds=lambda _: speeds.pop(0) * 1e9))
    return speeds


def gpu(name, units, mhz, extensions="", platform="Platform"):
    facts = {
        "name": name,
        "platform": SimpleNamespace(name=platform, version="1"),
        "profile": "FULL_PROFILE",
        "extensions": extensions,
        "max_work_item_sizes": [256, 256, 256],
        "global_mem_size": 4 << 30,
        "local_mem_type": cl.device_local_mem_type.LOCAL,
        "local_mem_size": 32 << 10,
        "max_compute_units": units,
        "max_clock_frequency": mhz,
    }
    return SimpleNamespace(**BOARD | facts)


def test_an_embedded_gpu_gets_the_limits_of_videocore4(bench):
    found, shipped = describe(SimpleNamespace(**BOARD)).to_json(), find_target("videocore4", None).to_json()
    assert 0 < found.pop("max_launch_ms") <= shipped.pop("max_launch_ms")
    limits = [name for name in shipped if name.startswith(("max_", "has_")) or name.endswith(("memory", "program"))]
    assert {name: found[name] for name in limits} == {name: shipped[name] for name in limits}


def test_extensions_give_an_embedded_gpu_its_types(bench):
    found = describe(SimpleNamespace(**BOARD | {"extensions": "cles_khr_int64 cl_khr_fp16"}))
    assert (found.has_long, found.has_half, found.has_double) == (True, True, False)


def test_a_watchdog_turns_chains_into_bounded_launches():
    free, watched = (describe(SimpleNamespace(**HOPPER, kernel_exec_timeout_nv=timeout)) for timeout in (0, 1))
    assert (free.chain_groups, free.max_launch_ms, free.max_launch_groups) == (4, 0, 0)
    assert (watched.chain_groups, watched.max_launch_ms) == (0, 50)


@pytest.mark.parametrize(("major", "minor", "expected"), [(5, 2, ""), (6, 0, ""), (6, 1, "dp4a"), (9, 0, "dp4a")])
def test_dp4a_comes_with_compute_capability_6_1(major, minor, expected):
    capability = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    assert describe(SimpleNamespace(**HOPPER | capability, kernel_exec_timeout_nv=0)).dot_product == expected


@pytest.mark.parametrize(("major", "minor", "expected"), [(6, 1, False), (7, 0, True), (7, 5, True), (8, 0, False)])
def test_volta_and_turing_compute_in_halves(major, minor, expected):
    capability = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    assert describe(SimpleNamespace(**HOPPER | capability, kernel_exec_timeout_nv=0)).half_arithmetic == expected


@pytest.mark.parametrize(
    ("flags", "expected"), [("avx2 avx_vnni", "vnni"), ("avx512f avx512_vnni", "vnni"), ("avx2 avx_vnni_int8", "")]
)
def test_vnni_follows_the_cpus_flags(flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(Build, "CPU_FLAGS", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    cpu = SimpleNamespace(**BOARD | {"type": cl.device_type.CPU, "native_vector_width_float": 8})
    assert describe(cpu).dot_product == expected


def test_auto_says_when_it_means_generic(monkeypatch, caplog):
    monkeypatch.setattr(cl, "get_platforms", list)
    monkeypatch.delenv("NNCOMPILER_DEVICE", raising=False)
    assert find_target("auto", None).name == "generic"
    assert "no OpenCL device, so the target is generic" in caplog.text


@pytest.mark.parametrize(
    ("engines", "mhz", "sub_groups", "per_slice", "cores", "published"),
    [
        pytest.param(24, 1150, [], [], 3, 441.6, id="HD 630, with a driver that has neither query"),
        pytest.param(96, 1300, [8, 16, 32], [16], 6, 1996.8, id="Iris Xe"),
        pytest.param(512, 2400, [8, 16, 32], [16], 32, 19660, id="Arc A770"),
        pytest.param(160, 2670, [16, 32], [8], 20, 13670, id="Arc B580"),
        pytest.param(448, 1550, [16, 32], [8], 56, 22220, id="Max 1100"),
    ],
)
def test_intel_counts_vector_engines(engines, mhz, sub_groups, per_slice, cores, published, monkeypatch):
    monkeypatch.setattr(gpus, "vendor_query", lambda _, name, element: {0x4108: sub_groups, 0x4254: per_slice}[name])
    extensions = "cl_intel_subgroups cl_intel_subgroups_short cl_khr_fp16"
    found = describe(gpu("Intel(R) Graphics", engines, mhz, extensions, "Intel(R) OpenCL"))
    assert (found.compute_units, found.sub_group, found.half_arithmetic, found.block_reads) == (cores, 16, True, True)
    assert found.gflops == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize(
    ("name", "units", "mhz", "published", "sub_group"),
    [
        ("Ellesmere", 36, 1340, 6175, 64),  # RX 580
        ("gfx90a:sramecc+:xnack-", 104, 1700, 22630, 64),  # MI210
        ("gfx1010:xnack-", 18, 1560, 7188, 32),  # RX 5600 XT
        ("gfx1030", 40, 2250, 23040, 32),  # RX 6900 XT
        ("Mali-G72", 12, 850, 244.8, 4),
        ("Mali-G76 r0p0", 10, 720, 345.6, 8),
        ("Mali-G57 MC2 r0p1", 2, 950, 121.6, 16),
        ("Mali-G610 (Panfrost)", 4, 1000, 512, 16),
        ("Mali-LODX r0p0", 4, 1000, 512, 16),
        ("Mali-G715-Immortalis MC11 r1p2", 11, 981, 2762, 16),
    ],
)
def test_known_gpus_are_rated_without_a_measurement(name, units, mhz, published, sub_group, bench):
    is_mali = "Mali" in name
    found = describe(gpu(name, units, mhz, "cl_khr_subgroups" + " cl_amd_device_attribute_query" * (not is_mali)))
    assert found.gflops == pytest.approx(published, rel=0.01) and bench == [24]
    assert (found.sub_group, found.half_arithmetic) == (sub_group, False)
    assert found.local_memory == (0 if is_mali else 32 << 10)
    assert 0 < found.max_launch_ms <= 500 / 25


@pytest.mark.parametrize(
    ("name", "mhz", "local_memory"),
    [
        ("QUALCOMM Adreno(TM) 750", 1, 32 << 10),
        ("Mali-G71", 5, 0),
        ("Mali-G52", 750, 0),
        ("Mali-G9000", 2000, 0),
        ("AMD Radeon RX 6800 (radeonsi, navi21)", 2475, 32 << 10),
    ],
)
def test_other_gpus_are_measured_once_and_coarsely(name, mhz, local_memory, bench):
    bench[:] = 1900, 700
    first, second = describe(gpu(name, 6, mhz)), describe(gpu(name, 6, mhz))
    assert first == second and (first.gflops, first.local_memory, first.sub_group) == (2048, local_memory, 0)
    assert first.weight_images == ("Adreno" in name)
    assert describe(gpu(name, 2, mhz)).gflops == 512


@pytest.mark.parametrize("damage", ["", "[]", '{"format_version": 2, "gflops": 8.0}', '{"format_version": 1}'])
def test_a_damaged_rating_is_measured_again(damage, bench, tmp_path):
    bench[:] = 30, 60
    describe(gpu("New", 1, 500))
    next((tmp_path / "ratings").iterdir()).write_text(damage)
    assert describe(gpu("New", 1, 500)).gflops == 64


def test_a_gpu_that_cannot_be_measured_is_rated_low_with_a_warning(bench, monkeypatch, caplog, tmp_path):
    def refuse(*_):
        raise DeviceError("no compiler")

    monkeypatch.setattr(rating, "Bench", refuse)
    assert describe(gpu("New", 2, 500)).gflops == 32
    assert "could not be measured" in caplog.text and not list(tmp_path.iterdir())


def test_the_queries_and_the_measurement_work_on_a_real_driver(monkeypatch, tmp_path):
    device = devices.select_device()
    assert gpus.vendor_query(device, cl.device_info.MAX_WORK_ITEM_SIZES, ctypes.c_size_t) == device.max_work_item_sizes
    assert gpus.vendor_query(device, 0x7FFF, ctypes.c_uint32) == []
    monkeypatch.setenv(Build.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(rating, "_SECONDS", 0)
    gflops = rating.rated_gflops(device, gpus.Gpu("", device.max_compute_units), describe(device))
    assert gflops == rating._stored(device) and math.frexp(gflops)[0] == 0.5
    assert rating.preferred_sub_group(device) in (0, 4, 8, 16, 32, 64, 128)
