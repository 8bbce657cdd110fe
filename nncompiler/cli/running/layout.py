"""What a bundle's plans take, read from its manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...ir import DType, Shape
from ...runtime import bundle
from ...runtime.shapes import Served, served_shapes
from ...runtime.state import callers_ports


@dataclass(frozen=True)
class InputSpec:
    """An input, the shapes that are served for it, and the largest that the first plan takes."""

    name: str
    dtype: DType
    shapes: tuple[Served, ...]
    bound: Shape


@dataclass(frozen=True)
class Layout:
    specs: tuple[InputSpec, ...]
    largest_batch: int  # Zero unless runs may be joined, which needs independent rows in every input and output.
    has_state: bool  # Besides the key of its random operators.
    is_random: bool

    @classmethod
    def of(cls, directory: Path) -> Self:
        manifest = bundle.read_manifest(directory)
        plans, served = manifest["plans"], served_shapes(manifest)

        def spec(number: int) -> InputSpec:
            name, dtype = (manifest["inputs"][number][key] for key in ("name", "dtype"))
            shapes = tuple(each[name] for each in served)
            return InputSpec(name, np.dtype(dtype), shapes, _bound(plans[0]["inputs"][number]))

        specs = tuple(map(spec, callers_ports(manifest, "inputs")))
        is_joinable = all(port["batched"] for plan in plans for port in plan["inputs"] + plan["outputs"])
        largest = max(_bound(plan["inputs"][0])[0] for plan in plans) if specs and is_joinable else 0
        seeds = [bool(entry.get("is_seed")) for entry in manifest.get("state", ())]
        return cls(specs, largest, not all(seeds), any(seeds))


def _bound(port: Mapping[str, Any]) -> Shape:
    return tuple(port.get("bound") or port["shape"])
