"""Build a kernel with Intel's or AMD's own compiler, on a machine that has neither GPU, and read what it made.

A chip is named as its compiler names it: "tgllp", "dg2" or "pvc" for ocloc, and "gfx..." for Clang.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

AMD_LIBRARIES = Path(__file__).parents[1] / "build/rocm/lib/amdgcn/bitcode"
INSTALL = "needs clang-19 and intel-opencl-icd from apt, and `make rocm`"


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Assembly:
    text: str
    registers: int  # For each work-item. Intel's compiler reports only how many it had.
    spilled: int  # Bytes of memory that stand in for registers, private arrays included.

    def main_loop(self, multiply: str) -> list[str]:
        """The instructions of the shortest loop among those with the most that match the pattern `multiply`."""
        instructions, loops = _instructions_and_loops(self.text)
        bodies = [instructions[start:end] for start, end in loops]
        return max(bodies, key=lambda body: (count(multiply, body), -len(body)), default=[])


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
    spilled = _figure(r"//\.spill size", text) + _figure(r"//\.private memory size", text)
    return Assembly(text, _figure("numGRF=", text), spilled or int("spill" in log))


def _figure(label: str, text: str) -> int:
    return max(map(int, re.findall(rf"{label}\s*(\d+)", text)), default=0)


def _instructions_and_loops(text: str) -> tuple[list[str], list[tuple[int, int]]]:
    """A loop runs from a label to the last jump back to it. Two that overlap without nesting are one."""
    instructions: list[str] = []
    starts: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in text.splitlines():
        line = re.sub(r"^\s*(\(.*?\))?\s*|\s*(;|//).*", "", line)  # Intel's predicates, and comments.
        if label := re.fullmatch(r"([\w.]+):", line):
            starts[label[1]] = len(instructions)
        elif line[:1].isalpha():
            instructions.append(line)
            ends |= {starts[word]: len(instructions) for word in line.split()[1:] if word in starts}
    loops: list[tuple[int, int]] = []
    for start, end in sorted(ends.items()):
        if loops and start < loops[-1][1] < end:
            start = loops.pop()[0]
        loops.append((start, end))
    return instructions, loops
