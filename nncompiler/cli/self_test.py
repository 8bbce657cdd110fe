"""nnprofile --self-test: a line for each step, and the report in a file."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from ..driver.options import Options
from ..profiling.self_test.report import Report, Step
from .common import CommandError, require_writable, say, working, writing

DEFAULT_FILE = Path("nncompiler-self-test.json")
_NAME_WIDTH = 36


def self_test(path: Path, options: Options, seconds: float) -> None:
    """A file is rewritten before each step, so that it tells what was running even if the whole machine stops."""
    require_writable(path)
    report, is_stream = Report(), path.exists() and not path.is_file()
    try:
        with closing(report.fill(options.target, options.device, seconds)) as steps, ExitStack() as spinner:
            for step in steps:
                if step.status == "unfinished":
                    if not is_stream:
                        _write(report, path)
                    spinner.enter_context(working(f"{report.steps.index(step) + 1}: {step.name}"))
                else:
                    spinner.close()
                    _show(step)
    finally:
        _write(report, path)
        counts = Counter(step.status for step in report.steps)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        say("", f"{tally}. The report is in {str(path)!r}.")
    if not report.has_passed:
        raise CommandError("the self-test did not pass: attach its report to a bug report")


def _write(report: Report, path: Path) -> None:
    with writing(path) as file:
        file.write(json.dumps(report.to_json(), indent=1).encode() + b"\n")


def _show(step: Step) -> None:
    is_good = step.status == "passed"
    detail = _findings(step) if is_good else step.message.partition("\n")[0]
    say(f"{step.status:8}{step.name:{_NAME_WIDTH}} {detail}", style=None if is_good else "bold red")
    for note in step.notes:
        say(f"{'':8}{note}")


def _findings(step: Step) -> str:
    found = step.result
    match step.name:
        case "device":
            return f"{found['name']} ({found['platform']['name']}, driver {found['driver_version']})"
        case "target":
            return f"{found['name']}, rated at {found['gflops']:,.0f} GFLOP/s"
        case "peaks":
            return f"{found['fp32'] / 1e9:,.0f} GFLOP/s in fp32, {found['read_bandwidth'] / 1e9:,.1f} GB/s"
    timing = found["timings"][-1]
    seconds, flops = timing["seconds"]["device"]["median"], sum(kernel["flops"] for kernel in timing["kernels"])
    rate = f", {flops / seconds / 1e9:,.0f} GFLOP/s" if flops else ""
    return f"error {found['error']:.1e}, {1000 * seconds:.3f} ms{rate}"
