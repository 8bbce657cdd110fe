"""The quantised models, the inputs that each is timed on, and the folder that keeps their files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from ..networks import NETWORKS, Architecture, bert
from ..networks.inputs import Feeds, Sentences
from ..networks.llama import Llama
from . import quantisers

CALIBRATION_IMAGES = 4
PROMPT = 128
MINILM = Architecture(
    bert.minilm, Sentences(bert.TOKENS, bert.VOCABULARY), "last_hidden_state", (bert.TOKENS, bert.MINILM_WIDTH), None
)


@dataclass(frozen=True)
class Case:
    """What one row times. `items` counts images or tokens. Cases with equal `options` share a bundle."""

    label: str
    items: int
    feeds: Feeds
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Model:
    """`cases` takes the batch sizes, which only the models that take images heed."""

    network: str
    form: str
    build: Callable[[str], onnx.ModelProto]
    quantise: Callable[[Path, Path], None]
    cases: Callable[[Sequence[int]], list[Case]]
    takes_images: bool = False

    @property
    def name(self) -> str:
        return f"{self.network}-{self.form}"

    def float_file(self, folder: Path) -> Path:
        return _kept(folder / f"{self.network}.onnx", lambda path: onnx.save(self.build(self.network), path))

    def file(self, folder: Path) -> Path:
        return _kept(folder / f"{self.name}.onnx", lambda path: self.quantise(self.float_file(folder), path))


def _kept(path: Path, write: Callable[[Path], None]) -> Path:
    """Written unless it is there already. An interrupted run leaves no part of it."""
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path


def classifiers(name: str, network: Architecture) -> list[Model]:
    """In both static forms. They are timed on other images than they were calibrated on."""

    def cases(batches: Sequence[int]) -> list[Case]:
        images = network.inputs.sample(max(batches), np.random.default_rng(1))["x"]
        return [Case(f"batch {n}", n, {"x": images[:n]}, {"batch": list(batches)}) for n in batches]

    def calibrated(quantise: Callable[[Path, Path, list[Feeds]], None], source: Path, target: Path) -> None:
        quantise(source, target, [network.inputs.sample(CALIBRATION_IMAGES, np.random.default_rng(0))])

    forms = {"qdq": quantisers.qdq, "qop": quantisers.qoperator}
    return [Model(name, form, network.build, partial(calibrated, way), cases, True) for form, way in forms.items()]


def encoder(name: str, network: Architecture) -> Model:
    def cases(batches: Sequence[int]) -> list[Case]:
        tokens = network.output_shape[0]
        return [Case(f"{tokens} tokens", tokens, network.inputs.sample(1, np.random.default_rng(1)), {"batch": 1})]

    return Model(name, "dynamic", network.build, quantisers.dynamic, cases)


def decoder(name: str, network: Llama, prompt: int) -> Model:
    def case(label: str, tokens: int, past: int) -> Case:
        feeds = network.sample(tokens, past, np.random.default_rng(1))
        return Case(label, tokens, feeds, {"shape": {name: array.shape for name, array in feeds.items()}})

    def cases(batches: Sequence[int]) -> list[Case]:
        return [case(f"1 token after {prompt}", 1, prompt), case(f"prompt of {prompt}", prompt, 0)]

    return Model(name, "q4", network.build, quantisers.four_bits, cases)


MODELS = [
    *(model for name in ("resnet18", "resnet50", "mobilenet_v2") for model in classifiers(name, NETWORKS[name])),
    encoder("minilm", MINILM),
    decoder("decoder", Llama(), PROMPT),
]
