"""Choose the shapes at which to measure a bundle: those of its plans, or points in their ranges."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from ..driver.options import Options
from ..ir import Shape, require
from ..runtime.executable import Executable
from ..runtime.plans import Plan
from ..runtime.sizes import Dim
from .measure import Case

_Place = tuple[int, int]  # The number of an input, and an axis.


class Request(NamedTuple):
    """What --batch, --dim and --shape ask for."""

    batches: Sequence[int] = ()
    dims: Mapping[str, Sequence[int]] = {}
    shapes: Mapping[str, Sequence[int]] = {}

    @classmethod
    def of(cls, options: Options) -> Self:
        require(
            not has_ranges(options), "a bundle is measured at single sizes, such as --dim seq=128, not over a range"
        )
        shapes = {name: [n if isinstance(n, int) else n[0] for n in shape] for name, shape in options.shape.items()}
        return cls(options.batch, options.dim, shapes)


def has_ranges(options: Options) -> bool:
    given = [options.batch, *options.dim.values(), *(extent for shape in options.shape.values() for extent in shape)]
    return any(isinstance(sizes, range) and len(sizes) > 1 for sizes in given)


def choose_cases(model: Executable, path: Path, request: Request) -> tuple[list[Case], str | None]:
    """The cases, and a remark on any extent that was left to choose. A shape that is not served is refused."""
    plans = _widest(model.plans)
    cases: dict[object, Case] = {}
    middles: dict[str, int] = {}
    for wanted in _wanted_extents(model, request):
        found = [case for plan in plans for case in _cases(model, path, plan, wanted, request.batches, middles)]
        require(bool(found), f"the bundle has no plan for {_spelt(model, wanted)}: profile the model instead")
        cases |= {(*case.shapes.values(), case.held): case for case in found}
    served = sorted({case.batch for case in cases.values()})
    missing = [size for size in request.batches if size not in served]
    require(not missing, f"the bundle serves only batch sizes {served}, not {missing}: profile the model instead")
    chosen = [case for case in cases.values() if not request.batches or case.batch in request.batches]
    for case in chosen:
        model.route(tuple(case.shapes.values()), case.held)
    point = " ".join(f"{name}={extent}" for name, extent in middles.items())
    return chosen, f"Measured at {point}, the middle of each range: --dim or --shape chooses" if middles else None


def batch_size(shapes: Mapping[str, Shape], batched: Sequence[str]) -> int:
    """Where rows are not known to be independent, the first extent of the first input that has one."""
    return next((shapes[name][0] for name in batched or shapes if shapes[name]), 1)


def _widest(plans: Sequence[Plan]) -> list[Plan]:
    """Those with the most ranges. Any other serves a corner of their ranges, such as a length of 1."""
    most = max(len(plan.dims) for plan in plans)
    return [plan for plan in plans if len(plan.dims) == most]


def _wanted_extents(model: Executable, request: Request) -> Iterator[dict[_Place, int]]:
    """For each combination of the --dim sizes."""
    ports, places = model.manifest["inputs"], dict[str, set[_Place]]()
    for number, port in enumerate(ports):
        for axis, extent in enumerate(port["shape"]):
            if isinstance(extent, str):
                places.setdefault(extent, set()).add((number, axis))
    for dim in (dim for plan in model.plans for dim in plan.dims):
        places.setdefault(dim.name, set()).add((dim.input, dim.axis))
    for name in request.dims:
        require(name in places, f"--dim {name}: the bundle's dimensions are {sorted(places)}")
    numbers, fixed = {port["name"]: number for number, port in enumerate(ports)}, dict[_Place, int]()
    for name, shape in request.shapes.items():
        require(name in numbers, f"--shape {name}: the bundle's inputs are {list(numbers)}")
        rank = len(model.plans[0].inputs[numbers[name]].shape)
        require(len(shape) == rank, f"--shape {name}: the input has rank {rank}, not {len(shape)}")
        fixed |= {(numbers[name], axis): extent for axis, extent in enumerate(shape)}
    for sizes in product(*request.dims.values()):
        named = {place: size for name, size in zip(request.dims, sizes, strict=True) for place in places[name]}
        require(all(fixed.get(place, size) == size for place, size in named.items()), "--dim and --shape disagree")
        yield fixed | named


def _cases(
    model: Executable,
    path: Path,
    plan: Plan,
    wanted: Mapping[_Place, int],
    batches: Sequence[int],
    middles: dict[str, int],
) -> Iterator[Case]:
    """Those that a plan's shapes give, if they agree with `wanted`. Each extent that it chooses goes into `middles`."""
    names = [port["name"] for port in model.manifest["inputs"]]
    batched = [number for number, slot in enumerate(plan.inputs) if slot.is_batched]
    rows = [wanted[number, 0] for number in batched if (number, 0) in wanted][:1]

    def extent(dim: Dim, batch: int) -> int:
        if _is_batch(plan, dim) and batch:
            return batch
        for (number, axis), size in wanted.items():
            if plan.description["inputs"][number]["shape"][axis] == {"size": dim.size}:
                return size
        return dim.nearest(1) if _is_batch(plan, dim) else middles.setdefault(dim.name, _middle(model.plans, dim.name))

    takes_batch = batched or any(_is_batch(plan, dim) for dim in plan.dims)
    for batch in (sorted(batches) or rows or [0]) if takes_batch else [0]:  # With 0, the plan's own.
        extents = [extent(dim, batch) for dim in plan.dims]
        shapes = list(plan.input_shapes(plan.enter(extents)))
        if any(shapes[n][axis] != size for (n, axis), size in wanted.items() if axis or n not in batched):
            continue
        for number in batched if batch else ():
            shapes[number] = (batch, *shapes[number][1:])
        given = {spec.name: shapes[names.index(spec.name)] for spec in model.inputs}
        dims = {dim.name: size for dim, size in zip(plan.dims, extents, strict=True) if not _is_batch(plan, dim)}
        held = tuple(shapes[tensor.input] for tensor in model.layout.tensors) or None
        yield Case(path, given, batch_size(given, [names[number] for number in batched]), dims, held)


def _is_batch(plan: Plan, dim: Dim) -> bool:
    return dim.axis == 0 and (plan.inputs[dim.input].is_batched or "batch" in f"{dim.flag} {dim.name}".lower())


def _middle(plans: Sequence[Plan], name: str) -> int:
    """Of the whole range, of which each plan may serve a part."""
    parts = [dim for plan in plans for dim in plan.dims if dim.name == name]
    middle = (min(dim.extents[0] for dim in parts) + max(dim.extents[-1] for dim in parts)) // 2 or 1
    return min((dim.nearest(middle) for dim in parts), key=lambda extent: abs(extent - middle))


def _spelt(model: Executable, wanted: Mapping[_Place, int]) -> str:
    ports = model.manifest["inputs"]
    return ", ".join(f"{size} on axis {axis} of {ports[number]['name']!r}" for (number, axis), size in wanted.items())
