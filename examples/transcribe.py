"""Write down up to 30 seconds of English speech, with Whisper tiny. Its decoder keeps a cache on the device.

Needs the `examples` extra. The first run downloads 150 MB from Hugging Face.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl.array as cl_array
import scipy.io.wavfile
import scipy.signal
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import nncompiler

REPOSITORY = "Xenova/whisper-tiny"
BUNDLES = Path(__file__).resolve().parent.parent / "build" / "whisper"
PROMPT, END = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"), "<|endoftext|>"
RATE, SECONDS, WINDOW, HOP, BANDS = 16000, 30, 400, 160, 80
LAYERS, FRAMES, WIDTH, TOKENS = 4, 1500, 384, 448


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, metavar="WAV")
    parser.add_argument("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")
    arguments = parser.parse_args()

    features = log_mel(read_sound(arguments.sound))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # A step that version 1 added.
    encoder, projector, decoder = compile_all(arguments.device)
    hidden = encoder(cl_array.to_device(encoder.queue, features))
    heard = projector(np.zeros((1, 1), np.int64), hidden)  # It reads only the shape of the token.
    feeds = {
        spec.name.replace("present", "past_key_values"): x for spec, x in zip(projector.outputs, heard, strict=True)
    }

    tokens, state = list(map(tokenizer.token_to_id, PROMPT)), decoder.new_state()
    for position in range(TOKENS):
        logits = decoder.run(feeds | {"input_ids": np.array([[tokens[position]]], np.int64)}, state=state)["logits"]
        if position + 1 == len(tokens):
            tokens.append(int(logits.get().argmax()))
        if tokens[-1] == tokenizer.token_to_id(END):
            break
    print(tokenizer.decode(tokens).strip())


def compile_all(device: str | None) -> list[Any]:
    """The encoder, and two parts of the decoder: its keys and values for the sound, and one step."""
    encoder, decoder = (
        hf_hub_download(REPOSITORY, f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")
    )
    kinds = [f"present.{layer}.{{}}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    parts: dict[str, dict[str, Any]] = {
        "encoder": {
            "model": encoder,
            "outputs": ["last_hidden_state"],
            "shape": {"input_features": [1, BANDS, 2 * FRAMES]},
        },
        "projector": {
            "model": decoder,
            "constants": {"use_cache_branch": False},
            "outputs": [name.format("encoder") for name in kinds],
            "shape": {"input_ids": [1, 1], "encoder_hidden_states": [1, FRAMES, WIDTH]},
        },
        "decoder": {
            "model": decoder,
            "constants": {"use_cache_branch": True},
            "outputs": ["logits", *(name.format("decoder") for name in kinds)],
            "state": {"present.*.decoder.*": "past_key_values.*.decoder.*"},
            "shape": {"input_ids": [1, 1]},
            "dim": {"past_decoder_sequence_length": range(TOKENS), "encoder_sequence_length_out": [FRAMES]},
        },
    }
    models: list[Any] = []
    for name, options in parts.items():
        nncompiler.compile(options.pop("model"), BUNDLES / name, device=device, **options)
        models.append(nncompiler.load(BUNDLES / name, **{"queue": models[0].queue} if models else {"device": device}))
    return models


def read_sound(path: Path) -> NDArray[Any]:
    """One channel at Whisper's rate, with its loudest sample at 1."""
    try:
        rate, samples = scipy.io.wavfile.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {path} as a WAV file: {error}")
    if not 0 < len(samples) <= SECONDS * rate:
        sys.exit(f"error: {path} lasts {len(samples) / rate:.1f} s, and Whisper takes up to {SECONDS}")
    mono = samples.reshape(len(samples), -1).mean(1)
    resampled = scipy.signal.resample_poly(mono - mono.mean(), RATE, rate)
    return np.asarray(resampled / max(abs(resampled).max(), 1e-9))


def log_mel(samples: NDArray[Any]) -> NDArray[np.float32]:
    """Whisper's features: triangular bands on Slaney's scale, which is linear up to 1 kHz."""
    padded = np.pad(np.pad(samples, (0, SECONDS * RATE))[: SECONDS * RATE], WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    bands = [np.interp(np.fft.rfftfreq(WINDOW, 1 / RATE), at, [0, 2 / (at[2] - at[0]), 0]) for at in corners]
    level = np.log10(np.maximum(np.array(bands) @ power.T, 1e-10))
    return np.asarray((np.maximum(level, level.max() - 8) + 4)[np.newaxis] / 4, np.float32)


if __name__ == "__main__":
    main()
