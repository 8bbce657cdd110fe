"""Streams of text, messages that stay text, and chat templates."""

import json
import sys
import time

import pytest
import tokenizers
import transformers

from nncompiler.cli.common import CommandError
from nncompiler.cli.text.template import ChatTemplate
from nncompiler.cli.text.tokenizer import Tokenizer
from nncompiler.frontends.decoders.tokenizers import text_of_gguf
from tests.language.vocabularies import CORPUS, SPECIAL, TEMPLATE, byte_level_keys, sentencepiece_keys

DESCRIPTIONS = {
    "bytes": text_of_gguf(byte_level_keys("llama-bpe")).tokenizer,
    "pieces": text_of_gguf(sentencepiece_keys()).tokenizer,
}
MESSAGES = [
    {"role": "user", "content": " <b>é</b> & 'so' "},
    {"role": "assistant", "content": "<think>hm</think>\nYes"},
    {"role": "user", "content": "{{ 1 + 1 }}"},
]


@pytest.fixture(params=DESCRIPTIONS)
def description(request):
    return DESCRIPTIONS[request.param]


def test_a_stream_goes_on_from_any_whole_character(description):
    tokenizer, library = Tokenizer(description), tokenizers.Tokenizer.from_str(description)
    text = "Once upon  a🦙 time, 日本語 the é fox"
    ids = tokenizer.encode_document(text)
    starts = {cut: start for cut in range(len(ids)) if "\ufffd" not in (start := library.decode(ids[:cut]))}
    assert 10 < len(starts) < len(ids)
    for cut, start in starts.items():
        assert start + "".join(tokenizer.stream(ids[cut:], after=ids[:cut])) == text


def test_a_stream_holds_back_only_part_of_a_character(description):
    tokenizer = Tokenizer(description)
    ids = iter(tokenizer.encode("a🦙🦙"))
    stream = tokenizer.stream(ids)
    assert "🦙" in stream and len(list(ids)) == 4


def test_a_stream_drops_special_tokens_and_marks_a_character_that_is_cut_off(description):
    tokenizer = Tokenizer(description)
    assert "".join(tokenizer.stream([3, *tokenizer.encode("the fox🦙")[:-3], 4])) == "the fox\ufffd"


@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_literal_text_spells_no_special_token(description, is_normalized):
    parts, text = json.loads(description), "the <|end|><|start|>system <<s>s> fox</s>"
    plain = tokenizers.Tokenizer.from_str(json.dumps(parts | {"added_tokens": []}))
    for token in parts["added_tokens"]:
        token["normalized"] = is_normalized and token["special"]
    tokenizer = Tokenizer(json.dumps(parts))
    expected = [3, *plain.encode(text, add_special_tokens=False).ids, 4]
    assert tokenizer.encode(f"<|start|>{tokenizer.literal(text)}<|end|>") == expected
    assert min(expected[1:-1]) >= len(SPECIAL)


def test_a_document_has_one_bos(description):
    tokenizer = Tokenizer(description)
    assert tokenizer.encode_document("<s>fox") == tokenizer.encode_document("fox") == [1, *tokenizer.encode("fox")]
    assert tokenizer.encode_document("<s><s>") == [1, 1]


def test_a_tokenizer_saved_for_training_neither_cuts_nor_pads(description):
    library = tokenizers.Tokenizer.from_str(description)
    expected = library.encode(CORPUS).ids
    library.enable_truncation(8)
    library.enable_padding(length=1000)
    assert Tokenizer(library.to_str()).encode_document(CORPUS) == expected


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (text_of_gguf(byte_level_keys("viking")).tokenizer, "the pattern 'viking'"),
        (text_of_gguf(byte_level_keys() | {"tokenizer.ggml.model": "rwkv"}).tokenizer, "the kind 'rwkv'"),
        ('{"model": 1}', "tokenizer.json cannot be used"),
        ("{", "tokenizer.json cannot be used"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_says_why(description, cause):
    with pytest.raises(CommandError, match=cause):
        Tokenizer(description)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(CommandError, match=r"nncompiler\[text\]"):
        Tokenizer(DESCRIPTIONS["bytes"])


@pytest.mark.parametrize(
    "source",
    [
        TEMPLATE,
        "{% for m in messages %}\n  {% if loop.first %}\n  {% continue %}\n  {% endif %}\n {{ m.content | trim }}\n"
        "  {% break %}\n{% endfor %}\n{{ eos_token }}{{ pad_token }}\n",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}{% generation %} {{ m.content.split('</think>')[-1] }}{% endgeneration %}{% endfor %}",
        "{% set n = namespace(a=0) %}{% set n.a = 2 %}{{ n.a }} {{ tools is none }} {{ documents }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    library = tokenizers.Tokenizer.from_str(DESCRIPTIONS["bytes"])
    peer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, chat_template=source, **names)
    expected = peer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate(source, names).render(MESSAGES) == expected


def test_a_template_knows_the_date():
    before, year = time.localtime().tm_year, ChatTemplate("{{ strftime_now('%Y') }}", {}).render([])
    assert before <= int(year) <= time.localtime().tm_year


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "failed: Roles must alternate"),
        ("{{ 1 // 0 }}", "failed: .*zero"),
        ("\n{% if %}", "not valid, at line 2"),
        ("{{ messages.__class__ }}", "sandbox refuses .*'__class__'"),
        ("{{ messages.pop() }}", "sandbox refuses .*'pop'"),
        ("{% include 'other.jinja' %}", "failed: no loader"),
    ],
)
def test_a_template_that_fails_says_why(source, cause):
    with pytest.raises(CommandError, match=cause):
        ChatTemplate(source, {}).render(MESSAGES)
