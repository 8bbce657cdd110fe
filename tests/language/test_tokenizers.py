"""Tokenizers and chat templates, as the frontends find them in folders and in GGUF files."""

import json
import re
from itertools import pairwise

import pytest
import transformers
from tokenizers import Tokenizer

from nncompiler.frontends.decoders.tokenizers import text_of_folder, text_of_gguf
from nncompiler.ir import CompileError
from tests.language.vocabularies import (
    SAMPLES,
    SPECIAL,
    TEMPLATE,
    byte_level,
    byte_level_keys,
    pieces,
    sentencepiece_keys,
)


def converted(keys):
    return Tokenizer.from_str(text_of_gguf(keys).tokenizer)


def peer(kind="GPT2Tokenizer"):
    tokens, merges = byte_level()
    vocabulary = {token: index for index, token in enumerate(tokens)}
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return getattr(transformers, kind)(vocabulary, merges, extra_special_tokens=SPECIAL[3:], **names)


@pytest.mark.parametrize(("pre", "kind"), [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_byte_level_tokens_are_those_of_transformers(pre, kind):
    ours, theirs = converted(byte_level_keys(pre)), peer(kind)
    for text in [*SAMPLES, "cafe\u0301"]:
        assert ours.encode(text).ids == theirs.encode(text)
    assert [ours.decode(ours.encode(text).ids, skip_special_tokens=False) for text in SAMPLES] == SAMPLES


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("default", "WE|'|LL| getIt|'|s| |123|45| |(|x|)./|\n\n | y"),
        ("gpt-2", "WE|'|LL| getIt|'s| 12345| (|x|)./|\n\n | y"),
        ("smollm", "WE|'|LL| getIt|'s| |1|2|3|4|5| (|x|)./|\n\n | y"),
        ("llama-bpe", "WE|'LL| getIt|'s| |123|45| (|x|)./\n\n| | y"),
        ("qwen2", "WE|'LL| getIt|'s| |1|2|3|4|5| (|x|)./\n\n| | y"),
        ("tekken", "WE|'LL| get|It|'s| |1|2|3|4|5| (|x|)./\n\n| | y"),
        ("gpt-4o", "WE'LL| get|It's| |123|45| (|x|)./\n\n| | y"),
    ],
)
def test_each_pattern_cuts_its_own_words(pre, words):
    words = words.split("|")
    text = "".join(words)
    cuts = converted(byte_level_keys(pre)).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in cuts] == words


def test_llama_3_takes_a_word_that_no_merge_makes():
    tokens = [*byte_level()[0][:-1], "zebra"]
    keys = {"tokens": tokens, "merges": [], "add_bos_token": False}
    assert converted(byte_level_keys("llama-bpe", **keys)).encode("zebra").tokens == ["zebra"]
    assert converted(byte_level_keys("qwen2", **keys)).encode("zebra").tokens == list("zebra")


def by_best_scores(text):
    """SentencePiece's own algorithm, which has no list of merges."""
    parts = list(text.replace(" ", "▁"))
    while pairs := [(-pieces()[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in pieces()]:
        _, at = min(pairs)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [
        each for part in parts for each in ([part] if part in pieces() else map("<0x{:02X}>".format, part.encode()))
    ]


@pytest.mark.parametrize("prefix", [" ", ""])
def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(prefix):
    ours = converted(sentencepiece_keys(add_space_prefix=bool(prefix)))
    for text in SAMPLES:
        expected = ["<s>"]
        for part in filter(None, re.split(r"(<\|end\|>|   )", text)):
            expected += [part] if part in ("<|end|>", "   ") else by_best_scores(prefix + part)
        assert ours.encode(text).tokens == expected
    assert ours.decode(ours.encode(" a🦙 fox").ids) == " a🦙 fox"


def test_a_user_defined_token_is_whole_and_is_printed():
    ours = converted(sentencepiece_keys(add_space_prefix=False))
    encoded = ours.encode("a<think>a")
    assert encoded.tokens == ["<s>", "a", "<think>", "a"] and ours.decode(encoded.ids) == "a<think>a"


def test_the_markers_of_phi_3_swallow_white_space():
    ours = converted(sentencepiece_keys() | {"general.architecture": "phi3"})
    assert ours.encode("<|end|>\n fox").ids == ours.encode("<|end|>fox").ids


@pytest.mark.parametrize(
    ("keys", "frame"),
    [
        (byte_level_keys(), []),
        (byte_level_keys("llama-bpe"), [1]),
        (byte_level_keys(add_bos_token=True, add_eos_token=True), [1, 2]),
        (sentencepiece_keys(), [1]),
        (sentencepiece_keys(add_bos_token=False), []),
    ],
)
def test_the_file_says_which_tokens_frame_a_text(keys, frame):
    assert converted(keys).encode("").ids == frame


def test_a_file_gives_its_template_and_the_names_in_it():
    text = text_of_gguf(sentencepiece_keys())
    assert text.chat_template == TEMPLATE
    assert text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_a_model_may_have_no_tokenizer(tmp_path):
    assert text_of_folder(tmp_path) is text_of_gguf({}) is text_of_gguf({"tokenizer.ggml.model": "none"}) is None


def test_lists_of_different_lengths_are_refused():
    with pytest.raises(CompileError, match="scores has 2 entries, for 384 tokens"):
        text_of_gguf(sentencepiece_keys(scores=[0.0, 0.0]))


def test_a_folder_that_transformers_saved(tmp_path):
    theirs = peer()
    theirs.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    theirs.save_pretrained(tmp_path)
    text = text_of_folder(tmp_path)
    assert text.chat_template == TEMPLATE and text.special_tokens == theirs.special_tokens_map
    assert [Tokenizer.from_str(text.tokenizer).encode(each).ids for each in SAMPLES] == theirs(SAMPLES).input_ids


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("tokenizer_config.json", TEMPLATE),
        ("tokenizer_config.json", [{"name": "rag", "template": "?"}, {"name": "default", "template": TEMPLATE}]),
        ("chat_template.json", TEMPLATE),
    ],
)
def test_older_folders_with_byte_order_marks(tmp_path, name, template):
    files = {
        "tokenizer.json": {"model": {}},
        "special_tokens_map.json": {"bos_token": {"content": "<é>"}, "additional_special_tokens": ["<a>"]},
        name: {"chat_template": template, "add_bos_token": True, "pad_token": None},
    }
    for file, content in files.items():
        (tmp_path / file).write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8-sig", newline="\r\n")
    text = text_of_folder(tmp_path)
    assert (text.tokenizer, text.chat_template) == ('{"model": {}}', TEMPLATE)
    assert text.special_tokens == {"bos_token": "<é>"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"model', "not valid JSON"), ("[]", "JSON object"), ("version https://git-lfs.github.com", "Git LFS")],
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CompileError, match=f"tokenizer.json: .*{cause}"):
        text_of_folder(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [("ggml.tokens", 5), ("ggml.scores", ["a"]), ("ggml.pre", ["a"]), ("ggml.bos_token_id", "a"), ("chat_template", 5)],
)
def test_a_key_of_the_wrong_type_is_named(key, value):
    with pytest.raises(CompileError, match=f"'tokenizer.{key}': it must be"):
        text_of_gguf({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"], f"tokenizer.{key}": value})
