"""Replace the files of an output folder only once all the new ones are complete."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..ir import CompileError

_OUR_KERNEL = re.compile(r"k\d{3,}_[a-z_]+\.cl")


@contextmanager
def staged(directory: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `directory` if nothing goes wrong. Other files there stay."""
    is_new = not directory.exists()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nncompile-", dir=directory) as name:
            yield Path(name)
            _publish(Path(name), directory)
    except OSError as error:
        raise CompileError(f"cannot write to {str(directory)!r}: {error.strerror or error}") from None
    finally:
        if is_new and directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()


def _publish(staging: Path, directory: Path) -> None:
    files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: file.suffix == ".json"):  # What describes the rest goes last.
        (directory / file).parent.mkdir(exist_ok=True)
        os.replace(staging / file, directory / file)
    if Path("manifest.json") in files:
        for old in set(directory.glob("kernels/*.cl")) - {directory / file for file in files}:
            if _OUR_KERNEL.fullmatch(old.name):
                old.unlink()
