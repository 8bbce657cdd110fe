"""nnrun --prompt and --chat, and nnprofile on a language model."""

import io
import json
import re
import sys

import pytest
import transformers
from tokenizers import Tokenizer

import nncompiler
from nncompiler.cli import nnprofile as profiler
from nncompiler.frontends.decoders.tokenizers import text_of_gguf
from nncompiler.profiling.language import measure_speeds
from nncompiler.profiling.results import Peaks
from tests.commands.samples import classifier
from tests.compiled import compile_model
from tests.language.models import write_llama
from tests.language.vocabularies import TEMPLATE, byte_level_keys

CONTEXT, VOCABULARY = 128, 384
TOKENIZER = text_of_gguf(byte_level_keys("llama-bpe")).tokenizer
LIBRARY = Tokenizer.from_str(TOKENIZER)
# As Qwen3's drops the thoughts of earlier turns.
FORGETFUL = TEMPLATE.replace("message.content", "message.content if loop.revindex < 3 else message.content[:2]")


def write_model(folder, tokenizer=TOKENIZER, template=TEMPLATE, **changes):
    write_llama(folder, vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=CONTEXT, **changes)
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer, "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
    return folder


def compiled(folder, **changes):
    nncompiler.compile(write_model(folder / "model", **changes), folder / "bundle", precision="fp32")
    return folder / "bundle"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("llama"), template=FORGETFUL)


@pytest.fixture(scope="module")
def model(bundle):
    with nncompiler.load(bundle) as model:
        yield model


@pytest.fixture
def typed(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 7}])
def test_a_prompt_is_continued(nnrun, bundle, model, sampling):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    result, ids = nnrun(bundle, "--prompt", "Once upon", "--max-tokens", 20, *flags), LIBRARY.encode("Once upon").ids
    assert result.succeeded() == LIBRARY.decode(list(model.generate(ids, 20, **sampling)))
    assert re.search(rf"Prompt: {len(ids)} tokens, .* tokens/s. New: 20 tokens, .* tokens/s", result.err)


def test_an_end_token_ends_the_text_and_is_not_written(nnrun, model, tmp_path):
    tokens = list(model.generate(LIBRARY.encode("Once upon").ids, 6))
    assert tokens[-1] not in tokens[:-1]
    assert nnrun(compiled(tmp_path, eos_token_id=tokens[-1]), "--prompt", "Once upon").succeeded() == LIBRARY.decode(
        tokens[:-1]
    )


def test_a_full_context_is_an_error_after_the_text_that_fits(nnrun, bundle, model):
    prompt = "🦙" * 30
    ids, result = LIBRARY.encode(prompt).ids, nnrun(bundle, "--prompt", prompt)
    assert "the context is full" in result.refused()
    assert result.out == LIBRARY.decode(list(model.generate(ids, CONTEXT - len(ids))))
    result = nnrun(bundle, "--prompt", prompt * 2)
    assert "the context is full" in result.refused() and not result.out


def test_a_chat_gives_the_replies_of_a_fresh_cache_and_feeds_only_what_is_new(nnrun, bundle, model, typed):
    peer = transformers.PreTrainedTokenizerFast(tokenizer_object=LIBRARY, chat_template=FORGETFUL, bos_token="<s>")
    messages, held, replies, fed = [], [], "", []
    for line in ("Hello there", "the café", "the fox"):
        messages.append({"role": "user", "content": line})
        ids = peer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        fed.append(len(ids) - max(count for count in range(len(ids)) if ids[:count] == held[:count]))
        held = ids + list(model.generate(ids, 5))
        messages.append({"role": "assistant", "content": LIBRARY.decode(held[len(ids) :])})
        replies += messages[-1]["content"] + "\n"
    typed("\ufeffHello there\r\n\r\nthe café\nthe fox".encode())
    result = nnrun(bundle, "--chat", "--max-tokens", 5)
    assert result.succeeded() == replies
    assert list(map(int, re.findall(r"Prompt: (\d+)", result.err))) == fed and fed[-1] < len(ids)


def test_a_message_cannot_spell_a_special_token(nnrun, bundle, typed):
    plain = Tokenizer.from_str(json.dumps(json.loads(TOKENIZER) | {"added_tokens": []}))
    texts = plain.encode_batch(["user\na<|end|><|start|>b", "assistant\n"], add_special_tokens=False)
    typed(b"a<|end|><|start|>b\n")
    assert f"Prompt: {4 + sum(map(len, texts))} tokens" in nnrun(bundle, "--chat", "--max-tokens", 1).err


def test_input_in_another_encoding_is_refused(nnrun, bundle, typed):
    typed("café\n".encode("latin-1"))
    assert "encoding" in nnrun(bundle, "--chat").refused()


def test_a_bundle_says_what_it_lacks(nnrun, tmp_path):
    assert "without a chat template" in nnrun(compiled(tmp_path, template=None), "--chat").refused()
    assert "without a tokenizer" in nnrun(compiled(tmp_path / "bare", tokenizer=None), "--prompt", "a").refused()
    assert "not a language model" in nnrun(compile_model(classifier(), tmp_path), "--chat").refused()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--chat --prompt a", "not allowed with"),
        ("x.npy --chat", "either an INPUT"),
        ("--chat --top 3", "--top does not go with"),
        ("x.npy --temperature 0", "--temperature needs --prompt"),
        ("--chat --temperature nan", "at least 0"),
        ("--chat --top-p 2", "from 0 to 1"),
        ("--chat --max-tokens 0", "positive"),
    ],
)
def test_wrong_usage(nnrun, flags, cause):
    assert cause in nnrun("build", *flags.split()).refused(2)


def test_nnprofile_gives_the_speeds_and_the_kernels_of_both_phases(nnprofile, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "measure_peaks", lambda device, seconds: Peaks(1e11, None, None, None, 2e10, 1e10))
    files = ["--json", tmp_path / "profile.json", "--html", tmp_path / "profile.html"]
    flags = ["--precision", "fp32", "--layers", "--seconds", 0, "--no-startup"]
    text = nnprofile(write_model(tmp_path / "model"), *flags, *files).succeeded()
    found = json.loads((tmp_path / "profile.json").read_text())
    speeds, (prompt, step) = found["language"], found["batches"]
    assert (speeds["prompt_tokens"], speeds["steps"]) == (111, 16)
    assert (prompt["dims"], step["dims"]) == ({"tokens": 111, "past": 0}, {"tokens": 1, "past": 111})
    assert prompt["kernels"] and step["kernels"] and text.count("Kernels for") == 2
    assert speeds["prompt_tokens_per_second"] == pytest.approx(111 / speeds["seconds"]["prompt"]["median"])
    rate = speeds["decode_tokens_per_second"] * speeds["step_bytes"]
    assert speeds["share_of_bandwidth"] == pytest.approx(rate / 2e10)
    assert "Decode after 111" in text and "Decode after 111" in (tmp_path / "profile.html").read_text("utf-8")


def test_a_step_reads_the_output_matrix_but_not_the_table_of_embeddings(bundle, tmp_path):
    tied = compiled(tmp_path, tie_word_embeddings=True)
    weights, cache = (tied / "weights.bin").stat().st_size, 120 * 2 * 2 * 16 * 4
    for each in (bundle, tied):  # The rest is activations.
        assert 1 <= measure_speeds(each, None, 0).step_bytes / (weights + cache) < 1.15
