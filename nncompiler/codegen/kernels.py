"""Frame bodies as whole kernels: each alone, or many as the links of a chain."""

from functools import cache

from ..schedule.chains import Chain
from ..schedule.launch import Body, Template
from ..schedule.plan import Call, PlacedPlan, Repeat
from ..targets import Target
from .bodies import print_body
from .environment import render
from .opencl import Printer

KERNEL_NAME = "KERNEL_NAME"  # Stands in the source until equal kernels have been merged and numbered.


def print_kernels(placed: PlacedPlan[Body | Chain | Template], *, target: Target) -> PlacedPlan[str]:
    frame = cache(print_kernel)

    def printed(call: Call[Body | Chain | Template] | Repeat[Body | Chain | Template]) -> Call[str] | Repeat[str]:
        if isinstance(call, Repeat):
            return Repeat(call.scope, [*map(printed, call.calls)])
        launch, code = call.launch, call.launch.code
        if isinstance(code, Template):
            launch = body = print_body(launch.with_code(code), target)
            code = body.code
        group = launch.grid.work_group
        source = _print_chain(code, group, target) if isinstance(code, Chain) else frame(code, group)
        return call.with_launch(launch.with_code(source), [*map(printed, call.links)])

    calls = [*map(printed, placed.calls)]
    return PlacedPlan(placed.plan, calls, placed.arenas, placed.places, placed.peak_bytes, placed.zeroed)


def print_kernel(body: Body, work_group: int) -> str:
    return _indent(render("common/kernel", name=KERNEL_NAME, body=body, work_group=work_group))


def _print_chain(chain: Chain, work_group: int, target: Target) -> str:
    """Memories are named by their places among its arguments, so that chains over different ones share a kernel."""
    names = {memory: f"{memory[0]}{place}" for place, memory in enumerate(chain.memories)}
    source = render(
        "chain/cpu" if target.is_cpu else "chain/gpu",
        name=KERNEL_NAME,
        target=target,
        work_group=work_group,
        seats=chain.seats,
        bodies=list(chain.bodies),
        methods=[f"{launch.stem.replace('_', ' ')}, {launch.how}" for launch in chain.bodies.values()],
        sources=chain.sources,
        links=chain.table,
        is_stored=chain.is_stored,
        sizes=list(map(Printer().inline, chain.sizes)),
        trips=chain.trips and Printer().inline(chain.trips),
        scalars=chain.scalars,
        tickets=Printer().inline(chain.sizes[0]) if chain.sizes else chain.tickets,
        memories=list(names.values()),
        weights=chain.prefetched and names[chain.prefetched],
        pool_bytes=max(16, *(own.places * own.local_bytes for own in chain.seats.values())),
        counter_gap=chain.counter_gap,
    )
    return _indent(source)


def _indent(source: str) -> str:
    """Indent by nesting, so that neither templates nor the printer have to."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        depth -= line[0] in "})"
        lines.append("    " * depth + line)
        depth += line[-1] in "{("
    return "\n".join(lines) + "\n"
