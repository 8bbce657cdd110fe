"""Time compiled networks beside other runtimes on a CPU or a GPU, after checking their outputs."""

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from math import ceil

import pyopencl as cl
from rich.console import Console

from .arguments import add_device, add_timing, chosen
from .cells import add_cells, chosen_cells, starting_order
from .compare import TOLERANCES, prepare
from .contenders import Peer, Unavailable
from .ours import Ours, describe
from .peers import PEERS, default_peers
from .report import TABLE_WIDTH, Report, one_line
from .timing import Schedule
from .workers import in_workers, stop_on_termination

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


def main() -> None:
    arguments = parse_arguments()
    ours = Ours(arguments.device, arguments.conv, arguments.precision, arguments.tune)
    device = ours.find_device()
    gpu = bool(device.type & cl.device_type.GPU)
    rivals = {name: PEERS[name](ours.precision) for name in arguments.peer or default_peers(gpu)}
    if len({peer.resident for peer in rivals.values()}) > 1:
        sys.exit("error: peers on a GPU keep their data there and those on a CPU do not, so they need separate runs")
    try:
        peers = {name: peer.describe() for name, peer in rivals.items()}
    except Unavailable as error:
        sys.exit(f"error: {error}; --peer onnxruntime compares with onnxruntime on the CPU instead")

    report = Report(describe(device), str(ours), peers, chosen_cells(arguments, gpu))
    fill(report, ours, rivals, arguments)
    Console(width=TABLE_WIDTH).print("", report)
    if not all(comparison.right for comparison in report.comparisons):
        sys.exit(
            f"error: the outputs marked wrong differ from the reference by more than {TOLERANCES[ours.precision]:.0e}"
        )
    if report.missing:
        sys.exit(f"error: no result for {len(report.missing)} of {len(report.cells)} cells")


def fill(report: Report, ours: Ours, rivals: Mapping[str, Peer], arguments: Namespace) -> None:
    crowded = arguments.jobs > 1
    if crowded:  # Otherwise every cell would start a builder on every core.
        os.environ.setdefault("NNCOMPILER_BUILD_PROCESSES", str(ceil(2 * (os.cpu_count() or 1) / arguments.jobs)))
    if crowded and all(peer.resident for peer in rivals.values()):  # Then no thread of the host's is timed.
        os.environ |= dict.fromkeys(THREAD_COUNTS, "1")
    schedule, cells = Schedule(arguments.rounds, arguments.seconds), starting_order(report.cells, arguments.jobs)
    tasks = {cell: partial(prepare, cell, ours, rivals, schedule, 1 if crowded else 0) for cell in cells}
    progress, start = Console(stderr=True, highlight=False, style="dim", soft_wrap=True), time.monotonic()
    progress.print(f"Timing on {report.device}", markup=False)
    with stop_on_termination(), closing(in_workers(tasks, arguments.jobs, arguments.limit)) as results:
        for cell, result in results:
            report.results[cell] = result
            progress.print(f"{time.monotonic() - start:4.0f} s  {cell}: {one_line(result)}")
            if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
                arguments.json.write_text(report.to_json())


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add_device(parser)
    add_cells(parser)
    add("--conv", choices=("auto", "direct", "gemm", "winograd"), default="auto", help="force a conv algorithm")
    add("--precision", choices=TOLERANCES, default="fp32", help="ours, and that of a peer on a GPU")
    add(
        "--peer",
        type=peers,
        metavar="A,B",
        help=f"any of {', '.join(PEERS)} (default: cudnn on a GPU; onnxruntime, and openvino if installed, on a CPU)",
    )
    add_timing(parser)
    return parser.parse_args()


def peers(text: str) -> list[str]:
    return chosen(text, "peer", PEERS)


if __name__ == "__main__":
    main()
