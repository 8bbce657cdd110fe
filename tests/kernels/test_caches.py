"""Causal attention over a cache that grows in place, against NumPy in float64."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import nncompiler
from nncompiler.driver.compiler import compile_model
from nncompiler.driver.options import Options
from nncompiler.ir import Graph, Port, Precision, TensorType, build, nn
from nncompiler.ir.decoder import CACHE
from nncompiler.ir.ops import Band, Input
from nncompiler.ir.types import FLOAT32
from tests.compiled import hopper_target, launches, manifest
from tests.kernels.contractions import normal
from tests.onnx_models import assert_close

TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1e-2}


@dataclass(frozen=True)
class Layer:
    """A source. With `is_biased`, it adds a number for each key to the scores."""

    heads: int = 2
    group: int = 3
    depth: int = 16
    window: int = 0
    is_biased: bool = False
    shows_keys: bool = False
    output_shapes = {}  # noqa: RUF012

    @property
    def inputs(self):
        shapes = {"q": (1, self.heads, self.group, "tokens", self.depth)}
        shapes |= dict.fromkeys("kv", (1, self.heads, "tokens", self.depth))
        shapes |= dict.fromkeys(["past.k", "past.v"], (1, self.heads, "past", self.depth))
        return tuple(Port(name, FLOAT32, shape) for name, shape in shapes.items())

    def build(self, shapes):
        x = {name: Input(name, TensorType(FLOAT32, shape))() for name, shape in shapes.items()}
        cache = {f"present.{name}": build.concat([x[f"past.{name}"], x[name]], 2) for name in "kv"}
        keys, values = (build.unsqueeze(part, [2]) for part in cache.values())
        scores = build.matmul(x["q"], build.move_axis(keys, -1, -2)) * self.depth**-0.5
        if self.is_biased:
            scores += build.cast(build.positions(scores.shape[-1]), FLOAT32) * 0.01
        scores = build.where(Band(*scores.shape[-2:], self.window)(), scores, -np.inf)
        outputs = {"y": build.matmul(nn.softmax(scores, [-1]), values)}
        return Graph(x, outputs | cache | ({"keys": keys * 2} if self.shows_keys else {}))

    def expected(self, q, k, v):
        ages = np.arange(q.shape[-2])[:, None] - np.arange(q.shape[-2])
        scores = np.einsum("bhgqd,bhkd->bhgqk", q.astype(float), k) / np.sqrt(self.depth)
        scores += np.arange(q.shape[-2]) * 0.01 * self.is_biased
        weights = np.exp(scores) * ((ages >= 0) & (ages < (self.window or np.inf)))
        return (weights / weights.sum(-1, keepdims=True) @ v[:, :, None]).astype("f")

    def compile(self, folder, target, precision, tokens=range(1, 151), past=range(400), **options):
        target = str(hopper_target(folder)) if target == "nvidia-hopper" else target
        options |= {"target": target, "precision": Precision(precision), "state": CACHE}
        compile_model(self, folder / "bundle", Options(dim={"tokens": tokens, "past": past}, **options), "open_model")
        return folder / "bundle"

    def check(self, bundle, precision, lengths):
        """Every call is on a copy of the state that the one before it left."""
        random, ends = np.random.default_rng(0), np.cumsum(lengths)
        q = normal(random, 1, self.heads, self.group, ends[-1], self.depth)
        k, v = normal(random, 2, 1, self.heads, ends[-1], self.depth)
        expected = self.expected(q, k, v)
        with nncompiler.load(bundle) as model:
            state = model.new_state()
            for part in map(slice, ends - lengths, ends):
                state, feeds = state.copy(), {"q": q[..., part, :], "k": k[..., part, :], "v": v[..., part, :]}
                actual = model.run(feeds, state=state)["y"]
                assert_close(actual, expected[..., part, :], tolerance=TOLERANCES[precision], name=str(part))


def algorithms(bundle, plan):
    return [launch["algorithm"] for launch in launches(bundle, plan)]


@pytest.mark.parametrize(
    ("target", "precision", "layer"),
    [
        ("cpu-avx2", "fp16", Layer(depth=64)),
        ("cpu-avx2", "fp32", Layer(heads=1, group=5, depth=20, window=70, is_biased=True)),
        ("cpu-avx512", "bf16", Layer(heads=3, group=1, depth=32, window=5)),
        ("nvidia,compute_units=1,shared_cache=1,chain_groups=0", "fp32", Layer(depth=8, window=21)),
        ("nvidia-hopper", "fp16", Layer(heads=1, group=2, depth=96)),
        ("nvidia-hopper", "fp16", Layer(group=1, window=140, is_biased=True)),
        ("nvidia-hopper", "tf32", Layer(heads=1, window=9)),
    ],
)
def test_prompts_and_steps(target, precision, layer, tmp_path):
    bundle = layer.compile(tmp_path, target, precision)
    assert "attention" in algorithms(bundle, 1)
    assert "attention" in algorithms(bundle, 0) or not target.startswith("cpu")
    layer.check(bundle, precision, [1, 1, 3, 150, 1, 37, 64, 1, 1, 129, 1])


@pytest.mark.parametrize(
    ("target", "tokens"), [("cpu-avx2,compute_units=1", 3), ("cpu-avx2", 37), ("nvidia-hopper", 70)]
)
def test_blocks_of_one_length(target, tokens, tmp_path):
    layer = Layer(heads=1, group=2, window=50)
    layer.check(layer.compile(tmp_path, target, "fp16", tokens=(tokens,)), "fp16", [tokens] * 3)


def test_a_step_on_a_cpu_reads_a_key_once_for_all_the_heads_that_share_it(tmp_path):
    bundle = Layer(group=3).compile(tmp_path, "cpu-avx2,chain_groups=0", "fp16", tokens=(1,))
    (path,) = bundle.glob("kernels/*attention_step.cl")
    assert all(f"dot0_{head} += row0 *" in path.read_text() for head in range(3))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_keys_that_overflow_a_half_give_nan(precision, tmp_path):
    with nncompiler.load(Layer().compile(tmp_path, "cpu-avx2", precision, (1,), range(13))) as model:
        q, k = np.ones((1, 2, 3, 1, 16), "f"), np.full((1, 2, 1, 16), 1e5, "f")
        assert np.isnan(model(q, k, k)).all() if precision == "fp16" else np.allclose(model(q, k, k), 1e5, 1e-2)


@pytest.mark.parametrize("depth", [64, 96, 128, 256])
def test_tensor_cores_copy_the_cache_from_where_it_lies(depth, tmp_path):
    bundle = Layer(depth=depth).compile(tmp_path, "nvidia-hopper,chain_groups=0", "fp16")
    assert algorithms(bundle, 1) == ["copy", "copy", "attention"]
    assert not sum(manifest(bundle)["plans"][1]["arenas"])
    source = (bundle / "kernels" / f"{launches(bundle, 1)[-1]['kernel']}.cl").read_text()
    caches = re.findall(r"global const half\* restrict (\w+)", source)
    reads = [[line for line in source.splitlines() if f"{name} + " in line] for name in caches]
    assert len(reads) == 2 and all(own and all("cp.async.cg" in line for line in own) for own in reads)


@pytest.mark.parametrize(
    ("precision", "shows_keys", "itemsizes"),
    [("fp32", False, [4, 4]), ("fp16", False, [2, 2]), ("bf16", False, [2, 2]), ("fp16", True, [4, 2])],
)
def test_a_cache_is_in_halves_if_only_products_read_it(precision, shows_keys, itemsizes, tmp_path):
    layer = Layer(shows_keys=shows_keys)
    bundle = layer.compile(tmp_path, "cpu-avx2", precision, range(1, 9), range(13), check=shows_keys)
    assert [entry["bytes"] for entry in manifest(bundle)["state"]] == [2 * 20 * 16 * size for size in itemsizes]
