"""`--state`, against onnxruntime with the state fed back by hand."""

import numpy as np
import pytest

import nncompiler
from nncompiler import CompileError, InputError
from tests.commands.open_models import DEPTH, F32, HEADS, I64, WORDS, decoder, normal, open_model, voice_detector
from tests.compiled import compile_model, manifest
from tests.onnx_models import assert_close, node, run_onnxruntime, save

CACHE = {"present.*": "past.*"}


def tokens(rows, length, past):
    """The first row does not attend to its second token."""
    mask = np.ones((rows, past + length), I64)
    mask[0, 1:2] = 0
    return {"ids": np.random.default_rng(past).integers(WORDS, size=(rows, length)), "mask": mask}


class Reference:
    def __init__(self, model, rows):
        self.model, self.past = model, 0
        self.cache = {x.name: np.zeros((rows, HEADS, 0, DEPTH), F32) for x in model.graph.input[2:]}

    def __call__(self, feeds):
        outputs = run_onnxruntime(self.model, feeds | self.cache)
        self.cache = {name: outputs[name.replace("past", "present")] for name in self.cache}
        self.past += feeds["ids"].shape[1]
        return outputs["logits"]


@pytest.mark.parametrize("cuts_mask", [False, True])
def test_a_decoder_keeps_its_cache(cuts_mask, nncompile, tmp_path, out):
    source = decoder(cuts_mask=cuts_mask)
    command = save(source, tmp_path), "-o", out, "--state", "present.*=past.*"
    assert "such as: --dim seq=1..512 --dim past=0..511\n" in nncompile(*command).refused()
    assert "State: 4 tensor(s)" in nncompile(*command, "--dim", "seq=1..8", "--dim", "past=0..12").succeeded()
    assert not any(port["batched"] for plan in manifest(out)["plans"] for port in plan["inputs"])
    with nncompiler.load(out) as model:
        assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["ids", "mask", "logits"]
        streams = [(rows, model.new_state(), Reference(source, rows)) for rows in (1, 3)]
        for length in (5, 1, 1, 5, 1):
            for rows, state, reference in streams:
                feeds = tokens(rows, length, reference.past)
                assert_close(model.run(feeds, state=state)["logits"], reference(feeds))
        with pytest.raises(InputError, match=r"12.*--dim past"):
            model.run(tokens(3, 1, 13), state=state)
        state.reset()
        assert_close(model(*tokens(2, 8, 0).values(), state=state), Reference(source, 2)(tokens(2, 8, 0)))


def test_a_plan_for_the_prompt_and_one_for_each_token_share_a_cache(tmp_path):
    state = {"present.*.k*": "past.*.k*", "present.0.value": "past.0.value"}
    bundle = compile_model(decoder(1), tmp_path, dim={"seq": [1, 4], "past": range(9)}, batch=1, state=state)
    with nncompiler.load(bundle) as model:
        state, reference = model.new_state(), Reference(decoder(1), 1)
        for length in (4, 1, 1, 4):
            feeds = tokens(1, length, reference.past)
            assert_close(model.run(feeds, state=state)["logits"], reference(feeds))


@pytest.mark.parametrize(
    ("flags", "rows", "lengths"),
    [
        ("--shape input=1x64", 1, [64] * 4),
        ("--shape input=1x64 --batch 1,2", 2, [64] * 4),
        ("--shape input=1..4x16..96:16", 3, [64, 16, 96, 32]),
    ],
)
def test_a_stream_of_audio(flags, rows, lengths, nncompile, tmp_path, out):
    source = voice_detector()
    nncompile(
        save(source, tmp_path), "-o", out, "--set", "sr=16000", "--state", "stateN=state", *flags.split()
    ).succeeded()
    with nncompiler.load(out) as model:
        state, held = model.new_state(), np.zeros((2, rows, 8), F32)
        for seed, length in enumerate(lengths):
            chunk = normal(rows, length, seed=seed)
            speech, held = run_onnxruntime(source, {"input": chunk, "state": held, "sr": np.array(16000)}).values()
            assert_close(model(chunk, state=state), speech)


def test_state_beside_the_key_of_a_random_operator(tmp_path):
    nodes = [node("Add", "total x", "sum"), node("RandomUniformLike", "x", "noise"), node("Neg", "sum", "y")]
    source = open_model(nodes, {"total": ["n", 50], "x": ["n", 50]}, ["sum", "y", "noise"])
    with nncompiler.load(compile_model(source, tmp_path, state={"sum": "total"})) as model:
        state, x = model.new_state(), normal(1, 50)
        (_, first), (y, second) = model(x, state=state), model(x, state=state)
    assert_close(y, -2 * x)
    assert not np.any(first == second)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"state": {"presents.*": "past.*"}},
            r"no output is 'presents\.\*'; the model has 'logits', 'present\.0\.key'",
        ),
        ({"state": {"present.*": "cache.*"}}, r"no input is 'cache\.\*'; the model has 'ids'"),
        ({"state": {"present*": "past.*"}}, "does not match the same text"),
        ({"state": {"present.*": "past.0.key"}}, "the same number of"),
        ({"state": {"present.**": "past.**"}}, "some text between"),
        ({"state": {"logits": None}}, "names of outputs to names of inputs"),
        ({"state": "present.*=past.*"}, "state must be a dict"),
        ({"state": {**CACHE, "present.0.key": "past.0.value"}}, "'present.0.key' already feeds 'past.0.key'"),
        ({"state": {"present.0.key": "past.0.key", "present.0.value": "past.0.key"}}, "already fed by 'present.0.key'"),
        ({"state": {"logits": "ids"}}, "'logits' cannot feed input 'ids': it is float32, and the input is int64"),
        ({"state": {"logits": "past.0.key"}}, "it is 1xseqx11, and the input is 1x2xpastx4"),
        (
            {"state": CACHE, "dim": {"seq": 1, "past": 4}},
            r"it is 1x2x5x4, and the input is 1x2x4x4: give axis 2 a range",
        ),
    ],
)
def test_state_that_cannot_be(options, cause, tmp_path):
    with pytest.raises(CompileError, match=cause):
        compile_model(decoder(1), tmp_path, **{"dim": {"seq": range(1, 5), "past": range(9)}, "batch": 1, **options})


def test_a_flag_with_one_side(nncompile, out):
    assert "expected OUTPUT=INPUT" in nncompile("model.onnx", "-o", out, "--state", "present").refused(2)
