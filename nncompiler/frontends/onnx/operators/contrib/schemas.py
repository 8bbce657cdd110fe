"""Write an operator's schema from the signature of its lowering."""

from collections.abc import Sequence
from inspect import Parameter, signature
from typing import Any, cast

from onnx import defs

from ...tensors import DTYPES, type_name
from ..arguments import Lowering

_Schema = cast(Any, defs.OpSchema)  # onnx's type stubs lack its constructors.
_Option = _Schema.FormalParameterOption
_TENSORS = ("T", [f"tensor({type_name(code)})" for code in DTYPES], "")
_KINDS: dict[object, str] = {
    bool: "INT",
    int: "INT",
    float: "FLOAT",
    float | None: "FLOAT",
    str: "STRING",
    Sequence[int]: "INTS",
    Sequence[float]: "FLOATS",
}

# These extend a standard operator, and take its attributes with their types and defaults.
_BASES = {"DynamicQuantizeLSTM": "LSTM", "FusedConv": "Conv", "FusedGemm": "Gemm", "QLinearAveragePool": "AveragePool"}
_BASE_OPSET = 13


def _input(parameter: Parameter) -> Any:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return _Schema.FormalParameter(parameter.name, "T", param_option=_Option.Variadic)
    is_optional = isinstance(None, parameter.annotation)
    return _Schema.FormalParameter(
        parameter.name, "T", param_option=_Option.Optional if is_optional else _Option.Single
    )


def _attribute(parameter: Parameter) -> Any:
    kind = getattr(_Schema.AttrType, _KINDS[parameter.annotation])
    return _Schema.Attribute(parameter.name, kind, required=parameter.default is Parameter.empty)


def schema_of(name: str, lowering: Lowering) -> defs.OpSchema:
    """It allows any tensor and any number of outputs. The lowering refuses what it cannot take or give."""
    parameters = signature(lowering).parameters.values()
    inputs = [_input(x) for x in parameters if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
    own = {x.name: _attribute(x) for x in parameters if x.kind is x.KEYWORD_ONLY and x.annotation in _KINDS}
    inherited = defs.get_schema(_BASES[name], _BASE_OPSET).attributes if name in _BASES else {}
    attributes = list((own | inherited).values())
    outputs = [_Schema.FormalParameter("outputs", "T", param_option=_Option.Variadic)]
    schema = _Schema(name, "", 1, inputs=inputs, outputs=outputs, type_constraints=[_TENSORS], attributes=attributes)
    return cast(defs.OpSchema, schema)
