"""Time compiled networks beside other runtimes on a CPU or a GPU, after checking their outputs."""

import sys
from argparse import ArgumentParser, Namespace

import pyopencl as cl
from rich.console import Console

from .arguments import add_device, add_timing, batches, chosen
from .compare import TOLERANCES, compare
from .contenders import Unavailable
from .networks import GROUPS, NETWORKS, default_batches
from .ours import Ours, describe
from .peers import PEERS, default_peers
from .report import TABLE_WIDTH, Report, one_line
from .timing import Schedule


def main() -> None:
    arguments = parse_arguments()
    ours = Ours(arguments.device, arguments.conv, arguments.precision, arguments.tune)
    device = ours.find_device()
    gpu = bool(device.type & cl.device_type.GPU)
    rivals = {name: PEERS[name](ours.precision) for name in arguments.peer or default_peers(gpu)}
    if len({peer.resident for peer in rivals.values()}) > 1:
        sys.exit("error: peers on a GPU keep their data there and those on a CPU do not, so they need separate runs")
    try:
        report = Report(describe(device), str(ours), {name: peer.describe() for name, peer in rivals.items()})
    except Unavailable as error:
        sys.exit(f"error: {error}; --peer onnxruntime compares with onnxruntime on the CPU instead")

    schedule = Schedule(arguments.rounds, arguments.seconds)
    progress = Console(stderr=True, highlight=False, style="dim", soft_wrap=True)
    progress.print(f"Timing on {report.device}", markup=False)
    for network in arguments.networks:
        sizes = arguments.batch or default_batches(network, gpu)
        for comparison in compare(network, sizes, ours, rivals, schedule):
            progress.print(one_line(comparison))
            report.comparisons.append(comparison)
            if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
                arguments.json.write_text(report.to_json())

    Console(width=TABLE_WIDTH).print("", report)
    if not all(comparison.right for comparison in report.comparisons):
        sys.exit(
            f"error: the outputs marked wrong differ from the reference by more than {TOLERANCES[ours.precision]:.0e}"
        )


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add_device(parser)
    add(
        "--networks",
        type=networks,
        default="five",
        metavar="A,B",
        help=f"any of {', '.join(NETWORKS)}, or the groups {', '.join(GROUPS)} (default: %(default)s)",
    )
    add("--batch", type=batches, metavar="N,M", help="default: each network's own, up to 16 on a CPU and 64 on a GPU")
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


def networks(text: str) -> list[str]:
    names = chosen(text, "network", [*NETWORKS, *GROUPS])
    return list(dict.fromkeys(member for name in names for member in GROUPS.get(name, [name])))


def peers(text: str) -> list[str]:
    return chosen(text, "peer", PEERS)


if __name__ == "__main__":
    main()
