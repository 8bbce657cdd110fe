"""Which of ONNX's node cases count, and how one is judged."""

import traceback
import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from nncompiler import CompileError, onnx_backend
from nncompiler.frontends.onnx.tensors import DTYPES

PASSED, REFUSED, FAILED = "passed", "refused", "failed"
_RANDOM = ("Bernoulli", "Multinomial", "Random")
_OTHER_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview.training")


class Outcome(NamedTuple):
    name: str
    verdict: str
    detail: str = ""


def _is_eligible(case):
    graph = case.model.graph
    drops_at_random = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return (
        all(value.type.tensor_type.elem_type in DTYPES for value in (*graph.input, *graph.output))
        and not any(node.domain in _OTHER_DOMAINS or node.op_type.startswith(_RANDOM) for node in graph.node)
        and not drops_at_random
    )


def _corrected(case):
    """These cases expect 1.9e-7, within 1e-7, where the true value is zero."""
    if case.name not in ("test_dft_inverse", "test_dft_inverse_opset19"):
        return case
    ((inputs, _),) = case.data_sets
    y = np.fft.ifft(inputs[0] @ np.array([1, 1j]), axis=1)
    return replace(case, data_sets=[(inputs, [np.stack([y.real, y.imag], -1).astype(np.float32)])])


@cache
def eligible_cases():
    """By name: the cases with only bool, integer, half, float and double tensors, and no random, ML or training ops."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: _corrected(case) for case in collect_testcases() if _is_eligible(case)}


def operator_of(name):
    """An expanded case counts towards the function that it spells out."""
    cases = eligible_cases()
    return cases.get(name.partition("_expanded")[0], cases[name]).model.graph.node[-1].op_type


def _arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value) for value in values]


def judge(case, **options):
    """Types and shapes must be equal, and values within the case's own tolerances."""
    try:
        prepared = onnx_backend.prepare(case.model, **options)
        for inputs, outputs in case.data_sets:
            for actual, expected in zip(prepared.run(_arrays(inputs)), _arrays(outputs), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)
    except CompileError as error:
        return Outcome(case.name, REFUSED, " ".join(str(error).split()))
    except AssertionError as error:
        return Outcome(case.name, FAILED, str(error).strip() or traceback.format_exc())
    except Exception:
        return Outcome(case.name, FAILED, traceback.format_exc())
    return Outcome(case.name, PASSED)
