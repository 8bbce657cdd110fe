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


class LastHiddenState(nn.Module):  # type: ignore[misc]
    """BertModel without its mask helpers, which may read the mask on the host. A CUDA graph cannot hold that."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, ids: Any, mask: Any) -> Any:
        x = self.bert.embeddings(input_ids=ids)
        bias = (1 - mask[:, None, None, :]).to(x.dtype) * torch.finfo(x.dtype).min
        return self.bert.encoder(x, attention_mask=bias)[0]


def twin(network: Network, device: str) -> Any:
    """The library's module, as it comes, with the network's weights."""
    with torch.device(device):  # Drawing the initial weights on the host would take seconds.
        match NETWORKS[network.name].twin:
            case "torchvision":
                module = torchvision.models.get_model(network.name, weights=None)
            case "transformers":
                module = _bert()
            case None:
                raise Unavailable("neither torchvision nor transformers has this network")
    module.load_state_dict({name: torch.tensor(array) for name, array in state_dict(onnx.load(network.path)).items()})
    return module.eval().requires_grad_(False)


def for_inference(module: Any) -> Any:
    """Fold batch norms, and send all attention through scaled_dot_product_attention. This changes `module`."""
    for parent in list(module.modules()):
        _fold_batch_norms(parent)
        if isinstance(parent, torchvision.models.vision_transformer.EncoderBlock):
            parent.self_attention = SelfAttention(parent.self_attention)
    return LastHiddenState(module) if type(module).__name__ == "BertModel" else module


def _bert() -> Any:
    try:
        from transformers import BertConfig, BertModel
    except ImportError as error:
        raise Unavailable(f"this network needs transformers ({error})") from error
    return BertModel(BertConfig(attn_implementation="sdpa"), add_pooling_layer=False)


def _fold_batch_norms(parent: Any) -> None:
    """In torchvision, a batch norm that a convolution feeds is its next sibling. DenseNet has others, which stay."""
    for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(parent, norm_name, nn.Identity())
