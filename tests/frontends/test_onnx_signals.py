"""Fourier transforms that are too long for one matrix product, against NumPy."""

import numpy as np
import pytest

from tests.compiled import run_compiled
from tests.frontends.formats import rand
from tests.onnx_models import assert_close, make_model, node, run_interpreter, save

TRANSFORMS = {(0, 0): np.fft.fft, (0, 1): np.fft.rfft, (1, 0): np.fft.ifft, (1, 1): np.fft.irfft}


def in_parts(y):
    return np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(np.float32)


@pytest.mark.parametrize("length", [4099, 2 * 4099, 16_000], ids=["prime", "twice a prime", "smooth"])
@pytest.mark.parametrize(("inverse", "onesided"), TRANSFORMS)
def test_a_long_transform(length, inverse, onesided, tmp_path):
    signal = rand(2, 5000).astype(float) + (0 if onesided and not inverse else 1j * rand(2, 5000, seed=1))
    feeds = {"x": in_parts(signal)}
    dft = node("DFT", "x length", "y", inverse=inverse, onesided=onesided)
    path = save(make_model([dft], feeds, weights={"length": np.int64(length)}), tmp_path)
    expected = in_parts(TRANSFORMS[inverse, onesided](signal, length))
    assert_close(run_interpreter(path, feeds)["y"], expected, tolerance=2e-6)


def test_long_frames_on_the_device(tmp_path):
    x, window = rand(1, 9000, 1), np.hanning(8192).astype(np.float32)
    model = make_model(
        [node("STFT", "x step window", "y")], {"x": x}, weights={"step": np.int64(800), "window": window}
    )
    expected = in_parts(np.fft.rfft([[x[0, :8192, 0] * window, x[0, 800:8992, 0] * window]]))
    assert_close(run_compiled(model, {"x": x}, tmp_path)["y"], expected, tolerance=2e-6)


def test_the_phase_of_a_frequency_that_cancels_is_a_number(tmp_path):
    x = np.repeat(np.arange(1, 11, dtype=np.float32) ** 2, 2).reshape(1, 20, 1)
    nodes = [
        node("STFT", ["x", "step", "", "length"], "spectrum"),
        node("Split", "spectrum", "real imaginary", axis=-1),
        node("Div", "imaginary real", "ratio"),
        node("Atan", "ratio", "y"),
    ]
    model = make_model(nodes, {"x": x}, weights={"step": np.int64(2), "length": np.int64(6)})
    spectrum = np.fft.rfft([x[0, start : start + 6, 0] for start in range(0, 15, 2)])[:, :-1]
    phases = run_compiled(model, {"x": x}, tmp_path)["y"][0, :, :, 0]
    assert np.isfinite(phases).all()
    assert_close(phases[:, :-1], np.arctan(spectrum.imag / spectrum.real).astype(np.float32))
