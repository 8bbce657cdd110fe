"""The networks as their PyTorch libraries define them, made ready for fast inference."""

from itertools import pairwise
from typing import Any

import onnx
import torch
import torchvision
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..contenders import Network, Unavailable
from ..graph import state_dict
from ..networks import NETWORKS
from . import hugging_face


class SelfAttention(nn.Module):  # type: ignore[misc]
    """Stands in for nn.MultiheadAttention, whose own fast path is opaque to torch.compile."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, x: Any, key: Any, value: Any, need_weights: bool) -> tuple[Any, None]:
        packed = nn.functional.linear(x, self.original.in_proj_weight, self.original.in_proj_bias)
        heads = packed.unflatten(-1, (3, self.original.num_heads, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(*heads.unbind())
        return self.original.out_proj(y.transpose(1, 2).flatten(2)), None


class Segmentation(nn.Module):  # type: ignore[misc]
    """The one tensor in a segmentation model's dictionary."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x)["out"]


def twin(network: Network, device: str) -> Any:
    """The library's module, as it comes, with the network's weights."""
    with torch.device(device):  # Drawing the initial weights on the host would take seconds.
        match NETWORKS[network.name].twin:
            case "torchvision" if network.name in torchvision.models.list_models(torchvision.models.segmentation):
                module = torchvision.models.get_model(network.name, weights=None, weights_backbone=None)
            case "torchvision":
                module = torchvision.models.get_model(network.name, weights=None)
            case "transformers":
                module = hugging_face.create(network.name)
            case None:
                raise Unavailable("neither torchvision nor transformers has this network")
    indices = {name: buffer for name, buffer in module.state_dict().items() if not buffer.is_floating_point()}
    weights = {name: torch.tensor(array) for name, array in state_dict(onnx.load(network.path)).items()}
    module.load_state_dict(indices | weights)
    return module.eval().requires_grad_(False)


def for_inference(module: Any) -> Any:
    """Fold batch norms, send attention through scaled_dot_product_attention, and return one tensor.

    This changes `module`.
    """
    for parent in list(module.modules()):
        _fold_batch_norms(parent)
        if isinstance(parent, torchvision.models.vision_transformer.EncoderBlock):
            parent.self_attention = SelfAttention(parent.self_attention)
    if isinstance(module, torchvision.models.segmentation.DeepLabV3):
        return Segmentation(module)
    return hugging_face.capturable(module)


def _fold_batch_norms(parent: Any) -> None:
    """In torchvision, a batch norm that a convolution feeds is its next sibling. DenseNet has others, which stay."""
    for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(parent, norm_name, nn.Identity())
