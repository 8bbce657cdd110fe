"""What the bundle of a language model has besides its plans."""

from typing import Any, NamedTuple

from ..ir.decoder import Decoder
from ..runtime.bundle import TEMPLATE_FILE, TOKENIZER_FILE


class Language(NamedTuple):
    """A language model as it is being compiled."""

    decoder: Decoder
    context: int  # The most tokens that a state holds.
    block: int  # The most that one run takes.


def text_files(decoder: Decoder) -> dict[str, str]:
    text = decoder.text
    files = {TOKENIZER_FILE: text.tokenizer, TEMPLATE_FILE: text.chat_template} if text else {}
    return {name: contents for name, contents in files.items() if contents}


def describe_decoder(language: Language, files: dict[str, int]) -> dict[str, Any]:
    """`files` has the checksums of its text files."""
    decoder = language.decoder
    return {
        "vocabulary": decoder.vocabulary,
        "context": language.context,
        "block": language.block,
        "end_tokens": list(decoder.end_tokens),
        "special_tokens": dict(decoder.text.special_tokens) if decoder.text else {},
        "files": files,
    }
