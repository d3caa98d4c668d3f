"""XKD: a video encoder and an audio encoder from unlabelled videos with sound. Each is a masked
autoencoder that also predicts the output of the other one's moving-average teacher.

    bash launch.sh train_xkd.py                                    # the demo: a minute on a CPU
    bash launch.sh train_xkd.py --data_dir videos/ --transcode     # the published recipe
    bash launch.sh train_xkd.py --mode finetune --init RUN --modality audio --data_dir classes/
    bash launch.sh train_xkd.py --mode export --checkpoint RUN --output backbones/
    bash launch.sh train_xkd.py --mode predict --checkpoint RUN --input new/ --output features.npz

Sarkar and Etemad, AAAI 2024, arXiv:2211.13929. The manual is docs/xkd.md.
"""

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log, optim
from common.data import splits
from common.data.video_index import Videos
from common.launch import command_line, launch
from common.loader import Batch, TrainLoader
from common.methods.xkd import augment, classify, finetune, probes
from common.methods.xkd import predict as pretrained
from common.methods.xkd.checks import check_flags, warn_of_flags
from common.methods.xkd.data import (
    MODALITIES,
    ClipReader,
    Pair,
    PlainClips,
    Shapes,
    add_data_flags,
    read_training_data,
    spectrograms,
)
from common.methods.xkd.demo import TINY
from common.methods.xkd.finetune_flags import StageParser
from common.methods.xkd.model import Backbone, Decoder, Head, moments, patchify, transformer_size
from common.methods.xkd.published import VARIANTS, is_run, load_published, start_from
from common.methods.xkd.report import draw_chance, pictures, warn_of_collapse
from common.predictor import loading
from common.run import Run, print_metrics
from common.schedules import cosine

# ---------------------------------------------------------------------------------------- flags


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = StageParser(__doc__, method="xkd", presets={"tiny": TINY}, data_flags=["data_dir"])
    parser.set_defaults(epochs=800, batch_size=256, log_every=100, eval_every=10)
    parser.parallel_modes.append("predict")
    parser.run_files.append("backbones/epoch_*/*.safetensors")
    add_data_flags(parser)
    augment.add_augment_flags(parser)
    size, count = flags.positive_int, flags.non_negative_int
    positive, non_negative, share = flags.positive_float, flags.non_negative_float, flags.share

    add = parser.group("global view: the full clip, masked for the students", modes=["train"])
    add("--video_mask_ratio", 0.85, "share of the video's patches that is hidden", type=share)
    add("--audio_mask_ratio", 0.8, "share of the spectrogram's patches that is hidden", type=share)
    add("--global_vol", 0.1, "jitter of the sound's gain", type=share)

    add = parser.group("local views: short crops, never masked", modes=["train"])
    add("--local_views", None, "number for each modality; 1, or 3 in MAS and MATS", type=count)
    add("--audio_local_views", None, "number for sound, if it differs; published: 1", type=count)
    add("--spatial_ratio", 1.16, "global side / local side", type=positive)
    add("--video_temporal_ratio", 4.0, "global duration / local duration, of video", type=positive)
    add("--audio_temporal_ratio", 4.0, "global duration / local duration, of sound", type=positive)
    add("--local_vol", 0.2, "jitter of the sound's gain", type=share)
    canvas = "height and width that the spectrogram is padded to before its crop, as multiples"
    add("--virtual_crop_scale", [1.0, 1.5], canvas, type=positive, nargs=2)
    add("--freq_scale", [0.6, 1.5], "range of a spectrogram crop's height", type=positive, nargs=2)
    add("--time_scale", [0.6, 1.5], "range of a spectrogram crop's width", type=positive, nargs=2)

    add = parser.group("model")
    add("--variant", "XKD", "MAS: students share blocks; MATS: teachers too", choices=VARIANTS)
    add("--encoder", "base_encoder", "base_encoder, large_encoder, or WIDTH,DEPTH,HEADS")
    add("--decoder", "base_decoder", "base_decoder, large_decoder, or WIDTH,DEPTH,HEADS")
    add("--head", [2048, 256, 8192], "hidden, bottleneck and output widths", type=size, nargs=3)
    add("--vid_patch_temporal", 4, "frames in a video patch", type=size)
    add("--vid_patch_spatial", [16, 16], "height and width of a video patch", type=size, nargs=2)
    add("--spec_patch_spatial", [4, 16], "bands and steps in an audio patch", type=size, nargs=2)
    add("--cm_attn_mode", "mean", "scaling of cross-modal attention", choices=["mean", "softmax"])

    add = parser.group("loss", modes=["train"])
    add("--recon_coeff", 5.0, "weight of reconstruction", type=non_negative)
    add("--cmkd_coeff", 1.0, "weight of cross-modal distillation", type=non_negative)
    add("--align_coeff", 1.0, "weight of alignment; at 0, small models collapse", type=non_negative)
    add("--norm_pix_loss", True, "reconstruct standardised patches", type=flags.boolean)
    add("--mmd_group", 32, "number of clips that are aligned together", type=size)
    add("--video_student_temp", 0.1, "the video student's temperature", type=positive)
    add("--audio_student_temp", 0.1, "the audio student's temperature", type=positive)

    add = parser.group("teachers: a lower temperature gives sharper targets", modes=["train"])
    view = "the view that the teachers see; the published code uses local"
    add("--teacher_view", "global", view, choices=["global", "local"])
    add("--video_teacher_temp", None, "video targets' temperature; set by --variant", type=positive)
    add("--audio_teacher_temp", None, "audio targets' temperature; set by --variant", type=positive)
    add("--video_warmup_teacher_temp", None, "video targets' first temperature", type=positive)
    add("--audio_warmup_teacher_temp", None, "audio targets' first temperature", type=positive)
    add("--video_temp_epochs", 30, "epochs of the video temperature's warm-up", type=count)
    add("--audio_temp_epochs", 30, "epochs of the audio temperature's warm-up", type=count)
    add("--video_ema", 0.997, "the video teacher's momentum; lower it for short runs", type=share)
    add("--audio_ema", 0.997, "the audio teacher's momentum; lower it for short runs", type=share)
    add("--video_ema_final", 1.0, "the video teacher's momentum at the end", type=share)
    add("--audio_ema_final", 1.0, "the audio teacher's momentum at the end", type=share)
    add("--center_momentum", [0.9, 0.9], "momenta of video and audio centres", type=share, nargs=2)

    add = parser.group("training", modes=["train"])
    add("--init", [], "start from these backbones, ours or published", type=flags.path, nargs="*")
    add("--base_lr", 1e-4, "peak learning rate; it is not scaled with the batch", type=positive)
    add("--warmup_lr", 0.0, "learning rate of the first step", type=non_negative)
    add("--final_lr", 0.0, "learning rate at the end", type=non_negative)
    add("--warmup_epochs", 30, "epochs until the learning rate peaks", type=count)
    add("--weight_decay", 0.3, "weight decay at the start", type=non_negative)
    add("--weight_decay_final", None, "weight decay at the end, if it differs", type=non_negative)
    add("--betas", [0.9, 0.95], "AdamW's betas", type=share, nargs=2)
    add("--clip_grad", 0.3, "largest norm of each tensor's gradient; 0 is off", type=non_negative)
    add("--freeze_last_layer", 0, "epochs for which the heads' last layers are frozen", type=count)
    flags.add_grad_checkpointing(parser)
    add = parser.group("logging and saving", kind="free", modes=["train"])
    add("--export_every", 50, "epochs between exports; the end has one too", type=size)

    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--weights", "student", "which of a run's backbones to use", choices=["student", "teacher"])
    add("--clips", 3, "evenly spaced clips to average over", type=size)

    args = parser.resolve(argv)
    for name, value in VARIANTS[args.variant].items():  # the defaults that depend on --variant
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.audio_local_views is None:
        args.audio_local_views = args.local_views
    check_flags(args)
    return args


# -------------------------------------------------------------------------------------- samples


def video_input(pixels: Tensor) -> Tensor:
    """What a backbone gets for pixels [B, 3, T, H, W] from 0 to 1, in every mode."""
    return augment.normalise(pixels)


def audio_input(waves: Tensor, args: Namespace) -> Tensor:
    """What a backbone gets for sound [B, samples], in every mode."""
    return spectrograms(waves, args)


def backbone_input(clips: Tensor, args: Namespace) -> Tensor:
    """Either of those, for sound, uint8 frames or pixels from 0 to 1."""
    if clips.ndim == 2:
        return audio_input(clips, args)
    return video_input(clips / 255 if clips.dtype == torch.uint8 else clips)


class Samples:
    """Training clips. `load` cuts the views in a worker; `views` finishes them on the device."""

    def __init__(self, videos: Videos, args: Namespace) -> None:
        self.videos = videos
        self.args = args
        self.shapes = Shapes(args)
        self.reader = ClipReader(videos, self.shapes.frames, self.shapes.samples, args)
        local_side = self.shapes.local_view["video"][1]
        self.global_augment = augment.ClipAugment.from_flags(args, "global", args.crop_size)
        self.local_augment = augment.ClipAugment.from_flags(args, "local", local_side)
        # With --shuffle_pairs, each video takes its partner's sound.
        self.partners = np.random.default_rng(args.seed).permutation(len(videos))

    def __len__(self) -> int:
        return len(self.videos) * self.args.clips_per_video

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """A batch stacks these entries, so its frames are uint8 and its sound is a waveform."""
        args, shapes = self.args, self.shapes
        index %= len(self.videos)
        frames, wave = self.reader.read(index, rng.random(), rng.random())  # at a random time
        if args.shuffle_pairs:
            _, wave = self.reader.read(self.partners[index], rng.random())

        # The global view. A student sees only the patches that come first in its random order.
        sample = {
            "video": self.global_augment.crop(frames, rng),  # uint8 [3, T, H, W]
            "colour": self.global_augment.draw(rng),  # the random numbers for `recolour`
            "audio": wave * rng.uniform(1 - args.global_vol, 1 + args.global_vol),  # [samples]
            "video_order": rng.permutation(shapes.tokens["video"]),  # [patches]
            "audio_order": rng.permutation(shapes.tokens["audio"]),  # [patches]
        }

        # The local views, cut at independent times. Sound starts on a multiple of 100 samples.
        box_scales = [args.freq_scale, args.time_scale]
        for view in range(max(args.local_views, args.audio_local_views)):
            if view < args.local_views:
                start = rng.integers(len(frames) - shapes.local_frames + 1)
                local_frames = frames[start : start + shapes.local_frames]
                sample[f"video{view}"] = self.local_augment.crop(local_frames, rng)
                sample[f"colour{view}"] = self.local_augment.draw(rng)
            if view < args.audio_local_views:
                start = 100 * rng.integers((len(wave) - shapes.local_samples) // 100 + 1)
                gain = rng.uniform(1 - args.local_vol, 1 + args.local_vol)
                sample[f"audio{view}"] = wave[start : start + shapes.local_samples] * gain
                sample[f"box{view}"] = augment.draw_spectrogram_box(
                    rng, shapes.local_view["audio"], args.virtual_crop_scale, box_scales
                )
        return sample

    def views(self, batch: Batch) -> tuple[Pair, Pair, Pair]:
        """The global view, the L local views, and the orders of masking, each by modality."""
        pixels = self.global_augment.recolour(batch["video"], batch["colour"])  # from 0 to 1
        global_view = {
            "video": video_input(pixels),  # [B, 3, T, H, W]
            "audio": audio_input(batch["audio"], self.args),  # [B, 1, mel, time]
        }
        orders = {"video": batch["video_order"], "audio": batch["audio_order"]}

        def joined(name: str, count: int) -> Tensor:
            return torch.cat([batch[f"{name}{view}"] for view in range(count)])

        local_views = {}
        if count := self.args.local_views:
            pixels = self.local_augment.recolour(joined("video", count), joined("colour", count))
            local_views["video"] = video_input(pixels)  # [L * B, 3, t, h, w]
        if count := self.args.audio_local_views:
            log_mels = audio_input(joined("audio", count), self.args)  # [L * B, 1, mel, t]
            local_views["audio"] = augment.crop_spectrograms(log_mels, joined("box", count))
        return global_view, local_views, orders


# ---------------------------------------------------------------------------------------- model


def make_backbone(modality: str, args: Namespace) -> Backbone:
    """A ViT. Training and prediction both build theirs here."""
    shapes = Shapes(args)
    width, depth, heads = transformer_size(args.encoder, "encoder")
    return Backbone(shapes.global_view[modality], shapes.patch[modality], width, depth, heads)


def make_classifier(about: dict[str, Any], args: Namespace) -> finetune.Classifier:
    """What --mode finetune trains. `about` has the names of the classes."""
    return finetune.Classifier(make_backbone(args.modality, args), backbone_input, about, args)


class Network(nn.Module):
    """A student or a teacher. The head turns a pooled token [B, D] into logits [B, K]."""

    def __init__(self, modality: str, args: Namespace) -> None:
        super().__init__()
        self.backbone = make_backbone(modality, args)
        self.head = Head(self.backbone.width, *args.head)


def refine(tokens: Tensor, attention: Tensor, other: Tensor, mode: str) -> Tensor:
    """Pool tokens [B, N, D] by cross-modal attention, keeping the length of their plain mean.

    That is the outer product of this modality's CLS attention [B, heads, N] and the `other` one's,
    averaged over the other's patches. So the other modality gives one number a head.
    """
    cross = attention * other.mean(2, keepdim=True)  # [B, heads, N]
    if mode == "softmax":
        cross = cross.softmax(2)
    else:
        cross = cross / attention.mean(2, keepdim=True).clamp(min=1e-30)
    weights = cross.mean(1)[..., None]  # [B, N, 1]
    pooled = (weights * tokens).mean(1)  # [B, D]
    return F.normalize(pooled, dim=1, eps=1e-30) * tokens.mean(1).norm(dim=1, keepdim=True)


class XKD(nn.Module):
    """For each modality: a student, its decoder, its teacher, and that teacher's centre.

    Shapes: B clips, L local views, N patches of which V are visible, width D, and K logits.
    Each modality has its own L, N and V.
    """

    centres: Tensor  # [2, K]: moving averages of the video and the audio teacher's logits
    logit_sums: Tensor  # [2, K]: their sums since the last update, over all ranks
    clips_seen: Tensor  # the number of clips in those sums

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        self.visible = Shapes(args).visible  # how many patches each student sees
        self.student = {modality: Network(modality, args) for modality in MODALITIES}
        if args.variant in ("MAS", "MATS"):
            self.student["audio"].backbone.encoder = self.student["video"].backbone.encoder
        self.teacher = {modality: copy.deepcopy(self.student[modality]) for modality in MODALITIES}
        if args.variant == "MATS":
            self.teacher["audio"].backbone.encoder = self.teacher["video"].backbone.encoder
        size = transformer_size(args.decoder, "decoder")
        decoders = {name: Decoder(self.student[name].backbone, *size) for name in MODALITIES}

        # `students` and `teachers` register the same networks, so that they are moved and saved.
        self.students = nn.ModuleDict(self.student)
        self.teachers = nn.ModuleDict(self.teacher).requires_grad_(False)
        self.decoders = nn.ModuleDict(decoders)
        self.register_buffer("centres", torch.zeros(2, args.head[2]))
        self.register_buffer("logit_sums", torch.zeros(2, args.head[2]), persistent=False)
        self.register_buffer("clips_seen", torch.zeros(()), persistent=False)

    def forward(self, whole: Pair, local: Pair, orders: Pair) -> tuple[Pair, Pair, Pair]:
        """Takes what `Samples.views` returns, so `whole` is the global view."""
        batch_size = len(whole["video"])
        first_local = {modality: views[:batch_size] for modality, views in local.items()}
        teacher_logits = self.teach(first_local if self.args.teacher_view == "local" else whole)

        predicted, student_logits = {}, {}
        for modality, student in self.student.items():
            order = orders[modality]  # [B, N]
            visible = order[:, : self.visible[modality]]  # [B, V]
            encoded = student.backbone(whole[modality], visible)  # [B, 1 + V, D], CLS first
            predicted[modality] = self.decoders[modality](encoded, order)  # [B, N - V, values]
            pooled = encoded[:, 1:].float().mean(1)  # [B, D]
            if modality in local:
                pooled = torch.cat([pooled, student.backbone.features(local[modality])])
            logits = student.head(pooled)  # [(1 + L) * B, K]
            student_logits[modality] = logits.unflatten(0, (-1, batch_size))  # [1 + L, B, K]
        return predicted, student_logits, teacher_logits

    @torch.no_grad()
    def teach(self, views: Pair) -> Pair:
        """The teachers' logits [B, K] for unmasked views."""
        video, audio = self.teacher["video"], self.teacher["audio"]
        video_tokens, video_attention = video.backbone.tokens_and_attention(views["video"])
        audio_tokens, audio_attention = audio.backbone.tokens_and_attention(views["audio"])
        mode = self.args.cm_attn_mode
        video_pooled = refine(video_tokens, video_attention, audio_attention, mode)  # [B, D]
        audio_pooled = refine(audio_tokens, audio_attention, video_attention, mode)  # [B, D]
        return {"video": video.head(video_pooled), "audio": audio.head(audio_pooled)}

    def targets(self, teacher: Pair, temperatures: dict[str, float]) -> Pair:
        """The teachers' logits as probabilities [B, K], centred and sharpened as in DINO."""
        return {
            modality: ((teacher[modality] - centre) / temperatures[modality]).softmax(-1)
            for modality, centre in zip(MODALITIES, self.centres, strict=True)
        }

    def observe(self, teacher: Pair, targets: Pair) -> dict[str, Tensor]:
        """Add the teachers' logits to the sums for the centres. Return the targets' entropies."""
        rows = torch.stack([teacher["video"], teacher["audio"], targets["video"], targets["audio"]])
        sums = distributed.all_sum(rows.sum(1))  # [4, K]; stacked, so that one all-reduce serves
        clips = rows.shape[1] * distributed.world_size()
        self.logit_sums += sums[:2]
        self.clips_seen += clips
        return probes.entropies(targets, means={"video": sums[2] / clips, "audio": sums[3] / clips})

    def use_checkpointing(self) -> None:
        modules: list[Any] = [*self.students.modules(), *self.decoders.modules()]
        for module in modules:
            if hasattr(module, "use_checkpointing"):  # each Transformer
                module.use_checkpointing()

    def update_teachers(self, momenta: dict[str, float]) -> None:
        # The blocks that MATS shares move twice, so their momentum is the product, as published.
        for row, modality in enumerate(MODALITIES):
            teacher, student = self.teacher[modality], self.student[modality]
            optim.ema_update_(teacher.parameters(), student.parameters(), momenta[modality])
            mean_logits = self.logit_sums[row] / self.clips_seen
            self.centres[row].lerp_(mean_logits, 1 - self.args.center_momentum[row])
        self.logit_sums.zero_()
        self.clips_seen.zero_()


def restore(args: Namespace) -> XKD:
    path = checkpoint.find(args.checkpoint)
    model = XKD(args)
    if is_run(path):
        checkpoint.load_weights(model, checkpoint.load(path)["model"], path)
    else:
        load_published(model, path)  # the backbones alone
    return model.to(distributed.device())


# ----------------------------------------------------------------------------------------- loss


def reconstruction_loss(predicted: Tensor, patches: Tensor, standardise: bool) -> Tensor:
    if standardise:
        mean, deviation = moments(patches)
        patches = (patches - mean) / deviation
    return F.mse_loss(predicted.float(), patches)


def distillation_loss(student: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The cross-entropy of each view's logits [views, B, K] with the other modality's targets."""
    log_p = (student / temperature).log_softmax(-1)
    return -(targets * log_p).sum(-1).mean()


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """Squared maximum mean discrepancy of rows [n, K] and [m, K], under seven Gaussian kernels."""
    n = len(x)
    rows = torch.cat([x, y])
    gram = rows @ rows.T  # [n + m, n + m]
    # With the norms taken from this same product, a row's distance to itself is exactly 0.
    distances = F.relu(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram)  # squared
    gammas = torch.logspace(-3, 3, 7, device=x.device)
    exponents = (-gammas[:, None, None] * distances).clamp(min=-40)  # underflow is slow on a CPU
    kernel = exponents.exp().sum(0)  # [n + m, n + m]
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def alignment_loss(video: Tensor, sound: Tensor, group: int) -> Tensor:
    """The MMD of logits [views, B, K], averaged over groups of `group` clips of the global batch.

    An MMD's strength depends on its number of rows, so that must not depend on the world size.
    Each view gives a row, even if one modality has more views than the other.
    """
    logits = torch.cat([video, sound]).transpose(0, 1)  # [B, video views + audio views, K]
    if len(logits) % group:  # groups cross ranks
        logits = distributed.all_cat(logits)
    sums = []
    for clips in logits.split(group):
        video_rows = clips[:, : len(video)].flatten(0, 1)  # [group * views, K]
        audio_rows = clips[:, len(video) :].flatten(0, 1)
        sums.append(mmd(video_rows, audio_rows) * len(clips))
    return torch.stack(sums).sum() / len(logits)


def losses(
    model: XKD, whole: Pair, orders: Pair, outputs: tuple[Pair, Pair, Pair], targets: Pair
) -> dict[str, Tensor]:
    """The total as "loss", and the terms to log. `whole` is the global view."""
    args = model.args
    predicted, student, teacher = outputs

    def reconstruction(modality: str) -> Tensor:
        patches = patchify(whole[modality], model.student[modality].backbone.patch)
        hidden = orders[modality][:, model.visible[modality] :]  # [B, N - V]
        patches = patches.take_along_dim(hidden[..., None], dim=1)  # [B, N - V, values]
        return reconstruction_loss(predicted[modality], patches, args.norm_pix_loss)

    video, audio = student["video"], student["audio"]  # logits [1 + L, B, K]
    video_teacher, audio_teacher = teacher["video"][None], teacher["audio"][None]  # [1, B, K]
    terms = {
        "recon_video": reconstruction("video"),
        "cmkd_video": distillation_loss(video, targets["audio"], args.video_student_temp),
        "recon_audio": reconstruction("audio"),
        "cmkd_audio": distillation_loss(audio, targets["video"], args.audio_student_temp),
        "align_student": alignment_loss(video, audio, args.mmd_group),
        "align_teacher": alignment_loss(video_teacher, audio_teacher, args.mmd_group),
    }
    total = (
        args.recon_coeff * (terms["recon_video"] + terms["recon_audio"])
        + args.cmkd_coeff * (terms["cmkd_video"] + terms["cmkd_audio"])
        + args.align_coeff * (terms["align_student"] + terms["align_teacher"])
    )
    weight = 2 * (args.recon_coeff + args.cmkd_coeff + args.align_coeff)  # each weighs two terms
    return {"loss": total / weight, **terms}


def teacher_temperatures(args: Namespace, epoch: int) -> dict[str, float]:
    def ramp(first: float | None, final: float, epochs: int) -> float:
        """A line from `first` to `final`. The cosine after it is flat, as its ends are equal."""
        return cosine(epoch, epochs, final, final, warmup=epochs, start=first or final)

    video = ramp(args.video_warmup_teacher_temp, args.video_teacher_temp, args.video_temp_epochs)
    audio = ramp(args.audio_warmup_teacher_temp, args.audio_teacher_temp, args.audio_temp_epochs)
    return {"video": video, "audio": audio}


# ----------------------------------------------------------------------------------- evaluation


def evaluate(
    model: XKD, val: PlainClips, known: PlainClips | None, run: Run | None = None
) -> dict[str, float]:
    """`known` holds labelled clips to fit the probes on. It is None if there are no classes."""
    args = model.args
    encoded = probes.encode(model, val, with_logits=True)  # a row a clip, on the CPU
    device = distributed.device()
    teacher_logits = {name: encoded[f"{name}_teacher"].to(device) for name in MODALITIES}
    temperatures = {"video": args.video_teacher_temp, "audio": args.audio_teacher_temp}
    targets = model.targets(teacher_logits, temperatures)
    targets = {modality: rows.cpu() for modality, rows in targets.items()}

    video = encoded["video_student"], targets["audio"], args.video_student_temp
    audio = encoded["audio_student"], targets["video"], args.audio_student_temp
    metrics = {"pair_gap": (probes.pair_gap(*video) + probes.pair_gap(*audio)) / 2}
    labels = encoded["index"]
    if known and encoded["label"].min() >= 0:  # test/ may lack the classes that train/ has
        labels = encoded["label"]
        fit = probes.encode(model, known, with_logits=False)
        metrics |= probes.linear_probes(fit, encoded, val.groups)
    if run:
        draw_chance(run, labels, metrics.get("probe_chance"))
    if run and run.eval_due and args.cmkd_coeff:  # no other term teaches the pairing
        luck = (probes.lucky_gap(*video) + probes.lucky_gap(*audio)) / 2
        run.compare("pair_gap", metrics["pair_gap"], luck, "a lucky untrained model")
    metrics |= probes.retrieval(encoded["video_student"], encoded["audio_student"], labels)
    means = {modality: rows.mean(0) for modality, rows in targets.items()}
    metrics |= {name: float(value) for name, value in probes.entropies(targets, means).items()}
    return metrics | {"clips": len(labels)}


def validate(run: Run, model: XKD, val: PlainClips, known: PlainClips | None) -> None:
    metrics = evaluate(model, val, known, run)
    if distributed.is_main() and run.eval_due:  # the untrained network has nothing to show
        run.show("Masked reconstruction", pictures(model, val))
        warn_of_collapse(metrics, outputs=run.args.head[2])
    run.log_eval(metrics)  # with no score, so no best.pt: the probes are too crude to choose one


def eval_checkpoint(args: Namespace) -> None:
    if args.modality:  # a fine-tuned model
        return classify.evaluate(args, make_classifier)
    data = read_training_data(args, backbone_input)
    model = restore(args)
    if is_run(args.checkpoint):
        print_metrics(evaluate(model, data.val, data.known))
    else:  # the other scores need trained heads
        print_metrics(probes.probe_students(model, data.val, data.known))


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    data = read_training_data(args, backbone_input)
    samples = Samples(data.train, args)
    loader = TrainLoader(samples, args, drop_last=True, files=len(data.train))
    steps = loader.total_steps
    warmup = args.warmup_epochs * loader.steps_per_epoch
    warn_of_flags(args)

    model = XKD(args)
    if (args.init or args.image_vit) and not args.resume_from:
        start_from(model, args.init)
    if args.grad_checkpointing:
        model.use_checkpointing()
    net = distributed.wrap(model.to(distributed.device()), args.compile)
    optimizer = optim.adamw(model, args.base_lr, args.weight_decay, tuple(args.betas))
    optimizer = optim.shard(optimizer, args.shard_optimizer)
    trainable = optim.trainable_parameters(model)
    count = optim.count_parameters(model, trainable=True)
    log.info(f"{args.variant}: {count:,} trainable parameters; peak learning rate {args.base_lr:g}")
    final_decay = args.weight_decay if args.weight_decay_final is None else args.weight_decay_final

    with Run(args, data.describe(), model=model, optimizer=optimizer, seen=data.seen) as run:
        if run.step == 0:
            validate(run, model, data.val, data.known)
        for batch in run.batches(loader):
            global_view, local_views, orders = samples.views(batch)
            with run.forward(net):
                outputs = net(global_view, local_views, orders)
            _, _, teacher_logits = outputs  # after the predicted patches and the students' logits
            temperatures = teacher_temperatures(args, run.epoch)
            targets = model.targets(teacher_logits, temperatures)
            terms = losses(model, global_view, orders, outputs, targets)
            target_entropies = model.observe(teacher_logits, targets)

            if run.backward(terms["loss"]):  # true once an update's gradients are accumulated
                if args.clip_grad:
                    optim.clip_each_(trainable, args.clip_grad)
                if run.epoch < args.freeze_last_layer:
                    for student in model.student.values():
                        student.head.last_layer.weight.grad = None
                lr = cosine(run.step, steps, args.base_lr, args.final_lr, warmup, args.warmup_lr)
                decay = cosine(run.step, steps, args.weight_decay, final_decay)
                optim.set_lr(optimizer, lr, weight_decay=decay)
                optimizer.step()

                # The teachers and their centres follow, as moving averages.
                ema_video = cosine(run.step, steps, args.video_ema, args.video_ema_final)
                ema_audio = cosine(run.step, steps, args.audio_ema, args.audio_ema_final)
                model.update_teachers({"video": ema_video, "audio": ema_audio})
                run.log(lr=lr, weight_decay=decay, grad_norm=run.grad_norm)
                run.log(ema_video=ema_video, teacher_temp_video=temperatures["video"])
                run.log(ema_audio=ema_audio, teacher_temp_audio=temperatures["audio"])
            run.log(**terms, **target_entropies)

            if run.eval_due:
                validate(run, model, data.val, data.known)
            if run.test_due and data.test:
                run.log_test(evaluate(model, data.test, data.known))
            epochs_done = run.epoch + 1
            export_due = epochs_done % args.export_every == 0 or epochs_done == args.epochs
            if run.epoch_ended and export_due and distributed.is_main():
                folder = run.folder / f"backbones/epoch_{epochs_done:04d}"
                pretrained.write_backbones(model, folder, data.seen)
    command = ["--mode", "predict", "--checkpoint", run.folder, "--input", data.val.videos.paths[0]]
    log.info(f"for a video's features: {command_line(*command)}")


# ------------------------------------------------------------------------ prediction and export


def load(
    path: str | Path,
    device: str | torch.device | None = None,
    weights: str | None = None,
    encoder: str | None = None,
) -> pretrained.FeatureExtractor | classify.FileClassifier:
    """A run, a checkpoint or an export. `.predict(["a.mp4"])` gives [{"video": [D], "audio": [D]}],
    or [{class: probability}] after fine-tuning. `weights="teacher"` takes the teachers. `encoder`
    is the flag, for a published file, which does not state its size."""
    more = [f"--weights={weights}"] if weights else []
    more += [f"--encoder={encoder}"] if encoder else []
    with loading(lambda argv: parse_args(argv + more), path, device) as args:
        if args.modality:
            return classify.FileClassifier(args, make_classifier)
        return pretrained.FeatureExtractor(args, make_backbone, backbone_input)


def predict(args: Namespace) -> None:
    if args.modality:
        return classify.predict(args, make_classifier)
    pretrained.write_features(args, make_backbone, backbone_input)


def export(args: Namespace) -> None:
    if args.modality:
        return classify.export(args, make_classifier)
    pretrained.write_backbones(restore(args), Path(args.output), splits.seen_by(args.checkpoint))


def main() -> None:
    modes = {"train": train, "eval": eval_checkpoint, "predict": predict, "export": export}
    modes["finetune"] = lambda args: finetune.finetune(args, make_classifier)
    modes["search"] = lambda args: pretrained.search(args, make_backbone, restore, backbone_input)
    launch(parse_args, **modes)


if __name__ == "__main__":
    main()
