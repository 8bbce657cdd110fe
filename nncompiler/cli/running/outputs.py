"""Describe outputs in words, and save them."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...ir import Array
from ...ir.types import format_shape
from ..common import CommandError, writing

_MOST_VALUES = 10  # A larger output is described by its range.


def describe(run: str, outputs: Mapping[str, Array]) -> Iterator[str]:
    yield run
    for name, array in outputs.items():
        if array.size <= _MOST_VALUES:
            values = " ".join(f"{value:.6g}" if array.dtype.kind == "f" else str(value) for value in array.flat)
        else:
            with np.errstate(all="ignore"):
                values = f"min {array.min():.6g}, mean {array.mean(dtype=np.float64):.6g}, max {array.max():.6g}"
        yield f"  {name}: {array.dtype} {format_shape(array.shape)}: {values}"


def rank(run: str, name: str, output: Array, count: int, labels: Sequence[str] | None) -> Iterator[str]:
    """The best classes of each row, from their scores or from the one class that an argmax has left."""
    long_axes = sum(extent > 1 for extent in output.shape[1:])
    if long_axes > 1:
        raise CommandError(f"output {name!r} is {format_shape(output.shape)}, not a row of scores for each sample")
    is_class = output.dtype.kind in "iu" and output.dtype.itemsize >= 4 and not long_axes
    rows = output[np.newaxis] if output.ndim < (1 if is_class else 2) else output
    for number, row in enumerate(rows):
        yield run if len(rows) == 1 else f"{run}[{number}]"
        yield from _name_class(int(row.item()), labels) if is_class else _best_classes(row.ravel(), count, labels)


def _name_class(index: int, labels: Sequence[str] | None) -> Iterator[str]:
    if labels is not None and not 0 <= index < len(labels):
        raise CommandError(f"the model gives class {index}, and there are {len(labels)} labels")
    yield f"  {index:>5}  {labels[index] if labels else ''}".rstrip()


def _best_classes(scores: Array, count: int, labels: Sequence[str] | None) -> Iterator[str]:
    """A NaN ranks first, as it does in an argmax, so that it cannot go unseen."""
    if labels is not None and len(labels) != len(scores):  # One line too many would shift every name.
        raise CommandError(f"the model scores {len(scores)} classes, and there are {len(labels)} labels")
    for index in np.lexsort((-scores.astype(np.float64), ~np.isnan(scores)))[:count]:
        yield f"  {index:>5}  {scores[index]:>10.4f}  {labels[index] if labels else ''}".rstrip()


def save(path: Path, results: Sequence[Mapping[str, Array]]) -> None:
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:  # np.savez takes some names as its own.
        for name, array in _joined(results):
            if _member(name) in archive.NameToInfo:
                raise CommandError(f"two arrays would be saved as {name!r}: save the runs one at a time")
            with archive.open(_member(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _joined(results: Sequence[Mapping[str, Array]]) -> Iterator[tuple[str, Array]]:
    """One array for each output, with the runs joined along its first axis. If they differ in others, one for each."""
    for name, first in results[0].items():
        parts = [np.atleast_1d(result[name]) for result in results]
        if len({part.shape[1:] for part in parts}) == 1:
            yield name, first if len(parts) == 1 else np.concatenate(parts)
        else:
            yield from ((f"{name}/{number}", part) for number, part in enumerate(parts))


def _member(name: str) -> str:
    """The name as it is, unless it would cut the member's name short or lead `unzip` out of its folder."""
    return name.replace("\0", "%00").replace("../", "..%2F").replace("..\\", "..%5C") + ".npy"
