"""The flags of fine-tuning and of search, and the recipes that --mode finetune starts from."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import flags
from common.backbones import name_or_path
from common.cli import note_idle
from common.errors import refuse_if
from common.methods.xkd.data import MODALITIES
from common.methods.xkd.labels import is_official
from common.methods.xkd.published import XKDParser

_BOTH = {"epochs": 100, "betas": [0.9, 0.999], "val_share": 0.1, "global_vol": 0.2}
_TINY = {
    "epochs": 30,
    "base_lr": 3e-3,
    "warmup_epochs": 5,
    "layer_decay": 0.75,
    "label_smoothing": 0.1,
}
_RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    ("paper", "video"): {  # published for UCF101 and Kinetics-400
        "batch_size": 96,
        "base_lr": 5e-4,
        "final_lr": 1e-6,
        "warmup_epochs": 5,
        "layer_decay": 0.45,
        "weight_decay": 0.05,
        "input_size": 224,
        "global_crop_scale": [0.2, 0.766],
        "global_color": [0.0] * 4,
        "dropout": 0.5,
        "label_smoothing": 0.1,
    },
    ("paper", "audio"): {  # published for ESC-50
        "batch_size": 64,
        "base_lr": 1e-4,
        "warmup_epochs": 10,
        "layer_decay": 0.65,
        "weight_decay": 0.005,
    },
    ("tiny", "video"): _TINY | {"test_clips": 1, "test_crops": 1},
    ("tiny", "audio"): _TINY | {"virtual_crop_scale": [1.0, 1.1]},
}
# What --freeze_backbone changes. The published probes are for Kinetics-400 and FSD50K.
_PROBES: dict[tuple[str, str], dict[str, Any]] = {
    ("paper", "video"): {
        "batch_size": 1024,
        "base_lr": 1e-2,
        "final_lr": 0.0,
        "warmup_epochs": 10,
        "weight_decay": 0.0,
        "global_crop_scale": [0.08, 1.0],
        "dropout": 0.0,
        "label_smoothing": 0.0,
        "test_crops": 1,
    },
    ("paper", "audio"): {
        "epochs": 50,
        "batch_size": 256,
        "clips_per_video": 10,
        "base_lr": 1e-3,
        "final_lr": 1e-3,
        "warmup_epochs": 0,
        "weight_decay": 1e-5,
        "global_vol": 0.1,
        "dropout": 0.3,
    },
    ("tiny", "video"): {"base_lr": 3e-2},
    ("tiny", "audio"): {"base_lr": 3e-2},
}

_VIDEO_FLAGS = "global_crop_scale global_color global_p_flip global_p_gray global_p_blur transcode"
_AUDIO_FLAGS = "global_vol virtual_crop_scale freq_scale time_scale"
_BORROWED = {  # flags of the script that act in a mode of this file too
    "finetune": f"""data_dir val_share clips_per_video init base_lr warmup_lr final_lr
        warmup_epochs weight_decay betas {_VIDEO_FLAGS} {_AUDIO_FLAGS}""",
    "search": "input weights clips",
}
_LABEL_FLAGS = "label_train label_val label_column fold"


class StageParser(XKDParser):
    """Adds --mode finetune and --mode search. A fine-tuned model is one that has a --modality."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        modes = ["train", "finetune", "eval", "predict", "export", "search"]
        super().__init__(*arguments, modes=modes, train_modes=modes[:2], **options)
        size, share, switch = flags.positive_int, flags.share, flags.boolean

        add = self.group("training", modes=self.train_modes)
        add("--image_vit", None, "start from this image ViT: a name or a path", type=name_or_path)

        add = self.group("data for fine-tuning", modes=["finetune", "eval"])
        lists = "a table, or UCF101's or HMDB51's folder of lists; without it, class folders"
        add("--label_train", None, lists, type=flags.path)
        add("--label_val", None, "a table of the files to score", type=flags.path)
        add("--label_column", None, "the heading of the labels, if it is not a usual one")
        add("--fold", None, "the official split, or the fold to score", type=flags.non_negative_int)
        add("--multi_label", None, "whether a cell lists labels, split at , ; and |", type=switch)
        add = self.group("data for fine-tuning", modes=["finetune"])
        add("--files_per_class", None, "train on this many, drawn by --seed", type=size)

        title = "fine-tuning; its defaults, also for the flags above, follow --modality"
        add = self.group(title, modes=["finetune"])
        add("--modality", None, "the encoder to fine-tune", choices=MODALITIES)
        add("--freeze_backbone", False, "train the head alone: a linear probe", type=switch)
        add("--input_size", None, "side of the video crops; published: 224", type=size)
        add("--layer_decay", 1.0, "a layer's learning rate / that of the one above", type=share)
        add("--dropout", 0.0, "dropout before the head", type=share)
        add("--label_smoothing", 0.0, "share of a target that is spread evenly", type=share)
        add = self.group(title, modes=["finetune", "eval", "predict"])
        add("--test_clips", 3, "evenly spaced clips of a file to average over", type=size)
        add("--test_crops", 3, "squares of each video clip to average over", type=size)

        add = self.group("prediction", kind="action", modes=["predict", "search"])
        add("--top", 5, "classes, or nearest files, to list", type=size)
        add = self.group("search", kind="action", modes=["search"])
        add("--among", None, "the folder in which to find files like --input", type=flags.path)
        match = "what to compare, of --input and of --among; by default the first that --input has"
        add("--match", None, match, choices=MODALITIES, nargs=2)

    def resolve(self, argv: Sequence[str] | None = None) -> Namespace:
        words = list(sys.argv[1:] if argv is None else argv)
        for mode, names in _BORROWED.items():
            for name in self._used_in.keys() & names.split():
                self._used_in[name] = [*self._used_in[name], mode]
        args = super().resolve(words)
        refuse_if(args.init and args.image_vit, "give --init or --image_vit, not both")

        if args.mode == "train" and not args.resume:
            refuse_if(args.modality, "--modality needs --mode finetune")
            refuse_if(args.label_train, "--label_train needs --mode finetune")
        if args.mode == "finetune" or (args.mode == "train" and args.modality):
            refuse_if(not args.modality, "--mode finetune needs --modality video or audio")
            args = self._with_recipe(words, args)
        elif args.mode != "train" and "modality" in args.given:
            args.modality = self._stored(args.checkpoint, ["fixed"]).get("modality")  # not the flag
        if args.mode == "search":
            refuse_if(not (args.input and args.among), "--mode search needs --input and --among")
            refuse_if(args.modality, f"--mode search needs a pretrained run, not {args.checkpoint}")
        if args.mode in ("predict", "search"):
            note_idle(args, "cache_dir", f"in --mode {args.mode}, which keeps no index")
        if args.modality:
            _settle(args)
        else:
            note_idle(args, f"{_LABEL_FLAGS} test_clips test_crops", "without fine-tuning")
            note_idle(args, "top" if args.mode == "predict" else "", "on features")
        return args

    def _with_recipe(self, words: list[str], args: Namespace) -> Namespace:
        """Parse again, with the recipe and the settings of --init in the place of the preset."""
        # The flags that act in every mode are those of the architecture and of its inputs.
        everywhere = {name for name, modes in self._used_in.items() if modes is self.modes}
        names = {name for name in everywhere if self._kinds[name] == "fixed"}
        names -= {"batch_size", "seed"}
        if args.init:
            self.inherit(args, args.init[0], ["preset", *names])
        preset = args.preset

        key = "tiny" if preset == "tiny" else "paper", args.modality
        recipe = _BOTH | _RECIPES[key] | (_PROBES[key] if args.freeze_backbone else {})
        if not (args.init or args.image_vit):
            recipe["layer_decay"] = 1.0  # random layers have nothing to keep
        recipe |= {name: getattr(args, name) for name in names}
        self.presets[preset] = self.presets[preset] | recipe
        self.notes.clear()  # they are found again
        return super().resolve([*words, "--mode=finetune", f"--preset={preset}"])


def _settle(args: Namespace) -> None:
    """Fill in and check the flags of a fine-tuned model."""
    args.input_size = args.input_size or args.crop_size
    if args.mode == "predict" and "clips" in args.given:
        args.test_clips = args.clips
    if args.modality == "video":
        divides = not any(args.input_size % side for side in args.vid_patch_spatial)
        refuse_if(not divides, f"--input_size must divide into patches of {args.vid_patch_spatial}")
        note_idle(args, _AUDIO_FLAGS, "on video")
    else:
        note_idle(args, f"{_VIDEO_FLAGS} input_size test_crops cache_dir", "on sound")
    if args.mode == "eval" and {"label_train", "label_val"} & args.given:
        for name in {"label_val", "fold"} - args.given:  # they belong to the run's own lists
            setattr(args, name, None)
    has_lists = args.label_train or args.label_val
    refuse_if(has_lists and not args.data_dir, "a label file needs --data_dir, for its files")
    refuse_if(args.fold is not None and not has_lists, "--fold needs --label_train")
    note_idle(args, "eval_clips class_folders weights decoder head variant", "in fine-tuning")
    note_idle(args, "cm_attn_mode", "in fine-tuning")
    tables = [path for path in (args.label_train, args.label_val) if path]
    if all(is_official(Path(path)) for path in tables):
        note_idle(args, "label_column", "without a table")
    if args.label_val or args.fold is not None:
        note_idle(args, "val_share", "with --label_val or --fold")
    note_idle(args, "layer_decay grad_checkpointing" * args.freeze_backbone, "on a frozen backbone")
