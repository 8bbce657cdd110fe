"""NNEF against Khronos' executor, and against NumPy for what that does not run.

Parsing starts a process, so the operator cases share one graph.
"""

import gzip
import io
import tarfile
from itertools import product

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.frontends.common import limits
from nncompiler.frontends.nnef.operators import EXPANDED, OPERATORS
from tests.frontends.formats import X as BLOCK_INPUT
from tests.frontends.formats import (
    block_nnef,
    block_onnx,
    nnef_tensor,
    ort,
    positive,
    rand,
    refusal,
    run,
    save_nnef,
    write,
)
from tests.onnx_models import assert_close, run_onnxruntime

nnef = pytest.importorskip("nnef")

X = rand(2, 4, 7, 6)
FEEDS = {"x": X, "p": positive(2, 4, 7, 6), "m": rand(2, 4), "i": np.int32([3, 0, 2])}
FEEDS["halves"] = np.float32([[-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388609]])
WEIGHTS = {"w": rand(6, 4, 3, 2), "b": rand(1, 6), "half": rand(4, 2, 3, 3), "plane": rand(4, 1, 3, 3)}
WEIGHTS |= {"point": rand(4, 4, 1, 1), "c": rand(1, 4), "v": positive(1, 4), "n": rand(2), "fc": rand(6, 4)}
FRAGMENTS = """
fragment twice(a: tensor<scalar>, times: integer) -> (b: tensor<scalar>)
{ b = twice(a * 2.0, times = times - 1) if times > 0 else a; }
"""
POOL = "size = [1, 1, 3, 2], stride = [1, 1, 2, 2]"
UNEVEN = "padding = [(0, 0), (0, 0), (2, 1), (1, 1)]"

# `$` stands for the case's output. Names that start with it are the case's own.
EXECUTED = [
    *(f"{name}(x)" for name in "abs sign neg rcp exp sin cos tan sinh cosh tanh atan asinh floor ceil copy".split()),  # noqa: SIM905
    *(f"{name}(x)" for name in ("sqr", "rsqr", "relu", "sigmoid", "softplus", "elu", "selu", "gelu", "silu")),
    *(f"{name}(p)" for name in ("log", "log2", "sqrt", "rsqrt")),
    *(f"{name}(tanh(x) * 0.9)" for name in ("asin", "acos", "atanh")),
    *(f"{name}(x, c)" for name in ("add", "sub", "mul", "div", "min", "max", "lt", "gt", "le", "ge", "prelu")),
    *("acosh(p + 1.0)", "round(halves)", "pow(p, c)", "x * n", "add(1.0, 2.0) + x", "eq(floor(x), 0.0)"),
    *("ne(floor(x), 0.0)", "and(x > 0.0, not(p > 1.0))", "or(x > 0.0, p > 1.0)", "select(x > c, x, 0.5)"),
    *(
        "clamp(x, -0.5, v)",
        "leaky_relu(x, alpha = 0.2)",
        "softabs(x, epsilon = 0.1)",
        "softmax(x)",
        "twice(x, times = 3)",
    ),
    *("softmax(x, axes = [2, 3])", "add_n([x, p, x])", "cast<integer>(x * 3.0)", "cast<scalar>(x > 0.0)"),
    *(f"{name}_reduce(x, axes = [1, 3])" for name in ("sum", "mean", "max", "min")),
    *(f"{name}_reduce(x, axes = [2])" for name in ("argmax", "argmin")),
    *(f"{name}_reduce(x > 0.0, axes = [1])" for name in ("any", "all")),
    *("sum_reduce(x, axes = [0], normalize = true)", "$a, $ = moments(x, axes = [2, 3])"),
    *("linear(m, fc, b)", "matmul(m, fc, transposeB = true)", "matmul(x, p, transposeA = true)"),
    *("batch_normalization(x, c, v, c, v, epsilon = 0.01)", "batch_normalization(x, n, p, 0.0, v, epsilon = 0.01)"),
    *(f"{name}_normalization(x, axes = [1], bias = 0.1, epsilon = 2.0)" for name in ("l1", "l2")),
    *(f"local_{name}_normalization(x, size = [1, 2, 3, 1])" for name in ("response", "mean", "variance", "contrast")),
    *("linear_quantize(x, -1.0, 1.5, bits = 4)", "logarithmic_quantize(x, 2.0, bits = 3)"),
    "min_max_linear_quantize(x, -1.0, 1.5, bits = 4, signed = true, symmetric = true)",
    "zero_point_linear_quantize(x, 3, 0.1, bits = 5, signed = false, symmetric = false)",
    *(
        "conv(x, w, b)",
        "conv(x, w, 0.5, stride = [2, 2])",
        "conv(x, half, groups = 2)",
        "conv(x, plane, c, groups = 0)",
    ),
    *("conv(x, w, padding = [(2, 0), (0, 1)], dilation = [2, 1])", "conv(x, w, padding = [(-1, 0), (1, -1)])"),
    *(
        "deconv(x, half, stride = [2, 3])",
        "deconv(x, half, c, groups = 2, padding = [(1, 0), (2, 1)], dilation = [2, 1])",
    ),
    *(
        "deconv(x, plane, stride = [2, 2], groups = 0, output_shape = [2, 4, 13, 12])",
        "deconv(x, point, stride = [3, 2])",
    ),
    *("separable_conv(x, plane, point, c, stride = [2, 1])", "separable_deconv(x, plane, point, c, stride = [2, 1])"),
    *(
        f"{name}(x - 1.0, {POOL}, border = '{border}'{padding})"
        for name, border, padding in product(
            ("max_pool", "avg_pool", "box", "rms_pool"), ("constant", "ignore"), ("", f", {UNEVEN}")
        )
    ),
    *("max_pool(x, size = [2, 2, 1, 1], dilation = [1, 2, 1, 1])", f"debox(x, {POOL})", f"debox(x, {POOL}, {UNEVEN})"),
    *(
        f"{name}(slice(x, axes = [2], begin = [1], end = [0]), factor = [2, 3])"
        for name in ("nearest_upsample", "nearest_downsample", "area_downsample")
    ),
    *(
        f"multilinear_upsample(x, factor = [2, 2], method = '{method}', border = '{border}')"
        for method, border in product(("symmetric", "asymmetric"), ("replicate", "constant"))
    ),
    *(f"pad(x, {UNEVEN}, border = '{b}', value = 2.0)" for b in ("constant", "replicate", "reflect", "reflect-even")),
    *("reshape(x, shape = [0, -1])", "reshape(x, shape = [0, 1], axis_start = 1, axis_count = 1)"),
    *(
        "transpose(x, axes = [1, 0])",
        "unsqueeze(m, axes = [0, 2])",
        "squeeze(c, axes = [0])",
        "concat([x, p], axis = 2)",
    ),
    *("stack([x, p], axis = 1)", "[$a, $] = split(x, axis = 3, ratios = [1, 2])", "[$a, $] = unstack(x, axis = 0)"),
    "slice(x, axes = [2, 3], begin = [-2, 1], end = [0, 6], stride = [-2, 2])",
    *("tile(x, repeats = [1, 2, 1, 3])", "gather(x, i, axis = 1)", "[$a, $] = copy_n(x, times = 2)"),
    "x + constant(shape = [2], value = [1.0, 2.0])",
    "m + constant(shape = [2, 4], value = [0.5])",
]

MODES = {"replicate": "edge", "reflect": "reflect", "reflect-even": "symmetric"}
PADS = ((0, 0), (0, 0), (2, 1), (1, 1))


def windows(x):
    """What each of POOL's windows sees, as [..., 6]."""
    views = np.lib.stride_tricks.sliding_window_view(x, (3, 2), axis=(2, 3))[:, :, ::2, ::2]
    return views.reshape(*views.shape[:4], 6)


def unpooled():
    padded = np.pad(X, PADS, constant_values=-np.inf)
    result = np.zeros_like(padded)
    for (n, c, i, j), tap in np.ndenumerate(windows(padded).argmax(-1)):
        place = (n, c, 2 * i + tap // 2, 2 * j + tap % 2)
        result[place] += padded[place]
    return result[:, :, 2:-1, 1:-1]


def spread(x):
    return ort("ConvTranspose", x, np.ones((4, 1, 3, 2), np.float32), group=4, strides=[2, 2])[:, :, :-1]


def resized(x, mode, factors):
    scales = np.float32([1, 1, *factors])
    return ort("Resize", x, None, scales, mode="linear", coordinate_transformation_mode=mode)


INDEXED = f"{POOL}, {UNEVEN}, border = 'ignore'"
CALCULATED = {
    f"argmax_pool(x, {POOL}, {UNEVEN})": lambda: windows(np.pad(X, PADS)).argmax(-1).astype(np.int32),
    f"$a, $ = max_pool_with_index(x, {INDEXED})": lambda: np.int32(
        windows(np.pad(X, PADS, constant_values=-9)).argmax(-1)
    ),
    f"sample(x, argmax_pool(-x, {INDEXED}), {INDEXED})": lambda: windows(np.pad(X, PADS, constant_values=9)).min(-1),
    f"desample(max_pool(x, {INDEXED}), argmax_pool(x, {INDEXED}), {INDEXED}, output_shape = [2, 4, 7, 6])": unpooled,
    f"debox(x, {POOL}, normalize = true)": lambda: spread(X) / 6,
    f"debox(x, {POOL}, normalize = true, border = 'ignore')": lambda: spread(X) / spread(np.ones_like(X)),
    "argmax_reduce(x, axes = [2, 3])": lambda: np.int32(X.reshape(2, 4, 1, -1).argmax(-1, keepdims=True)),
    "multilinear_upsample(x, factor = [3, 2], method = 'aligned')": lambda: resized(X, "align_corners", [3, 2]),
    "multilinear_upsample(x, factor = [3, 4])": lambda: resized(X, "half_pixel", [3, 4]),
}
for border, mode in MODES.items():
    padded = np.pad(X, PADS, mode)
    wide = np.pad(X, ((0, 0), (0, 0), (2, 2), (2, 2)), mode)
    CALCULATED |= {
        f"max_pool(x, {POOL}, {UNEVEN}, border = '{border}')": lambda x=padded: windows(x).max(-1),
        f"avg_pool(x, {POOL}, {UNEVEN}, border = '{border}')": lambda x=padded: windows(x).mean(-1),
        f"conv(x, w, padding = [(2, 1), (1, 1)], border = '{border}')": lambda x=padded: ort("Conv", x, WEIGHTS["w"]),
        f"debox(x, {POOL}, border = '{border}')": lambda x=wide: spread(x)[:, :, 4:-4, 4:-4],
        f"deconv(x, half, stride = [2, 2], border = '{border}')": lambda x=wide: ort(
            "ConvTranspose", x, WEIGHTS["half"], strides=[2, 2], pads=[4, 4, 5, 5]
        ),
        f"multilinear_upsample(x, factor = [2, 2], border = '{border}')": lambda x=wide: resized(
            x, "half_pixel", [2, 2]
        )[:, :, 4:-4, 4:-4],
    }


def save_cases(folder, cases):
    names = [f"y{number}" for number in range(len(cases))]
    lines = [
        (case if "$" in case else f"$ = {case}").replace("$", name) + ";"
        for name, case in zip(names, cases, strict=True)
    ]
    return save_nnef(folder, "\n".join(lines), FEEDS, names, WEIGHTS, FRAGMENTS)


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    folder = save_cases(tmp_path_factory.mktemp("nnef"), EXECUTED)
    lacking = [
        "twice",
        "prelu",
        "clamp",
        "batch_normalization",
        "moments",
        "softmax",
        "add_n",
        "copy_n",
        "nearest_upsample",
    ]
    with nnef.Session(str(folder), lowered=[*EXPANDED, *lacking, "local_response_normalization"]) as session:
        expected = [np.array(value) for value in session(*FEEDS.values())]
    return dict(zip(EXECUTED, zip(run(folder, FEEDS).values(), expected, strict=True), strict=True))


@pytest.fixture(scope="module")
def calculated(tmp_path_factory):
    return dict(
        zip(CALCULATED, run(save_cases(tmp_path_factory.mktemp("nnef"), CALCULATED), FEEDS).values(), strict=True)
    )


@pytest.mark.parametrize("case", EXECUTED)
def test_operator_agrees_with_the_executor(case, executed):
    assert_close(*executed[case])


@pytest.mark.parametrize("case", CALCULATED)
def test_operator_that_the_executor_lacks(case, calculated):
    assert_close(calculated[case], CALCULATED[case]())


def test_halves_round_exactly_as_in_the_executor(executed):
    np.testing.assert_array_equal(*executed["round(halves)"])


def test_only_the_documented_standard_operators_are_missing():
    not_in_the_standard = {"avg_unpool", "max_unpool"}  # The package has shapes for them, but does not parse them.
    missing = nnef.StandardOperations - {"external", *not_in_the_standard, *OPERATORS, *EXPANDED}
    assert missing == {"update", "avg_roi_pool", "max_roi_pool", "roi_resample", "avg_roi_align", "max_roi_align"}


def pack(path, folder, mode="w:gz", prefix="", extra=None):
    with tarfile.open(path, mode) as archive:
        for file in sorted(folder.rglob("*")):
            archive.add(file, prefix + file.relative_to(folder).as_posix(), recursive=False)
        if extra:
            archive.addfile(extra, io.BytesIO())
    return path


@pytest.mark.parametrize(("mode", "prefix"), [("w", "./"), ("w:gz", "modèle/"), ("w:bz2", ""), ("w:xz", "")])
def test_archives(mode, prefix, tmp_path):
    archive = pack(tmp_path / "model.bin", block_nnef(tmp_path / "model").parent, mode, prefix)
    feeds = {"x": BLOCK_INPUT}
    assert_close(run(archive, feeds)["y"], run_onnxruntime(block_onnx(), feeds)["y"])


def entry(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (entry("../escaped.dat"), "outside the archive"),
        (entry("/escaped.dat"), "outside the archive"),
        (entry("link.dat", type=tarfile.SYMTYPE, linkname="../secret.dat"), "is a link"),
        (entry("other/graph.nnef"), "this one has 2"),
    ],
)
def test_an_archive_stays_within_itself(member, message, tmp_path):
    assert message in refusal(pack(tmp_path / "model.tgz", block_nnef(tmp_path / "model").parent, extra=member))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.tgz"]


def test_an_archive_cannot_expand_past_the_limit(tmp_path, monkeypatch):
    claim = write(tmp_path / "claim.tgz", gzip.compress(entry("w.dat", size=1 << 32).tobuf()))
    assert "unpacks to at least 4,294,967,296 bytes, and the limit is 268,435,456" in refusal(claim)
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1 << 16)
    header = entry("name", type=tarfile.GNUTYPE_LONGNAME, size=1 << 22).tobuf(tarfile.GNU_FORMAT)
    assert "unpacks to" in refusal(write(tmp_path / "header.tgz", gzip.compress(header + bytes(1 << 22))))


def test_an_archive_with_a_wrong_checksum_is_refused(tmp_path):
    data = bytearray(pack(tmp_path / "model.tgz", block_nnef(tmp_path / "model").parent).read_bytes())
    data[-6] ^= 1
    assert "damaged" in refusal(write(tmp_path / "model.tgz", bytes(data)))


@pytest.mark.parametrize("label", ["../secret", "link"])
def test_a_label_stays_within_the_folder(label, tmp_path):
    write(tmp_path / "secret.dat", nnef_tensor(rand(1, 4)))
    folder = save_nnef(tmp_path / "model", f"w = variable(shape = [1, 4], label = '{label}'); y = x + w;", {"x": X})
    (folder / "link.dat").symlink_to(tmp_path / "secret.dat")
    assert "outside the model's folder" in refusal(folder)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = reshape(x, shape = [1 / 0]);", "division by zero"),
        ("y = endless(x);", "calls itself"),
        ("y = reshape(x, shape = [4294967632]);", "line 7: 4294967632 is too large"),
        ("y = conv(x, x, border = 'wrap');", "layer 'y' (conv): attribute 'border'"),
        ("y = relu(x\u00a0);", "line 7: '\\xa0' may appear only in a string or a comment"),
        ("y = opaque(x);", "opaque: 'y'"),
    ],
)
def test_bad_graphs_are_refused(body, message, tmp_path):
    signature = "(a: tensor<scalar>) -> (b: tensor<scalar>)"
    fragments = f"fragment endless{signature} {{ b = endless(a); }} fragment opaque{signature};"
    found = refusal(save_nnef(tmp_path, body, {"x": X}, fragments=fragments))
    assert message in found or ("1 / 0" in body and "cannot reshape" in found)  # ARM divides by zero without a trap.


def test_expansion_is_stopped_after_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PARSER_SECONDS", 0.3)
    fragment = """fragment f(a: tensor<scalar>, n: integer) -> (b: tensor<scalar>)
        { b = f(f(a, n = n - 1), n = n - 1) if n > 0 else relu(a); }"""
    assert "did not expand" in refusal(save_nnef(tmp_path, "y = f(x, n = 60);", {"x": X}, fragments=fragment))


def test_weights_of_every_stored_type(tmp_path):
    stored = {
        "h": np.float16([[1.5, -2]]),
        "d": np.float64([[0.25, 3]]),
        "k": np.int64([1, 0]),
        "f": np.array([[True, False]]),
    }
    stored |= {"z": np.uint8([[0, 200], [3, 255]]), "r": np.int8([[-128, 127]])}
    types = {"k": "integer", "f": "logical"}
    body = "".join(
        f"{name} = variable<{types.get(name, 'scalar')}>(shape = {list(array.shape)}, label = '/{name}');\n"
        for name, array in stored.items()
    )
    folder = save_nnef(tmp_path, body + "y = copy(x);", {"x": X})
    for name, array in stored.items():
        with (folder / f"{name}.dat").open("wb") as file:
            nnef.write_tensor(file, array, quantized=name in "zr")
    assert "graph.quant does not say" in refusal(folder, outputs=["z"])
    write(
        folder / "graph.quant",
        '"z": zero_point_linear_quantize(zero_point = [100, 3], scale = [0.5, 2.0], bits = 8, signed = false, '
        "symmetric = false);\n"
        '"r": min_max_linear_quantize(min = -1.0, max = 3.0, bits = 8, signed = true, symmetric = false);',
    )
    actual = {name: value.tolist() for name, value in run(folder, {}, outputs=list(stored)).items()}
    decoded = {"z": [[-50, 50], [0, 504]], "r": [[-1, 3]]}
    assert actual == {name: array.tolist() for name, array in stored.items()} | decoded


@pytest.mark.parametrize("scheme", ["zero_point_linear_quantize", "min_max_linear_quantize"])
def test_large_quantised_weights_stay_bytes(scheme, tmp_path):
    random = np.random.default_rng(0)
    codes, x = random.integers(256, size=(40, 32), dtype=np.uint8), random.standard_normal((2, 32), np.float32)
    body = "w = variable(shape = [40, 32], label = 'w'); y = linear(x, w);"
    folder = save_nnef(tmp_path, body, {"x": x})
    with (folder / "w.dat").open("wb") as file:
        nnef.write_tensor(file, codes, quantized=True)
    each = np.arange(1, 41) / 8
    if scheme.startswith("zero"):
        line, weights = f"zero_point = 100, scale = {each.tolist()}", (codes - 100.0) * each[:, None]
    else:
        line, weights = f"min = -1.0, max = {each.tolist()}", codes / 255 * (each[:, None] + 1) - 1
    write(folder / "graph.quant", f'"w": {scheme}({line}, bits = 8, signed = false, symmetric = false);')
    graph = open_model(folder).build({"x": x.shape})
    assert sum(node.type.nbytes for node in graph.nodes if not node.inputs) < 2 * codes.size
    np.testing.assert_allclose(run(folder, {"x": x})["y"], x @ weights.T, rtol=1e-3, atol=1e-4)


def test_inputs_keep_the_order_and_types_of_the_graph(tmp_path):
    source = open_model(save_nnef(tmp_path, "y = gather(x, i);", {"i": FEEDS["i"], "x": X}))
    assert [(port.name, port.dtype, port.shape) for port in source.inputs] == [
        ("i", np.int32, (3,)),
        ("x", np.float32, X.shape),
    ]
