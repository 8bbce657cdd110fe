"""Print, for Intel's and AMD's targets, how much of a large product's main loop multiplies, in the vendor's assembly.

It needs no GPU, and says nothing of speed.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx

import nncompiler
from nncompiler.targets import find_target
from tests.onnx_models import make_model, node

from . import vendors

CHIPS = {  # One for each shipped target.
    "intel-gpu": "tgllp",
    "intel-arc": "dg2",
    "intel-max": "pvc",
    "amd-gcn": "gfx906",
    "amd-rdna": "gfx1030",
    "amd-rdna3": "gfx1100",
    "amd-rdna4": "gfx1201",
    "amd-cdna3": "gfx942",
}
MATRIX = r"dpas|v_wmma_|v_mfma_"
PACKED_HALVES = r"v_pk_(fma|mul)_f16|(mad|mul) \S+ +\S+:hf"
BYTES = r"v_dot4|dp4a"
FLOATS = r"v_(fma|fmac|mac|mad|fma_mix)_f32|mad \S+ +\S+:f\b"


def _random(dtype: str, *shape: int) -> Any:
    """Floats are small enough to be summed in half."""
    levels = np.random.default_rng(0).integers(-100, 100, shape, np.int8)
    return (levels / np.float32(2000) if dtype[0] == "f" else levels).astype(dtype)


def dense(dtype: str = "f2") -> onnx.ModelProto:
    op, weights = ("MatMulInteger", "i1") if dtype == "u1" else ("MatMul", dtype)
    feeds = {"x": _random(dtype, 4096, 1024)}
    model: onnx.ModelProto = make_model([node(op, "x w", "y")], feeds, weights={"w": _random(weights, 1024, 4096)})
    return model


def convolution() -> onnx.ModelProto:
    """With its channels last, as they are inside a network."""
    nodes = [
        node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
        node("Conv", "a w", "b", pads=[1] * 4),
        node("Relu", "b", "c"),
        node("Transpose", "c", "y", perm=[0, 2, 3, 1]),
    ]
    weights = {"w": _random("f2", 256, 256, 3, 3)}
    model: onnx.ModelProto = make_model(nodes, {"x": _random("f2", 32, 28, 28, 256)}, weights=weights)
    return model


def attention(channels: int = 64) -> onnx.ModelProto:
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "s"),
        node("Softmax", "s", "p", axis=-1),
        node("MatMul", "p v", "y"),
    ]
    model: onnx.ModelProto = make_model(nodes, dict.fromkeys("qkv", _random("f2", 4, 12, 1024, channels)))
    return model


PRODUCTS: dict[str, Callable[[], onnx.ModelProto]] = {
    "Dense, fp16": dense,
    "Dense, int8": lambda: dense("u1"),
    "3x3, fp16": convolution,
    "Attention, fp16": attention,
}


class MainLoop(NamedTuple):
    multiplies: int
    instructions: int
    spilled: int
    is_inner: bool  # Whether a loop around it moves its operands, at a cost that is not counted.

    def __str__(self) -> str:
        share = f"{self.multiplies / self.instructions:.0%} of {self.instructions}" if self.multiplies else "None"
        return share + ", inner" * self.is_inner + f", spills {self.spilled} bytes" * bool(self.spilled)


def multiply_of(target: str, product: str) -> str:
    """Without a unit, attention multiplies floats."""
    own = find_target(target, None)
    if own.matrix_unit:
        return MATRIX
    return BYTES if "int8" in product else PACKED_HALVES if own.half_arithmetic and "Att" not in product else FLOATS


def main_loop(target: str, product: str) -> MainLoop:
    """Of the kernel that does the most arithmetic."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(PRODUCTS[product](), folder / "model.onnx")
        nncompiler.compile(folder / "model.onnx", folder / "bundle", target=target, precision="fp16")
        source = max(vendors.kernels(folder / "bundle"), key=lambda kernel: kernel.flops).source
        assembly, multiply = vendors.build(source, CHIPS[target]), multiply_of(target, product)
    loop, *outer = assembly.main_loops(multiply) or [[]]
    return MainLoop(vendors.count(multiply, loop), len(loop), assembly.spilled, bool(outer))


def main() -> int:
    parser = ArgumentParser(prog="python -m tools.main_loops", description=__doc__)
    parser.add_argument("--target", action="append", choices=CHIPS, help="may be repeated (default: all)")
    targets = parser.parse_args().target or CHIPS
    if not vendors.are_installed():
        parser.error(f"it {vendors.INSTALL}")
    print("| Target | Chip |", " | ".join(PRODUCTS), "|\n|" + " --- |" * (len(PRODUCTS) + 2))
    for target in targets:
        cells = (str(main_loop(target, product)) for product in PRODUCTS)
        print(f"| `{target}` | {CHIPS[target]} |", " | ".join(cells), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
