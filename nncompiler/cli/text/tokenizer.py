"""Text to tokens and back, through the tokenizers library."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import Any

from ...ir.decoder import REFUSAL
from ..common import CommandError

_WEDGE = "\ufdd0"  # One of Unicode's noncharacters, which no text has. It is dropped once special tokens are found.
_INCOMPLETE = "\ufffd"  # What the library gives for the first bytes of a character.


class Tokenizer:
    def __init__(self, description: bytes | str) -> None:
        """From the contents of a tokenizer.json."""
        try:
            import tokenizers
        except ImportError:
            raise CommandError("text needs the tokenizers library: pip install 'nncompiler[text]'") from None
        try:
            parts = json.loads(description)
            if REFUSAL in parts:
                raise CommandError(f"this model takes only token ids: {parts[REFUSAL]}")
            special = {token["content"] for token in parts.get("added_tokens", ()) if token["special"]}
            read = tokenizers.Tokenizer.from_str(json.dumps(_adapted(parts)))
            self._library = read.compile() if hasattr(read, "compile") else read  # A step that version 1 added.
        except CommandError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise CommandError(f"the bundle's tokenizer.json cannot be used: {error}") from None
        self._special = set(map(self._library.token_to_id, special))
        self._spellings = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._anchor = self.encode("a")

    def encode(self, text: str) -> list[int]:
        """Just this text, in which special tokens may be spelled."""
        return self._encode(text, is_framed=False)

    def encode_document(self, text: str) -> list[int]:
        """With whatever the model expects around a text, such as BOS, unless the text spells that itself."""
        framed, frame = self._encode(text, is_framed=True), self._encode("", is_framed=True)
        is_doubled = frame and framed[:2] == frame[:1] * 2
        return framed[1:] if is_doubled else framed

    def _encode(self, text: str, *, is_framed: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise CommandError("the text has bytes that are not valid in the locale's encoding") from None
        return list(self._library.encode(text, add_special_tokens=is_framed).ids)

    def literal(self, text: str) -> str:
        """A text that encodes as the characters of this one, even where they spell a special token."""
        return self._spellings.sub(lambda found: _WEDGE.join(found[0]), text)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to that of `after`, in whole characters as they come, without special tokens.

        SentencePiece drops the space that starts a text, so every later piece is decoded behind an anchor.
        """
        anchor, pending = self._anchor if set(after) - self._special else [], []
        try:
            for token in filterfalse(self._special.__contains__, tokens):
                pending.append(token)
                if not (text := self._decode(anchor, pending)).endswith(_INCOMPLETE):
                    anchor, pending = self._anchor, []
                    yield text
        finally:  # Even if the tokens end in an error.
            if pending:
                yield self._decode(anchor, pending)

    def _decode(self, anchor: list[int], tokens: list[int]) -> str:
        return str(self._library.decode(anchor + tokens))[len(self._library.decode(anchor)) :]


def _adapted(parts: dict[str, Any]) -> dict[str, Any]:
    """One that neither cuts nor pads, and that looks for special tokens before it drops the wedges."""
    unwedge = {"type": "Replace", "pattern": {"String": _WEDGE}, "content": ""}
    return parts | {
        "truncation": None,
        "padding": None,
        "added_tokens": [
            token | {"normalized": False} if token["special"] else token for token in parts.get("added_tokens", ())
        ],
        "normalizer": {"type": "Sequence", "normalizers": [unwedge, *filter(None, [parts.get("normalizer")])]},
    }
