"""Hold a plan to the limits of its target.

Algorithms offer only what fits, so most of this is a last check. The length of a launch is bounded here alone: its
work-groups are independent, so any launch can be cut into slices of them.
"""

from dataclasses import replace
from math import ceil

from ..ir import CompileError, require
from ..ir.sizes import high, minimum
from ..ir.types import ceil_div
from ..targets import Target
from . import cost
from .launch import Body, Grid, Launch
from .plan import PlacedPlan, Plan
from .storage import state_bytes
from .weights import WeightFile

BYTES_PER_TENSOR = 16  # Of a kernel's arguments: a pointer and an offset, with padding.
_SPARE_TENSORS = 4  # For the scratch space and packed weights that an algorithm adds.


def most_tensors(target: Target) -> int:
    """How many one group may read and write."""
    return min(target.max_argument_bytes // BYTES_PER_TENSOR - _SPARE_TENSORS, 32)


def fit_launches(plan: Plan[Body], *, target: Target) -> Plan[Body]:
    return plan.flat_map(lambda launch: [_checked(piece, target) for piece in _slices(launch, target)])


def _groups_per_slice(launch: Launch[Body], target: Target) -> int:
    groups, count = high(launch.grid.groups), 1
    if target.max_launch_ms:
        seconds = max(cost.fma_seconds(high(launch.flops) / 2, target), cost.weight_seconds(high(launch.bytes), target))
        count = max(count, ceil(1000 * seconds / target.max_launch_ms))
    if target.max_launch_groups:
        count = max(count, ceil_div(groups, target.max_launch_groups))
    return ceil_div(groups, count)


def _slices(launch: Launch[Body], target: Target) -> list[Launch[Body]]:
    """Launches of one kernel, each told the first work-group that it stands for."""
    grid, size = launch.grid, _groups_per_slice(launch, target)
    if size >= high(grid.groups):
        return [launch]
    body = replace(launch.code, scalars=(*launch.code.scalars, "first_group"))

    def piece(number: int) -> Launch[Body]:
        first, end = (minimum(at * size, grid.groups) for at in (number, number + 1))
        flops, traffic = (n * end // grid.groups - n * first // grid.groups for n in (launch.flops, launch.bytes))
        part = Grid((end - first) * (grid.work_group or 1), grid.work_group)
        scalars = {**launch.scalars, "first_group": number * size}
        return replace(launch, code=body, grid=part, scalars=scalars, flops=flops, bytes=traffic)

    return list(map(piece, range(ceil_div(high(grid.groups), size))))


def _checked(launch: Launch[Body], target: Target) -> Launch[Body]:
    argument_bytes = BYTES_PER_TENSOR * len(launch.buffers) + 4 * (len(launch.scalars) - 1)  # One fills the padding.
    for what, need, limit in (
        ("work-items in a group", launch.grid.work_group, target.max_work_group),
        ("bytes of local memory", launch.code.local_bytes, max(target.local_memory, target.tensor_local_memory)),
        ("bytes of arguments", argument_bytes, target.max_argument_bytes),
    ):
        require(need <= limit, f"its kernel needs {need:,} {what}, and target {target.name!r} allows {limit:,}")
    return launch


def _advice(*, is_for_weights: bool) -> str:
    smaller = "" if is_for_weights else "a smaller --batch, --shape or --context, or for "
    return f"compile for {smaller}another device"


def check_buffers(plan: Plan[Body], *, target: Target, limit: int) -> Plan[Body]:
    for step in plan.steps:
        for buffer in (buffer for launch in step.launches for buffer in launch.buffers if buffer.nbytes > limit):
            raise CompileError(
                f"{plan.graph.describe(step.group.anchor or step.group.root)} needs a buffer of {buffer.nbytes:,} "
                f"bytes, and {target.name} allows {limit:,}: {_advice(is_for_weights=bool(buffer.constant))}"
            )
    return plan


def check_memory(placed: PlacedPlan[object], *, target: Target, weights: WeightFile) -> PlacedPlan[object]:
    """Only the plans that run take memory, so each is counted alone."""
    graph, stored = placed.plan.graph, sum(weights.segments)
    shared = {graph.state[name] for name in graph.in_place}  # Each of these inputs is in its output's buffer.
    tensors = sum(placed.arenas) + sum(state_bytes(graph, name) for name in graph.in_place)
    tensors += sum(node.type.bound.nbytes for name, node in graph.inputs.items() if name not in shared)
    tensors += sum(node.type.bound.nbytes for name, node in graph.outputs.items() if name not in graph.in_place)
    require(
        stored + tensors <= target.memory,
        f"the model needs {stored + tensors:,} bytes ({stored:,} for weights and {tensors:,} for tensors), and "
        f"{target.name} has {target.memory:,}: {_advice(is_for_weights=stored >= target.memory)}",
    )
    return placed
