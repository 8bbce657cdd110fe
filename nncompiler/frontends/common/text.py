"""Model files that are text, in whichever way an editor saved them."""

import io
import re
from pathlib import Path

from ...ir import CompileError, blame, require
from .files import head, require_content
from .limits import DEEPEST_NESTING, LARGEST_TEXT, require_nesting, require_size

# An empty file, as editors save it. UnicodeDammit takes an empty result for a failure.
_EMPTY = (b"", *("\ufeff".encode(f"utf-{form}") for form in ("8", "16-le", "16-be", "32-le", "32-be")))


def decode(data: bytes) -> str:
    """Text with plain newlines. What is not Unicode is taken for Latin-1, so an old accent in a comment is harmless."""
    from bs4.dammit import UnicodeDammit  # Only text formats wait for this import.

    require_size("it holds", len(data), LARGEST_TEXT)
    text = "" if data in _EMPTY else str(UnicodeDammit(data, user_encodings=["utf-8", "latin-1"]).unicode_markup)
    require("\0" not in text, "it is not a text file, or it is damaged")
    return io.StringIO(text, newline=None).read().removesuffix("\x1a")


def read_text(path: Path) -> str:
    require_content(path)
    require_size("it holds", path.stat().st_size, LARGEST_TEXT)
    return decode(path.read_bytes())


def opens_with(path: Path, pattern: str, *, comment: str) -> bool:
    """Whether `path` is a file whose first words, after any comments, match `pattern`."""
    from bs4.dammit import EncodingDetector

    start, encoding = EncodingDetector.strip_byte_order_mark(head(path, 4096) if path.is_file() else b"")
    text = start.decode(encoding or "utf-8", errors="replace")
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
