"""Sizes that come from the values of an input, against onnxruntime: their bounds, their reads and their errors."""

import numpy as np
import pytest
from onnx import parser

from nncompiler import CompileError, InputError, onnx_backend
from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.verifier import verify
from tests.compiled import compile_model, manifest, run_bundle
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save

BOUND = 24
_OPENING = """
    zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()  two = Constant<value_ints = [2]>()
    minus = Constant<value_ints = [-1]>()  end = Constant<value_ints = [9223372036854775807]>()
    first = Constant<value_int = 0>()  unit = Constant<value_int = 1>()  three = Constant<value_int = 3>()
    nought = Constant<value_float = 0.0>()  tenth = Constant<value_float = 0.1>()  v = Unsqueeze(n, zero)
"""


def sized_model(body):
    header = '<ir_version: 10, opset_import: ["" : 18]> test (float[6, 4] x, int64 n, float f) => (y)'
    return parser.parse_model(f"{header} {{ {_OPENING} {body} }}")


def feeds_with(number):
    x = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    return {"x": x, "n": np.array(number if isinstance(number, int) else 0), "f": np.array(number, np.float32)}


# Each is the body, the values to try, how many numbers are read, and whether it needs a bound.
CASES = {
    "range": ("y = Range(first, n, unit)", (-5, 0, 1, 24), 1, True),
    "range in steps": ("y = Range(unit, n, three)", (-5, 1, 2, 4, 5, 73), 1, True),
    "range downwards": ("step = Neg(three)  y = Range(n, unit, step)", (-5, 1, 2, 4, 5, 73), 1, True),
    "range by a step": ("a = Mul(three, three)  y = Range(first, a, n)", (-2, 1, 2, 9, 10), 1, True),
    "range of fixed length": ("a = Add(n, three)  y = Range(n, a, unit)", (-(2**40), 0, 2**40), 0, False),
    "range of floats": ("y = Range(nought, f, tenth)", (-1.0, 0.0, 0.05, 0.3, 0.5, 0.7, 2.35), 1, True),
    "floats downwards": ("a = Neg(tenth)  y = Range(f, nought, a)", (-1.0, 0.0, 0.3, 1.25), 1, True),
    "fill": ("s = Concat<axis = 0>(two, v)  y = ConstantOfShape<value = float[1] {3}>(s)", (0, 5), 1, True),
    "expand as torch does": (
        """s = Concat<axis = 0>(v, minus, minus)  m = Equal(s, minus)  t = Where(m, one, s)  y = Expand(x, t)""",
        (-1, 0, 1, 3),
        1,
        True,
    ),
    "tile": ("r = Concat<axis = 0>(v, two)  y = Tile(x, r)", (0, 1, 3), 1, True),
    "pad": ("p = Concat<axis = 0>(v, zero, one, zero)  y = Pad(x, p)", (-6, -2, 0, 9), 1, True),
    "reflect": ('p = Concat<axis = 0>(v, zero, v, zero)  y = Pad<mode = "reflect">(x, p)', (0, 2, 5), 1, True),
    "reshape": ("s = Concat<axis = 0>(v, minus)  y = Reshape(x, s)", (0, 1, 8, 24), 1, True),
    "reshape to the rest": ("s = Concat<axis = 0>(v, two)  y = Reshape(x, s)", (-1, 12), 1, True),
    "resize": ("c = Shape<start = 1>(x)  s = Concat<axis = 0>(v, c)  y = Resize(x, , , s)", (1, 4, 6, 13), 1, True),
    "one hot": ("w = Constant<value_floats = [0.0, 1.0]>()  y = OneHot(two, n, w)", (1, 3, 7), 1, True),
    "slice to": ("y = Slice(x, one, v, zero)", (-(2**63), -7, -2, 0, 3, 7, 2**32 + 2, 2**63 - 1), 1, False),
    "slice backwards": ("a = Neg(end)  y = Slice(x, v, a, zero, minus)", (-(2**40), -7, -2, 0, 3, 2**40), 1, False),
    "slice by a float": ("a = Cast<to = 7>(f)  b = Unsqueeze(a, zero)  y = Slice(x, zero, b)", (-2.5, 3.9), 1, False),
    "top": ("y, i = TopK<axis = 0>(x, v)", (1, 4, 6), 1, False),
    "clipped": ("a = Clip(n, unit, three)  b = Mul(a, three)  y = Range(first, b, unit)", (-9, 2, 99), 1, False),
    "one length, many uses": (
        """r = Range(first, n, unit)  a = Cast<to = 1>(r)  s = Concat<axis = 0>(two, v)  b = Expand(a, s)
        twice = Mul(v, two)  c = Reshape<allowzero = 1>(b, twice)  d = Slice(c, v, end)  y = Add(d, a)""",
        (0, 1, 9),
        1,
        True,
    ),
    "equal masks": (
        """a = Greater(x, f)  b = Greater(x, f)  c = Not(b)  i = NonZero(a)  j = NonZero(b)  k = NonZero(c)
        s = Add(i, j)  y = Concat<axis = 1>(s, k)""",
        (-9.0, 0.0, 9.0),
        1,
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_size_from_data_is_read_once_and_gives_the_true_shape(name, tmp_path):
    body, numbers, reads, needs_bound = CASES[name]
    model, shapes = sized_model(body), {name: x.shape for name, x in feeds_with(0).items()}
    path = save(model, tmp_path)
    if needs_bound:
        with pytest.raises(CompileError, match=r"node '\w+ \w': .* depends on the values of input '[nf]'.* --bound N"):
            open_model(path).build(shapes)
    graph = verify(open_model(path, bound=BOUND if needs_bound else None).build(shapes))
    assert len(graph.measures) == reads
    for feeds in map(feeds_with, numbers):
        assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["range of floats", "slice to", "pad", "one length, many uses"])
def test_kernels_give_the_same(name, tmp_path):
    body, numbers, _, _ = CASES[name]
    model = sized_model(body)
    bundle = compile_model(model, tmp_path, bound=BOUND)
    assert manifest(bundle)["outputs"][0]["shape"][0] is None
    for feeds in map(feeds_with, numbers):
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ("y = Range(first, n, unit)", (25, 2**32 + 3, 2**63 - 1)),
        ("y = Range(nought, f, tenth)", (2.5, 1e30, np.inf, np.nan)),
        ("a = Cast<to = 7>(f)  y = Range(first, a, unit)", (25.0, 2.0**32, 1e30, np.inf, np.nan)),
    ],
)
def test_passing_the_bound_is_an_error_and_never_a_cut_result(body, numbers, tmp_path):
    bundle = compile_model(sized_model(body), tmp_path, bound=BOUND)
    for number in numbers:
        with pytest.raises(InputError, match=r"the length of 'Range y' is \d+, .* up to 24: .* larger --bound"):
            run_bundle(bundle, feeds_with(number))


def test_a_crop_by_a_box_feeds_later_layers(tmp_path):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        test (float[1, 5, 9, 8] x, int64[3] corner, int64[3] opposite) => (y) {
            axes = Constant<value_ints = [1, 2, 3]>()  box = Slice(x, corner, opposite, axes)
            y = MaxPool<kernel_shape = [2, 2]>(box)
        }""")
    bundle, x = compile_model(model, tmp_path), np.random.default_rng(0).standard_normal((1, 5, 9, 8), np.float32)
    assert manifest(bundle)["plans"][0]["outputs"][0]["bound"] == [1, 5, 8, 7]
    for corner, opposite in (([0, 0, 0], [99, 99, 99]), ([1, -5, 2], [-1, 7, 2**40])):
        feeds = {"x": x, "corner": np.array(corner), "opposite": np.array(opposite)}
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_repeats_by_durations_of_a_ranged_sequence(tmp_path):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        test (float[steps, 3] x, float[steps] seconds) => (y) {
            first = Constant<value_int = 0>()  unit = Constant<value_int = 1>()  last = Constant<value_int = -1>()
            one = Constant<value_ints = [1]>()  pair = Constant<value_ints = [0, 1]>()
            w = Constant<value = float[1, 1, 2, 3] {1, -2, 3, 0.5, 4, -1}>()
            whole = Ceil(seconds)  counts = Cast<to = 7>(whole)  ends = CumSum(counts, first)
            total = Gather(ends, last)  frames = Range(first, total, unit)  column = Unsqueeze(frames, one)
            is_past = LessOrEqual(ends, column)  flags = Cast<to = 7>(is_past)
            which = ReduceSum<keepdims = 0>(flags, one)  rows = Gather(x, which)  image = Unsqueeze(rows, pair)
            y = Conv<pads = [1, 1, 1, 1]>(image, w)
        }""")
    bundle, random = compile_model(model, tmp_path, dim={"steps": range(1, 41)}, bound=100), np.random.default_rng(0)
    for steps in (1, 7, 40):
        feeds = {"x": random.standard_normal((steps, 3), np.float32), "seconds": 3 * random.random(steps, np.float32)}
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_the_backend_fixes_an_input_whose_size_a_later_layer_cannot_take():
    model = sized_model("a = Slice(x, zero, v)  y = Squeeze(a)")
    prepared = onnx_backend.prepare(model)
    for feeds in map(feeds_with, (1, 3)):
        assert_outputs_close({"y": prepared.run(feeds)[0]}, run_onnxruntime(model, feeds))
    assert prepared.specialised == {"n"}
