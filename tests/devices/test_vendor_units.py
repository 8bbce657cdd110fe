"""`--target auto` finds Intel's and AMD's matrix units, from what their drivers would report."""

import pytest

from nncompiler.targets import gpus
from nncompiler.targets.discovery import describe
from tests.devices.test_discovery import gpu

INTEL = "cl_intel_subgroups cl_khr_fp16 cl_intel_subgroup_local_block_io"
DP4A, DPAS = 1, 2


@pytest.mark.parametrize(
    ("has_extension", "features", "sub_groups", "unit"),
    [
        pytest.param(True, [DP4A | DPAS, 0], [8, 16, 32], "dpas8", id="Arc A770"),
        pytest.param(True, [DP4A | DPAS, 0], [16, 32], "dpas16", id="Max 1100"),
        pytest.param(False, [DP4A, 0], [8, 16, 32], "", id="Iris Xe"),
        pytest.param(False, [DP4A | DPAS, 0], [8, 16, 32], "", id="a driver without the extension"),
        pytest.param(True, [DP4A, 0], [8, 16, 32], "", id="the extension without the hardware"),
        pytest.param(True, [DP4A | DPAS, 0], [], "", id="an unknown width"),
    ],
)
def test_intel(has_extension, features, sub_groups, unit, monkeypatch):
    answers = {0x4108: sub_groups, 0x4254: [16], 0x4256: features}
    monkeypatch.setattr(gpus, "vendor_query", lambda _, name, element: answers[name])
    extensions = INTEL + " cl_intel_subgroup_matrix_multiply_accumulate" * has_extension
    assert describe(gpu("Intel(R) Graphics", 512, 2000, extensions, "Intel(R) OpenCL")).tensor_cores == unit


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        *(("gfx1100", "wmma-gfx11"), ("gfx1151", "wmma-gfx11"), ("gfx1201", "wmma-gfx12")),
        *(("gfx942:sramecc+:xnack-", "mfma"), ("gfx90a:sramecc+:xnack-", ""), ("gfx1030", ""), ("gfx1250", "")),
    ],
)
def test_amd(name, unit):
    found = describe(gpu(name, 48, 2000, "cl_amd_device_attribute_query cl_khr_fp16"))
    assert (found.tensor_cores, found.chain_groups) == (unit, 0)
    assert found.tensor_local_memory == found.local_memory * bool(unit)
