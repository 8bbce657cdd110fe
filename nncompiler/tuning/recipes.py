"""A candidate as plain data, which one process prints and another runs."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..codegen.kernels import KERNEL_NAME, print_kernel
from ..ir import Array
from ..ir.sizes import typical
from ..schedule import cost
from ..schedule.chains import is_chainable
from ..schedule.launch import Body, Launch
from ..schedule.storage import Buffer, Weights
from ..targets import Target


class Scratch(NamedTuple):
    number: int
    size: int


Memory = int | Scratch | Path  # A tensor of the plan by its number, a candidate's own space, or a file of weights.


class Kernel(NamedTuple):
    """A launch at typical extents."""

    name: str
    source: str
    stem: str
    size: int
    work_group: int
    tensors: list[tuple[Memory, int]]
    pixels: list[int]  # For each, the bytes of a pixel if it is read through an image.
    scalars: list[int]
    is_chained: bool
    overhead: float  # The seconds that launching it will cost.


Recipe = list[Kernel]


def named(source: str, stem: str) -> tuple[str, str]:
    """A name that depends only on the kernel, and its source under that name. So no trial builds it a second time."""
    name = f"k{hashlib.sha256(source.encode()).hexdigest()[:16]}_{stem}"
    return name, source.replace(KERNEL_NAME, name)


class RecipeWriter:
    """Packed weights go to files in `folder`, which all the candidates with the same layout share."""

    def __init__(self, folder: Path, target: Target) -> None:
        self._folder, self._target = folder, target
        self._files: dict[Hashable, tuple[Array, Path]] = {}

    def recipe(self, launches: Sequence[Launch[Body]], tensors: Mapping[Buffer, int]) -> Recipe:
        target, scratch = self._target, dict[Buffer, Scratch]()

        def memory(buffer: Buffer) -> Memory:
            if buffer.constant:
                return self._file(buffer.constant)
            if buffer in tensors:
                return tensors[buffer]
            return scratch.setdefault(buffer, Scratch(len(scratch), buffer.nbytes))

        def kernel(launch: Launch[Body]) -> Kernel:
            is_chained = not target.is_cpu and is_chainable(launch, target)
            return Kernel(
                *named(print_kernel(launch.code, launch.grid.work_group), launch.stem),
                launch.stem,
                typical(launch.grid.size),
                launch.grid.work_group,
                [(memory(buffer), int(base)) for buffer, base in launch.buffers.items()],
                [tensor.pixel for tensor in launch.code.tensors],
                list(map(typical, launch.scalars.values())),
                is_chained,
                cost.launch_seconds(target, is_chained or (target.is_cpu and bool(target.chain_groups))),
            )

        return list(map(kernel, launches))

    def _file(self, constant: Weights) -> Path:
        if constant.key not in self._files or not self._files[constant.key][1].exists():
            data = np.concatenate(list(constant.pieces()), None).view(np.uint8).data
            path, draft = self._folder / hashlib.sha256(data).hexdigest(), self._folder / str(os.getpid())
            if not path.exists():
                draft.write_bytes(data)
                draft.replace(path)
            self._files[constant.key] = constant.value, path  # Holding the value keeps its id taken.
        return self._files[constant.key][1]
