"""The flags that several commands take, and the grammar of their values."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from math import isfinite
from pathlib import Path
from typing import Any, NoReturn

from ..driver.options import CONV_ALGORITHMS, PRECISIONS, QUANTIZATIONS, Options
from ..driver.version import __version__
from ..ir import CompileError
from .common import printable


class Parser(argparse.ArgumentParser):
    """Flags cannot be abbreviated, so that adding one never breaks a script."""

    def __init__(self, program: str, description: str, usage: str) -> None:
        super().__init__(prog=program, description=description, usage=usage, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"nncompiler {__version__}")
        self.add_argument("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _ByName(argparse.Action):
    """Gathers the (name, value) pairs of a repeated flag into a dict."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        (name, value), gathered = values, getattr(namespace, self.dest) or {}
        if gathered.get(name, value) != value:
            raise argparse.ArgumentError(self, f"{name!r} is given twice, with different values")
        setattr(namespace, self.dest, {**gathered, name: value})


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def size_list(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(positive, text.split(",")))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 1,16,64, not {text!r}") from None


def number_list(text: str) -> tuple[float, ...]:
    """Each number may be written as a quotient, as scales usually are."""

    def number(item: str) -> float:
        dividend, slash, divisor = item.partition("/")
        return float(dividend) / float(divisor if slash else 1)

    try:
        if all(map(isfinite, values := tuple(map(number, text.split(","))))):
            return values
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"expected numbers such as 124,116,104 or 1/255, not {text!r}")


def _range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]+)\.\.([0-9]+)(?::([0-9]+))?\s*", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a range such as 0..512 or 32..1024:32, not {text!r}")
    low, high, step = map(int, match.groups("1"))
    if low > high:
        raise argparse.ArgumentTypeError(f"the range {text} is reversed: write {high}..{low}")
    if not step:
        raise argparse.ArgumentTypeError(f"the step of {text} must be at least 1")
    if beyond := (high - low) % step:
        ends = f"{high - beyond} or {high - beyond + step}"
        raise argparse.ArgumentTypeError(f"the steps of {text} do not reach {high}: end it at {ends}")
    return range(low, high + 1, step)


def sizes_or_range(text: str) -> Sequence[int]:
    return _range(text) if ".." in text else size_list(text)


def _named_shape(text: str) -> tuple[str, tuple[int | range, ...]]:
    name, _, shape = text.rpartition("=")
    extents = re.split("[x,]", shape) if shape else []
    if not name or not all(".." in extent or re.fullmatch("[0-9]+", extent) for extent in extents):
        raise argparse.ArgumentTypeError(f"expected NAME=SHAPE such as x=1x3x224x224 or x=1x1..512, not {text!r}")
    return name, tuple(_range(extent) if ".." in extent else int(extent) for extent in extents)


def _named_sizes(text: str) -> tuple[str, Sequence[int]]:
    name, _, values = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZES such as seq=32,128 or seq=1..512, not {text!r}")
    return name, sizes_or_range(values)


def _named_value(text: str) -> tuple[str, object]:
    """A file, a number, or a list of numbers, whose outer brackets may be left out."""

    def as_json(word: re.Match[str]) -> str:
        if word[0].lower() in ("true", "false"):
            return word[0].lower()
        return json.dumps(int(word[0]) if re.fullmatch("[-+]?[0-9]+", word[0]) else float(word[0]))

    is_file = text.lower().endswith(".npy")
    name, _, value = text.partition("=") if is_file else text.rpartition("=")
    if name and value.strip():
        with suppress(ValueError, RecursionError):
            items = [Path(value)] if is_file else json.loads("[{}]".format(re.sub(r"[^\[\],\s]+", as_json, value)))
            return name, items[0] if len(items) == 1 else items
    raise argparse.ArgumentTypeError(f"expected NAME=VALUE such as sr=16000, scales=0,1,0 or x=FILE.npy, not {text!r}")


def _fed_input(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not (output and input):
        raise argparse.ArgumentTypeError(f"expected OUTPUT=INPUT such as 'present.*=past.*', not {text!r}")
    return output, input


def _named_axis(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)=(-?[0-9]+)", text, re.DOTALL)
    return (match[1], int(match[2])) if match else (text, None)


def add_normalisation(group: "argparse._ActionsContainer") -> None:
    add = group.add_argument
    add("--mean", metavar="M,...", type=number_list, help="subtract this from each byte: one value, or one a channel")
    add("--scale", metavar="S,...", type=number_list, help="then multiply by this, such as 1/255")


def add_model_flags(parser: Parser) -> None:
    """The flags that decide what is compiled, and how. Each is None unless it is given."""
    model = parser.add_argument_group("the model")
    add = model.add_argument
    add(
        "--shape",
        metavar="x=1x3x224x224",
        type=_named_shape,
        action=_ByName,
        help="set an input's shape; an extent may be a range",
    )
    add("--dim", metavar="seq=1..512", type=_named_sizes, action=_ByName, help="a named dimension's range, or sizes")
    add("--bound", metavar="N", type=positive, help="the most for an extent or a trip count that depends on data")
    add("--context", metavar="N", type=positive, help="the most tokens that a language model holds (default: 4096)")
    add("--set", metavar="sr=16000", type=_named_value, action=_ByName, dest="constants", help="fix an input's value")
    add("--state", metavar="OUT=IN", type=_fed_input, action=_ByName, help="feed an output to the next call; * matches")
    add("--outputs", metavar="A,B", type=lambda text: text.split(","), help="compute these tensors instead")
    add = model.add_mutually_exclusive_group().add_argument
    add("--weights", metavar="FILE", type=Path, help="the weights, if not beside the model")
    add("--random-weights", action="store_true", default=None, help="make weights up, to profile a description")

    ends = parser.add_argument_group("work to fold into the bundle")
    add = ends.add_argument
    add("--image", metavar="INPUT", action="append", help="take this input as uint8 images, channels last")
    add_normalisation(ends)
    add("--argmax", metavar="OUTPUT[=AXIS]", type=_named_axis, action=_ByName, help="give this output's best class")

    add = parser.add_argument_group("the kernels").add_argument
    add("--fuse", action=argparse.BooleanOptionalAction, help="merge layers into fewer kernels (the default)")
    add("--precision", choices=PRECISIONS, help="the arithmetic (default: fp32; halves for a language model)")
    add("--quantize", choices=QUANTIZATIONS, help="store large float weights in blocks of 8 or 4 bits")
    add("--conv", choices=CONV_ALGORITHMS, help="force a convolution algorithm wherever it is legal")
    add("--tune", action="store_true", default=None, help="search for a faster bundle by timing it on the device")
    add("--target", help="auto (the chosen device), a name from --list-targets, or a JSON file; then any ,FIELD=VALUE")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of Options that the user has set."""
    values = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    return {name: value for name, value in values.items() if value is not None}


def parse_options(parser: Parser, arguments: argparse.Namespace) -> Options:
    """Flags that contradict one another are wrong usage, whatever the model."""
    try:
        return Options(**given_options(arguments))
    except CompileError as error:
        parser.error(str(error))
