"""Open dimensions that have no flag. Each follows from the others, or the model is refused."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ...ir import CompileError, Graph, Port, Shape
from ...ir.sizes import Dimension, Extent, Size, is_live, symbols_of
from .advice import Sizes, as_flags, suggest_ranges, suggest_sizes
from .family import ShapeFamily
from .flags import Given
from .relations import Relations

Build = Callable[[Mapping[str, Shape]], Graph]
_USUAL_BOUND = 4096


def complete(
    family: ShapeFamily, build: Build, inputs: Sequence[Port], carried: Collection[str], *, has_flags: bool
) -> ShapeFamily:
    """The model is imported with those dimensions free, to see what it needs of them."""
    if not family.unflagged:
        return family
    probe = _imported(family, build)
    relations = Relations((), ()) if isinstance(probe, CompileError) else Relations.of(probe)
    while found := _next_solution(family, relations, has_flags):
        family, relations = family.deriving(*found), relations.given(*found)
    if not family.unflagged:
        return family
    names = ", ".join(repr(symbol.name) for symbol in family.unflagged)
    ranges = suggest_ranges(family, inputs, carried, relations)
    advice = _tried(family, ranges, build, probe) if isinstance(probe, CompileError) else as_flags(family, ranges)
    raise CompileError(f"the model has open dimensions ({names}). Say which sizes to serve, such as: {advice}")


def _needs_bound(error: CompileError) -> bool:
    return "--bound" in str(error)


def _imported(family: ShapeFamily, build: Build) -> Graph | CompileError:
    for batch in (family.rows.extent, 1) if family.batched else (1,):
        try:
            return build(family.at(batch))
        except CompileError as error:
            if _needs_bound(failure := error):
                break
    return failure


def _tried(family: ShapeFamily, ranges: Sizes, build: Build, reason: CompileError) -> str:
    """For a model that does not take every size: flags that it does take, or else what stands in the way."""

    def imported(sizes: Sizes) -> Graph | CompileError:
        bound = family
        for symbol, own in sizes.items():
            bound = bound.deriving(symbol, Given.of(own, "").extents(symbol.name)[0])
        return _imported(bound, build)

    failure = reason if _needs_bound(reason) else imported(ranges)
    if not isinstance(failure, CompileError):
        return as_flags(family, ranges)
    if _needs_bound(failure):
        return f"{as_flags(family, ranges)} --bound {_USUAL_BOUND}"
    if not isinstance(imported(fixed := suggest_sizes(ranges)), CompileError):
        return f"{as_flags(family, fixed)}\nIt cannot have ranges: {failure}"
    return f"{as_flags(family, ranges)}\nWith just those it is refused too: {failure}"


def _next_solution(family: ShapeFamily, relations: Relations, has_flags: bool) -> tuple[Dimension, Extent] | None:
    """Later inputs follow from earlier ones, and a sum from its parts. With no flags, none becomes a number."""
    for symbol in reversed(list(family.unflagged)):
        for extent in relations.solutions(symbol):
            is_difference = isinstance(extent, Size) and any(coefficient < 0 for _, coefficient in extent.terms)
            if not (is_difference and symbols_of(extent) & family.unflagged.keys()) and (has_flags or is_live(extent)):
                return symbol, extent
    return None
