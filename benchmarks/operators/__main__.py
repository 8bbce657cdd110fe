"""Time every ONNX operator beside onnxruntime on the CPU, and fail if any is wrong or more than 3 times slower."""

import json
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from statistics import geometric_mean

from ..arguments import add_device, add_timing, chosen
from ..ours import Ours, describe
from ..peers.ort import OnnxRuntime
from ..timing import Schedule
from .case import Case
from .cases import CASES
from .measure import Row, measure

MOST_SLOWDOWN = 3


def main() -> None:
    arguments = parse_arguments()
    if arguments.cpu_time:
        os.environ["POCL_MAX_PTHREAD_COUNT"] = "1"
    ours = Ours(arguments.device, tune=arguments.tune)
    setting = {"device": describe(ours.find_device()), "ours": str(ours), "peer": OnnxRuntime().describe()}
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    schedule = Schedule(arguments.rounds, arguments.seconds, clock)
    rows: list[Row] = []
    for case in arguments.operators:
        rows.append(measure(case, ours, schedule, threads=int(arguments.cpu_time)))
        print(f"{len(rows):3}/{len(arguments.operators)} {line(rows[-1])}", file=sys.stderr)
        if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
            results = [{"case": row.case, "fault": row.fault} if row.fault else asdict(row) for row in rows]
            arguments.json.write_text(json.dumps(setting | {"rows": results}, indent=1))

    print(*setting.values(), "", "  slower   ours ms   peer ms  case", sep="\n")
    print(*map(line, sorted(rows, key=lambda row: -row.slowdown)), sep="\n")
    if ratios := [row.slowdown for row in rows if not row.fault]:
        print(f"{geometric_mean(ratios):7.2f}x  in the geometric mean of {len(ratios)}")
    if failed := sum(row.slowdown > MOST_SLOWDOWN for row in rows):
        sys.exit(f"error: {failed} of {len(rows)} cases are wrong, or more than {MOST_SLOWDOWN} times slower")


def line(row: Row) -> str:
    if row.fault:
        return f"{'failed':>8}{'':20}  {row.case}: {row.fault}"
    return f"{row.slowdown:7.2f}x{row.ours_ms:10.3f}{row.peer_ms:10.3f}  {row.case}"


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add_device(parser)
    add("--operators", type=cases_of, default=CASES, metavar="A,B", help="by their names in ONNX (default: all)")
    add("--cpu-time", action="store_true", help="for a busy machine: give each side one thread, and count its CPU time")
    add_timing(parser)
    parser.set_defaults(rounds=3, seconds=0.045)
    return parser.parse_args()


def cases_of(text: str) -> list[Case]:
    names = chosen(text, "operator", sorted({case.operator for case in CASES}))
    return [case for case in CASES if case.operator in names]


if __name__ == "__main__":
    main()
