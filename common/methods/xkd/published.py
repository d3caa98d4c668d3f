"""What XKD published: its variants, nested YAML layout and flag spellings, and loading its
backbones into the script's model."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, flags
from common.cli import Parser
from common.errors import UserError
from common.methods.xkd.data import MODALITIES
from common.methods.xkd.model import read_backbones, settings_file, start_from_image_vit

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
_AUDIO_VIEWS = {r"aud_aug_kwargs\.num_local_views": "audio_local_views"}
_ONLY = {  # settings that have one value here; another is refused
    r"apply_cls_token": "True",
    r"global_views_number": "1",
    r"optimizer\.name": "adamw",
    r"(weight_decay|vid_ema|aud_ema)\.warmup_epochs": "0",
}
_BUILT_IN = {  # what is always done here; another value is listed as having no effect
    r"(return_video|return_audio|use_shuffle|drop_last|normalize|totensor|voljitter)": "True",
    r"(pad_missing|trim_pad|timewarp)": "False",
    r"global\.randcrop": "False",
    r"local\.randcrop": "True",
    r"(vid|aud)_transform": "global_local",
    r"train\.(split|aug_mode)": "train",
    r"train\.mode": "clip",
    r"(lr|weight_decay|vid_ema|aud_ema)\.name": "cosine",
    r"(wrap_window|warmup)": "0",
    r"masking_fn": "random_masking",
    r"align_loss": "mmd",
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

    def _stored(self, source: str | Path, kinds: Sequence[Any]) -> dict[str, Any]:
        return super()._stored(settings_file(str(source)), kinds)  # it may be an export's folder

    def read_config(self, path: str) -> dict[str, Any]:
        config = super().read_config(path)
        if not any(isinstance(value, dict) for value in config.values()):
            return config

        entries = dict(_leaves(config))
        nodes = _nodes(entries.pop("num_node", None), path)
        # Equal counts set --local_views alone, so that typing that flag changes both.
        view_counts = {str(entries[key]) for key in entries if key.endswith("num_local_views")}
        table = _AUDIO_VIEWS | _FLAGS if len(view_counts) > 1 else _FLAGS

        values: dict[str, Any] = {}
        unused = []
        for key, value in entries.items():
            required = _look_up(_ONLY, key)
            if required is not None and not _spells(value, required):
                raise UserError(f"{path}: {key} must be {required}, not {value}")
            always = required or _look_up(_BUILT_IN, key)
            if always is not None and _spells(value, always):
                continue
            translated = _look_up(table, key)
            flag = translated or key
            if f"--{flag}" not in self._option_string_actions:
                unused.append(key)
                continue
            if translated:
                value = _converted(flag, value, nodes)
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


def _spells(value: Any, word: str) -> bool:
    """Whether a YAML value is this word, in any of YAML's spellings."""
    spelled = str(value).lower()
    synonyms = {"yes": "true", "on": "true", "no": "false", "off": "false"}
    return synonyms.get(spelled, spelled) == word.lower()


def _nodes(num_node: Any, path: str) -> int:
    """The nodes that `batch_size` is meant for: the file's `num_node`, or else this job's."""
    if num_node is None:
        get = os.environ.get
        return int(get("GROUP_WORLD_SIZE") or get("NNODES") or get("SLURM_NNODES") or 1)
    if not str(num_node).isdecimal() or int(num_node) < 1:
        raise UserError(f"{path}: num_node must be a whole number, 1 or more, not {num_node}")
    return int(num_node)


def _converted(flag: str, value: Any, nodes: int) -> Any:
    """A published value, as our flag takes it."""
    if isinstance(value, str) and re.fullmatch(r"\d+\.\d*|[\d.]+e[-+]?\d+", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if flag == "variant":
        return str(value).removeprefix("XKD_")
    if flag == "precision":
        return "fp32" if str(value).lower() in ("false", "no", "off", "0", "none") else "auto"
    widths = re.fullmatch(r"(\d+)-gelu-3-(\d+)-(\d+)-norm3", str(value))
    if flag == "head" and widths:
        return list(widths.groups())
    if flag == "batch_size" and str(value).isdecimal():  # published for one node
        return int(value) * nodes
    return value


def _per_rank(workers: int, args: Namespace) -> int:
    """The published number is for a whole node."""
    ranks = args.nproc or torch.cuda.device_count() or 1
    return math.ceil(workers / ranks)


def start_from(model: Any, paths: list[str]) -> None:
    """Load backbones, ours or published, into the students and teachers of the script's `XKD`.
    With --image_vit, they come from that model instead."""
    if image_vit := model.args.image_vit:
        start_from_image_vit([student.backbone for student in model.student.values()], image_vit)
    loaded = []
    for path in paths:
        for modality, weights in read_backbones(path, "student").items():
            backbone = model.student[modality].backbone
            checkpoint.load_weights(backbone, weights, path)
            loaded.append((path, backbone, weights))
    for path, backbone, weights in loaded:
        if not _holds(backbone, weights):
            raise UserError(
                f"--init: a later file overwrites {path}. Give one file a modality, and with "
                "--variant MAS or MATS only files that have the same blocks."
            )
    model.teachers.load_state_dict(model.students.state_dict())


def is_run(path: str | Path) -> bool:
    """Whether this is one of our runs, or a training checkpoint from one."""
    saved = checkpoint.load(checkpoint.find(path), verify=False)
    return "step" in saved and "model" in saved


def load_published(model: Any, path: Path) -> None:
    """Load the four backbones of a published checkpoint.pth.tar into the script's `XKD`."""
    for role, networks in (("student", model.student), ("teacher", model.teacher)):
        weights = read_backbones(path, role)
        if len(weights) < len(MODALITIES):
            mode = model.args.mode
            raise UserError(f"--mode {mode} needs a training checkpoint, and {path} is not one")
        for modality in MODALITIES:
            checkpoint.load_weights(networks[modality].backbone, weights[modality], path)
        if not _holds(networks["video"].backbone, weights["video"]):
            raise UserError(
                f"the {role}s in {path} do not share their blocks, as --variant "
                f"{model.args.variant} has them do. --variant XKD reads the files of every variant."
            )


def _holds(backbone: nn.Module, weights: dict[str, Tensor]) -> bool:
    """False if loading the other modality has overwritten blocks that the two share."""
    current = backbone.state_dict()
    return all(current[name].equal(value.float()) for name, value in weights.items())
