"""Saying what is wrong with inputs that no plan serves, and what to do about it."""

from collections.abc import Sequence

from .errors import InputError
from .plans import Plan


def wrong_shapes(names: Sequence[str], shapes: Sequence[tuple[int, ...]], plans: Sequence[Plan]) -> InputError:
    served = [[("N", *s.shape[1:]) if s.is_batched else s.shape for s in plan.inputs] for plan in plans]
    choices = " or ".join(dict.fromkeys(" ".join(_listing(names, each)) for each in served))
    given = " ".join(_listing(names, shapes))
    return InputError(f"the bundle takes {choices}, but it was given {given}. {_advice(names, shapes, plans)}")


def _advice(names: Sequence[str], shapes: Sequence[tuple[int, ...]], plans: Sequence[Plan]) -> str:
    """Another compile can change extents, but not the number of axes, nor that inputs share their rows."""
    for number, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        slots = [plan.inputs[number] for plan in plans]
        if len(shape) == (rank := len(slots[0].shape)):
            continue
        if any((1, *shape) == ((1, *slot.shape[1:]) if slot.is_batched else slot.shape) for slot in slots):
            return f"Input {name!r} lacks the batch axis: reshape it to {_format_shape((1, *shape))}"
        return f"Input {name!r} must have rank {rank}, not {len(shape)}"
    if len({shape[0] for shape, slot in zip(shapes, plans[0].inputs, strict=True) if slot.is_batched}) > 1:
        return "N must be the same for every input"
    flags = " --shape ".join(_listing(names, shapes))
    return f"If the model allows that, compile it with --shape {flags} (--batch and --dim add several sizes)"


def _listing(names: Sequence[str], shapes: Sequence[Sequence[object]]) -> list[str]:
    return [f"{name}={_format_shape(shape)}" for name, shape in zip(names, shapes, strict=True)]


def _format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"
