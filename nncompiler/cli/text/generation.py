"""Continue a prompt, or hold a chat. Only the new text goes to standard output."""

import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from ...runtime import bundle
from ...runtime.model import Model
from ...runtime.state import rewind, tokens_in
from ..common import CommandError, say, say_device, working
from .template import ChatTemplate, Message
from .tokenizer import Tokenizer

Settings = Mapping[str, Any]  # Keywords of `Model.generate`.


def continue_prompt(directory: Path, device: str | None, prompt: str, settings: Settings) -> None:
    files = _TextFiles(directory)
    tokenizer = files.tokenizer()
    if not (ids := tokenizer.encode_document(prompt)):
        raise CommandError("the prompt is empty, and this model has no token with which to start a text")
    with _open(directory, device) as model:
        writer = _Writer(model, tokenizer, files.decoder["end_tokens"], settings)
        writer.write(ids, after=ids, end="\n" if sys.stdout.isatty() else "")


def chat(directory: Path, device: str | None, settings: Settings) -> None:
    files = _TextFiles(directory)
    tokenizer, template, messages = files.tokenizer(), files.template(), list[Message]()
    with _open(directory, device) as model:
        writer = _Writer(model, tokenizer, files.decoder["end_tokens"], settings)
        for line in _lines():
            messages.append({"role": "user", "content": tokenizer.literal(line)})
            reply = writer.write(tokenizer.encode(template.render(messages)), after=(), end="\n")
            messages.append({"role": "assistant", "content": tokenizer.literal(reply)})


class _TextFiles:
    def __init__(self, directory: Path) -> None:
        self._directory, self.decoder = directory, bundle.read_manifest(directory).get("decoder", {})
        if not self.decoder:
            raise CommandError("this bundle is not a language model; an ONNX decoder becomes one with --context")

    def _read(self, name: str, otherwise: str) -> str:
        if name not in self.decoder["files"]:
            raise CommandError(otherwise)
        return bundle.read_text(self._directory, name, self.decoder["files"][name])

    def tokenizer(self) -> Tokenizer:
        otherwise = "this bundle takes only token ids: its model came without a tokenizer, such as a tokenizer.json"
        return Tokenizer(self._read(bundle.TOKENIZER_FILE, otherwise))

    def template(self) -> ChatTemplate:
        otherwise = "this bundle cannot chat: its model came without a chat template. --prompt continues a text"
        return ChatTemplate(self._read(bundle.TEMPLATE_FILE, otherwise), self.decoder["special_tokens"])


def _open(directory: Path, device: str | None) -> Model:
    """With its kernels built, so that the speeds are those of running them."""
    model = Model(device, bundle=directory)
    say_device(model.queue.device.name, model.form)
    with working("Building kernels"):
        model.warm_up()
    return model


def _lines() -> Iterator[str]:
    """The user's messages, until the input ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # The tokenizer refuses what cannot be decoded.
    is_typed = sys.stdin.isatty()
    while True:
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print("\n" * is_typed, end="", file=sys.stderr)
            return
        if (message := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
            yield message


class _Writer:
    """Writes what the model says next. Its cache serves as much of each sequence as the last one shares."""

    def __init__(self, model: Model, tokenizer: Tokenizer, ends: Sequence[int], settings: Settings) -> None:
        self._model, self._tokenizer, self._settings, self._state = model, tokenizer, settings, model.new_state()
        self._ends = ends

    def write(self, ids: list[int], after: Sequence[int], end: str) -> str:
        """The new text, which goes on from that of `after`. `end` is written behind it, however it stops."""
        kept = _shared(tokens_in(self._state), ids[:-1])  # The last is fed in any case, for its logits.
        rewind(self._state, kept)
        times, pieces = [time.perf_counter()], []
        try:
            for piece in self._tokenizer.stream(self._tokens(ids[kept:], times), after):
                print(piece, end="", flush=True)
                pieces.append(piece)
        finally:
            print(end=end if len(times) > 1 else "", flush=True)
        say(_speeds(len(ids) - kept, times), stderr=True, style="dim")
        return "".join(pieces)

    def _tokens(self, ids: list[int], times: list[float]) -> Iterator[int]:
        """Without the end token. The time at which each arrives goes into `times`."""
        for token in self._model.generate(ids, state=self._state, **self._settings):
            times.append(time.perf_counter())
            if token not in self._ends:
                yield token


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their longest common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))


def _speeds(fed: int, times: Sequence[float]) -> str:
    """The prompt's time runs until the first new token, and each later one takes a step."""
    (start, first, *_), steps = times, len(times) - 2
    rate = f", {steps / (times[-1] - first):,.1f} tokens/s" if steps else ""
    return f"Prompt: {fed:,} tokens, {fed / (first - start):,.1f} tokens/s. New: {steps + 1:,} tokens{rate}."
