"""Seeded random nests of loops and branches, against onnxruntime."""

from itertools import count

import numpy as np
import pytest

from tests.compiled import compile_model, run_bundle
from tests.frontends.onnx_loop_cases import normal, parse
from tests.onnx_models import assert_outputs_close, run_onnxruntime

STEPS = [
    "{y} = Tanh({a})",
    "{y} = Identity({a})",
    "{y} = Softmax({a})",
    "{y} = Mean({a}, {b})",
    "{t} = Mul({a}, {b})  {y} = Sin({t})",
    "{y} = MatMul({a}, r)",
    "{t} = MatMul({a}, r)  {u} = Add({t}, {b})  {y} = Tanh({u})",
    "{t} = Transpose({a})  {u} = MatMul({t}, {b})  {v} = Tanh({u})  {y} = MatMul({a}, {v})",
    "{t} = Cos({a})  {u} = Concat<axis = 1>({t}, {b})  {y} = Slice({u}, four, twelve, second)",
    "{t} = Cos({a})  {u} = Sin({b})  {v} = Concat<axis = 1>({t}, {u})  {y} = MatMul({v}, wide)",
    "{t} = Slice({a}, first, four, second)  {u} = Cos({t})  {v} = Neg({t})  {y} = Concat<axis = 1>({u}, {v})",
    "{t} = ReduceMax({a}, back)  {y} = Sub({b}, {t})",
    "{y} = CumSum({a}, one)",
]
IN_A_LOOP = [
    "{t} = Gather(x, {i})  {y} = Add({t}, {a})",
    "{t} = Cast<to = 1>({i})  {u} = Cos({t})  {y} = Mul({u}, {a})",
]


class Writer:
    """Every tensor that it passes around is [rows, 8]."""

    def __init__(self, seed):
        self.random, self.numbers = np.random.default_rng(seed), count()

    def names(self, how_many):
        return [f"v{next(self.numbers)}" for _ in range(how_many)]

    def pick(self, items):
        return items[max(self.random.integers(len(items), size=2))]

    def block(self, tensors, counters, depth, results):
        """Its text, and the names of that many results."""
        tensors, lines = list(tensors), []
        for _ in range(self.random.integers(2, 5)):
            kind = self.random.choice(3, p=[0.55, 0.3, 0.15]) if depth else 0
            line, made = (self.step, self.loop, self.branch)[kind](tensors, counters, depth - 1)
            lines.append(line)
            tensors += made
        outputs = self.names(results)
        return "\n".join([*lines, *(f"{y} = Identity({self.pick(tensors)})" for y in outputs)]), outputs

    def step(self, tensors, counters, depth):
        names = dict(zip("ytuv", self.names(4), strict=True)) | {"a": self.pick(tensors), "b": self.pick(tensors)}
        text = self.random.choice(STEPS + IN_A_LOOP * 2 * bool(counters))
        return text.format(**names, i=counters and self.pick(counters)), [names["y"]]

    def loop(self, tensors, counters, depth):
        carried = self.random.integers(1, 4)
        (i, go, on, stack, total, y), state, finals = self.names(6), self.names(carried), self.names(carried)
        body, (*handed, row) = self.block(tensors + state, [*counters, i], depth, carried + 1)
        test = self.random.choice([f"Identity({go})", f"Identity({go})", f"Less({i}, fed)", f"Less({i}, one)"])
        trips, initial = self.random.choice(["length", "length", "few", *counters]), (self.pick(tensors) for _ in state)
        text = f"""{", ".join(finals)}, {stack} = Loop({trips}, yes, {", ".join(initial)}) <
            body = b (int64 {i}, bool {go}, {", ".join(state)}) => ({on}, {", ".join(handed)}, float[rows, 8] {row}) {{
                {body}  {on} = {test} }}>
            {total} = ReduceSum<keepdims = 0>({stack}, first)  {y} = Tanh({total})"""
        return text, [*finals, y]

    def branch(self, tensors, counters, depth):
        condition, *results = self.names(3)
        test = self.random.choice(["Not(flag)", "Less(length, three)", *(f"Less({i}, fed)" for i in counters)])
        (first, ours), (second, theirs) = (self.block(tensors, counters, depth, 2) for _ in range(2))
        text = f"""{condition} = {test}  {", ".join(results)} = If({condition}) <
            then_branch = t () => ({", ".join(ours)}) {{ {first} }},
            else_branch = e () => ({", ".join(theirs)}) {{ {second} }}>"""
        return text, results


def random_model(seed, rows):
    writer = Writer(seed)
    loop, made = writer.loop(["z"], [], 2)
    rest, (y, z) = writer.block(["z", *made], [], 2, 2)
    text = f"""(float[n, rows, 8] x, float[rows, 8] z, int64 fed, bool flag) => (float[?, ?] {y}, float[?, ?] {z}) {{
        shape = Shape(x)  length = Gather(shape, zero)  few = Min(length, three)  {loop}  {rest} }}"""
    return parse(text.replace("rows", str(rows)), four=np.int64([4]), twelve=np.int64([12]), wide=normal(16, 8) / 4)


def check(seed, folder, **options):
    rows = (2, "rows", 1)[seed % 3]
    model, ranges = random_model(seed, rows), {"n": range(1, 6)} | ({"rows": range(1, 4)} if rows == "rows" else {})
    bundle = compile_model(model, folder, dim=ranges, **options)
    for n, fed, flag in ((1, 0, True), (2, 5, False), (4, 2, True), (5, 1, False)):
        shape = 1 + n % 3 if rows == "rows" else rows, 8
        feeds = {"x": normal(n, *shape) / 2, "z": normal(*shape) / 2, "fed": np.array(fed), "flag": np.array(flag)}
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=1e-3)


@pytest.mark.parametrize("seed", range(2, 6))
def test_a_random_nest(seed, tmp_path):
    check(seed, tmp_path, target=("auto", "generic")[seed % 2])
