"""Networks as ONNX models. Those with a twin in a PyTorch library have its structure and parameter names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from ..graph import OPSET, Tensor, Weights
from ..layers import Layers
from . import bert, convnext, deeplab, densenet, llama, mobile, plain, residual, swin, unet, vit, whisper, yolo
from .blocks import CLASSES
from .inputs import Feeds, Images, Inputs, Prompts, Sentences, Spectrograms

IMAGENET = Images(224)
THREE_BATCHES = (1, 16, 64)


@dataclass(frozen=True)
class Architecture:
    """`forward` takes the layers and then each input. `twin` is the library that has the same network."""

    forward: Callable[..., Tensor]
    inputs: Inputs = IMAGENET
    output: str = "logits"
    output_shape: tuple[int, ...] = (CLASSES,)
    twin: Literal["torchvision", "transformers"] | None = "torchvision"
    gpu_batches: tuple[int, ...] = (1, 64)
    opset: int = OPSET

    def build(self, name: str, weights: Weights | None = None, seed: int = 0) -> onnx.ModelProto:
        return self.write(Layers(name, weights, seed, self.opset))

    def write(self, nn: Layers) -> onnx.ModelProto:
        return nn.finish(self.forward(nn, *self.inputs.declare(nn)), self.output, self.output_shape)


NETWORKS = {
    "alexnet": Architecture(plain.alexnet, gpu_batches=THREE_BATCHES),
    "resnet18": Architecture(residual.resnet18, gpu_batches=THREE_BATCHES),
    "resnet50": Architecture(residual.resnet50, gpu_batches=THREE_BATCHES),
    "vgg16": Architecture(plain.vgg16, gpu_batches=THREE_BATCHES),
    "mobilenet_v2": Architecture(mobile.mobilenet_v2, gpu_batches=THREE_BATCHES),
    "resnext50_32x4d": Architecture(residual.resnext50_32x4d),
    "efficientnet_b0": Architecture(mobile.efficientnet_b0),
    "regnet_y_400mf": Architecture(residual.regnet_y_400mf),
    "regnet_y_800mf": Architecture(residual.regnet_y_800mf),
    "mobilenet_v3_large": Architecture(mobile.mobilenet_v3_large),
    "densenet121": Architecture(densenet.densenet121),
    "convnext_tiny": Architecture(convnext.convnext_tiny),
    "swin_t": Architecture(swin.swin_t),
    "deeplabv3_resnet50": Architecture(
        deeplab.deeplabv3_resnet50,
        Images(deeplab.SIZE),
        "out",
        (deeplab.CLASSES, deeplab.SIZE, deeplab.SIZE),
        gpu_batches=(1, 8),
    ),
    "unet": Architecture(unet.unet, Images(unet.SIZE), "logits", (1, unet.SIZE, unet.SIZE), twin=None),
    "yolov8n": Architecture(yolo.yolov8n, Images(yolo.SIZE), "detections", (4 + yolo.CLASSES, yolo.ANCHORS), twin=None),
    "vit_b_16": Architecture(vit.vit_b_16, gpu_batches=THREE_BATCHES),
    "bert_base": Architecture(
        bert.bert_base,
        Sentences(bert.TOKENS, bert.VOCABULARY),
        "last_hidden_state",
        (bert.TOKENS, bert.WIDTH),
        twin="transformers",
        gpu_batches=THREE_BATCHES,
    ),
    "whisper_encoder": Architecture(
        whisper.whisper_encoder,
        Spectrograms(whisper.BANDS, whisper.FRAMES),
        "last_hidden_state",
        (whisper.TOKENS, whisper.WIDTH),
        twin="transformers",
        gpu_batches=(1, 16),
    ),
    "llama_0_5b": Architecture(
        llama.HALF_BILLION.prompt,
        Prompts(llama.PROMPT, llama.HALF_BILLION.vocabulary),
        "last_hidden_state",
        (llama.PROMPT, llama.HALF_BILLION.width),
        twin="transformers",
        gpu_batches=(1,),
        opset=llama.OPSET,
    ),
}

GROUPS = {
    "five": ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2"),
    "others": (
        "densenet121",
        "convnext_tiny",
        "regnet_y_800mf",
        "mobilenet_v3_large",
        "swin_t",
        "deeplabv3_resnet50",
        "whisper_encoder",
    ),
    "transformers": ("vit_b_16", "bert_base"),
    "prompt": ("llama_0_5b",),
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
    "all": tuple(NETWORKS),
}


def build(name: str, weights: Weights | None = None, seed: int = 0) -> onnx.ModelProto:
    """The network `name`, with the parameters of the state dict `weights`, or else random ones drawn from `seed`."""
    return NETWORKS[name].build(name, weights, seed)


def default_batches(name: str, gpu: bool) -> tuple[int, ...]:
    """A CPU stops at 16."""
    sizes = NETWORKS[name].gpu_batches
    return sizes if gpu else tuple(dict.fromkeys(min(size, 16) for size in sizes))


def random_feeds(name: str, batch: int, seed: int | None = None) -> Feeds:
    return NETWORKS[name].inputs.sample(batch, np.random.default_rng(seed))
