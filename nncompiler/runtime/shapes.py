"""Saying which shapes a bundle serves, what is wrong with inputs that no plan serves, and what to do about it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import InputError
from .plans import Plan
from .sizes import Dim, Shape, dims_of
from .state import callers_ports

Served = tuple[int | range | None, ...]


def served_shapes(manifest: Mapping[str, Any]) -> list[dict[str, Served]]:
    """Each distinct set of the caller's inputs. None stands for any batch, or an extent that follows from others."""
    found: list[dict[str, Served]] = []
    if "decoder" in manifest:  # Its ids are cut into blocks.
        (ids,) = callers_ports(manifest, "inputs")
        return [{manifest["inputs"][ids]["name"]: (1, range(1, manifest["decoder"]["context"] + 1))}]
    for plan in manifest["plans"]:
        own = {manifest["inputs"][n]["name"]: _served(plan, n) for n in callers_ports(manifest, "inputs")}
        if own not in found:
            found = [*(other for other in found if not _covers(own, other)), own]
    return found


def _covers(wide: Mapping[str, Served], narrow: Mapping[str, Served]) -> bool:
    """The plans for the lower part of a range come before the one for all of it."""

    def holds(a: int | range | None, b: int | range | None) -> bool:
        return a == b or (
            isinstance(a, range) and all(n in a for n in ((b[0], b[-1]) if isinstance(b, range) else [b]))
        )

    return all(len(wide[name]) == len(shape) and all(map(holds, wide[name], shape)) for name, shape in narrow.items())


def _served(plan: Mapping[str, Any], number: int) -> Served:
    port, ranges = plan["inputs"][number], {dim.size: dim.extents for dim in dims_of(plan)}
    shape = [extent if isinstance(extent, int) else ranges.get(extent["size"]) for extent in port["shape"]]
    return (None, *shape[1:]) if port["batched"] else tuple(shape)


def wrong_shapes(manifest: Mapping[str, Any], plans: Sequence[Plan], shapes: Sequence[Any]) -> InputError:
    """`shapes` are those of all inputs. Those of a state that is new are None."""
    names, given = [port["name"] for port in manifest["inputs"]], callers_ports(manifest, "inputs")
    if near := [plan for plan in plans if _is_near(plan, shapes, given)]:
        fault = _range_fault(near, names, shapes, given) or _disagreement(near, names, shapes, given)
        if fault:
            return InputError(fault)
    own_names, own_shapes = [names[number] for number in given], [shapes[number] for number in given]
    served = [[_spelt(plan, number) for number in given] for plan in plans]
    choices = " or ".join(dict.fromkeys(" ".join(_listing(own_names, each)) for each in served))
    listing, advice = " ".join(_listing(own_names, own_shapes)), _advice(own_names, own_shapes, plans)
    return InputError(f"the bundle takes {choices}, but it was given {listing}. {advice}")


def _is_near(plan: Plan, shapes: Sequence[Shape], given: Sequence[int]) -> bool:
    """Whether the caller's inputs have the plan's ranks and its fixed extents, and agree on their rows."""
    for number in given:
        served, shape = _served(plan.description, number), shapes[number]
        if len(served) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(served, shape, strict=True)):
            return False
    return len({shapes[number][0] for number in given if plan.inputs[number].is_batched}) <= 1


def _limiting_dims(plan: Plan, shapes: Sequence[Shape | None]) -> list[tuple[Dim, int]]:
    """Each with its extent. A batch that can be split has no limit."""
    pairs = zip(plan.dims, plan.extents_in(shapes), strict=True)
    return [(dim, extent) for dim, extent in pairs if dim.axis or not plan.inputs[dim.input].is_batched]


def _range_fault(plans: Sequence[Plan], names: Sequence[str], shapes: Sequence[Any], given: Sequence[int]) -> str:
    """Several plans may each serve a part of one range."""
    parts: dict[tuple[int, int], list[tuple[Plan, Dim, int]]] = {}
    for plan in plans:
        for dim, extent in _limiting_dims(plan, shapes):
            parts.setdefault((dim.input, dim.axis), []).append((plan, dim, extent))
    for found in parts.values():
        if any(extent in dim.extents for _, dim, extent in found):
            continue
        (plan, dim, extent), ranges = found[-1], list(dict.fromkeys(dim.extents for _, dim, _ in found))
        whole, name = _covering(ranges), names[dim.input]
        if dim.input not in given and extent > whole[-1]:
            flag = _flag(plan, dim, _covering([whole, range(2 * extent, 2 * extent + 1)]), shapes)
            return (
                f"the state is full: {dim.name} has reached {extent} in {name!r}, and the limit is {whole[-1]}. "
                f"Reset the state, or compile the model with a wider range, such as {flag}"
            )
        served = " or ".join(map(_format_extent, ranges if extent in whole else [whole]))
        flag = _flag(plan, dim, _covering([whole, range(extent, extent + 1)]), shapes)
        return (
            f"{'input' if dim.input in given else 'state'} {name!r} has {dim.name} = {extent} on axis {dim.axis}, "
            f"and the bundle serves {served}: compile it with {flag}"
        )
    return ""


def _covering(ranges: Sequence[range]) -> range:
    low, high = min(each[0] for each in ranges), max(each[-1] for each in ranges)
    step = math.gcd(*(extent - low for each in ranges for extent in each[:2]))
    return range(low, high + 1, step or 1)


def _flag(plan: Plan, dim: Dim, extents: range, shapes: Sequence[Any]) -> str:
    """--shape takes all of an input's extents, and any other flag takes one."""
    spelt: list[Any] = [extents]
    if dim.flag.startswith("--shape"):
        pairs = zip(_served(plan.description, dim.input), shapes[dim.input], strict=True)
        spelt = [_covering([own, range(has, has + 1)]) if isinstance(own, range) else has for own, has in pairs]
        spelt[dim.axis] = extents
    return f"{dim.flag}{'=' if ' ' in dim.flag else ' '}{_format_shape(spelt)}"


def _disagreement(plans: Sequence[Plan], names: Sequence[str], shapes: Sequence[Any], given: Sequence[int]) -> str:
    """An input whose shape is not the one that follows from the others. The state is blamed before the caller is."""
    for plan in plans:
        dims = _limiting_dims(plan, shapes)
        if not all(extent in dim.extents for dim, extent in dims):
            continue
        needed = plan.input_shapes(plan.enter(plan.extents_in(shapes)))
        for number in sorted(range(len(names)), key=given.__contains__):
            shape, rows = shapes[number], int(plan.inputs[number].is_batched)
            if shape is None or shape[rows:] == needed[number][rows:]:
                continue
            has, needs = _format_shape(shape), _format_shape(shape[:rows] + needed[number][rows:])
            if number not in given:
                return (
                    f"the state holds {names[number]!r} of shape {has}, and these inputs need {needs}: "
                    "reset the state, or make another"
                )
            causes = [f"{d.name} = {n} in {repr(names[d.input]) if d.input in given else 'the state'}" for d, n in dims]
            return f"input {names[number]!r} has shape {has}, but {needs} follows from {' and '.join(causes)}"
    return ""


def _advice(names: Sequence[str], shapes: Sequence[Shape], plans: Sequence[Plan]) -> str:
    """Another compile can change extents, but not the number of axes, nor that inputs share their rows."""
    for number, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        if len(shape) == (rank := len(plans[0].given[number].shape)):
            continue
        served = [_served(plan.description, plan.inputs.index(plan.given[number])) for plan in plans]
        if any(_admits(each, (1, *shape)) for each in served):
            return f"Input {name!r} lacks the batch axis: reshape it to {_format_shape((1, *shape))}"
        return f"Input {name!r} must have rank {rank}, not {len(shape)}"
    if len({shape[0] for shape, slot in zip(shapes, plans[0].given, strict=True) if slot.is_batched}) > 1:
        return "N must be the same for every input"
    flags = " --shape ".join(_listing(names, shapes))
    return f"If the model allows that, compile it with --shape {flags} (--batch and --dim add several sizes)"


def _admits(served: Served, shape: Shape) -> bool:
    pairs = zip(served, shape, strict=False)
    return len(served) == len(shape) and all(b in a if isinstance(a, range) else a in (None, b) for a, b in pairs)


def _spelt(plan: Plan, number: int) -> Sequence[object]:
    served = _served(plan.description, number)
    return ("N", *served[1:]) if plan.inputs[number].is_batched else served


def _listing(names: Sequence[str], shapes: Sequence[Sequence[object]]) -> list[str]:
    return [f"{name}={_format_shape(shape)}" for name, shape in zip(names, shapes, strict=True)]


def _format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(_format_extent, shape)) or "scalar"


def _format_extent(extent: object) -> str:
    if isinstance(extent, range):
        return f"{extent[0]}..{extent[-1]}" + (f":{extent.step}" if extent.step > 1 else "")
    return "?" if extent is None else str(extent)
