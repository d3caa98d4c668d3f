"""XKD: a video encoder and an audio encoder from unlabelled videos with sound. Each is a masked
autoencoder that also predicts the output of the other one's moving-average teacher.

    bash launch.sh train_xkd.py                                    # the demo: a minute on a CPU
    bash launch.sh train_xkd.py --data_dir videos/ --transcode     # the published recipe
    bash launch.sh train_xkd.py --mode export --checkpoint RUN --output backbones/
    bash launch.sh train_xkd.py --mode predict --checkpoint RUN --input new/ --output features.npz

Sarkar and Etemad, AAAI 2024, arXiv:2211.13929. The manual is docs/xkd.md.
"""

import copy
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.data import audio
from common.data.arrays import write_arrays
from common.data.files import output_file
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.video_index import Videos, index_videos
from common.errors import UserError, refuse_if
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader, examples, gather
from common.methods.xkd import augment as clip_augment
from common.methods.xkd.augment import ClipAugment
from common.methods.xkd.data import (
    MODALITIES,
    ClipReader,
    Pair,
    PlainClips,
    Shapes,
    add_data_flags,
    as_picture,
    read_training_data,
    spectrograms,
)
from common.methods.xkd.model import (
    Backbone,
    Transformer,
    patchify,
    pick,
    read_backbones,
    transformer_size,
    unpatchify,
    xavier_,
)
from common.methods.xkd.probes import linear_probe
from common.methods.xkd.published import XKDParser
from common.optim import (
    adamw,
    clip_each_,
    count_parameters,
    ema_update_,
    set_lr,
    shard,
    trainable_parameters,
)
from common.precision import evaluating, full_precision
from common.report import Picture
from common.resume import stored_args
from common.run import Run, print_metrics
from common.schedules import cosine

OTHER = {"video": "audio", "audio": "video"}

# ---------------------------------------------------------------------------------------- flags

VARIANTS: dict[str, dict[str, Any]] = {
    "XKD": {"local_views": 1, "video_teacher_temp": 0.1, "audio_teacher_temp": 0.07},
    "MATS": {"local_views": 3, "video_teacher_temp": 0.1, "audio_teacher_temp": 0.07},
    "MAS": {
        "local_views": 3,
        "video_warmup_teacher_temp": 0.09,
        "video_teacher_temp": 0.11,
        "audio_warmup_teacher_temp": 0.04,
        "audio_teacher_temp": 0.06,
    },
}
TINY = {
    "clip_duration": 1.0,
    "video_fps": 4.0,
    "crop_size": 16,
    "audio_fps": 8000,
    "n_fft": 256,
    "hop_length": 126,
    "n_mels": 32,
    "video_temporal_ratio": 2.0,
    "audio_temporal_ratio": 4 / 3,
    "spatial_ratio": 1.0,
    "global_crop_scale": [0.85, 1.0],
    "local_crop_scale": [0.75, 1.0],
    "global_color": [0.0] * 4,
    "local_color": [0.0] * 4,
    "global_p_flip": 0.0,
    "local_p_flip": 0.0,
    "local_p_gray": 0.0,
    "local_p_blur": 0.0,
    "freq_scale": [0.85, 1.15],
    "time_scale": [0.85, 1.15],
    "encoder": "48,2,2",
    "decoder": "16,1,2",
    "head": [64, 32, 256],
    "vid_patch_temporal": 2,
    "vid_patch_spatial": [8, 8],
    "spec_patch_spatial": [32, 8],
    **{f"{m}_mask_ratio": 0.5 for m in MODALITIES},
    **{f"{m}_teacher_temp": 0.35 for m in MODALITIES},
    **{f"{m}_student_temp": 1.0 for m in MODALITIES},
    **{f"{m}_ema": 0.99 for m in MODALITIES},
    "base_lr": 2e-3,
    "warmup_epochs": 12,
    "weight_decay": 0.05,
    "epochs": 70,
    "batch_size": 32,
    "eval_every": 10,
    "workers": 0,
}


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = XKDParser(__doc__, method="xkd", presets={"tiny": TINY}, data_flags=["data_dir"])
    parser.set_defaults(epochs=800, batch_size=256, workers=8, log_every=100, eval_every=10)
    whole, count = flags.positive_int, flags.non_negative_int
    positive, amount = flags.positive_float, flags.non_negative_float
    share, switch = flags.share, flags.boolean
    add_data_flags(parser)

    add = parser.group("views", modes=["train"])
    add("--teacher_view", "global", "the published code uses local", choices=["global", "local"])
    add("--local_views", None, "for each modality; 1, or 3 in MAS and MATS", type=count)
    add("--spatial_ratio", 1.16, "global side / local side", type=positive)
    for m, ratio in zip(MODALITIES, (0.85, 0.8), strict=True):
        add(f"--{m}_temporal_ratio", 4.0, "global duration / local duration", type=positive)
        add(f"--{m}_mask_ratio", ratio, "share of the global view that is hidden", type=share)
    for view, area, grey, blur, gain in (
        ("global", [0.2, 1.0], 0.0, 0.0, 0.1),
        ("local", [0.08, 0.4], 0.2, 0.5, 0.2),
    ):
        jitter = "jitter of brightness, contrast, saturation and hue"
        add(f"--{view}_crop_scale", area, "range of the crop's area", type=share, nargs=2)
        add(f"--{view}_color", [0.4, 0.4, 0.4, 0.2], jitter, type=share, nargs=4)
        add(f"--{view}_p_flip", 0.5, "chance of mirroring", type=share)
        add(f"--{view}_p_gray", grey, "chance of greyscale", type=share)
        add(f"--{view}_p_blur", blur, "chance of blur", type=share)
        add(f"--{view}_vol", gain, "jitter of the sound's gain", type=share)
    add("--virtual_crop_scale", [1.0, 1.5], "local spectrogram's canvas", type=positive, nargs=2)
    add("--freq_scale", [0.6, 1.5], "range of its crop's height", type=positive, nargs=2)
    add("--time_scale", [0.6, 1.5], "range of its crop's width", type=positive, nargs=2)

    add = parser.group("model")
    add("--variant", "XKD", "MAS: students share blocks; MATS: teachers too", choices=VARIANTS)
    add("--encoder", "base_encoder", "large_encoder, or WIDTH,DEPTH,HEADS")
    add("--decoder", "base_decoder", "large_decoder, or WIDTH,DEPTH,HEADS")
    add("--head", [2048, 256, 8192], "hidden, bottleneck and output widths", type=whole, nargs=3)
    add("--vid_patch_temporal", 4, "frames a patch", type=whole)
    add("--vid_patch_spatial", [16, 16], "its height and width", type=whole, nargs=2)
    add("--spec_patch_spatial", [4, 16], "bands and steps a patch", type=whole, nargs=2)
    add("--cm_attn_mode", "mean", "how attention is refined", choices=["mean", "softmax"])

    add = parser.group("training", modes=["train"])
    add("--init", [], "start from these backbones, ours or published", type=flags.path, nargs="*")
    add("--recon_coeff", 5.0, "weight of reconstruction", type=amount)
    add("--align_coeff", 1.0, "weight of alignment; small models collapse without", type=amount)
    add("--cmkd_coeff", 1.0, "weight of distillation", type=amount)
    add("--mmd_group", 32, "clips that are aligned together", type=whole)
    add("--norm_pix_loss", True, "reconstruct standardised patches", type=switch)
    add("--center_momentum", [0.9, 0.9], "of the video and audio centres", type=share, nargs=2)
    for m in MODALITIES:
        add(f"--{m}_student_temp", 0.1, "the student's temperature", type=positive)
        add(f"--{m}_teacher_temp", None, "lower is sharper; set by --variant", type=positive)
        add(f"--{m}_warmup_teacher_temp", None, "its value in the first epoch", type=positive)
        add(f"--{m}_temp_epochs", 30, "epochs from that to the other", type=count)
        add(f"--{m}_ema", 0.997, "the teacher's momentum; lower it for short runs", type=share)
        add(f"--{m}_ema_final", 1.0, "and at the end", type=share)
    add("--base_lr", 1e-4, "peak rate; it is not scaled with the batch", type=positive)
    add("--warmup_lr", 0.0, "first rate", type=amount)
    add("--final_lr", 0.0, "last rate", type=amount)
    add("--warmup_epochs", 30, "epochs until the peak", type=count)
    add("--weight_decay", 0.3, "at the start", type=amount)
    add("--weight_decay_final", None, "at the end; by default the same", type=amount)
    add("--betas", [0.9, 0.95], "of AdamW", type=share, nargs=2)
    add("--clip_grad", 0.3, "largest norm of each tensor's gradient; 0 is off", type=amount)
    add("--freeze_last_layer", 0, "epochs for which the heads' last layers rest", type=count)
    flags.add_grad_checkpointing(parser)
    add = parser.group("logging and saving", kind="free", modes=["train"])
    add("--export_every", 50, "epochs between exports; the end has one too", type=whole)

    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--weights", "student", "which of a run's backbones", choices=["student", "teacher"])
    add("--clips", 3, "evenly spaced clips to average over", type=whole)
    args = parser.resolve(argv)

    for name, value in VARIANTS[args.variant].items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    check_flags(args)
    return args


def check_flags(args: Namespace) -> None:
    transformer_size(args.encoder, "encoder")
    transformer_size(args.decoder, "decoder")
    shapes = Shapes(args)
    has_local = args.local_views > 0 and args.mode == "train"
    shapes.check(has_local)
    shortest = shapes.local_samples if has_local else shapes.samples
    ratios = args.video_temporal_ratio, args.audio_temporal_ratio, args.spatial_ratio
    weight = args.recon_coeff + args.align_coeff + args.cmkd_coeff
    refuse_if(min(ratios) < 1, "--spatial_ratio and --*_temporal_ratio must be 1 or more")
    refuse_if(min(args.virtual_crop_scale) < 1, "--virtual_crop_scale must be 1 or more")
    refuse_if(args.n_fft >= 2 * shortest, f"--n_fft must be below {2 * shortest}, twice a view")
    refuse_if(args.n_fft % 2, "--n_fft must be even")
    if args.teacher_view == "local":
        refuse_if(not args.local_views, "--teacher_view local needs --local_views 1 or more")
    refuse_if(not weight, "--recon_coeff, --align_coeff and --cmkd_coeff cannot all be 0")
    refuse_if(args.eval_clips == 1, "--eval_clips must be 0, or 2 or more")
    refuse_if(max(args.betas) == 1, "--betas must be below 1")
    for m, tokens in shapes.tokens.items():
        message = f"--{m}_mask_ratio must hide some of the {tokens} patches, but not all"
        refuse_if(not 0 < shapes.visible[m] < tokens, message)
    for name in ("global_crop_scale", "local_crop_scale", "freq_scale", "time_scale"):
        low, high = getattr(args, name)
        refuse_if(low > high, f"--{name} takes the lower number first")


def warn_of_flags(args: Namespace) -> None:
    if args.warmup_epochs > args.epochs:
        log.warn("--warmup_epochs is above --epochs, so the rate never reaches --base_lr")
    for m in MODALITIES:
        ramps = getattr(args, f"{m}_warmup_teacher_temp")
        if ramps and getattr(args, f"{m}_temp_epochs") > args.epochs:
            log.warn(f"--{m}_temp_epochs is above --epochs, so the temperature never settles")
    if args.gradient_accumulation_steps > 1 and args.batch_size % args.mmd_group:
        log.warn("--batch_size is no multiple of --mmd_group, so accumulation changes the loss")


# -------------------------------------------------------------------------------------- samples


class Samples:
    """Training clips. `load` cuts the views in a worker; `views` finishes them on the device."""

    def __init__(self, videos: Videos, args: Namespace) -> None:
        self.videos, self.args, self.shapes = videos, args, Shapes(args)
        self.reader = ClipReader(videos, self.shapes.whole["video"][0], self.shapes.samples, args)
        names = ("crop_scale", "color", "p_flip", "p_gray", "p_blur")
        self.whole, self.local = (
            ClipAugment(sizes["video"][1], *(getattr(args, f"{view}_{name}") for name in names))
            for view, sizes in (("global", self.shapes.whole), ("local", self.shapes.local))
        )
        self.partners = np.random.default_rng(args.seed).permutation(len(videos))

    def __len__(self) -> int:
        return len(self.videos) * self.args.clips_per_video

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, shapes, index = self.args, self.shapes, index % len(self.videos)
        frames, wave = self.reader.read(index, rng.random(), rng.random())
        if args.shuffle_pairs:
            _, wave = self.reader.read(self.partners[index], rng.random())
        sample = {
            "video": self.whole.crop(frames, rng),
            "colour": self.whole.draw(rng),
            "audio": wave * rng.uniform(1 - args.global_vol, 1 + args.global_vol),
            # The first patches of each order are the visible ones.
            **{f"{m}_order": rng.permutation(shapes.tokens[m]) for m in MODALITIES},
        }
        length, samples = shapes.local["video"][0], shapes.local_samples
        for view in range(args.local_views):
            first = rng.integers(len(frames) - length + 1)
            sample[f"video{view}"] = self.local.crop(frames[first : first + length], rng)
            sample[f"colour{view}"] = self.local.draw(rng)
            first = 100 * rng.integers((len(wave) - samples) // 100 + 1)
            gain = rng.uniform(1 - args.local_vol, 1 + args.local_vol)
            sample[f"audio{view}"] = wave[first : first + samples] * gain
            scales = [args.freq_scale, args.time_scale]
            sample[f"box{view}"] = audio.draw_spectrogram_box(
                rng, shapes.local["audio"], args.virtual_crop_scale, scales
            )
        return sample

    def views(self, batch: Batch) -> tuple[Pair, Pair, Pair]:
        """The global views [B, ...], the local ones [L * B, ...], and the orders of masking."""
        pixels = self.whole.recolour(batch["video"], batch["colour"])
        whole = {
            "video": clip_augment.normalise(pixels),
            "audio": spectrograms(batch["audio"], self.args),
        }
        local = {}
        if self.args.local_views:
            clips, colours, waves, boxes = (
                torch.cat([batch[f"{name}{view}"] for view in range(self.args.local_views)])
                for name in ("video", "colour", "audio", "box")
            )
            local["video"] = clip_augment.normalise(self.local.recolour(clips, colours))
            local["audio"] = audio.crop_spectrograms(spectrograms(waves, self.args), boxes)
        return whole, local, {m: batch[f"{m}_order"] for m in MODALITIES}


# ---------------------------------------------------------------------------------------- model


class Head(nn.Module):
    """DINO's projection head, with one LayerNorm for both hidden layers and standardised logits."""

    def __init__(self, width: int, hidden: int, bottleneck: int, outputs: int) -> None:
        super().__init__()
        norm = nn.LayerNorm(hidden)
        layers = [
            nn.Linear(width, hidden),
            nn.Linear(hidden, hidden),
            nn.Linear(hidden, bottleneck),
        ]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], norm, nn.GELU(), layers[1], norm, nn.GELU(), layers[2])
        self.last_layer = nn.Linear(bottleneck, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.normalize(self.mlp(x).float(), dim=-1)
        with full_precision(x.device):  # the temperatures would magnify half-precision rounding
            logits = F.linear(x, F.normalize(self.last_layer.weight, dim=1))
            return F.layer_norm(logits, logits.shape[-1:])


class Network(nn.Module):
    """A student or a teacher."""

    def __init__(self, modality: str, args: Namespace) -> None:
        super().__init__()
        self.backbone = make_backbone(modality, args)
        self.head = Head(self.backbone.width, *args.head)


def make_backbone(modality: str, args: Namespace) -> Backbone:
    shapes, size = Shapes(args), transformer_size(args.encoder, "encoder")
    return Backbone(shapes.whole[modality], shapes.patch[modality], *size)


class Decoder(nn.Module):
    def __init__(self, backbone: Backbone, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(backbone.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + math.prod(backbone.grid), width))
        self.transformer = Transformer(width, depth, heads)
        self.output = nn.Linear(width, backbone.patch_values)
        self.apply(xavier_)

    def forward(self, encoded: Tensor, order: Tensor) -> Tensor:
        """CLS and the first patches of `order` -> the values of the rest of `order`."""
        seen = encoded.shape[1]
        blanks = self.mask_token.expand(len(order), 1 + order.shape[1] - seen, -1)
        # Attention ignores order, so the positions go to the tokens and nothing is unshuffled.
        positions = pick(self.positions, F.pad(order + 1, (1, 0)))
        x = torch.cat([self.embed(encoded), blanks], dim=1) + positions
        return self.output(self.transformer(x)[:, seen:])


def refine(tokens: Tensor, attention: Tensor, other: Tensor, mode: str) -> Tensor:
    """Pool tokens [B, N, D] by cross-modal attention, keeping the length of their plain mean.

    That is the outer product of the two CLS attentions [B, heads, patches], averaged over the
    other modality's patches. So the other modality gives one number a head.
    """
    cross = attention * other.mean(2, keepdim=True)
    if mode == "softmax":
        cross = cross.softmax(2)
    else:
        cross = cross / attention.mean(2, keepdim=True).clamp(min=1e-30)
    pooled = (cross.mean(1)[..., None] * tokens).mean(1)
    return F.normalize(pooled, dim=1, eps=1e-30) * tokens.mean(1).norm(dim=1, keepdim=True)


class XKD(nn.Module):
    centres: Tensor
    logit_sums: Tensor
    clips_seen: Tensor

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args, self.visible = args, Shapes(args).visible
        self.student = {m: Network(m, args) for m in MODALITIES}
        if args.variant != "XKD":
            self.student["audio"].backbone.encoder = self.student["video"].backbone.encoder
        self.teacher = {m: copy.deepcopy(self.student[m]).requires_grad_(False) for m in MODALITIES}
        if args.variant == "MATS":
            self.teacher["audio"].backbone.encoder = self.teacher["video"].backbone.encoder
        self.students, self.teachers = nn.ModuleDict(self.student), nn.ModuleDict(self.teacher)
        size = transformer_size(args.decoder, "decoder")
        decoders = {m: Decoder(self.student[m].backbone, *size) for m in MODALITIES}
        self.decoders = nn.ModuleDict(decoders)
        self.register_buffer("centres", torch.zeros(2, args.head[2]))
        # The teachers' logits since the last update, over all ranks and forward passes.
        self.register_buffer("logit_sums", torch.zeros(2, args.head[2]), persistent=False)
        self.register_buffer("clips_seen", torch.zeros(()), persistent=False)

    def forward(self, whole: Pair, local: Pair, orders: Pair) -> tuple[Pair, Pair, Pair]:
        """The hidden patches as predicted, student logits [1 + L, B, K], teacher logits [B, K]."""
        size = len(whole["video"])
        first_local = {m: views[:size] for m, views in local.items()}
        teacher = self.teach(first_local if self.args.teacher_view == "local" else whole)
        predicted, student = {}, {}
        for m, network in self.student.items():
            encoded = network.backbone(whole[m], orders[m][:, : self.visible[m]])
            predicted[m] = self.decoders[m](encoded, orders[m])
            pooled = encoded[:, 1:].float().mean(1)
            if local:
                pooled = torch.cat([pooled, network.backbone.features(local[m])])
            student[m] = network.head(pooled).unflatten(0, (-1, size))
        return predicted, student, teacher

    @torch.no_grad()
    def teach(self, views: Pair) -> Pair:
        seen = {m: self.teacher[m].backbone.tokens_and_attention(views[m]) for m in MODALITIES}
        return {
            m: self.teacher[m].head(refine(*seen[m], seen[OTHER[m]][1], self.args.cm_attn_mode))
            for m in MODALITIES
        }

    def targets(self, teacher: Pair, temperatures: dict[str, float]) -> Pair:
        return {
            m: ((teacher[m] - centre) / temperatures[m]).softmax(-1)
            for m, centre in zip(MODALITIES, self.centres, strict=True)
        }

    def observe(self, teacher: Pair, targets: Pair) -> dict[str, Tensor]:
        """Note the teachers' logits for the centres, and return their targets' entropies."""
        rows = torch.stack([pair[m] for pair in (teacher, targets) for m in MODALITIES])
        sums, clips = distributed.all_sum(rows.sum(1)), rows.shape[1] * distributed.world_size()
        self.logit_sums += sums[:2]
        self.clips_seen += clips
        return entropies(targets, dict(zip(MODALITIES, sums[2:] / clips, strict=True)))

    def use_checkpointing(self) -> None:
        for module in self.modules():
            if isinstance(module, Transformer):
                module.use_checkpointing()

    def update_teachers(self, momenta: dict[str, float]) -> None:
        # The blocks that MATS shares move twice, so their momentum is the product, as published.
        for i, m in enumerate(MODALITIES):
            ema_update_(self.teacher[m].parameters(), self.student[m].parameters(), momenta[m])
            mean = self.logit_sums[i] / self.clips_seen
            self.centres[i].lerp_(mean, 1 - self.args.center_momentum[i])
        self.logit_sums.zero_()
        self.clips_seen.zero_()


def start_from(model: XKD, paths: list[str]) -> None:
    """Load backbones into the students and their teachers."""
    found = [(path, *item) for path in paths for item in read_backbones(path, "student").items()]
    for path, m, weights in found:
        checkpoint.load_weights(model.student[m].backbone, weights, path)
    for path, m, weights in found:
        loaded = model.student[m].backbone.state_dict()
        if not all(loaded[name].equal(value.float()) for name, value in weights.items()):
            raise UserError(
                f"--init: a later file overwrites {path}. Give one file a modality, and with "
                "--variant MAS or MATS only files that have the same blocks."
            )
    model.teachers.load_state_dict(model.students.state_dict())


def restore(args: Namespace) -> XKD:
    path = checkpoint.find(args.checkpoint)
    saved = checkpoint.load(path)
    if "step" not in saved or "model" not in saved:
        raise UserError(f"--mode {args.mode} needs a training checkpoint, and {path} is not one")
    model = XKD(args)
    checkpoint.load_weights(model, saved["model"], path)
    return model.to(distributed.device())


# ----------------------------------------------------------------------------------------- loss


def moments(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(-1, keepdim=True), (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def reconstruction_loss(predicted: Tensor, patches: Tensor, standardise: bool) -> Tensor:
    if standardise:
        mean, deviation = moments(patches)
        patches = (patches - mean) / deviation
    return F.mse_loss(predicted.float(), patches)


def distillation_loss(student: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Every student view [views, B, K] predicts the other modality's targets [B, K]."""
    return -(targets * (student / temperature).log_softmax(-1)).sum(-1).mean()


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """Squared maximum mean discrepancy between two sets of rows, under seven Gaussian kernels."""
    rows = torch.cat([x, y])
    gram = rows @ rows.T
    # With the norms taken from this same product, a row's distance to itself is exactly 0.
    distances = F.relu(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram)
    gammas = torch.logspace(-3, 3, 7, device=x.device)
    exponents = (-gammas[:, None, None] * distances).clamp(min=-40)  # underflow is slow on a CPU
    kernel = exponents.exp().sum(0)
    n = len(x)
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def alignment_loss(video: Tensor, sound: Tensor, group: int) -> Tensor:
    """The MMD of logits [views, B, K] within each `group` clips of the global batch.

    Its strength depends on the number of rows, so that must not depend on the world size.
    """
    logits = torch.stack([video, sound]).permute(2, 0, 1, 3)  # [B, 2, views, K]
    if len(logits) % group:  # groups cross ranks
        logits = distributed.all_cat(logits)
    losses = [
        mmd(part[:, 0].flatten(0, 1), part[:, 1].flatten(0, 1)) * len(part)
        for part in logits.split(group)
    ]
    return torch.stack(losses).sum() / len(logits)


def losses(
    model: XKD, whole: Pair, orders: Pair, outputs: tuple[Pair, Pair, Pair], targets: Pair
) -> dict[str, Tensor]:
    """The six terms, and their weighted mean as "loss"."""
    args, (predicted, student, teacher) = model.args, outputs
    terms = {}
    for m in MODALITIES:
        patches = patchify(whole[m], model.student[m].backbone.patch)
        hidden = pick(patches, orders[m][:, model.visible[m] :])
        terms[f"recon_{m}"] = reconstruction_loss(predicted[m], hidden, args.norm_pix_loss)
        temperature = getattr(args, f"{m}_student_temp")
        terms[f"cmkd_{m}"] = distillation_loss(student[m], targets[OTHER[m]], temperature)
    terms["align_student"] = alignment_loss(student["video"], student["audio"], args.mmd_group)
    terms["align_teacher"] = alignment_loss(
        teacher["video"][None], teacher["audio"][None], args.mmd_group
    )
    weights = {kind: getattr(args, f"{kind}_coeff") for kind in ("recon", "cmkd", "align")}
    weighted = torch.stack([weights[name.split("_")[0]] * term for name, term in terms.items()])
    return {"loss": weighted.sum() / (2 * sum(weights.values())), **terms}


def entropies(targets: Pair, means: Pair) -> dict[str, Tensor]:
    """Of each clip's target, and of the mean target. They differ by what targets say of a clip."""
    return {
        f"{name}_{m}": torch.special.entr(values[m]).sum(-1).mean()
        for name, values in (("entropy", targets), ("batch_entropy", means))
        for m in MODALITIES
    }


def teacher_temperatures(args: Namespace, epoch: int) -> dict[str, float]:
    result = {}
    for m in MODALITIES:
        final, epochs = getattr(args, f"{m}_teacher_temp"), getattr(args, f"{m}_temp_epochs")
        first = getattr(args, f"{m}_warmup_teacher_temp") or final
        result[m] = cosine(epoch, epochs, final, final, warmup=epochs, start=first)
    return result


# ----------------------------------------------------------------------------------- evaluation


def encode(model: XKD, clips: PlainClips, with_logits: bool) -> dict[str, Tensor]:
    """Labels, the students' features and perhaps all logits, of every clip, on every rank."""

    def outputs(batch: Batch) -> Batch:
        inputs = clips.inputs(batch)
        part = {"index": batch["index"], "label": batch["label"]}
        part |= {m: model.student[m].backbone.features(inputs[m]) for m in MODALITIES}
        if with_logits:
            part |= {f"{m}_student": model.student[m].head(part[m]) for m in MODALITIES}
            part |= {f"{m}_teacher": logits for m, logits in model.teach(inputs).items()}
        return part

    with evaluating(model, model.args):
        return gather(map(outputs, clips.loader))


def pair_gap(student: Tensor, targets: Tensor, temperature: float) -> float:
    """The distillation loss over all mismatched pairs, less that over the true pairs."""
    log_p = (student / temperature).log_softmax(-1)
    true = -(targets * log_p).sum(1).mean()
    any_pair = -(targets.mean(0) * log_p.mean(0)).sum()
    return float(any_pair - true) * len(student) / max(len(student) - 1, 1)


def retrieval(video: Tensor, sound: Tensor, labels: Tensor) -> dict[str, float]:
    """Recall by the cosine of centred logits. A hit is a clip of the same label."""
    video, sound = (F.normalize(x - x.mean(0), dim=1) for x in (video, sound))
    similarity = sound @ video.T
    metrics = {"r1_chance": float((labels[:, None] == labels).float().mean())}
    for name, scores in (("a2v", similarity), ("v2a", similarity.T)):
        hits = labels[scores.topk(min(5, len(labels))).indices] == labels[:, None]
        metrics |= {f"{name}_r{k}": float(hits[:, :k].any(1).float().mean()) for k in (1, 5)}
    return metrics


def evaluate(model: XKD, val: PlainClips, known: PlainClips | None) -> dict[str, float]:
    args, out = model.args, encode(model, val, with_logits=True)
    teacher = {m: out[f"{m}_teacher"].to(distributed.device()) for m in MODALITIES}
    final = {m: getattr(args, f"{m}_teacher_temp") for m in MODALITIES}
    targets = {m: values.cpu() for m, values in model.targets(teacher, final).items()}
    gaps = [
        pair_gap(out[f"{m}_student"], targets[OTHER[m]], getattr(args, f"{m}_student_temp"))
        for m in MODALITIES
    ]
    metrics = {"pair_gap": sum(gaps) / 2}
    labels = out["label" if known else "index"]
    metrics |= retrieval(out["video_student"], out["audio_student"], labels)
    if known:
        fit = encode(model, known, with_logits=False)
        for m in MODALITIES:
            metrics[f"{m}_probe"] = linear_probe(fit[m], fit["label"], out[m], labels)
    means = {m: targets[m].mean(0) for m in MODALITIES}
    metrics |= {name: float(value) for name, value in entropies(targets, means).items()}
    return metrics | {"clips": len(labels)}


def warn_of_collapse(metrics: dict[str, float], outputs: int) -> None:
    for m in MODALITIES:
        each, overall = metrics[f"entropy_{m}"], metrics[f"batch_entropy_{m}"]
        if overall - each < 0.1:
            remedy = "lower" if each > math.log(outputs) / 2 else "raise"
            log.warn(
                f"the {m} teacher has collapsed: all clips get nearly the same target (entropy "
                f"{each:.2f}; uniform is {math.log(outputs):.2f}). If this lasts, {remedy} "
                f"--{m}_teacher_temp, and check that sound and picture belong together."
            )


def pictures(model: XKD, val: PlainClips) -> list[Picture]:
    """Input, masked input and reconstruction: animated for video, and still for spectrograms."""
    result, rng = [], np.random.default_rng(0)
    for sample in examples(val, 4):
        name = val.videos.paths[sample["index"]].name
        for m, x in val.inputs(sample).items():
            backbone, count = model.student[m].backbone, model.visible[m]
            patches = patchify(x, backbone.patch)
            order = torch.from_numpy(rng.permutation(patches.shape[1]))[None].to(x.device)
            with evaluating(model, model.args):
                guess = model.decoders[m](backbone(x, order[:, :count]), order).float()
            hidden = order[0, count:]
            if model.args.norm_pix_loss:  # it predicts a patch's pattern, and not its level
                mean, deviation = moments(patches[:, hidden])
                guess = guess * deviation + mean
            masked, filled = patches.index_fill(1, hidden, 0), patches.index_copy(1, hidden, guess)
            panels = [unpatchify(p, backbone.patch, x.shape[2:]) for p in (patches, masked, filled)]
            result.append(Picture(as_picture(panels), f"{name}, {m}: input, masked, reconstructed"))
    return result


def validate(run: Run, model: XKD, val: PlainClips, known: PlainClips | None) -> None:
    """No score, so no best.pt: the probes watch a run, but are too crude to choose its result."""
    metrics = evaluate(model, val, known)
    if distributed.is_main() and run.eval_due:  # the untrained network has nothing to show
        run.show("Masked reconstruction", pictures(model, val))
        warn_of_collapse(metrics, run.args.head[2])
    run.log_eval(metrics)


def eval_checkpoint(args: Namespace) -> None:
    _, val, known = read_training_data(args)
    print_metrics(evaluate(restore(args), val, known))


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    videos, val, known = read_training_data(args)
    samples = Samples(videos, args)
    loader = TrainLoader(samples, args, drop_last=True)
    total, warmup = loader.total_steps, args.warmup_epochs * loader.steps_per_epoch
    warn_of_flags(args)

    model = XKD(args)
    if args.init and not args.resume_from:
        start_from(model, args.init)
    if args.grad_checkpointing:
        model.use_checkpointing()
    net = distributed.wrap(model.to(distributed.device()), args.compile)
    optimizer = adamw(model, args.base_lr, args.weight_decay, tuple(args.betas))
    optimizer = shard(optimizer, args.shard_optimizer)
    trainable = trainable_parameters(model)
    count = count_parameters(model, trainable=True)
    log.info(f"{args.variant}: {count:,} trainable parameters; peak learning rate {args.base_lr:g}")
    final_decay = args.weight_decay if args.weight_decay_final is None else args.weight_decay_final
    ema = {m: (getattr(args, f"{m}_ema"), getattr(args, f"{m}_ema_final")) for m in MODALITIES}

    data = videos.describe("training") | val.videos.describe("validation")
    with Run(args, data, model=model, optimizer=optimizer) as run:
        if run.step == 0:
            validate(run, model, val, known)
        for batch in run.batches(loader):
            whole, local, orders = samples.views(batch)
            with run.forward(net):
                outputs = net(whole, local, orders)
            teacher, temperatures = outputs[2], teacher_temperatures(args, run.epoch)
            targets = model.targets(teacher, temperatures)
            terms = losses(model, whole, orders, outputs, targets)
            signs = model.observe(teacher, targets)
            if run.backward(terms["loss"]):
                if args.clip_grad:
                    clip_each_(trainable, args.clip_grad)
                if run.epoch < args.freeze_last_layer:
                    for student in model.student.values():
                        student.head.last_layer.weight.grad = None
                lr = cosine(run.step, total, args.base_lr, args.final_lr, warmup, args.warmup_lr)
                decay = cosine(run.step, total, args.weight_decay, final_decay)
                set_lr(optimizer, lr, weight_decay=decay)
                optimizer.step()
                momenta = {m: cosine(run.step, total, *ema[m]) for m in MODALITIES}
                model.update_teachers(momenta)
                run.log(lr=lr, weight_decay=decay, grad_norm=run.grad_norm)
                for m in MODALITIES:
                    run.log(**{f"ema_{m}": momenta[m], f"teacher_temp_{m}": temperatures[m]})
            run.log(**terms, **signs)
            if run.eval_due:
                validate(run, model, val, known)
            epochs = run.epoch + 1
            export_due = epochs % args.export_every == 0 or epochs == args.epochs
            if run.epoch_ended and export_due and distributed.is_main():
                write_backbones(model, run.folder / "backbones" / f"epoch_{epochs:04d}")
    command = ["--mode", "predict", "--checkpoint", run.folder, "--input", val.videos.paths[0]]
    log.info(f"for a video's features: {command_line(*command)}")


# ------------------------------------------------------------------------ prediction and export


def predict(args: Namespace) -> None:
    """Write `paths`, and a row of features a video for each modality that --checkpoint has."""
    output = output_file(args.output or ".", "features.npz")
    weights = read_backbones(args.checkpoint, args.weights)
    if "weights" in args.given and len(weights) == 1:
        log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
    videos = index_videos(args.input, "--input", args, need_sound="audio" in weights)
    args.transcode = False  # each file is read once
    clips = PlainClips(videos, args, args.clips, sound="audio" in weights)
    backbones = {m: make_backbone(m, args) for m in weights}
    for m, backbone in backbones.items():
        checkpoint.load_weights(backbone, weights[m], args.checkpoint)

    paths: list[str] = []
    features: dict[str, list[Tensor]] = {m: [] for m in backbones}
    with evaluating(nn.ModuleDict(backbones).to(distributed.device()), args):
        for batch in EvalLoader(clips, args, math.ceil(min(args.batch_size, 32) / args.clips)):
            inputs = clips.inputs(batch)
            paths += [str(videos.paths[index]) for index in batch["index"].tolist()]
            for m, backbone in backbones.items():
                rows = backbone.features(inputs[m]).unflatten(0, (-1, args.clips))
                features[m].append(rows.mean(1).cpu())
    arrays = {m: torch.cat(rows).numpy() for m, rows in features.items()}
    write_arrays(output, paths=paths, **arrays)
    shapes = ", ".join(f"{m} {list(array.shape)}" for m, array in arrays.items())
    log.info(f"wrote {output}: paths, {shapes}")


def write_backbones(model: XKD, folder: Path) -> None:
    """Four files with the published keys. Each also holds the flags and what its input must be."""
    args, shapes = model.args, Shapes(model.args)
    width, depth, heads = transformer_size(args.encoder, "encoder")
    normalisation = {
        "video": (IMAGENET_MEAN, IMAGENET_STD),
        "audio": (audio.LOG_MEL_MEAN, audio.LOG_MEL_STD),
    }
    for role, networks in (("student", model.student), ("teacher", model.teacher)):
        for m, network in networks.items():
            size = {"width": width, "depth": depth, "heads": heads}
            backbone = {"sizes": shapes.whole[m], "patch": shapes.patch[m], **size}
            about = {"backbone": backbone, "mean": normalisation[m][0], "std": normalisation[m][1]}
            path, weights = folder / f"{m}_{role}.safetensors", network.backbone.state_dict()
            checkpoint.save_safetensors(path, weights, args=stored_args(args), about=about)
    log.info(f"wrote the four backbones to {folder}")


def export(args: Namespace) -> None:
    write_backbones(restore(args), Path(args.output))


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
