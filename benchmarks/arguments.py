"""The flags that the benchmarks share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from pathlib import Path


def add_device(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name (default: as for nncompile)")
    add("--tune", action="store_true", help="compile with --tune")


def add_timing(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=positive, default=5, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=1.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    add_json(parser)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=new_file, metavar="FILE", help="also write the results here")


def parse_with_models(parser: ArgumentParser) -> Namespace:
    """With one more flag, whose folder is made only once all the others have been accepted."""
    parser.add_argument("--models", type=Path, metavar="DIR", help="keep the models that it makes here, and reuse them")
    arguments = parser.parse_args()
    if arguments.models:
        try:
            arguments.models.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"argument --models: cannot make the folder {arguments.models}: {error.strerror}")
    return arguments


def new_file(text: str) -> Path:
    if not (path := Path(text)).parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def chosen(text: str, kind: str, choices: Collection[str]) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in choices]:
        raise ArgumentTypeError(
            f"no {kind} is called {', '.join(map(repr, unknown))}; choose from {', '.join(choices)}"
        )
    return names


def batches(text: str) -> list[int]:
    return sorted({positive(size) for size in text.split(",")})


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
