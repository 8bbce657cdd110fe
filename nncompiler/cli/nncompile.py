"""The nncompile command."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import pyopencl as cl
from rich.filesize import decimal

from ..compiler import compile_model
from ..options import CONV_ALGORITHMS, EMITS, PRECISIONS, Options
from ..runtime import devices
from ..targets import shipped_targets
from ..version import __version__
from .common import console, named_shape, named_sizes, run, size_list, table
from .summary import print_summary


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nncompile", description="Compile a neural network to OpenCL kernels and a runner.", allow_abbrev=False
    )
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", type=Path, help="an ONNX file, or a folder written by --emit ir")
    add("-o", "--output", metavar="DIR", type=Path, help="the folder to write")
    add("--fuse", action=argparse.BooleanOptionalAction, default=True, help="merge layers into fewer kernels (default)")
    add("--batch", metavar="1,16", type=size_list, default=(), help="the batch sizes that get a plan")
    add("--shape", metavar="x=1x3x224x224", type=named_shape, action="append", default=[], help="set an input's shape")
    add("--dim", metavar="seq=32,128", type=named_sizes, action="append", default=[], help="set a named dimension")
    add("--precision", choices=PRECISIONS, default="fp32", help="the arithmetic (default: fp32)")
    add("--conv", choices=CONV_ALGORITHMS, default="auto", help="force a convolution algorithm wherever it is legal")
    add("--tune", action="store_true", help="time the most promising kernels on the device, and keep the winners")
    add("--target", default="auto", help="auto (the chosen device), a name from --list-targets, or a JSON file")
    add("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", metavar="FILE", type=Path, help="the weights, if not beside the model")
    weights.add_argument("--random-weights", action="store_true", help="make weights up, to profile a description")
    add("--name", default="model", help="the prefix of the C runner's files and symbols (default: model)")
    add("--outputs", metavar="A,B", type=lambda text: text.split(","), help="compute these tensors instead")
    add("--emit", choices=EMITS, default="bundle", help="what to write (default: bundle)")
    add("--check", action="store_true", help="run the bundle against the IR interpreter")
    add("--list-devices", action="store_true", help="list the OpenCL devices, and exit")
    add("--list-targets", action="store_true", help="list the built-in targets, and exit")
    add("--version", action="version", version=f"nncompiler {__version__}")
    return parser


def _list_devices(spec: str | None) -> None:
    chosen = devices.select_device(spec)
    listing = table("Device", "Kind", "Name", "Platform", ">Memory", "Chosen")
    for indices, device in devices.list_devices().items():
        kind = "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"
        names = device.name.strip(), device.platform.name.strip()
        listing.add_row(indices, kind, *names, decimal(device.global_mem_size), "yes" if device == chosen else "")
    console().print(listing, soft_wrap=False)


def _list_targets() -> None:
    listing = table("Target", "Description")
    for name, target in shipped_targets().items():
        listing.add_row(name, target.description)
    console().print(listing, soft_wrap=False)


def _compile(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    flags = {name: getattr(arguments, name) for name in Options.__dataclass_fields__}
    flags.update(shape=dict(arguments.shape), dim=dict(arguments.dim))
    options = Options(**flags)
    with console(stderr=True).status("Compiling"):
        outcome = compile_model(arguments.model, arguments.output, options)
    print_summary(outcome, arguments.output, time.perf_counter() - started)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.list_devices:
        return run(parser.prog, lambda: _list_devices(arguments.device))
    if arguments.list_targets:
        return run(parser.prog, _list_targets)
    if arguments.model is None or arguments.output is None:
        parser.error("give a MODEL and -o DIR")
    return run(parser.prog, lambda: _compile(arguments))


if __name__ == "__main__":
    sys.exit(main())
