"""The sampler's kernels and its NumPy meaning, against the processors of transformers."""

from itertools import product

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import nncompiler
from nncompiler.driver.compilation import Compilation
from nncompiler.driver.compiler import compile_model
from nncompiler.driver.options import Options
from nncompiler.ir import Graph, TensorType, build
from nncompiler.ir.ops import Input, Sample
from nncompiler.ir.ops.sampling import SETTINGS
from nncompiler.ir.types import FLOAT32, INT64
from nncompiler.runtime.sampling import uniform_at
from nncompiler.targets import find_target
from tests.compiled import needs_oclgrind
from tests.devices.test_simulated import apart, simulate  # noqa: F401

VOCABULARY = 20011  # No whole number of runs, nor of runs for each member of a team.
LAST = 1 - 2.0**-24


def compile_samplers(folder, target, vocabulary=VOCABULARY):
    """One bundle that gives the greedy token and the random one."""
    logits, settings = Input("logits", TensorType(FLOAT32, (vocabulary,)))(), Input("settings", SETTINGS)()
    tokens = {"greedy": Sample()(logits), "random": Sample()(logits, settings)}
    graph = Graph({"logits": logits, "settings": settings}, {name: build.cast(x, INT64) for name, x in tokens.items()})
    compile_model(Compilation.of(graph), folder, Options(target=target), after="specialise")
    return folder


@pytest.fixture(scope="module", params=["numpy", "auto", "nvidia", "videocore4"])
def choose(request, tmp_path_factory):
    """From logits and settings to both tokens. The last two targets are GPUs with and without local memory."""
    if request.param == "numpy":
        run = lambda logits, settings: (Sample().evaluate(logits), Sample().evaluate(logits, settings))  # noqa: E731
    else:
        run = nncompiler.load(compile_samplers(tmp_path_factory.mktemp("samplers"), request.param))
    return lambda logits, *settings: tuple(x.item() for x in run(np.float32(logits), np.float32(settings)))


def probabilities(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits, dtype=torch.float64)[None])
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return scores.softmax(-1)[0].numpy()


def logits_of(kind):
    random = np.random.default_rng(0)
    normal = random.standard_normal(VOCABULARY)
    falling = (
        -2 * np.log(np.arange(VOCABULARY) + 3) + normal
    )  # As in a real model, the first tokens are the likely ones.
    return np.float32(
        {"spread": 4 * normal, "negative": 3 * normal - 90, "falling": falling, "rising": falling[::-1]}[kind]
    )


@pytest.mark.parametrize("kind", ["spread", "negative", "falling", "rising"])
def test_the_uniform_number_picks_from_the_distribution_of_transformers(choose, kind):
    logits = logits_of(kind)
    filters = [(0, 1), (1, 1), (40, 1), (5000, 1), (VOCABULARY + 1, 1), (0, 0), (0, 0.5), (0, 0.95), (40, 0.8)]
    for temperature, (top_k, top_p) in product([0.3, 1], filters):
        expected = probabilities(logits, temperature, top_k, top_p)
        ends = expected.cumsum()
        for uniform in (0, 0.13, 0.5, 0.77, 0.999, LAST):
            best, token = choose(logits, temperature, top_k, top_p, uniform)
            assert best == logits.argmax()
            assert expected[token] > 0
            assert ends[token] - expected[token] - 1e-5 <= uniform <= ends[token] + 1e-5


def with_values(values, others=0.0):
    logits = np.full(VOCABULARY, others, np.float32)
    logits[list(values)] = list(values.values())
    return logits


def reachable(choose, logits, *settings):
    return {choose(logits, *settings, uniform)[1] for uniform in (*np.arange(0, 1, 1 / 16), LAST)}


def test_the_first_of_equal_logits_is_the_best_and_filters_keep_them_all(choose):
    logits = with_values({8200: 9, 33: 9, 20010: 9, 34: 8.9, 0: 8.9}, -5)
    assert choose(logits, 1, 0, 1, 0)[0] == 33
    assert reachable(choose, logits, 1, 1, 1) == reachable(choose, logits, 1, 0, 0.1) == {33, 8200, 20010}
    assert reachable(choose, logits, 1, 4, 1) == reachable(choose, logits, 1, 0, 0.7) == {0, 33, 34, 8200, 20010}
    assert reachable(choose, with_values({5: -0.0, 900: 0.0}, -1), 1, 1, 1) == {5, 900}
    assert choose(with_values({}), 1, 7, 0.5, 0.5) == (0, VOCABULARY // 2)


@pytest.mark.parametrize("filters", [(0, 1), (3, 1), (9000, 1), (0, 0.9), (3, 0.9)])
def test_infinite_logits_are_certain_or_impossible_and_a_nan_gives_no_token(choose, filters):
    assert reachable(choose, with_values({7: np.inf, 8: 3e38, 19000: np.inf}), 1, *filters) == {7, 19000}
    assert reachable(choose, with_values({7: -3e38, 19000: -3e38}, -np.inf), 1, *filters) == {7, 19000}
    for logits in (with_values({}, -np.inf), *(with_values({at: np.nan, 50: 9}) for at in (0, 51, 9000, 20010))):
        assert choose(logits, 1, *filters, 0.5) == (-1, -1)


def test_the_ends_of_the_temperatures(choose):
    logits = logits_of("spread")
    assert reachable(choose, logits, 1e-30, 0, 1) == reachable(choose, logits, 1e-30, 0, 0.9) == {logits.argmax()}
    assert reachable(choose, logits, 1e30, 4, 1) == set(logits.argsort()[-4:])
    assert choose(logits, 1e30, 0, 1, 0.5)[1] == VOCABULARY // 2


@needs_oclgrind
@pytest.mark.parametrize(("target", "vocabulary"), [("nvidia", 1100), ("mali", 70), ("cpu-avx2,chain_groups=0", 5)])
def test_no_kernel_races_or_strays(target, vocabulary, tmp_path, apart):  # noqa: F811
    logits, bundle = logits_of("spread")[:vocabulary], compile_samplers(tmp_path / "bundle", target, vocabulary)
    feeds = {"logits": logits, "settings": np.float32([2, 4, 0.9, 0.6])}
    result = simulate(bundle, feeds, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    drawn = probabilities(logits, 2, 4, 0.9).cumsum().searchsorted(0.6)
    assert [x.item() for x in np.load(tmp_path / "outputs.npz").values()] == [logits.argmax(), drawn]


def test_the_uniform_numbers_are_those_of_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [uniform_at(1234567, n) for n in (1, 2, 3)] == [(x >> 40) / 2**24 for x in published]
