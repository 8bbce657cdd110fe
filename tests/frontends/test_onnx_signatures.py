"""No lowering swallows an attribute or an input: it is read, known to be harmless, or refused."""

import dis
import inspect
from functools import partial

import numpy as np
import pytest
from onnx import defs

from nncompiler import CompileError
from nncompiler.frontends.onnx import layer
from nncompiler.frontends.onnx.binding import find_operator
from nncompiler.frontends.onnx.operators import NEWEST_OPSETS, OPERATORS, TABLES
from nncompiler.frontends.onnx.operators.contrib import CONTRIB_OPERATORS
from nncompiler.frontends.onnx.operators.signatures import (
    ASSUMED,
    IGNORED,
    IGNORED_EVERYWHERE,
    MEASURE,
    NOISE,
    Signature,
)
from tests.frontends.onnx_cases import f32, node_case
from tests.onnx_models import run_interpreter, save

# All that a schema has and its lowering refuses.
REFUSED = {
    "Constant": {"value_string", "value_strings"},
    "LabelEncoder": {"classes_strings", "keys_strings", "values_strings"},
    "OneHotEncoder": {"cats_strings"},
}


def every_operator():
    """Each version of each operator in each table."""
    for schema in defs.get_all_schemas_with_history():
        if schema.name in TABLES.get(schema.domain, {}) and schema.since_version <= NEWEST_OPSETS[schema.domain]:
            yield find_operator(schema.domain, schema.name, schema.since_version)
    for domain, name in CONTRIB_OPERATORS:
        yield find_operator(domain, name, 1)


def every_lowering():
    return ((operator, operator.lowering) for operator in every_operator() if operator.lowering)


def unused_parameters(lowering):
    code = inspect.unwrap(lowering.func if isinstance(lowering, partial) else lowering).__code__
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    used = {name for names in loads for name in (names if isinstance(names, tuple) else [names])}
    named, *rest = inspect.getargs(code)
    return {*named, *filter(None, rest)} - used - set(code.co_cellvars)


def test_every_parameter_is_used():
    assert unused_parameters(lambda x, y, *more, axis, **others: [x for _ in axis]) == {"y", "more", "others"}
    assert {(x.schema.name, name) for x, lowering in every_lowering() for name in unused_parameters(lowering)} == set()


def test_every_lowering_takes_what_it_is_given():
    for operator, lowering in every_lowering():
        keywords = dict.fromkeys(
            operator.attributes_read | ({"outputs", NOISE, MEASURE} & set(operator.signature.keywords))
        )
        inputs = min(operator.inputs_read, len(operator.schema.inputs))
        assert set(Signature.of(lowering).required(inputs)) <= set(keywords), operator.schema.name
        inspect.signature(lowering).bind(*[None] * inputs, **keywords)


def test_whatever_a_schema_has_is_read_or_listed():
    unread = set()
    for operator in every_operator():
        name = operator.schema.name
        harmless = {*IGNORED.get(name, ()), *ASSUMED.get(name, ()), *IGNORED_EVERYWHERE}
        unread |= {(name, each) for each in operator.schema.attributes.keys() - operator.attributes_read - harmless}
        unread |= {(name, formal.name) for formal in operator.schema.inputs[operator.inputs_read :]}
    assert unread == {(name, each) for name, refused in REFUSED.items() for each in refused}


def test_only_operators_in_a_table_have_harmless_attributes():
    assert {*IGNORED, *ASSUMED} <= {operator.schema.name for operator in every_operator()}


@pytest.mark.parametrize(
    ("case", "lowering", "message"),
    [
        (node_case("Elu", f32(1), alpha=2.0), lambda x, **others: x, "attribute 'alpha': it is not supported"),
        (node_case("Clip", f32(1), None, np.float32(0)), lambda x, *others: x, "'x2' would not be read"),
        (node_case("Clip", f32(1), np.float32(0)), lambda x: x, "'x1' would not be read"),
    ],
)
def test_what_a_lowering_does_not_name_is_refused(case, lowering, message, tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, case.model.graph.node[0].op_type, lowering)
    monkeypatch.setattr(layer, "find_operator", find_operator.__wrapped__)
    with pytest.raises(CompileError, match=message):
        run_interpreter(save(case.model, tmp_path), case.feeds)
