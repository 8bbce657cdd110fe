"""`--check` on data that normal inputs do not stand for: its own extreme ones, and the user's."""

import numpy as np
import pytest

import nncompiler
from nncompiler.bundle.kernels import KernelFiles
from nncompiler.runtime.executable import Executable
from nncompiler.schedule.algorithms import winograd
from tests.commands.open_models import I64, decoder, ints, open_model, segmenter, tagger, tagger_feeds
from tests.kernels.contractions import normal
from tests.onnx_models import make_model, node, save

RANDOM = np.random.default_rng(0)


def sabotage(monkeypatch, old, new):
    honest = KernelFiles.sources
    monkeypatch.setattr(KernelFiles, "sources", lambda self: ((n, s.replace(old, new)) for n, s in honest(self)))


def rows_model():
    return make_model([node("Atan", "x", "y", name="arc")], {"x": normal(RANDOM, 1, 8)}, batch="n")


def test_extreme_inputs_find_a_tile_that_spreads_its_error(nncompile, tmp_path, out, monkeypatch):
    feeds, weights = {"x": normal(RANDOM, 1, 8, 14, 14)}, {"w": normal(RANDOM, 16, 8, 3, 3)}
    model = make_model([node("Conv", "x w", "y", name="conv")], feeds, weights=weights)
    command = save(model, tmp_path), "-o", out, "--conv", "winograd", "--check"
    nncompile(*command).succeeded()
    monkeypatch.setattr(winograd, "_DYNAMIC_RANGE", 1e30)
    assert "for wide-ranged inputs" in nncompile(*command).refused()
    sabotage(monkeypatch, "if (unheard)", "if (0)")
    message = nncompile(*command).refused()
    assert "for sparse inputs" in message and "'conv' (winograd)" in message


def test_extreme_inputs_are_not_held_against_an_ill_conditioned_model(nncompile, tmp_path, out):
    nodes = [node("MatMul", "x w", "a"), node("Sin", "a", "y")]
    model = make_model(nodes, {"x": normal(RANDOM, 40, 50)}, weights={"w": normal(RANDOM, 50, 30)})
    assert "Check passed" in nncompile(save(model, tmp_path), "-o", out, "--check").succeeded()


def test_every_row_of_the_users_inputs_is_checked(nncompile, tmp_path, out, monkeypatch):
    x = normal(RANDOM, 7, 8)
    x[6, 3] = 12.5
    np.savez(tmp_path / "own.npz", x=x)
    command = save(rows_model(), tmp_path), "-o", out, "--batch", "1,4", "--target", "generic,vector_width=1"
    assert "Check passed" in nncompile(*command, "--check-inputs", tmp_path / "own.npz").succeeded()
    sabotage(monkeypatch, "atan(t", "atan(t0 == 12.5f ? 0.0f : t")
    nncompile(*command, "--check").succeeded()
    message = nncompile(*command, "--check-inputs", tmp_path / "own.npz").refused()
    assert "for the inputs in 'own.npz'" in message and "'arc'" in message


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"a": np.ones(1), "b": np.ones(1)}, r"it holds \['a', 'b'\], and the model's inputs are \['x'\]"),
        ({"x": np.ones((2, 8))}, "must be float32, not float64"),
        ({"x": np.ones(8, "f")}, "it holds x=8, but the plans are for x=1x8"),
        ({"x": np.ones((0, 8), "f")}, "it holds x=0x8"),
        ({"x": np.array([None])}, "does not hold plain NumPy arrays"),
        (b"not an archive", "does not hold plain NumPy arrays"),
        (None, "No such file"),
    ],
)
def test_unusable_inputs_are_refused_by_name(arrays, complaint, tmp_path, out):
    path = tmp_path / "own.npz"
    if isinstance(arrays, bytes):
        path.write_bytes(arrays)
    elif arrays:
        np.savez(path, **arrays)
    with pytest.raises(nncompiler.CompileError, match=f"own.npz.*{complaint}"):
        nncompiler.compile(save(rows_model(), tmp_path), out, check_inputs=path)
    assert not out.exists()


def test_ranges_are_checked_at_both_ends_and_between(nncompile, tmp_path, out, monkeypatch):
    shapes, honest = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda *call: shapes.append(call[1]["x"].shape) or honest(*call))
    command = save(segmenter(), tmp_path), "-o", out, "--shape", "x=1..3x3x1..21x2..9", "--check"
    assert "Check passed" in nncompile(*command).succeeded()
    sides = {shape[2:] for shape in shapes}
    assert {(2, 2), (20, 8)} < sides and len(sides) > 4 and {1, 3} <= {shape[0] for shape in shapes}


def test_a_fault_at_a_live_size_is_traced_to_its_layer(nncompile, tmp_path, out, monkeypatch):
    feeds = tagger_feeds(19, 7)
    np.savez(tmp_path / "own.npz", **feeds)
    command = save(tagger(), tmp_path), "-o", out, "--dim", "seq=0..30", "--no-fuse"
    assert "Check passed" in nncompile(*command, "--check-inputs", tmp_path / "own.npz").succeeded()
    np.savez(tmp_path / "long.npz", **tagger_feeds(1, 31))
    assert "seq=0..30" in nncompile(*command, "--check-inputs", tmp_path / "long.npz").refused()
    sabotage(monkeypatch, "atan(", "sinh(")
    assert "the first layer that differs is 'arc'" in nncompile(*command, "--check").refused()


def test_state_is_checked_through_later_calls(nncompile, tmp_path, out, monkeypatch):
    flags = "--state", "present.*=past.*", "--dim", "seq=1..4", "--dim", "past=0..6", "--batch", "1"
    np.savez(tmp_path / "own.npz", ids=ints(3, 9)[None], mask=ints(1, 1)[None])
    command = save(decoder(1), tmp_path), "-o", out, *flags, "--check-inputs", tmp_path / "own.npz"
    assert "Check passed" in nncompile(*command).succeeded()
    nodes = [node("Add", "x held", "y"), node("Atan", "x", "kept")]
    command = save(open_model(nodes, {"x": [1, 9], "held": [1, 9]}, ["y", "kept"]), tmp_path), "-o", out
    sabotage(monkeypatch, "atan(", "sinh(")
    assert "in call 2, output 'y' is off" in nncompile(*command, "--state", "kept=held", "--check").refused()


def test_inputs_that_pass_the_bound_are_left_out(nncompile, tmp_path, out, monkeypatch):
    """The count is 100 times an input, which is 0 or 1, plus `least`."""

    def counting(least):
        nodes = [node("Mul", "n many", "m"), node("Add", "m least", "count"), node("Range", "zero count one", "steps")]
        nodes += [node("Cast", "steps", "x", to=1), node("Atan", "x", "y", name="arc")]
        weights = {"many": np.int64(100), "least": np.int64(least), "zero": np.int64(0), "one": np.int64(1)}
        return save(open_model(nodes, {"n": (I64, [])}, weights=weights), tmp_path), "-o", out, "--bound", "64"

    assert "give it some with --check-inputs" in nncompile(*counting(65), "--check").refused()
    np.savez(tmp_path / "own.npz", n=np.int64(0))
    own = "--check-inputs", tmp_path / "own.npz"
    assert "larger --bound" in nncompile(*counting(65), *own).refused()
    assert "Check passed" in nncompile(*counting(20), *own).succeeded()
    sabotage(monkeypatch, "atan(", "sinh(")
    assert "'arc'" in nncompile(*counting(20), *own).refused()
