"""Both runners on a language model, held to the tokens that transformers' logits give."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pyopencl.array as cl_array
import pytest
import torch
from transformers import AutoModelForCausalLM

import nncompiler
from nncompiler.driver import language
from nncompiler.runtime.sampling import uniform_at
from nncompiler.runtime.state import rewind, tokens_in
from tests.language.models import CONFIG, llama_tensors, write_folder, write_llama
from tests.language.test_sampling import probabilities
from tests.onnx_models import assert_close
from tests.runner.generating import CRunner, PythonRunner
from tests.runner.harness import CModel, Refused, execute, python, tensors

CONTEXT, BLOCK, END = 40, 8, 54
IDS = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=CONTEXT + 1).tolist()
PROMPT = IDS[:11]
FULL = "status 3: the context is full: it has room for 40 tokens, and there are {}. Give fewer, reset the state"


def compile_small(source, bundle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(language, "_BLOCK", BLOCK)
        nncompiler.compile(source, bundle, context=CONTEXT, precision="fp32")
    return bundle


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), eos_token_id=END)


@pytest.fixture(scope="module")
def bundle(source):
    return compile_small(source, source / "bundle")


class Reference:
    def __init__(self, source):
        self._model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self._logits = cache(lambda ids: self._model(torch.tensor([ids])).logits[:, -1].detach().numpy())

    def logits(self, ids):
        return self._logits(tuple(ids))

    def generate(self, ids, count, temperature=0, top_k=0, top_p=1, seed=0):
        tokens = list(ids)
        for _ in range(count):
            logits = self.logits(tokens)[0]
            if temperature:
                ends = probabilities(logits, temperature, top_k, top_p).cumsum()
                tokens.append(int(ends.searchsorted(uniform_at(seed, len(tokens)), "right")))
            else:
                tokens.append(int(logits.argmax()))
        return tokens[len(ids) :]


@pytest.fixture(scope="module")
def reference(source):
    return Reference(source)


@pytest.fixture(scope="module", params=["python", "python ahead", "c", "c ahead"])
def runner(request, bundle, counting):
    runner = PythonRunner(bundle) if "python" in request.param else CRunner(counting, bundle)
    if "ahead" in request.param:
        runner.run_ahead()
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def model(bundle):
    with nncompiler.load(bundle) as model:
        yield model


def row(ids):
    return np.array([ids], np.int64)


def assert_holds(runner, state, ids, reference):
    """Shown by the logits after one more token."""
    assert_close(runner.logits(row([5]), state.copy()), reference.logits([*ids, 5]))


def test_a_call_takes_any_number_of_ids(runner, reference):
    for count in (1, 2, BLOCK, BLOCK + 1, 3 * BLOCK + 2, CONTEXT):
        assert_close(runner.logits(row(IDS[:count])), reference.logits(IDS[:count]))
    state, start = runner.new_state(), 0
    for end in (3, 4, 21, 22, CONTEXT):
        assert_close(runner.logits(row(IDS[start:end]), state), reference.logits(IDS[:end]))
        start = end
    assert runner.model.shapes == [{"input_ids": (1, range(1, CONTEXT + 1))}]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (row(IDS[:30]), FULL.format(41)),
        (row([]), "status 3: there are no tokens to go on from"),
        (row([*IDS[:20], 96]), "status 3: token 96 is outside the vocabulary, which is 0..95"),
        (row([-1]), "status 3: token -1 is outside the vocabulary"),
        (np.array([[1], [2]]), "status 3: input 'input_ids' must have shape 1xN, not 2x1"),
        (np.array([1, 2]), "status 3: input 'input_ids' must have shape 1xN, not 2"),
        (np.array([[1]], np.int32), "status 3: input 'input_ids' must be int64, not int32"),
    ],
)
def test_a_refused_call_leaves_the_state_as_it_was(runner, reference, ids, message):
    runner.logits(row(PROMPT), state := runner.new_state())
    with pytest.raises(Refused, match=re.escape(message)):
        runner.logits(ids, state)
    assert_holds(runner, state, PROMPT, reference)


@pytest.mark.parametrize("settings", [(), (1, 0, 1, 7), (0.7, 10, 1, 2**64 - 1), (1.5, 0, 0.6, 1), (1, 20, 0.8, 2)])
def test_the_tokens_are_those_of_transformers(runner, reference, settings):
    for prompt in (PROMPT, [3]):
        assert runner.generate(prompt, 14, *settings) == reference.generate(prompt, 14, *settings)


def test_it_stops_after_an_end_token(runner, reference):
    tokens = reference.generate(PROMPT, 12, 1)
    assert runner.generate(PROMPT, None, 1, stop=None) == tokens[: tokens.index(END) + 1]
    assert runner.generate(PROMPT, 12, 1, stop=()) == tokens
    assert runner.generate(PROMPT, 12, 1, stop=[tokens[5], tokens[0]]) == tokens[:1]


@pytest.mark.parametrize("ending", ["count", "stop", "leaving", "nothing"])
def test_the_state_holds_the_prompt_and_every_token_given_out(runner, reference, ending):
    state, expected = runner.new_state(), reference.generate(PROMPT, 9, 1)
    most, options = {
        "count": (3, {}),
        "stop": (20, {"stop": expected[2:3]}),
        "leaving": (20, {"each": lambda tokens: len(tokens) == 3}),
        "nothing": (0, {}),
    }[ending]
    tokens = runner.generate(PROMPT, most, 1, state=state, **options)
    assert tokens == expected[: min(most, 3)]
    assert_holds(runner, state, PROMPT + tokens, reference)
    assert runner.generate([], 6, 1, state=state.copy()) == expected[len(tokens) :][:6]
    assert runner.generate([8, 9], 4, 1, state=state) == reference.generate([*PROMPT, *tokens, 8, 9], 4, 1)
    state.reset()
    assert_holds(runner, state, [], reference)


def test_it_goes_on_from_a_call(runner, reference):
    runner.logits(row(PROMPT), state := runner.new_state())
    assert runner.generate([], 5, 1, state=state) == reference.generate(PROMPT, 5, 1)


def test_every_token_that_fits_comes_before_the_error(runner, reference):
    state, seen, expected = runner.new_state(), [], reference.generate(IDS[:33], 7, 1)
    assert runner.generate(IDS[:33], 7, 1) == expected
    with pytest.raises(Refused, match=FULL.format("40 to go on from")):
        runner.generate(IDS[:33], None, 1, state=state, each=lambda tokens: seen.append(tokens[-1]))
    assert seen == expected
    with pytest.raises(Refused, match=FULL.format(41)):
        runner.logits(row([1]), state)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (IDS[:29], {}, FULL.format("40 to go on from")),
        ([1, 96], {}, "token 96 is outside the vocabulary"),
        ([1], {"stop": [-2]}, "token -2 is outside the vocabulary"),
        ([1], {"temperature": -1}, "temperature must be a finite number of at least 0, not -1$"),
        ([1], {"temperature": np.inf}, "temperature must be a finite number of at least 0, not inf$"),
        ([1], {"top_p": 1.5}, "top_p must be a number from 0 to 1, not 1.5$"),
        ([1], {"top_p": np.nan}, "top_p must be a number from 0 to 1, not nan$"),
    ],
)
def test_a_refused_generation_leaves_the_state_as_it_was(runner, reference, ids, options, message):
    runner.logits(row(PROMPT), state := runner.new_state())
    with pytest.raises(Refused, match=message):
        runner.generate(ids, 4, state=state, **options)
    assert_holds(runner, state, PROMPT, reference)


def test_anything_may_happen_between_two_tokens(runner, reference):
    def meddle(tokens):
        assert runner.generate([3], 3, 1) == reference.generate([3], 3, 1)
        assert_close(runner.logits(row([4, 4])), reference.logits([4, 4]))
        assert_holds(runner, state, PROMPT + tokens, reference)

    state, expected = runner.new_state(), reference.generate(PROMPT, 6, 1)
    assert runner.generate(PROMPT, 6, 1, state=state, each=meddle) == expected
    assert runner.generate(PROMPT, 6, 1, each=lambda _: runner.generate([3], 2) is None) == expected


def test_a_generation_whose_state_was_used_meanwhile_does_not_go_on(runner, reference):
    state = runner.new_state()
    with pytest.raises(Refused, match="status 3: the state has been changed since this generation began"):
        runner.generate(PROMPT, 6, state=state, each=lambda _: runner.logits(row([7]), state) is None)
    assert_holds(runner, state, [*PROMPT, *reference.generate(PROMPT, 1), 7], reference)


def test_threads_generate_at_once(runner, reference):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda seed: runner.generate(PROMPT, 14, 1, seed=seed % 2), range(6)))
    assert found == [reference.generate(PROMPT, 14, 1, seed=seed % 2) for seed in range(6)]


def test_warming_up_builds_the_samplers_and_changes_no_token(bundle, counting, reference):
    for runner in (PythonRunner(bundle), CRunner(counting, bundle)):
        runner.model.warm_up()
        assert runner.generate(PROMPT, 4, 1) == reference.generate(PROMPT, 4, 1)
        runner.close()


def test_logits_that_are_not_numbers_are_an_error(counting, tmp_path):
    weights = llama_tensors(CONFIG)
    weights["model.embed_tokens.weight"][9] = np.nan
    bundle = compile_small(write_folder(tmp_path, CONFIG, weights), tmp_path / "bundle")
    for runner in (PythonRunner(bundle), CRunner(counting, bundle)):
        runner.run_ahead()
        with pytest.raises(Refused, match=r"status 2: the model's logits are not numbers after 2 tokens.*bf16"):
            runner.generate([1, 9], 8)
        assert len(runner.generate([1, 2], 1)) == 1
        runner.close()


def test_other_models_cannot_generate(small, counting):
    for runner in (PythonRunner(small), CRunner(counting, small)):
        with pytest.raises(Refused, match="status 3: this bundle is not a language model"):
            runner.generate([1], 1)
        runner.close()


def test_ids_and_logits_may_be_on_the_device(model, bundle, counting, reference):
    ids, room = cl_array.to_device(model.queue, row(PROMPT)), cl_array.zeros(model.queue, (2, 96), np.float32)
    assert_close(model(ids).get(), reference.logits(PROMPT))
    assert_close(model(ids[:, 3:].reshape(1, -1)).get(), reference.logits(PROMPT[3:]))
    with CModel(counting, bundle, model.queue) as other:
        other.call("enqueue", tensors([ids]), tensors([room[1:]]))
    assert_close(room.get()[1:], reference.logits(PROMPT))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "no tokens to go on from"),
        ("Once upon", {}, "ids must be a sequence of integers, not str"),
        (3, {}, "ids must be a sequence of integers, not int"),
        ([1.0], {}, "holds a float"),
        ([True], {}, "holds a bool"),
        (row([1, 2]), {}, "must be a flat sequence"),
        ([1], {"stop": 2}, "stop must be a sequence of integers"),
        ([1], {"max_tokens": -1}, "max_tokens must be an integer"),
        ([1], {"max_tokens": 2.5}, "max_tokens must be an integer"),
        ([1], {"top_k": -1}, "top_k must be an integer"),
        ([1], {"temperature": "1"}, "temperature must be"),
        ([1], {"seed": 2**64}, "a seed must be an integer"),
        ([1], {"state": 1}, "state must come from model.new_state"),
    ],
)
def test_python_checks_its_arguments_at_the_call(model, ids, options, message):
    with pytest.raises(nncompiler.InputError, match=message):
        model.generate(ids, **options)


def test_python_takes_any_sequence_and_with_no_seed_draws_one(model, reference):
    for ids in (np.array(PROMPT, np.uint8), tuple(map(np.int32, PROMPT)), iter(PROMPT), torch.tensor(PROMPT)):
        assert list(model.generate(ids, 2)) == reference.generate(PROMPT, 2)
    assert len({tuple(model.generate(PROMPT, 20, 2, stop=())) for _ in range(3)}) == 3


def test_a_state_can_be_read_and_rewound(model, reference):
    generator = model.generate(PROMPT, temperature=1, seed=0, state=(state := model.new_state()))
    assert tokens_in(state) == PROMPT
    tokens = [next(generator), next(generator)]
    assert tokens_in(state) == PROMPT + tokens
    rewind(state, 4)
    assert list(model.generate([9], 3, state=state, stop=())) == reference.generate([*PROMPT[:4], 9], 3)


def test_a_generator_keeps_its_model_until_that_is_closed(bundle, reference):
    generator = nncompiler.load(bundle).generate(PROMPT, 3, stop=())
    gc.collect()
    assert list(generator) == reference.generate(PROMPT, 3)
    with nncompiler.load(bundle) as model:
        next(generator := model.generate(PROMPT, 3, stop=()))
    with pytest.raises(nncompiler.RunnerError, match="closed"):
        next(generator)


def test_the_bundles_own_python_generates_and_may_exit_with_steps_queued(bundle, reference):
    code = f"""
from bundle import Model
model = Model()
model._executable._ahead = 3
tokens = model.generate({PROMPT})
print(next(tokens))"""
    assert [int(python(code, cwd=bundle.parent))] == reference.generate(PROMPT, 1)


def test_the_run_program(program, bundle, reference):
    def run(*options, ids=PROMPT):
        return execute(program, "--bundle", bundle, "--ids", ",".join(map(str, ids)), *options)

    result = run("--max-tokens", 14, "--temperature", 1, "--top-k", 20, "--top-p", 0.8, "--seed", 2, "--stop", "")
    assert (result.returncode, list(map(int, result.stdout.split()))) == (
        0,
        reference.generate(PROMPT, 14, 1, 20, 0.8, 2),
    )
    result = run("--stop", "", ids=IDS[:38])
    assert (result.returncode, list(map(int, result.stdout.split()))) == (1, reference.generate(IDS[:38], 2))
    assert "the context is full" in result.stderr
    for ids in (["1", ""], ["", "1"], ["a"], [-1], [2**63], ["1 2"]):
        assert "--ids: expected token ids" in run(ids=ids).stderr
    for options in (["--top-k", "-1"], ["--top-p", "x"], ["--max-tokens", "1,2"], ["--output", "out"], ["x.npy"]):
        assert run(*options).returncode == 2
    assert "--top-k: it needs --ids" in execute(program, "--bundle", bundle, "--top-k", 1).stderr
