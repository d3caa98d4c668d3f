"""The stock networks: a ViT over the patches of a video or a spectrogram, with the keys of XKD's
published files and a start from an image ViT; MAE's decoder; and DINO's head."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, precision
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.errors import refuse_if

Sizes = Sequence[int]
EMBEDDINGS = {"video": "cuboid_embed", "audio": "patch_embed"}
_ENCODERS = {"base_encoder": "768,12,12", "large_encoder": "1024,24,16"}  # width, depth, heads
_SIZES = _ENCODERS | {"base_decoder": "384,4,12", "large_decoder": "512,8,16"}


def transformer_size(text: str, name: str) -> tuple[int, int, int]:
    """Width, depth and heads from the value of --encoder or --decoder."""
    numbers = re.fullmatch(r" *(\d+), *(\d+), *(\d+) *", _SIZES.get(text, text))
    width, depth, heads = map(int, numbers.groups()) if numbers else (0, 0, 0)
    wanted = f"base_{name}, large_{name}, or WIDTH,DEPTH,HEADS with a width that the heads divide"
    refuse_if(0 in (width, depth, heads) or width % heads, f"--{name} {text}: expected {wanted}")
    return width, depth, heads


def patchify(x: Tensor, patch: Sizes) -> Tensor:
    """[B, C, *sizes] -> [B, patches, values], with the channel last within a patch."""
    for axis, length in enumerate(patch, 2):
        x = x.unfold(axis, length, length)  # in the end, [B, C, *grid, *patch]
    return x.movedim(1, -1).flatten(1, len(patch)).flatten(2)


def xavier_(module: nn.Module) -> None:
    """For `Module.apply`."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


class Transformer(nn.Sequential):
    """Pre-norm blocks with no bias on q, k and v."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        blocks = [Block(width, heads, norm_layer=nn.LayerNorm) for _ in range(depth)]
        self.blocks = nn.Sequential(*blocks)


class Backbone(nn.Module):
    """Takes video [B, 3, T, H, W] if `patch` has three axes, else audio [B, 1, mel, time].
    `sizes` is the input that the position table is for. Other sizes get a resampled table."""

    def __init__(self, sizes: Sizes, patch: Sizes, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.sizes, self.patch = tuple(sizes), tuple(patch)
        self.width, self.depth, self.heads = width, depth, heads
        self.grid = tuple(size // length for size, length in zip(sizes, patch, strict=True))
        self.modality = "video" if len(patch) == 3 else "audio"
        self.patch_values = math.prod(patch) * (3 if self.modality == "video" else 1)
        embedding = nn.ModuleDict({"proj": nn.Linear(self.patch_values, width)})
        self.add_module(EMBEDDINGS[self.modality], embedding)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.enc_pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + math.prod(self.grid), width))
        self.encoder = Transformer(width, depth, heads)
        self.encoder_norm = nn.LayerNorm(width)
        self.apply(xavier_)

    def positions(self, sizes: Sizes) -> Tensor:
        """The patches' rows of the table, [1, patches, width], for an input of these sizes."""
        table = self.enc_pos_embed[:, 1:]
        if tuple(sizes) == self.sizes:
            return table
        # As in DINO, the 0.1 keeps rounding from making the new grid one too small.
        axes = zip(sizes, self.patch, self.grid, strict=True)
        factors = [1.0 if n == side * old else (n // side + 0.1) / old for n, side, old in axes]
        mode = "trilinear" if self.modality == "video" else "bicubic"
        table = table.mT.unflatten(2, self.grid)  # [1, width, *self.grid]
        table = F.interpolate(table, scale_factor=factors, mode=mode)  # [1, width, *grid]
        return table.flatten(2).mT

    def embed(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        patches = patchify(x, self.patch)  # [B, N, values]
        positions = self.positions(x.shape[2:])  # [1, N, width]
        if visible is not None:  # hidden patches are never embedded
            patches = patches.take_along_dim(visible[..., None], dim=1)
            positions = positions.take_along_dim(visible[..., None], dim=1)
        projection = self.get_submodule(f"{EMBEDDINGS[self.modality]}.proj")
        tokens = projection(patches) + positions
        cls = self.cls_token + self.enc_pos_embed[:, :1]
        return torch.cat([cls.expand(len(x), -1, -1), tokens], dim=1)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """CLS, then the tokens of all patches or of the `visible` ones: [B, 1 + N, width]."""
        return self.encoder_norm(self.encoder(self.embed(x, visible)))

    def features(self, x: Tensor) -> Tensor:
        """The mean patch token, [B, width]."""
        return self(x)[:, 1:].float().mean(1)

    def features_at_two_depths(self, x: Tensor) -> Tensor:
        """The class token and the mean patch token, half way up and at the top: [B, 4 * width]."""
        middle = self.encoder.blocks[: self.depth // 2](self.embed(x))
        top = self.encoder.blocks[self.depth // 2 :](middle)
        tokens = self.encoder_norm(torch.stack([middle, top], 1)).float()  # [B, 2, 1 + N, width]
        return torch.cat([tokens[:, :, 0], tokens[:, :, 1:].mean(2)], dim=2).flatten(1)

    def tokens_and_attention(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Patch tokens [B, N, width], and the attention of the last block's CLS [B, heads, N]."""
        *earlier, last = self.encoder.blocks
        x = self.embed(x)
        for block in earlier:
            x = block(x)
        with precision.full_precision(x.device):
            # One query needs no attention map, nor even the keys: q.(W x) is (q W).x
            inputs = last.get_submodule("norm1")(x.float())  # [B, 1 + N, width]
            qkv = last.get_parameter("attn.qkv.weight").view(3, self.heads, -1, self.width)
            query = torch.einsum("bd,hed->bhe", inputs[:, 0], qkv[0])  # [B, heads, head width]
            scores = torch.einsum("bhe,hed->bhd", query, qkv[1]) @ inputs.mT  # [B, heads, 1 + N]
            attention = (scores / math.sqrt(query.shape[2])).softmax(-1)
        return self.encoder_norm(last(x))[:, 1:].float(), attention[..., 1:]


class Decoder(nn.Module):
    """MAE's decoder, which predicts the values of the hidden patches."""

    def __init__(self, backbone: Backbone, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(backbone.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + math.prod(backbone.grid), width))
        self.transformer = Transformer(width, depth, heads)
        self.output = nn.Linear(width, backbone.patch_values)
        self.apply(xavier_)

    def forward(self, encoded: Tensor, order: Tensor) -> Tensor:
        """`encoded` holds CLS and the first V patches of `order` [B, N]. Predict the others."""
        seen = encoded.shape[1]  # 1 + V
        hidden = 1 + order.shape[1] - seen
        mask_tokens = self.mask_token.expand(len(order), hidden, -1)  # [B, N - V, width]
        # Attention ignores order, so the positions go to the tokens and nothing is unshuffled.
        rows = F.pad(order + 1, (1, 0))  # [B, 1 + N]; row 0 is the position of CLS
        positions = self.positions.take_along_dim(rows[..., None], dim=1)
        x = torch.cat([self.embed(encoded), mask_tokens], dim=1) + positions  # [B, 1 + N, width]
        return self.output(self.transformer(x)[:, seen:])  # [B, N - V, values]


class Head(nn.Module):
    """DINO's projection head, with one LayerNorm for both hidden layers and standardised logits."""

    def __init__(self, width: int, hidden: int, bottleneck: int, outputs: int) -> None:
        super().__init__()
        norm = nn.LayerNorm(hidden)
        layers = [nn.Linear(*sizes) for sizes in pairwise([width, hidden, hidden, bottleneck])]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], norm, nn.GELU(), layers[1], norm, nn.GELU(), layers[2])
        self.last_layer = nn.Linear(bottleneck, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.normalize(self.mlp(x).float(), dim=-1)
        with precision.full_precision(x.device):  # the temperatures would magnify rounding
            logits = F.linear(x, F.normalize(self.last_layer.weight, dim=1))
            return F.layer_norm(logits, logits.shape[-1:])


def size_of_image_vit(source: str) -> tuple[str, list[int]]:
    """Its --encoder, and the height and width of its patches. All ranks call this."""
    from timm.models.vision_transformer import VisionTransformer

    vit, _ = backbones.load_backbone(source, False, "--image_vit")
    is_plain = type(vit) is VisionTransformer and vit.has_class_token and not vit.no_embed_class
    has_more = any(name.startswith(("norm_pre", "reg_token")) for name in vit.state_dict())
    refuse_if(has_more or not is_plain, f"--image_vit: {source} is no plain ViT with a class token")
    size = f"{vit.embed_dim},{len(vit.blocks)},{vit.blocks[0].attn.num_heads}"
    return size, list(vit.patch_embed.patch_size)


@torch.no_grad()
def start_from_image_vit(targets: Iterable[Backbone], source: str) -> None:
    """`source` is a timm or Hugging Face name, a folder, or a run. All ranks call this."""
    from timm.layers import resample_abs_pos_embed as resample

    vit, spec = backbones.load_backbone(source, True, "--image_vit")
    size = vit.embed_dim, len(vit.blocks), vit.blocks[0].attn.num_heads
    shared = {"cls_token": vit.cls_token} | vit.norm.state_dict(prefix="encoder_norm.")
    for number, block in enumerate(vit.blocks):
        shared |= {f"encoder.blocks.{number}.{key}": x for key, x in _folded(block).items()}

    for backbone in targets:
        own_size = backbone.width, backbone.depth, backbone.heads
        refuse_if(own_size != size, f"--image_vit needs --encoder {','.join(map(str, size))}")
        weights = shared | _patch_filter(vit, spec, backbone)
        table = resample(vit.pos_embed, [*backbone.grid[-2:]], vit.patch_embed.grid_size)
        times = math.prod(backbone.grid[:-2])  # all frames start with the same rows; 1 for audio
        weights["enc_pos_embed"] = torch.cat([table[:, :1], table[:, 1:].repeat(1, times, 1)], 1)
        checkpoint.load_weights(backbone, weights, source)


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


def _folded(module: nn.Module) -> dict[str, Tensor]:
    """XKD's blocks have no bias on q, k and v, and no LayerScale, so those are folded in. The
    queries' bias becomes a shift of the norm before them, as far as a small shift can give it.
    A constant in the keys cancels in the softmax. One in the values passes through."""
    block = module.state_dict()
    if "attn.qkv.bias" in block:
        query_bias, _, value_bias = block.pop("attn.qkv.bias").double().chunk(3)
        query, _, value = block["attn.qkv.weight"].double().chunk(3)
        gram = query.T @ query
        ridge = 1e-3 * gram.diagonal().mean() * torch.eye(len(gram))  # keeps the shift small
        shift = torch.linalg.solve(gram + ridge, query.T @ query_bias)
        block["norm1.bias"] = block["norm1.bias"] + shift.float()
        in_values = (value_bias - value @ shift).float()
        block["attn.proj.bias"] = block["attn.proj.bias"] + block["attn.proj.weight"] @ in_values
    for scale, layer in (("ls1.gamma", "attn.proj"), ("ls2.gamma", "mlp.fc2")):
        if scale in block:
            gamma = block.pop(scale)
            block[f"{layer}.weight"] = block[f"{layer}.weight"] * gamma[:, None]
            block[f"{layer}.bias"] = block[f"{layer}.bias"] * gamma
    return block
