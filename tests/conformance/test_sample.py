"""A seeded sample of the cases. `make conformance` runs them all."""

import random

from nncompiler.targets import find_target
from tests.conformance.cases import PASSED, REFUSED, eligible_cases, judge, operator_of
from tests.conformance.table import PAGE

SAMPLE_SIZE = 40
DELICATE = ["test_attention_4d_causal_fp16", "test_nonmaxsuppression_iou_threshold_boundary"]  # One rounding decides.


def rows_without_misses():
    """The operators whose every case passed when the table in the docs was written."""
    rows = (line.replace("`", "").split("|") for line in PAGE.read_text().splitlines() if line.startswith("| `"))
    return {name.strip() for _, name, _, passed, *misses in rows if passed.strip() and not "".join(misses).strip()}


def test_sample():
    """One test, so that only one process spends seconds on collecting the cases."""
    cases, complete = eligible_cases(), rows_without_misses()
    outcomes = [judge(cases[name]) for name in random.Random(0).sample(sorted(cases), SAMPLE_SIZE) + DELICATE]
    allowed = {name: [PASSED] if operator_of(name) in complete else [PASSED, REFUSED] for name, _, _ in outcomes}
    if not find_target("auto", None).has_double:
        outcomes = [outcome for outcome in outcomes if "it computes in float64" not in outcome.detail]
    assert [outcome for outcome in outcomes if outcome.verdict not in allowed[outcome.name]] == []
