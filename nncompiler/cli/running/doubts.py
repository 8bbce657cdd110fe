"""Tell the user of a choice that was made in reading an ambiguous file."""

from pathlib import Path

from ..common import say


def warn(path: Path, doubt: str) -> None:
    say(f"Warning: {str(path)!r}: {doubt}", stderr=True)
