"""What a bundle's plans take, read from its manifest."""

from dataclasses import dataclass
from typing import Self

from ...ir import DType, Shape
from ...runtime import model as runner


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
    def of(cls, model: runner.Model) -> Self:
        plans = model._manifest["plans"]
        inlets = tuple(
            Inlet(spec.name, spec.dtype, tuple(tuple(plan["inputs"][number]["shape"]) for plan in plans))
            for number, spec in enumerate(model.inputs)
        )
        is_joinable = all(port["batched"] for plan in plans for port in plan["inputs"] + plan["outputs"])
        return cls(inlets, max(shape[0] for shape in inlets[0].shapes) if inlets and is_joinable else 0)
