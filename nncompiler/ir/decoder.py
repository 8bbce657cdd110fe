"""What a language model is besides its graph.

The graph takes `input_ids` [1, tokens] and gives `logits` [1, vocabulary] for the last of them. Each layer's keys and
values come in as `past.*` [1, heads, past, channels] and leave as `present.*`, longer by `tokens`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

IDS, LOGITS = "input_ids", "logits"
TOKENS, PAST = "tokens", "past"  # The open dimensions of its inputs.
CACHE = {"present.*": "past.*"}  # As for --state.


@dataclass(frozen=True)
class Text:
    """How text becomes tokens."""

    tokenizer: str  # The contents of a tokenizer.json.
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # By the names that a template uses: bos_token.


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    longest_context: int | None  # If the model says.
    end_tokens: tuple[int, ...] = ()
    text: Text | None = None
    needs_range: bool = False  # Whether its activations are known to overflow float16.
