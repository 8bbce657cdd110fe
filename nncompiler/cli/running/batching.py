"""Join small runs into batches, so that a folder of images keeps the device as busy as one large array would."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...ir import Array
from ...runtime import errors
from ...runtime import model as runner
from ..common import CommandError
from .inputs import Run

Loaded = tuple[Run, list[Array]]
Outputs = dict[str, Array]


def run_all(
    model: runner.Model, loaded: Iterable[Loaded], largest_batch: int, seed: int
) -> Iterator[tuple[Run, Outputs]]:
    """Each run's outputs, in order. Any state is carried from each run to the next."""
    state = model.new_state(seed)
    for batch in _batches(loaded, largest_batch):
        runs, inputs = zip(*batch, strict=True)
        joined = inputs[0] if len(batch) == 1 else [np.concatenate(parts) for parts in zip(*inputs, strict=True)]
        feeds = {spec.name: array for spec, array in zip(model.inputs, joined, strict=True)}
        try:
            outputs = model.run(feeds, state=state)
        except errors.InputError as error:
            raise CommandError(f"{runs[0].name!r}: {error}") from None
        if len(batch) == 1:
            yield runs[0], outputs
            continue
        start = 0
        for run, arrays in batch:
            rows = slice(start, start := start + len(arrays[0]))
            yield run, {name: output[rows] for name, output in outputs.items()}


def _row_types(arrays: Sequence[Array]) -> list[object] | None:
    """What must match for runs to be joined, or None if these arrays have no number of rows in common."""
    if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
        return None
    return [(array.dtype, array.shape[1:]) for array in arrays]


def _batches(loaded: Iterable[Loaded], largest: int) -> Iterator[list[Loaded]]:
    batch: list[Loaded] = []
    rows = 0
    for run, arrays in loaded:
        types = _row_types(arrays) if largest else None
        count = len(arrays[0]) if types else 0
        if batch and not (types and types == _row_types(batch[0][1]) and rows + count <= largest):
            yield batch
            batch, rows = [], 0
        batch.append((run, arrays))
        rows += count
    if batch:
        yield batch
