"""Damaged files end in a graph or a refusal. MUTATIONS sets how many are tried for each file."""

import os
import random
import re
import tarfile

import pytest

from nncompiler.frontends import open_model
from nncompiler.frontends.nnef.container import Archive
from nncompiler.frontends.nnef.tensors import read_tensor
from nncompiler.ir import CompileError, TensorType
from nncompiler.ir.verifier import verify
from tests.frontends import test_caffe, test_dlprim, test_nnir
from tests.frontends.formats import BLOCKS, FILTER, layer, nnef_tensor, save_caffe, save_dlprim, save_nnir, write

COUNT = int(os.environ.get("MUTATIONS", "300"))
WORD = re.compile(rb'"[^"\n]*"|[\w.-]+')
VALUES = [b"0", b"1", b"2", b"3", b"7", b"-1", b"-9", b"0.5", b"4294967295", b"99999999999999999999", b"1e999", b"NaN"]
VALUES += [b"", b'""', b"[]", b"[[1]]", b"{}", b"null", b"true", b'"x"', b"1,2,3", b"[0, 0]", b"\xff"]


def damage_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([64, 512, len(data)])))
    noise = rng.randbytes(rng.choice([1, 1, 4]))
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + 1 :],
            data[:at] + noise + data[at:],
            *[data[:at] + noise + data[at + len(noise) :]] * 4,
        ]
    )


def damage_words(data, rng):
    """Mostly change a value, so that the damage gets past the parser."""
    words = list(WORD.finditer(data))
    numbers = [word for word in words if word[0][-1:].isdigit()]
    word = rng.choice(rng.choice([words, numbers or words]))
    return data[: word.start()] + rng.choice([rng.choice(VALUES), rng.choice(words)[0]]) + data[word.end() :]


def count_refusals(attempt, count=COUNT):
    refusals = 0
    for seed in range(count):
        try:
            attempt(random.Random(seed))
        except CompileError:
            refusals += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return refusals


def load(path, **options):
    source = open_model(path, **options)
    verify(source.build({port.name: port.shape or (2, 4, 7, 6) for port in source.inputs}))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("dlprim", "net.json"),
        ("dlprim", "net.dlp"),
        ("caffe", "net.prototxt"),
        ("caffe", "net.caffemodel"),
        ("nnir", "graph.nnir"),
    ],
)
def test_damaged_files(format, name, tmp_path):
    model = BLOCKS[format](tmp_path)
    data = (tmp_path / name).read_bytes()

    def attempt(rng):
        write(tmp_path / name, rng.choice([damage_bytes, damage_words])(data, rng))
        load(model)

    assert 0 < count_refusals(attempt) < COUNT


def test_a_damaged_caffemodel_alone(tmp_path):
    data = test_caffe.snapshot()
    assert 0 < count_refusals(lambda rng: load(write(tmp_path / "net.caffemodel", damage_bytes(data, rng)))) < COUNT


def one_operator(format, folder, rng):
    if format == "dlprim":
        entry = rng.choice(test_dlprim.CASES)[0]
        feeds = {name: test_dlprim.FEEDS[name] for name in entry["inputs"]}
        return save_dlprim(folder, [entry], feeds)
    if format == "caffe":
        type, settings, bottoms, *_ = rng.choice(test_caffe.CASES).values
        return save_caffe(
            folder, layer(type, settings, bottoms), {name: test_caffe.FEEDS[name] for name in bottoms.split()}
        )
    node = rng.choice(list(test_nnir.CASES))
    names = node.split("|")[1].split(",")
    feeds, weights = (
        {name: x for name, x in group.items() if name in names} for group in (test_nnir.FEEDS, test_nnir.WEIGHTS)
    )
    return save_nnir(folder, [node], feeds, weights) / "graph.nnir"


@pytest.mark.parametrize("format", ["dlprim", "caffe", "nnir"])
def test_damaged_operators(format, tmp_path):
    def attempt(rng):
        path = one_operator(format, tmp_path, rng)
        load(write(path, damage_words(path.read_bytes(), rng)), random_weights=True)

    assert 0 < count_refusals(attempt, 3 * COUNT) < 3 * COUNT


def test_damaged_nnef_tensors():
    data, type = nnef_tensor(FILTER), TensorType(FILTER.dtype, FILTER.shape)
    assert 0 < count_refusals(lambda rng: read_tensor(damage_bytes(data, rng), type, None)) < COUNT


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_damaged_nnef_archives(mode, tmp_path):
    with tarfile.open(tmp_path / "model.tar", mode) as archive:
        archive.add(BLOCKS["nnef"](tmp_path / "model").parent, ".")
    data = (tmp_path / "model.tar").read_bytes()
    assert count_refusals(lambda rng: Archive(write(tmp_path / "model.tar", damage_bytes(data, rng))).graph()) > 0
