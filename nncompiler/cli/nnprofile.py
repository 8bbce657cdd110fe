"""The nnprofile command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from pathlib import Path

import pyopencl as cl

from ..driver.options import Options
from ..ir import Precision
from ..profiling import sweep
from ..profiling.language import measure_speeds
from ..profiling.measure import measure
from ..profiling.peaks import measure_peaks
from ..profiling.points import Request
from ..profiling.results import Batch, Device, Peaks, Profile, Speeds, Work
from ..profiling.startup import measure_with_startup
from ..profiling.subjects import Subject, is_bundle
from ..runtime import devices
from .common import print_table, require_writable, run, say, working, writing
from .flags import Parser, add_model_flags, given_options, parse_options, size_list
from .report import sheets
from .report.page import render_page
from .self_test import DEFAULT_FILE, self_test

_KERNEL_FLAGS = {"batch", "device", "precision", "conv", "tune", "target"}  # Those that the sweep follows.
_SELF_TEST_FLAGS = {"device", "target"}
_POINT_FLAGS = {"batch", "device", "dim", "shape"}  # Those that choose among the shapes of a bundle.


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a time such as 0.5, not {text!r}")


def _parser() -> Parser:
    parser = Parser(
        "nnprofile",
        "Measure what a model costs on a device, and what the device could do at best.",
        "%(prog)s MODEL_OR_BUNDLE [options]\n       %(prog)s --peak [options]\n       %(prog)s --self-test [options]",
    )
    add = parser.add_argument
    add("model", metavar="MODEL_OR_BUNDLE", nargs="?", type=Path, help="a model to compile, or a compiled bundle")
    add("--batch", metavar="1,16", type=size_list, help="the batch sizes (default: 1,2,4 to 64, or a bundle's own)")
    add("--layers", action="store_true", help="time each kernel, against the peak that bounds it")
    add("--peak", action="store_true", help="measure the device's peaks, and typical layers against them")
    add("--self-test", action="store_true", help=f"check and time built-in networks, and write {DEFAULT_FILE}")
    add("--json", metavar="FILE", type=Path, help="write the figures for a script")
    add("--html", metavar="FILE", type=Path, help="write one page with tables and charts")
    add("--seconds", metavar="S", type=_seconds, default=1.5, help="time each batch size for this long (default: 1.5)")
    add("--no-startup", dest="startup", action="store_false", help="skip start-up times, which rebuild every kernel")
    add_model_flags(parser)
    return parser


def _check_usage(parser: Parser, arguments: argparse.Namespace) -> None:
    """A flag that could have no effect is refused, so that no figure is taken for what it is not."""
    if arguments.self_test:
        if arguments.model:
            parser.error("--self-test has networks of its own, and takes no model")
        flags = {"layers": arguments.layers, "peak": arguments.peak, "html": arguments.html}
        flags["no-startup"] = not arguments.startup
        idle = {*given_options(arguments), *filter(flags.get, flags)} - _SELF_TEST_FLAGS
        reason = "does not apply to --self-test"
    elif arguments.model is None:
        if arguments.layers or not arguments.peak:
            parser.error("give a MODEL_OR_BUNDLE, or --peak or --self-test alone")
        idle, reason = given_options(arguments).keys() - _KERNEL_FLAGS, "needs a model"
    elif is_bundle(arguments.model):
        idle, reason = given_options(arguments).keys() - _POINT_FLAGS, "cannot change a compiled bundle"
    else:
        return
    if idle:
        parser.error(f"--{min(idle).replace('_', '-').replace('constants', 'set')} {reason}")


def _open_subject(path: Path, options: Options, files: ExitStack) -> Subject:
    with working("Reading", is_shown=not options.tune):
        if is_bundle(path):
            return Subject.of_bundle(path, Request.of(options), options.device)
        return files.enter_context(Subject.of_model(path, options))


def _measure_batches(subject: Subject, arguments: argparse.Namespace, options: Options) -> list[Batch]:
    batches = []
    for number, closed in enumerate(subject.cases, 1):
        with working(f"Measuring {number} of {len(subject.cases)}", is_shown=not options.tune), closed as case:
            request = case, options.device, arguments.seconds, bool(arguments.layers or arguments.html)
            batches.append(measure_with_startup(*request) if arguments.startup else measure(*request)[0])
    return batches


def _measure_speeds(subject: Subject, device: str | None, seconds: float) -> Speeds | None:
    with working("Generating", is_shown=bool(subject.language_model)):
        return measure_speeds(subject.language_model, device, seconds) if subject.language_model else None


def _sweep(device: cl.Device, peaks: Peaks, options: Options, seconds: float) -> list[Work]:
    found, problems = [], sweep.problems(options.batch, peaks, options.precision or Precision.FP32)
    for number, problem in enumerate(problems, 1):
        with working(f"Measuring {number} of {len(problems)}: {problem.name}", is_shown=not options.tune):
            found.append(sweep.solve(problem, device, options, seconds))
    return found


def _show(title: str, sheet: sheets.Sheet) -> None:
    say("", title, style="bold")
    print_table(sheet.columns, sheet.rows)
    for note in sheet.notes:
        say(note)


def _profile(arguments: argparse.Namespace, options: Options) -> None:
    require_writable(arguments.json)
    require_writable(arguments.html)
    device, brief = devices.select_device(options.device), arguments.seconds / 6
    named = Device(device.name.strip(), device.platform.name.strip(), device.driver_version.strip())
    say(f"Device: {named.name} ({named.platform}, driver {named.driver})")
    profile = Profile(named, options.precision or Precision.FP32)

    if arguments.model:
        with ExitStack() as files:
            subject = _open_subject(arguments.model, options, files)
            batches = _measure_batches(subject, arguments, options)
            speeds = _measure_speeds(subject, options.device, arguments.seconds)
        name = Path(os.path.abspath(arguments.model)).name
        profile = Profile(named, subject.precision, name, batches, speeds=speeds)
        sheet = replace(sheets.batch_sheet(profile), notes=[subject.remark] if subject.remark else [])
        _show(f"{name}, {profile.precision}", sheet)
    if arguments.layers or arguments.html or arguments.peak or profile.speeds:
        with working("Measuring the device's peaks"):
            peaks = measure_peaks(device, brief)
        profile = replace(profile, peaks=peaks)
        if profile.speeds:
            _show("Generating", sheets.speed_sheet(profile.speeds, profile))
        if arguments.layers or arguments.peak:
            _show("The device at its best", sheets.peak_sheet(peaks))
        for batch in profile.batches if arguments.layers else ():
            _show(f"Kernels for {sheets.shapes_of(batch)}", sheets.kernel_sheet(batch, profile))
        if arguments.peak:
            profile = replace(
                profile, sweep=_sweep(device, peaks, replace(options, precision=profile.precision), brief)
            )
            _show(f"Typical layers, {profile.precision}", sheets.sweep_sheet(profile))

    if arguments.json:
        with writing(arguments.json) as file:
            file.write(json.dumps(profile.to_json(), indent=1).encode() + b"\n")
    if arguments.html:
        with writing(arguments.html) as file:
            file.write(render_page(profile).encode())


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    _check_usage(parser, arguments)
    options = parse_options(parser, arguments)
    if arguments.self_test:
        return run(parser.prog, lambda: self_test(arguments.json or DEFAULT_FILE, options, arguments.seconds / 6))
    return run(parser.prog, lambda: _profile(arguments, options))


if __name__ == "__main__":
    sys.exit(main())
