"""What the cost models of all algorithms share. Their coefficients belong to the target."""

from math import inf

from ..ir import Precision
from ..ir.sizes import typical
from ..ir.types import ceil_div, round_up
from ..targets import Target
from .launch import Grid

FMAS_IN_FLIGHT = 8  # On a CPU, fewer independent sums leave it waiting.
SLOTS_FOR_PAIRS = 1.25  # A product of pairs of shorts needs an addition of its own.
WIDE = 512  # Work-items. One such work-group has a compute unit to itself, with 128 registers for each.
CHAIN_TABLE_BYTES = 30 << 10  # The local memory that a GPU's chain keeps for its table of links.
WARP = 32  # Work-items that run in step on an NVIDIA GPU.
INTEL_SUB_GROUP = 16  # The size that every Intel GPU offers.
_MOST_SEATS = 8


def section_for(section: str, precision: Precision) -> str:
    """Tensor cores have coefficients of their own for bytes, whose epilogue is a far larger part of the work."""
    return f"integer_{section}" if precision is Precision.INT8 else section


def seats_in_chain(work_group: int, local_bytes: int, registers: int, target: Target) -> int:
    """How many such work-groups fit side by side in one of a GPU's chain. Without PTX they would share a barrier."""
    width = wide_work_group(target)
    if target.is_cpu or not target.chain_groups or not 0 < work_group <= width or work_group % WARP:
        return 0
    if registers > target.coefficients["unit"].registers / WIDE or (work_group != width and not target.ptx):
        return 0
    wanted = max(min(target.chain_groups * target.work_group, width) // work_group, 1)
    room = target.usable_tensor_local_memory - min(CHAIN_TABLE_BYTES, target.tensor_local_memory // 4)
    return min(wanted, _MOST_SEATS, room // round_up(max(local_bytes, 1), 1024))


def is_brief(items: int, traffic: int, flops: int, target: Target) -> bool:
    """Whether a launch is small enough to gain from running inside a chain."""
    most = target.coefficients["chain"].rounds * target.chain_groups * target.work_group * target.compute_units
    least = max(weight_seconds(typical(traffic), target), 2 * typical(flops) / (target.tensor_gflops * 1e9 or inf))
    return 0 < typical(items) <= most and least <= launch_seconds(target)


def joins_chain(grid: Grid, local_bytes: int, registers: int, traffic: int, flops: int, target: Target) -> bool:
    """Whether such a launch both fits a GPU's chain and gains by it."""
    fits = seats_in_chain(grid.work_group, local_bytes, registers, target)
    return bool(fits) and is_brief(grid.items, traffic, flops, target)


def wide_work_group(target: Target) -> int:
    """For a kernel whose work-groups all repeat some work, and so had better be few. Chaining it needs PTX."""
    return WIDE if target.ptx and target.max_work_group >= WIDE else target.work_group


def launch_seconds(target: Target, is_chained: bool = False) -> float:
    return target.launch_us * 1e-6 * (target.coefficients["chain"].launch if is_chained else 1)


def weight_seconds(size: float, target: Target) -> float:
    """To read `size` bytes of weights. The other layers push them out of the cache between two runs."""
    return size / (target.bandwidth_gb * 1e9)


def activation_seconds(size: float, target: Target) -> float:
    """To move `size` bytes of activations. If they fit in the cache, the launch before left them there."""
    speedup = target.coefficients["memory"].cache_speedup if size <= target.shared_cache / 2 else 1
    return weight_seconds(size, target) / speedup


def fma_seconds(fmas: float, target: Target) -> float:
    return 2 * fmas / (target.gflops * 1e9)


def tile_slots(rows: int, vectors: int) -> float:
    """The time, in vector multiply-adds, of one step of a CPU's register tile."""
    return max(rows * vectors, rows + vectors, FMAS_IN_FLIGHT) + 0.5 * vectors + 0.5


def overlap(*seconds: float) -> float:
    """The time for activities that run together, imperfectly: a softened maximum."""
    return float(sum(part**3 for part in seconds) ** (1 / 3))


def resident_groups(threads: int, registers: float, share_of_local_memory: float, target: Target) -> int:
    """How many work-groups a GPU's compute unit holds at once."""
    unit = target.coefficients["unit"]
    by_memory = 1 / share_of_local_memory if share_of_local_memory else inf
    return max(1, int(min(unit.registers / (registers * threads), by_memory, unit.resident_groups)))


def resident_tensor_groups(threads: int, registers: float, local_bytes: int, target: Target) -> int:
    """For kernels on a matrix unit, which may have more local memory. Each work-group costs a kilobyte of it too."""
    return resident_groups(threads, registers, (local_bytes + 1024) / target.tensor_local_memory, target)


def lanes_per_unit(target: Target) -> float:
    return target.coefficients["unit"].lanes


def items_to_fill(target: Target, kind: str) -> int:
    """How many work-items of one kind of kernel keep a whole GPU busy."""
    return int(getattr(target.coefficients["items_to_fill_unit"], kind)) * target.compute_units


def cycle_seconds(cycles: float, target: Target) -> float:
    return fma_seconds(cycles * lanes_per_unit(target) * target.compute_units, target)


def queued_seconds(groups: int, resident: int, work: float, alone: float, target: Target) -> float:
    """For work-groups that each keep a unit busy for `work` cycles, and take `alone` cycles with their waits."""
    queued = ceil_div(groups, target.compute_units)
    return cycle_seconds(overlap(queued * work, ceil_div(queued, resident) * alone), target)
