"""What the commands share: argument types, the console, and exit statuses."""

import argparse
import re
from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table

from ..ir import CompileError
from ..runtime import errors


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so that a user's names are printed as the text they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def table(*columns: str) -> Table:
    """A column whose title starts with ">" is aligned right."""
    found = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in columns:
        found.add_column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    return found


def size_list(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*(,\s*0*[1-9][0-9]*\s*)*", text):
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 1,16,64, not {text!r}")
    return tuple(map(int, text.split(",")))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=([0-9]+(?:[x,][0-9]+)*|)", text, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"expected NAME=SHAPE such as x=1x3x224x224, not {text!r}")
    return match[1], tuple(map(int, re.findall(r"[0-9]+", match[2])))


def named_sizes(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, values = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZES such as seq=32,128, not {text!r}")
    return name, size_list(values)


def run(program: str, command: Callable[[], None]) -> int:
    """The exit status: 1, after a short message, for anything that is refused."""
    try:
        command()
    except (CompileError, errors.RunnerError) as error:
        console(stderr=True).print(printable(f"{program}: {error}"))
        return 1
    except MemoryError:
        console(stderr=True).print(f"{program}: there is not enough memory for this model")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
