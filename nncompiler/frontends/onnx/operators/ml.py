"""The ai.onnx.ml operators that prepare a network's features and read its scores, as in a scikit-learn pipeline.

Their inputs have a row of features for each sample. A vector is one sample.
"""

from collections.abc import Callable, Sequence
from math import inf, isnan

import numpy as np

from ....ir import Array, DType, Monoid, Node, build, nn, require
from ....ir.build import cast, elementwise, where
from ....ir.nn.indexing import take
from ....ir.types import FLOAT32, FLOAT64, INT32, INT64, format_shape
from ..values import Strings, Value
from .arguments import Table, choose, counted

_NORMS: dict[str, Callable[[Node], Node]] = {
    "L1": lambda x: nn.lp_norm(x, [-1], 1),
    "L2": lambda x: nn.lp_norm(x, [-1], 2),
    "MAX": lambda x: build.reduce(Monoid.MAX, x, [-1]),
}

_POST_TRANSFORMS: dict[str, Callable[[Node], Node]] = {
    "NONE": lambda x: x,
    "LOGISTIC": nn.sigmoid,
    "SOFTMAX": lambda x: nn.softmax(x, [-1]),
    "SOFTMAX_ZERO": lambda x: nn.softmax(where(elementwise("le", elementwise("abs", x), 1e-7), -inf, x), [-1]),
}


def _require_samples(x: Node) -> None:
    require(x.rank in (1, 2), f"it takes rows of features, not a tensor of shape {format_shape(x.shape)}")


def _rows(x: Node) -> Node:
    _require_samples(x)
    return x if x.rank == 2 else build.unsqueeze(x, [0])


def _count_features(x: Node) -> int:
    return build.fixed(_rows(x).shape[1], "its number of features")


def _per_feature(values: Sequence[float], x: Node, name: str) -> Node:
    """One value for each feature, or one for all."""
    return cast(build.constant(values[0] if len(values) == 1 else counted(values, _count_features(x), name)), x.dtype)


# Features


def extract_features(x: Node, indices: Node) -> Node:
    picked = take(x, build.reshape(indices, [indices.size]), -1)
    return picked if x.rank > 1 else build.unsqueeze(picked, [0])


def join_features(*parts: Node, inputdimensions: Sequence[int]) -> Node:
    """Each part is cut, or padded with zeros, to its stated width."""
    widths = counted(inputdimensions, len(parts), "inputdimensions")
    rows = [cast(nn.flatten(x) if x.rank > 1 else _rows(x), FLOAT32) for x in parts]
    return build.concat([build.pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in zip(rows, widths, strict=True)], 1)


def scaler(x: Node, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Node:
    x = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    return cast((x - _per_feature(offset, x, "offset")) * _per_feature(scale, x, "scale"), FLOAT32)


def normalizer(x: Node, *, norm: str) -> Node:
    """A row whose norm is zero stays as it is."""
    _require_samples(x)
    x = cast(x, FLOAT32)
    divisor = choose("norm", norm, _NORMS)(x)
    return x / where(elementwise("eq", divisor, 0), 1, divisor)


def binarizer(x: Node, *, threshold: float) -> Node:
    return cast(nn.step(x if x.dtype.kind == "f" else cast(x, FLOAT32), threshold), x.dtype)


def imputer(
    x: Node,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Node:
    if x.dtype.kind != "f":
        is_missing = elementwise("eq", cast(x, INT64), replaced_value_int64)
        return where(is_missing, _per_feature(imputed_value_int64s, x, "imputed_value_int64s"), x)
    is_missing = nn.is_nan(x) if isnan(replaced_value_float) else elementwise("eq", x, replaced_value_float)
    return where(is_missing, _per_feature(imputed_value_floats, x, "imputed_value_floats"), x)


# Categories


def _search(x: Node, keys: Array) -> Node:
    """By bisection, where each element is among the sorted keys, or else their number. NaN is the last, if a key."""
    require(np.unique(keys).size == keys.size, "it lists a key twice")
    table, found = build.constant(keys), build.broadcast(build.constant(0, INT32), x.shape)
    for bit in reversed(range((keys.size - 1).bit_length())):
        trial = elementwise("min", found + (1 << bit), keys.size - 1)
        found = where(elementwise("le", build.gather(table, trial, 0), x), trial, found)
    found = where(elementwise("eq", build.gather(table, found, 0), x), found, keys.size)
    return where(nn.is_nan(x), keys.size - 1, found) if np.isnan(keys).any() else found


def one_hot_encoder(x: Node, *, cats_int64s: Sequence[int]) -> Node:
    """A float is truncated to its category, and NaN has none."""
    require(len(set(cats_int64s)) == len(cats_int64s), "it lists a key twice")
    is_hot = elementwise("eq", build.unsqueeze(cast(x, INT64), [-1]), build.constant(cats_int64s, INT64))
    if x.dtype.kind == "f":
        is_hot = where(build.unsqueeze(nn.is_nan(x), [-1]), False, is_hot)
    return cast(is_hot, FLOAT32)


def _listed(name: str, tensor: Array | None, floats: Sequence[float], integers: Sequence[int]) -> Array:
    forms: list[tuple[Sequence[float], DType]] = [(floats, FLOAT32), (integers, INT64)]
    given = [np.array(values, dtype) for values, dtype in forms if values] + ([] if tensor is None else [tensor])
    require(len(given) == 1 and given[0].ndim == 1, f"it must have one list of {name}")
    return given[0]


def label_encoder(
    x: Node,
    *,
    keys_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    values_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    default_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
) -> Node:
    keys = _listed("keys", keys_tensor, keys_floats, keys_int64s)
    values = _listed("values", values_tensor, values_floats, values_int64s)
    usual = default_float if values.dtype.kind == "f" else default_int64
    default = np.asarray(usual if default_tensor is None else default_tensor).astype(values.dtype)
    require(keys.size == values.size and default.size == 1, "it needs one value for each key, and one default")
    order = np.argsort(keys)
    return take(build.constant(np.append(values[order], default)), _search(x, keys[order]), 0)


# Linear models


def _scores(x: Node, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Node:
    rows = cast(_rows(x), FLOAT32)
    require(count > 0, "it has nothing to score")
    weights = np.reshape(counted(coefficients, count * _count_features(x), "coefficients"), (count, rows.shape[1]))
    scores = build.matmul(rows, build.constant(weights.T, FLOAT32))
    return scores + build.constant(counted(intercepts, count, "intercepts"), FLOAT32) if intercepts else scores


def linear_regressor(
    x: Node, *, coefficients: Sequence[float], targets: int, post_transform: str, intercepts: Sequence[float] = ()
) -> Node:
    # The specification transforms a lone score, and onnxruntime does not.
    require(targets != 1 or post_transform == "NONE", f"post_transform {post_transform!r} needs several targets")
    return choose("post_transform", post_transform, _POST_TRANSFORMS)(_scores(x, coefficients, intercepts, targets))


def linear_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    post_transform: str,
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> list[Value]:
    """The best class, and the scores of all. Two classes may share one score, which is positive for the second."""
    classes = len(classlabels_strings or classlabels_ints)
    if classes == 2 and len(intercepts) == 1:
        score = _scores(x, coefficients, intercepts, 1)
        best = cast(elementwise("lt", 0, score), INT64)
        first = choose("with one score, post_transform", post_transform, {"NONE": 1, "LOGISTIC": 0}) - score
        scores = build.concat([first, score], 1)
    else:
        require(classes > 1, "it needs the labels of two classes or more")
        scores = _scores(x, coefficients, intercepts, classes)
        best = nn.arg_extreme(Monoid.MAX, scores, 1)
    labels = (
        Strings() if classlabels_strings else take(build.constant(classlabels_ints, INT64), build.squeeze(best, [1]), 0)
    )
    return [labels, choose("post_transform", post_transform, _POST_TRANSFORMS)(scores)]


def zip_map(x: Node, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Node:
    """In place of a dictionary for each sample, a row that has the scores in the order of their labels."""
    rows, classes = _rows(x), len(classlabels_strings or classlabels_int64s)
    return build.expect_extent(rows, 1, classes, f"it has {classes} label(s) for {rows.shape[1]} score(s)")


OPERATORS: Table = {
    "ArrayFeatureExtractor": extract_features,
    "Binarizer": binarizer,
    "FeatureVectorizer": join_features,
    "Imputer": imputer,
    "LabelEncoder": label_encoder,
    "LinearClassifier": linear_classifier,
    "LinearRegressor": linear_regressor,
    "Normalizer": normalizer,
    "OneHotEncoder": one_hot_encoder,
    "Scaler": scaler,
    "ZipMap": zip_map,
}
