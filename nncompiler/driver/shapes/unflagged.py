"""Open dimensions that have no flag. Each follows from the others, or the model is refused."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ...ir import CompileError, Graph, Port, Shape
from ...ir.sizes import Dimension, Extent, Size, is_live, symbols_of
from .advice import suggest
from .family import ShapeFamily
from .relations import Relations

Build = Callable[[Mapping[str, Shape]], Graph]
_USUAL_BOUND = 4096


def complete(
    family: ShapeFamily, build: Build, inputs: Sequence[Port], carried: Collection[str], *, has_flags: bool
) -> ShapeFamily:
    """The model is imported with those dimensions free, to see what it needs of them."""
    if not family.unflagged:
        return family
    relations, failure = _relations(family, build)
    while found := _next_solution(family, relations, has_flags):
        family, relations = family.deriving(*found), relations.given(*found)
    if not family.unflagged:
        return family
    flags = suggest(family, inputs, carried, relations) + [f"--bound {_USUAL_BOUND}"] * ("--bound" in failure)
    names = ", ".join(repr(symbol.name) for symbol in family.unflagged)
    raise CompileError(f"the model has open dimensions ({names}). Say which sizes to serve, such as: {' '.join(flags)}")


def _relations(family: ShapeFamily, build: Build) -> tuple[Relations, str]:
    """Or none, and the reason."""
    failure = ""
    for batch in (family.rows.extent, 1) if family.batched else (1,):
        try:
            return Relations.of(build(family.at(batch))), ""
        except (CompileError, MemoryError) as error:
            failure = str(error)
    return Relations((), ()), failure


def _next_solution(family: ShapeFamily, relations: Relations, has_flags: bool) -> tuple[Dimension, Extent] | None:
    """Later inputs follow from earlier ones, and a sum from its parts. With no flags, none becomes a number."""
    for symbol in reversed(list(family.unflagged)):
        for extent in relations.solutions(symbol):
            is_difference = isinstance(extent, Size) and any(coefficient < 0 for _, coefficient in extent.terms)
            if not (is_difference and symbols_of(extent) & family.unflagged.keys()) and (has_flags or is_live(extent)):
                return symbol, extent
    return None
