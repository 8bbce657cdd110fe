"""Hold a plan's launches to the limits of its target.

Algorithms offer only what fits, so most of this is a last check. The length of a launch is bounded here alone: its
work-groups are independent, so any launch can be cut into slices of them.
"""

from dataclasses import replace
from math import ceil

from ..codegen.kernel import Grid, Launch, frame
from ..ir import blame, require
from ..ir.types import ceil_div
from ..targets import Target
from . import cost
from .plan import Plan

BYTES_PER_TENSOR = 16  # Of a kernel's arguments: a pointer and an offset, with padding.


def fit_launches(plan: Plan, target: Target) -> Plan:
    steps = []
    for step in plan.steps:
        launches = [piece for launch in step.launches for piece in _slices(launch, target)]
        with blame(plan.graph.describe(step.group.anchor or step.group.root)):
            for launch in launches:
                _require_fit(launch, target)
        steps.append(replace(step, launches=launches))
    return replace(plan, steps=steps)


def _groups_per_slice(launch: Launch, target: Target) -> int:
    groups, count = launch.grid.groups, 1
    if target.max_launch_ms:
        seconds = max(cost.fma_seconds(launch.flops / 2, target), cost.weight_seconds(launch.bytes, target))
        count = max(count, ceil(1000 * seconds / target.max_launch_ms))
    if target.max_launch_groups:
        count = max(count, ceil_div(groups, target.max_launch_groups))
    return ceil_div(groups, count)


def _slices(launch: Launch, target: Target) -> list[Launch]:
    """Launches of one kernel, each told the first work-group that it stands for."""
    grid, kernel, size = launch.grid, launch.kernel, _groups_per_slice(launch, target)
    if size >= grid.groups:
        return [launch]
    assert kernel.body
    kernel = frame(kernel.stem, kernel.how, replace(kernel.body, scalars=(*kernel.body.scalars, "first_group")), grid)

    def piece(first: int, end: int) -> Launch:
        flops, traffic = (n * end // grid.groups - n * first // grid.groups for n in (launch.flops, launch.bytes))
        part = Grid((end - first) * (grid.work_group or 1), grid.work_group)
        scalars = launch.scalars | {"first_group": first}
        return replace(launch, kernel=kernel, grid=part, scalars=scalars, flops=flops, bytes=traffic)

    return [piece(first, min(first + size, grid.groups)) for first in range(0, grid.groups, size)]


def _require_fit(launch: Launch, target: Target) -> None:
    local_bytes = launch.kernel.body.local_bytes if launch.kernel.body else 0
    argument_bytes = BYTES_PER_TENSOR * len(launch.buffers) + 4 * (len(launch.scalars) - 1)  # One fills the padding.
    for what, need, limit in (
        ("work-items in a group", launch.grid.work_group, target.max_work_group),
        ("bytes of local memory", local_bytes, max(target.local_memory, target.tensor_local_memory)),
        ("bytes of arguments", argument_bytes, target.max_argument_bytes),
    ):
        require(need <= limit, f"its kernel needs {need:,} {what}, and target {target.name!r} allows {limit:,}")
