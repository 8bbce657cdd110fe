"""The options of a language model, and what its bundle holds."""

import pytest

import nncompiler
from nncompiler.bundle.decoder import Language
from nncompiler.cli.nncompile import main
from nncompiler.driver.language import default_precision
from nncompiler.frontends.decoders import tokenizers
from nncompiler.ir import Precision
from nncompiler.ir.decoder import Decoder, Text
from nncompiler.ir.expr import literal
from nncompiler.schedule.serial import sampling
from nncompiler.targets import find_target
from tests.compiled import compile_model, manifest
from tests.language.models import write_llama
from tests.runner.harness import small_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def compiled(source, folder, **options):
    nncompiler.compile(source, folder, **{"target": "generic", **options})
    return manifest(folder)


def ranges(plan):
    return {dim["name"]: (dim["low"], dim["high"]) for dim in plan["dims"]}


def test_the_context_is_4096_or_the_models_longest(source, tmp_path):
    found = compiled(
        write_llama(tmp_path / "long", num_hidden_layers=1, max_position_embeddings=9000), tmp_path / "out"
    )
    assert list(map(ranges, found["plans"])) == [{"past": (0, 4095)}, {"tokens": (1, 512), "past": (0, 4095)}]
    assert found["precision"] == "fp16"
    decoder = compiled(source, tmp_path / "out")["decoder"]
    assert [decoder[key] for key in ("vocabulary", "context", "block", "end_tokens")] == [96, 256, 256, [2]]


def test_a_target_with_no_halves_or_longs_takes_bfloat16_and_generates(source, tmp_path):
    assert compiled(source, tmp_path, target="videocore4", context=2)["precision"] == "bf16"
    with nncompiler.load(tmp_path) as model:
        assert list(model.generate([7], 1)) == [model([[7]]).argmax()]


def test_the_command_checks_a_language_model(source, tmp_path, capsys):
    assert main([str(source), "-o", str(tmp_path), "--context", "24", "--check"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "a context of 24 tokens, in fp16" in printed and "Check passed" in printed


def test_the_check_finds_a_wrong_sampler(source, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_weight", lambda logit, greatest, temperature: literal(1, logit.dtype))
    with pytest.raises(nncompiler.CompileError, match=r"check failed: for Sampling\(temperature=1, top_k=0"):
        nncompiler.compile(source, tmp_path, context=24, check=True)


def test_a_model_that_needs_the_range_takes_bfloat16():
    language = Language(Decoder(96, None, needs_range=True), 8, 8)
    assert default_precision(language, find_target("generic", None)) is Precision.BF16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 257}, "--context is 257, but the model's longest is 256"),
        ({"context": 1}, "the context must be a whole number"),
        ({"context": 8.0}, "the context must be a whole number"),
        ({"batch": 2}, "--batch does not apply to a language model"),
        ({"dim": {"tokens": 4}}, "--dim does not apply"),
        ({"shape": {"input_ids": [1, 4]}}, "--shape does not apply"),
        ({"constants": {"input_ids": [1]}}, "--set does not apply"),
        ({"state": {"present.*": "past.*"}}, "--state does not apply"),
        ({"argmax": "logits"}, "--argmax does not apply"),
        ({"image": "input_ids"}, "--image does not apply"),
        ({"outputs": "logits"}, "--outputs"),
        ({"emit": "ir"}, "--emit ir does not apply"),
    ],
)
def test_options_that_make_no_sense_are_refused(source, tmp_path, options, message):
    with pytest.raises(nncompiler.CompileError, match=message):
        compiled(source, tmp_path, **options)


def test_a_long_context_stores_no_scores(tmp_path):
    source = write_llama(tmp_path / "long", num_hidden_layers=1, max_position_embeddings=1 << 20)
    prompt = compiled(source, tmp_path / "out", context=1 << 20)["plans"][1]
    assert sum(prompt["arenas"]) < 1 << 20


def test_the_cache_counts_once_against_a_targets_memory(tmp_path):
    source = write_llama(tmp_path / "long", num_hidden_layers=1, max_position_embeddings=1 << 20)
    options = {"context": 1 << 20, "target": f"cpu-avx2,memory={130 << 20}"}
    assert sum(each["bytes"] for each in compiled(source, tmp_path / "out", **options)["state"]) > 128 << 20
    with pytest.raises(nncompiler.CompileError, match=r"the model needs .* a smaller --batch, --shape or --context"):
        compiled(source, tmp_path / "out", precision="fp32", **options)


def test_weights_too_large_for_a_buffer_need_another_device(tmp_path):
    source = write_llama(tmp_path / "wide", num_hidden_layers=1, vocab_size=9000)
    with pytest.raises(nncompiler.CompileError, match="allows 1,048,576: compile for another device"):
        compiled(source, tmp_path / "out", context=4, target=f"generic,max_allocation={1 << 20}")


def test_other_models_keep_float32_and_take_no_context(tmp_path):
    assert manifest(compile_model(small_model(), tmp_path, batch=1, target="generic"))["precision"] == "fp32"
    with pytest.raises(nncompiler.CompileError, match="--context"):
        compile_model(small_model(), tmp_path, context=8)


def test_the_text_files_are_owned_as_the_runners_are(source, tmp_path, monkeypatch):
    def compile_with(text):
        monkeypatch.setattr(tokenizers, "text_of_folder", lambda folder: text)
        return compiled(source, tmp_path, context=4)["decoder"]

    decoder = compile_with(Text('{"größe": "数"}', "{{ x }}", {"bos_token": "<s>"}))
    assert (tmp_path / "tokenizer.json").read_bytes() == '{"größe": "数"}'.encode()
    assert (list(decoder["files"]), decoder["special_tokens"]) == (
        ["tokenizer.json", "chat_template.jinja"],
        {"bos_token": "<s>"},
    )
    compile_with(Text("{}"))
    assert (tmp_path / "tokenizer.json").read_text() == "{}" and not (tmp_path / "chat_template.jinja").exists()
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(nncompiler.CompileError, match=r"edited since: tokenizer\.json"):
        compile_with(Text("{}"))
