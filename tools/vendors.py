"""Build a kernel with Intel's or AMD's own compiler, on a machine that has neither GPU, and read what it made.

A chip is named as its compiler names it: "tgllp", "dg2" or "pvc" for ocloc, and "gfx..." for Clang.
"""

import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

AMD_LIBRARIES = Path(__file__).parents[1] / "build/rocm/lib/amdgcn/bitcode"
INSTALL = "needs clang-19 and intel-opencl-icd from apt, and `make rocm`"


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Assembly:
    text: str
    registers: int  # For each work-item. Intel's compiler reports only how many it had.
    spilled: int  # Bytes of memory that stand in for registers, private arrays included.

    def main_loops(self, multiply: str) -> list[list[str]]:
        """The instructions of each loop that has the most which match the pattern `multiply`, the innermost first."""
        instructions, following = _control_flow(self.text)
        bodies = [[instructions[at] for at in loop] for loop in _natural_loops(following)]
        most = max((count(multiply, body) for body in bodies), default=0)
        return sorted((body for body in bodies if count(multiply, body) == most), key=len)


class Kernel(NamedTuple):
    source: Path
    algorithm: str
    flops: int  # Of one launch.


def kernels(bundle: Path) -> list[Kernel]:
    """Those of a bundle's first plan, each once."""
    launches = json.loads((bundle / "manifest.json").read_bytes())["plans"][0]["launches"]
    named = {launch["kernel"]: launch for launch in launches}
    return [Kernel(bundle / f"kernels/{name}.cl", own["algorithm"], own["flops"]) for name, own in named.items()]


def count(pattern: str, instructions: list[str]) -> int:
    return sum(bool(re.match(pattern, instruction)) for instruction in instructions)


def are_installed() -> bool:
    return bool(shutil.which("ocloc") and shutil.which("clang-19")) and AMD_LIBRARIES.is_dir()


def build(source: Path, chip: str) -> Assembly:
    """For a file of one kernel."""
    return (_build_for_amd if chip.startswith("gfx") else _build_for_intel)(source.resolve(), chip)


def _build_for_amd(source: Path, chip: str) -> Assembly:
    flags = "-x", "cl", "-cl-std=CL1.2", "-O3", "-w", "-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}"
    command = ["clang-19", *flags, f"--rocm-device-lib-path={AMD_LIBRARIES}", "-S", str(source), "-o", "-"]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode:
        raise BuildError(f"{source.name} for {chip}:\n{built.stderr}")
    text = built.stdout
    return Assembly(text, _figure(r"\.vgpr_count:", text), _figure(r"\.private_segment_fixed_size:", text))


def _build_for_intel(source: Path, chip: str) -> Assembly:
    """ocloc exits 0 after some errors, such as an instruction that the chip lacks, so its words count too."""
    with TemporaryDirectory() as folder:
        command = ["ocloc", "compile", "-file", str(source), "-device", chip, "-options", "-cl-std=CL1.2 -w"]
        dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        built = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | dump)
        log, listings = built.stdout + built.stderr, sorted(Path(folder).glob("*.asm"), key=os.path.getmtime)
        if built.returncode or not listings or re.search(r"\b(error|invalid)\b", log, re.IGNORECASE):
            raise BuildError(f"{source.name} for {chip}:\n{log}")
        text = listings[-1].read_text()  # It may try several widths, and keeps the last.
        layout = "".join(path.read_text() for path in Path(folder).glob("*.cos"))
    spilled = _figure(r"//\.(?:spill|private memory) size", text) or _figure("PerThreadPrivateMemorySize=", layout)
    return Assembly(text, _figure("numGRF=", text), spilled or int("spill" in log))


def _figure(label: str, text: str) -> int:
    return max(map(int, re.findall(rf"{label}\s*(\d+)", text)), default=0)


def _control_flow(text: str) -> tuple[list[str], list[set[int]]]:
    """The instructions, and for each the numbers of those that may come next."""
    lines: list[tuple[str, str]] = []
    labels: dict[str, int] = {}
    for line in text.partition(".end_amdhsa_kernel")[0].splitlines():
        if label := re.match(r"([\w.]+):", line):
            labels[label[1]] = len(lines)
        elif parts := re.match(r"\s*(\(.*?\))?\s*([a-z].*?)\s*(\s;|//|$)", line):
            lines.append((parts[1] or "", parts[2]))
    following = [{labels[word] for word in instruction.split()[1:] if word in labels} for _, instruction in lines]
    for at, (predicate, instruction) in enumerate(lines[:-1]):
        if predicate not in ("", "(W)") or not re.match(r"s_branch|s_endpgm|jmpi", instruction):
            following[at].add(at + 1)
    return [instruction for _, instruction in lines], following


def _natural_loops(following: list[set[int]]) -> Iterator[list[int]]:
    """Each is what can be reached only through its head, and leads back to it."""
    preceding: dict[int, set[int]] = defaultdict(set)
    for at, own in enumerate(following):
        for other in own:
            preceding[other].add(at)
    for head in [at for at, own in preceding.items() if len(own) > 1]:
        outside = _reached({0}, following.__getitem__, {head})
        if body := _reached(preceding[head], preceding.__getitem__, outside | {head}):
            yield sorted(body | {head})


def _reached(starts: set[int], neighbours: Callable[[int], set[int]], barred: set[int]) -> set[int]:
    found, waiting = set(), starts - barred
    while waiting:
        found.add(at := waiting.pop())
        waiting |= {other for other in neighbours(at) if other not in found and other not in barred}
    return found
