"""Group the files on the command line into runs, and read each run's arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ...ir import Array
from ...ir.archives import read_archive, read_array
from ..common import CommandError
from .images import Preprocessing, read_image
from .layout import InputSpec


@dataclass(frozen=True)
class Run:
    """One set of inputs: a .npz file that holds them all, or a file for each."""

    files: tuple[Path, ...]

    @property
    def name(self) -> str:
        return " ".join(map(str, self.files))

    @property
    def has_images(self) -> bool:
        return any(_suffix(file) not in (".npy", ".npz") for file in self.files)

    def read(self, specs: Sequence[InputSpec], preprocessing: Preprocessing) -> list[Array]:
        if _suffix(self.files[0]) == ".npz":
            return read_archive(self.files[0], [spec.name for spec in specs])
        arrays = []
        for file, spec in zip(self.files, specs, strict=True):
            with _reading(file):
                arrays.append(read_array(file) if _suffix(file) == ".npy" else read_image(file, spec, preprocessing))
        return arrays


def find_runs(paths: Sequence[Path], specs: Sequence[InputSpec]) -> list[Run]:
    runs, pending = [], list[Path]()
    for file in (file for path in paths for file in _files(path)):
        if _suffix(file) == ".npz" and pending:
            break
        pending.append(file)
        if _suffix(file) == ".npz" or len(pending) == len(specs):
            runs.append(Run(tuple(pending)))
            pending.clear()
    if pending:
        raise CommandError(
            f"the model's inputs are {[spec.name for spec in specs]}: give a file for each, in that order, "
            f"or a .npz file with those names; {Run(tuple(pending)).name} is not a full set"
        )
    return runs


def _suffix(path: Path) -> str:
    return path.suffix.lower()


def _files(path: Path) -> list[Path]:
    """A folder stands for the arrays and images in it, in order of name."""
    with _reading(path):
        if not path.is_dir():
            path.stat()
            return [path]
        known = {".npy", ".npz", *(end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN)}
        found = sorted(f for f in path.iterdir() if _suffix(f) in known and f.is_file() and not f.name.startswith("."))
        if not found:
            raise CommandError("this folder holds no arrays or images")
        return found


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise CommandError(f"{str(path)!r}: {error}") from None
    except OSError as error:
        raise CommandError(f"{str(path)!r}: {error.strerror or error}") from None
