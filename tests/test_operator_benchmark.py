"""The sweep of operators leaves none out, and notices a wrong result."""

import numpy as np
import onnx

from benchmarks.operators.case import Case, real
from benchmarks.operators.cases import CASES, LEFT_OUT
from benchmarks.operators.measure import disagreement, measure
from benchmarks.ours import Ours
from benchmarks.timing import Schedule
from nncompiler.frontends.onnx.operators import TABLES
from nncompiler.frontends.onnx.operators.contrib import CONTRIB_OPERATORS


def test_every_operator_has_a_case_or_a_reason_to_have_none():
    schemas = (schema for schema in onnx.defs.get_all_schemas() if not schema.domain)
    expanded = {schema.name for schema in schemas if schema.has_function or schema.has_context_dependent_function}
    supported = expanded.union(*TABLES.values(), (name for _, name in CONTRIB_OPERATORS))
    timed, left_out = {case.operator for case in CASES}, set(" ".join(LEFT_OUT.values()).split())
    assert timed == supported - left_out
    assert left_out <= supported


def test_cases_have_distinct_names():
    assert len(set(map(str, CASES))) == len(CASES)


def test_a_case_is_timed_unless_it_is_wrong():
    once = Schedule(rounds=1, seconds=0)
    assert 0 < measure(Case("Tanh", real(64)), Ours(), once).slowdown < np.inf
    assert measure(Case("Tanh", real(64), tolerance=-1), Ours(), once).fault.startswith("y0 is off by")


def test_disagreements():
    first, second = np.random.default_rng(0).standard_normal((2, 100_000))
    assert not disagreement(first, first, 0)
    assert not disagreement(first, second, None)
    assert disagreement(first, second, 0.1)
    assert disagreement(first, second * 2, None)
    assert disagreement(first * np.nan, first, 0.1)
    assert disagreement(first.astype(np.float32), first, 0.1)
