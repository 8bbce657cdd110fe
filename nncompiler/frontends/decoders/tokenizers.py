"""A model's tokenizer and chat template. A tokenizer.json is plain JSON here, so compiling needs no library for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from ...ir import blame, require
from ...ir.decoder import Text
from ..common.files import reading
from ..common.text import read_text
from .settings import Settings, read_object

Json = dict[str, Any]


def text_of_folder(folder: Path) -> Text | None:
    """From the files that transformers saves."""
    if not (tokenizer := read_object(folder / "tokenizer.json")):
        return None
    config = read_object(folder / "tokenizer_config.json")
    # The map is the older home of these names, and transformers prefers it unless the configuration is of the new kind.
    older = read_object(folder / "special_tokens_map.json")
    named = older | config if "added_tokens_decoder" in config else config | older
    spellings = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return Text(
        json.dumps(tokenizer, ensure_ascii=False),
        _chat_template(folder, config),
        {name: token for name, token in spellings.items() if name.endswith("_token") and isinstance(token, str)},
    )


def _chat_template(folder: Path, config: Json) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        with blame(path.name), reading():
            return read_text(path)
    match config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template"):
        case str(template) | {"default": str(template)}:
            return template
        case list(named):
            return next(
                (each.get("template") for each in named if isinstance(each, dict) and each.get("name") == "default"),
                None,
            )
    return None


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level tokenizer cuts text into the words within which it merges."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    prefers_words: bool = False  # Whether a word of the vocabulary is one token, whatever the merges would make of it.
    composes: bool = False  # Whether accents are composed first (NFC).
    adds_bos: bool = False  # If the file does not say.


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By the names that `tokenizer.ggml.pre` gives them.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]")),
        "gpt-2 phi-2": _Splitting((_GPT_2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT_2)),
        "llama-bpe llama3 llama-v3": _Splitting((_words(r"\p{N}{1,3}"),), prefers_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_words(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{N}"),), composes=True),
        "tekken": _Splitting((_cased_words(r"\p{N}"),), prefers_words=True, adds_bos=True),
        "gpt-4o": _Splitting((_cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?"),)),
    }.items()
    for name in names.split()
}
_SPACE = "▁"  # As SentencePiece spells it.
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_PREFIX = "tokenizer.ggml."
_TYPES: dict[str, Any] = {  # Of the keys that are read.
    **dict.fromkeys(("model", "pre"), str),
    **dict.fromkeys(("tokens", "merges"), Sequence[str]),
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix"), bool),
    **{f"{key}_token_id": float for key in _TEMPLATE_NAMES},  # 2**32 - 1 stands for none.
    "token_type": Sequence[int],
    "scores": Sequence[float],
}


def text_of_gguf(fields: Mapping[str, Any]) -> Text | None:
    """From a file's keys, as plain values. A tokenizer that is not known here is refused only when it is used."""
    settings = Settings(fields)
    keys = {key: settings.get(name, type) for key, type in _TYPES.items() if (name := _PREFIX + key) in fields}
    if keys.get("model") in (None, "none", "no_vocab") or not keys.get("tokens"):
        return None
    tokens = list(keys["tokens"])
    kinds = _for_each_token(keys, "token_type", TokenType.NORMAL)
    special = {key: keys[f"{key}_token_id"] for key in _TEMPLATE_NAMES if f"{key}_token_id" in keys}
    special = {key: int(index) for key, index in special.items() if 0 <= index < len(tokens)}

    if keys["model"] == "llama":
        # A user-defined token is looked for in the text as it comes, before its spaces are respelled.
        tokens = [
            token.replace(_SPACE, " ") if kind == TokenType.USER_DEFINED else token
            for token, kind in zip(tokens, kinds, strict=True)
        ]
        parts, adds_bos = _sentencepiece(keys, tokens, kinds), True
    elif keys["model"] != "gpt2":
        return Text.refused(f"its GGUF file has a tokenizer of the kind {keys['model']!r}, which is not supported")
    elif splitting := _SPLITTINGS.get(keys.get("pre", "")):
        parts, adds_bos = _byte_level(splitting, keys.get("merges", ())), splitting.adds_bos
    elif "pre" in keys:
        return Text.refused(f"its GGUF file splits text by the pattern {keys['pre']!r}, which is not supported")
    else:
        return Text.refused("its GGUF file does not name the pattern that splits text (tokenizer.ggml.pre)")

    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    parts["model"] |= {"type": "BPE", "vocab": dict(reversed(ids.items()))}
    # Phi-3's markers swallow the white space after them, which no key of the file says.
    swallows = fields.get("general.architecture") == "phi3" and keys["model"] == "llama"
    added = [
        {
            "id": index,
            "content": token,
            "special": kind in _SPECIAL,
            "rstrip": swallows and token not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (*_SPECIAL, TokenType.USER_DEFINED) and token and ids[token] == index
    ]
    first, last = (
        {tokens[special[key]]: special[key]} if key in special and keys.get(f"add_{key}_token", default) else {}
        for key, default in (("bos", adds_bos), ("eos", False))
    )
    tokenizer = {"version": "1.0", "added_tokens": added, "post_processor": _framing(first, last), **parts}
    return Text(
        json.dumps(tokenizer, ensure_ascii=False),
        settings.get("tokenizer.chat_template", str, None),
        {_TEMPLATE_NAMES[key]: tokens[index] for key, index in special.items()},
    )


def _for_each_token(keys: Json, key: str, default: float) -> Sequence[Any]:
    count = len(keys["tokens"])
    values: Sequence[Any] = keys.get(key, [default] * count)
    require(len(values) == count, f"{_PREFIX}{key} has {len(values)} entries, for {count} tokens")
    return values


def _byte_level(splitting: _Splitting, merges: Sequence[str]) -> Json:
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spelling]},
        "decoder": spelling,
        "model": {"merges": [merge.split(" ") for merge in merges], "ignore_merges": splitting.prefers_words},
    }


def _sentencepiece(keys: Json, tokens: Sequence[str], kinds: Sequence[int]) -> Json:
    """SentencePiece joins whichever neighbours make the piece of the best score, so each cut of a piece is a merge."""
    scores = _for_each_token(keys, "scores", 0.0)
    pieces = {
        token: score for token, score, kind in zip(tokens, scores, kinds, strict=True) if kind == TokenType.NORMAL
    }
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.UNKNOWN), None)
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if keys.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
    }


def _framing(first: Mapping[str, int], last: Mapping[str, int]) -> Json:
    """The post-processor that puts these tokens around a text."""

    def framed(text: str) -> list[Json]:
        before, after = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in end] for end in (first, last))
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {
            token: {"id": token, "ids": [index], "tokens": [token]} for token, index in {**first, **last}.items()
        },
    }
