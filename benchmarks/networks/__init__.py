"""Networks as ONNX models. Those with a twin in a PyTorch library have its structure and parameter names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from ..graph import Tensor, Weights
from ..layers import Layers
from . import bert, convnext, densenet, mobile, plain, residual, unet, vit, yolo
from .blocks import CLASSES
from .inputs import Feeds, Images, Inputs, Sentences

IMAGENET = Images(224)


@dataclass(frozen=True)
class Architecture:
    """`forward` takes the layers and then each input. `twin` is the library that has the same network."""

    forward: Callable[..., Tensor]
    inputs: Inputs = IMAGENET
    output: str = "logits"
    output_shape: tuple[int, ...] = (CLASSES,)
    twin: Literal["torchvision", "transformers"] | None = "torchvision"

    def build(self, name: str, weights: Weights | None = None, seed: int = 0) -> onnx.ModelProto:
        nn = Layers(name, weights, seed)
        return nn.finish(self.forward(nn, *self.inputs.declare(nn)), self.output, self.output_shape)


NETWORKS = {
    "alexnet": Architecture(plain.alexnet),
    "resnet18": Architecture(residual.resnet18),
    "resnet50": Architecture(residual.resnet50),
    "vgg16": Architecture(plain.vgg16),
    "mobilenet_v2": Architecture(mobile.mobilenet_v2),
    "resnext50_32x4d": Architecture(residual.resnext50_32x4d),
    "efficientnet_b0": Architecture(mobile.efficientnet_b0),
    "regnet_y_400mf": Architecture(residual.regnet_y_400mf),
    "densenet121": Architecture(densenet.densenet121),
    "convnext_tiny": Architecture(convnext.convnext_tiny),
    "unet": Architecture(unet.unet, Images(unet.SIZE), "logits", (1, unet.SIZE, unet.SIZE), twin=None),
    "yolov8n": Architecture(yolo.yolov8n, Images(yolo.SIZE), "detections", (4 + yolo.CLASSES, yolo.ANCHORS), twin=None),
    "vit_b_16": Architecture(vit.vit_b_16),
    "bert_base": Architecture(
        bert.bert_base,
        Sentences(bert.TOKENS, bert.VOCABULARY),
        "last_hidden_state",
        (bert.TOKENS, bert.WIDTH),
        twin="transformers",
    ),
}

GROUPS = {
    "five": ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2"),
    # These show whether speed carries over to networks that the cost model was not fitted on.
    "held-out": (
        "resnext50_32x4d",
        "efficientnet_b0",
        "regnet_y_400mf",
        "densenet121",
        "convnext_tiny",
        "unet",
        "yolov8n",
        "vit_b_16",
    ),
    "transformers": ("vit_b_16", "bert_base"),
    "all": tuple(NETWORKS),
}


def build(name: str, weights: Weights | None = None, seed: int = 0) -> onnx.ModelProto:
    """The network `name`, with the parameters of the state dict `weights`, or else random ones drawn from `seed`."""
    return NETWORKS[name].build(name, weights, seed)


def random_feeds(name: str, batch: int, seed: int | None = None) -> Feeds:
    return NETWORKS[name].inputs.sample(batch, np.random.default_rng(seed))
