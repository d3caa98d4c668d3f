"""--image_vit: starting the video and the audio backbone from a ViT that was trained on images."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import checkpoint, log
from common.backbones import load_backbone
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.errors import refuse_if
from common.methods.xkd.model import Backbone

_FLAG = "--image_vit"
_RIDGE = 1e-3  # keeps the shift of `_fold_biases` well below the size of the tokens


@torch.no_grad()
def start_from_image_vit(backbones: Iterable[Backbone], source: str) -> None:
    """`source` is a timm or Hugging Face name, a folder, or a run. All ranks call this."""
    from timm.models.vision_transformer import VisionTransformer

    vit, spec = load_backbone(source, True, _FLAG)
    is_plain = type(vit) is VisionTransformer and vit.has_class_token and not vit.no_embed_class
    refuse_if(not is_plain, f"{_FLAG}: {source} is no plain ViT with one class token")
    size = vit.embed_dim, len(vit.blocks), vit.blocks[0].attn.num_heads
    shared = _blocks(vit) | {"cls_token": vit.cls_token}
    shared |= {f"encoder_norm.{name}": value for name, value in vit.norm.state_dict().items()}
    others = [name for name in vit.state_dict() if name.startswith(("norm_pre", "reg_token"))]
    refuse_if(others, f"{_FLAG}: {source} has layers that XKD's backbones lack: {others[:1]}")

    for backbone in backbones:
        own_size = backbone.width, len(backbone.encoder.blocks), backbone.encoder.heads
        refuse_if(own_size != size, f"{_FLAG} {source} needs --encoder {','.join(map(str, size))}")
        weights = shared | _patch_filter(vit, spec, backbone)
        weights["enc_pos_embed"] = _positions(vit, backbone)
        checkpoint.load_weights(backbone, weights, source)
    log.info(f"starting from the image model {source}")


def _patch_filter(vit: Any, spec: dict[str, Any], backbone: Backbone) -> dict[str, Tensor]:
    """A still clip gets the embedding of its frame, and a spectrogram that of a grey image."""
    weight, bias = vit.patch_embed.proj.weight, vit.patch_embed.proj.bias  # [D, 3, h, w] and [D]
    patch = backbone.patch[-2], backbone.patch[-1]
    # For another patch size, the filter acts as if the patch were stretched to its own.
    stretch = math.prod(weight.shape[2:]) / math.prod(patch)
    weight = F.adaptive_avg_pool2d(weight, patch) * stretch
    if backbone.modality == "audio":
        return {"patch_embed.proj.weight": weight.sum(1).flatten(1), "patch_embed.proj.bias": bias}

    # Our frames have ImageNet's normalisation. The image model's is `scale` * ours + `shift`.
    mean, std = torch.tensor(spec["mean"]), torch.tensor(spec["std"])
    scale = torch.tensor(IMAGENET_STD) / std
    shift = (torch.tensor(IMAGENET_MEAN) - mean) / std
    bias = bias + weight.sum((2, 3)) @ shift
    weight = weight.permute(0, 2, 3, 1) * scale  # [D, h, w, 3], in the order of `patchify`
    frames = backbone.patch[0]
    weight = weight.flatten(1).repeat(1, frames) / frames
    return {"cuboid_embed.proj.weight": weight, "cuboid_embed.proj.bias": bias}


def _positions(vit: Any, backbone: Backbone) -> Tensor:
    """The image's table, resized. All frames of a clip start with the same rows."""
    from timm.layers import resample_abs_pos_embed

    table = resample_abs_pos_embed(vit.pos_embed, [*backbone.grid[-2:]], vit.patch_embed.grid_size)
    times = math.prod(backbone.grid[:-2])  # 1 for audio
    return torch.cat([table[:, :1], table[:, 1:].repeat(1, times, 1)], dim=1)


def _blocks(vit: Any) -> dict[str, Tensor]:
    """XKD's blocks have no bias on q, k and v, and no LayerScale, so those are folded in."""
    weights: dict[str, Tensor] = {}
    for number, block in enumerate(vit.blocks):
        own = block.state_dict()
        if "attn.qkv.bias" in own:
            _fold_biases(own)
        for scale, layer in (("ls1.gamma", "attn.proj"), ("ls2.gamma", "mlp.fc2")):
            if scale in own:
                gamma = own.pop(scale)
                own[f"{layer}.weight"] = own[f"{layer}.weight"] * gamma[:, None]
                own[f"{layer}.bias"] = own[f"{layer}.bias"] * gamma
        weights |= {f"encoder.blocks.{number}.{name}": value for name, value in own.items()}
    return weights


def _fold_biases(block: dict[str, Tensor]) -> None:
    """The queries' bias becomes a shift of the norm before them, as far as a small shift can give
    it. A constant in the keys cancels in the softmax. One in the values passes through."""
    query_bias, _, value_bias = block.pop("attn.qkv.bias").double().chunk(3)
    query, _, value = block["attn.qkv.weight"].double().chunk(3)
    gram = query.T @ query
    ridge = _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    shift = torch.linalg.solve(gram + ridge, query.T @ query_bias)
    block["norm1.bias"] = block["norm1.bias"] + shift.float()
    in_values = (value_bias - value @ shift).float()
    block["attn.proj.bias"] = block["attn.proj.bias"] + block["attn.proj.weight"] @ in_values
