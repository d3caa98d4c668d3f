"""VQGAN (Esser et al., arXiv:2012.09841): images to grids of tokens, and back.

The state keys are those of taming-transformers, so its checkpoints load as they are.
"""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from common import checkpoint, log
from common.errors import UserError
from common.precision import full_precision

_CODEBOOK = "quantize.embedding.weight"
_PIXELS_A_PASS = 64 * 128**2  # bounds the memory of `encode` and `decode`


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _ResBlock(nn.Module):
    def __init__(self, inputs: int, width: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, 1e-6), _conv(inputs, width)
        self.norm2, self.conv2 = nn.GroupNorm(groups, width, 1e-6), _conv(width, width)
        self.nin_shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return self.nin_shortcut(x) + recomputed(self._branch, x, use_reentrant=False)
        return self.nin_shortcut(x) + self._branch(x)

    def _branch(self, x: Tensor) -> Tensor:
        x = self.conv1(F.silu(self.norm1(x)))
        return self.conv2(F.silu(self.norm2(x)))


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
        self.block = nn.ModuleList(_ResBlock(*pair, groups) for pair in pairwise(widths))
        self.attn = nn.ModuleList(_Attention(width, groups) for width in widths[1:] if attention)
        self.step = step
        width = widths[-1]
        if step == "down":
            self.downsample = nn.ModuleDict({"conv": nn.Conv2d(width, width, 3, stride=2)})
        elif step == "up":
            self.upsample = nn.ModuleDict({"conv": _conv(width, width)})

    def forward(self, x: Tensor) -> Tensor:
        for number, block in enumerate(self.block):
            x = self.attn[number](block(x)) if self.attn else block(x)
        if self.step == "down":
            return self.downsample["conv"](F.pad(x, (0, 1, 0, 1)))
        if self.step == "up":
            return self.upsample["conv"](F.interpolate(x, scale_factor=2.0))
        return x


def _middle(width: int, groups: int) -> nn.Sequential:
    layers = nn.Sequential()
    layers.add_module("block_1", _ResBlock(width, width, groups))
    layers.add_module("attn_1", _Attention(width, groups))
    layers.add_module("block_2", _ResBlock(width, width, groups))
    return layers


class _Encoder(nn.Module):
    def __init__(
        self, widths: list[int], blocks: int, attention: Collection[int], latent: int, groups: int
    ) -> None:
        super().__init__()
        self.conv_in = _conv(3, widths[0])
        self.down = nn.Sequential()
        for level, width in enumerate(widths[1:]):
            step = "down" if level < len(widths) - 2 else None
            chain = [widths[level]] + [width] * blocks
            self.down.append(_Level(chain, level in attention, step, groups))
        self.mid = _middle(widths[-1], groups)
        self.norm_out = nn.GroupNorm(groups, widths[-1], 1e-6)
        self.conv_out = _conv(widths[-1], latent)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.down(self.conv_in(x)))
        return self.conv_out(F.silu(self.norm_out(x)))


class _Decoder(nn.Module):
    def __init__(
        self, widths: list[int], blocks: int, attention: Collection[int], latent: int, groups: int
    ) -> None:
        super().__init__()
        self.conv_in = _conv(latent, widths[-1])
        self.mid = _middle(widths[-1], groups)
        self.up = nn.ModuleList()
        for level, width in enumerate(widths):
            chain = [widths[min(level + 1, len(widths) - 1)]] + [width] * (blocks + 1)
            self.up.append(_Level(chain, level in attention, "up" if level else None, groups))
        self.norm_out = nn.GroupNorm(groups, widths[0], 1e-6)
        self.conv_out = _conv(widths[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x)))


class _Quantiser(nn.Module):
    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(codes, width)
        nn.init.uniform_(self.embedding.weight, -1 / codes, 1 / codes)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, width, H, W] -> the nearest codes, their ids [B, H, W] and the codebook loss."""
        z = z.float().permute(0, 2, 3, 1)  # [B, H, W, width]
        table = self.embedding.weight.detach()  # [codes, width]
        with full_precision(z.device):
            ids = (table.square().sum(1) - 2 * z.detach() @ table.T).argmin(-1)
        codes = self.embedding(ids)
        loss = F.mse_loss(z, codes.detach()) + 0.25 * F.mse_loss(codes, z.detach())
        straight_through = z + (codes - z).detach()  # the codes' values, with z's gradient
        return straight_through.permute(0, 3, 1, 2), ids, loss


class VQGAN(nn.Module):
    """The defaults are the published model's at 128 px. `attention` lists levels, from 0."""

    def __init__(
        self,
        ch: int = 128,
        ch_mult: Sequence[float] = (1, 1, 2, 2, 4),
        num_res_blocks: int = 2,
        attention: Collection[int] = (3,),
        z_channels: int = 256,
        embed_dim: int = 256,
        n_embed: int = 1024,
        groups: int = 32,
    ) -> None:
        super().__init__()
        widths = [round(ch * multiple) for multiple in ch_mult]
        self.codes = n_embed
        self.stride = 2 ** (len(widths) - 1)  # pixels along a token's side
        self.encoder = _Encoder([ch, *widths], num_res_blocks, attention, z_channels, groups)
        self.decoder = _Decoder(widths, num_res_blocks, attention, z_channels, groups)
        self.quantize = _Quantiser(n_embed, embed_dim)
        self.quant_conv = nn.Conv2d(z_channels, embed_dim, 1)
        self.post_quant_conv = nn.Conv2d(embed_dim, z_channels, 1)
        if groups != 32:  # no weight's shape tells this, and taming's files always have 32
            self.register_buffer("norm_groups", torch.tensor(groups))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images from -1 to 1 -> reconstructions, codebook loss, ids and encoder outputs."""
        latents = self.quant_conv(self.encoder(images))
        codes, ids, loss = self.quantize(latents)
        return self.decoder(self.post_quant_conv(codes)).float(), loss, ids, latents.detach()

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3, S, S] -> tokens [..., n], row by row. Autocast does not change them."""
        images = pixels.reshape(-1, *pixels.shape[-3:])
        with full_precision(pixels.device):
            ids = [
                self.quantize(self.quant_conv(self.encoder(part.contiguous() / 127.5 - 1)))[1]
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

    def use_checkpointing(self) -> None:
        for module in self.modules():
            if isinstance(module, _ResBlock):
                module.recompute = True

    def keep_last_layer_eager(self) -> None:
        """The adversarial loss goes back through it twice, which a compiled graph forbids."""
        layer = self.decoder.conv_out
        layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]


def count_numbered(keys: Collection[str], pattern: str) -> int:
    """How many of a pattern's keys there are, as in "block.{}.weight" for 0, 1, 2 and so on."""
    return next(number for number in range(len(keys) + 1) if pattern.format(number) not in keys)


def vqgan_from_weights(weights: Mapping[str, Tensor], source: str | Path, prefix: str) -> VQGAN:
    """A frozen VQGAN from the keys that start with `prefix`. They alone give its sizes."""
    own = {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}
    own = {key: value for key, value in own.items() if not key.startswith("loss.")}
    levels = range(count_numbered(own, "encoder.down.{}.block.0.conv1.weight"))
    if not levels or {"encoder.conv_in.bias", "quant_conv.weight", _CODEBOOK} - own.keys():
        raise UserError(f"{source} holds no VQGAN")
    ch = len(own["encoder.conv_in.bias"])
    model = VQGAN(
        ch,
        [len(own[f"encoder.down.{level}.block.0.conv1.weight"]) / ch for level in levels],
        count_numbered(own, "encoder.down.0.block.{}.conv1.weight"),
        [level for level in levels if f"encoder.down.{level}.attn.0.q.weight" in own],
        z_channels=own["quant_conv.weight"].shape[1],
        embed_dim=own[_CODEBOOK].shape[1],
        n_embed=len(own[_CODEBOOK]),
        groups=int(own.get("norm_groups", 32)),
    )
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
        saved = checkpoint.load(path)
    weights = checkpoint.weights_in(saved)
    model = vqgan_from_weights(weights, path, "vae." if f"vae.{_CODEBOOK}" in weights else "")
    if image_size % model.stride:
        raise UserError(f"--image_size must be a multiple of {model.stride} for {path}")
    trained_at = saved.get("args", {}).get("image_size", image_size)
    if trained_at != image_size:
        log.warn(f"{path} was trained at {trained_at} px, and --image_size is {image_size}")
    return model
