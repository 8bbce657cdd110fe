"""The nnrun command."""

import numpy as np
import pytest
from PIL import Image

from tests.commands.samples import DIGITS, classifier, floats, hostile_names, is_plain_text, one_layer, with_open_axis
from tests.compiled import compile_model
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime

MODEL = classifier(batch="n")
LABELS = ["ant", "bee", "cow [red]", "dög", "eel"]


def scores(x):
    return run_onnxruntime(MODEL, {"x": x})["y"]


def picture(path, height, width, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def planes(*images):
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return compile_model(MODEL, tmp_path_factory.mktemp("classifier"), batch=2)


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """A bundle that hands back the 3x6x8 image that it is given."""
    return compile_model(one_layer("Identity", floats(1, 3, 6, 8)), tmp_path_factory.mktemp("mirror"))


@pytest.fixture
def outputs(nnrun, tmp_path):
    def call(*arguments):
        assert nnrun(*arguments, "-o", tmp_path / "out.npz").succeeded() == ""
        with np.load(tmp_path / "out.npz") as saved:
            return dict(saved)

    return call


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_files_of_every_kind_are_joined_in_order(bundle, outputs):
    x = floats(6, 3, 6, 8)
    np.save("a.npy", x[:1])
    np.savez("b.npz", x=x[1:2], unrelated=x)
    np.savez_compressed("c.npz", x[2:5])
    np.save("d.npy", np.asfortranarray(x[5:].astype(">f4")))
    image = planes(picture("e.PNG", 6, 8))
    saved = outputs(bundle, "a.npy", "b.npz", "c.npz", "d.npy", "e.PNG")["y"]
    for row, expected in zip(saved, scores(np.concatenate([x, image])), strict=True):
        assert_close(row, expected)


def test_a_folder_of_images_with_mean_and_scale(bundle, outputs, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "notes.txt").touch()
    images = planes(*(picture(f"photos/{n}.png", 6, 8, seed=n) for n in range(5)))
    expected = scores((images - np.float32([124, 116, 104])[:, None, None]) / 64)
    assert_close(outputs(bundle, "photos", "--mean", "124,116,104", "--scale", "1/64")["y"], expected)


def test_rows_that_mix_are_never_joined(outputs, tmp_path):
    model, x = one_layer("Softmax", floats(2, 3), axis=0, batch="n"), floats(2, 2, 3)
    for number, part in enumerate(x):
        np.save(f"{number}.npy", part)
    expected = np.concatenate([run_onnxruntime(model, {"x": part})["y"] for part in x])
    assert_close(outputs(compile_model(model, tmp_path, batch=[2, 4]), "0.npy", "1.npy")["y"], expected)


def test_several_inputs_by_position_or_by_name(nnrun, outputs, tmp_path):
    a, b = floats(1, 4), floats(1, 4, seed=1)
    bundle = compile_model(make_model([node("Sub", "b a", "file")], {"b": b, "a": a}, ["file"]), tmp_path)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", a=a, b=b)
    assert_close(outputs(bundle, "b.npy", "a.npy", "both.npz")["file"], np.concatenate([b - a, b - a]))
    assert "the model's inputs are ['b', 'a']" in nnrun(bundle, "b.npy", "both.npz").refused()


def test_resizing(mirror, outputs):
    wide = picture("wide.png", 6, 12)
    assert_close(outputs(mirror, "wide.png")["y"], planes(wide[:, 2:10]))
    assert_close(outputs(mirror, "wide.png", "--bgr")["y"], planes(wide[:, 2:10, ::-1]))
    large = picture("large.png", 10, 12)
    assert_close(outputs(mirror, "large.png", "--resize", "10")["y"], planes(large[2:8, 2:10]))
    ramp = np.broadcast_to(np.arange(0, 160, 10, dtype=np.uint8), (6, 16))  # Halving it averages pairs of columns.
    Image.fromarray(ramp.copy()).save("ramp.png")
    stretched = outputs(mirror, "ramp.png", "--resize", "stretch")["y"]
    assert (stretched[..., 1:-1] == np.arange(25, 140, 20)).all()


def test_images_are_read_as_a_viewer_shows_them(mirror, outputs):
    upright, exif = picture("plain.png", 6, 8), Image.Exif()
    exif[0x0112] = 6  # Stored a quarter turn anticlockwise.
    Image.fromarray(np.rot90(upright).copy()).save("turned.png", exif=exif)
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert_close(outputs(mirror, "turned.png", "deep.png")["y"], planes(upright, upright[..., [0, 0, 0]]))


def test_transparent_parts_show_the_background(mirror, nnrun, outputs):
    Image.new("RGBA", (8, 6), (255, 0, 0, 51)).save("red.png")
    assert (outputs(mirror, "red.png")["y"].T == [[255], [204], [204]]).all()
    assert (outputs(mirror, "red.png", "--background", "#0000ff")["y"].T == [[51], [0], [204]]).all()
    assert "expected a colour" in nnrun(mirror, "red.png", "--background", "nothing").refused(2)


def test_an_image_takes_the_nearest_compiled_size(nnrun, outputs, tmp_path):
    bundle = compile_model(
        with_open_axis(one_layer("Identity", floats(1, 3, 6, 8)), 3, "w"), tmp_path, dim={"w": [8, 16]}
    )
    wide = picture("wide.png", 6, 18)
    picture("narrow.png", 6, 8)
    assert_close(outputs(bundle, "wide.png")["y"], planes(wide[:, 1:17]))
    apart = outputs(bundle, "wide.png", "narrow.png")
    assert {name: array.shape for name, array in apart.items()} == {"y/0": (1, 3, 6, 16), "y/1": (1, 3, 6, 8)}


def test_top_classes_with_labels(bundle, nnrun, tmp_path):
    np.save("x.npy", x := floats(2, 3, 6, 8))
    (tmp_path / "labels.txt").write_bytes("\r\n".join([*LABELS, ""]).encode("utf-8-sig"))
    lines = nnrun(bundle, "x.npy", "--top", "2", "--labels", "labels.txt").succeeded().splitlines()
    assert lines[::3] == ["x.npy[0]", "x.npy[1]"]
    for row, listed in zip(scores(x), (lines[1:3], lines[4:6]), strict=True):
        for best, (index, score, label) in zip(
            np.argsort(-row), (line.split(None, 2) for line in listed), strict=False
        ):
            assert (int(index), label) == (best, LABELS[best])
            assert float(score) == pytest.approx(row[best], rel=1e-4, abs=5e-5)


def test_a_folded_bundle_reads_handwritten_digits(nncompile, nnrun, tmp_path):
    with np.load(DIGITS.with_name("digits_heldout.npz")) as held_out:
        images, labels = held_out["images"][:7, 0], held_out["labels"][:7]
    for number, image in enumerate(images):
        Image.fromarray(image * 15).save(f"{number}.png")
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    (tmp_path / "names").write_text("\n".join(names))
    nncompile(DIGITS, "-o", "b", "--batch", "4", "--image", "x", "--scale", "1/15", "--argmax", "logits").succeeded()
    lines = nnrun("b", ".", "--labels", "names").succeeded().splitlines()
    assert [line.split() for line in lines[1::2]] == [[str(label), names[label]] for label in labels]
    assert "takes the bytes as they are" in nnrun("b", "0.png", "--scale", "1/15").refused()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gone.npy", "'gone.npy': No such file"),
        ("empty", "holds no arrays or images"),
        ("good.npy double.npy", "'double.npy': input 'x' must be float32, not float64"),
        ("flat.npy", "the bundle takes x=Nx3x6x8"),
        ("cut.npy", "'cut.npy' is damaged"),
        ("pickled.npy", "does not hold plain NumPy arrays"),
        ("text.npz", "'text.npz' is damaged"),
        ("other.npz", "it holds ['a', 'b'], and the model's inputs are ['x']"),
        ("six.txt", "not a .npy file, a .npz file or an image"),
        ("cut.png", "cannot be decoded"),
        ("good.png --resize 4", "smaller than the input"),
        ("good.png --mean 1,2", "--mean has 2 values"),
        ("good.npy --mean 1", "applies only to images"),
        ("good.npy --labels six.txt", "scores 5 classes, and there are 6 labels"),
        ("good.npy --labels gone.txt", "cannot read the labels"),
        ("good.npy -o gone/out.npz", "cannot write"),
    ],
)
def test_refusals(arguments, cause, bundle, nnrun, tmp_path):
    x = floats(1, 3, 6, 8)
    for name, array in {"good": x, "double": x.astype(float), "flat": x.ravel(), "pickled": np.array([{}])}.items():
        np.save(name, array)
    np.savez("other.npz", a=x, b=x)
    picture("good.png", 6, 8)
    (tmp_path / "empty").mkdir()
    for end in ("npy", "png"):
        (tmp_path / f"cut.{end}").write_bytes((tmp_path / f"good.{end}").read_bytes()[:150])
    for name in ("six.txt", "text.npz"):
        (tmp_path / name).write_text("a\nb\nc\nd\ne\nf\n")
    assert cause in nnrun(bundle, *arguments.split()).refused()


def test_what_is_not_a_bundle(nnrun, tmp_path):
    assert "compile it first" in nnrun(DIGITS, "x.npy").refused()
    assert "is not a bundle" in nnrun(tmp_path, "x.npy").refused()
    assert "INPUT" in nnrun(tmp_path).refused(2)


def test_names_stay_text(nnrun, outputs, tmp_path):
    model = hostile_names()
    bundle, file = compile_model(model, tmp_path), "[red]\x1b[2J\n.npy"
    np.save(file, np.float32([[1, 2, 3, 4.5]]))
    text = nnrun(bundle, file).succeeded()
    assert is_plain_text(text)
    assert text.splitlines()[0] == r"[red]\x1b[2J\n.npy" and text.endswith(" é: float32 1x4: -1 -2 -3 -4.5\n")
    assert list(outputs(bundle, file)) == [model.graph.output[0].name.replace("../", "..%2F")]
