"""Turn phonemes into a WAV file, with a Piper voice compiled once for sentences of any length.

Needs the `examples` extra. The first run downloads 64 MB from Hugging Face. `espeak-ng -q --ipa TEXT` gives phonemes.
"""

import json
import sys
import wave
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import nncompiler

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
BUNDLE = Path(__file__).resolve().parent.parent / "build" / "piper"
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
START, GAP, END = "^_$"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, metavar="WAV")
    parser.add_argument("phonemes", nargs="?", default=PHONEMES, help="in the International Phonetic Alphabet")
    parser.add_argument("--seed", type=int, default=0, help="another gives another reading")
    parser.add_argument("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")
    arguments = parser.parse_args()

    repository, file = VOICE
    voice = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_bytes())
    phonemes, numbers = " ".join(arguments.phonemes.split()), voice["phoneme_id_map"]
    if unknown := sorted(set(phonemes) - set(numbers)):
        sys.exit(f"error: the voice has no phoneme {unknown[0]!r}")
    ids = np.array([[number for symbol in GAP.join(START + phonemes + END) for number in numbers[symbol]]], np.int64)

    nncompiler.compile(
        hf_hub_download(repository, file),
        BUNDLE,
        dim={"phonemes": range(1, 513), "batch_size": [1]},
        bound=2048,  # Frames of 256 samples, whose number the model decides.
        constants={"scales": [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]},
        device=arguments.device,
    )
    with nncompiler.load(BUNDLE, device=arguments.device) as model:
        try:
            samples = model(ids, np.array([ids.size], np.int64), state=model.new_state(arguments.seed)).ravel()
        except nncompiler.InputError as error:
            sys.exit(f"error: {error}")

    rate = voice["audio"]["sample_rate"]
    with wave.open(str(arguments.output), "wb") as sound:
        sound.setparams((1, 2, rate, samples.size, "NONE", ""))
        sound.writeframes((samples * 32767).astype("<i2").tobytes())
    print(f"{arguments.output}: {samples.size / rate:.1f} s")


if __name__ == "__main__":
    main()
