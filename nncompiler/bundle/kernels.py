"""kernels/*.cl: each distinct kernel once, headed by the layers that it computes."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from ..codegen.environment import render
from ..codegen.kernels import KERNEL_NAME
from ..schedule.launch import Launch

_Kernel = tuple[str, str, str]  # Its stem, how it works, and its source.
_MOST_LAYERS = 40
_EXTENSION = re.compile(r"#pragma OPENCL EXTENSION (\w+) *: *enable")


def as_comment(name: str) -> str:
    """A user's name as quoted ASCII that cannot end a comment, continue a line or form a trigraph."""
    return ascii(name).replace("??", r"?\x3f").replace("*/", r"*\x2f").replace("/*", r"/\x2a")


class KernelFiles:
    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self._names: dict[_Kernel, str] = {}
        self._layers: dict[_Kernel, dict[str, None]] = {}

    def name(self, launch: Launch[str], layers: Iterable[str]) -> str:
        kernel = launch.stem, launch.how, launch.code
        self._layers.setdefault(kernel, {}).update(dict.fromkeys(layers))
        if kernel not in self._names:
            self._names[kernel] = f"k{next(self._numbers):03d}_{launch.stem}"
        return self._names[kernel]

    def extensions(self) -> list[str]:
        """The OpenCL extensions that the kernels enable."""
        return sorted({name for *_, source in self._names for name in _EXTENSION.findall(source)})

    def sources(self) -> Iterator[tuple[str, str]]:
        for kernel, name in self._names.items():
            layers = [as_comment(layer) for layer in self._layers[kernel]]
            more = [f"and {len(layers) - _MOST_LAYERS} more"] if len(layers) > _MOST_LAYERS else []
            lines = textwrap.wrap(", ".join(layers[:_MOST_LAYERS] + more) or "none (a copy)", 100)
            stem, how, source = kernel
            yield (
                name,
                render("common/file", layers=lines, how=how, stem=stem, source=source.replace(KERNEL_NAME, name)),
            )
