"""What a bundle's plans take, read from its manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...ir import DType, Shape
from ...runtime import bundle


@dataclass(frozen=True)
class Inlet:
    """An input, and its shape in each plan."""

    name: str
    dtype: DType
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Layout:
    inlets: tuple[Inlet, ...]
    largest_batch: int  # Zero unless runs may be joined, which needs independent rows in every input and output.

    @classmethod
    def of(cls, directory: Path) -> Self:
        manifest = bundle.read_manifest(directory)
        plans = manifest["plans"]
        inlets = tuple(
            Inlet(
                port["name"], np.dtype(port["dtype"]), tuple(tuple(plan["inputs"][number]["shape"]) for plan in plans)
            )
            for number, port in enumerate(manifest["inputs"])
        )
        is_joinable = all(port["batched"] for plan in plans for port in plan["inputs"] + plan["outputs"])
        return cls(inlets, max(shape[0] for shape in inlets[0].shapes) if inlets and is_joinable else 0)
