"""What a lowering reads, and what it may leave unread. A node that has anything else is refused.

A lowering reads what its signature names. `**attributes` names nothing until `forwards_to` says where they go, and
`*inputs` stands only for an input that the operator's schema repeats. A test checks that no parameter goes unused.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any, TypeVar, cast

from .arguments import Lowering

L = TypeVar("L", bound=Lowering)
NOISE = "noise"  # The parameter by which a lowering asks for random numbers.
MEASURE = "measure"  # That by which it gets a `Measurer`, to make extents of run-time data.

# By operator, the attributes that cannot change a result, whatever their value.
IGNORED: dict[str, Collection[str]] = {
    "Attention": ["rotary_embedding_dim"],  # It goes with `do_rotary`.
    "Cast": ["saturate", "round_mode"],  # They concern only a cast to 8-bit floats, which is refused.
    "CastLike": ["saturate", "round_mode"],
    "Dropout": ["ratio"],  # It is an attribute only in the opsets that have no training mode.
    "EmbedLayerNormalization": ["mask_index_type"],  # It says only whether anything reads the second result.
    "Gemm": ["broadcast"],  # It permits what later opsets always do.
    "GRU": ["output_sequence"],  # It says only whether the first result may be left out.
    "LabelEncoder": ["default_string"],  # It goes with values that are strings, which are refused.
    "LinearClassifier": ["multi_class"],  # It says how the model was trained.
    "LSTM": ["output_sequence"],
    "MatMulNBits": ["accuracy_level"],  # It lets an implementation round the input, which this one does not.
    "OneHotEncoder": ["zeros"],  # A kernel cannot stop at an unknown category, so that always gives zeros.
    "Optional": ["type"],  # What is empty has no type here.
    "QuantizeLinear": ["saturate"],
    "Range": ["stash_type"],  # Each element is computed in 64 bits and rounded once.
    "RNN": ["output_sequence"],
    "SequenceEmpty": ["dtype"],
    "TopK": ["sorted"],  # The results are sorted even where they need not be.
}
IGNORED_EVERYWHERE = ["consumed_inputs"]  # Before opset 6, a hint that a buffer may be reused.

# By operator, the attributes that are supported only at the value that turns their feature off.
ASSUMED: dict[str, Mapping[str, object]] = {
    "Attention": {"do_rotary": 0, "past_present_share_buffer": 0},
    "GroupQueryAttention": {
        "causal": 1,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
    },
    "MatMulNBits": {"weight_prepacked": 0},
    "QAttention": {"do_rotary": 0, "past_present_share_buffer": 0},
    "RotaryEmbedding": {"is_packed_batching": 0, "scale": 1},
}


def forwards_to(callee: Callable[..., object]) -> Callable[[L], L]:
    """Mark a lowering that hands its `**attributes` on to `callee`, and so reads the keywords that `callee` does."""

    def marked(lowering: L) -> L:
        own = signature(lowering)
        theirs = {name: x for name, x in signature(callee).parameters.items() if x.kind is x.KEYWORD_ONLY}
        named = {name: x for name, x in own.parameters.items() if x.kind is not x.VAR_KEYWORD}
        parameters = [*named.values(), *(x for name, x in theirs.items() if name not in named)]
        cast(Any, lowering).__signature__ = own.replace(parameters=parameters)
        return lowering

    return marked


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    is_variadic: bool
    keywords: Mapping[str, Parameter]  # Most of the positional ones are among them.

    @classmethod
    def of(cls, lowering: Lowering) -> "Signature":
        parameters = signature(lowering).parameters.values()
        return cls(
            tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)),
            any(x.kind is x.VAR_POSITIONAL for x in parameters),
            {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)},
        )

    def required(self, inputs: int) -> list[str]:
        """The parameters that still need a value from the node, once that many are given by position."""
        given = (*self.positional[:inputs], NOISE, MEASURE)
        return [name for name, x in self.keywords.items() if x.default is x.empty and name not in given]
