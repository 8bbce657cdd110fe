"""What the commands share: the terminal, result files, and exit statuses."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..ir import CompileError
from ..runtime import errors

_UNLIMITED_WIDTH = 10_000


class CommandError(Exception):
    """A file or an option that a command cannot use. The message names the cause."""


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a name cannot steer the terminal or pose as a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so that a user's names are printed as the text they are. Only a terminal wraps lines."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def say(*lines: str, stderr: bool = False, style: str | None = None) -> None:
    console(stderr=stderr).print("\n".join(map(printable, lines)), style=style, soft_wrap=True)


def warn(path: Path, doubt: str) -> None:
    """Tell the user of a choice that was made in reading an ambiguous file."""
    say(f"Warning: {str(path)!r}: {doubt}", stderr=True)


def say_device(name: str, form: str | None) -> None:
    say(f"Device: {name.strip()}", stderr=True)
    if form:
        say(f"Form: {form}", stderr=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with ">" holds numbers, which are aligned right and never broken."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for title in columns:
        is_number = title.startswith(">")
        table.add_column(title.lstrip(">"), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


@contextmanager
def working(what: str, *, is_shown: bool = True) -> Iterator[None]:
    """A spinner on a terminal's standard error."""
    if is_shown and sys.stderr.isatty():
        with console(stderr=True).status(Text(printable(what))), sole_progress():
            yield
    else:
        yield


class _Relay(io.TextIOBase):
    """Passes text on, without being a terminal itself."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(text)


def sole_progress() -> AbstractContextManager[object]:
    """Keep the runner, which counts its builds on a terminal, from drawing over a command's own progress."""
    return redirect_stderr(cast(TextIO, _Relay(sys.stderr)))


def require_writable(path: Path | None) -> None:
    """Find out before the work, and not after it, that its result has nowhere to go."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise CommandError(f"cannot write {str(path)!r}: name a file in a folder that exists and can be written")


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete. A pipe or a device is written in place."""
    is_stream = path.exists() and not path.is_file()
    final = path if is_stream else path.resolve()
    partial = final if is_stream else final.with_name(f".{os.getpid()}.partial{final.suffix}")
    try:
        with partial.open("wb") as file:
            yield file
        if not is_stream:
            partial.replace(final)
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
    finally:
        if not is_stream:
            partial.unlink(missing_ok=True)


def _is_broken_pipe(error: OSError) -> bool:
    """Whether whatever read the output, such as `head`, has seen enough. Windows calls that an invalid argument."""
    is_invalid_write = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid_write)


def run(program: str, command: Callable[[], None]) -> int:
    """The exit status: 1, after a short message, for anything that is refused."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in sys.stdin, sys.stdout, sys.stderr:  # Files and pipes would get a code page of a few letters.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may lie outside the terminal's encoding.
    try:
        command()
        sys.stdout.flush()
    except (CommandError, CompileError, errors.RunnerError) as error:
        say(*f"{program}: {error}".split("\n"), stderr=True)
        return 1
    except MemoryError:
        say(f"{program}: there is not enough memory for this model", stderr=True)
        return 1
    except OSError as error:
        if not _is_broken_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
