"""Fourier transforms, as matrix products. A complex tensor has its two parts along its last axis."""

from functools import reduce
from math import isqrt
from operator import add

import numpy as np

from ....ir import Array, Node, build, nn, require
from ....ir.sizes import high
from ....ir.types import format_shape, replaced
from ...common.limits import require_extents
from ..tensors import element_type
from .arguments import EXTENT_LIMIT, Table, integer, scalar

_LONGEST = 4096  # Of one product, whose matrix grows with the square of the length.


def _turns(steps: Array, length: int) -> Array:
    """exp(2 pi i steps / length), with exact zeros, so that a part that must vanish does."""
    return np.asarray(np.exp(2j * np.pi * np.arange(length) / length).round(15)[steps % length])


def _real_form(factors: Array, parts: int) -> Array:
    """For each complex factor, the matrix that takes a number of this many parts to the two parts of their product."""
    products = np.stack([factors, 1j * factors][:parts], -1)
    return np.stack([products.real, products.imag], -1)


def _product(x: Node, matrix: Array, parts: int = 2) -> Node:
    """The last axis but one times a complex matrix. With one part, the result is only the real one."""
    real = np.moveaxis(_real_form(matrix, x.shape[-1])[..., :parts], 2, 1)
    rows = nn.flatten(x, -2)
    product = build.matmul(rows, build.constant(real.reshape(rows.shape[-1], -1), x.dtype))
    return build.reshape(product, x.shape[:-2] + real.shape[-2:])


def _scaled(x: Node, factors: Array) -> Node:
    """Each number times its complex factor."""
    real = _real_form(factors, x.shape[-1])
    parts = nn.split(x, -1, [1] * x.shape[-1])
    return reduce(add, (part * build.constant(real[..., at, :], x.dtype) for at, part in enumerate(parts)))


def _fitted(x: Node, length: int) -> Node:
    """Cut, or padded with zeros, along the last axis but one."""
    return build.pad(x, replaced([(0, 0)] * x.rank, x.rank - 2, (0, length - x.shape[-2])))


def _fft(x: Node, sign: int) -> Node:
    """The sums of x[n] exp(sign 2 pi i k n / length) along the last axis but one, of any length."""
    *rows, length, parts = x.shape
    steps = np.arange(length)
    if length <= _LONGEST:
        return _product(x, _turns(sign * np.outer(steps, steps), length))
    factor = next(n for n in range(isqrt(length), 0, -1) if length % n == 0)
    if factor > 1:  # Cooley and Tukey: transform the columns of a table, twiddle, and transform its rows.
        columns = _fft(build.move_axis(build.reshape(x, (*rows, factor, length // factor, parts)), -3, -2), sign)
        twiddled = _scaled(columns, _turns(sign * np.outer(steps[: length // factor], steps[:factor]), length))
        return nn.flatten(build.move_axis(_fft(build.move_axis(twiddled, -3, -2), sign), -3, -2), -3, -2)
    # Bluestein: a prime length is a convolution with a chirp, which transforms of a power of two compute.
    chirp, size = _turns(sign * steps**2, 2 * length), 1 << (2 * length).bit_length()
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()) / size
    spectrum = _scaled(_fft(_fitted(_scaled(x, chirp), size), -1), response)
    return _scaled(_fitted(_fft(spectrum, 1), length), chirp)


def _transform(x: Node, length: int, *, inverse: bool, onesided: bool) -> Node:
    """Along the last axis but one, which is first cut, or padded with zeros, to the length that is needed."""
    require(x.shape[-1] in (1, 2), f"the last axis of {format_shape(x.shape)} must hold one part or two")
    require(length > 0, f"a transform cannot have a length of {length}")
    require_extents("its transform", [length])
    frequencies = length // 2 + 1 if onesided else length
    sign, taken, given = (1, frequencies, length) if inverse else (-1, length, frequencies)
    signal, parts = nn.widen(_fitted(x, min(taken, high(x.shape[-2])))), 1 if inverse and onesided else 2
    gains = np.full((signal.shape[-2], 1), 1 / length if inverse else 1.0)
    if parts == 1:  # The frequencies that are left out mirror those between the ends.
        gains[1 : (length + 1) // 2] *= 2
    if length <= _LONGEST:
        turns = _turns(sign * np.outer(range(len(gains)), range(given)), length)
        if not inverse and length % 2 == 0:
            # Exporters write a phase as atan(imaginary / real). The real part of the highest frequency often cancels
            # exactly, so the other keeps a rounding error, as it does in an FFT. Otherwise that would be 0 / 0.
            turns[1::2, length // 2] = np.exp(-1j * np.pi)
        result = _product(signal, gains * turns, parts)
    else:
        signal = signal * build.constant(gains, signal.dtype) if inverse else signal
        result = build.slice_axis(_fitted(_fft(_fitted(signal, length), sign), given), -1, 0, parts)
    return build.cast(result, x.dtype)


def dft(x: Node, length: Node | None = None, axis: Node | int | None = None, *, inverse: int, onesided: int) -> Node:
    along = -2 if axis is None else axis if isinstance(axis, int) else int(scalar(axis, "axis"))
    along = build.normalize_axis(along, x.rank)
    require(along < x.rank - 1, "it cannot transform the last axis, which holds the parts of each number")
    x = build.provided(x, x.shape[along] - 1, "the signal is empty")
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = build.fixed(usual if length is None else integer(length, "dft_length"), "its length")
    result = _transform(build.move_axis(x, along, -2), count, inverse=bool(inverse), onesided=bool(onesided))
    return build.move_axis(result, -2, along)


def stft(x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int) -> Node:
    x = build.unsqueeze(x, [2]) if x.rank == 2 else x  # PyTorch leaves out the axis of parts.
    require(x.rank == 3, f"the signal must have rank 3, not {x.rank}")
    hop, usual = int(scalar(step, "frame_step")), window.size if window else x.shape[1]
    count = build.fixed(usual if length is None else integer(length, "frame_length"), "the length of its frames")
    mismatch = f"frames of {count}, {hop} apart, do not fit in {x.shape[1]} samples"
    require(hop > 0 and count > 0, mismatch)
    window = window and build.expect(window, [count], f"its window must have {count} values")
    last = (x.shape[1] - count) // hop
    x = build.provided(x, x.shape[1] - count, mismatch)
    require(high(last) * count < EXTENT_LIMIT, f"frames of {count}, {hop} apart, are too many")
    starts = build.positions(last + 1) * min(hop, high(x.shape[1]))
    frames = nn.widen(build.gather(x, build.unsqueeze(starts, [1]) + build.positions(count), 1))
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
