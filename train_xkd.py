"""XKD: a video encoder and an audio encoder from unlabelled videos with sound. Each is a masked
autoencoder that also predicts the output of the other one's moving-average teacher.

    bash launch.sh train_xkd.py                                    # the demo: a minute on a CPU
    bash launch.sh train_xkd.py --data_dir videos/                 # a recipe for the set's size
    bash launch.sh train_xkd.py --mode finetune --modality audio --data_dir classes/
    bash launch.sh train_xkd.py --mode export --checkpoint RUN --output backbones/
    bash launch.sh train_xkd.py --mode predict --checkpoint RUN --input new/ --output features.npz

Sarkar and Etemad, AAAI 2024, arXiv:2211.13929. The manual is docs/xkd.md.
"""

import copy
import math
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, cli, distributed, flags, log, meters, optim, predictor
from common.data import files, fingerprints, images, splits
from common.errors import Stopped, refuse_if
from common.job import Job
from common.launch import launch
from common.loader import Batch, TrainLoader, as_batch, examples, gather
from common.methods.xkd import augment, data, media, published, report, sound
from common.methods.xkd import model as nets
from common.methods.xkd import predict as results
from common.precision import evaluating, recompute
from common.run import Run, print_metrics
from common.schedules import cosine, ema_decay

MODALITIES = media.MODALITIES
Pair = dict[str, Tensor]  # one tensor for each modality

# ---------------------------------------------------------------------------------------- flags


def parse_args(argv: list[str] | None = None) -> Namespace:
    """In `modes`, "train" is pretraining and fine-tuning. A run keeps its "fixed" flags. Those of a
    group without a kind define the model, so fine-tuning takes them from --init."""
    modes = ["train", "finetune", "eval", "predict", "export", "search"]
    parser = cli.Parser(__doc__, "xkd", PRESETS, ["data_dir"], modes, train_modes=modes[:2])
    parser.set_defaults(epochs=800, batch_size=256, log_every=100, eval_every=10)
    parser.run_files += ["backbones/epoch_*/*.safetensors", "*_predictions.csv", "folds.csv"]
    parser.most_needed = """--mode --data_dir --modality --label_train --fold --init --preset
        --epochs --out_dir --checkpoint --input --output"""
    size, count, switch = flags.positive_int, flags.non_negative_int, flags.boolean
    positive, non_negative, share = flags.positive_float, flags.non_negative_float, flags.share

    add = parser.group("what to do", "action", ["predict", "search"])
    add("--weights", "student", "which of a run's backbones to use", choices=["student", "teacher"])
    add("--clips", 3, "evenly spaced clips to average over; 1 across modalities", type=size)
    add("--top", 5, "classes, or nearest files, to list", type=size)
    add = parser.group("what to do", "action", ["search"])
    add("--among", None, "the folder in which to find files like --input", type=flags.path)
    add("--match", None, "the modality of --input, then of --among", choices=MODALITIES, nargs=2)

    add = parser.group("data", "fixed", ["train", "eval"])
    add("--data_dir", None, "videos with sound, or sounds or videos to classify", type=flags.path)
    add("--val_share", 0.02, "share of the videos held out if there is no val/", type=share)
    add("--class_folders", True, "subfolders are classes, for evaluation only", type=switch)
    add("--eval_clips", 4096, "most clips to score, and to fit probes on; 0 is all", type=count)
    splits.add_flags(parser)
    add = parser.group("data", "fixed", ["train"])
    add("--clips_per_video", 1, "clips of each video an epoch; raise it for long videos", type=size)
    add("--transcode", None, "train on small copies; by default, if they pay and fit", type=switch)
    add("--shuffle_pairs", False, "a control: train with another video's sound", type=switch)
    add = parser.group("machine", "machine", ["train", "eval"])
    add("--cache_dir", None, "for the index and the copies, if not ~/.cache", type=flags.path)

    add = parser.group("data for fine-tuning", "fixed", ["finetune", "eval"])
    add("--label_train", None, "a table or official lists; else class folders", type=flags.path)
    add("--label_val", None, "a table of the files to score", type=flags.path)
    add("--path_column", None, "the table's column of files, by title or number; else detected")
    add("--label_column", None, "its column of labels")
    add("--min_confidence", None, "least score of one of several labels", type=flags.share)
    add("--fold", None, "which of its folds or splits to score, or all", type=data.fold_or_all)
    add("--multi_label", None, "whether a cell lists labels, split at , ; and |", type=switch)
    add = parser.group("data for fine-tuning", "fixed", ["finetune"])
    add("--files_per_class", None, "train on this many, drawn by --seed", type=size)

    add = parser.group("clips")
    add("--clip_duration", 4.0, "seconds of video", type=positive)
    add("--video_fps", 8.0, "frames taken a second", type=positive)
    add("--crop_size", 112, "short side of the frames, and side of the global view", type=size)
    add("--audio_clip_duration", None, "seconds of sound, if not --clip_duration", type=positive)
    add("--audio_fps", 16000, "sample rate of the sound", type=size)
    add("--n_fft", 1024, "spectrogram window, in samples", type=size)
    add("--hop_length", 143, "spectrogram step, in samples", type=size)
    add("--n_mels", 80, "spectrogram bands", type=size)

    add = parser.group("views: the global one is masked; local ones are crops", "fixed", ["train"])
    add("--video_mask_ratio", 0.85, "share of the video's patches that is hidden", type=share)
    add("--audio_mask_ratio", 0.8, "share of the spectrogram's patches that is hidden", type=share)
    add("--local_views", None, "number for each modality; 1, or 3 in MAS and MATS", type=count)
    add("--audio_local_views", None, "number for sound, if it differs; published: 1", type=count)
    add("--spatial_ratio", 1.16, "global side / local side", type=positive)
    add("--video_temporal_ratio", 4.0, "global duration / local duration, of video", type=positive)
    add("--audio_temporal_ratio", 4.0, "global duration / local duration, of sound", type=positive)
    add("--virtual_crop_scale", [1.0, 1.5], "a crop's canvas / spectrogram", type=positive, nargs=2)
    add("--freq_scale", [0.6, 1.5], "range of a spectrogram crop's height", type=positive, nargs=2)
    add("--time_scale", [0.6, 1.5], "range of a spectrogram crop's width", type=positive, nargs=2)
    views = {"global": (0.1, [0.2, 1.0], 0.0, 0.0), "local": (0.2, [0.08, 0.4], 0.2, 0.5)}
    jitter = "jitter of brightness, contrast, saturation and hue"
    for view, (gain, area, grey, blur) in views.items():
        add(f"--{view}_vol", gain, "jitter of the sound's gain", type=share)
        add(f"--{view}_crop_scale", area, "range of the crop's area", type=share, nargs=2)
        add(f"--{view}_color", [0.4, 0.4, 0.4, 0.2], jitter, type=share, nargs=4)
        add(f"--{view}_p_flip", 0.5, "chance of mirroring", type=share)
        add(f"--{view}_p_gray", grey, "chance of greyscale", type=share)
        add(f"--{view}_p_blur", blur, "chance of blur", type=share)

    add = parser.group("model")
    add("--variant", "XKD", "MAS: students share blocks; MATS: teachers too", choices=VARIANTS)
    add("--encoder", "base_encoder", "base_encoder, large_encoder, or WIDTH,DEPTH,HEADS")
    add("--decoder", "base_decoder", "base_decoder, large_decoder, or WIDTH,DEPTH,HEADS")
    add("--head", [2048, 256, 8192], "hidden, bottleneck and output widths", type=size, nargs=3)
    add("--vid_patch_temporal", 4, "frames in a video patch", type=size)
    add("--vid_patch_spatial", [16, 16], "height and width of a video patch", type=size, nargs=2)
    add("--spec_patch_spatial", [4, 16], "bands and steps in an audio patch", type=size, nargs=2)
    add("--cm_attn_mode", "mean", "scaling of cross-modal attention", choices=["mean", "softmax"])

    add = parser.group("loss", "fixed", ["train"])
    add("--recon_coeff", 5.0, "weight of reconstruction", type=non_negative)
    add("--cmkd_coeff", 1.0, "weight of cross-modal distillation", type=non_negative)
    add("--align_coeff", 1.0, "weight of alignment; at 0, small models collapse", type=non_negative)
    add("--norm_pix_loss", True, "reconstruct standardised patches", type=switch)
    add("--mmd_group", 32, "number of clips that are aligned together", type=size)

    add = parser.group("temperatures: a lower one is sharper", "fixed", ["train", "eval"])
    for name in MODALITIES:
        add(f"--{name}_student_temp", 0.1, "the student's temperature", type=positive)
        add(f"--{name}_teacher_temp", None, "the teacher's; set by --variant", type=positive)
    add = parser.group("teachers", "fixed", ["train"])
    add("--teacher_view", "global", "their input; published: local", choices=["global", "local"])
    for name in MODALITIES:
        add(f"--{name}_warmup_teacher_temp", None, "the teacher's first temperature", type=positive)
        add(f"--{name}_temp_epochs", 30, "epochs of that temperature's warm-up", type=count)
        add(f"--{name}_ema", 0.997, "the teacher's momentum; less in a short run", type=share)
        add(f"--{name}_ema_final", 1.0, "its momentum at the end", type=share)
    add("--center_momentum", [0.9, 0.9], "momenta of video and audio centres", type=share, nargs=2)

    add = parser.group("fine-tuning, which has defaults of its own", "fixed", ["finetune"])
    add("--modality", None, "what --mode finetune learns to classify", choices=MODALITIES)
    add("--freeze_backbone", False, "train the head alone, on augmented clips", type=switch)
    add(
        "--probe", False, "train a head on cached features; the default on a small set", type=switch
    )
    add("--mixup", 0.0, "alpha of the mixup of videos; 0 is off", type=non_negative)
    add("--spec_masks", [0, 0], "most bands and steps that a mask hides", type=count, nargs=2)
    add("--input_size", None, "side of the video crops; published: 224", type=size)
    add("--layer_decay", 1.0, "a layer's learning rate / that of the one above", type=share)
    add("--dropout", 0.0, "dropout before the head", type=share)
    add("--label_smoothing", 0.0, "share of a target that is spread evenly", type=share)
    add = parser.group("scoring a file", "fixed", ["finetune", "eval", "predict"])
    add("--test_clips", 0, "clips of a file to average over; 0 is as many as cover it", type=count)
    add("--test_crops", 3, "squares of each video clip to average over", type=size)

    add = parser.group("logging and saving", "free", ["train"])
    add("--export_every", 50, "epochs between exports; the end has one too", type=size)

    add = parser.group("training", "fixed", ["train"])
    add("--init", [], "start from a run, an export or published files", type=flags.path, nargs="*")
    add("--image_vit", None, "start from this image ViT instead", type=backbones.name_or_path)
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
    published.add_spellings(parser)

    given = parser.read(argv, lambda path: published.read_config(path, parser))
    source = given.get("checkpoint")
    if source:  # an export's folder has its flags in each of its files
        given["checkpoint"] = published.settings_file(source)
    args = parser.resolve(given)
    args.checkpoint = source
    if source and "modality" in given:  # but only the model can say what it is
        args.modality = parser.stored(given["checkpoint"]).get("modality")

    if args.mode in parser.train_modes:
        is_tuning = args.mode == "finetune"
        refuse_if(is_tuning != bool(args.modality), "--mode finetune and --modality go together")
        parent = published.settings_file(args.init[0]) if args.init and not args.is_stored else None
        its_preset = parser.stored(parent).get("preset") if parent else None
        if not is_tuning and its_preset != "small":  # only that model follows its data
            parent = its_preset = None
        if args.needs_preset:
            parser.choose_preset(args, *preset_for(args, its_preset))
        parser.inherit(args, parent, ["preset"])
        paper = {name: parser.get_default(name) for name in SMALL}
        cli.derive(args, paper | PRESETS.get(args.preset, {}))
        parser.inherit(args, parent)  # its model wins over the preset's
        cli.derive(args, finetuning_recipe(args) if is_tuning else {})

    of_variant = VARIANTS[args.variant].items()
    vars(args).update({name: x for name, x in of_variant if getattr(args, name) is None})
    if args.audio_local_views is None:
        args.audio_local_views = args.local_views
    if args.modality and args.input_size is None:
        args.input_size = args.crop_size
    if "clips" in given and args.mode == "predict":
        args.test_clips = args.clips
    if args.match and args.match[0] != args.match[1]:
        cli.derive(args, {"clips": 1})  # the middle one, as in validation
    if args.mode == "eval" and {"label_train", "label_val"} & args.given:
        args.label_val, args.fold = given.get("label_val"), given.get("fold")  # not the run's
    check_flags(args)
    if args.preset != "small" or args.is_stored:  # else its sizes are yet to be settled
        check_sizes(args)
    note_idle_flags(args)
    return args


def settle(args: Namespace) -> None:
    """Derive a new run's sizes from the data. Reading it needs them, and all folds share them."""
    if args.image_vit and not args.is_stored:
        encoder, patch = nets.size_of_image_vit(args.image_vit)
        cli.derive(args, {"encoder": encoder})
        if args.preset == "small" and args.modality:
            cli.derive(args, {"vid_patch_spatial": patch, "spec_patch_spatial": patch})
    if args.preset == "small" and not (args.init or args.is_stored or args.demo):
        cli.derive(args, {"clip_duration": media.usual_length(args)})
        hops = (224 if args.modality and args.image_vit else 64) - 0.5  # of a spectrogram
        hop = round((args.audio_clip_duration or args.clip_duration) * args.audio_fps / hops)
        cli.derive(args, {"video_fps": 4 / args.clip_duration, "hop_length": hop})
        cli.derive(args, {"audio_clip_duration": args.hop_length * hops / args.audio_fps})
        if not args.image_vit:  # a patch spans all bands
            cli.derive(args, {"spec_patch_spatial": [args.n_mels, 8]})
    has_batch = args.is_stored or {"batch_size", "gradient_accumulation_steps"} & args.given
    if args.modality == "video" and not has_batch:  # a clip takes 5 MB, so a pass takes 64 or fewer
        each_rank = args.batch_size // distributed.world_size()
        passes = math.gcd(math.ceil(args.batch_size / 64), each_rank)  # no rank is left without
        args.batch_size = args.global_batch = args.batch_size // passes
        args.gradient_accumulation_steps = passes
    check_sizes(args)


def settle_training(args: Namespace, clips: data.Side, steps: int) -> None:
    """Derive the defaults that are known only once the training set has been read."""
    if args.modality != "audio" and not args.probe:
        args.transcode = clips.use_copies()
    if not args.modality and args.preset != "tiny":  # a teacher must move in a short run too
        cli.derive(args, {x: ema_decay(vars(args)[x], steps) for x in ("video_ema", "audio_ema")})


def check_flags(args: Namespace) -> None:
    nets.transformer_size(args.encoder, "encoder")
    nets.transformer_size(args.decoder, "decoder")
    refuse_if(args.init and args.image_vit, "give --init or --image_vit, not both")
    refuse_if(not (args.recon_coeff or args.cmkd_coeff or args.align_coeff), "every --*_coeff is 0")
    refuse_if(max(args.betas) == 1, "--betas must be below 1")
    refuse_if(args.eval_clips == 1, "--eval_clips must be 0, or 2 or more")
    for name in ("global_crop_scale", "local_crop_scale", "freq_scale", "time_scale"):
        low, high = getattr(args, name)
        refuse_if(low > high, f"--{name} takes the lower number first")
    ratios = args.video_temporal_ratio, args.audio_temporal_ratio, args.spatial_ratio
    refuse_if(min(ratios) < 1, "--spatial_ratio and --*_temporal_ratio must be 1 or more")
    refuse_if(min(args.virtual_crop_scale) < 1, "--virtual_crop_scale must be 1 or more")
    lacks_views = args.teacher_view == "local" and not (args.local_views and args.audio_local_views)
    refuse_if(lacks_views, "--teacher_view local needs --local_views and --audio_local_views")

    has_lists = args.label_train or args.label_val
    refuse_if(args.label_train and args.mode == "train", "--label_train needs --mode finetune")
    refuse_if(has_lists and not args.data_dir, "a label file needs --data_dir, for its files")
    refuse_if(args.fold is not None and not has_lists, "--fold needs --label_train")
    is_one_score = args.mode == "eval" or args.label_val
    refuse_if(args.fold == "all" and is_one_score, "--mode eval and --label_val take one --fold")
    if args.mode == "search":
        refuse_if(not (args.input and args.among), "--mode search needs --input and --among")
        refuse_if(args.modality, f"--mode search needs a pretrained run, not {args.checkpoint}")


def check_sizes(args: Namespace) -> None:
    shapes = media.Shapes(args)
    has_local = (args.local_views or args.audio_local_views) and args.mode == "train"
    limit = 2 * (shapes.local_samples if has_local else shapes.samples)
    refuse_if(args.n_fft % 2 or args.n_fft >= limit, f"--n_fft must be even, and below {limit}")
    views = [*shapes.global_view.items(), *(shapes.local_view.items() if has_local else [])]
    if args.modality == "video":
        views.append(("video", (shapes.frames, args.input_size, args.input_size)))
    for modality, sizes in views:
        patch = shapes.patch[modality]
        problem = f"the {modality} view {sizes} does not divide into patches of {patch}"
        remedy = "the flags under clips in --help, a local view's --*_ratio, or --input_size"
        refuse_if(0 in sizes or np.remainder(sizes, patch).any(), f"{problem}: change {remedy}")
    for modality, tokens in shapes.tokens.items():
        problem = f"--{modality}_mask_ratio must hide some of the {tokens} patches, but not all"
        refuse_if(not 0 < shapes.visible[modality] < tokens, problem)


def note_idle_flags(args: Namespace) -> None:
    """The patterns are narrow, so that a flag that you add is not among them."""
    cli.note_idle(args, "" if args.label_train or args.label_val else "*_column", "without a table")
    if not args.modality:
        labels = "label_train label_val *_column min_confidence fold multi_label"
        cli.note_idle(args, f"{labels} test_clips test_crops", "without fine-tuning")
        return cli.note_idle(args, "top" if args.mode == "predict" else "", "on features")
    pretraining = """class_folders eval_clips shuffle_pairs *_mask_ratio *_temporal_ratio weights
        spatial_ratio *local_views local_vol local_crop_scale local_color local_p_* variant decoder
        head cm_attn_mode recon_coeff cmkd_coeff align_coeff norm_pix_loss mmd_group teacher_view
        *_student_temp *_teacher_temp *_temp_epochs video_ema* audio_ema* center_momentum
        weight_decay_final clip_grad freeze_last_layer export_every"""
    cli.note_idle(args, pretraining, "in fine-tuning")
    of_sound = "global_vol virtual_crop_scale freq_scale time_scale spec_masks"
    of_video = "global_crop_scale global_color global_p_* mixup transcode"
    of_frames = f"{of_video} input_size test_crops" + " cache_dir" * (not args.probe)
    cli.note_idle(args, of_sound if args.modality == "video" else of_frames, f"on {args.modality}")
    cli.note_idle(args, f"{of_sound} {of_video}" if args.probe else "", "with --probe")
    if args.freeze_backbone or args.probe:
        cli.note_idle(args, "layer_decay grad_checkpointing", "on a frozen backbone")
    if args.label_val or args.fold is not None:
        cli.note_idle(args, "val_share", "with --label_val or --fold")


# -------------------------------------------------------------------------------------- presets

# The defaults that depend on --variant.
VARIANTS: dict[str, dict[str, Any]] = {
    "XKD": {"local_views": 1, "video_teacher_temp": 0.1, "audio_teacher_temp": 0.07},
    "MATS": {"local_views": 3, "video_teacher_temp": 0.1, "audio_teacher_temp": 0.07},
    "MAS": {"local_views": 3, "video_teacher_temp": 0.11, "audio_teacher_temp": 0.06},
}
VARIANTS["MAS"].update(video_warmup_teacher_temp=0.09, audio_warmup_teacher_temp=0.04)

# --preset small: small networks on small clips, which `settle` fits to the data.
SMALL: dict[str, Any] = {
    "encoder": "64,2,2", "decoder": "16,1,2", "head": [64, 32, 256],
    "epochs": 120, "warmup_epochs": 12, "batch_size": 32, "base_lr": 2e-3, "weight_decay": 0.05,
    # Video
    "clip_duration": 1.0, "video_fps": 4.0, "crop_size": 32,
    "vid_patch_temporal": 2, "vid_patch_spatial": [16, 16], "video_mask_ratio": 0.5,
    "global_crop_scale": [0.85, 1.0], "global_color": [0.0] * 4, "global_p_flip": 0.0,
    "local_crop_scale": [0.75, 1.0], "local_color": [0.0] * 4, "local_p_flip": 0.0,
    "local_p_gray": 0.0, "local_p_blur": 0.0, "video_temporal_ratio": 2.0, "spatial_ratio": 1.0,
    "video_teacher_temp": 0.35, "video_student_temp": 1.0, "video_ema": 0.99,
    # Sound
    "audio_fps": 16000, "n_fft": 1024, "hop_length": 252, "n_mels": 40,
    "spec_patch_spatial": [40, 8], "audio_mask_ratio": 0.5,
    "freq_scale": [0.85, 1.15], "time_scale": [0.85, 1.15], "audio_temporal_ratio": 4 / 3,
    "audio_teacher_temp": 0.35, "audio_student_temp": 1.0, "audio_ema": 0.99,
}  # fmt: skip

# --preset tiny, for the demo: 1 s clips of 16 x 16 pixels.
TINY = SMALL | {
    "encoder": "48,2,2", "epochs": 70, "workers": 0,
    "crop_size": 16, "vid_patch_spatial": [8, 8],
    "audio_fps": 8000, "n_fft": 256, "hop_length": 126, "n_mels": 32, "spec_patch_spatial": [32, 8],
}  # fmt: skip
PRESETS = {"small": SMALL | {"val_share": 0.1}, "tiny": TINY}
IMAGE_VITS = {"small": "facebook/dinov2-small", "paper": "google/vit-base-patch16-224"}


def preset_for(args: Namespace, of_parent: str | None) -> tuple[str, str]:
    """The preset of a command that names none, and the reason."""
    is_published = "encoder" in args.given and args.encoder.endswith("_encoder")
    pretrains_a_vit = args.image_vit and not args.modality
    if args.init or is_published or pretrains_a_vit or "variant" in args.given:
        return of_parent or "paper", "the model that the flags name"
    suffixes = media.suffixes_for([args.modality])
    if (count := files.count_files(args.data_dir, suffixes, "--data_dir", 5000)) < 5000:
        return "small", f"{count:,} files. The published recipe is --preset paper"
    return "paper", "5,000 files or more"


def finetuning_recipe(args: Namespace) -> dict[str, Any]:
    """The defaults of --mode finetune. It sets --image_vit and --probe, which they depend on."""
    if not (args.init or "encoder" in args.given or args.is_stored):
        cli.derive(args, {"image_vit": IMAGE_VITS.get(args.preset)})
    is_video, is_frozen = args.modality == "video", args.freeze_backbone
    is_small, is_pretrained = args.preset == "small", args.init or args.image_vit
    is_wide = args.image_vit or nets.transformer_size(args.encoder, "encoder")[0] >= 192
    if is_small and is_pretrained and is_wide:  # too many weights to train on a small set
        cli.derive(args, {"probe": is_frozen or "freeze_backbone" not in args.given})
    recipe = {"epochs": 100, "betas": [0.9, 0.999], "val_share": 0.1, "global_vol": 0.2}
    if args.probe:
        recipe.update(epochs=30, warmup_epochs=0, base_lr=1e-3, batch_size=64, test_crops=1)
    elif args.preset == "tiny" or (is_small and not is_wide):
        recipe.update(epochs=30, warmup_epochs=5, base_lr=3e-2 if is_frozen else 3e-3)
        recipe.update(layer_decay=0.75, label_smoothing=0.1)
        recipe.update({"test_crops": 1} if is_video else {"virtual_crop_scale": [1.0, 1.1]})
    elif is_video:  # published for UCF101 and Kinetics-400
        recipe.update(batch_size=96, base_lr=5e-4, final_lr=1e-6, warmup_epochs=5)
        recipe.update(layer_decay=0.45, weight_decay=0.05, dropout=0.5, label_smoothing=0.1)
        recipe.update(global_crop_scale=[0.2, 0.766], global_color=[0.0] * 4)
        recipe.update(input_size=None if is_small else 224, mixup=0.0 if is_frozen else 0.6)
        if is_frozen:  # for Kinetics-400
            recipe.update(batch_size=1024, base_lr=1e-2, final_lr=0.0, warmup_epochs=10)
            recipe.update(weight_decay=0.0, dropout=0.0, label_smoothing=0.0)
            recipe.update(global_crop_scale=[0.08, 1.0], test_crops=1)
    else:  # published for ESC-50
        recipe.update(batch_size=64, base_lr=1e-4, warmup_epochs=10, weight_decay=0.005)
        recipe.update(layer_decay=0.65, spec_masks=[0, 0] if is_frozen else [9, 19])
        if is_frozen:  # for FSD50K
            recipe.update(batch_size=256, base_lr=1e-3, final_lr=1e-3, warmup_epochs=0, epochs=50)
            recipe.update(weight_decay=1e-5, dropout=0.3, clips_per_video=10, global_vol=0.1)
    if is_small and args.image_vit:  # sizes that patches of 14 and of 16 divide
        recipe.update(crop_size=112, vid_patch_temporal=1, n_mels=112)
    if not is_pretrained:
        recipe.update(layer_decay=1.0)  # random layers have nothing to keep
    return recipe


# -------------------------------------------------------------------------------------- samples


def video_input(pixels: Tensor) -> Tensor:
    """What a backbone gets for pixels [B, 3, T, H, W] from 0 to 1, in every mode."""
    channels = zip(pixels.unbind(1), images.IMAGENET_MEAN, images.IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)


def audio_input(waves: Tensor, args: Namespace) -> Tensor:
    """What a backbone gets for sound [B, samples], in every mode."""
    return sound.log_mel(waves, args.audio_fps, args.n_fft, args.hop_length, args.n_mels)


def backbone_input(clips: Tensor, args: Namespace) -> Tensor:
    """Either of those, for sound or uint8 frames."""
    return audio_input(clips, args) if clips.ndim == 2 else video_input(clips / 255)


class Samples:
    """Training clips. `load` cuts the views in a worker; `views` finishes them on the device."""

    def __init__(self, clips: data.Side, args: Namespace) -> None:
        self.clips, self.args = clips, args
        self.global_augment = augment.ClipAugment(args, "global", clips.side)
        self.local_augment = augment.ClipAugment(args, "local", clips.shapes.local_side)
        # With --shuffle_pairs, each video takes its partner's sound.
        self.partners = np.random.default_rng(args.seed).permutation(len(clips))

    def __len__(self) -> int:
        return len(self.clips) * self.args.clips_per_video

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """A batch stacks these entries, so its frames are uint8 and its sound is a waveform."""
        args, shapes = self.args, self.clips.shapes
        index %= len(self.clips)
        moment = rng.random()
        frames = self.clips.pictures(index, moment)
        wave = self.clips.sound(self.partners[index] if args.shuffle_pairs else index, moment)

        # The global view. A student sees only the patches that come first in its random order.
        clip, colour = self.global_augment.crop(frames, rng)  # uint8 [3, T, H, W]
        gain = rng.uniform(1 - args.global_vol, 1 + args.global_vol)
        sample = {"video": clip, "colour": colour, "audio": wave * gain}  # the sound is [samples]
        sample |= {f"{name}_order": rng.permutation(shapes.tokens[name]) for name in MODALITIES}

        # The local views, cut at independent times. Sound starts on a multiple of 100 samples.
        for view in range(args.local_views):
            start = rng.integers(len(frames) - shapes.local_frames + 1)
            part = frames[start : start + shapes.local_frames]
            sample[f"video{view}"], sample[f"colour{view}"] = self.local_augment.crop(part, rng)
        for view in range(args.audio_local_views):
            start = 100 * rng.integers((len(wave) - shapes.local_samples) // 100 + 1)
            gain = rng.uniform(1 - args.local_vol, 1 + args.local_vol)
            sample[f"audio{view}"] = wave[start : start + shapes.local_samples] * gain
            sample[f"box{view}"] = augment.draw_box(rng, shapes.local_view["audio"], args)
        return sample

    def views(self, batch: Batch) -> tuple[Pair, Pair, Pair]:
        """The global view, the L local views, and the orders of masking, each by modality."""
        pixels = self.global_augment.recolour(batch["video"], batch["colour"])  # from 0 to 1
        global_view = {"video": video_input(pixels)}  # [B, 3, T, H, W]
        global_view["audio"] = audio_input(batch["audio"], self.args)  # [B, 1, mel, time]

        def joined(name: str, count: int) -> Tensor:
            return torch.cat([batch[f"{name}{view}"] for view in range(count)])

        local_views = {}
        if count := self.args.local_views:
            pixels = self.local_augment.recolour(joined("video", count), joined("colour", count))
            local_views["video"] = video_input(pixels)  # [L * B, 3, t, h, w]
        if count := self.args.audio_local_views:
            log_mels = audio_input(joined("audio", count), self.args)  # [L * B, 1, mel, t]
            local_views["audio"] = augment.crop_spectrograms(log_mels, joined("box", count))
        return global_view, local_views, {name: batch[f"{name}_order"] for name in MODALITIES}


# ---------------------------------------------------------------------------------------- model


def make_backbone(modality: str, args: Namespace) -> nets.Backbone:
    """A ViT. Training and prediction both build theirs here."""
    shapes = media.Shapes(args)
    width, depth, heads = nets.transformer_size(args.encoder, "encoder")
    return nets.Backbone(shapes.global_view[modality], shapes.patch[modality], width, depth, heads)


def start(networks: dict[str, Any], args: Namespace) -> None:
    """Give each modality's network the backbone of --image_vit or --init, if there is one."""
    if args.image_vit:
        nets.start_from_image_vit([each.backbone for each in networks.values()], args.image_vit)
    elif args.init:
        published.load_backbones(networks, args.init)


class Network(nn.Module):
    """A student or a teacher. The head turns a pooled token [B, D] into logits [B, K]."""

    def __init__(self, modality: str, args: Namespace) -> None:
        super().__init__()
        self.backbone = make_backbone(modality, args)
        self.head = nets.Head(self.backbone.width, *args.head)

    def features(self, x: Tensor) -> Tensor:
        """The logits, since only these share a space with the other modality's."""
        return self.head(self.backbone.features(x))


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
    """For each modality: a student, its decoder, its teacher, and that teacher's centre. There are
    B clips, width D and K logits. A modality has L local views, and N patches with V visible."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        self.visible = media.Shapes(args).visible  # how many patches each student sees
        students = {modality: Network(modality, args) for modality in MODALITIES}
        if args.variant in ("MAS", "MATS"):
            students["audio"].backbone.encoder = students["video"].backbone.encoder
        self.students: Any = nn.ModuleDict(students)
        self.teachers: Any = copy.deepcopy(self.students).requires_grad_(False)
        if args.variant == "MAS":  # its teachers share nothing
            self.teachers["audio"] = copy.deepcopy(self.teachers["audio"])
        size = nets.transformer_size(args.decoder, "decoder")
        decoders = {name: nets.Decoder(students[name].backbone, *size) for name in MODALITIES}
        self.decoders = nn.ModuleDict(decoders)
        # [2, K]: moving averages of the teachers' logits, and their sums since the last update
        self.centres = nn.Buffer(torch.zeros(2, args.head[2]))
        self.logit_sums = nn.Buffer(torch.zeros(2, args.head[2]), persistent=False)
        self.clips_seen = nn.Buffer(torch.zeros(()), persistent=False)  # in those, on all ranks

    def forward(self, whole: Pair, local: Pair, orders: Pair) -> tuple[Pair, Pair, Pair]:
        """Takes what `Samples.views` returns, so `whole` is the global view."""
        batch_size = len(whole["video"])
        first_local = {modality: views[:batch_size] for modality, views in local.items()}
        teacher_logits = self.teach(first_local if self.args.teacher_view == "local" else whole)

        predicted, student_logits = {}, {}
        for modality, student in self.students.items():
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
        video, audio = self.teachers["video"], self.teachers["audio"]
        video_tokens, video_attention = video.backbone.tokens_and_attention(views["video"])
        audio_tokens, audio_attention = audio.backbone.tokens_and_attention(views["audio"])
        mode = self.args.cm_attn_mode
        video_pooled = refine(video_tokens, video_attention, audio_attention, mode)  # [B, D]
        audio_pooled = refine(audio_tokens, audio_attention, video_attention, mode)  # [B, D]
        return {"video": video.head(video_pooled), "audio": audio.head(audio_pooled)}

    def targets(self, teacher: Pair, temperatures: dict[str, float]) -> Pair:
        """The teachers' logits as probabilities [B, K], centred and sharpened as in DINO."""
        centred = {name: teacher[name] - self.centres[row] for row, name in enumerate(MODALITIES)}
        return {name: (centred[name] / temperatures[name]).softmax(-1) for name in MODALITIES}

    def observe(self, teacher: Pair, targets: Pair) -> dict[str, Tensor]:
        """Add the teachers' logits to the sums for the centres. Return the targets' entropies."""
        rows = torch.stack([teacher["video"], teacher["audio"], targets["video"], targets["audio"]])
        sums = distributed.all_sum(rows.sum(1))  # [4, K]; stacked, so that one all-reduce serves
        clips = rows.shape[1] * distributed.world_size()
        self.logit_sums.add_(sums[:2])
        self.clips_seen.add_(clips)
        return entropies(targets, means={"video": sums[2] / clips, "audio": sums[3] / clips})

    def update_teachers(self, momenta: dict[str, float]) -> None:
        # The blocks that MATS shares move twice, so their momentum is the product, as published.
        for row, modality in enumerate(MODALITIES):
            teacher, student = self.teachers[modality], self.students[modality]
            optim.ema_update_(teacher.parameters(), student.parameters(), momenta[modality])
            mean_logits = self.logit_sums[row] / self.clips_seen
            self.centres[row].lerp_(mean_logits, 1 - self.args.center_momentum[row])
        self.logit_sums.zero_()
        self.clips_seen.zero_()


def restore(args: Namespace) -> Any:
    """An `XKD` or, after fine-tuning, a `Classifier`."""
    path = checkpoint.find(args.checkpoint)
    saved = checkpoint.load(path)
    model: Any = Classifier(saved["about"], args) if args.modality else XKD(args)
    if args.modality or published.is_run(path):
        checkpoint.load_weights(model, saved["model"], path)
    else:  # of a published checkpoint, the backbones alone
        for role, pair in (("student", model.students), ("teacher", model.teachers)):
            found = published.load_backbones(pair, [path], role)
            refuse_if(len(found) < 2, f"--mode {args.mode} needs a training checkpoint, not {path}")
    return model.to(distributed.device())


# ----------------------------------------------------------------------------------------- loss


def reconstruction_loss(predicted: Tensor, patches: Tensor, standardise: bool) -> Tensor:
    if standardise:
        variance, mean = torch.var_mean(patches, -1, keepdim=True)
        patches = (patches - mean) / (variance + 1e-6).sqrt()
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


def alignment_loss(video: Tensor, audio: Tensor, group: int) -> Tensor:
    """The MMD of logits [views, B, K], averaged over groups of `group` clips of the global batch.

    An MMD's strength depends on its number of rows, so that must not depend on the world size.
    Each view gives a row, even if one modality has more views than the other.
    """
    logits = torch.cat([video, audio]).transpose(0, 1)  # [B, video views + audio views, K]
    if len(logits) % group:  # groups cross ranks
        logits = distributed.all_cat(logits)
    sums = []
    for clips in logits.split(group):
        video_rows = clips[:, : len(video)].flatten(0, 1)  # [group * views, K]
        audio_rows = clips[:, len(video) :].flatten(0, 1)
        sums.append(mmd(video_rows, audio_rows) * len(clips))
    return torch.stack(sums).sum() / len(logits)


def losses(model: XKD, whole: Pair, orders: Pair, outputs: tuple, targets: Pair) -> Batch:
    """The total as "loss", and the terms to log. `whole` is the global view."""
    args = model.args
    predicted, student, teacher = outputs  # a student's logits are [1 + L, B, K]
    terms = {}
    for own, other in (("video", "audio"), ("audio", "video")):
        patches = nets.patchify(whole[own], model.students[own].backbone.patch)
        hidden = orders[own][:, model.visible[own] :]  # [B, N - V]
        patches = patches.take_along_dim(hidden[..., None], dim=1)  # [B, N - V, values]
        terms[f"recon_{own}"] = reconstruction_loss(predicted[own], patches, args.norm_pix_loss)
        temperature = getattr(args, f"{own}_student_temp")
        terms[f"cmkd_{own}"] = distillation_loss(student[own], targets[other], temperature)
    video, audio = teacher["video"][None], teacher["audio"][None]  # [1, B, K]
    terms["align_student"] = alignment_loss(student["video"], student["audio"], args.mmd_group)
    terms["align_teacher"] = alignment_loss(video, audio, args.mmd_group)
    total = args.recon_coeff * (terms["recon_video"] + terms["recon_audio"])
    total += args.cmkd_coeff * (terms["cmkd_video"] + terms["cmkd_audio"])
    total += args.align_coeff * (terms["align_student"] + terms["align_teacher"])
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


def encode(model: XKD, clips: data.Side, with_logits: bool = False) -> Batch:
    """The students' features of each file's middle clip, by modality, on every rank's CPU."""
    args = model.args

    def encode_batch(batch: Batch) -> Batch:
        inputs = {name: backbone_input(batch[name][:, 0], args) for name in MODALITIES}
        rows = {"index": batch["index"]}
        for modality, student in model.students.items():
            rows[modality] = student.backbone.features(inputs[modality])  # [B, D]
        if with_logits:
            temperatures = {"video": args.video_teacher_temp, "audio": args.audio_teacher_temp}
            for modality, targets in model.targets(model.teach(inputs), temperatures).items():
                rows[f"{modality}_target"] = targets  # [B, K]
                rows[f"{modality}_student"] = model.students[modality].head(rows[modality])
        return rows

    with evaluating(model, args):
        encoded = gather(map(encode_batch, clips.loader))
    return encoded | {"label": torch.from_numpy(clips.labels)[encoded["index"]]}


def entropies(targets: Pair, means: Pair) -> dict[str, Tensor]:
    """The mean entropy of the targets [B, K], and the entropy of their mean [K]. The two are equal
    if all clips get the same target, which means that a teacher has collapsed."""
    named = {f"entropy_{modality}": targets[modality] for modality in MODALITIES}
    named |= {f"batch_entropy_{modality}": means[modality] for modality in MODALITIES}
    return {name: torch.special.entr(p).sum(-1).mean() for name, p in named.items()}


def pair_gap(student: Tensor, targets: Tensor, temperature: float) -> tuple[float, float]:
    """The distillation loss over all mismatched pairs, less that over the true pairs. Also the gap
    that luck may give: half of what the student loses to the best guess that ignores the clip."""
    clips = len(student)
    log_p = (student / temperature).log_softmax(-1)  # [clips, K]
    true_pairs = -(targets * log_p).sum(1).mean()
    all_pairs = -(targets.mean(0) * log_p.mean(0)).sum()
    # One in `clips` of all pairs is a true one. The factor takes those out.
    gap = float(all_pairs - true_pairs) * clips / max(clips - 1, 1)
    best_guess = torch.special.entr(targets.mean(0)).sum()
    return gap, max(float(all_pairs - best_guess) / 2, 0.01)  # after a collapse, the two are equal


def top1(name: str, hits: Tensor, groups: int) -> dict[str, float]:
    """The share of `hits`. In its interval a group counts once, as its clips err together."""
    share = int(hits.sum()) / len(hits)
    groups = min(groups, len(hits))  # some may have been unreadable
    return meters.of_share(name, share * groups, groups) | {name: share}


def retrieval(video: Tensor, audio: Tensor, labels: Tensor, groups: int) -> dict[str, float]:
    """Recall by the cosine of centred logits [clips, K]. A hit is a clip of the same label."""
    video = F.normalize(video - video.mean(0), dim=1)
    audio = F.normalize(audio - audio.mean(0), dim=1)
    similarity = audio @ video.T  # [sounds, videos]
    alike = (labels[:, None] == labels).double().sum(1, keepdim=True)  # each clip's possible hits
    missed = (1 - alike / torch.arange(len(labels), 0, -1)[:5]).cumprod(1).mean(0)  # in k draws
    metrics = {"r1_chance": 1 - float(missed[0]), "r5_chance": 1 - float(missed[-1])}
    for name, scores in (("a2v", similarity), ("v2a", similarity.T)):
        hits = labels[scores.topk(min(5, len(labels))).indices] == labels[:, None]  # [clips, 5]
        metrics |= top1(f"{name}_r1", hits[:, 0], groups)
        metrics[f"{name}_r5"] = float(hits.any(1).float().mean())
    return metrics


def linear_probes(model: XKD, known: data.Side, scored: Batch, groups: int) -> dict[str, float]:
    """The accuracy of logistic regression on each modality's standardised features, and that of
    always giving the commonest class of the `known` clips. `scored` comes from `encode`."""
    from sklearn.linear_model import LogisticRegression

    fit, labels = encode(model, known), scored["label"]
    guessed = labels == fit["label"].bincount().argmax()
    metrics = {"probe_chance": int(guessed.sum()) / len(labels), "clips": len(labels)}
    for modality in MODALITIES:
        mean, deviation = fit[modality].mean(0), fit[modality].std(0) + 1e-6
        classifier = LogisticRegression(max_iter=1000)
        classifier.fit((fit[modality] - mean) / deviation, fit["label"])
        given = classifier.predict((scored[modality] - mean) / deviation)
        metrics |= top1(f"{modality}_probe", torch.from_numpy(given) == labels, groups)
    return metrics


def evaluate(model: XKD, clips: data.Side, known: Any, run: Run | None = None) -> dict[str, float]:
    """The probes are fitted on the `known` clips, if there are classes."""
    args = model.args
    encoded = encode(model, clips, with_logits=True)
    targets = {modality: encoded[f"{modality}_target"] for modality in MODALITIES}
    video, audio = encoded["video_student"], encoded["audio_student"]
    video_gap = pair_gap(video, targets["audio"], args.video_student_temp)
    audio_gap = pair_gap(audio, targets["video"], args.audio_student_temp)
    gap, luck = np.mean([video_gap, audio_gap], axis=0).tolist()
    metrics = {"pair_gap": gap, "clips": len(video)}
    labels = encoded["index"]
    if known and encoded["label"].min() >= 0:  # test/ may lack the classes that train/ has
        labels = encoded["label"]
        metrics |= linear_probes(model, known, encoded, clips.groups)
    if run and run.eval_due and args.cmkd_coeff:  # no other term teaches the pairing
        run.compare("pair_gap", gap, luck, "a lucky model that knows no pairing")
    metrics |= retrieval(video, audio, labels, clips.groups)
    means = {modality: rows.mean(0) for modality, rows in targets.items()}
    return metrics | {name: float(value) for name, value in entropies(targets, means).items()}


def validate(run: Run, model: XKD, sets: data.Sets) -> None:
    metrics = evaluate(model, sets.val, sets.known, run)
    report.draw_baselines(run, metrics)
    if distributed.is_main() and run.eval_due:  # the untrained network has nothing to show
        pictures = []
        for sample in examples(sets.val, 4):
            batch, name = as_batch([sample]), sets.val.paths[sample["index"]].name
            for modality in MODALITIES:
                view = backbone_input(batch[modality][0], run.args)
                pictures.append(report.reconstruction(model, modality, view, name))
        run.show("Masked reconstruction", pictures)
        report.warn_of_collapse(metrics, outputs=run.args.head[2])
    run.log_eval(metrics)  # with no score, so no best.pt: the probes are too crude to choose one


def eval_checkpoint(args: Namespace) -> None:
    model = restore(args)
    if args.modality:
        return print_metrics(score(model, data.read_validation(args, model.about)))
    sets = data.read_unlabelled(args)
    if published.is_run(args.checkpoint):
        return print_metrics(evaluate(model, sets.val, sets.known))
    refuse_if(not sets.known, "published backbones get probes alone, so --data_dir needs classes")
    print_metrics(linear_probes(model, sets.known, encode(model, sets.val), sets.val.groups))


# ----------------------------------------------------------------------------------------- loop


def wrap(model: nn.Module, args: Namespace) -> nn.Module:
    """For either stage: the model on its device, as the loop calls it."""
    if args.warmup_epochs > args.epochs:
        log.warn("--warmup_epochs is above --epochs, so the rate never reaches --base_lr")
    for module in model.modules():
        if args.grad_checkpointing and isinstance(module, nets.Transformer):
            recompute(module.blocks)
    return distributed.wrap(model.to(distributed.device()), args.compile)


def train(args: Namespace) -> None:
    settle(args)
    sets = data.read_unlabelled(args)
    samples = Samples(sets.train, args)
    loader = TrainLoader(samples, args, drop_last=True, files=len(sets.train))
    steps = loader.total_steps
    settle_training(args, sets.train, steps)
    warmup = args.warmup_epochs * loader.steps_per_epoch
    if args.gradient_accumulation_steps > 1 and args.batch_size % args.mmd_group:
        log.warn("--batch_size is no multiple of --mmd_group, so accumulation changes the loss")

    model = XKD(args)
    if not args.resume_from:
        start(model.students, args)
        model.teachers.load_state_dict(model.students.state_dict())
    net = wrap(model, args)
    optimizer = optim.adamw(model, args.base_lr, args.weight_decay, tuple(args.betas))
    optimizer = optim.shard(optimizer, args.shard_optimizer)
    trainable = optim.trainable_parameters(model)
    final_decay = args.weight_decay if args.weight_decay_final is None else args.weight_decay_final

    with Run(args, sets.description, model=model, optimizer=optimizer, seen=sets.seen) as run:
        report.describe(run, model, sets)
        if run.step == 0:
            validate(run, model, sets)
        for batch in run.batches(loader):
            global_view, local_views, orders = samples.views(batch)
            with run.forward(net):
                outputs = net(global_view, local_views, orders)
            _, _, teacher_logits = outputs  # after the predicted patches and the students' logits
            temperatures = teacher_temperatures(args, run.epoch)
            targets = model.targets(teacher_logits, temperatures)
            terms = losses(model, global_view, orders, outputs, targets)
            terms |= model.observe(teacher_logits, targets)  # the targets' entropies

            if run.backward(terms["loss"]):  # true once an update's gradients are accumulated
                if args.clip_grad:
                    optim.clip_each_(trainable, args.clip_grad)
                if run.epoch < args.freeze_last_layer:
                    for student in model.students.values():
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
                run.log(**{f"teacher_temp_{name}": temperatures[name] for name in MODALITIES})
            run.log(**terms)

            if run.eval_due:
                validate(run, model, sets)
            if run.test_due and sets.test:
                run.log_test(evaluate(model, sets.test, sets.known))
            export_due = run.epoch_ended and (run.epoch + 1) % args.export_every == 0
            if (export_due or run.test_due) and distributed.is_main():
                folder = run.folder / f"backbones/epoch_{run.epoch + 1:04d}"
                results.write_backbones(model, folder, sets.seen)
    report.suggest_prediction(args, sets.val)


# ---------------------------------------------------------------------------------- fine-tuning


class LabelledSamples(Samples):
    """The global view of one modality. `load` crops it, and `view` finishes it on the device."""

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, source = self.args, self.clips
        index %= len(source)
        sample = {"label": source.labels[index]}
        if args.probe:
            sample |= source.load(index)
        elif args.modality == "video":
            frames = source.pictures(index, rng.random())
            sample["video"], sample["colour"] = self.global_augment.crop(frames, rng)
            if args.mixup:  # with any file, since a rank's batch depends on the world size
                other, share = int(rng.integers(len(source))), rng.beta(args.mixup, args.mixup)
                clip, _ = self.global_augment.crop(source.pictures(other, rng.random()), rng)
                for own, theirs in zip(sample["video"].unbind(1), clip.unbind(1), strict=True):
                    own.copy_(own.float().lerp_(theirs.float(), share).round_())  # fits the cache
                sample["label"] = np.float32([1 - share, share] @ source.marks[[index, other]])
        else:
            wave = source.sound(index, rng.random())
            sample["audio"] = wave * rng.uniform(1 - args.global_vol, 1 + args.global_vol)
            shape = source.shapes.global_view["audio"]
            sample["box"] = augment.draw_box(rng, shape, args)
            sample["masked"] = augment.draw_masks(rng, shape, args.spec_masks)
        return sample

    def view(self, batch: Batch) -> Tensor:
        if self.args.probe:
            return batch[self.args.modality]
        if self.args.modality == "video":
            return video_input(self.global_augment.recolour(batch["video"], batch["colour"]))
        log_mels = audio_input(batch["audio"], self.args)  # [B, 1, mel, time]
        log_mels = torch.where(batch["masked"], log_mels.mean((2, 3), keepdim=True), log_mels)
        return augment.crop_spectrograms(log_mels, batch["box"])


class Classifier(nn.Module):
    """A linear head on the mean patch token or, with --probe, on a file's standardised
    features. `about` has the "classes" and "multi_label"."""

    def __init__(self, about: dict[str, Any], args: Namespace) -> None:
        super().__init__()
        self.about, self.args = about, args
        self.backbone = make_backbone(args.modality, args)
        self.dropout = nn.Dropout(args.dropout)
        width = self.backbone.width * (4 if args.probe else 1)
        self.head = nn.Linear(width, len(about["classes"]))
        nn.init.zeros_(self.head.bias)
        if args.probe:
            nn.init.zeros_(self.head.weight)
            self.mean, self.std = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        elif args.modality == "video":
            nn.init.orthogonal_(self.head.weight)
        else:
            nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        """Logits [B, classes]"""
        features = (x - self.mean) / self.std if self.args.probe else self.backbone.features(x)
        return self.head(self.dropout(features))

    def inputs(self, views: Tensor) -> Tensor:
        """What `forward` takes for [files, views, ...]. A probe takes each file's mean features."""
        x = backbone_input(views.flatten(0, 1), self.args)
        if not self.args.probe:
            return x
        return self.backbone.features_at_two_depths(x).unflatten(0, views.shape[:2]).mean(1)

    def probabilities(self, views: Tensor) -> Tensor:
        """[files, views, ...] -> [files, classes]: the mean softmax or, with several labels a
        file, the sigmoid of the mean logit. A probe also takes its cached `inputs` [files, D]."""
        logits = self(views if views.ndim == 2 else self.inputs(views)).float()
        logits = logits.unflatten(0, (len(views), -1))  # [files, views, classes]
        return logits.mean(1).sigmoid() if self.about["multi_label"] else logits.softmax(2).mean(1)


def layerwise_adamw(model: Classifier, args: Namespace) -> torch.optim.Optimizer:
    """AdamW. The head and the last norm get the full rate, and each layer below them gets
    --layer_decay times that of the one above, down to the embeddings."""
    depth = model.backbone.depth
    layers = nn.ModuleList(nn.Module() for _ in range(depth + 2))
    for name, parameter in model.named_parameters():
        if name.startswith("backbone.encoder.blocks."):
            layer = 1 + int(name.split(".")[3])
        else:
            is_embedding = name.startswith("backbone.") and "encoder_norm" not in name
            layer = 0 if is_embedding else depth + 1
        layers[layer].register_parameter(name.replace(".", "_"), parameter)
    scales = {str(layer): args.layer_decay ** (depth + 1 - layer) for layer in range(depth + 2)}
    options: dict[str, Any] = {"no_decay": ["cls_token", "enc_pos_embed"], "lr_scales": scales}
    return optim.adamw(layers, args.base_lr, args.weight_decay, tuple(args.betas), **options)


def classification_loss(logits: Tensor, labels: Tensor, model: Classifier) -> Tensor:
    """`labels` holds classes [B] or, after mixup or with several labels a file, [B, classes]."""
    smoothing = model.args.label_smoothing
    if not model.about["multi_label"]:
        return F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
    targets = labels * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits.float(), targets)


def accuracy(scores: Tensor, labels: Tensor, groups: int, about: dict) -> dict[str, float]:
    """Top-1 and top-5, and the same for always giving the commonest classes of training."""
    hits = scores.argsort(dim=1, descending=True, stable=True)[:, :5] == labels[:, None]
    metrics = top1("top1", hits[:, 0], groups) | {"top5": int(hits.sum()) / len(labels)}
    if "commonest" in about:
        guesses = torch.tensor([about["classes"].index(name) for name in about["commonest"]])
        hits = guesses == labels[:, None]
        metrics["largest_class"] = int(hits[:, 0].sum()) / len(labels)
        metrics["largest_5_classes"] = int(hits.sum()) / len(labels)
    return metrics


def mean_precision(scores: Tensor, labels: Tensor, groups: int) -> dict[str, float]:
    """Mean average precision over the classes that have a positive, and what a random order of
    the files gets on average."""
    from sklearn.metrics import average_precision_score

    present = labels.any(0)
    refuse_if(not present.any(), "none of the readable files to score has a label")
    labels, scores = labels[:, present], scores[:, present].nan_to_num()

    # A positive at rank k counts itself, and each file before it with the chance `others`.
    itself = (1 / torch.arange(1, len(labels) + 1)).mean()
    others = (labels.sum(0) - 1) / max(len(labels) - 1, 1)
    chance = itself + (1 - itself) * others.mean()
    # mAP is a weighted mean of the positives' precisions: a share among as many trials as those
    # weights are worth. A positive counts itself, which flatters a rare one, so the low end drops.
    mean, rarity = float(average_precision_score(labels, scores)), float((1 / labels.sum(0)).mean())
    trials = min(groups, labels.shape[1] / rarity)
    metrics = meters.of_share("mAP", mean * trials, trials) | {"mAP_chance": float(chance)}
    return metrics | {"mAP_low": max(metrics["mAP_low"] - (1 - mean) * rarity / 2, 0.0)}


def score(model: Classifier, source: data.Side, run: Run | None = None, side: str = "val") -> dict:
    """Each file counts once. At the end of a `run`, the predictions go into its folder."""
    with evaluating(model, model.args):
        batches = ((batch["index"], batch[model.args.modality]) for batch in source.loader)
        scored = gather({"index": at, "scores": model.probabilities(x)} for at, x in batches)
    labels = torch.from_numpy(source.labels)[scored["index"]]
    if model.about["multi_label"]:
        metrics = mean_precision(scored["scores"], labels, source.groups)
    else:
        metrics = accuracy(scored["scores"], labels, source.groups, model.about)
    if run and side == "val":
        report.show_classifier(run, metrics, source, model.about["classes"], scored)
    if run and run.test_due and distributed.is_main():
        results.write_scored(run.folder / f"{side}_predictions.csv", source, model.about, scored)
    return metrics | {"clips": len(labels)}


def finetune(args: Namespace) -> None:
    settle(args)
    if args.fold != "all":
        has_folds = any(Path(args.out_dir).glob("fold_*/config.yaml"))
        refuse_if(has_folds, f"{args.out_dir} holds a run of --fold all. Choose another --out_dir.")
        return report.suggest_prediction(args, fit_classifier(args)[1])
    scores = {}
    try:
        for own in data.runs_of_folds(args):
            model, val = fit_classifier(own)
            scores[own.fold] = score(model, val)
            model.cpu()  # the next fold needs the device's memory
    except Stopped:  # `Run` would name the folder of one fold
        raise Stopped(f"to continue, run again with --resume {args.out_dir}") from None
    if not args.stop_after and distributed.is_main():
        report.write_folds(args, scores)
        report.suggest_prediction(own, val)


def fit_classifier(args: Namespace) -> tuple[Classifier, data.Side]:
    """One run. It returns the model and its validation files."""
    sets = data.read_labelled(args)
    samples = LabelledSamples(sets.train, args)
    loader = TrainLoader(samples, args, files=len(sets.train))
    steps = loader.total_steps
    settle_training(args, sets.train, steps)
    warmup = args.warmup_epochs * loader.steps_per_epoch

    model = Classifier(sets.about, args)
    if not args.resume_from:
        start({args.modality: model}, args)
    elif args.probe:  # its features are needed before `Run` restores it
        checkpoint.load_weights(model, checkpoint.load(args.resume_from)["model"], args.resume_from)
    model.backbone.requires_grad_(not (args.freeze_backbone or args.probe))
    net = wrap(model, args)
    if args.probe:
        features = data.compute_features(sets, model, args).to(distributed.device())
        model.mean, model.std = features.mean(0), features.std(0) + 1e-6
    optimizer = optim.shard(layerwise_adamw(model, args), args.shard_optimizer)

    state = {"model": model, "optimizer": optimizer, "about": sets.about, "seen": sets.seen}
    with Run(args, sets.description, **state) as run:
        report.describe(run, model, sets)
        if run.step == 0:
            run.log_eval(score(model, sets.val, run))
        for batch in run.batches(loader):
            inputs = samples.view(batch)
            with run.forward(net):
                logits = net(inputs)
            loss = classification_loss(logits, batch["label"], model)

            if run.backward(loss):  # true once an update's gradients are accumulated
                lr = cosine(run.step, steps, args.base_lr, args.final_lr, warmup, args.warmup_lr)
                optim.set_lr(optimizer, lr)
                optimizer.step()
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss)

            if run.eval_due:  # with no score, so no best.pt: these files are often the test set
                run.log_eval(score(model, sets.val, run))
            if run.test_due and sets.test:
                run.log_test(score(model, sets.test, run, "test"))
    return model, sets.val


# ------------------------------------------------------------------------ prediction and export


class Predictor(predictor.Predictor):
    """`model` is a ModuleDict of networks by modality, or a `Classifier` of these `classes`."""

    model: Any

    def __init__(self, args: Namespace, with_heads: bool = False) -> None:
        if args.modality:
            model = restore(args)
        elif with_heads:
            whole = restore(args)
            model, self.centres = getattr(whole, f"{args.weights}s"), whole.centres.cpu().numpy()
        else:
            found = published.read_backbones(args.checkpoint, args.weights)
            if "weights" in args.given and len(found) == 1:
                log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
            model = nn.ModuleDict({modality: make_backbone(modality, args) for modality in found})
            for modality, weights in found.items():
                checkpoint.load_weights(model[modality], weights, args.checkpoint)
        super().__init__(model.to(distributed.device()), args)
        self.modalities = [args.modality] if args.modality else list(model)
        self.classes: list[str] = model.about["classes"] if args.modality else []

    def predict(self, paths: Iterable[str | Path], **options: int | None) -> list[dict[str, Any]]:
        """For each file, {modality: float32 [D]} for the modalities that it has or, after
        fine-tuning, {class: probability}. The options are `clips`, `batch_size` and `top`."""
        known = ["clips", "batch_size", "top"] if self.classes else ["clips", "batch_size"]
        counts = {name: value for name, value in options.items() if value is not None}
        for name, value in counts.items():
            is_valid = name in known and isinstance(value, int | np.integer) and value > 0
            refuse_if(not is_valid, f"{name}={value!r}: {known} take whole numbers above 0")
        counts["test_clips"] = counts.get("clips", self.args.test_clips)
        args = Namespace(**vars(self.args) | counts)
        views = media.Clips(self.listed(paths), self.modalities, args)
        with self.running():
            batches = self.batches(views, views.loader.batch_size)
            rows = [row for batch in batches for row in self.rows(batch, args.top)]
        return [row["classes"] for row in rows] if self.classes else rows

    def rows(self, batch: Batch, top: int | None = None) -> list[dict[str, Any]]:
        """For each file in a batch of `media.Clips`: its likeliest "classes" or, for each modality
        that it has, the mean features of its clips."""
        rows: list[dict[str, Any]] = [{} for _ in batch["index"]]
        if self.classes:
            scores = self.model.probabilities(batch[self.args.modality]).cpu().numpy()
            for row, own in zip(rows, scores, strict=True):
                best = np.argsort(-own, kind="stable")[: top or self.args.top]
                row["classes"] = {self.classes[number]: float(own[number]) for number in best}
            return rows
        for modality in MODALITIES:
            if modality in batch and batch[f"has_{modality}"].any():
                present = batch[f"has_{modality}"].nonzero().flatten().tolist()
                views = batch[modality][present]  # [files, views, ...]
                inputs = backbone_input(views.flatten(0, 1), self.args)
                features = self.model[modality].features(inputs).unflatten(0, views.shape[:2])
                for place, vector in zip(present, features.mean(1).cpu().numpy(), strict=True):
                    rows[place][modality] = vector
        return rows


def load(path: str | Path, device: str | torch.device | None = None, **options: str) -> Predictor:
    """A run, a checkpoint or an export. The options are flags: `weights="teacher"` takes the
    teachers, and `encoder` gives the size of a published file, which does not state it."""
    more = [f"--{name}={value}" for name, value in options.items() if value is not None]
    with predictor.on_device(device):
        return Predictor(parse_args(predictor.argv(path) + more))


def predict(args: Namespace) -> None:
    """Features go into a file. Classes are printed, and with --output also written."""
    if args.modality:
        output = args.output and files.output_file(args.output, "classes.csv")
    else:
        output = files.output_file(args.output or ".", "features.npz")
    restored = Predictor(args)
    paths = files.list_files(args.input, media.suffixes_for(restored.modalities), "--input")
    views = media.Clips(paths, restored.modalities, args)
    with evaluating(restored.model, args):
        if not output:
            rows = (row for rows in views.loader.map(restored.rows) for row in rows)
            return results.print_classes(rows, views.paths)
        inputs = fingerprints.of_inputs(views.paths, args.input)
        with Job(output, args, [fingerprints.of_weights(restored.model), inputs]) as job:
            results.print_classes(job.run(views.loader, restored.rows), views.paths)
            if distributed.is_main():
                write = results.write_classes if args.modality else results.write_features
                write(output, job, views.paths)
    log.info(f"wrote {output}")


def search(args: Namespace) -> None:
    """By the cosine of the backbone's features or, across modalities, as in `retrieval`."""
    output = args.output and files.output_file(args.output, "nearest.csv")
    first = files.list_files(args.input, media.suffixes_for(MODALITIES), "--input")[0]
    asked, found = args.match or ["video" if "video" in media.modalities_in(first) else "audio"] * 2
    lacks_heads = asked != found and not published.is_run(published.settings_file(args.checkpoint))
    refuse_if(lacks_heads, f"--match {asked} {found} needs a run: an export has no heads")
    restored = Predictor(args, with_heads=asked != found)
    refuse_if(asked not in restored.model, f"{args.checkpoint} has no {asked} backbone")

    def embed(source: str, flag: str, *modalities: str) -> list[dict[Path, np.ndarray]]:
        paths = files.list_files(source, media.suffixes_for(modalities[:1]), flag)
        with evaluating(restored.model, args):
            batches = media.Clips(paths, set(modalities), args).loader.map(restored.rows)
            rows = [row for rows in batches for row in rows]
        return [{paths[x["index"]]: x[name] for x in rows if name in x} for name in modalities]

    def centred(vectors: dict, known: dict, modality: str) -> dict[Path, np.ndarray]:
        """On the mean of --among, so that no query changes another's result, or of training."""
        of_training = restored.centres[MODALITIES.index(modality)]
        centre = np.mean([*known.values()], 0) if len(known) > 1 else of_training
        return {path: vector - centre for path, vector in vectors.items()}

    log.info(f"the {found} of --among, by its likeness to the {asked} of --input")
    (queries,) = embed(args.input, "--input", asked)
    among, like_queries = embed(args.among, "--among", found, asked)
    refuse_if(not among, f"--among: none of its files has {found}")
    if asked != found:
        queries, among = centred(queries, like_queries, asked), centred(among, among, found)
    results.write_nearest(output, queries, among, args.top, finds_itself=asked != found)


def export(args: Namespace) -> None:
    model, seen = restore(args), splits.seen_by(args.checkpoint)
    if not args.modality:
        return results.write_backbones(model, Path(args.output), seen)
    output = files.output_file(args.output, "classifier.safetensors")
    results.write_model(output, model, model.about, args, seen)
    log.info(f"wrote {output}")


def main() -> None:
    uses = {"eval": eval_checkpoint, "predict": predict, "export": export, "search": search}
    launch(parse_args, train=train, finetune=finetune, **uses)


if __name__ == "__main__":
    main()
