"""Models whose shapes depend on data. Each is written in ONNX's text format, and follows one opening."""

import numpy as np
from onnx import parser

# `rows` is [n, 4] and `kept` is [n], for the n scores above `bar`. `few` is [m], for the m above `bar` + 0.2.
_OPENING = """
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    two = Constant<value_ints = [2]>()
    minus = Constant<value_ints = [-1]>()
    end = Constant<value_ints = [9223372036854775807]>()
    first = Constant<value_int = 0>()
    unit = Constant<value_int = 1>()
    gap = Constant<value_float = 0.2>()
    mask = Greater(scores, bar)
    found = NonZero(mask)
    tuples = Transpose(found)
    rows = GatherND(boxes, tuples)
    kept = GatherND(scores, tuples)
    higher = Add(bar, gap)
    best = Greater(scores, higher)
    few = Compress(scores, best)
    shape = Shape(rows)
    n = Gather(shape, first)
    length = Shape(kept)
"""


def bounded_model(body, outputs="y", opset=18):
    results = ", ".join(outputs.split())
    text = f"""<ir_version: 10, opset_import: ["" : {opset}]>
        test (float[12, 4] boxes, float[12] scores, float bar) => ({results}) {{ {_OPENING} {body} }}"""
    return parser.parse_model(text)


def bounded_feeds(count):
    """With `count` scores above the bar. What is not kept is NaN or huge, so that a leak shows."""
    random = np.random.default_rng(count)
    scores = random.permutation(12).astype(np.float32) / 10
    bar = np.array((11.5 - count) / 10, np.float32)
    boxes = random.uniform(-4, 4, (12, 4)).astype(np.float32)
    boxes[scores < bar] = [np.nan, 1e30, -1e30, np.inf]
    return {"boxes": boxes, "scores": scores, "bar": bar}


def _slice(start, stop, step):
    return f"""a = Constant<value_ints = [{start}]>()  b = Constant<value_ints = [{stop}]>()
        c = Constant<value_ints = [{step}]>()  y = Slice(rows, a, b, zero, c)"""


_NMS = """b = Unsqueeze(rows, zero)  pair = Constant<value_ints = [0, 1]>()  s = Unsqueeze(kept, pair)
    picks = NonMaxSuppression(b, s, end, gap)  column = Gather<axis = 1>(picks, two)  order = Squeeze(column, one)"""

# How many rows there are fewer than 8, as TensorFlow's converters write it.
_SHORTFALL = """goal = Constant<value_ints = [8]>()  most = Cast<to = 6>(goal)  have = Cast<to = 6>(length)
    lack = Sub(most, have)  real = Cast<to = 1>(lack)  positive = Relu(real)  rest = Cast<to = 7>(positive)"""

# Each is the body and the outputs, and then the fewest rows for which onnxruntime runs it.
CASES = {
    "coordinates": ("a = Greater(rows, gap)  y = NonZero(a)  z = Identity(found)", "y z", 0),
    "elementwise": ("a = Unsqueeze(kept, one)  b = Mul(rows, a)  c = Sigmoid(b)  y = Cast<to = 11>(c)", "y", 0),
    "two masks meet": ("a = Compress(scores, mask)  b = Mul(a, kept)  c = Less(b, gap)  y = Where(c, b, a)", "y", 0),
    "one row stretches": ("a = Slice(kept, zero, one)  y = Sub(kept, a)", "y", 0),
    "pairs": ("a = Unsqueeze(kept, one)  y = Sub(a, few)  z = Transpose(y)  w = Flatten<axis = 0>(y)", "y z w", 0),
    "shape": ("y = Shape(rows)  z = Size(rows)  w = Cast<to = 1>(n)", "y z w", 0),
    "reshape": (
        "t = Transpose(rows)  y = Reshape(t, minus)  a = Concat<axis = 0>(two, minus)  z = Reshape(t, a)",
        "y z",
        1,
    ),
    "reshape by shape": ("t = Transpose(rows)  y = Reshape<allowzero = 1>(t, shape)", "y", 0),
    "unbind and stack": (
        """a, b, c, d = Split<axis = 1, num_outputs = 4>(rows)  e = Squeeze(d, one)  f = Unsqueeze(e, one)
        y = Concat<axis = 1>(f, a)""",
        "y",
        0,
    ),
    "concat": ("y = Concat<axis = 0>(few, scores, kept, few)", "y", 0),
    "concat columns": ("t = Transpose(rows)  y = Concat<axis = 1>(t, t)", "y", 0),
    "head": (_slice(0, 3, 1), "y", 0),
    "middle": (_slice(2, -1, 2), "y", 0),
    "tail": (_slice(-3, 2**63 - 1, 1), "y", 0),
    "reversed": (_slice(-1, -(2**63), -1), "y", 0),
    "reversed in strides": (_slice(5, 0, -2), "y", 0),
    "slice by count": ("y = Slice(scores, zero, length)  z = Slice(scores, length, end)", "y z", 0),
    "gather from the end": ("y = Gather(rows, minus)  a = Unsqueeze(minus, zero)  z = GatherND(rows, a)", "y z", 1),
    "gather elements": ("a = ArgMax<axis = 0>(rows)  b = Sub(a, n)  y = GatherElements(rows, b)", "y", 1),
    "sums": ("y = ReduceSum(rows, zero)  z = ReduceL2<keepdims = 0>(rows)  w = ReduceProd(kept)", "y z w", 0),
    "extremes": ("y = ReduceMax(rows, zero)  z = ReduceMin(rows, one)  w = ReduceMean(rows, zero)", "y z w", 1),
    "arguments": ("y = ArgMin<select_last_index = 1>(rows)  z = ArgMax<axis = 1, keepdims = 0>(rows)", "y z", 1),
    "softmax": ("y = Softmax<axis = 0>(rows)  z = LogSoftmax(rows)  w = CumSum(rows, first)", "y z w", 1),
    "products": ("t = Transpose(rows)  y = MatMul(t, rows)  z = MatMul(rows, t)", "y z", 1),
    "layer norm": ("s = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>()  y = LayerNormalization(rows, s)", "y", 1),
    "top of at most": (
        """five = Constant<value_ints = [5]>()  both = Concat<axis = 0>(five, length)  k = ReduceMin(both)
        y, z = TopK(kept, k)  w, v = TopK<axis = 0, largest = 0>(rows, k)""",
        "y z w v",
        0,
    ),
    "top of each row": ("y, z = TopK(rows, two)", "y z", 1),
    "fill": ("y = ConstantOfShape<value = int64[1] {7}>(shape)  z = Range(unit, n, unit)", "y z", 0),
    "expand": (
        """a = Unsqueeze(kept, one)  s = Concat<axis = 0>(minus, two)  t = Concat<axis = 0>(length, two)
        is_open = Equal(t, s)  u = Where(is_open, two, t)  y = Expand(a, u)  z = Expand(gap, shape)""",
        "y z",
        0,
    ),
    "tile": ("r = Concat<axis = 0>(two, length)  y = Tile(rows, r)", "y", 1),
    "pad to a length": (
        """goal = Constant<value_ints = [8]>()  rest = Sub(goal, length)
        pads = Concat<axis = 0>(zero, one, rest, zero)  y = Pad(rows, pads, gap)""",
        "y",
        1,
    ),
    "pad through floats": (
        f"""{_SHORTFALL}  pads = Concat<axis = 0>(zero, rest)  a = Pad(kept, pads)  y = Slice(a, zero, goal)""",
        "y a",
        1,
    ),
    "pad by a table": (
        f"""{_SHORTFALL}  a = Concat<axis = 0>(rest, zero)  b = Unsqueeze(a, zero)  c = Cast<to = 6>(b)
        d = Constant<value = int32[1, 2] {{1, 2}}>()  e = Concat<axis = 0>(c, d)  f = Cast<to = 7>(e)
        g = Transpose(f)  pads = Reshape(g, minus)  y = Pad(rows, pads)""",
        "y",
        1,
    ),
    "fractions of a count": (
        """a = Cast<to = 1>(length)  b = Mul(a, gap)  c = Ceil(b)  d = Cast<to = 7>(c)  y = Slice(kept, zero, d)
        four = Constant<value_float = 4.0>()  e = Div(a, four)  f = Mul(e, four)  g = Cast<to = 7>(f)
        z = Expand(gap, g)  h = Sqrt(a)  i = Less(h, e)  j = Where(i, b, h)  k = Cast<to = 7>(j)
        w = Slice(boxes, k, end)""",
        "y z w e",
        0,
    ),
    "a count that a half rounds": (
        """k = Constant<value_int = 683>()  a = Mul(length, k)  b = Cast<to = 10>(a)  c = Cast<to = 7>(b)
        y = Expand(gap, c)""",
        "y",
        0,
    ),
    "sum of a float mask": (
        """a = Cast<to = 1>(mask)  b = ReduceSum(a)  d = Cast<to = 7>(b)
        y = Slice(boxes, zero, d)""",
        "y",
        0,
    ),
    "counts in a sequence": (
        """a = Cast<to = 1>(length)  s = SequenceConstruct(a, scores)  t = SequenceInsert(s, a)
        y = ConcatFromSequence<axis = 0>(t)""",
        "y",
        0,
    ),
    "assign by mask": ("a = Neg(rows)  y = ScatterND(boxes, tuples, a)", "y", 0),
    "sum of a mask": (
        """a = Cast<to = 7>(mask)  m = ReduceSum(a)  b = Expand(gap, m)  y = ScatterND(scores, tuples, b)
        c = Mul(m, two)  z = Slice(boxes, one, c)  w = Expand(kept, m)""",
        "y z w",
        0,
    ),
    "assign into kept": (
        """a = Shape(few)  m = Squeeze(a, zero)  r = Range(first, m, unit)  b = Sub(minus, r)
        y = ScatterElements<reduction = "add">(kept, b, few)""",
        "y",
        3,
    ),
    "unique": ("a = Round(rows)  y, z, w, v = Unique(a)", "y z w v", 1),
    "unique rows": ("a = Sign(rows)  y, z, w, v = Unique<axis = 0, sorted = 0>(a)", "y z w v", 1),
    "threshold, then suppression": (f"{_NMS}  y = Gather(rows, order)  z = Identity(picks)", "y z", 0),
    "branch on emptiness": (
        """is_empty = Equal(n, first)
        y = If(is_empty) <then_branch = a () => (p) { p = Constant<value_floats = [7.0, 8.0]>() },
                          else_branch = b () => (q) { r = ReduceMax(kept)  q = Mul(kept, r) }>""",
        "y",
        0,
    ),
    "function": ("y = HardSwish(rows)  z = CastLike(kept, n)", "y z", 0),
    "window": (
        """pair = Constant<value_ints = [0, 1]>()  a = Unsqueeze(kept, pair)  y = MaxPool<kernel_shape = [2]>(a)""",
        "y",
        2,
    ),
    "halves": ("y, z = Split<num_outputs = 2>(rows)", "y z", 2),
    "in a sequence": ("s = SequenceConstruct(rows)  y = SequenceAt(s, first)", "y", 0),
}

# Each is the body, and the cause that is named.
REFUSALS = {
    "squeeze": ("y = Squeeze(rows)", "its rank depends"),
    "shape of open length": ("a = Cast<to = 7>(few)  y = ConstantOfShape(a)", "its shape must have a fixed shape"),
    "count as an axis": ("y = ReduceSum(rows, length)", "run time"),
}

# Each is the body, a count for which onnxruntime stops, and the cause that is named.
FAULTS = {
    "gather from nothing": ("y = Gather(rows, zero)", 0, "Gather y"),
    "top of too few": ("y, z = TopK(kept, two)", 1, "an axis of 1 has no 2 elements"),
    "reshape": ("y = Reshape(kept, two)", 3, "cannot reshape 3 to 2"),
    "fixed extent": ("y = Add(kept, scores)", 3, "3.* 12"),
}
