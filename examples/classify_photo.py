"""Name what is in each photo, with a pretrained ResNet-18 compiled to OpenCL.

Needs the `examples` extra. The first run downloads 47 MB of weights from Hugging Face.
"""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from safetensors.numpy import load_file

import nncompiler

try:
    from huggingface_hub import hf_hub_download
    from PIL import Image, ImageOps, UnidentifiedImageError
except ImportError as error:
    sys.exit(f"error: {error}; run `pip install -e '.[examples]'` in the checkout")

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # The network's definition is in the checkout, not in the installed package.

from benchmarks.networks import build  # noqa: E402

WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
CLASS_NAMES = ("microsoft/resnet-50", "config.json")
BUNDLE = ROOT / "build" / "resnet18"

SIZE = 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SHOWN = 3


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path, metavar="PHOTO", help="an image in any format Pillow reads")
    parser.add_argument("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")
    arguments = parser.parse_args()

    images = [read_photo(path) for path in arguments.photos]
    names = json.loads(download(*CLASS_NAMES).read_text(encoding="utf-8"))["id2label"]

    source = BUNDLE.with_suffix(".onnx")
    source.parent.mkdir(exist_ok=True)
    onnx.save(build("resnet18", weights=load_file(download(*WEIGHTS))), source)
    nncompiler.compile(source, BUNDLE, fuse=True, batch=[1], device=arguments.device)
    model = nncompiler.load(BUNDLE, device=arguments.device)

    print(f"Running on {model.queue.device.name.strip()}")
    for path, image in zip(arguments.photos, images, strict=True):
        probabilities = softmax(model(image)[0])
        print(f"\n{path}")
        for index in np.argsort(-probabilities)[:SHOWN]:
            print(f"  {probabilities[index]:6.1%}  {names[str(index)]} (class {index})")


def read_photo(path: Path) -> NDArray[np.float32]:
    """The photo's central square, upright, scaled and normalised as the network expects: a batch of one."""
    try:
        with path.open("rb") as file, Image.open(file) as photo:
            upright = ImageOps.exif_transpose(photo)
    except UnidentifiedImageError:
        sys.exit(f"error: {path} is not an image in a format that Pillow reads")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror or error}")
    if upright.mode == "F" or (upright.mode == "I" and photo.format == "TIFF"):
        sys.exit(f"error: {path} has 32-bit pixels, with no agreed range: save it with 8 or 16 bits")
    if upright.mode.startswith("I"):  # 16-bit grey, which a conversion to RGB would clip rather than scale.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    opaque = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    square = ImageOps.fit(opaque.convert("RGB"), (SIZE, SIZE), Image.Resampling.BICUBIC)
    pixels = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)


def download(repository: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name))
    except OSError as error:
        sys.exit(f"error: cannot download {name} of {repository} from Hugging Face: {error}")


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    odds = np.exp(logits - logits.max())
    return np.asarray(odds / odds.sum())


if __name__ == "__main__":
    main()
