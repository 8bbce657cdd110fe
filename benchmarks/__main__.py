"""Time compiled networks beside onnxruntime on a CPU, or beside cuDNN on a GPU, after checking their outputs."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import pyopencl as cl
from rich.console import Console

from .compare import TOLERANCES, compare
from .contenders import Unavailable
from .networks import DEFAULT_NETWORKS, NETWORKS
from .ours import Ours
from .peers import PEERS
from .report import Report, one_line
from .timing import Schedule


def main() -> None:
    arguments = parse_arguments()
    ours = Ours(arguments.device, arguments.conv, arguments.precision, arguments.tune)
    device = ours.find_device()
    default_peer, default_batches = (
        ("cudnn", [1, 16, 64]) if device.type & cl.device_type.GPU else ("onnxruntime", [1, 16])
    )
    peer = PEERS[arguments.peer or default_peer](ours.precision)
    try:
        report = Report(describe(device), str(ours), peer.describe())
    except Unavailable as error:
        sys.exit(f"error: {error}; --peer onnxruntime compares with the CPU instead")

    schedule = Schedule(arguments.rounds, arguments.seconds)
    progress = Console(stderr=True, highlight=False, style="dim")
    progress.print(f"Timing on {report.device}", markup=False)
    for network in arguments.networks:
        for comparison in compare(network, arguments.batch or default_batches, ours, peer, schedule):
            progress.print(one_line(comparison))
            report.comparisons.append(comparison)
            if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
                arguments.json.write_text(report.to_json())

    Console().print("", report)
    if report.mean_ratio() is None:
        sys.exit(
            f"error: the outputs marked wrong differ from the reference by more than {TOLERANCES[ours.precision]:.0e}"
        )


def describe(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.max_compute_units} compute units, driver {device.driver_version})"


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name (default: as for nncompile)")
    add("--networks", type=networks, default=DEFAULT_NETWORKS, metavar="A,B", help=f"any of {', '.join(NETWORKS)}")
    add("--batch", type=batches, metavar="N,M", help="default: 1,16 on a CPU and 1,16,64 on a GPU")
    add("--conv", choices=("auto", "direct", "gemm", "winograd"), default="auto", help="force a conv algorithm")
    add("--precision", choices=TOLERANCES, default="fp32", help="ours, and that of a peer on a GPU")
    add("--tune", action="store_true", help="compile with --tune")
    add("--peer", choices=PEERS, help="default: onnxruntime on a CPU and cudnn on a GPU")
    add("--rounds", type=positive, default=5, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=1.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"argument --json: there is no folder {arguments.json.parent}")
    return arguments


def networks(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in NETWORKS]:
        raise ArgumentTypeError(f"no network is called {', '.join(unknown)}; choose from {', '.join(NETWORKS)}")
    return names


def batches(text: str) -> list[int]:
    return sorted({positive(size) for size in text.split(",")})


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


if __name__ == "__main__":
    main()
