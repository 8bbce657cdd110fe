"""Compile and check language models, and time a prompt and the steps after it: alone, or beside llama.cpp."""

import shutil
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl
from rich.console import Console

import nncompiler

from ..arguments import add_device, new_file, parse_with_models, positive
from ..compare import TOLERANCES
from ..ours import Ours, describe
from ..report import TABLE_WIDTH
from .compare import Method, Prepared, compare, prepare
from .compiling import apart
from .llama_cpp import LlamaBench, PeerError
from .models import SHAPES, TYPES, write_gguf
from .reference import Llama
from .report import Report, one_line

RANDOM = {f"{name}-{type}": (shapes, type) for name, shapes in SHAPES.items() for type in TYPES}
ON_A_GPU = ("Llama-3.2-1B-F16", "Llama-3.2-1B-Q4_0", "Llama-3-8B-Q4_0")
ON_A_CPU = ("SmolLM2-135M-Q8_0", "SmolLM2-135M-Q4_0", "SmolLM2-360M-Q8_0", "SmolLM2-360M-Q4_0")


def main() -> None:
    arguments = parse_arguments()
    try:
        report = run(arguments)
    except (nncompiler.CompileError, PeerError) as error:
        sys.exit(f"error: {error}")
    Console(width=TABLE_WIDTH).print("", report)
    if wrong := [row.model for row in report.rows if not row.speeds]:
        sys.exit(f"error: the logits are past the bound of {TOLERANCES[arguments.precision]} for {', '.join(wrong)}")


def run(arguments: Namespace) -> Report:
    """Nothing is timed until every model is compiled."""
    ours = Ours(arguments.device, precision=arguments.precision, tune=arguments.tune)
    device = ours.find_device()
    gpu = bool(device.type & cl.device_type.GPU)
    cores = None if gpu else device.max_compute_units
    peer = LlamaBench(arguments.llama_bench, cores) if arguments.llama_bench else None
    method = Method(arguments.prompt, arguments.steps, arguments.checked, arguments.rounds, arguments.repeats)
    report = Report(describe(device), str(ours), str(peer.program) if peer else None, method)
    progress = Console(stderr=True, highlight=False, markup=False, style="dim", soft_wrap=True)
    progress.print(f"Timing on {report.device}")

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as threads:

        def prepared(number: int, model: Path | str) -> Prepared:
            path = model if isinstance(model, Path) else random_file(model, arguments.models or Path(scratch))
            case = prepare(path, Path(scratch, str(number)), ours, method)
            progress.print(f"{path.stem}: compiled in {case.compiled.seconds:.1f} s")
            return case

        models = list(dict.fromkeys(arguments.model or (ON_A_GPU if gpu else ON_A_CPU)))
        for case in list(threads.map(prepared, range(len(models)), models)):
            report.rows.append(apart(compare, case, ours, peer, method))
            progress.print(one_line(report.rows[-1]))
            if arguments.json:  # Written at every step, so that an interrupted run leaves what it measured.
                arguments.json.write_text(report.to_json())
    return report


def random_file(name: str, store: Path) -> Path:
    """It takes its name only once it is whole."""
    if not (path := store / f"{name}.gguf").exists():
        write_gguf(path.with_suffix(".part"), *RANDOM[name]).rename(path)
    return path


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    add = parser.add_argument

    def count(flag: str, default: int, meaning: str) -> None:
        add(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})")

    defaults = f"{', '.join(ON_A_GPU)} on a GPU, and {', '.join(ON_A_CPU)} on a CPU"
    add("model", nargs="*", type=model, help=f"a GGUF file, or the name of a random model (default: {defaults})")
    add_device(parser)
    add("--precision", choices=("fp32", "fp16", "bf16"), default="fp16", help="default: %(default)s")
    add("--llama-bench", type=program, metavar="PATH", help="also time llama.cpp, through this program")
    count("--jobs", 1, "models to compile at once")
    count("--prompt", 512, "tokens of the timed prompt")
    count("--steps", 128, "tokens to decode after it")
    count("--checked", 70, "tokens of the prompt that is checked")
    count("--rounds", 3, "turns that each side takes")
    count("--repeats", 3, "runs in each turn")
    add("--json", type=new_file, metavar="FILE", help="also write the results here")
    return parse_with_models(parser)


def model(text: str) -> Path | str:
    if text in RANDOM:
        return text
    if not (path := Path(text)).is_file():
        raise ArgumentTypeError(f"{text!r} is neither a file nor one of {', '.join(RANDOM)}")
    try:
        Llama(path)
    except (ValueError, LookupError) as error:
        raise ArgumentTypeError(f"cannot read {text} as a Llama model in GGUF: {error}") from None
    return path


def program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise ArgumentTypeError(f"there is no program {text!r}")
    return Path(found).absolute()


if __name__ == "__main__":
    main()
