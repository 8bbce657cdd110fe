"""nnrun and nnprofile on bundles with live extents, loops and state."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from nncompiler.cli import nnprofile as command
from nncompiler.profiling.results import Peaks
from tests.runner import sketches
from tests.runner.sketches import dim, elements, launch, plan, port, shifting, size, tensor, write


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved():
    with np.load("out.npz") as arrays:
        return dict(arrays)


def mirror(folder, height, width):
    """Hands back an RGB image. Each side is a number, or (low, high, step)."""
    sides = {2: height, 3: width}
    dims = [dim(f"side{n}", *side[:2], n, (0, n), side[2]) for n, side in sides.items() if not isinstance(side, int)]
    shape = [side if isinstance(side, int) else size(n) for n, side in sides.items()]
    both = [port(1, 3, *shape, bound=[1, 3, *(side if isinstance(side, int) else side[1] for side in sides.values())])]
    steps = [{"compute": [[0, "mul", *shape], [0, "mul", size(0), 3]]}, launch("shift", size(0), "input0 output0", 0)]
    return write(folder / "mirror", "x", "y", [plan(both, both, steps, dims=dims)])


def picture(path, height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels.transpose(2, 0, 1)[np.newaxis]


def test_images_keep_their_own_size(nnrun, tmp_path):
    tall, wide = picture("tall.png", 31, 7), picture("wide.png", 5, 40)
    result = nnrun(mirror(tmp_path, (0, 40, 1), (1, 40, 1)), "tall.png", "wide.png", "-o", "out.npz")
    assert result.status == 0 and "Warning" not in result.err
    assert_array_equal(saved()["y/0"], tall)
    assert_array_equal(saved()["y/1"], wide)


@pytest.mark.parametrize(
    ("height", "own", "flags", "taken"),
    [
        ((8, 64, 8), (24, 37), [], (24, 32)),
        ((8, 64, 8), (100, 200), [], (32, 64)),
        ((8, 64, 8), (2, 4), [], (8, 16)),
        (16, (32, 80), [], (16, 40)),
        ((8, 64, 8), (30, 60), ["--resize", "16"], (16, 32)),
        ((8, 64, 8), (30, 60), ["--resize", "stretch"], (24, 56)),
    ],
)
def test_an_image_of_a_size_that_is_not_served(nnrun, tmp_path, height, own, flags, taken):
    picture("photo.png", *own)
    result = nnrun(mirror(tmp_path, height, (8, 64, 8)), "photo.png", "-o", "out.npz", *flags)
    assert saved()["y"].shape[2:] == taken
    assert (f"scaled and cropped to {taken[0]}x{taken[1]}" in result.err) == (not flags)


def test_arrays_of_any_served_shape(nnrun, tmp_path):
    bundle = write(tmp_path / "bundle", "x", "y", [shifting(1)])
    arrays = [elements(1, 5), elements(2, 5), elements(9, 70), elements(1, 0), elements(1, 101)]
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    nnrun(bundle, "0.npy", "1.npy", "2.npy", "3.npy", "-o", "out.npz").succeeded()
    for number, array in enumerate(arrays[:4]):
        assert_array_equal(saved()[f"y/{number}"], array + 1, strict=True)
    assert "--dim length=0..101" in nnrun(bundle, "4.npy").refused()
    assert "this one has none" in nnrun(bundle, "0.npy", "--seed", "1").refused()
    assert "below 2**64" in nnrun(bundle, "0.npy", "--seed", 1 << 64).refused(2)


def test_state_is_carried_from_run_to_run(nnrun, tmp_path):
    np.savez("a.npz", x=np.float32([1, 2]), mask=np.ones(2, np.float32))
    np.savez("b.npz", x=np.float32([4]), mask=np.ones(3, np.float32))
    result = nnrun(sketches.decoder(tmp_path / "bundle"), "a.npz", "b.npz", "-o", "out.npz")
    assert "state is carried" in result.err
    assert {name: array.tolist() for name, array in saved().items()} == {"total": [3, 7], "firsts": [1, 5]}


def test_the_seed(nnrun, tmp_path):
    np.savez("a.npz", unused=0, other=1)
    nnrun(sketches.counter(tmp_path / "bundle"), "a.npz", "a.npz", "--seed", 9, "-o", "out.npz").succeeded()
    assert saved()["y"].tolist() == [9, 0, 0, 0, 9, 0, 1, 0]


@pytest.fixture
def profile(nnprofile, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "measure_peaks", lambda device, seconds: Peaks(1e11, None, None, None, 1e10, 1e10))

    def call(*arguments):
        flags = ["--seconds", "0", "--no-startup", "--layers", "--json", "profile.json", "--html", "profile.html"]
        text = nnprofile(*arguments, *flags).succeeded()
        return " ".join(text.split()), json.loads((tmp_path / "profile.json").read_text())["batches"]

    return call


def work(batch):
    return [(kernel["kernel"], kernel["launches"], kernel["flops"]) for kernel in batch["kernels"]]


def test_a_range_is_measured_at_its_middle_or_where_asked(profile, tmp_path):
    bundle = write(tmp_path / "bundle", "x", "y", [shifting(1, length=(1, 8)), shifting(1, length=(9, 100))])
    text, (batch,) = profile(bundle)
    assert "Measured at length=50" in text
    assert (batch["shapes"], batch["dims"], work(batch)) == ({"x": [1, 50]}, {"length": 50}, [("shift", 1, 50)])
    text, batches = profile(bundle, "--dim", "length=4,20", "--batch", "9")
    assert "Measured at" not in text
    assert list(map(work, batches)) == [[("shift", 3, 36)], [("shift", 3, 180)]]
    assert profile(bundle, "--shape", "x=3x7")[1][0]["shapes"] == {"x": [3, 7]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dim length=101", "compile it with --dim length=0..101"),
        ("--dim length=1..5", "measured at single sizes"),
        ("--dim seq=3", "the bundle's dimensions are ['length', 'rows']"),
        ("--shape y=1x2", "the bundle's inputs are ['x']"),
        ("--shape x=2", "the input has rank 2"),
        ("--shape x=1x2 --dim length=3", "--dim and --shape disagree"),
    ],
)
def test_points_that_are_not_served(nnprofile, tmp_path, flags, cause):
    refusal = nnprofile(write(tmp_path / "bundle", "x", "y", [shifting(1)]), *flags.split()).refused()
    assert cause in " ".join(refusal.split())


def test_the_trips_of_a_loop_are_summed_at_their_live_costs(profile, tmp_path):
    costs = {"flops": size(3), "costs": [[3, "mul", size(1), 10]]}
    body = [launch("shift", 1, "input0 output0", size(1), **costs), {"compute": [[1, "add", size(1), -1]]}]
    steps = [
        launch("positives", 1, "input0 arena0+64 arena0", size(0)),
        {"read": 1, "tensor": tensor("arena0")},
        {"while": size(1), "launches": body},
    ]
    described = plan([port(size(0), bound=[9])], [port(1)], steps, dims=[dim("n", 1, 9, 0, (0, 0))])
    _, (batch,) = profile(write(tmp_path / "bundle", "x", "y", [described]), "--dim", "n=4")
    assert work(batch) == [("positives", 1, 1), ("shift", 4, 40 + 30 + 20 + 10)]


def test_a_state_is_held_at_one_length(profile, tmp_path):
    _, batches = profile(sketches.decoder(tmp_path / "bundle"), "--dim", "seq=2", "--dim", "past=3,12")
    assert [(batch["shapes"], batch["dims"]) for batch in batches] == [
        ({"x": [2], "mask": [past + 2]}, {"seq": 2, "past": past}) for past in (3, 12)
    ]
