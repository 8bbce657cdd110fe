"""Print the statements of each launch. Only that shows which buffers it reaches, and how much local memory it takes."""

from collections.abc import Mapping
from functools import partial

from ..ir import DType, require
from ..ir.types import FLOAT16, FLOAT64, round_up
from ..schedule.launch import Body, Launch, LocalArray, Template
from ..schedule.plan import Plan
from ..schedule.storage import Buffer
from ..targets import Target
from .environment import render
from .images import as_images
from .opencl import Printer
from .prefetch import Prefetch
from .types import value_type

_AWAIT = "\0"  # Stands in a template's text where its prelude ends.


def print_bodies(plan: Plan[Template], *, target: Target) -> Plan[Body]:
    printed: dict[Template, Launch[Body]] = {}  # Launches of one template differ only in grids and scalars.

    def once(launch: Launch[Template]) -> list[Launch[Body]]:
        first = printed[launch.code] = printed.get(launch.code) or print_body(launch, target)
        return [first.with_code(first.code, grid=launch.grid, scalars={**first.scalars, **launch.scalars})]

    return plan.flat_map(once)


def print_body(launch: Launch[Template], target: Target) -> Launch[Body]:
    """Where a body leaves the start of a buffer alone, that offset moves out of the text and into the launch.

    So the steps of an unrolled loop, which differ only in the slices that they read and write, share a kernel.
    """
    body, printer = _print(launch, target, {}, {})
    bases, images = printer.tight_bases(), as_images(printer.pixels) if target.weight_images and launch.flops else {}
    if bases or images:
        body, printer = _print(launch, target, bases, images)
    require(target.has_double or not body.needs_double, f"it computes in float64, which target {target.name!r} lacks")
    require(target.has_half or FLOAT16 not in printer.dtypes, f"it stores float16, which target {target.name!r} lacks")
    buffers = {buffer: bases.get(buffer, 0) for buffer in printer.parameters}
    scalars = {name: size for size, name in printer.sizes.items()} | dict(launch.scalars)
    traffic = launch.bytes or sum(printer.moved.get(buffer, buffer.type.nbytes) for buffer in buffers)
    return launch.with_code(body, buffers=buffers, scalars=scalars, bytes=traffic)


def _default_sub_group(target: Target) -> int:
    """Where the least is 16, Intel's compiler would take 32 even for a kernel that then spills."""
    return 16 if target.block_reads and target.matrix_unit and target.matrix_unit.lanes == 16 else 0


def _print(
    launch: Launch[Template], target: Target, bases: Mapping[Buffer, int], images: Mapping[Buffer, int]
) -> tuple[Body, Printer]:
    """A template reaches global memory only through `assign`, `store` and `pointer`."""
    template = launch.code
    printer = Printer(
        target.has_long, target.is_cpu, launch.ptx > 0, target.input_alignment, bases=bases, images=images
    )
    arrays: list[LocalArray] = []
    attributes: list[str] = []
    sub_group = _default_sub_group(target)

    def local(name: str, dtype: DType, width: int, count: int, alignment: int = 64) -> str:
        size = round_up(max(dtype.itemsize, 4) * width * count, 64)
        arrays.append(LocalArray(value_type(dtype, width), name, count, size, alignment))
        return ""

    def attribute(text: str) -> str:
        attributes.append(text)
        return ""

    def require_sub_group(size: int) -> str:
        nonlocal sub_group
        sub_group = size
        return ""

    text = render(
        template.name,
        printer,
        target=target,
        local=local,
        attribute=attribute,
        require_sub_group=require_sub_group,
        prefetch=partial(Prefetch, printer),
        await_inputs=_AWAIT,
        store=lambda store: printer.store(template.before_store(store)),
        stored=lambda store: template.before_store(store).value,
        **{name: getattr(printer, name) for name in ("assign", "pointer", "address", "helper", "packer", "unpacker")},
        **template.context,
    )
    tensors, helpers = tuple(printer.parameters.values()), tuple(sorted(printer.helpers))
    scalars = *printer.sizes.values(), *launch.scalars
    prelude, _, text = text.rpartition(_AWAIT)
    needs_double = FLOAT64 in printer.dtypes
    body = Body(text, tensors, scalars, tuple(arrays), helpers, needs_double, prelude, sub_group, tuple(attributes))
    return body, printer
