"""Fourier transforms, as matrix products. A complex tensor has its two parts along its last axis."""

import numpy as np

from ....ir import Array, Node, build, nn, require
from ....ir.types import INT32, format_shape
from ..tensors import element_type
from .arguments import Table, scalar

_LONGEST = 4096  # The matrix grows with the square of the length.


def _turns(frequencies: int, samples: int, length: int) -> Array:
    """exp(2 pi i k n / length), with exact zeros, so that a part that must vanish does."""
    circle = np.exp(2j * np.pi * np.arange(length) / length).round(15)
    return np.asarray(circle[np.outer(np.arange(samples), np.arange(frequencies)) % length])


def _transform(x: Node, length: int, *, inverse: bool, onesided: bool) -> Node:
    """Along the last axis but one, which is first cut, or padded with zeros, to the length that is needed."""
    require(x.shape[-1] in (1, 2), f"the last axis of {format_shape(x.shape)} must hold one part or two")
    require(0 < length <= _LONGEST, f"a transform of length {length} is not supported: the limit is {_LONGEST}")
    require(onesided or not inverse, "an inverse transform is supported only from a one-sided spectrum")
    half = length // 2 + 1
    x = build.slice_axis(x, -2, 0, half if inverse else length)
    samples, parts = x.shape[-2:]
    turns = _turns(half if onesided and not inverse else length, samples, length)
    turns = turns / length if inverse else turns.conj()
    if inverse:  # The frequencies that are left out mirror those between the ends.
        turns[1 : (length + 1) // 2] *= 2
    weights = np.stack([turns, 1j * turns][:parts], 1)
    matrix = np.stack([weights.real, weights.imag][: 1 if inverse else 2], -1)
    rows = build.reshape(nn.widen(x), (*x.shape[:-2], samples * parts))
    product = build.matmul(rows, build.constant(matrix.reshape(samples * parts, -1), rows.dtype))
    return build.cast(build.reshape(product, x.shape[:-2] + matrix.shape[-2:]), x.dtype)


def dft(x: Node, length: Node | None = None, axis: Node | int | None = None, *, inverse: int, onesided: int) -> Node:
    along = -2 if axis is None else axis if isinstance(axis, int) else int(scalar(axis, "axis"))
    along = build.normalize_axis(along, x.rank)
    require(along < x.rank - 1, "it cannot transform the last axis, which holds the parts of each number")
    require(x.shape[along], "the signal is empty")
    usual = 2 * (x.shape[along] - 1) if inverse else x.shape[along]
    count = usual if length is None else int(scalar(length, "dft_length"))
    result = _transform(build.move_axis(x, along, -2), count, inverse=bool(inverse), onesided=bool(onesided))
    return build.move_axis(result, -2, along)


def stft(x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int) -> Node:
    x = build.unsqueeze(x, [2]) if x.rank == 2 else x  # PyTorch leaves out the axis of parts.
    require(x.rank == 3, f"the signal must have rank 3, not {x.rank}")
    hop, usual = int(scalar(step, "frame_step")), window.size if window else x.shape[1]
    count = usual if length is None else int(scalar(length, "frame_length"))
    require(hop > 0 and 0 < count <= x.shape[1], f"frames of {count}, {hop} apart, do not fit in {x.shape[1]} samples")
    require(window is None or window.shape == (count,), f"its window must have {count} values")
    require(count <= _LONGEST, f"a transform of length {count} is not supported: the limit is {_LONGEST}")
    places = np.add.outer(np.arange(0, x.shape[1] - count + 1, hop), np.arange(count))
    frames = nn.widen(build.gather(x, build.constant(places, INT32), 1))
    frames = frames * build.unsqueeze(nn.widen(window), [1]) if window else frames
    return build.cast(_transform(frames, count, inverse=False, onesided=bool(onesided)), x.dtype)


def mel_weights(bands: Node, length: Node, rate: Node, lowest: Node, highest: Node, *, output_datatype: int) -> Node:
    """A triangle for each band, between the bins of its two neighbours."""
    count, size, hertz = (int(scalar(x, "size")) for x in (bands, length, rate))
    require(0 <= count <= _LONGEST and 0 < size <= 16 * _LONGEST and hertz > 0, "its sizes are out of range")
    ends = [np.log1p(float(scalar(x, "edge")) / 700) for x in (lowest, highest)]
    edges = (size + 1) * 700 * np.expm1(np.linspace(ends[0], ends[1], count + 2, endpoint=False)) // hertz
    require(0 <= edges[0] <= edges[-1] <= size // 2 + 1, "its band lies outside the spectrum")
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(size // 2 + 1)[:, np.newaxis]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    return build.constant(weights, element_type(output_datatype))


OPERATORS: Table = {"DFT": dft, "MelWeightMatrix": mel_weights, "STFT": stft}
