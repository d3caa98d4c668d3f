"""Stock layers: CLIP's blocks (arXiv:2103.00020) with a key-value cache, embeddings and heads."""

import functools
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from common import checkpoint
from common.backbones import create_timm_model
from common.errors import UserError
from common.methods.mmvid.text import PAD

_ALL = slice(None)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.randn(3 * width, width) * width**-0.5)
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | str, rows: slice, cache: Tensor | None) -> Tensor:
        projected = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        projected = projected.unflatten(-1, (3, self.heads, -1))  # [B, slots, 3, heads, width]
        q, k, v = projected.permute(2, 0, 3, 1, 4)  # each [B, heads, slots, width]
        if cache is not None:  # [2, B, heads, slots so far, width], ending with room for these
            cache[0, :, :, -x.shape[1] :], cache[1, :, :, -x.shape[1] :] = k, v
            k, v = cache
        if isinstance(mask, Tensor):
            mixed = F.scaled_dot_product_attention(q[:, :, rows], k, v, mask[rows])
        else:  # a single new slot sees all that is in the cache
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)[:, :, rows]
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = _Attention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.ModuleDict({"c_fc": widen, "c_proj": narrow})
        nn.init.normal_(widen.weight, std=(2 * width) ** -0.5)
        for output in (self.attn.out_proj, narrow):
            nn.init.normal_(output.weight, std=(2 * depth * width) ** -0.5)

    def forward(self, x: Tensor, mask: Tensor | str, rows: slice, cache: Tensor | None) -> Tensor:
        x = x[:, rows] + self.attn(self.ln_1(x), mask, rows, cache)
        hidden = self.mlp["c_fc"](self.ln_2(x))
        return x + self.mlp["c_proj"](hidden * torch.sigmoid(1.702 * hidden))


class Transformer(nn.Module):
    """Pre-norm blocks with QuickGELU, and no norm before or after them."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self._recompute = False
        self.resblocks = nn.ModuleList(_Block(width, heads, depth) for _ in range(depth))

    def forward(
        self, x: Tensor, mask: Tensor | str, rows: slice = _ALL, cache: Tensor | None = None
    ) -> Tensor:
        """[B, slots, width] -> the outputs at `rows`, which are all that the last block computes.

        `mask` is "causal", or true where a row may see a column. `cache` is `new_cache(...)` cut
        off after the last slot of `x`; every call but the first brings one slot.
        """
        for number, block in enumerate(self.resblocks):
            wanted = rows if number == len(self.resblocks) - 1 else _ALL
            if self._recompute and torch.is_grad_enabled():
                x = recomputed(block, x, mask, wanted, None, use_reentrant=False)
            else:
                x = block(x, mask, wanted, None if cache is None else cache[number])
        return x

    def use_checkpointing(self) -> None:
        self._recompute = True

    def new_cache(self, batch: int, slots: int, device: torch.device) -> Tensor:
        """Room for keys and values: [depth, 2, batch, heads, slots, width of a head]."""
        mixed = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if mixed else torch.float32
        shape = len(self.resblocks), 2, batch, self.heads, slots, self.width // self.heads
        return torch.empty(shape, dtype=dtype, device=device)


class AxialPositions(nn.Module):
    """One embedding for each place along each axis. A position's is their sum."""

    def __init__(self, shape: Sequence[int], width: int, std: float) -> None:
        super().__init__()
        for axis in range(len(shape)):
            sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
            values = std * torch.randn(1, *sizes, width)
            self.register_parameter(f"weights_{axis}", nn.Parameter(values))

    def forward(self) -> Tensor:
        """[positions, width], with the last axis changing fastest."""
        return functools.reduce(torch.add, self.parameters()).flatten(0, -2)  # type: ignore[arg-type]


def head_count(args: Namespace) -> int:
    return args.heads or max(1, args.dim // 64)


def table(rows: int, args: Namespace) -> nn.Embedding:
    """An embedding table [rows, --dim], drawn with a standard deviation of --table_std."""
    return nn.Embedding.from_pretrained(args.table_std * torch.randn(rows, args.dim), freeze=False)


def head(outputs: int, args: Namespace) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, outputs))


def text_projection(inputs: int, bottleneck: int | None, outputs: int) -> nn.Module:
    """From a language model's feature to the transformer's width."""
    if not bottleneck:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(
        nn.LayerNorm(inputs),
        nn.Linear(inputs, bottleneck),
        nn.LayerNorm(bottleneck),
        nn.Linear(bottleneck, outputs),
        nn.LayerNorm(outputs),
    )


def number_gaps(ids: Tensor, first: int) -> Tensor:
    """Give each slot of [B, slots] a padding id of its own: PAD at slot p becomes `first` + p."""
    return ids.where(ids != PAD, first + torch.arange(ids.shape[1], device=ids.device))


_TOWERS = {  # what precedes a block's number in OpenAI's, Hugging Face's and timm's files
    "visual": r"(?:visual\.transformer\.resblocks|(?:vision_model\.|^)encoder\.layers|^blocks)",
    "text": r"(?:^transformer\.resblocks|(?:text_model\.|^)encoder\.layers)",
}
_RENAMED = {
    r"^(?:layer_)?norm([12])": r"ln_\1",
    r"^mlp\.fc1": "mlp.c_fc",
    r"^mlp\.fc2": "mlp.c_proj",
    r"^(?:self_attn\.out_proj|attn\.proj)": "attn.out_proj",
    r"^attn\.qkv\.": "attn.in_proj_",
}


def _clip_blocks(weights: Mapping[str, Tensor], tower: str) -> dict[str, Tensor]:
    """The blocks of CLIP's "visual" or "text" tower, under the keys of a `Transformer`."""
    blocks = {}
    for key, value in weights.items():
        if match := re.search(_TOWERS[tower] + r"\.(\d+)\.(.+)", key):
            number, name = match.groups()
            if name.startswith("self_attn.q_proj."):
                value = torch.cat([weights[key.replace("q_proj", f"{p}_proj")] for p in "qkv"])
                name = name.replace("self_attn.q_proj.", "attn.in_proj_")
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            if not name.startswith(("self_attn.k_proj.", "self_attn.v_proj.")):
                blocks[f"resblocks.{number}.{name}"] = value
    return blocks


def load_clip_blocks(model: Transformer, tower: str, path: str | None) -> None:
    """Load a tower strictly from a state dict or safetensors file, or else ViT-B/32 from timm."""
    flag = "--which_transformer"
    if path:
        weights = checkpoint.weights_in(checkpoint.load(path))
    elif tower == "text":
        raise UserError(f"{flag} openai_clip_text needs --openai_clip_model_path")
    else:
        try:
            clip = create_timm_model("vit_base_patch32_clip_224.openai", True, flag)
        except UserError as error:
            remedy = f"Give --openai_clip_model_path FILE, or {flag} scratch."
            raise UserError(f"{error}\n{remedy}") from error
        weights = clip.state_dict()
    blocks = _clip_blocks(weights, tower)
    source = f"the {tower} tower of {Path(path) if path else 'CLIP'} (see --dim and --depth)"
    checkpoint.load_weights(model, blocks, source)
