"""What a bundle's plans take, read from its manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...ir import DType, Shape
from ...runtime import bundle


@dataclass(frozen=True)
class InputSpec:
    """An input, and its shape in each plan."""

    name: str
    dtype: DType
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Layout:
    specs: tuple[InputSpec, ...]
    largest_batch: int  # Zero unless runs may be joined, which needs independent rows in every input and output.

    @classmethod
    def of(cls, directory: Path) -> Self:
        manifest = bundle.read_manifest(directory)
        plans = manifest["plans"]
        shapes = zip(*([tuple(port["shape"]) for port in plan["inputs"]] for plan in plans), strict=True)
        ports = zip(manifest["inputs"], shapes, strict=True)
        specs = tuple(InputSpec(port["name"], np.dtype(port["dtype"]), own) for port, own in ports)
        is_joinable = all(port["batched"] for plan in plans for port in plan["inputs"] + plan["outputs"])
        return cls(specs, max(shape[0] for shape in specs[0].shapes) if specs and is_joinable else 0)
