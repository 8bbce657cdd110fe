"""Small tokenizers, trained here, and the keys that a GGUF file would hold for them."""

import json
from functools import cache

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = """The quick brown fox doesn't jump over the lazy dog; it's 2024, and THEY'LL pay $1234.50 for that.
    def camelCase(x):\r\n\t\treturn x  +  100000 # the théâtre, the café
Once upon a time there was a user, an assistant and a system. Hello there, hello world!\n\n\n"""
SAMPLES = [
    *CORPUS.splitlines(keepends=True),
    CORPUS,
    "",
    " ",
    "  the  fox ",
    "a🦙b 日本語 ß",
    "the<|end|> fox<|end|>dog",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _trained(tokenizer, size, **options):
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator([CORPUS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(tuple, model["merges"]))


def _keys(**keys):
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


@cache
def byte_level():
    """Tokens and merges. They were learnt without splitting, so a wrong pattern gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _trained(tokenizer, 384, special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def byte_level_keys(pre="gpt-2", **more):
    tokens, merges = byte_level()
    kinds = [int(TokenType.CONTROL if token in SPECIAL else TokenType.NORMAL) for token in tokens]
    keys = {"tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, merges))}
    return _keys(model="gpt2", pre=pre, **keys | more)


@cache
def pieces():
    """SentencePiece's ordinary pieces, with their scores."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return {piece: -float(rank) for rank, piece in enumerate(_trained(tokenizer, 121)[0])}


def sentencepiece_keys(**more):
    kinds = {
        **dict.fromkeys(SPECIAL, TokenType.CONTROL),
        "<unk>": TokenType.UNKNOWN,
        **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
        **dict.fromkeys(pieces(), TokenType.NORMAL),
        **dict.fromkeys(("<think>", "▁▁▁"), TokenType.USER_DEFINED),
    }
    scores = [pieces().get(token, 0.0) for token in kinds]
    return _keys(
        model="llama", **{"tokens": list(kinds), "token_type": list(map(int, kinds.values())), "scores": scores} | more
    )
