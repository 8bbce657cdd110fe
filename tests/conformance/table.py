"""The operator table in the docs."""

from collections import Counter, defaultdict
from pathlib import Path

import onnx
from onnx import defs

from nncompiler.frontends.onnx.functions import has_body
from nncompiler.frontends.onnx.operators import OPERATORS
from tests.conformance.cases import FAILED, PASSED, REFUSED, operator_of

PAGE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"

_HEAD = """\
# ONNX operators

`make conformance` writes this page. It runs the node cases of onnx {version} that use only bool, integer, half, float
and double tensors and no random, ML or training operators, each at its own tolerance. The expected values
of the two complex inverse DFTs hold more rounding error than that allows, so NumPy recomputes them in double.

Of {total:,} cases, {passed:,} pass, {refused:,} are refused and {failed:,} fail, on {device}.

A *lowered* operator has code of its own, and an *expanded* one is compiled from the function body in its schema.
[ONNX models](onnx.md) has the limits of each, and the operators from outside the standard domain. Any other is refused.

| Operator | Support | Pass | Refused | Fail |
|---|---|--:|--:|--:|
"""


def _support(operator):
    if operator in OPERATORS:
        return "lowered"
    schemas = (schema for schema in defs.get_all_schemas() if schema.name == operator)
    return "expanded" if any(has_body(schema, defs.onnx_opset_version()) for schema in schemas) else "none"


def render(outcomes, device):
    verdicts = defaultdict(Counter, {operator: Counter() for operator in OPERATORS})
    for outcome in outcomes:
        verdicts[operator_of(outcome.name)][outcome.verdict] += 1
    totals = sum(verdicts.values(), Counter())
    figures = {verdict: totals[verdict] for verdict in (PASSED, REFUSED, FAILED)}
    page = _HEAD.format(version=onnx.__version__, total=len(outcomes), device=device, **figures)
    for operator in sorted(verdicts, key=str.lower):
        counts = " | ".join(str(verdicts[operator][verdict] or "") for verdict in figures)
        page += f"| `{operator}` | {_support(operator)} | {counts} |\n"
    return page
