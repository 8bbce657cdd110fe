"""The nnrun command."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from math import inf
from pathlib import Path

from PIL import ImageColor
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn

from ..ir import Array
from ..runtime import model as runner
from .common import CommandError, console, printable, require_writable, run, say, say_device, sole_progress
from .flags import Parser, add_normalisation, positive
from .running import outputs
from .running.batching import run_all
from .running.images import Preprocessing
from .running.inputs import find_runs
from .running.labels import read_labels
from .running.layout import Layout
from .text import generation

_DEFAULT_TOP = 5
_TEXT_FLAGS = ("max_tokens", "temperature", "top_k", "top_p")
_ARRAY_FLAGS = ("output", "top", "labels", *(flag.name for flag in fields(Preprocessing)))


def _resize(text: str) -> str | int:
    try:
        return text if text in ("crop", "stretch") else positive(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected crop, stretch or a length such as 256, not {text!r}") from None


def _colour(text: str) -> str:
    try:
        ImageColor.getrgb(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a colour such as black or #808080, not {text!r}") from None
    return text


def _seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20 and int(text) < 1 << 64):
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**64, not {text!r}")
    return int(text)


def _number(kind: type[float], most: float, expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 <= (value := kind(text)) <= most:
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


def _parser() -> Parser:
    parser = Parser(
        "nnrun",
        "Run a bundle on arrays and images, or a language model on text.",
        "%(prog)s BUNDLE INPUT... [options]\n       %(prog)s BUNDLE --prompt TEXT | --chat [options]",
    )
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", type=Path, help="a folder that nncompile wrote")
    add("inputs", metavar="INPUT", type=Path, nargs="*", help="a .npy, .npz or image file, or a folder of them")
    add("-o", "--output", metavar="OUT.npz", type=Path, help="save the outputs")
    add("--top", metavar="K", type=positive, help="print the K best classes of the first output")
    add("--labels", metavar="FILE", type=Path, help=f"class names, as lines or JSON (implies --top {_DEFAULT_TOP})")
    add("--seed", metavar="N", type=_seed, help="seed the model's random operators (default: 0), or the sampling")
    text = parser.add_argument_group("language models")
    add = text.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="continue this text")
    add("--chat", action="store_true", help="reply to each line of standard input")
    add = text.add_argument
    add("--max-tokens", metavar="N", type=positive, help="stop a text or a reply here (default: at an end token)")
    heat, count = _number(float, sys.float_info.max, "a number of at least 0"), _number(int, inf, "a whole number")
    share = _number(float, 1, "a number from 0 to 1")
    add("--temperature", metavar="T", type=heat, help="sample, in place of taking the best token (default: 0)")
    add("--top-k", metavar="K", type=count, help="sample among the K best tokens (default: 0, for all)")
    add("--top-p", metavar="P", type=share, help="sample among the best tokens that add up to this probability")
    images = parser.add_argument_group("images")
    add = images.add_argument
    add("--resize", metavar="HOW", type=_resize, help="crop (default), stretch, or a shorter side to crop from")
    add("--background", metavar="COLOUR", type=_colour, help="what shows through transparent parts (default: white)")
    add("--bgr", action="store_true", help="order the channels blue, green, red")
    add_normalisation(images)
    return parser


def _given(arguments: argparse.Namespace, *flags: str) -> dict[str, object]:
    return {flag: value for flag in flags if (value := getattr(arguments, flag)) is not None and value is not False}


def _check_usage(parser: Parser, arguments: argparse.Namespace) -> None:
    is_text = bool(_given(arguments, "prompt", "chat"))
    if is_text == bool(arguments.inputs):
        parser.error("give either an INPUT, or --prompt or --chat")
    for flag in _given(arguments, *(_ARRAY_FLAGS if is_text else _TEXT_FLAGS)):
        reason = "does not go with" if is_text else "needs"
        parser.error(f"--{flag.replace('_', '-')} {reason} --prompt or --chat")


def _run(arguments: argparse.Namespace) -> None:
    if arguments.bundle.is_file():
        raise CommandError(f"{str(arguments.bundle)!r} is a file, not a bundle: compile it first, with nncompile")
    if arguments.inputs:
        _run_files(arguments)
    else:
        _run_text(arguments)


def _run_text(arguments: argparse.Namespace) -> None:
    if not arguments.temperature and (idle := _given(arguments, "top_k", "top_p", "seed")):
        say(f"Warning: --{min(idle).replace('_', '-')} has no effect without a --temperature above 0", stderr=True)
    settings = {"max_tokens": None} | _given(arguments, *_TEXT_FLAGS, "seed")
    if arguments.chat:
        generation.chat(arguments.bundle, arguments.device, settings)
    else:
        generation.continue_prompt(arguments.bundle, arguments.device, arguments.prompt, settings)


def _run_files(arguments: argparse.Namespace) -> None:
    labels = read_labels(arguments.labels) if arguments.labels else None
    require_writable(arguments.output)
    model = runner.Model(arguments.device, bundle=arguments.bundle)
    layout = Layout.of(arguments.bundle)
    runs = find_runs(arguments.inputs, layout.specs)
    given = {flag.name: value for flag in fields(Preprocessing) if (value := getattr(arguments, flag.name))}
    if given and not any(each.has_images for each in runs):
        raise CommandError(f"--{next(iter(given))} applies only to images: arrays go to the model as they are")
    if arguments.seed is not None and not layout.is_random:
        raise CommandError("--seed applies only to a model with random operators, and this one has none")
    say_device(model.queue.device.name, model.form)
    if layout.has_state and len(runs) > 1:
        say("The model's state is carried from each run to the next.", stderr=True)

    def report(name: str, result: Mapping[str, Array]) -> Iterable[str]:
        if arguments.top or labels:
            first = model.outputs[0].name
            return outputs.rank(name, first, result[first], arguments.top or _DEFAULT_TOP, labels)
        return () if arguments.output else outputs.describe(name, result)

    results, started, preprocessing = [], time.perf_counter(), Preprocessing(**given)
    loaded = ((each, each.read(layout.specs, preprocessing)) for each in runs)
    with _progress() as progress, sole_progress():
        task = progress.add_task("Running", total=len(runs))
        for each, result in run_all(model, loaded, layout.largest_batch, arguments.seed or 0):
            for line in report(each.name, result):
                print(printable(line))
            if arguments.output:
                results.append(result)
            progress.advance(task)
    if arguments.output:
        outputs.save(arguments.output, results)
        say(f"Wrote {arguments.output} from {len(runs)} run(s) in {time.perf_counter() - started:.1f} s", stderr=True)


def _progress() -> Progress:
    """Lines for a terminal appear above the bar. Lines for a file or a pipe must not be drawn into its stream."""
    return Progress(
        SpinnerColumn(),
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    _check_usage(parser, arguments)
    return run(parser.prog, lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
