"""The ai.onnx.ml operators mean what onnxruntime computes, and a pipeline of them what scikit-learn does."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from nncompiler import CompileError
from nncompiler.frontends.onnx.operators import ml
from tests.compiled import compile_model, run_bundle
from tests.frontends.onnx_cases import adder, f32, i64, node_case
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, run_interpreter, save

DOMAIN = "ai.onnx.ml"
CASES = {}
_random = np.random.default_rng(3)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def floats(count):
    return normal(count).tolist()


def with_ml(model, version=4):
    model.opset_import.append(helper.make_opsetid(DOMAIN, version))
    return model


def ml_case(op_type, *operands, version=4, **options):
    case = node_case(op_type, *operands, domain=DOMAIN, **options)
    with_ml(case.model, version)
    return case


add = adder(CASES, ml_case)
X, COUNTS = normal(5, 3), i64([1, 7, 0], [7, 3, 2])


def _features():
    add("columns", "ArrayFeatureExtractor", X, i64(2, 0))
    add("one_column", "ArrayFeatureExtractor", normal(2, 3, 4), np.array(1))
    add("classes", "ArrayFeatureExtractor", i64(10, 20, 30), i64([2], [0]), fed=2)
    add("join", "FeatureVectorizer", X, normal(5, 2, 2), X, inputdimensions=[2, 4, 5], fed=3)
    add("join_vector", "FeatureVectorizer", COUNTS[0], inputdimensions=[3])
    for name, x in {"float": X, "double": X.astype(np.float64), "integer": COUNTS, "vector": X[0]}.items():
        add(f"scale_{name}", "Scaler", x, offset=floats(3), scale=floats(3))
        add(f"normalize_{name}", "Normalizer", x, norm="L2")
    add("scale_all", "Scaler", X, offset=[1.0], scale=[0.5])
    for norm in ("L1", "L2", "MAX"):
        add(f"normalize_{norm}", "Normalizer", f32([-4, 2], [-4, -2], [0, 0], [0, -1]), norm=norm)
    add("binarize", "Binarizer", f32(0.5, 0.6, -1), threshold=0.5)
    gaps = np.where(X > 0, np.nan, X)
    add("impute_nan", "Imputer", gaps, imputed_value_floats=floats(3), replaced_value_float=np.nan)
    add("impute_zero", "Imputer", f32([0, np.nan, 2]), imputed_value_floats=[5.0])
    add("impute_integer", "Imputer", COUNTS, imputed_value_int64s=[4, 5, 6], replaced_value_int64=7)


def _categories():
    add("one_hot", "OneHotEncoder", COUNTS, cats_int64s=[7, 0, 2])
    add("one_hot_float", "OneHotEncoder", f32(1.7, -0.5, np.nan, 2), cats_int64s=[0, 1, 2])
    add("encode", "LabelEncoder", COUNTS, keys_int64s=[7, 0], values_int64s=[5, 2**40], version=2)
    add("encode_to_float", "LabelEncoder", COUNTS, keys_int64s=[7], values_floats=[0.5], default_float=9.0, version=2)
    add("encode_nan", "LabelEncoder", f32(np.nan, 1.5, 2), keys_floats=[1.5, np.nan], values_int64s=[3, 4])
    tensors = {"keys_tensor": i64(3, 1), "values_tensor": np.float64([0.1, 0.2]), "default_tensor": np.float64([7])}
    add("encode_tensors", "LabelEncoder", COUNTS, **{key: numpy_helper.from_array(x) for key, x in tensors.items()})


def _linear_models():
    for transform in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        model = {"coefficients": floats(6) + [0.0] * 3, "intercepts": [*floats(2), 0.0], "post_transform": transform}
        add(f"classify_{transform}", "LinearClassifier", X, classlabels_ints=[4, 9, 2], outputs="y z", **model)
        add(f"regress_{transform}", "LinearRegressor", X, targets=3, **model)
    for transform in ("NONE", "LOGISTIC"):
        model = {"coefficients": floats(3), "intercepts": [0.1], "post_transform": transform}
        add(f"classify_pair_{transform}", "LinearClassifier", X, classlabels_ints=[4, 9], outputs="y z", **model)
    add("regress_vector", "LinearRegressor", X[0], coefficients=floats(3))


for _add_cases in (_features, _categories, _linear_models):
    _add_cases()


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case = CASES[name]
    assert_outputs_close(run_interpreter(save(case.model, tmp_path), case.feeds), case.expected())


def test_every_operator_has_a_case():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} | {"ZipMap"} == set(ml.OPERATORS)


def export(pipeline, x, label_type):
    """A scaler and a logistic regression, in the form that skl2onnx gives them."""
    scaler, classifier = pipeline
    is_text, labels = label_type == TensorProto.STRING, classifier.classes_.tolist()
    linear = {"coefficients": classifier.coef_.ravel(), "intercepts": classifier.intercept_, "multi_class": 1}
    linear |= {"classlabels_strings" if is_text else "classlabels_ints": labels, "post_transform": "SOFTMAX"}
    keys = {"classlabels_strings" if is_text else "classlabels_int64s": labels}
    nodes = [
        node("Scaler", "x", "scaled", domain=DOMAIN, offset=scaler.mean_, scale=1 / scaler.scale_),
        node("LinearClassifier", "scaled", "best scores", domain=DOMAIN, **linear),
        node("Identity", "best", "label"),
        node("ZipMap", "scores", "probability", domain=DOMAIN, **keys),
    ]
    model = make_model(nodes, {"x": x}, ["label", "probability"], batch="n")
    scores = helper.make_map_type_proto(label_type, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(label_type, ["n"]))
    model.graph.output[1].type.CopyFrom(helper.make_sequence_type_proto(scores))
    return with_ml(model, 1)


def fitted(labels):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = np.random.default_rng(0).normal(5, 3, (21, 4)).astype(np.float32)
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(x, np.array(labels)[x[:, :3].argmax(1)]), x


def test_a_pipeline_predicts_as_scikit_learn_does_at_any_batch_size(tmp_path):
    pipeline, x = fitted([30, 10, 20])
    results = run_bundle(compile_model(export(pipeline, x, TensorProto.INT64), tmp_path, batch=8), {"x": x})
    expected = {"label": pipeline.predict(x), "probability": pipeline.predict_proba(x).astype(np.float32)}
    assert_outputs_close(results, expected)


def test_labels_that_are_strings_can_be_left_out(tmp_path):
    pipeline, x = fitted(["cat", "ant", "bee"])
    path = save(export(pipeline, x, TensorProto.STRING), tmp_path)
    for outputs in (None, ["label"], ["best"]):
        with pytest.raises(CompileError, match="type string"):
            run_interpreter(path, {"x": x}, outputs)
    scores = run_interpreter(path, {"x": x}, ["probability"])["probability"]
    assert_close(scores, pipeline.predict_proba(x).astype(np.float32))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ml_case("OneHotEncoder", COUNTS, cats_strings=["a"]), "integers for its labels and categories.*--outputs"),
        (ml_case("LabelEncoder", COUNTS, keys_int64s=[1], values_strings=["a"]), "'values_strings'.*--outputs"),
        (ml_case("LabelEncoder", COUNTS, keys_int64s=[1, 1], values_int64s=[2, 3]), "a key twice"),
        (ml_case("LabelEncoder", COUNTS, keys_int64s=[1, 2], values_int64s=[2]), "one value for each key"),
        (ml_case("Scaler", X, offset=[1.0, 2.0], scale=[1.0]), "'offset' must have 3"),
        (ml_case("Normalizer", normal(2, 2, 2)), "rows of features"),
        (ml_case("LinearRegressor", X, coefficients=floats(4)), "'coefficients' must have 3"),
        (ml_case("LinearRegressor", X, coefficients=floats(3), post_transform="LOGISTIC"), "needs several targets"),
        (ml_case("LinearRegressor", X, coefficients=floats(6), targets=2, post_transform="PROBIT"), "'PROBIT'"),
        (ml_case("ZipMap", X, classlabels_int64s=[1, 2]), "2 label.* for 3 score"),
        (ml_case("SVMRegressor", X), "ai.onnx.ml.SVMRegressor"),
    ],
)
def test_refusal(case, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        run_interpreter(save(case.model, tmp_path), case.feeds)
