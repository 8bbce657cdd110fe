"""Label files as they are published and saved."""

import json

import pytest

from nncompiler.cli.common import CommandError
from nncompiler.cli.running.labels import read_labels

NAMES = ["[PAD]", "dög", "tench, Tinca tinca", "7 up", *"abcdefgh"]
BY_INDEX = dict(sorted(enumerate(NAMES), key=lambda item: str(item[0])))  # With 10 before 2, as in a config.
BY_NAME = {name: index for index, name in BY_INDEX.items()}
FORMS = {
    "unix.txt": "\n".join(NAMES) + "\n\n",
    "windows.txt": "\r\n".join(NAMES),
    "mac.txt": "\r".join(NAMES),
    "list.json": json.dumps(NAMES, ensure_ascii=False),
    "list.txt": json.dumps(NAMES, indent=2),
    "by_index.json": json.dumps(BY_INDEX, indent=2),
    "by_name.json": json.dumps(BY_NAME),
    "python.txt": repr(BY_INDEX),
    "config.json": json.dumps({"architectures": ["ResNet"], "id2label": BY_INDEX, "label2id": {"LABEL_0": 0}}),
    "timm.json": json.dumps({"num_classes": 12, "label_names": NAMES}),
}


@pytest.fixture
def read(tmp_path):
    def call(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name)

    return call


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_names(name, read, capsys):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        assert read(name, FORMS[name], encoding) == NAMES
    assert not capsys.readouterr().err


def test_names_that_are_pairs_or_numbers(read):
    assert read("keras.json", '{"1": ["n02", "goldfish"], "0": ["n01", "tench"]}') == ["n01 tench", "n02 goldfish"]
    assert read("folders.json", '{"1": 0, "10": 1, "2": 2}') == ["1", "10", "2"]


@pytest.mark.parametrize(
    ("text", "doubt"),
    [("cat\n\ndog", "line 2 is blank"), ("id,name\n0,cat\n1,dog", "line 2 is numbered 0, but by its place")],
)
def test_a_line_that_may_shift_the_names_is_announced(text, doubt, read, capsys):
    assert read("labels.txt", text) == text.split("\n")
    assert doubt in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dög\ncat", "encoding is not UTF-8"),
        ("\n", "empty"),
        ('[\n"cat",\n"dog"', "not valid JSON.*line 3"),
        ('// Exported.\n["cat", "dog"]', "not valid JSON.*line 1"),
        ('{"1": "cat", "2": "dog"}', "no name for class 0"),
        ('{"cat": 0, "dog": 0}', "no name for class 1"),
        ('{"model_type": "resnet"}', "not a list of names"),
        ("[]", "not a list of names"),
        ('[{"id": 1, "name": "cat"}]', "where a name should be"),
    ],
)
def test_refusals(text, cause, read):
    with pytest.raises(CommandError, match=rf"labels\.json.*{cause}"):
        read("labels.json", text, "cp1252")
