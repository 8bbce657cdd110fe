"""Check quantised models layer by layer, and time them: beside onnxruntime on a CPU, and our own fp16 on a GPU."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl
from rich.console import Console

from ..arguments import add_device, add_timing, batches, chosen, parse_with_models
from ..ours import Ours, describe
from ..peers.ort import OnnxRuntime
from ..report import TABLE_WIDTH
from ..timing import Schedule
from .compare import PEERS, compare
from .models import MODELS, Model
from .report import Report


def main() -> None:
    arguments = parse_arguments()
    logging.disable(logging.INFO)  # The quantisers would name every node.
    ours = Ours(arguments.device, tune=arguments.tune)
    device = ours.find_device()
    gpu = bool(device.type & cl.device_type.GPU)
    peer = arguments.peer or ("fp16" if gpu else "onnxruntime")
    able = [model for model in MODELS if model.takes_images or peer != "fp16"]
    if unable := [model.name for model in arguments.networks or () if model not in able]:
        sys.exit(f"error: only image networks are timed beside fp16; try --peer onnxruntime for {', '.join(unable)}")
    rival = f"{replace(ours, precision='fp16')}, on the float model" if peer == "fp16" else OnnxRuntime().describe()
    report = Report(describe(device), str(ours), peer, rival)

    sizes = arguments.batch or ([64, 128, 256] if gpu else [1, 16])
    schedule = Schedule(arguments.rounds, arguments.seconds)
    progress = Console(stderr=True, highlight=False, style="dim", soft_wrap=True)
    progress.print(f"Timing on {report.device}", markup=False)
    with nullcontext(arguments.models) if arguments.models else TemporaryDirectory() as store:
        for model in arguments.networks or able:
            for row in compare(model, Path(store), sizes, ours, peer, schedule):
                progress.print(report.one_line(row))
                report.rows.append(row)
                if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
                    arguments.json.write_text(report.to_json())

    Console(width=TABLE_WIDTH).print("", report)
    faults = (
        f"error: {row.model}: {row.layers.fault or f'an output is past its bound at {row.case}'}"
        for row in report.rows
        if row.ratio is None
    )
    if message := "\n".join(dict.fromkeys(faults)):
        sys.exit(message)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    add = parser.add_argument
    add_device(parser)
    names = ", ".join(model.name for model in MODELS)
    add("--networks", type=networks, metavar="A,B", help=f"any of {names}, or without its form for both (default: all)")
    add("--batch", type=batches, metavar="N,M", help="of images (default: 1,16 on a CPU and 64,128,256 on a GPU)")
    add("--peer", choices=PEERS, help="default: onnxruntime on a CPU, and fp16 on a GPU")
    add_timing(parser)
    return parse_with_models(parser)


def networks(text: str) -> list[Model]:
    names = chosen(text, "network", dict.fromkeys(name for model in MODELS for name in (model.network, model.name)))
    return [model for model in MODELS if model.network in names or model.name in names]


if __name__ == "__main__":
    main()
