"""MMVID: a VQGAN and a masked transformer that make a video from a prompt and control images.

    bash launch.sh train_mmvid.py                              # the demo: seven minutes on a CPU
    bash launch.sh train_mmvid.py --image_text_folder clips/   # a.txt describes a.mp4
    bash launch.sh train_mmvid.py --mode train_vae --image_text_folder clips/
    bash launch.sh train_mmvid.py --image_text_folder clips/ --captions clips.csv --vae_path RUN
    bash launch.sh train_mmvid.py --mode predict --checkpoint RUN --input "a prompt" --output out/

Han et al., "Show Me What and Tell Me How", arXiv:2203.02573. The manual is docs/mmvid.md.
"""

# A frozen VQGAN turns each frame into tokens. The transformer reads a prefix (a caption and control
# images) and a partly masked target clip. It learns to fill in the masked tokens (MSM), to judge
# whether prefix and clip match (REL), and to judge whether the clip is coherent (VID).
#
# Shapes: B clips of T frames, each of S x S pixels or n tokens; K codes; L caption tokens;
# V control images; D is the transformer's width.

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed, flags, log
from common.backbones import name_or_path
from common.data.parallel import shared_by_ranks
from common.errors import UserError
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader, as_batch, examples, gather
from common.methods.mmvid import checks, controls, data, published, report, sampling, vqgan_stage
from common.methods.mmvid import model as layers
from common.methods.mmvid.caption_files import read_prompts
from common.methods.mmvid.demo import DEMO_RECIPE, judge_digits, judge_samples
from common.methods.mmvid.features import add_kid_flag, check_kid, kid_features, kid_metrics
from common.methods.mmvid.footage import BASELINE_FRAMES, Crop, Footage, Frames, random_crop
from common.methods.mmvid.frozen import FrozenModels, SavedModel, add_starting_flags
from common.methods.mmvid.optim import LRSchedule, add_optimizer_flags, new_optimizer
from common.methods.mmvid.predict import (
    ClipMaker,
    add_prediction_flags,
    export_model,
    write_predictions,
)
from common.methods.mmvid.text import PAD
from common.methods.mmvid.token_cache import TokenCache
from common.methods.mmvid.vqgan import VQGAN
from common.methods.mmvid.vqgan_training import TINY_VQGAN, add_vqgan_flags
from common.optim import count_parameters, set_lr, shard, trainable_parameters
from common.precision import evaluating, full_precision
from common.predictor import loading
from common.run import Run, print_metrics
from common.sampler import seed_everything

# ---------------------------------------------------------------------------------------- flags

TINY = {
    **TINY_VQGAN,
    "image_size": 32,
    "num_targets": 4,
    "frame_step": 1,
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


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = published.MMVIDParser(
        __doc__,
        method="mmvid",
        presets={"tiny": TINY, "demo": TINY | DEMO_RECIPE},
        data_flags=["image_text_folder", "captions"],
        modes=["train", "train_vae", "eval", "predict", "export"],
        train_modes=["train", "train_vae"],
        length="iters",
        checkpoint_flags=["checkpoint", "dalle_path"],
    )
    parser.set_defaults(iters=200_000, batch_size=48, seed=42)
    parser.set_defaults(log_every=200, eval_every=5000, save_every=5000)
    parser.parallel_modes.append("predict")
    parser.run_files += ["language_model-*.pt"]
    data.add_data_flags(parser)
    add_vqgan_flags(parser)
    add_starting_flags(parser)

    add = parser.group("model", modes=["train", "eval", "predict", "export"])
    add("--ar", False, "use the autoregressive variant", type=flags.boolean)
    add("--dim", 768, "transformer width; CLIP's text tower has 512", type=flags.positive_int)
    add("--depth", 12, "transformer blocks", type=flags.positive_int)
    add("--heads", None, "attention heads; by default --dim / 64", type=flags.positive_int)
    add("--text_seq_len", 50, "tokens that a caption is cut to", type=flags.positive_int)
    encoder = "a frozen Hugging Face text encoder in place of BPE: its name or folder"
    add("--fixed_language_model", None, encoder, type=name_or_path)
    add("--text_emb_bottleneck", None, "bottleneck after the text encoder", type=flags.positive_int)
    controls.add_control_flags(parser)
    add = parser.group("control images", kind="free")  # by default it follows the saved weights
    add("--mask_sep", False, "with no control, mask [SEP] too, as published", type=flags.boolean)

    add = parser.group("losses", modes=["train", "eval"])
    weight = flags.non_negative_float
    add("--beta_msm", 7.0, "weight of MSM: filling in masked tokens", type=weight)
    add("--beta_rel", 0.5, "weight of REL: judging whether prefix and clip match", type=weight)
    add("--beta_vid", 0.5, "weight of VID: judging whether the clip is coherent", type=weight)
    add("--beta_dis", 0.0, "weight of DIS: resembling the true clip more than others", type=weight)
    add("--loss_img_weight", 7.0, "with --ar, the video's weight against the prefix", type=weight)
    odds, bounds = checks.numbers(4), checks.numbers(2)
    add("--msm_strategy_prob", "7,1,1,1", "odds of the masks random, all, box, outside", type=odds)
    add("--msm_bernoulli_prob", "0.2,0.2", "range of the share a random mask keeps", type=bounds)
    add("--pc_prob", 0.0, "chance that some whole frames are left unmasked", type=flags.share)
    add("--vid_strategy_prob", "1,1,1,1", "odds of VID's swap, shuffle, colour, affine", type=odds)
    add("--rel_no_fully_masked", True, "REL and VID skip fully masked clips", type=flags.boolean)
    add("--negvc", False, "load REL's negatives, not take them from the batch", type=flags.boolean)

    add = parser.group("training", modes=["train", "train_vae"])
    add("--learning_rate", 1e-4, "the peak learning rate", type=flags.positive_float)
    add_optimizer_flags(parser)
    flags.add_grad_checkpointing(parser)
    add = parser.group("machine", kind="machine", modes=["train", "train_vae"])
    add("--token_cache", True, "encode each frame once, and keep its tokens", type=flags.boolean)

    report.add_report_flags(parser)
    add_kid_flag(parser)
    sampling.add_sampling_flags(parser)
    add_prediction_flags(parser)
    sampling.add_long_flags(parser)
    published.add_spellings(parser)
    args = parser.resolve(argv)

    published.apply_spellings(args)
    if not args.resume:  # a resumed run has stored the flags that this block settles
        if args.mode == "train_vae":
            vqgan_stage.take_vqgan_recipe(args)
        if args.dalle_path and not args.checkpoint:
            parser.inherit(args, args.dalle_path, ARCHITECTURE)
        published.take_architecture(args)
    data.resolve_data_flags(args)
    controls.resolve_control_flags(args)
    checks.check_flags(args, loss_weights(args))
    sampling.check_long_flags(args)
    checks.note_idle_flags(args, loss_weights(args))
    return args


# -------------------------------------------------------------------------------------- samples


def choose(options: Sequence[str], odds: str, rng: np.random.Generator) -> str:
    """One of `options`, drawn with odds such as "7,1,1,1"."""
    limits = checks.floats(odds).cumsum()
    return options[np.searchsorted(limits, rng.random() * limits[-1], "right")]


def draw_mask(grid: int, args: Namespace, rng: np.random.Generator) -> dict[str, Any]:
    """Which of the target's tokens MSM masks. A box is the same in every frame."""
    strategy = choose(["random", "all", "box", "outside"], args.msm_strategy_prob, rng)
    masked = np.ones((args.num_targets, grid, grid), bool)
    if strategy == "random":
        noise = rng.random(masked.shape)
        kept_share = rng.uniform(*checks.floats(args.msm_bernoulli_prob))
        masked[:] = noise >= kept_share
    elif strategy in ("box", "outside"):
        box = controls.random_cells(grid, 0.2, 0.8, rng)  # 20 to 80% of the frame
        masked[:] = box if strategy == "box" else ~box
    if args.num_targets > 1 and rng.random() < args.pc_prob:
        revealed = rng.integers(1, args.num_targets // 2 + 1)
        masked[rng.permutation(args.num_targets)[:revealed]] = False
    return {"masked": masked.flatten(), "informative": strategy != "all"}


class Samples:
    """A batch of these holds the following. After `cache_tokens`, tokens [n] replace the pixels
    [3, S, S] of `target` and `controls`.

    target       uint8 [B, T, 3, S, S]  the clip
    text         [B, L]                 the ids of `caption`, filled up with PAD
    controls     uint8 [B, V, 3, S, S]  if there are any, with their `visible` tokens [B, V * n]
    masked       bool [B, T * n]        `informative` [B] is false where the mask was "all"
    and VID's negative (see `corruption`), and with --negvc REL's (`negative_text` and so on).
    """

    def __init__(
        self, videos: data.Captioned, parts: FrozenModels, args: Namespace, training: bool
    ) -> None:
        self.videos, self.args, self.training = videos, args, training
        self.text = parts.text
        self.grid = parts.grid
        self.controls = [controls.Control(source) for source in args.controls]
        self.least_share = args.random_resize_crop_lower_ratio if training else 1  # of a crop
        self.targets: Footage | TokenCache = videos.main_footage
        self.sources: dict[str, Footage | TokenCache] = dict(videos.footage)  # of the controls
        controls.check_vc_mode(args.vc_mode, self.grid)
        if training and args.negvc and len(videos.topics) < 2:
            raise UserError("--negvc needs videos with at least two different captions")

    def cache_tokens(self, model: "VideoModel") -> None:
        self.targets = TokenCache(self.videos.main_footage, model.vae, self.args)
        if not self.args.visual_aug_mode:  # which tints the controls' pixels
            for folder in sorted({control.folder for control in self.controls}):
                footage = self.videos.footage[folder]
                self.sources[folder] = TokenCache(footage, model.control_vae, self.args)

    def __len__(self) -> int:
        return len(self.videos) if self.training else min(len(self.videos), self.args.eval_num)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args = self.args
        index = index * len(self.videos) // len(self)  # spreads --eval_num clips over the set
        frames, crop = self.draw_clip(index, rng)
        sample = self.prefix(index, frames, crop, rng)
        sample["target"] = self.targets.read(index, frames[: args.num_targets], crop)
        if not args.ar:
            sample |= draw_mask(self.grid, args, rng)
        if "vid" in loss_weights(args):
            sample |= self.corruption(index, frames, crop, rng)
        if args.negvc and self.training:  # negative_text, negative_controls, negative_visible
            other = self.videos.unlike(index, rng)
            negative = self.prefix(other, *self.draw_clip(other, rng), rng)
            sample |= {f"negative_{name}": value for name, value in negative.items()}
        return sample

    def draw_clip(self, index: int, rng: np.random.Generator) -> tuple[range, Crop]:
        """The numbers of a clip's frames within video `index`, and their crop."""
        span = (self.args.frame_num - 1) * self.args.frame_step + 1
        starts = self.videos.main_footage.lengths[index] - span + 1
        start = 0 if self.args.deterministic else int(rng.integers(starts))
        return range(start, start + span, self.args.frame_step), random_crop(self.least_share, rng)

    def prefix(self, index: int, frames: range, crop: Crop, rng: np.random.Generator) -> Batch:
        args = self.args
        caption = self.videos.caption(index, rng, args, self.training)
        prefix = {"caption": caption, "text": np.array(self.text.row(caption, args.text_seq_len))}
        if self.controls:
            images = controls.read_controls(self, index, frames, crop, rng)
            if self.training and args.visual_aug_mode and rng.random() < 0.9:
                images[1:] = controls.shift_colour(images[1:], rng)
            prefix["controls"] = images
            prefix["visible"] = controls.visible_cells(self.grid, args, rng, self.training)
        return prefix

    def corruption(self, index: int, frames: range, crop: Crop, rng: np.random.Generator) -> Batch:
        """A plan for VID's negative, which `corrupt_clips` carries out. `order` [T] picks frames:
        0 to T - 1 are the clip's own, T is one of another clip, and T + 1 is `altered`."""
        count = self.args.num_targets
        kind = choose(["swap", "shuffle", "colour", "affine"], self.args.vid_strategy_prob, rng)
        order = np.arange(count)
        changed = rng.integers(count)
        altered = torch.zeros(3, self.args.image_size, self.args.image_size, dtype=torch.uint8)
        if kind == "swap":
            order[changed] = count
        elif kind == "shuffle":
            while (order == np.arange(count)).all():
                rng.shuffle(order)
        else:
            order[changed] = count + 1
            frame = self.videos.main_footage.read(index, [frames[changed]], crop)[0]
            alter = controls.shift_colour if kind == "colour" else controls.random_warp
            altered = alter(frame, rng)
        donor = rng.integers([2**31, count])  # which other clip of the batch, and which frame
        return {"corruption": kind, "order": order, "altered": altered, "donor": donor}


def as_tokens(frames: Tensor, vqgan: VQGAN) -> Tensor:
    return vqgan.encode(frames) if frames.dtype == torch.uint8 else frames


def prefix_ids(batch: Batch, model: "VideoModel", which: str = "") -> Tensor:
    """[B, L + V * n]: the caption's ids, then the controls' tokens, with PAD for hidden ones.
    With `which="negative_"`, this reads negative_text, negative_controls and negative_visible."""
    batch = {key.removeprefix(which): batch[key] for key in batch if key.startswith(which)}
    if "controls" not in batch:
        return batch["text"]
    tokens = as_tokens(batch["controls"], model.control_vae).flatten(1)  # [B, V * n]
    return torch.cat([batch["text"], tokens.where(batch["visible"], PAD)], 1)


def corrupt_clips(batch: Batch, all_clips: Tensor, rows: Tensor, vqgan: VQGAN) -> Tensor:
    """VID's negatives [B, T * n], for the clips at `rows` of the global batch's tokens."""
    donor_draw, donor_frame = batch["donor"].unbind(1)
    distance = 1 + donor_draw % max(1, len(all_clips) - 1)  # never the clip itself
    swapped = all_clips[(rows + distance) % len(all_clips), donor_frame]  # [B, n]

    altered = torch.zeros_like(swapped)  # [B, n]
    to_encode = [i for i, kind in enumerate(batch["corruption"]) if kind in ("colour", "affine")]
    if to_encode:  # a list as the index would make the host wait for the GPU
        index = torch.tensor(to_encode).to(rows.device, non_blocking=True)
        altered[index] = vqgan.encode(batch["altered"][index])

    choices = torch.cat([all_clips[rows], swapped[:, None], altered[:, None]], 1)  # [B, T + 2, n]
    return choices.take_along_dim(batch["order"][..., None], 1).flatten(1)


def prepare(batch: Batch, model: "VideoModel", training: bool) -> dict[str, Tensor]:
    """The `x` that the model and the losses read: `prefix`, `target` and `masked` [B, T * n], with
    a `wrong_prefix` for REL and a `wrong_target` for VID, which draw on the batch's other clips."""
    prefix = prefix_ids(batch, model)  # [B, L + V * n]
    clips = as_tokens(batch["target"], model.vae)  # [B, T, n]
    inputs = {"prefix": prefix, "target": clips.flatten(1)}
    if "masked" not in batch:  # --ar predicts every token, and needs no negatives
        return inputs | {"masked": torch.ones_like(inputs["target"], dtype=torch.bool)}

    pool = distributed.all_cat if training else torch.clone  # training pools all ranks' clips
    all_clips = pool(clips)  # [global B, T, n]
    first_row = distributed.rank() * len(clips) if training else 0
    rows = first_row + torch.arange(len(clips), device=clips.device)  # this rank's, in all_clips
    inputs |= {"masked": batch["masked"], "informative": batch["informative"]}
    inputs |= {"all_targets": all_clips.flatten(1), "rows": rows}  # for DIS
    if "negative_text" in batch:
        inputs["wrong_prefix"] = prefix_ids(batch, model, "negative_")
    elif "rel" in model.terms:
        half_a_batch_on = (rows + len(all_clips) // 2) % len(all_clips)
        inputs["wrong_prefix"] = pool(prefix)[half_a_batch_on]
    if "order" in batch:
        inputs["wrong_target"] = corrupt_clips(batch, all_clips, rows, model.vae)
    return inputs


# ---------------------------------------------------------------------------------------- model


class VideoModel(nn.Module):
    """What both variants have: frozen VQGANs, the caption's embedding, positions and blocks."""

    text: Any  # a Tokenizer, or a frozen LanguageModel

    def __init__(self, args: Namespace, parts: FrozenModels, blocks: layers.Transformer) -> None:
        super().__init__()
        assert parts.vae
        grid = parts.grid
        self.vae, self.cvae = parts.vae, parts.cvae  # for the video, and perhaps for the controls
        self.transformer = blocks
        self.terms = loss_weights(args)  # the losses that are switched on
        self.codes = self.vae.codes  # K
        self.grid = grid  # n = grid * grid
        self.text_slots = args.text_seq_len  # L
        self.target_slots = args.num_targets * grid**2  # T * n
        self.visuals = max(len(args.controls), int(args.ar))  # V; --ar has slots for at least one

        axes = [grid, grid] if args.ar and args.num_targets == 1 else [args.num_targets, grid, grid]
        self.target_pos_emb = layers.AxialPositions(axes, args.dim, args.table_std)
        self.visual_pos_emb = nn.ModuleList(
            layers.AxialPositions(axes[-2:], args.dim, args.table_std) for _ in range(self.visuals)
        )
        self.text = parts.text
        self._has_language_model = bool(args.fixed_language_model)
        if self._has_language_model:
            widths = self.text.width, args.text_emb_bottleneck, args.dim
            self.text_feature_mapping = layers.text_projection(*widths)
        else:  # each slot has a padding id of its own, and --ar has one more slot, for [BOS]
            self.text_emb = layers.table(self.text.size + args.text_seq_len, args)
            self.text_pos_emb = layers.table(args.text_seq_len + int(args.ar), args)

    @property
    def control_vae(self) -> VQGAN:
        return self.cvae or self.vae

    def embed_text(self, prefix: Tensor, start_token: bool = False) -> Tensor:
        """[B, L, D] from BPE ids, or [B, 1, D] from a language model."""
        ids = prefix[:, : self.text_slots]
        if self._has_language_model:
            return self.text_feature_mapping(self.text.embed(ids))[:, None].float()
        ids = layers.number_gaps(ids, self.text.size)  # PAD becomes the padding id of its slot
        if start_token:
            ids = F.pad(ids, (1, 0))  # [BOS] is id 0
        return self.text_emb(ids) + self.text_pos_emb.weight

    def control_ids(self, prefix: Tensor) -> Tensor:
        """[B, V * n], all PAD if the prefix is a caption alone."""
        ids = prefix[:, self.text_slots :]
        return F.pad(ids, (0, self.visuals * self.grid**2 - ids.shape[1]), value=PAD)


class MaskedModel(VideoModel):
    """Reads [REL] caption controls [ST1] [VID] target. Ids K and K + 1 are [MASK] and [SEP].
    The states at [REL] and [VID] give those two logits. [ST1] is a spare slot, with no loss."""

    allowed: Tensor  # [slots, slots]: true where a row may attend to a column

    def __init__(self, args: Namespace, parts: FrozenModels, blocks: layers.Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.insert_sep = args.insert_sep
        self.mask_sep = args.mask_sep
        self.special_emb = layers.table(5, args)  # [REL], [ST1], [VID], two unused as published
        self.special_pos_emb = layers.table(5, args)
        size = self.codes + 2  # with [MASK] and [SEP]
        self.image_emb = layers.table(size, args)
        self.visual_emb = layers.table(size, args) if args.use_separate_visual_emb else None

        # A head without a loss is frozen, since DDP fails on a parameter that gets no gradient.
        predicts_tokens = "msm" in self.terms or "dis" in self.terms
        self.to_logits = layers.head(self.codes, args).requires_grad_(predicts_tokens)
        self.to_logits_rel = layers.head(1, args).requires_grad_("rel" in self.terms)
        self.to_logits_vid = layers.head(1, args).requires_grad_("vid" in self.terms)

        text_slots = 1 if args.fixed_language_model else args.text_seq_len
        control_slots = self.visuals * (self.grid**2 + int(args.insert_sep))
        self.vid_slot = 1 + text_slots + control_slots + 1
        slots = self.vid_slot + 1 + self.target_slots
        allowed = torch.ones(slots, slots, dtype=torch.bool)
        for row in (self.vid_slot - 1, self.vid_slot):  # [ST1] and [VID] see no earlier slot
            allowed[row, :row] = False
        self.register_buffer("allowed", allowed, persistent=False)

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        """Ids [B, L + V * n] -> all slots before the target [B, vid_slot + 1, D]"""
        special = self.special_emb.weight + self.special_pos_emb.weight
        special = special.expand(len(prefix), -1, -1)  # [B, 5, D]
        pieces = [special[:, :1], self.embed_text(prefix)]
        embedding = self.visual_emb or self.image_emb
        images = self.control_ids(prefix).unflatten(1, (self.visuals, self.grid**2))  # [B, V, n]
        for ids, positions in zip(images.unbind(1), self.visual_pos_emb, strict=True):
            ids = ids.where(ids != PAD, self.codes)  # a hidden token is [MASK]
            pieces.append(embedding(ids) + positions())
            if self.insert_sep:
                sep = embedding.weight[-1].expand(len(prefix), 1, -1)  # [B, 1, D]
                if self.mask_sep:
                    has_no_control = (images == PAD).all((1, 2), keepdim=True)  # [B, 1, 1]
                    sep = torch.where(has_no_control, embedding.weight[self.codes], sep)
                pieces.append(sep)
        return torch.cat([*pieces, special[:, 1:3]], 1)

    def read(self, prefix: Tensor, target: Tensor, masked: Tensor, rows: slice) -> Tensor:
        """The last states at the slots `rows`, for an embedded prefix and the target's tokens."""
        tokens = target.masked_fill(masked, self.codes)  # [B, T * n]
        video = self.image_emb(tokens) + self.target_pos_emb()  # [B, T * n, D]
        return self.transformer(torch.cat([prefix, video], 1), self.allowed, rows)

    def fill(self, prefix: Tensor, target: Tensor, masked: Tensor) -> dict[str, Tensor]:
        states = self.read(prefix, target, masked, slice(None))  # [B, slots, D]
        return {
            "msm": self.to_logits(states[:, self.vid_slot + 1 :]),  # [B, T * n, K]
            "rel": self.to_logits_rel(states[:, 0])[:, 0],  # [B]
            "vid": self.to_logits_vid(states[:, self.vid_slot])[:, 0],  # [B]
        }

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        """The logits of the true pass, and of one more pass for each kind of negative."""
        prefix = self.embed_prefix(x["prefix"])
        logits = self.fill(prefix, x["target"], x["masked"])
        if "rel" in self.terms:
            wrong_prefix = self.embed_prefix(x["wrong_prefix"])
            state = self.read(wrong_prefix, x["target"], x["masked"], slice(0, 1))
            logits["wrong_rel"] = self.to_logits_rel(state).flatten()  # [B]
        if "vid" in self.terms:
            vid_row = slice(self.vid_slot, self.vid_slot + 1)
            state = self.read(prefix, x["wrong_target"], x["masked"], vid_row)
            logits["wrong_vid"] = self.to_logits_vid(state).flatten()  # [B]
        return logits


class CausalModel(VideoModel):
    """Reads [BOS] caption controls target, and predicts each next id. The head has a range of
    outputs for each of these three `segments`. The target's is called "msm" here too."""

    def __init__(self, args: Namespace, parts: FrozenModels, blocks: layers.Transformer) -> None:
        super().__init__(args, parts, blocks)
        self.image_emb = layers.table(self.codes, args)
        self.visual_emb = layers.table(self.codes + self.visuals * self.grid**2, args)
        words = 0 if args.fixed_language_model else self.text_emb.num_embeddings
        self.segments = {"text": words, "control": len(self.visual_emb.weight), "msm": self.codes}
        self.to_logits = layers.head(sum(self.segments.values()), args)

    def labels(self, prefix: Tensor) -> dict[str, Tensor]:
        vocabulary = self.segments["text"] - self.text_slots
        text = layers.number_gaps(prefix[:, : self.text_slots], vocabulary)
        return {"text": text, "control": layers.number_gaps(self.control_ids(prefix), self.codes)}

    def embed_prefix(self, prefix: Tensor) -> Tensor:
        positions = torch.cat([positions() for positions in self.visual_pos_emb])  # [V * n, D]
        images = self.visual_emb(self.labels(prefix)["control"]) + positions  # [B, V * n, D]
        return torch.cat([self.embed_text(prefix, start_token=True), images], 1)

    def logits(self, states: Tensor, segment: str) -> Tensor:
        """Only this segment's outputs of the head are computed."""
        norm, linear = self.to_logits
        sizes = list(self.segments.values())
        number = list(self.segments).index(segment)
        weight, bias = (values.split(sizes)[number] for values in linear.parameters())
        return F.linear(norm(states), weight, bias)

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        video = self.image_emb(x["target"]) + self.target_pos_emb()  # [B, T * n, D]
        sequence = torch.cat([self.embed_prefix(x["prefix"]), video[:, :-1]], 1)
        states = self.transformer(sequence, "causal")
        control_slots = self.visuals * self.grid**2
        text_slots = states.shape[1] - control_slots - self.target_slots
        text, control, target = states.split([text_slots, control_slots, self.target_slots], 1)
        return {
            "text": self.logits(text, "text"),
            "control": self.logits(control, "control"),
            "msm": self.logits(target, "msm"),  # [B, T * n, K]
        }


def new_blocks(args: Namespace) -> layers.Transformer:
    return layers.Transformer(args.dim, args.depth, layers.head_count(args))


def new_model(args: Namespace, parts: FrozenModels, blocks: layers.Transformer) -> VideoModel:
    return (CausalModel if args.ar else MaskedModel)(args, parts, blocks)


def restore(args: Namespace, saved: SavedModel, parts: FrozenModels) -> VideoModel:
    model = new_model(args, parts, new_blocks(args))
    saved.load_into(model)
    return model.to(distributed.device()).eval()


# ----------------------------------------------------------------------------------------- loss

TERMS = ["msm", "rel", "vid", "dis"]
Term = tuple[Tensor, Tensor]  # a value for each token or clip, and whether it counts in the mean


def loss_weights(args: Namespace) -> dict[str, float]:
    """The terms that are switched on. With --ar, they are the segments' cross-entropies."""
    if args.ar:
        shares = {"text": not args.fixed_language_model, "control": 1, "msm": args.loss_img_weight}
        return {name: share / sum(shares.values()) for name, share in shares.items() if share}
    rel = args.beta_rel if args.controls or not args.video_only else 0  # prefixes must differ
    vid = args.beta_vid if args.num_targets > 1 else 0
    weights = {"msm": args.beta_msm, "rel": rel, "vid": vid, "dis": args.beta_dis}
    return {name: weight for name, weight in weights.items() if weight}


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def binary_loss(true_logits: Tensor, wrong_logits: Tensor) -> Tensor:
    """-log sigmoid(true) - log(1 - sigmoid(wrong)), for each clip."""
    return F.softplus(-true_logits.float()) + F.softplus(wrong_logits.float())


def dis_loss(logits: Tensor, x: dict[str, Tensor], codebook: Tensor) -> Term:
    """InfoNCE at temperature 0.1: a clip's expected codes must be nearest to its own true ones."""
    with full_precision(logits.device):
        codes = F.normalize(codebook - codebook.mean(0), dim=1)  # [K, code width]
        expected = logits.float().softmax(-1) @ codes * x["masked"][..., None]  # 0 if not masked
        sums = expected.flatten(1) @ codes[x["all_targets"]].flatten(1).T  # [B, global B]
        counts = x["masked"].sum(1)
        similarities = sums / counts.clamp(min=1)[:, None]
        return F.cross_entropy(similarities / 0.1, x["rows"], reduction="none"), counts > 0


def loss_terms(
    logits: dict[str, Tensor], x: dict[str, Tensor], model: VideoModel, skip_all_masked: bool
) -> dict[str, Term]:
    """MSM, which evaluation always needs, and the other terms that are switched on."""
    terms = {}
    if isinstance(model, CausalModel):
        for name, labels in model.labels(x["prefix"]).items():
            if name in model.terms:
                terms[name] = cross_entropies(logits[name], labels), torch.ones_like(labels)
    terms["msm"] = cross_entropies(logits["msm"], x["target"]), x["masked"]
    if "rel" in model.terms:
        differs = (x["prefix"] != x["wrong_prefix"]).any(1)  # an equal prefix is no negative
        counted = differs & x["informative"] if skip_all_masked else differs
        terms["rel"] = binary_loss(logits["rel"], logits["wrong_rel"]), counted
    if "vid" in model.terms:
        counted = x["informative"] if skip_all_masked else torch.ones_like(x["informative"])
        terms["vid"] = binary_loss(logits["vid"], logits["wrong_vid"]), counted
    if "dis" in model.terms:
        terms["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
    return terms


def global_means(terms: dict[str, Term]) -> dict[str, Tensor]:
    """Each term's mean, scaled so that its average over the ranks is the global batch's mean."""
    sums = torch.stack([(values * counted).sum() for values, counted in terms.values()])
    counts = distributed.all_sum(torch.stack([counted.sum() for _, counted in terms.values()]))
    return dict(zip(terms, sums * distributed.world_size() / counts.clamp(min=1), strict=True))


def training_loss(terms: dict[str, Term], args: Namespace) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the means to log. A new term goes into `loss_terms` and into the sum here."""
    weights = loss_weights(args)
    means = global_means(terms)
    zero = torch.zeros_like(means["msm"])
    if "msm" not in weights:
        del means["msm"]
    if args.ar:  # (text + control + w * video) / (2 + w), where w is --loss_img_weight
        return sum((weights[name] * means[name] for name in weights), zero), means

    means = dict.fromkeys(TERMS, zero) | means  # a term that is switched off is 0
    msm, rel, vid, dis = means["msm"], means["rel"], means["vid"], means["dis"]
    loss = args.beta_msm * msm + args.beta_rel * rel + args.beta_vid * vid + args.beta_dis * dis
    return loss, means


# ----------------------------------------------------------------------------------- evaluation


def accuracy(true_logits: Tensor, wrong_logits: Tensor) -> Tensor:
    return ((true_logits > 0).float() + (wrong_logits <= 0).float()) / 2


def count_codes(vqgan: VQGAN, footage: Footage, args: Namespace) -> list[int]:
    """How often each code occurs in evenly spaced frames."""
    counts = torch.zeros(vqgan.codes, dtype=torch.long, device=distributed.device())
    for frames in Frames(footage, limit=BASELINE_FRAMES).batches(args):
        counts += vqgan.encode(frames).flatten().bincount(minlength=vqgan.codes)
    return distributed.all_sum(counts).tolist()


def evaluate(
    model: VideoModel, samples: Samples, code_counts: list[int] | None, args: Namespace
) -> dict[str, float]:
    """`msm_baseline` is the loss of ignoring the input, and predicting each code's frequency by
    the training set's `code_counts`."""
    odds = torch.tensor(code_counts or [], device=distributed.device()) + 1  # 1 for unseen codes
    surprise = -(odds / odds.sum()).log()  # [K]
    is_demo = args.demo and not (args.val_folder or args.val_captions)

    def score(batch: Batch) -> Batch:
        """For each clip, the sum and the count [B, 2] of each score, and any features for KID."""
        x = prepare(batch, model, training=False)
        logits = model(x)
        terms = loss_terms(logits, x, model, skip_all_masked=True)
        scores = {"msm": terms["msm"]}
        for name in sorted(terms.keys() & {"rel", "vid"}):
            scores[f"{name}_acc"] = accuracy(logits[name], logits[f"wrong_{name}"]), terms[name][1]
        if not args.ar:
            scores["dis"] = dis_loss(logits["msm"], x, model.vae.quantize.embedding.weight)
        if code_counts:
            scores["msm_baseline"] = surprise[x["target"]], x["masked"]

        rows, real = {"index": batch["index"]}, batch["target"]
        if is_demo or args.kid_backbone:
            generated = sampling.generate(model, x["prefix"], args, int(batch["index"][0]))
            reconstructed = model.vae.decode(x["target"].unflatten(1, (args.num_targets, -1)))
        if is_demo:  # colour, direction and digit
            scores |= judge_samples(generated, real)
            scores |= judge_digits(generated, reconstructed, real, batch["caption"], args)
        if args.kid_backbone:
            rows["kid"] = kid_features(args.kid_backbone, generated, reconstructed, real)
        for name, (values, counted) in scores.items():
            pairs = torch.stack([values.double() * counted, counted], 1)
            rows[name] = pairs.view(len(real), 2, -1).sum(2)
        return rows

    with evaluating(model, args):  # the batches are equal on any world size
        rows = gather(map(score, EvalLoader(samples, args, args.batch_size)))
    others = kid_metrics(rows.pop("kid")) if args.kid_backbone else {}
    others["clips"] = len(rows.pop("index"))
    return {name: float(x[:, 0].sum() / x[:, 1].sum()) for name, x in rows.items()} | others


def validate(run: Run, model: VideoModel, val: Samples, code_counts: list[int]) -> None:
    metrics = evaluate(model, val, code_counts, run.args)
    if distributed.is_main() and (batch := as_batch(examples(val, run.args.n_sample))):
        with evaluating(model, run.args):
            report.show_samples(run, model, batch, prefix_ids(batch, model), sampling)
    report.draw_baselines(run, metrics)
    run.log_eval(metrics, score=-metrics["msm"])
    if "msm" in model.terms:
        source = report.MSM_BASELINE
        run.compare("msm", metrics["msm"], metrics["msm_baseline"], source, lower_is_better=True)


def eval_checkpoint(args: Namespace) -> None:
    saved = SavedModel(args.checkpoint)
    if not saved.has_transformer:
        return vqgan_stage.eval_vqgan_checkpoint(args, saved.about.get("mean_frame"))
    with shared_by_ranks():
        videos = data.read_validation_data(args)
    frozen = FrozenModels(args, saved)
    val = Samples(videos, frozen, args, training=False)
    check_kid(args, len(val))
    model = restore(args, saved, frozen)
    print_metrics(evaluate(model, val, saved.about.get("code_counts"), args))


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    stage = vqgan_stage.stored_stage(args)
    if stage == "vqgan":  # --resume names a run of --mode train_vae
        return vqgan_stage.train_vae(args)

    # Whatever can fail comes before the first stage, which may take days.
    with shared_by_ranks():
        sets = data.read_training_data(args)  # both stages share this split
    if stage != "transformer":
        args.resume_from = None  # the first stage is not over, and resumes from RUN/vqgan
    source = args.resume_from or args.dalle_path
    saved = SavedModel(source) if source else None
    if saved and "mask_sep" not in args.given:
        args.mask_sep = saved.mask_sep
    captions = [caption for lines in sets.train.captions for caption in lines]
    frozen = FrozenModels(args, saved, captions)
    samples = Samples(sets.train, frozen, args, training=True)
    val = Samples(sets.val, frozen, args, training=False)
    test = Samples(sets.test, frozen, args, training=False) if sets.test else None
    loader = TrainLoader(samples, args, drop_last=True)
    check_kid(args, len(val))
    if test:
        check_kid(args, len(test), "test")
    schedule = LRSchedule(args)
    seed_everything(args.seed + 1)
    blocks = new_blocks(args)
    if not saved and args.which_transformer != "scratch":
        tower = args.which_transformer.removeprefix("openai_clip_")
        layers.load_clip_blocks(blocks, tower, args.openai_clip_model_path)

    # The first stage trains a VQGAN, unless one is given.
    frozen.vae = frozen.vae or vqgan_stage.first_stage(args, sets)

    seed_everything(args.seed + 2)  # the same weights, whether or not that stage has just run
    model = new_model(args, frozen, blocks)
    if saved:
        saved.add_control_tables(model)
        saved.load_into(model)
    del saved  # frees its copy of the weights
    model.to(distributed.device())
    if args.grad_checkpointing:
        blocks.use_checkpointing()
    if args.token_cache and samples.least_share == 1:  # random crops cannot be cached
        samples.cache_tokens(model)
    net = distributed.wrap(model, args.compile)  # the same weights, under DDP and torch.compile
    trainable = trainable_parameters(model)
    optimizer = shard(new_optimizer(trainable, args), args.shard_optimizer)
    log.info(
        f"transformer: {count_parameters(model, trainable=True):,} parameters, "
        f"{count_parameters(blocks):,} of them in the blocks; peak rate {args.learning_rate:.3g}"
    )

    about = frozen.about
    state = {"rate": schedule.state, "about": about, "seen": sets.seen}
    with Run(args, sets.describe(), model=model, optimizer=optimizer, **state) as run:
        frozen.store_language_model(run.folder)
        vqgan_stage.compare_first_stage(run)
        if "code_counts" not in about:
            about["code_counts"] = count_codes(model.vae, sets.train.main_footage, args)
        code_counts = about["code_counts"]
        if run.step == 0:
            run.step = args.start_iter
            metrics = evaluate(model, val, code_counts, args)
            report.draw_baselines(run, metrics)
            run.log_eval(metrics)  # with no score, so that best.pt is a trained model
        for batch in run.batches(loader):
            inputs = prepare(batch, model, training=True)
            with run.forward(net):  # in mixed precision
                logits = net(inputs)
            terms = loss_terms(logits, inputs, model, args.rel_no_fully_masked)
            loss, means = training_loss(terms, args)
            if run.backward(loss):  # true once an update's gradients are complete and finite
                if args.clip_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.clip_grad_norm, run.grad_norm)
                lr = schedule.at(run.step)
                set_lr(optimizer, lr)
                optimizer.step()
                schedule.observe(loss)
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss, **means)
            if run.eval_due:
                validate(run, model, val, code_counts)
            if run.test_due and test:
                run.log_test(evaluate(model, test, code_counts, args))
    prompt = ["--input", sets.val.captions[0][0], "--output", run.folder / "clips"]
    command = command_line("--mode", "predict", "--checkpoint", run.folder, *prompt)
    log.info(f"to make clips: {command}")


# ------------------------------------------------------------------------ prediction and export


def clip_maker(args: Namespace) -> ClipMaker:
    saved = SavedModel(args.checkpoint)
    model = restore(args, saved, FrozenModels(args, saved))
    return ClipMaker(model, prefix_ids, sampling.generate, args)


def load(
    path: str | Path, device: str | torch.device | None = None, bpe_path: str | Path | None = None
) -> ClipMaker:
    """The model of a run, a checkpoint or an export, or a published dalle.pt with its `bpe_path`.
    `load(path).predict(["a prompt"])` gives a clip for each prompt: uint8 [T, S, S, 3]."""
    more = [f"--bpe_path={bpe_path}"] if bpe_path else []
    with loading(lambda argv: parse_args(argv + more), path, device) as args:
        return clip_maker(args)


def predict(args: Namespace) -> None:
    prompts = read_prompts(args)
    write_predictions(clip_maker(args), prompts, args)


def export(args: Namespace) -> None:
    export_model(args)


def main() -> None:
    modes = {"train": train, "train_vae": vqgan_stage.train_vae, "eval": eval_checkpoint}
    launch(parse_args, **modes, predict=predict, export=export)


if __name__ == "__main__":
    main()
