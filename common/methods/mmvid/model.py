"""What the script's model is made of: CLIP's blocks (arXiv:2103.00020) with a key-value cache,
embeddings and heads, saved weights, and the frozen VQGANs, text model and backbone."""

import functools
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, distributed, log
from common.errors import UserError, refuse_if, some
from common.methods.mmvid import published, text
from common.methods.mmvid.text import PACKED, PAD, LanguageModel, Tokenizer
from common.methods.mmvid.vqgan import VQGAN, below, load_vqgan, vqgan_from_weights

Cache = dict[nn.Module, Tensor]  # each block's keys and values of the slots so far
_ALL = slice(None)
_K = 1.702  # of QuickGELU
_FROZEN = ("vae.", "cvae.")
LANGUAGE_MODEL_FILE = "language_model-{}.pt"  # in a run folder, with the model's fingerprint


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.attn: Any = nn.Module()  # with the keys of nn.MultiheadAttention, which has no cache
        self.attn.in_proj_weight = nn.Parameter(torch.randn(3 * width, width) * width**-0.5)
        self.attn.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.attn.out_proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp: Any = nn.ModuleDict({"c_fc": widen, "c_proj": narrow})
        nn.init.normal_(widen.weight, std=(2 * width) ** -0.5)
        for output in (self.attn.out_proj, narrow):
            nn.init.normal_(output.weight, std=(2 * depth * width) ** -0.5)

    def forward(self, x: Tensor, mask: Tensor | str, rows: slice, cache: Cache | None) -> Tensor:
        projected = F.linear(self.ln_1(x), self.attn.in_proj_weight, self.attn.in_proj_bias)
        projected = projected.unflatten(-1, (3, self.heads, -1))  # [B, slots, 3, heads, width]
        qkv = projected.permute(2, 0, 3, 1, 4)  # [3, B, heads, slots, width]
        q, k, v = qkv
        if cache is not None:
            k, v = cache[self] = torch.cat([cache[self], qkv[1:]], 3) if self in cache else qkv[1:]
        if isinstance(mask, Tensor):
            mixed = F.scaled_dot_product_attention(q[:, :, rows], k, v, mask[rows])
        else:  # a single new slot sees all that is in the cache
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)[:, :, rows]
        x = x[:, rows] + self.attn.out_proj(mixed.transpose(1, 2).flatten(2))

        # QuickGELU is h * sigmoid(k * h), or silu(k * h) / k. The vectors around it take the k.
        norm, widen, narrow = self.ln_2, self.mlp["c_fc"], self.mlp["c_proj"]
        normed = F.layer_norm(x, x.shape[-1:], _K * norm.weight, _K * norm.bias)
        hidden = F.silu(F.linear(normed, widen.weight, _K * widen.bias))
        return x.add(F.linear(hidden, narrow.weight, _K * narrow.bias), alpha=1 / _K)


class Transformer(nn.Module):
    """Pre-norm blocks with QuickGELU, and no norm before or after them."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.resblocks = nn.ModuleList(_Block(width, heads, depth) for _ in range(depth))

    def forward(
        self, x: Tensor, mask: Tensor | str, rows: slice = _ALL, cache: Cache | None = None
    ) -> Tensor:
        """[B, slots, width] -> the outputs at `rows`, which are all that the last block computes.

        `mask` is "causal", or true where a row may see a column. A `cache` starts empty, and
        every call but its first brings one slot.
        """
        for block in self.resblocks:
            x = block(x, mask, rows if block is self.resblocks[-1] else _ALL, cache)
        return x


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


def table(rows: int, args: Namespace) -> nn.Embedding:
    """An embedding table [rows, --dim], drawn with a standard deviation of --table_std."""
    return nn.Embedding.from_pretrained(args.table_std * torch.randn(rows, args.dim), freeze=False)


def head(outputs: int, args: Namespace) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, outputs))


def text_projection(inputs: int, bottleneck: int | None, outputs: int) -> nn.Module:
    """From a language model's feature to the transformer's width."""
    if not bottleneck:
        return nn.Linear(inputs, outputs)
    narrowing = nn.LayerNorm(inputs), nn.Linear(inputs, bottleneck), nn.LayerNorm(bottleneck)
    return nn.Sequential(*narrowing, nn.Linear(bottleneck, outputs), nn.LayerNorm(outputs))


def number_gaps(ids: Tensor, first: int) -> Tensor:
    """Give each slot of [B, slots] a padding id of its own: PAD at slot p becomes `first` + p."""
    return ids.where(ids != PAD, first + torch.arange(ids.shape[1], device=ids.device))


class FrozenBackbone(nn.Module):
    """Takes images [B, 3, S, S] from 0 to 1, and scales them to about `side`. All ranks make it."""

    is_rebuilt = True  # so checkpoints do not hold it

    def __init__(self, source: str, flag: str, side: int, is_older: bool = False) -> None:
        super().__init__()
        self.side = backbones.nearest_size(source, flag, side)
        options: dict[str, Any] = {"img_size": self.side, "num_classes": 0}
        self.net, spec = backbones.load_backbone(source, True, flag, is_older, **options)
        self.mean = nn.Buffer(torch.tensor(spec["mean"])[:, None, None])
        self.std = nn.Buffer(torch.tensor(spec["std"])[:, None, None])
        self.requires_grad_(False).eval().to(distributed.device())

    def _inputs(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, self.side, mode="bilinear", antialias=True)
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        """The pooled features [B, width]."""
        return self.net(self._inputs(images))

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's output [B, width, ...]. A model that does not tell them gives its last."""
        inputs = self._inputs(images)
        if hasattr(self.net, "forward_intermediates"):
            return self.net.forward_intermediates(inputs, intermediates_only=True)
        last = self.net.forward_features(inputs)
        return [last.mT if last.ndim == 3 else last]


class SavedModel:
    """The weights in a run's best.pt, a file of ours or a published dalle.pt."""

    def __init__(self, path: str | Path) -> None:
        self.path = checkpoint.find(path, best=True)
        saved = checkpoint.load(self.path)
        is_ours = "format" in saved and "model" in saved
        refuse_if(not is_ours and "weights" not in saved, f"{path} holds no MMVID model")
        tensors = saved["model"] if is_ours else published.our_keys(saved["weights"])
        self.weights = {name: x for name, x in tensors.items() if not name.startswith(PACKED)}
        self.packed = {name: x for name, x in tensors.items() if name.startswith(PACKED)}
        self.about: dict[str, Any] = saved.get("about", {})
        self.language_model: str = saved.get("args", {}).get("fixed_language_model") or ""
        self.has_transformer = "image_emb.weight" in self.weights

    def load_into(self, model: nn.Module, may_add: bool = False) -> None:
        """Load the trained weights strictly. The model keeps the VQGANs that it was built with,
        and for fine-tuning what it `may_add` outside its blocks, such as a control's tables."""
        own = model.state_dict()
        trained = {name: x for name, x in self.weights.items() if not name.startswith(_FROZEN)}
        kept = [name for name in own if name.startswith(_FROZEN)]
        lacking = sorted(own.keys() - {*trained, *kept}) if may_add else []
        if added := [name for name in lacking if not name.startswith("transformer.")]:
            log.info(f"the model starts with fresh weights in {some(added)}")
        checkpoint.load_weights(model, trained | {x: own[x] for x in kept + added}, self.path)


class FrozenModels:
    """The video's VQGAN `vae`, the controls' `cvae`, and the tokeniser or language model `text`.

    They come from `saved` and from the flags. `vae` is None if it is yet to be trained. A new
    vocabulary is learned from `captions`. `about` goes into checkpoints and exports.
    """

    def __init__(
        self, args: Namespace, saved: SavedModel | None, captions: Sequence[str] = ()
    ) -> None:
        if saved and not saved.has_transformer:
            raise UserError(f"{saved.path} holds only a VQGAN: train on it with --vae_path")
        starts_a_run = args.mode == "train" and not args.resume_from
        self.vae, self.cvae = (_vqgan(name, args, saved, starts_a_run) for name in ("vae", "cvae"))

        codes = self.vae.codes if self.vae else args.n_embed
        stride = self.vae.stride if self.vae else 2 ** (len(args.ch_mult) - 1)
        if self.cvae and (self.cvae.codes, self.cvae.stride) != (codes, stride):
            raise UserError(f"--cvae_path needs the video's {codes} codes and stride of {stride}")
        self.grid: int = args.image_size // stride  # a frame has grid x grid tokens
        if args.vc_mode and not args.vc_mode.endswith(f"_{self.grid}x{self.grid}"):
            raise UserError(f"--vc_mode: a frame has {self.grid} x {self.grid} tokens here")

        if args.fixed_language_model:
            self.text: Any = _language_model(args, saved, starts_a_run)
            self.about: dict[str, Any] = {"merges": None, "language_model": self.text.fingerprint}
        else:
            self.text = Tokenizer(_merges(args, saved, captions))
            self.about = {"merges": self.text.merges}
        text.warn_of_long_captions(captions, self.text, args.text_seq_len)

    def store_language_model(self, folder: Path) -> None:
        """Once for the run, since it may be far larger than a checkpoint."""
        path = folder / LANGUAGE_MODEL_FILE.format(self.text.fingerprint)
        if isinstance(self.text, LanguageModel) and distributed.is_main() and not path.exists():
            checkpoint.save(path, self.text.pack())


def _vqgan(name: str, args: Namespace, saved: Any, starts_a_run: bool) -> VQGAN | None:
    weights = below(f"{name}.", saved.weights) if saved else {}
    if starts_a_run and (path := vars(args)[f"{name}_path"]):
        if weights:
            log.info(f"--{name}_path replaces the VQGAN in {saved.path}")
        return load_vqgan(path, args.image_size)
    return vqgan_from_weights(weights, saved.path) if weights else None


def _language_model(args: Namespace, saved: SavedModel | None, starts_a_run: bool) -> LanguageModel:
    """The copy in `saved` or in its run folder, unless the command line names another model."""
    name = args.fixed_language_model
    if not saved:
        return LanguageModel(name)
    is_other = os.path.isdir(name) or Path(name).name != Path(saved.language_model).name
    is_replaced = is_other and "fixed_language_model" in args.given
    fingerprint = saved.about.get("language_model")
    pattern = LANGUAGE_MODEL_FILE.format(fingerprint or "*")
    copy = next(checkpoint.run_folder(saved.path).glob(pattern), None)
    packed = {} if is_replaced else saved.packed or (checkpoint.load(copy) if copy else {})
    model = LanguageModel(name, packed)
    if fingerprint not in (None, model.fingerprint) and not (starts_a_run and is_replaced):
        raise UserError(f"--fixed_language_model: {saved.path} was trained with other weights")
    return model


def _merges(args: Namespace, saved: SavedModel | None, captions: Sequence[str]) -> list[str]:
    stored = saved.about.get("merges") if saved else None
    if stored is not None:
        is_named = "bpe_path" in args.given and args.bpe_path and os.path.exists(args.bpe_path)
        is_other = is_named and text.read_merges(args.bpe_path) != stored
        refuse_if(is_other, "--bpe_path: the model was trained with another vocabulary")
        return stored
    if args.bpe_path:
        return text.read_merges(args.bpe_path)
    refuse_if(saved, "the model holds no vocabulary: give CLIP's merge file as --bpe_path")
    null = [text.EMPTY_PROMPT] if args.caption_dropout else []
    return text.learn_merges([*captions, *null], args.bpe_merges)
