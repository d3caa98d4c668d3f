"""MMVID: a VQGAN and a masked transformer that make a video from a prompt and control images.

    bash launch.sh train_mmvid.py                              # the demo: four minutes on a CPU
    bash launch.sh train_mmvid.py --image_text_folder clips/   # a.txt describes a.mp4
    bash launch.sh train_mmvid.py --mode train_vae --image_text_folder clips/
    bash launch.sh train_mmvid.py --image_text_folder clips/ --captions clips.csv --vae_path RUN
    bash launch.sh train_mmvid.py --mode predict --checkpoint RUN --input "a prompt" --output out/

Han et al., "Show Me What and Tell Me How", arXiv:2203.02573. The manual is docs/mmvid.md.
"""

import argparse
import copy
import functools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.cli import Parser, note_idle
from common.data.files import output_file
from common.data.tables import write_csv
from common.errors import Stopped, UserError, refuse_if
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader, as_batch, examples
from common.methods.mmvid import controls as control_images
from common.methods.mmvid import published, vqgan_training
from common.methods.mmvid import sampling as token_sampling
from common.methods.mmvid.caption_files import read_prompts
from common.methods.mmvid.controls import Control, random_cells, shift_colour, visible_cells, warp
from common.methods.mmvid.data import (
    Captioned,
    add_data_flags,
    read_training_data,
    read_validation_data,
    resolve_data_flags,
)
from common.methods.mmvid.demo import judge
from common.methods.mmvid.footage import Crop, Footage, Frames, random_crop, write_clip
from common.methods.mmvid.frozen import Parts, Saved
from common.methods.mmvid.model import AxialPositions, Transformer, load_clip_blocks
from common.methods.mmvid.optim import Rate, add_optimizer_flags, new_optimizer
from common.methods.mmvid.report import tinted
from common.methods.mmvid.sampling import draw_tokens, gumbel, pass_schedule, remask_counts
from common.methods.mmvid.text import PAD, LanguageModel, Tokenizer
from common.methods.mmvid.token_cache import TokenCache
from common.methods.mmvid.vqgan import VQGAN, load_vqgan
from common.methods.mmvid.vqgan_training import CodeUsage, PatchGAN, adaptive_weight, evaluate_vqgan
from common.optim import count_parameters, set_lr, shard, trainable_parameters
from common.precision import evaluating, full_precision
from common.report import Picture, animation
from common.resume import prepare_run, stored_args
from common.run import Run, print_metrics
from common.sampler import seed_everything
from common.sync_bn import convert_sync_bn

# ---------------------------------------------------------------------------------------- flags

TINY = {
    "image_size": 32,
    "num_targets": 4,
    "frame_step": 1,
    "vae_iters": 1600,
    "vae_batch_size": 8,
    "vae_learning_rate": 1e-3,
    "ch": 16,
    "ch_mult": [1, 1, 2, 2],
    "num_res_blocks": 1,
    "attn_resolutions": [],
    "z_channels": 8,
    "embed_dim": 8,
    "n_embed": 128,
    "norm_groups": 4,
    "pixel_loss": "l2",
    "disc_weight": 0.0,
    "disc_width": 16,
    "disc_activation": "silu",  # a kink magnifies rounding, so that world sizes drift apart
    "which_transformer": "scratch",
    "dim": 64,
    "depth": 2,
    "heads": 4,
    "table_std": 0.1,
    "text_seq_len": 6,
    "iters": 1400,
    "batch_size": 16,
    "learning_rate": 3e-3,
    "lr_scheduler": "warmupdecaylr",
    "lr_scheduler_warmup": 100,
    "mask_predict_steps": [0],
    "eval_num": 256,
    "eval_every": 700,
    "log_every": 50,
    "workers": 0,
}
# A run that starts from --dalle_path takes these from it, unless they are given.
ARCHITECTURE = ["ar", "dim", "depth", "heads", "image_size", "num_targets", "text_seq_len"]
ARCHITECTURE += ["fixed_language_model", "text_emb_bottleneck", "controls", "insert_sep"]
ARCHITECTURE += ["use_separate_visual_emb"]
TERMS = ["msm", "rel", "vid", "dis"]


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(
        __doc__,
        method="mmvid",
        presets={"tiny": TINY},
        data_flags=["image_text_folder", "captions"],
        modes=["train", "train_vae", "eval", "predict", "export"],
        train_modes=["train", "train_vae"],
        length="iters",
        checkpoint_flags=["checkpoint", "dalle_path"],
    )
    parser.set_defaults(iters=200_000, batch_size=48, seed=42, workers=16)
    parser.set_defaults(log_every=200, eval_every=5000, save_every=5000)
    add_data_flags(parser)
    vqgan_training.add_vqgan_flags(parser)
    whole, count, amount = flags.positive_int, flags.non_negative_int, flags.non_negative_float

    add = parser.group("starting points", modes=["train"])
    add("--vae_path", None, "a VQGAN, ours or taming's; else one is trained", type=flags.path)
    towers = ["openai_clip_visual", "openai_clip_text", "scratch"]
    add("--which_transformer", towers[0], "where the blocks' weights come from", choices=towers)
    add("--openai_clip_model_path", None, "CLIP's weights; else timm's ViT-B/32", type=flags.path)
    add("--table_std", 1.0, "first deviation of the embeddings", type=flags.positive_float)
    add("--bpe_merges", 8000, "most merges to learn from the captions", type=count)
    add("--start_iter", 0, "steps that --dalle_path has done", type=count)
    model_modes = ["train", "eval", "predict", "export"]
    add = parser.group("starting points", modes=model_modes)
    add("--dalle_path", None, "a whole model, ours or a published dalle.pt", type=flags.path)
    add("--bpe_path", None, "CLIP's merge file; else merges are learned", type=flags.path)

    add = parser.group("model", modes=model_modes)
    add("--ar", False, "the autoregressive variant", type=flags.boolean)
    add("--dim", 768, "width; CLIP's text tower has 512", type=whole)
    add("--depth", 12, "blocks", type=whole)
    add("--heads", None, "by default, one for each 64 of the width", type=whole)
    add("--text_seq_len", 50, "tokens that a caption is cut to", type=whole)
    add("--fixed_language_model", None, "a frozen Hugging Face encoder, in place of BPE")
    add("--text_emb_bottleneck", None, "narrow its feature to this width", type=whole)

    control_images.add_control_flags(parser)

    add = parser.group("losses", modes=["train", "eval"])
    add("--beta_msm", 7.0, "weight of filling in masked tokens", type=amount)
    add("--beta_rel", 0.5, "of judging whether prefix and video match", type=amount)
    add("--beta_vid", 0.5, "of judging whether the video is coherent", type=amount)
    add("--beta_dis", 0.0, "of resembling its own clip more than others", type=amount)
    add("--loss_img_weight", 7.0, "with --ar, of the video against the prefix", type=amount)
    add("--msm_strategy_prob", "7,1,1,1", "odds: random, all, box, outside", type=numbers(4))
    add("--msm_bernoulli_prob", "0.2,0.2", "range of the share that random keeps", type=numbers(2))
    add("--pc_prob", 0.0, "chance that whole frames are revealed", type=flags.share)
    add("--vid_strategy_prob", "1,1,1,1", "odds: swap, shuffle, colour, affine", type=numbers(4))
    add("--rel_no_fully_masked", True, "REL and VID skip all-masked clips", type=flags.boolean)
    add("--negvc", False, "REL's negatives come from the loader", type=flags.boolean)

    add = parser.group("training", modes=["train", "train_vae"])
    add("--learning_rate", 1e-4, "the peak rate", type=flags.positive_float)
    add_optimizer_flags(parser)
    flags.add_grad_checkpointing(parser)
    add = parser.group("machine", kind="machine", modes=["train", "train_vae"])
    add("--token_cache", True, "encode each frame once, and keep its tokens", type=flags.boolean)

    add = parser.group("sampling", kind="free")
    add("--eval_num", 2048, "most validation clips (VQGAN: frames) to score", type=whole)
    add("--n_per_sample", 4, "clips for each prompt", type=whole)
    token_sampling.add_sampling_flags(parser)
    add = parser.group("sample page", kind="free", modes=["train"])
    add("--n_sample", 4, "validation clips on it", type=count)
    add("--mask_predict_steps", [10, 20, 30], "passes to show; 0 is --mp_T", type=count, nargs="+")
    add("--mask_predict_steps1", 0, "passes with other or no controls", type=count)
    add("--debug", False, "also show every pass, with masked cells in red", type=flags.boolean)
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--control", [], "control images for every prompt", type=flags.path, nargs="+")
    add("--fps", 4.0, "frames a second in the files", type=flags.positive_float)

    published.add_spellings(parser)
    args = parser.resolve(argv)

    published.apply_spellings(args)
    if args.resume in (None, "0"):  # or else the run has stored what follows
        if args.mode == "train_vae":
            for name in {"iters", "batch_size", "learning_rate"} - args.given:
                setattr(args, name, getattr(args, f"vae_{name}"))
            args.vae_path = args.dalle_path = None
        if args.dalle_path and not args.checkpoint:
            parser.inherit(args, args.dalle_path, ARCHITECTURE)
        published.take_architecture(args)
    resolve_data_flags(args)
    control_images.resolve_control_flags(args)
    check_flags(args)
    note_idle_flags(args)
    return args


def numbers(count: int) -> Callable[[str], str]:
    """The type of a flag like 7,1,1,1. It stays text; `floats` reads it."""

    def convert(text: str) -> str:
        if len([flags.non_negative_float(part) for part in text.split(",")]) != count:
            raise argparse.ArgumentTypeError(f"expected {count} numbers with commas between them")
        return text

    return convert


def floats(text: str) -> np.ndarray:
    return np.array(text.split(","), float)


def check_flags(args: Namespace) -> None:
    terms, (low, high) = loss_weights(args), floats(args.msm_bernoulli_prob)
    refuse_if(not terms, "--beta_msm or another loss weight must be above 0")
    refuse_if(not low <= high <= 1, "--msm_bernoulli_prob needs LOW,HIGH with LOW <= HIGH <= 1")
    for name in ("msm_strategy_prob", "vid_strategy_prob"):
        refuse_if(not floats(getattr(args, name)).any(), f"--{name} cannot be all 0")
    for name in "beta_dis pc_prob insert_sep use_separate_visual_emb debug".split():
        refuse_if(args.ar and getattr(args, name), f"--{name} does not apply to --ar")
    refuse_if(args.negvc and "rel" not in terms, "--negvc needs --beta_rel, captions and no --ar")
    if args.mp_B > 1 or args.pnag_dynamic:
        refuse_if(not {"rel", "vid"} & {*terms}, "--mp_B and --pnag_dynamic need REL or VID")
    if args.mode == "train" and args.batch_size == 1:
        refuse_if("rel" in terms and not args.negvc, "--batch_size 1 needs --negvc for REL")
        swaps = "vid" in terms and floats(args.vid_strategy_prob)[0]
        refuse_if(swaps, "--batch_size 1 has no clip to swap: pass --vid_strategy_prob 0,1,1,1")
    refuse_if(args.dim % head_count(args), f"--heads {head_count(args)} must divide --dim")
    if args.fixed_language_model:
        refuse_if(args.bpe_path, "give --bpe_path or --fixed_language_model, not both")
    else:
        refuse_if(args.text_emb_bottleneck, "--text_emb_bottleneck needs --fixed_language_model")
    if args.which_transformer == "scratch":
        refuse_if(args.openai_clip_model_path, "--openai_clip_model_path needs --which_transformer")
    refuse_if(args.start_iter and not args.dalle_path, "--start_iter needs --dalle_path")
    refuse_if(args.start_iter >= args.iters, "--start_iter must be below --iters")
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")


def note_idle_flags(args: Namespace) -> None:
    schedule = args.lr_scheduler
    for names, reason, applies in [
        ("beta_* *_prob rel_no_* mp_* mask_predict_*", "with --ar", args.ar),
        ("loss_img_weight", "without --ar", not args.ar),
        ("vid_strategy_prob", "without the VID loss", "vid" not in loss_weights(args)),
        ("dropout_vc", "with --fullvc or without controls", args.fullvc or not args.controls),
        ("lr_scheduler*", "with --no_lr_decay", args.no_lr_decay),
        ("lr_scheduler_warmup", f"with {schedule}", "warmup" not in schedule),
        ("lr_scheduler_step_size", f"with {schedule}", not schedule.startswith(("step", "cos"))),
        ("disc_start disc_width disc_activation", "with --disc_weight 0", not args.disc_weight),
        ("bpe_merges", "with a given vocabulary", args.bpe_path or args.fixed_language_model),
        (vqgan_training.FLAG_NAMES, "with a given VQGAN", args.vae_path or args.dalle_path),
        ("which_tr* openai_clip* table_std bpe_merges", "with --dalle_path", args.dalle_path),
    ]:
        if applies:
            note_idle(args, names, reason)


def head_count(args: Namespace) -> int:
    return args.heads or max(1, args.dim // 64)


def loss_weights(args: Namespace) -> dict[str, float]:
    """The terms that are in use. With --ar, "msm" is the cross-entropy of the video's tokens."""
    if args.ar:
        shares = {"text": not args.fixed_language_model, "control": 1, "msm": args.loss_img_weight}
        return {name: share / sum(shares.values()) for name, share in shares.items() if share}
    rel = args.beta_rel if args.controls or not args.video_only else 0  # all prefixes are equal
    vid = args.beta_vid if args.num_targets > 1 else 0
    weights = {"msm": args.beta_msm, "rel": rel, "vid": vid, "dis": args.beta_dis}
    return {name: weight for name, weight in weights.items() if weight}


# -------------------------------------------------------------------------------------- samples


def choose(options: Sequence[str], odds: str, rng: np.random.Generator) -> str:
    limits = floats(odds).cumsum()
    return options[np.searchsorted(limits, rng.random() * limits[-1], "right")]


def draw_mask(grid: int, args: Namespace, rng: np.random.Generator) -> dict[str, Any]:
    """Which of the target's tokens MSM masks."""
    strategy = choose(["random", "all", "box", "outside"], args.msm_strategy_prob, rng)
    masked = np.ones((args.num_targets, grid, grid), bool)
    if strategy == "random":
        masked[:] = rng.random(masked.shape) >= rng.uniform(*floats(args.msm_bernoulli_prob))
    elif strategy != "all":
        masked[:] = random_cells(grid, 0.2, 0.8, rng) == (strategy == "box")
    if args.num_targets > 1 and rng.random() < args.pc_prob:
        revealed = rng.integers(1, args.num_targets // 2 + 1)
        masked[rng.permutation(args.num_targets)[:revealed]] = False
    return {"masked": masked.flatten(), "informative": strategy != "all"}


class Samples:
    """Clips with their prefix, mask and negatives. Frames are pixels until `cache_tokens`."""

    def __init__(self, videos: Captioned, parts: Parts, args: Namespace, training: bool) -> None:
        self.videos, self.text, self.grid = videos, parts.text, parts.grid
        self.args, self.training = args, training
        self.controls = [Control(source) for source in args.controls]
        self.least_share = args.random_resize_crop_lower_ratio if training else 1
        self.targets: Footage | TokenCache = videos.footage[""]
        self.sources: dict[str, Footage | TokenCache] = dict(videos.footage)
        visible_cells(self.grid, args, np.random.default_rng(0), training)  # does --vc_mode fit?
        if training and args.negvc and len(videos.topics) < 2:
            raise UserError("--negvc needs videos with at least two different captions")

    def cache_tokens(self, model: "VideoModel") -> None:
        footage = self.videos.footage
        self.targets = TokenCache(footage[""], model.vae, self.args)
        if not self.args.visual_aug_mode:  # which needs pixels
            for folder in sorted({control.folder for control in self.controls}):
                self.sources[folder] = TokenCache(footage[folder], model.control_vae, self.args)

    def __len__(self) -> int:
        return len(self.videos) if self.training else min(len(self.videos), self.args.eval_num)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, index = self.args, index * len(self.videos) // len(self)
        frames, crop = self.draw_clip(index, rng)
        sample = self.prefix(index, frames, crop, rng)
        sample["target"] = self.targets.read(index, frames[: args.num_targets], crop)
        if not args.ar:
            sample |= draw_mask(self.grid, args, rng)
        if "vid" in loss_weights(args):
            sample |= self.corruption(index, frames, crop, rng)
        if args.negvc and self.training:
            other = self.videos.unlike(index, rng)
            negative = self.prefix(other, *self.draw_clip(other, rng), rng)
            sample |= {f"negative_{name}": value for name, value in negative.items()}
        return sample

    def draw_clip(self, index: int, rng: np.random.Generator) -> tuple[range, Crop]:
        span = (self.args.frame_num - 1) * self.args.frame_step + 1
        starts = self.videos.footage[""].lengths[index] - span + 1
        start = 0 if self.args.deterministic else int(rng.integers(starts))
        return range(start, start + span, self.args.frame_step), random_crop(self.least_share, rng)

    def prefix(self, index: int, frames: range, crop: Crop, rng: np.random.Generator) -> Batch:
        args, videos = self.args, self.videos
        caption = videos.caption(index, rng, args, self.training)
        text = {"caption": caption, "text": np.array(self.text.row(caption, args.text_seq_len))}
        if not self.controls:
            return text
        images = []
        for control in self.controls:
            source = self.sources[control.folder]
            if control.position is not None:
                images.append(source.read(index, [frames[control.position]], crop))
                continue
            owner = videos.sibling(index, rng) if rng.random() < control.sibling_chance else index
            choices = 1 if args.deterministic else videos.footage[control.folder].lengths[owner]
            frame = int(rng.integers(choices))
            images.append(source.read(owner, [frame], random_crop(self.least_share, rng)))
        controls = torch.cat(images)
        if self.training and args.visual_aug_mode and rng.random() < 0.9:
            controls[1:] = shift_colour(controls[1:], rng)
        visible = visible_cells(self.grid, args, rng, self.training)
        return text | {"controls": controls, "visible": visible}

    def corruption(self, index: int, frames: range, crop: Crop, rng: np.random.Generator) -> Batch:
        """VID's negative, as an `order` of frames: T is another clip's and T + 1 is `altered`."""
        count, size = self.args.num_targets, self.args.image_size
        kind = choose(["swap", "shuffle", "colour", "affine"], self.args.vid_strategy_prob, rng)
        order, at = np.arange(count), rng.integers(count)
        altered = torch.zeros(3, size, size, dtype=torch.uint8)
        if kind == "swap":
            order[at] = count
        elif kind == "shuffle":
            while (order == np.arange(count)).all():
                rng.shuffle(order)
        else:
            order[at] = count + 1
            frame = self.videos.footage[""].read(index, [frames[at]], crop)[0]
            if kind == "colour":
                altered = shift_colour(frame, rng)
            else:
                angle, (x, y) = math.radians(rng.uniform(-30, 30)), rng.uniform(-0.1, 0.1, 2)
                altered = warp(frame, angle, x, y, rng.uniform(0.9, 1.1)).round().byte()
        donor = rng.integers([2**31, count])  # which other clip of the batch, and which frame
        return {"corruption": kind, "order": order, "altered": altered, "donor": donor}


def as_tokens(frames: Tensor, vqgan: VQGAN) -> Tensor:
    return vqgan.encode(frames) if frames.dtype == torch.uint8 else frames


def prefix_ids(batch: Batch, model: "VideoModel", which: str = "") -> Tensor:
    """[B, L + V * n]: the caption's ids, then the controls' tokens. What is absent is PAD."""
    if f"{which}controls" not in batch:
        return batch[f"{which}text"]
    controls = as_tokens(batch[f"{which}controls"], model.control_vae).flatten(1)
    return torch.cat([batch[f"{which}text"], controls.where(batch[f"{which}visible"], PAD)], 1)


def prepare(batch: Batch, model: "VideoModel", training: bool) -> dict[str, Tensor]:
    """A batch as tokens, with its negatives. In training these come from the batch of all ranks."""
    gather = distributed.all_cat if training else torch.clone
    prefix, target = prefix_ids(batch, model), as_tokens(batch["target"], model.vae)
    x = {"prefix": prefix, "target": target.flatten(1)}
    if "masked" not in batch:
        return x | {"masked": torch.ones_like(x["target"], dtype=torch.bool)}
    targets, size = gather(target), len(target)
    rows = torch.arange(size, device=target.device) + (distributed.rank() * size if training else 0)
    x |= {"masked": batch["masked"], "informative": batch["informative"]}
    x |= {"all_targets": targets.flatten(1), "rows": rows}
    if "negative_text" in batch:
        x["wrong_prefix"] = prefix_ids(batch, model, "negative_")
    elif "rel" in model.terms:
        x["wrong_prefix"] = gather(prefix)[(rows + len(targets) // 2) % len(targets)]
    if "order" in batch:
        distance = 1 + batch["donor"][:, 0] % max(1, len(targets) - 1)
        swapped = targets[(rows + distance) % len(targets), batch["donor"][:, 1]]
        altered = torch.zeros_like(swapped)
        if new := [i for i, kind in enumerate(batch["corruption"]) if kind in ("colour", "affine")]:
            at = torch.tensor(new).to(target.device, non_blocking=True)  # a list index would wait
            altered[at] = model.vae.encode(batch["altered"][at])
        pool = torch.cat([target, swapped[:, None], altered[:, None]], 1)
        x["wrong_target"] = pool.take_along_dim(batch["order"][..., None], 1).flatten(1)
    return x


# ---------------------------------------------------------------------------------------- model


def table(rows: int, args: Namespace) -> nn.Embedding:
    return nn.Embedding.from_pretrained(args.table_std * torch.randn(rows, args.dim), freeze=False)


def head(outputs: int, args: Namespace) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, outputs))


def number_gaps(ids: Tensor, first: int) -> Tensor:
    """PAD at slot p becomes id `first` + p."""
    return ids.where(ids != PAD, first + torch.arange(ids.shape[1], device=ids.device))


class VideoModel(nn.Module):
    """What both variants have: frozen VQGANs, the caption's embedding, positions and blocks."""

    def __init__(self, args: Namespace, parts: Parts, blocks: Transformer) -> None:
        super().__init__()
        assert parts.vae
        text, grid = parts.text, parts.grid
        self.text, self.vae, self.cvae, self.transformer = text, parts.vae, parts.cvae, blocks
        self.terms, self.codes, self.grid = loss_weights(args), self.vae.codes, grid
        self.text_slots = args.text_seq_len
        self.target_slots = args.num_targets * grid**2
        self.visuals = max(len(args.controls), args.ar)
        time = [] if args.ar and args.num_targets == 1 else [args.num_targets]
        self.target_pos_emb = AxialPositions([*time, grid, grid], args.dim, args.table_std)
        self.visual_pos_emb = nn.ModuleList(
            AxialPositions([grid, grid], args.dim, args.table_std) for _ in range(self.visuals)
        )
        self.text_feature_mapping: nn.Module
        if isinstance(text, Tokenizer):
            self.text_emb = table(text.size + args.text_seq_len, args)
            self.text_pos_emb = table(args.text_seq_len + args.ar, args)
        elif narrow := args.text_emb_bottleneck:
            self.text_feature_mapping = nn.Sequential(
                *(nn.LayerNorm(text.width), nn.Linear(text.width, narrow), nn.LayerNorm(narrow)),
                *(nn.Linear(narrow, args.dim), nn.LayerNorm(args.dim)),
            )
        else:
            self.text_feature_mapping = nn.Linear(text.width, args.dim)

    @property
    def control_vae(self) -> VQGAN:
        return self.cvae or self.vae

    def embed_text(self, prefix: Tensor, start_token: bool = False) -> Tensor:
        """[B, L, dim] from BPE ids, or [B, 1, dim] from a language model."""
        ids = prefix[:, : self.text_slots]
        if isinstance(self.text, LanguageModel):
            return self.text_feature_mapping(self.text.embed(ids))[:, None].float()
        ids = F.pad(number_gaps(ids, self.text.size), (int(start_token), 0))
        return self.text_emb(ids) + self.text_pos_emb.weight

    def control_ids(self, prefix: Tensor) -> Tensor:
        ids = prefix[:, self.text_slots :]
        return F.pad(ids, (0, self.visuals * self.grid**2 - ids.shape[1]), value=PAD)


class MaskedModel(VideoModel):
    """Reads [REL] caption controls [ST1] [VID] target. Ids K and K + 1 are [MASK] and [SEP]."""

    allowed: Tensor

    def __init__(self, args: Namespace, parts: Parts, blocks: Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.insert_sep = args.insert_sep
        self.special_emb, self.special_pos_emb = table(5, args), table(5, args)
        self.image_emb = table(self.codes + 2, args)
        self.visual_emb = table(self.codes + 2, args) if args.use_separate_visual_emb else None
        # DDP fails on a parameter that gets no gradient.
        self.to_logits = head(self.codes, args).requires_grad_(bool({"msm", "dis"} & {*self.terms}))
        self.to_logits_rel = head(1, args).requires_grad_("rel" in self.terms)
        self.to_logits_vid = head(1, args).requires_grad_("vid" in self.terms)

        text_slots = 1 if args.fixed_language_model else args.text_seq_len
        self.vid_slot = 2 + text_slots + self.visuals * (self.grid**2 + args.insert_sep)
        slots = self.vid_slot + 1 + self.target_slots
        allowed = torch.ones(slots, slots, dtype=torch.bool)
        for row in (self.vid_slot - 1, self.vid_slot):
            allowed[row, :row] = False
        self.register_buffer("allowed", allowed, persistent=False)

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        special = self.special_emb.weight + self.special_pos_emb.weight
        special = special.expand(len(prefix), -1, -1)
        parts = [special[:, :1], self.embed_text(prefix)]
        tokens = self.visual_emb or self.image_emb
        controls = self.control_ids(prefix).unflatten(1, (self.visuals, self.grid**2)).unbind(1)
        for ids, positions in zip(controls, self.visual_pos_emb, strict=True):
            parts.append(tokens(ids.where(ids != PAD, self.codes)) + positions())
            if self.insert_sep:
                parts.append(tokens.weight[-1].expand(len(prefix), 1, -1))
        return torch.cat([*parts, special[:, 1:3]], 1)

    def read(self, prefix: Tensor, target: Tensor, masked: Tensor, rows: slice) -> Tensor:
        """The last states at `rows`, for an embedded prefix and the target's tokens."""
        video = self.image_emb(target.masked_fill(masked, self.codes)) + self.target_pos_emb()
        return self.transformer(torch.cat([prefix, video], 1), self.allowed, rows)

    def fill(self, prefix: Tensor, target: Tensor, masked: Tensor) -> dict[str, Tensor]:
        states = self.read(prefix, target, masked, slice(None))
        return {
            "msm": self.to_logits(states[:, self.vid_slot + 1 :]),
            "rel": self.to_logits_rel(states[:, 0])[:, 0],
            "vid": self.to_logits_vid(states[:, self.vid_slot])[:, 0],
        }

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        """The logits of the true pass, and of one pass for each kind of negative."""
        prefix = self.embed_prefix(x["prefix"])
        logits = self.fill(prefix, x["target"], x["masked"])
        if "rel" in self.terms:
            wrong = self.embed_prefix(x["wrong_prefix"])
            state = self.read(wrong, x["target"], x["masked"], slice(0, 1))
            logits["wrong_rel"] = self.to_logits_rel(state).flatten()
        if "vid" in self.terms:
            row = slice(self.vid_slot, self.vid_slot + 1)
            state = self.read(prefix, x["wrong_target"], x["masked"], row)
            logits["wrong_vid"] = self.to_logits_vid(state).flatten()
        return logits


class CausalModel(VideoModel):
    """Reads [BOS] caption controls target, and predicts each next id within its own segment."""

    def __init__(self, args: Namespace, parts: Parts, blocks: Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.image_emb = table(self.codes, args)
        self.visual_emb = table(self.codes + self.visuals * self.grid**2, args)
        words = 0 if args.fixed_language_model else self.text_emb.num_embeddings
        self.segments = {"text": words, "control": len(self.visual_emb.weight), "msm": self.codes}
        self.to_logits = head(sum(self.segments.values()), args)

    def labels(self, prefix: Tensor) -> dict[str, Tensor]:
        text = number_gaps(prefix[:, : self.text_slots], self.segments["text"] - self.text_slots)
        return {"text": text, "control": number_gaps(self.control_ids(prefix), self.codes)}

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        positions = torch.cat([positions() for positions in self.visual_pos_emb])
        controls = self.visual_emb(self.labels(prefix)["control"]) + positions
        return torch.cat([self.embed_text(prefix, start_token=True), controls], 1)

    def logits(self, states: Tensor, segment: str) -> Tensor:
        """Only this segment's rows of the head are computed."""
        norm, linear = self.to_logits
        number, sizes = list(self.segments).index(segment), list(self.segments.values())
        weight, bias = (values.split(sizes)[number] for values in linear.parameters())
        return F.linear(norm(states), weight, bias)

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        video = self.image_emb(x["target"]) + self.target_pos_emb()
        sequence = torch.cat([self.embed_prefix(x["prefix"]), video[:, :-1]], 1)
        states = self.transformer(sequence, "causal")
        lengths = [self.visuals * self.grid**2, self.target_slots]
        parts = states.split([states.shape[1] - sum(lengths), *lengths], 1)
        return {name: self.logits(parts[number], name) for number, name in enumerate(self.segments)}


def new_blocks(args: Namespace) -> Transformer:
    return Transformer(args.dim, args.depth, head_count(args))


def restore(args: Namespace, saved: Saved, parts: Parts) -> VideoModel:
    model = (CausalModel if args.ar else MaskedModel)(args, parts, new_blocks(args))
    saved.load_into(model)
    return model.to(distributed.device()).eval()


# ----------------------------------------------------------------------------------------- loss

Term = tuple[Tensor, Tensor]  # values, and the weight of each in their mean


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def dis_loss(logits: Tensor, x: dict[str, Tensor], codebook: Tensor) -> Term:
    """InfoNCE: a clip's expected codes must be nearer to its own codes than to other clips'."""
    with full_precision(logits.device):
        codes, counts = F.normalize(codebook - codebook.mean(0), dim=1), x["masked"].sum(1)
        expected = logits.float().softmax(-1) @ codes * x["masked"][..., None]
        sums = expected.flatten(1) @ codes[x["all_targets"]].flatten(1).T
        similarities = sums / counts.clamp(min=1)[:, None]
        return F.cross_entropy(similarities / 0.1, x["rows"], reduction="none"), counts > 0


def loss_terms(
    logits: dict[str, Tensor], x: dict[str, Tensor], model: VideoModel, skip_all_masked: bool
) -> dict[str, Term]:
    terms = {"msm": (cross_entropies(logits["msm"], x["target"]), x["masked"])}
    if isinstance(model, CausalModel):
        for name, labels in model.labels(x["prefix"]).items():
            if name in model.terms:
                terms[name] = cross_entropies(logits[name], labels), torch.ones_like(labels)
        return terms
    for name in {"rel", "vid"} & model.terms.keys():
        counted = x["informative"] | (not skip_all_masked)
        if name == "rel":  # an equal prefix is no negative
            counted = counted & (x["prefix"] != x["wrong_prefix"]).any(1)
        true, wrong = logits[name].float(), logits[f"wrong_{name}"].float()
        terms[name] = F.softplus(-true) + F.softplus(wrong), counted
    if "dis" in model.terms:
        terms["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
    return terms


def total_loss(
    terms: dict[str, Term], weights: dict[str, float]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum, and each term. Averaged over ranks, these are the global batch's means."""
    sums = torch.stack([(terms[name][0] * terms[name][1]).sum() for name in weights])
    counts = distributed.all_sum(torch.stack([terms[name][1].sum() for name in weights]))
    means = dict(zip(weights, sums * distributed.world_size() / counts.clamp(min=1), strict=True))
    return torch.stack([weights[name] * mean for name, mean in means.items()]).sum(), means


# ------------------------------------------------------------------------------------- sampling


def mask_predict(
    model: MaskedModel,
    prefix: Tensor,
    passes: int,
    args: Namespace,
    generator: torch.Generator,
    history: list[Tensor] | None = None,
) -> Tensor:
    """Draw all tokens; then, pass by pass, mask the less confident ones and draw them again."""
    size, slots, beams = len(prefix), model.target_slots, args.mp_B
    noise, embedded = pass_schedule(args, "t", passes), model.embed_prefix(prefix)
    masked = prefix.new_ones(size, slots, dtype=torch.bool)
    logits = model.fill(embedded, masked.long(), masked)
    tokens, confidence = draw_tokens(logits["msm"], noise[0], args, generator)
    best, best_score, waited = tokens, confidence.new_full([size], -1), prefix.new_zeros(size)
    embedded = embedded.repeat_interleave(beams, 0)
    for count, gamma in zip(remask_counts(slots, args, passes), noise[1:], strict=False):
        tokens, confidence = (state.repeat_interleave(beams, 0) for state in (tokens, confidence))
        # The top of log(Y) + Gumbel noise is a draw without replacement, in proportion to Y.
        kept = (confidence + gumbel(confidence, generator)).topk(max(1, slots - count)).indices
        masked = torch.ones_like(tokens, dtype=torch.bool).scatter(1, kept, False)
        logits = model.fill(embedded, tokens, masked)
        drawn, drawn_confidence = draw_tokens(logits["msm"], gamma, args, generator)
        judges = [logits[name].float().sigmoid() for name in ("rel", "vid") if name in model.terms]
        score, beam = sum(judges, confidence.new_zeros(size * beams)).view(size, beams).max(1)
        chosen = beam + beams * torch.arange(size, device=beam.device)
        tokens = drawn.where(masked, tokens)[chosen]
        confidence = drawn_confidence.where(masked, confidence)[chosen]
        if history is not None:
            history.append(torch.stack([tokens, masked[chosen]]))
        if args.pnag_dynamic:
            better = (score > best_score) & (waited < 5)
            best, best_score = tokens.where(better[:, None], best), score.where(better, best_score)
            waited = (waited + 1) * ~better
            if waited.min() >= 5:
                break
    return best if args.pnag_dynamic else tokens


def autoregress(
    model: CausalModel, prefix: Tensor, args: Namespace, generator: torch.Generator
) -> Tensor:
    """Token by token. The cache holds earlier slots, so each pass computes only the new one."""
    x, positions, tokens = model.embed_prefix(prefix), model.target_pos_emb(), []
    first = x.shape[1]
    cache = model.transformer.new_cache(len(x), first + len(positions), x.device)
    for slots, position in enumerate(positions, first):
        state = model.transformer(x, "causal", slice(-1, None), cache[..., :slots, :])
        tokens.append(draw_tokens(model.logits(state, "msm"), 0, args, generator)[0])
        x = model.image_emb(tokens[-1]) + position
    return torch.cat(tokens, 1)


def generate(
    model: VideoModel, prefix: Tensor, args: Namespace, seed: int, passes: int = 0
) -> Tensor:
    """One clip for each prefix: uint8 [B, T, 3, S, S]"""
    generator = torch.Generator(prefix.device).manual_seed(args.seed * 1_000_003 + seed)
    if isinstance(model, CausalModel):
        tokens = autoregress(model, prefix, args, generator)
    else:
        assert isinstance(model, MaskedModel)
        tokens = mask_predict(model, prefix, passes or args.mp_T, args, generator)
    return model.vae.decode(tokens.unflatten(1, (args.num_targets, -1)))


# ----------------------------------------------------------------------------------- evaluation


def evaluate(model: VideoModel, loader: EvalLoader, args: Namespace) -> dict[str, float]:
    """`msm_baseline` is the loss of the scored tokens' own frequencies: no table does better."""
    names = ["msm"] + [f"{name}_acc" for name in ("rel", "vid") if name in model.terms]
    names += [] if args.ar else ["dis"]
    if args.demo and not (args.val_folder or args.val_captions):
        names += ["colour_acc", "direction_acc"]
    device = distributed.device()
    sums = torch.zeros(len(names), 2, dtype=torch.float64, device=device)
    counts, clips = torch.zeros(model.codes, dtype=torch.long, device=device), 0
    with evaluating(model, args):
        for batch in loader:
            x = prepare(batch, model, training=False)
            logits = model(x)
            terms = loss_terms(logits, x, model, skip_all_masked=True)
            for name in {"rel", "vid"} & terms.keys():
                right = (logits[name] > 0).float() + (logits[f"wrong_{name}"] <= 0).float()
                terms[f"{name}_acc"] = right / 2, terms[name][1]
            if "dis" in names:
                terms["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
            if "colour_acc" in names:  # the judge reads a real clip as its caption does
                made = generate(model, x["prefix"], args, int(batch["index"][0]))
                truth = judge(batch["target"]).to(device)
                right, known = (judge(made).to(device) == truth).T, (truth >= 0).T
                terms |= {"colour_acc": (right[0], known[0]), "direction_acc": (right[1], known[1])}
            for row, (values, weights) in zip(sums, map(terms.__getitem__, names), strict=True):
                row += torch.stack([(values.double() * weights).sum(), weights.sum()])
            counts += x["target"][x["masked"]].bincount(minlength=model.codes)
            clips += len(x["target"])
    sums, counts = distributed.all_sum(sums), distributed.all_sum(counts)
    metrics = dict(zip(names, (sums[:, 0] / sums[:, 1]).tolist(), strict=True))
    metrics["msm_baseline"] = float(torch.special.entr(counts / counts.sum()).sum())
    return metrics | {"clips": sum(distributed.all_objects(clips))}


def pictures(model: VideoModel, val: Samples, args: Namespace, step: int) -> list[Picture]:
    """The sample page: some validation clips, each with its reconstruction and new clips."""
    if not (batch := as_batch(examples(val, args.n_sample))):
        return []
    prefix, real = prefix_ids(batch, model), batch["target"]
    columns = {"controls": batch["controls"][:, :, None]} if args.controls else {}
    rebuilt = model.vae.decode(model.vae.encode(real))
    columns["real, reconstructed"] = torch.stack([real, rebuilt], 1)

    def add(title: str, prefix: Tensor, passes: int) -> None:
        made = generate(model, prefix.repeat_interleave(args.n_per_sample, 0), args, 0, passes)
        title += "" if args.ar else f", {passes or args.mp_T} passes"
        columns[title] = made.unflatten(0, (len(prefix), -1))

    for passes in [0] if args.ar else args.mask_predict_steps:
        add("generated", prefix, passes)
    text, controls = prefix.tensor_split([model.text_slots], 1)
    if args.controls:
        swapped = torch.cat([text, controls.roll(-1, 0)], 1)
        add("with the next clip's controls", swapped, args.mask_predict_steps1)
    if args.controls and not args.fullvc:
        add("without controls", text, args.mask_predict_steps1)
    if args.debug and isinstance(model, MaskedModel) and args.mp_T > 1:
        history: list[Tensor] = []
        mask_predict(model, prefix, args.mp_T, args, torch.Generator(prefix.device), history)
        # Passes of [2, B, T * n] -> tokens and masks, each [B, T, passes, n].
        tokens, masked = torch.stack(history, -1).unflatten(2, (args.num_targets, -1)).mT
        columns["each frame, pass by pass"] = tinted(model.vae.decode(tokens), masked)
    return [
        Picture(animation(clips[number]), f"{caption}\n{title}; step {step}")
        for number, caption in enumerate(batch["caption"])
        for title, clips in columns.items()
    ]


def page_title(run: Run) -> str:
    """A section replaces its namesake, so the page keeps ten, however long the run is."""
    return f"Samples by {10 * math.ceil(10 * (run.step + 1) / run.args.iters)}% of the run"


def validate(run: Run, model: VideoModel, val: Samples, loader: EvalLoader) -> None:
    metrics = evaluate(model, loader, run.args)
    if distributed.is_main():
        with evaluating(model, run.args):
            run.show(page_title(run), pictures(model, val, run.args, run.step + 1))
    run.log_eval(metrics, score=-metrics["msm"])


def eval_checkpoint(args: Namespace) -> None:
    saved = Saved(args.checkpoint)
    videos = read_validation_data(args, need_captions=saved.has_transformer)
    if saved.has_transformer:
        parts = Parts(args, saved)
        loader = EvalLoader(Samples(videos, parts, args, training=False), args, args.batch_size)
        print_metrics(evaluate(restore(args, saved, parts), loader, args))
    else:
        vqgan = load_vqgan(args.checkpoint, args.image_size).to(distributed.device())
        loader = EvalLoader(Frames(videos.footage[""], limit=args.eval_num), args)
        print_metrics(evaluate_vqgan(vqgan, loader, args))


# --------------------------------------------------------------------- the first stage: a VQGAN


def train_vqgan(args: Namespace, videos: Captioned, val_videos: Captioned) -> VQGAN:
    frames = Frames(videos.footage[""], args.random_resize_crop_lower_ratio)
    val = Frames(val_videos.footage[""], limit=args.eval_num)
    loader, val_loader = TrainLoader(frames, args, drop_last=True), EvalLoader(val, args)
    seed_everything(args.seed)
    device = distributed.device()
    model, usage = vqgan_training.new_vqgan(args).to(device), CodeUsage(args.n_embed).to(device)
    critic = PatchGAN(args.disc_width, args.disc_activation).to(device)
    if device.type == "cuda":
        nn.ModuleList([model, critic]).to(memory_format=torch.channels_last)
    convert_sync_bn(critic)
    if args.grad_checkpointing:
        model.use_checkpointing()
    if args.compile and args.disc_weight:
        vqgan_training.keep_last_layer_eager(model)
    net, critic_net = distributed.wrap(model, args.compile), distributed.wrap(critic, args.compile)
    adam = functools.partial(torch.optim.Adam, lr=args.learning_rate, betas=(0.5, 0.9), fused=True)
    optimizer = shard(adam(model.parameters()), args.shard_optimizer)
    critic_optimizer = shard(adam(critic.parameters()), args.shard_optimizer)
    disc_start = args.iters // 2 if args.disc_start is None else args.disc_start
    if args.disc_weight and disc_start >= args.iters:
        log.warn(f"--disc_start {disc_start} comes after the last of the {args.iters} steps")
    log.info(f"VQGAN: {count_parameters(model):,} parameters; rate {args.learning_rate}; no LPIPS")

    data = videos.describe("training") | val_videos.describe("validation")
    state = {"usage": usage, "critic": critic, "critic_optimizer": critic_optimizer}
    with Run(args, data, model=model, optimizer=optimizer, **state) as run:
        for batch in run.batches(loader):
            images = batch["frame"] / 127.5 - 1
            adversarial = args.disc_weight and run.step >= disc_start
            lr = args.learning_rate * min((run.step + 1) / 20, 1, 2 - 2 * run.step / args.iters)
            with run.forward(net):
                made, codebook_loss, ids, latents = net(images)
                fooling = critic.generator_loss(made) if adversarial else None
            pixel_loss = (F.l1_loss if args.pixel_loss == "l1" else F.mse_loss)(made, images)
            loss = pixel_loss + codebook_loss
            if fooling is not None:
                weight = args.disc_weight * adaptive_weight(pixel_loss, fooling, model)
                loss = loss + weight * fooling
            usage.add(ids)
            if run.backward(loss, optimizer):
                set_lr(optimizer, lr)
                optimizer.step()
                restarts = args.restart_every and run.step < 0.8 * args.iters
                if restarts and run.step % args.restart_every == 0:
                    usage.restart(model, latents, run.rng)
            run.log(loss=loss, pixel=pixel_loss, codebook=codebook_loss, lr=lr)
            if fooling is not None:
                with run.forward(critic_net):
                    critic_loss = critic_net(images, made)
                if run.backward(critic_loss, critic_optimizer):
                    set_lr(critic_optimizer, lr)
                    critic_optimizer.step()
                run.log(generator=fooling, generator_weight=weight, discriminator=critic_loss)

            if run.eval_due:
                run.log_eval(evaluate_vqgan(model, val_loader, args))
                if distributed.is_main():
                    pairs = vqgan_training.reconstructions(model, val, run.step + 1)
                    run.show(page_title(run), pairs)
    model.zero_grad()
    return model.requires_grad_(False).eval()


def train_vae(args: Namespace) -> None:
    if args.resume_from and "critic" not in checkpoint.load(args.resume_from, verify=False):
        raise UserError(f"{args.out_dir} holds a transformer's run. Choose another --out_dir.")
    vqgan_training.check_vqgan_flags(args)
    train_vqgan(args, *read_training_data(args, need_captions=False))
    log.info(f"to train a transformer on it, pass --vae_path {args.out_dir}")


def first_stage(args: Namespace, videos: Captioned, val_videos: Captioned) -> VQGAN:
    """Train the VQGAN in RUN/vqgan, or finish or just read the one that is there."""
    if args.vae_batch_size % (ranks := distributed.world_size()):
        raise UserError(f"--vae_batch_size must be a multiple of the {ranks} processes")
    if args.vae_batch_size > (frames := len(Frames(videos.footage[""]))):
        raise UserError(f"--vae_batch_size must be at most the {frames} training frames")
    stage = copy.copy(args)
    stage.mode, stage.out_dir = "train_vae", str(Path(args.out_dir, "vqgan"))
    stage.iters, stage.batch_size = args.vae_iters, args.vae_batch_size
    stage.learning_rate, stage.resume, stage.stop_after = args.vae_learning_rate, None, None
    prepare_run(stage)
    log.info(f"no --vae_path given, so a VQGAN is trained first, for {stage.iters} steps")
    if args.stop_after:
        log.info("--stop_after counts the transformer's steps, except with --mode train_vae")
    with Run(args):  # stores the flags, so that --resume RUN works during this stage too
        pass
    try:
        return train_vqgan(stage, videos, val_videos)
    except Stopped:
        raise Stopped(f"to continue, run again with --resume {args.out_dir}") from None


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    stored = set(checkpoint.load(args.resume_from, verify=False)) if args.resume_from else set()
    if "critic" in stored:
        if not args.resume:
            raise UserError(f"{args.out_dir} holds a VQGAN's run. Choose another --out_dir.")
        args.mode = "train_vae"
        return train_vae(args)
    if "model" not in stored:  # the first stage is not over
        args.resume_from = None
    videos, val_videos = read_training_data(args)

    # Whatever can fail comes before the first stage, which may take days.
    saved = Saved(source) if (source := args.resume_from or args.dalle_path) else None
    parts = Parts(args, saved, [caption for lines in videos.captions for caption in lines])
    samples = Samples(videos, parts, args, training=True)
    val = Samples(val_videos, parts, args, training=False)
    loader = TrainLoader(samples, args, drop_last=True)
    val_loader = EvalLoader(val, args, args.batch_size)  # the same negatives on any world size
    seed_everything(args.seed + 1)
    blocks, rate = new_blocks(args), Rate(args)
    if not saved and args.which_transformer != "scratch":
        tower = args.which_transformer.removeprefix("openai_clip_")
        load_clip_blocks(blocks, tower, args.openai_clip_model_path)

    parts.vae = parts.vae or first_stage(args, videos, val_videos)
    seed_everything(args.seed + 2)  # the same weights, whether or not that stage has just run
    model = (CausalModel if args.ar else MaskedModel)(args, parts, blocks)
    if saved:
        saved.load_into(model)
    del saved  # a copy of the weights
    model.to(distributed.device())
    if args.grad_checkpointing:
        blocks.use_checkpointing()
    if args.token_cache and samples.least_share == 1:
        samples.cache_tokens(model)
    net = distributed.wrap(model, args.compile)
    trainable = trainable_parameters(model)
    optimizer = shard(new_optimizer(trainable, args), args.shard_optimizer)
    log.info(
        f"transformer: {count_parameters(model, trainable=True):,} parameters, "
        f"{count_parameters(blocks):,} of them in the blocks; peak rate {args.learning_rate:.3g}"
    )

    about = {"merges": parts.merges}
    data = videos.describe("training") | val_videos.describe("validation")
    with Run(args, data, model=model, optimizer=optimizer, rate=rate.state, about=about) as run:
        run.step = run.step or args.start_iter
        for batch in run.batches(loader):
            x = prepare(batch, model, training=True)
            with run.forward(net):
                logits = net(x)
            terms = loss_terms(logits, x, model, args.rel_no_fully_masked)
            loss, means = total_loss(terms, model.terms)
            if run.backward(loss):
                if args.clip_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.clip_grad_norm, run.grad_norm)
                lr = rate.at(run.step)
                set_lr(optimizer, lr)
                optimizer.step()
                rate.observe(loss)
                run.log(lr=lr, grad_norm=run.grad_norm)
            names = means if args.ar else TERMS
            run.log(loss=loss, **{name: means.get(name, 0 * loss) for name in names})
            if run.eval_due:
                validate(run, model, val, val_loader)
    prompt = ["--input", val_videos.captions[0][0], "--output", run.folder / "clips"]
    command = command_line("--mode", "predict", "--checkpoint", run.folder, *prompt)
    log.info(f"to make clips: {command}")


# ------------------------------------------------------------------------ prediction and export


def predict(args: Namespace) -> None:
    prompts, saved, device = read_prompts(args), Saved(args.checkpoint), distributed.device()
    model = restore(args, saved, Parts(args, saved, [prompt.text for prompt in prompts]))
    rng, prefixes = np.random.default_rng(args.seed), []
    for prompt in prompts:
        ids = torch.tensor(model.text.row(prompt.text, args.text_seq_len))
        controls = ids.new_full([len(args.controls) * model.grid**2], PAD)
        if prompt.images:
            tokens = model.control_vae.encode(torch.stack(prompt.images).to(device)).cpu()
            controls = tokens.flatten().where(visible_cells(model.grid, args, rng, False), PAD)
        prefixes += [torch.cat([ids, controls])] * args.n_per_sample
    takes = range(args.n_per_sample)
    rows = [(f"{prompt.name}_{take}", prompt.text) for prompt in prompts for take in takes]
    with evaluating(model, args):
        for first in range(0, len(rows), args.batch_size):
            prefix = torch.stack(prefixes[first : first + args.batch_size]).to(device)
            for number, clip in enumerate(generate(model, prefix, args, first), first):
                write_clip(stem := Path(args.output, rows[number][0]), clip, args.fps)
                print(f"{stem}.gif")
    write_csv(Path(args.output, "generated.csv"), ["path", "caption"], rows)


def export(args: Namespace) -> None:
    """One safetensors file with the weights, the flags and the vocabulary."""
    path, saved = output_file(args.output, "model.safetensors"), Saved(args.checkpoint)
    about = {"merges": Parts(args, saved).merges if saved.has_transformer else None}
    checkpoint.save_safetensors(path, saved.weights, args=stored_args(args), about=about)
    log.info(f"wrote {path}")


def main() -> None:
    modes = {"train": train, "train_vae": train_vae, "eval": eval_checkpoint}
    launch(parse_args, **modes, predict=predict, export=export)


if __name__ == "__main__":
    main()
