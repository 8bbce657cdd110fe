"""What the files that come with an exported decoder say of it. They lie beside it, or one folder up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ....ir import blame, require
from ....ir.decoder import Decoder, Text
from ...decoders.architectures import ARCHITECTURES
from ...decoders.settings import Settings, read_object
from ...decoders.tokenizers import text_of_folder

_GENAI = "genai_config.json"
_FILES = (_GENAI, "generation_config.json", "config.json")  # The first that has a key decides.
_CONTEXT_KEYS = (
    *("context_length", "max_position_embeddings", "n_positions"),
    "original_max_position_embeddings",  # Beyond it, Phi-3's rotary angles change for the whole sequence.
)
_PROVIDER_KEYS = ("multiRotaryCacheConcatOffset", "multi_rotary_cache_concat_offset")  # The same length.


def _settings(folder: Path, name: str) -> Settings:
    """onnxruntime-genai nests its keys."""
    document = read_object(folder / name)
    if name != _GENAI:
        return Settings(document)
    with blame(name):
        model = Settings(document).get("model", dict, {})
        return Settings(model | Settings(model, "model.").get("decoder", dict, {}))


@dataclass(frozen=True)
class Companions:
    files: Mapping[str, Settings]
    text: Text | None

    @classmethod
    def of(cls, model: Path) -> Self:
        folders = model.absolute().parents[:2]
        home = next((folder for folder in folders if any((folder / name).exists() for name in _FILES)), folders[0])
        text = next(filter(None, map(text_of_folder, folders)), None)
        return cls({name: _settings(home, name) for name in _FILES}, text)

    def _get(self, keys: Sequence[str], annotation: Any) -> Any:
        for name, settings in self.files.items():
            for key in filter(settings.values.__contains__, keys):
                with blame(name):
                    return settings.count(key) if annotation is int else settings.get(key, annotation)
        return None

    def head_size(self) -> int:
        """For a model that leaves it open."""
        width, heads = self._get(["hidden_size"], int), self._get(["num_attention_heads"], int)
        size: int = self._get(["head_size", "head_dim"], int) or (width and heads and width // heads)
        require(size, f"its last extent is open, and no {_GENAI} or config.json beside the model gives the head size")
        return size

    def _provider_limits(self) -> Iterator[int]:
        with blame(_GENAI):
            session = Settings(self.files[_GENAI].get("session_options", dict, {}))
            for provider in map(Settings, session.get("provider_options", Sequence[dict[str, Any]], [])):
                for options in (Settings(provider.get(name, dict)) for name in provider.values):
                    offsets = (options.get(key, str, "") for key in _PROVIDER_KEYS)
                    yield from (int(offset) for offset in offsets if offset.isdecimal())

    def decoder(self, vocabulary: int, reach: int | None) -> Decoder:
        limits = reach, *self._provider_limits(), *(self._get([key], int) for key in _CONTEXT_KEYS)
        ends = dict.fromkeys(self._get(["eos_token_id"], Sequence[int]) or ())
        family = self._get(["type", "model_type"], str)
        return Decoder(
            vocabulary,
            min(filter(None, limits), default=None),
            tuple(token for token in ends if 0 <= token < vocabulary),
            self.text,
            any(each.needs_range for each in ARCHITECTURES if family in (each.model_type, each.gguf_name)),
        )
