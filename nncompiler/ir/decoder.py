"""What a language model is besides its graph.

The graph takes `input_ids` [1, tokens] and gives `logits` [1, vocabulary] for the last of them. Each layer's keys and
values come in as `past.*` [1, heads, past, channels] and leave as `present.*`, longer by `tokens`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

IDS, LOGITS = "input_ids", "logits"
TOKENS, PAST = "tokens", "past"  # The open dimensions of its inputs.
CACHE = {"present.*": "past.*"}  # As for --state.
REFUSAL = "unsupported"  # The one key of a tokenizer.json that stands in for a tokenizer.


@dataclass(frozen=True)
class Text:
    """How text becomes tokens."""

    tokenizer: str  # The contents of a tokenizer.json.
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # By the names that a template uses: bos_token.

    @classmethod
    def refused(cls, reason: str) -> Self:
        """For a tokenizer that cannot be converted: a file that says why, and that no library takes for a tokenizer."""
        return cls(json.dumps({REFUSAL: reason}))


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    longest_context: int | None  # If the model says.
    end_tokens: tuple[int, ...] = ()
    text: Text | None = None
    needs_range: bool = False  # Whether its activations are known to overflow float16.
