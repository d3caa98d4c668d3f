"""What XKD published: its variants, nested YAML layout and flag spellings, and its backbones as
a start for training."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from common import checkpoint, flags
from common.cli import Parser
from common.errors import UserError
from common.methods.xkd.model import read_backbones

# The defaults that depend on --variant.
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
_SAME_NAME = (
    "clip_duration video_fps crop_size clips_per_video audio_clip_duration audio_fps n_fft "
    "hop_length n_mels spatial_ratio betas base_lr final_lr warmup_lr vid_patch_spatial "
    "vid_patch_temporal spec_patch_spatial center_momentum norm_pix_loss cm_attn_mode recon_coeff "
    "align_coeff cmkd_coeff clip_grad freeze_last_layer num_workers batch_size"
).split()
# A pattern for the end of a dotted key, and the flag that the key sets.
_FLAGS = {
    f"({'|'.join(_SAME_NAME)})": r"\1",
    r"vid_aug_kwargs\.temporal_ratio": "video_temporal_ratio",
    r"aud_aug_kwargs\.temporal_ratio": "audio_temporal_ratio",
    r"(global|local)\w*\.(crop_scale|color|p_flip|p_gray|p_blur|vol)": r"\1_\2",
    r"local\w*\.(virtual_crop_scale|freq_scale|time_scale)": r"\1",
    r"num_local_views": "local_views",
    r"num_epochs": "epochs",
    r"lr\.warmup_epochs": "warmup_epochs",
    r"weight_decay\.base": "weight_decay",
    r"weight_decay\.final": "weight_decay_final",
    r"vid_ema\.base": "video_ema",
    r"vid_ema\.final": "video_ema_final",
    r"aud_ema\.base": "audio_ema",
    r"aud_ema\.final": "audio_ema_final",
    r"model\.name": "variant",
    r"(teacher|student)_cfg": "encoder",
    r"decoder_cfg": "decoder",
    r"projector_cfg": "head",
    r"(video|audio)_temp_kwargs\.(warmup_teacher_temp|teacher_temp|student_temp)": r"\1_\2",
    r"(video|audio)_temp_kwargs\.warmup_teacher_temp_epochs": r"\1_temp_epochs",
    r"vid_mask_ratio": "video_mask_ratio",
    r"aud_mask_ratio": "audio_mask_ratio",
    r"apex": "precision",
    r"print_freq": "log_every",
}
_ONLY = {  # settings that have one value here
    r"apply_cls_token": "True",
    r"global_views_number": "1",
    r"optimizer\.name": "adamw",
    r"(weight_decay|vid_ema|aud_ema)\.warmup_epochs": "0",
}
_IGNORED = {
    "db": "--data_dir names the data",
    "parent_dir sub_dir job_id log_dir ckpt_dir": "everything goes into --out_dir",
    "gpu rank world_size dist_url dist_backend multiprocessing_distributed": (
        "ranks are found from the launcher; see --nproc"
    ),
    "checkpoint_interval": "see --save_every",
    "quiet": "see --log_every",
}


class XKDParser(Parser):
    """`-c` takes a flat file of flags, or the published file with its `dataset` and `model`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        add = self.group("published spellings", kind="action")
        for spelling in ("-c", "--config_file"):
            add(spelling, None, "sets --config", dest="config", type=flags.path)
        add("--output_dir", None, "sets --out_dir", dest="out_dir", type=flags.path)
        add("--checkpoint_path", None, "sets --resume", dest="resume", metavar="PATH")
        self.alias("--num_workers", "--workers", _per_rank)
        for names, reason in _IGNORED.items():
            for name in names.split():
                self.ignore(f"--{name}", reason)

    def read_config(self, path: str) -> dict[str, Any]:
        config = super().read_config(path)
        if not any(isinstance(value, dict) for value in config.values()):
            return config

        values: dict[str, Any] = {}
        unused = []
        for key, value in _leaves(config):
            required = _look_up(_ONLY, key)
            if required is not None:
                spelled = re.sub("^(yes|on)$", "true", str(value).lower())
                if spelled != required.lower():
                    raise UserError(f"{path}: {key} must be {required}, not {value}")
                continue
            translated = _look_up(_FLAGS, key)
            flag = translated or key
            if f"--{flag}" not in self._option_string_actions:
                unused.append(key)
                continue
            if translated:
                value = _converted(flag, value)
            if values.setdefault(flag, value) != value:
                raise UserError(
                    f"{path}: {key} is {value}, but another key sets --{flag} to {values[flag]}"
                )
        if unused:
            self.notes.append(f"{path}: no effect: {', '.join(unused)}")
        return values


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested dicts, with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _look_up(table: dict[str, str], key: str) -> str | None:
    """The entry of the first pattern that ends `key`, with the pattern's groups filled in."""
    for pattern, entry in table.items():
        if found := re.search(rf"\b{pattern}$", key):
            return found.expand(entry)
    return None


def _converted(flag: str, value: Any) -> Any:
    """A published value, as our flag takes it."""
    if isinstance(value, str) and re.fullmatch(r"\d+\.\d*|[\d.]+e[-+]?\d+", value):
        value = float(value)
    if flag == "variant":
        return str(value).removeprefix("XKD_")
    if flag == "precision":
        return "fp32" if str(value).lower() in ("false", "no", "off", "0", "none") else "auto"
    widths = re.fullmatch(r"(\d+)-gelu-3-(\d+)-(\d+)-norm3", str(value))
    if flag == "head" and widths:
        return list(widths.groups())
    if flag == "batch_size" and str(value).isdecimal():  # published for one node
        get = os.environ.get
        nodes = get("GROUP_WORLD_SIZE") or get("NNODES") or get("SLURM_NNODES") or 1
        return int(value) * int(nodes)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _per_rank(workers: int, args: Namespace) -> int:
    """The published number is for a whole node."""
    ranks = args.nproc or torch.cuda.device_count() or 1
    return math.ceil(workers / ranks)


def start_from(model: Any, paths: list[str]) -> None:
    """Load backbones, ours or published, into the students and teachers of the script's `XKD`."""
    loaded = []
    for path in paths:
        for modality, weights in read_backbones(path, "student").items():
            backbone = model.student[modality].backbone
            checkpoint.load_weights(backbone, weights, path)
            loaded.append((path, backbone, weights))
    for path, backbone, weights in loaded:
        current = backbone.state_dict()
        if not all(current[name].equal(value.float()) for name, value in weights.items()):
            raise UserError(
                f"--init: a later file overwrites {path}. Give one file a modality, and with "
                "--variant MAS or MATS only files that have the same blocks."
            )
    model.teachers.load_state_dict(model.students.state_dict())
