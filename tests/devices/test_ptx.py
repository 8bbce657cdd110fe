"""The NVIDIA kernels build, with their inline PTX, on a machine that has no GPU.

Clang turns OpenCL C into PTX, and NVIDIA's assembler checks every instruction and operand of that. The driver's own
compiler differs from Clang, so this shows that the kernels are well formed and not that they are right or fast.
"""

import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from nncompiler.schedule import algorithms
from tests.compiled import compile_model, manifest
from tests.frontends.onnx_loop_cases import recurrent
from tests.kernels.contractions import force, normal
from tests.kernels.test_attention import attention
from tests.kernels.test_pairs import block
from tests.onnx_models import make_model, node
from tests.sweeps import seeds

CLANG = shutil.which("clang-15")
BUILT_INS = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
PTXAS = [file.locate() for found in metadata.distributions(name="nvidia-cuda-nvcc") for file in found.files]
PTXAS = next((path for path in PTXAS if path.name == "ptxas"), None)

pytestmark = pytest.mark.skipif(not (CLANG and BUILT_INS.exists() and PTXAS), reason="needs clang-15 and libclc-15")


def assemble(source, architecture, folder, registers=255):
    """The PTX of a kernel, if it assembles. For sm_90a it is what a runner makes of it: see runtime/building.py."""
    flags = ["-x", "cl", "-cl-std=CL1.2", "-O3", "-w", "-target", "nvptx64--nvidiacl", "-march=sm_80"]
    for flag in ("-target-feature", "+ptx70", "-finclude-default-header", "-mlink-builtin-bitcode", BUILT_INS):
        flags += ["-Xclang", flag]
    defines = ["-Dcl_nv_pragma_unroll", *["-DNN_SM90A"] * (architecture == "sm_90a")]  # The first is the driver's own.
    ptx = subprocess.run([CLANG, *flags, *defines, "-S", source, "-o", "-"], capture_output=True, text=True)
    assert ptx.returncode == 0, ptx.stderr
    text = re.sub(r"\.version .*\n\.target sm_80", f".version 8.4\n.target {architecture}", ptx.stdout)
    (folder / "kernel.ptx").write_text(text := text.replace("//NN_SM90A", "") if architecture == "sm_90a" else text)
    command = [PTXAS, f"-arch={architecture}", folder / "kernel.ptx", "-o", folder / "kernel.cubin"]
    built = subprocess.run([*command, f"-maxrregcount={registers}"], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return text


def classifier(random):
    """A gathered first layer, a pooled convolution, a strided one with a long sum, and a dense head."""
    shapes = {"a": (64, 3, 3, 3), "b": (128, 64, 3, 3), "c": (256, 128, 5, 5), "d": (256, 100)}
    nodes = [
        node("Conv", "x a", "p", pads=[1] * 4),
        node("Erf", "p", "q"),
        node("Conv", "q b", "r", pads=[1] * 4),
        node("MaxPool", "r", "s", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "s c", "t", strides=[8, 8]),
        node("ReduceMean", "t", "u", axes=[2, 3], keepdims=0),
        node("MatMul", "u d", "v"),
        node("Softmax", "v", "y"),
    ]
    weights = {name: normal(random, *shape) / 20 for name, shape in shapes.items()}
    return make_model(nodes, {"x": normal(random, 4, 3, 64, 64)}, weights=weights)


def transformer(random):
    nodes, feeds, weights = attention(random, 100, 100, 64, 64, "keys")
    return make_model(nodes, feeds, weights=weights)


def separable(random):
    return block(random, (32, 32, 112, 112), (32, 1, 3, 3), 16, "Relu", group=32, pads=[1] * 4)[0]


def back_to_back(random):
    return block(random, (64, 64, 56, 56), (64, 64, 3, 3), 256, "Relu", pads=[1] * 4)[0]


def bottleneck(random):
    """A first layer with a stride, and a large product with a residual."""
    shapes = {"a": (128, 3, 7, 7), "b": (128, 128, 3, 3)}
    nodes = [
        node("Conv", "x a", "p", strides=[2, 2], pads=[3] * 4),
        node("Conv", "p b", "q", pads=[1] * 4),
        node("Add", "p q", "y"),
    ]
    weights = {name: normal(random, *shape) / 20 for name, shape in shapes.items()}
    return make_model(nodes, {"x": normal(random, 32, 3, 112, 112)}, weights=weights)


APART = "nvidia-hopper,chain_groups=0"
SMALL = f"{APART},tensor_local_memory=49152"  # Only for sm_90a does the assembler take more, as the driver does.
AMPERE = f"{SMALL},tensor_cores=mma"
CASES = [  # A model, its target and precision, the architecture, a kernel that it has, and an instruction in that.
    (classifier, "nvidia", "fp32", "sm_75", "conv_gemm", "fma.rn.f32"),
    (classifier, APART, "fp32", "sm_90", "winograd_gemm", "fma.rn.f32"),
    (classifier, APART, "fp16", "sm_90a", "conv_gemm_tensor", "wgmma.mma_async.sync.aligned.m64n"),
    (classifier, SMALL, "fp16", "sm_90", "conv_gemm_tensor", "mma.sync.aligned.m16n8k16"),
    (classifier, APART, "tf32", "sm_90a", "conv_gemm_tensor", "k8.f32.tf32.tf32"),
    (classifier, "nvidia-hopper", "fp16", "sm_90a", "chain", "red.release.gpu"),
    (classifier, AMPERE, "tf32", "sm_80", "conv_gemm_tensor", "mma.sync.aligned.m16n8k8"),
    (classifier, APART, "fp16", "sm_90a", "matmul_tensor", "mma.sync.aligned.m16n8k16"),
    (bottleneck, APART, "fp16", "sm_90a", "conv_stem_tensor", "wgmma.mma_async"),
    (bottleneck, APART, "bf16", "sm_90a", "conv_gemm_tensor", "cp.async.bulk"),
    (transformer, APART, "fp16", "sm_90a", "attention_tensor", "wgmma.mma_async"),
    (transformer, APART, "tf32", "sm_90a", "attention_tensor", "wgmma.mma_async"),
    (transformer, AMPERE, "fp16", "sm_80", "attention_tensor", "ldmatrix.sync.aligned.m8n8.x4.trans"),
    (separable, APART, "fp16", "sm_90a", "conv_depthwise_gemm_tensor", "wgmma.mma_async"),
    (back_to_back, APART, "fp16", "sm_90a", "conv_gemm_gemm_tensor", "wgmma.mma_async"),
    (back_to_back, AMPERE, "fp16", "sm_80", "conv_gemm_gemm_tensor", "cp.async"),
    (classifier, APART, "bf16", "sm_90a", "conv_gemm_tensor", "k16.f32.bf16.bf16"),
    (transformer, AMPERE, "bf16", "sm_80", "attention_tensor", "m16n8k16.row.col.f32.bf16.bf16.f32"),
    (back_to_back, APART, "bf16", "sm_90a", "conv_gemm_gemm_tensor", "cvt.rn.bf16x2.f32"),
]


@pytest.mark.parametrize(("model", "target", "precision", "architecture", "stem", "instruction"), CASES)
def test_kernels_assemble(model, target, precision, architecture, stem, instruction, tmp_path, monkeypatch):
    if model in (separable, back_to_back):
        monkeypatch.setattr(algorithms, "pair_saving", lambda *layers: float(bool(algorithms.pairs(*layers))))
    target += ",compute_units=132"  # The plain name would be emulated here.
    bundle = compile_model(model(np.random.default_rng(0)), tmp_path, target=target, precision=precision)
    built = {path.stem: assemble(path, architecture, tmp_path) for path in (bundle / "kernels").iterdir()}
    text = "".join(path.read_text() for path in (bundle / "kernels").iterdir())
    has_own_ptx = "__asm__ volatile" in re.sub(r"defined\(cl_nv_pragma_unroll\).*?#el", "", text, flags=re.DOTALL)
    assert manifest(bundle)["requires"]["ptx"] == (80 if has_own_ptx else None)
    assert any(name.endswith(stem) and instruction in ptx for name, ptx in built.items()), list(built)


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_persistent_tiles_fit_their_registers(seed, tmp_path, monkeypatch):
    """A driver that refused one would quietly build the form without wgmma, which is eight times slower."""
    random = np.random.default_rng([seed, 7])
    columns = (256, 192, 128)[seed % 3]
    force(monkeypatch, random, lambda x: "producers" in x.settings and x.settings["columns"] == columns)
    feeds, weights = {"x": normal(random, 8192, 256)}, {"w": normal(random, 256, 768)}
    model = make_model([node("MatMul", "x w", "y")], feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target=f"{APART},compute_units=132", precision="fp16")
    (path,) = bundle.glob("kernels/*matmul_tensor.cl")
    threads = int(re.search(r"reqd_work_group_size\((\d+)", path.read_text())[1])
    assert "cp.async.bulk" in assemble(path, "sm_90a", tmp_path, registers=min(65536 // threads // 8 * 8, 248))


def test_the_chain_of_a_loop_assembles(tmp_path):
    bundle = compile_model(recurrent("LSTM", 100, 2, "forward"), tmp_path, target="nvidia-hopper,compute_units=132")
    (path,) = (path for path in bundle.glob("kernels/*.cl") if "in a loop" in path.read_text())
    assert "red.release.gpu" in assemble(path, "sm_90", tmp_path)


def test_a_misspelt_instruction_is_caught(tmp_path):
    (tmp_path / "k.cl").write_text('kernel void k() { __asm__ volatile("//NN_SM90A wgmma.fence.synk.aligned;\\n"); }')
    assemble(tmp_path / "k.cl", "sm_90", tmp_path)
    with pytest.raises(AssertionError, match="synk"):
        assemble(tmp_path / "k.cl", "sm_90a", tmp_path)
