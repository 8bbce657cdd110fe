"""Each vendor's dot product of bytes: that its compiler takes it, and that what we ask of it gives the exact sums."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import nncompiler
from nncompiler.runtime.programs import Programs
from nncompiler.targets import find_target
from tests.compiled import compile_model, manifest, needs_oclgrind, run_bundle
from tests.devices import test_ptx
from tests.devices.test_simulated import apart, simulate  # noqa: F401
from tests.kernels.contractions import force
from tests.kernels.quantised import Product, levels
from tests.kernels.test_words import force_multiply, plain_product
from tests.runner.harness import execute

needs_clang = pytest.mark.skipif(not test_ptx.CLANG, reason="needs clang-15")
SIGNS = {"s": np.int8, "u": np.uint8}


def product_of(sign, rows=9):
    """With the extreme levels in its first row and column."""
    random = np.random.default_rng(0)
    x, w = levels(random, SIGNS[sign], rows, 64), levels(random, np.int8, 64, 32)
    x[0], w[:, 0] = 255 if sign == "u" else -128, -128
    return plain_product(random, Product("MatMul", x.shape, w.shape), SIGNS[sign], x=x, w=w)


def gemm_bundle(case, target, folder, monkeypatch):
    force(monkeypatch, np.random.default_rng(0), lambda one: one.name == "gemm" and one.settings.get("splits", 1) == 1)
    return compile_model(case.model, folder, target=target)


def only_kernel(bundle):
    (path,) = bundle.glob("kernels/*.cl")
    return path


def assembly(source, *flags):
    command = [test_ptx.CLANG, "-x", "cl", "-cl-std=CL1.2", "-O3", "-w", *flags, "-S", source, "-o", "-"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return built.stdout


@test_ptx.pytestmark
@pytest.mark.parametrize(("kind", "sign"), [("simt", "u"), ("stream", "s")])
def test_dp4a_assembles_and_is_required(kind, sign, tmp_path, monkeypatch):
    target = force_multiply(monkeypatch, np.random.default_rng(0), kind, lambda one: getattr(one, "splits", 1) == 1)
    bundle = compile_model(product_of(sign, rows=1).model, tmp_path, target=f"{target},dot_product=dp4a")
    assert manifest(bundle)["requires"]["ptx"] == 61
    assert set(re.findall(r"dp4a\.(\S+)", test_ptx.assemble(only_kernel(bundle), "sm_75", tmp_path))) == {
        f"{sign}32.s32"
    }
    if find_target("auto", None).dot_product != "dp4a":
        with pytest.raises(nncompiler.DeviceError, match=r"compute capability 6\.1"):
            nncompiler.load(bundle)


@needs_clang
@pytest.mark.parametrize(
    ("chip", "sign", "expected"), [("gfx906", "s", True), ("gfx1030", "u", True), ("gfx1010", "u", False)]
)
def test_amd_has_its_instruction(chip, sign, expected, tmp_path, monkeypatch):
    source = only_kernel(gemm_bundle(product_of(sign), "amd-rdna", tmp_path, monkeypatch))
    text = assembly(source, "-target", "amdgcn-amd-amdhsa", "-nogpulib", f"-mcpu={chip}")
    assert ("v_dot4" in text) == expected


@pytest.mark.skipif(not shutil.which("ocloc"), reason="needs ocloc (apt install intel-opencl-icd)")
def test_intel_finds_its_instruction_in_the_plain_form(tmp_path, monkeypatch):
    source = only_kernel(gemm_bundle(product_of("u"), "intel-gpu", tmp_path, monkeypatch))
    dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": tmp_path / "dump"}
    assert execute("ocloc", "compile", "-file", source, "-device", "dg2", cwd=tmp_path, **dump).returncode == 0
    assert "dp4a" in "".join(path.read_text() for path in tmp_path.glob("dump/*.asm"))


@needs_clang
@pytest.mark.parametrize(
    ("target", "chip", "bits", "register"),
    [
        ("cpu-avx512", "skylake-avx512", 512, "zmm"),
        ("cpu-avx2", "haswell", 512, "ymm"),
        ("cpu-avx2", "haswell", 256, "ymm"),
    ],
)
def test_vnni_builds_for_a_cpu_taken_for_an_older_one(target, chip, bits, register, tmp_path, monkeypatch):
    """It then runs with VNNI if this CPU has it, and otherwise in its plain form."""
    bundle = gemm_bundle(case := product_of("u"), f"{target},dot_product=vnni", tmp_path, monkeypatch)
    flags = "-target", "x86_64", f"-march={chip}"
    assert re.search(rf"vpdpbusd.*%{register}", assembly(only_kernel(bundle), *flags, f"-DNN_VNNI={bits}"))
    assert "vpdpbusd" not in assembly(only_kernel(bundle), *flags)
    case.check(run_bundle(bundle, case.feeds))


STAND_IN = """
#undef cl_intel_subgroups
#undef cl_arm_integer_dot_product_accumulate_int8
#undef __opencl_c_integer_dot_product_input_4x8bit_packed
#define SUM(a, b) (a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3)
#define BYTES(type, a) convert_##type((uint4)(a) >> (uint4)(0, 8, 16, 24))
#define DOT(is_signed, a, b) (is_signed ? SUM(BYTES(char4, a), as_char4(b)) : SUM(BYTES(uchar4, a), as_char4(b)))
#define %s 1
#define %s
"""
KHRONOS = "__opencl_c_integer_dot_product_input_4x8bit_packed"
STAND_INS = {  # A macro of the compiler's, and its function as the vendor defines it.
    "khronos-us": (KHRONOS, "dot_4x8packed_us_int(a, b) DOT(0, a, b)"),
    "khronos-ss": (KHRONOS, "dot_4x8packed_ss_int(a, b) DOT(1, a, b)"),
    "arm": ("cl_arm_integer_dot_product_accumulate_int8", "arm_dot_acc(a, b, c) (SUM(a, b) + c)"),
    "rdna2": ("__gfx1030__", "__builtin_amdgcn_sdot4(a, b, c, clamp) (DOT(1, a, b) + c)"),
    "rdna3": ("__GFX11__", "__builtin_amdgcn_sudot4(is_a, a, is_b, b, c, clamp) (DOT(is_a, a, b) * is_b + c)"),
}


@pytest.mark.parametrize(
    ("vendor", "sign", "kind"),
    [
        *(("khronos-us", "u", "vector"), ("khronos-ss", "s", "vector"), ("arm", "u", "vector"), ("arm", "s", "stream")),
        *(("rdna2", "u", "simt"), ("rdna2", "u", "stream"), ("rdna3", "u", "stream")),
    ],
)
def test_a_stand_in_for_each_function_gives_the_exact_sums(vendor, sign, kind, tmp_path, monkeypatch):
    """The plain form is made to fail the build."""
    case, program = product_of(sign, rows=1 if kind == "stream" else 9), Programs.program
    target = force_multiply(monkeypatch, np.random.default_rng(0), kind, lambda one: getattr(one, "slices", 8) == 8)
    bundle = compile_model(case.model, tmp_path, target=target)
    assert manifest(bundle)["requires"]["extensions"] == []

    def stand_in(self, source):
        source, count = re.subn(r"#else(?=\s+const int4 a0 = left)", "#else\n#error", source)
        assert count == 1
        return program(self, STAND_IN % STAND_INS[vendor] + source)

    monkeypatch.setattr(Programs, "program", stand_in)
    case.check(run_bundle(bundle, case.feeds))


@needs_oclgrind
@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(
    ("kind", "product"),
    [
        ("simt", Product("Conv", (1, 16, 5, 4), (6, 16, 3, 3), {"pads": [1] * 4})),
        ("vector", Product("Conv", (1, 6, 5, 4), (10, 3, 3, 3), {"pads": [1] * 4, "group": 2})),
        ("stream", Product("MatMul", (1, 301), (301, 6))),
    ],
)
def test_no_access_strays_under_oclgrind(kind, product, tmp_path, monkeypatch):
    case = plain_product(random := np.random.default_rng(0), product)
    target = force_multiply(monkeypatch, random, kind)
    result = simulate(compile_model(case.model, tmp_path, target=target), case.feeds, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    case.check(dict(np.load(tmp_path / "outputs.npz")))
