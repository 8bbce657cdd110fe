"""Models whose loops and branches are left to run time, each with several sets of inputs."""

from dataclasses import dataclass, field

import numpy as np
import onnx

HIDDEN = 8


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class LoopCase:
    model: onnx.ModelProto
    feeds: list[dict]
    options: dict = field(default_factory=dict)


LOOP_CASES: dict[str, LoopCase] = {}
_CONSTANTS = dict(zip(["zero", "one", "three", "thirty", "forty"], np.int64([0, 1, 3, 30, 40]), strict=True))
_CONSTANTS |= {"first": np.int64([0]), "second": np.int64([1]), "back": np.int64([-1]), "nothing": np.int64([])}
_CONSTANTS |= {"yes": np.array(True), "half": np.float32(0.5), "limit": np.float32(100), "start": normal(2, HIDDEN)}
_CONSTANTS |= {"w": normal(4, HIDDEN) / 2, "r": normal(HIDDEN, HIDDEN) / 3, "table": normal(12, HIDDEN)}
_CONSTANTS |= {"head": normal(HIDDEN, 12), "filters": normal(4, 4, 3, 3) / 8}


def parse(text, **weights):
    """Any of `_CONSTANTS` that the text names is an initializer."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    words = set("".join(letter if letter.isalnum() else " " for letter in text).split())
    for name, value in ({name: _CONSTANTS[name] for name in sorted(words & _CONSTANTS.keys())} | weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def add(name, text, feeds, **options):
    arrays = [{name: np.asarray(value) for name, value in each.items()} for each in feeds]
    LOOP_CASES[name] = LoopCase(parse(text), arrays, options)


def recurrent(op_type, steps, batch, direction, *, is_ragged=False):
    """`steps` and `batch` are numbers or names."""
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type], 1 + (direction == "bidirectional")
    given, passed = f", int32[{batch}] lengths, float[{count}, {batch}, {HIDDEN}] h0", ", lengths, h0"
    given, passed = (given, passed) if is_ragged else ("", "")
    text = f"""(float[{steps}, {batch}, 4] x{given}) => (float[?, ?, ?, ?] y, float[?, ?, ?] h) {{
        y, h = {op_type}<hidden_size = {HIDDEN}, direction = "{direction}">(x, W, R, B{passed}) }}"""
    shapes = {"W": (gates * HIDDEN, 4), "R": (gates * HIDDEN, HIDDEN), "B": (2 * gates * HIDDEN,)}
    return parse(text, **{name: normal(count, *shape) / 3 for name, shape in shapes.items()})


def _ragged(steps, batch):
    lengths = np.random.default_rng(steps).integers(1, steps + 1, batch, np.int32)
    return {"x": normal(steps, batch, 4), "lengths": lengths, "h0": normal(2, batch, HIDDEN)}


for _op in ("RNN", "GRU", "LSTM"):
    LOOP_CASES[f"ragged_{_op.lower()}"] = LoopCase(
        recurrent(_op, "steps", "rows", "bidirectional", is_ragged=True),
        [_ragged(1, 1), _ragged(2, 3), _ragged(17, 2), _ragged(40, 5)],
        {"dim": {"steps": range(1, 41), "rows": range(1, 6)}},
    )
LOOP_CASES["long_lstm"] = LoopCase(recurrent("LSTM", 101, 2, "reverse"), [{"x": normal(101, 2, 4)}])

_CELL = "a = MatMul(row, w)  b = MatMul(h, r)  c = Add(a, b)  next = Tanh(c)"
_LENGTHS = {"dim": {"n": range(41)}}
add(
    "scan",
    f"""(float[2, n, 4] x, float[n, 8] z) => (float[2, 8] last, float[2, ?, 8] y, float[?, 2, 8] old) {{
        last, y, old = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = b (h, row, gain) => (next, scaled, before) {{
                {_CELL}  scaled = Mul(next, gain)  before = Identity(h) }}>
    }}""",
    [{"x": normal(2, n, 4), "z": normal(n, 8)} for n in (1, 2, 7, 40)],
    **_LENGTHS,
)
add(
    "for_each_position",
    f"""(float[2, n, 4] x) => (float[2, 8] last) {{
        shape = Shape(x)  count = Gather(shape, one)
        last = Loop(count, yes, start) <body = b (int64 i, bool go, h) => (on, next) {{
            at = Unsqueeze(i, first)  end = Add(at, second)  piece = Slice(x, at, end, second)
            row = Squeeze(piece, second)  {_CELL}  on = Identity(go) }}>
    }}""",
    [{"x": normal(2, n, 4)} for n in (0, 1, 2, 33)],
    **_LENGTHS,
)
add(
    "positions_that_do_not_count_evenly",
    """(float[n, 8] x) => (float[2, 8] last) {
        shape = Shape(x)  count = Gather(shape, zero)
        last = Loop(count, yes, start) <body = b (int64 i, bool go, h) => (on, next) {
            third = Div(i, three)  left = Sub(count, i)  rest = Sub(left, one)  early = Min(rest, three)
            a = Gather(x, third)  c = Gather(x, early)  product = Mul(a, c)  sum = Add(h, product)  next = Sin(sum)
            on = Identity(go) }>
    }""",
    [{"x": normal(n, 8)} for n in (1, 2, 11, 40)],
    **_LENGTHS,
)
add(
    "fed_trip_count",
    f"""(float[9, 2, 4] x, int64 count) => (float[2, 8] last, float[?, 2, 8] y) {{
        last, y = Loop(count, yes, start) <body = b (int64 i, bool go, h) => (on, next, float[2, 8] out) {{
            row = Gather(x, i)  {_CELL}  on = Identity(go)  out = Identity(next) }}>
    }}""",
    [{"x": normal(9, 2, 4), "count": count} for count in (3, 0, 9, 1, -2)],
    bound=12,
)
add(
    "swap",
    """(float[5] x, float[5] z, int64 count) => (float[5] a, float[5] b, float[5] c) {
        a, b, c = Loop(count, yes, x, z, x) <body = b (int64 i, bool go, p, q, same) => (on, s, t, kept) {
            s = Identity(q)  t = Sub(p, q)  kept = Identity(same)  on = Identity(go) }>
    }""",
    [{"x": normal(5), "z": normal(5, seed=1), "count": count} for count in (0, 1, 2, 7)],
    bound=7,
)
_PICK = """e = Gather(table, token)  m = MatMul(h, r)  s = Add(e, m)  next = Tanh(s)
    scores = MatMul(next, head)  picked = ArgMax<axis = 1, keepdims = 0>(scores)
    ends = Equal(picked, stop)  more = Not(ends)  on = Squeeze(more)"""
_PROMPTS = [{"x": normal(1, 8, seed=seed), "stop": np.int64(stop)} for seed, stop in enumerate((0, 1, 2, 4, 7, 9, 99))]
add(
    "decoder",
    f"""(float[1, 8] x, int64 stop) => (float[1, 8] state, int64[?, 1] tokens) {{
        state, final, tokens = Loop(forty, yes, x, first) <
            body = b (int64 i, bool go, h, token) => (on, next, picked, out) {{
            {_PICK}  out = Identity(picked) }}>
    }}""",
    _PROMPTS,
)
add(
    "decoder_that_appends",
    f"""(float[1, 8] x, int64 stop) => (int64[?] tokens, float[1, 8] state) {{
        state, tokens = Loop(forty, yes, x, first) <
            body = b (int64 i, bool go, h, int64[?] so_far) => (on, next, longer) {{
            token = Gather(so_far, back)  {_PICK}  longer = Concat<axis = 0>(so_far, picked) }}>
    }}""",
    _PROMPTS,
)
add(
    "while_small",
    """(float[3] x) => (float[3] y, int64 count) {
        total = ReduceSumSquare<keepdims = 0>(x)  go = Less(total, limit)
        y, count = Loop("", go, x, zero) <body = b (int64 i, bool going, v, k) => (on, doubled, more) {
            doubled = Add(v, v)  size = ReduceSumSquare<keepdims = 0>(doubled)  on = Less(size, limit)
            more = Add(k, three) }>
    }""",
    [{"x": normal(3) * scale} for scale in (1e-3, 1, 6, 100)],
    bound=20,
)
add(
    "while_an_index_is_in_range",
    """(float[n, 3] x) => (float[3] y, int64 end) {
        shape = Shape(x)  count = Gather(shape, zero)  go = Less(zero, count)  sum = ReduceSum<keepdims = 0>(x, first)
        y, end = Loop("", go, sum, zero) <body = b (int64 i, bool going, v, k) => (on, mixed, more) {
            row = Gather(x, k)  scaled = Mul(v, half)  mixed = Add(scaled, row)
            more = Add(k, three)  on = Less(more, count) }>
    }""",
    [{"x": normal(n, 3)} for n in (0, 1, 3, 4, 40)],
    **_LENGTHS,
)
add(
    "shrinks_by_data",
    """(float[20] x) => (float[?] y, float[?] means) {
        y, means = Loop(three, yes, x) <body = b (int64 i, bool go, float[?] v) => (on, kept, mean) {
            mean = ReduceMean<keepdims = 0>(v)  above = Greater(v, mean)  kept = Compress(v, above)
            size = Size(kept)  on = Greater(size, one) }>
    }""",
    [{"x": normal(20, seed=1)}, {"x": normal(20) ** 5}, {"x": np.ones(20, np.float32)}],
)
add(
    "grows_by_data",
    """(float[n, 5] x) => (int64[?] y) {
        shape = Shape(x)  count = Gather(shape, zero)
        y = Loop(count, yes, nothing) <body = b (int64 i, bool go, int64[?] found) => (on, all) {
            row = Gather(x, i)  large = Greater(row, half)  at = NonZero(large)  flat = Squeeze(at, first)
            all = Concat<axis = 0>(found, flat)  on = Identity(go) }>
    }""",
    [{"x": normal(n, 5)} for n in (0, 1, 6, 11)],
    bound=30,
    **_LENGTHS,
)
add(
    "triangle",
    """(float[n, 8] x) => (float[2, 8] y) {
        shape = Shape(x)  count = Gather(shape, zero)
        y = Loop(count, yes, start) <body = b (int64 i, bool go, h) => (on, next) {
            inner = Loop(i, yes, h) <body = c (int64 j, bool going, v) => (again, mixed) {
                row = Gather(x, j)  turned = MatMul(v, r)  sum = Add(turned, row)  mixed = Tanh(sum)
                again = Identity(going) }>
            own = Gather(x, i)  next = Mul(inner, own)  on = Identity(go) }>
    }""",
    [{"x": normal(n, 8)} for n in (0, 1, 2, 6)],
    **_LENGTHS,
)
add(
    "diffusion",
    """(float[1, 4, 6, 5] x, float[1, 2, 6, 5] hint, int64 count) => (float[1, 4, 6, 5] y, float[?, 1, 4, 6, 5] all) {
        y, all = Loop(count, yes, x) <body = b (int64 i, bool go, v) => (on, next, float[1, 4, 6, 5] out) {
            a, b = Split<axis = 1, num_outputs = 2>(v)  mixed = Mul(a, b)  joined = Concat<axis = 1>(mixed, hint)
            c = Conv<pads = [1, 1, 1, 1]>(joined, filters)  time = Cast<to = 1>(i)  phase = Add(c, time)
            next = Sin(phase)  out = Neg(c)  on = Identity(go) }>
    }""",
    [{"x": normal(1, 4, 6, 5), "hint": normal(1, 2, 6, 5), "count": count} for count in (1, 4, 5)],
    bound=5,
)
add(
    "branch_on_a_length",
    """(float[n, 8] x) => (float[?, 8] y) {
        shape = Shape(x)  count = Gather(shape, zero)  is_long = Greater(count, three)
        y = If(is_long) <
            then_branch = t () => (a) { row = Gather(x, three)  product = MatMul(x, r)  a = Mul(product, row) },
            else_branch = e () => (b) { b = Concat<axis = 0>(x, start) }>
    }""",
    [{"x": normal(n, 8)} for n in (0, 3, 4, 40)],
    **_LENGTHS,
)
add(
    "branch_that_measures",
    """(float[6] x, bool flag) => (float[?] y, float[6] z) {
        y, z = If(flag) <
            then_branch = t () => (a, c) { large = Greater(x, half)  a = Compress(x, large)  c = Neg(x) },
            else_branch = e () => (b, d) { b = Concat<axis = 0>(x, x)  d = Identity(x) }>
    }""",
    [{"x": normal(6, seed=seed), "flag": flag} for seed, flag in enumerate((True, False, True))],
)
add(
    "branch_in_a_loop",
    """(float[n, 8] x) => (float[2, 8] y) {
        y = Scan(start, x) <num_scan_inputs = 1, body = b (h, row) => (next) {
            top = ReduceMax<keepdims = 0>(row)  floor = Add(half, half)  is_loud = Greater(top, floor)
            next = If(is_loud) <
                then_branch = t () => (a) { a = Scan(h, x) <num_scan_inputs = 1, body = c (v, other) => (mixed) {
                    sum = Add(v, other)  mixed = Sin(sum) }> },
                else_branch = e () => (b) { b = MatMul(h, r) }> }>
    }""",
    [{"x": normal(n, 8)} for n in (1, 5, 9)],
    **_LENGTHS,
)
add(
    "what_is_safe_only_in_its_branch",
    """(float[n, 8] x, int64 count) => (float[2, 8] y) {
        shape = Shape(x)  length = Gather(shape, zero)  is_long = Greater(length, three)  encoded = MatMul(x, r)
        y = Loop(count, yes, start) <body = b (int64 i, bool go, h) => (on, next) {
            next = If(is_long) <
                then_branch = t () => (a) { row = Gather(encoded, three)  gain = Cos(row)  a = Mul(h, gain) },
                else_branch = e () => (b) { b = Sin(h) }>
            on = Identity(go) }>
    }""",
    [{"x": normal(n, 8), "count": count} for n, count in ((0, 2), (3, 1), (4, 3), (9, 0))],
    bound=3,
    **_LENGTHS,
)
add(
    "only_past_thirty",
    """(float[n, 8] x) => (float[8] total, float[?, 8] y) {
        shape = Shape(x)  count = Gather(shape, zero)  extra = Sub(count, thirty)
        last, y = Loop(extra, yes, start) <body = b (int64 i, bool go, h) => (on, next, float[8] out) {
            row = Gather(x, i)  out = Sin(row)  next = Add(h, out)  on = Identity(go) }>
        product = MatMul(y, r)  rows = Concat<axis = 0>(product, last)  total = ReduceSum<keepdims = 0>(rows, first)
    }""",
    [{"x": normal(n, 8)} for n in (1, 30, 31, 40)],
    **_LENGTHS,
)
add(
    "no_trips_no_checks",
    """(float[n, 3] x) => (float[3] y) {
        shape = Shape(x)  count = Gather(shape, zero)  sum = ReduceSum<keepdims = 0>(x, first)
        y = Loop(count, yes, sum) <body = b (int64 i, bool go, v) => (on, next) {
            row = Gather(x, zero)  gain = Cos(row)  next = Mul(v, gain)  on = Identity(go) }>
    }""",
    [{"x": normal(n, 3)} for n in (0, 1, 5)],
    **_LENGTHS,
)
