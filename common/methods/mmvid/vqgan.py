"""VQGAN (Esser et al., arXiv:2012.09841): images to grids of tokens, and back.

The state keys are those of taming-transformers, so its checkpoints load as they are.
"""

import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, precision
from common.errors import refuse_if

_CODEBOOK = "quantize.embedding.weight"
_PIXELS_A_PASS = 64 * 128**2  # bounds the memory of `encode` and `decode`


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _named(**layers: nn.Module) -> Any:
    return nn.Sequential(OrderedDict(layers))


class ResBlock(nn.Module):
    def __init__(self, inputs: int, width: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, 1e-6), _conv(inputs, width)
        self.norm2, self.conv2 = nn.GroupNorm(groups, width, 1e-6), _conv(width, width)
        self.nin_shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(hidden)))


class _Attention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, 1e-6)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (conv(normed).flatten(2).mT[:, None] for conv in (self.q, self.k, self.v))
        if x.is_cuda:  # the fused kernels need this layout
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        mixed = F.scaled_dot_product_attention(q, k, v)
        return x + self.proj_out(mixed[:, 0].mT.reshape(x.shape))


class _Level(nn.Module):
    """The blocks at one resolution, then perhaps the step "down" or "up" to the next."""

    def __init__(self, widths: list[int], attention: bool, step: str | None, groups: int) -> None:
        super().__init__()
        self.block = nn.ModuleList(ResBlock(*pair, groups) for pair in pairwise(widths))
        self.attn = nn.ModuleList(_Attention(width, groups) for width in widths[1:] if attention)
        self.downsample = self.upsample = nn.Sequential()
        width = widths[-1]
        if step == "down":
            pad = nn.ZeroPad2d((0, 1, 0, 1))
            self.downsample = _named(pad=pad, conv=nn.Conv2d(width, width, 3, stride=2))
        elif step == "up":
            self.upsample = _named(enlarge=nn.Upsample(scale_factor=2), conv=_conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        for number, block in enumerate(self.block):
            x = self.attn[number](block(x)) if self.attn else block(x)
        return self.upsample(self.downsample(x))


def _middle(width: int, groups: int) -> nn.Sequential:
    first, attention = ResBlock(width, width, groups), _Attention(width, groups)
    return _named(block_1=first, attn_1=attention, block_2=ResBlock(width, width, groups))


class _Backwards(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        for level in reversed(self):
            x = level(x)
        return x


def _end(width: int, outputs: int, groups: int) -> dict[str, nn.Module]:
    norm = nn.GroupNorm(groups, width, 1e-6)
    return {"norm_out": norm, "activation": nn.SiLU(), "conv_out": _conv(width, outputs)}


class VQGAN(nn.Module):
    """`sizes` holds the flags that shape it, under their names."""

    def __init__(self, sizes: Namespace) -> None:
        super().__init__()
        blocks, groups = sizes.num_res_blocks, sizes.norm_groups
        widths = [round(sizes.ch * multiple) for multiple in sizes.ch_mult]
        levels, last = range(len(widths)), len(widths) - 1
        attends = [sizes.image_size >> level in sizes.attn_resolutions for level in levels]
        self.codes = sizes.n_embed
        self.stride = 2**last  # pixels along a token's side

        def down(level: int) -> _Level:
            chain = [widths[level - 1] if level else sizes.ch] + [widths[level]] * blocks
            return _Level(chain, attends[level], "down" if level < last else None, groups)

        def up(level: int) -> _Level:
            chain = [widths[min(level + 1, last)]] + [widths[level]] * (blocks + 1)
            return _Level(chain, attends[level], "up" if level else None, groups)

        self.encoder = _named(
            conv_in=_conv(3, sizes.ch),
            down=nn.Sequential(*map(down, levels)),
            mid=_middle(widths[-1], groups),
            **_end(widths[-1], sizes.z_channels, groups),
        )
        self.decoder = _named(
            conv_in=_conv(sizes.z_channels, widths[-1]),
            mid=_middle(widths[-1], groups),
            up=_Backwards(*map(up, levels)),
            **_end(widths[0], 3, groups),
        )
        self.quantize = _named(embedding=nn.Embedding(self.codes, sizes.embed_dim))
        nn.init.uniform_(self.quantize.embedding.weight, -1 / self.codes, 1 / self.codes)
        self.quant_conv = nn.Conv2d(sizes.z_channels, sizes.embed_dim, 1)
        self.post_quant_conv = nn.Conv2d(sizes.embed_dim, sizes.z_channels, 1)
        if groups != 32:  # no weight's shape tells this, and taming's files always have 32
            self.register_buffer("norm_groups", torch.tensor(groups))

    def nearest_codes(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, width, H, W] -> the nearest codes, their ids [B, H, W] and the codebook loss."""
        z = z.float().permute(0, 2, 3, 1)  # [B, H, W, width]
        table = self.quantize.embedding.weight.detach()  # [codes, width]
        with precision.full_precision(z.device):
            ids = (table.square().sum(1) - 2 * z.detach() @ table.T).argmin(-1)
        codes = self.quantize.embedding(ids)
        loss = F.mse_loss(z, codes.detach()) + 0.25 * F.mse_loss(codes, z.detach())
        straight_through = z + (codes - z).detach()  # the codes' values, with z's gradient
        return straight_through.permute(0, 3, 1, 2), ids, loss

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images from -1 to 1 -> reconstructions, codebook loss, ids and encoder outputs."""
        latents = self.quant_conv(self.encoder(images))
        codes, ids, loss = self.nearest_codes(latents)
        return self.decoder(self.post_quant_conv(codes)).float(), loss, ids, latents.detach()

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3, S, S] -> tokens [..., n], row by row. Autocast does not change them."""
        images = pixels.reshape(-1, *pixels.shape[-3:])
        with precision.full_precision(pixels.device):
            ids = [
                self.nearest_codes(self.quant_conv(self.encoder(part.contiguous() / 127.5 - 1)))[1]
                for part in images.split(max(1, _PIXELS_A_PASS // pixels.shape[-1] ** 2))
            ]
        return torch.cat(ids).reshape(*pixels.shape[:-3], -1)

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        """Tokens [..., n] -> uint8 [..., 3, S, S]"""
        grid = round(tokens.shape[-1] ** 0.5)
        codes = self.quantize.embedding(tokens.reshape(-1, grid, grid)).permute(0, 3, 1, 2)
        parts = codes.split(max(1, _PIXELS_A_PASS // (grid * self.stride) ** 2))
        images = torch.cat([self.decoder(self.post_quant_conv(part)).float() for part in parts])
        pixels = ((images.clamp(-1, 1) + 1) * 127.5).round().byte()
        return pixels.reshape(*tokens.shape[:-1], *pixels.shape[1:])


def count_numbered(keys: Collection[str], pattern: str) -> int:
    """How many of a pattern's keys there are, as in "block.{}.weight" for 0, 1, 2 and so on."""
    return next(number for number in range(len(keys) + 1) if pattern.format(number) not in keys)


def below(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def vqgan_from_weights(weights: Mapping[str, Tensor], source: str | Path) -> VQGAN:
    """A frozen VQGAN. The weights alone give its sizes."""
    own = {key: value for key, value in weights.items() if not key.startswith("loss.")}
    levels = range(count_numbered(own, "encoder.down.{}.block.0.conv1.weight"))
    lacking = {"encoder.conv_in.bias", "quant_conv.weight", _CODEBOOK} - own.keys()
    refuse_if(lacking or not levels, f"{source} holds no VQGAN")
    sizes = Namespace(ch=len(own["encoder.conv_in.bias"]), image_size=2 ** len(levels))  # any size
    sizes.ch_mult = [len(own[f"encoder.down.{x}.block.0.conv1.weight"]) / sizes.ch for x in levels]
    sizes.num_res_blocks = count_numbered(own, "encoder.down.0.block.{}.conv1.weight")
    attending = [level for level in levels if f"encoder.down.{level}.attn.0.q.weight" in own]
    sizes.attn_resolutions = [sizes.image_size >> level for level in attending]
    sizes.z_channels = own["quant_conv.weight"].shape[1]
    sizes.n_embed, sizes.embed_dim = own[_CODEBOOK].shape
    sizes.norm_groups = int(own.get("norm_groups", 32))
    model = VQGAN(sizes)
    checkpoint.load_weights(model, own, source)
    return model.requires_grad_(False).eval()


class _StandIn:
    """Takes the place of a pickled object, such as a Lightning callback, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass


def foreign_classes(path: str | Path) -> list[str]:
    """Those of the pickled objects in a file such as taming's. Our own files have none."""
    if zipfile.is_zipfile(path):
        with suppress(RuntimeError, ValueError):  # `checkpoint.load` says what is wrong
            return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return []


def load_vqgan(path: str | Path, image_size: int) -> VQGAN:
    """The frozen VQGAN in a run folder's newest checkpoint, or in a file of ours or of taming's."""
    path = checkpoint.find(path)
    with torch.serialization.safe_globals([(_StandIn, name) for name in foreign_classes(path)]):
        weights = checkpoint.weights_in(checkpoint.load(path))
    model = vqgan_from_weights(below("vae.", weights) or weights, path)
    problem = f"--image_size must be a multiple of {model.stride} for {path}"
    refuse_if(image_size % model.stride, problem)
    return model
