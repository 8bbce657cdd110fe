"""Devices that are not present, from what their drivers would report."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from nncompiler.runtime.quirks import Build
from nncompiler.targets import find_target
from nncompiler.targets.discovery import describe

BOARD = {
    "name": "Board ",
    "platform": SimpleNamespace(name="Platform"),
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
}
HOPPER = BOARD | {
    "profile": "FULL_PROFILE",
    "extensions": "cl_khr_fp64 cl_nv_device_attribute_query",
    "max_work_item_sizes": [1024, 1024, 64],
    "compute_capability_major_nv": 9,
    "compute_capability_minor_nv": 0,
}


def test_an_embedded_gpu_gets_the_limits_of_videocore4():
    found, shipped = describe(SimpleNamespace(**BOARD)).to_json(), find_target("videocore4", None).to_json()
    limits = [name for name in shipped if name.startswith(("max_", "has_")) or name.endswith(("memory", "program"))]
    assert {name: found[name] for name in limits} == {name: shipped[name] for name in limits}


def test_extensions_give_an_embedded_gpu_its_types():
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
