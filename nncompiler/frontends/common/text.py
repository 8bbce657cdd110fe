"""Model files that are text, in whichever way an editor saved them."""

import codecs
import re
from pathlib import Path

from ...ir import CompileError, blame, require
from .files import head, require_content
from .limits import DEEPEST_NESTING, LARGEST_TEXT, require_nesting, require_size

_MARKS = (  # UTF-32's marks start with UTF-16's, so they come first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def _encoding(data: bytes) -> str:
    return next((encoding for marks, encoding in _MARKS if data.startswith(marks)), "utf-8-sig")


def decode(data: bytes) -> str:
    """Text with plain newlines. What is not Unicode is taken for Latin-1, so an old accent in a comment is harmless."""
    require_size("it holds", len(data), LARGEST_TEXT)
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    require("\0" not in text, "it is not a text file, or it is damaged")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_text(path: Path) -> str:
    require_content(path)
    require_size("it holds", path.stat().st_size, LARGEST_TEXT)
    return decode(path.read_bytes())


def opens_with(path: Path, pattern: str, *, comment: str) -> bool:
    """Whether `path` is a file whose first words, after any comments, match `pattern`."""
    start = head(path, 4096) if path.is_file() else b""
    text = start.decode(_encoding(start), errors="replace")
    return re.match(rf"(?:\s|{comment}[^\r\n]*+)*+(?:{pattern})", text) is not None


def syntax_error(line: int, message: str) -> CompileError:
    return CompileError(f"line {line}: {message}")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def check_nesting(text: str, *, skipping: str) -> None:
    """Refuse brackets deep enough to exhaust a parser's stack. `skipping` matches strings and comments."""
    depth = 0
    for token in re.finditer(rf"{skipping}|(?P<open>[(\[{{])|(?P<close>[)\]}}])", text):
        depth = max(depth + bool(token["open"]) - bool(token["close"]), 0)
        if depth > DEEPEST_NESTING:
            with blame(f"line {line_at(text, token.start())}"):
                require_nesting(depth)
