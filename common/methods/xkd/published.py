"""What XKD published: its flag spellings, its nested YAML layout, and its files of backbones,
whose keys our exports share."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, cli, config, log
from common.errors import refuse_if, some
from common.methods.xkd.model import EMBEDDINGS

_SAME_NAME = """clip_duration video_fps crop_size clips_per_video audio_clip_duration audio_fps
    n_fft hop_length n_mels spatial_ratio betas base_lr final_lr warmup_lr spec_patch_spatial
    center_momentum norm_pix_loss cm_attn_mode recon_coeff align_coeff cmkd_coeff clip_grad
    freeze_last_layer num_workers batch_size video_mask_ratio audio_mask_ratio""".split()
# A pattern for the end of a dotted key, with vid_ and aud_ spelled out, and the flag that it sets.
_FLAGS = {
    f"({'|'.join(_SAME_NAME)})": r"\1",
    r"video_(patch_spatial|patch_temporal)": r"vid_\1",
    r"(video|audio)_aug_kwargs\.temporal_ratio": r"\1_temporal_ratio",
    r"audio_aug_kwargs\.num_local_views": "audio_local_views",
    r"(global|local)\w*\.(crop_scale|color|p_flip|p_gray|p_blur|vol)": r"\1_\2",
    r"local\w*\.(virtual_crop_scale|freq_scale|time_scale)": r"\1",
    r"num_(local_views|epochs)": r"\1",
    r"lr\.warmup_epochs": "warmup_epochs",
    r"(weight_decay|video_ema|audio_ema)\.base": r"\1",
    r"(weight_decay|video_ema|audio_ema)\.final": r"\1_final",
    r"model\.name": "variant",
    r"(teacher|student)_cfg": "encoder",
    r"decoder_cfg": "decoder",
    r"projector_cfg": "head",
    r"(video|audio)_temp_kwargs\.(warmup_teacher_temp|teacher_temp|student_temp)": r"\1_\2",
    r"(video|audio)_temp_kwargs\.warmup_teacher_temp_epochs": r"\1_temp_epochs",
    r"apex": "precision",
    r"print_freq": "log_every",
}
_ONLY = {  # settings that have one value here; another is refused
    r"apply_cls_token": "true",
    r"global_views_number": "1",
    r"optimizer\.name": "adamw",
    r"(weight_decay|video_ema|audio_ema)\.warmup_epochs": "0",
}


def add_spellings(parser: cli.Parser) -> None:
    parser.alias("-c", "--config")
    parser.alias("--config_file", "--config")
    parser.alias("--output_dir", "--out_dir")
    parser.alias("--checkpoint_path", "--resume")
    parser.alias("--num_workers", "--workers", _per_rank)
    parser.ignore("--db", "--data_dir names the data")
    parser.ignore("--parent_dir --sub_dir --job_id --log_dir --ckpt_dir", "see --out_dir")
    parser.ignore("--rank --world_size --dist_url --dist_backend", "the launcher sets ranks")
    parser.ignore("--gpu --multiprocessing_distributed", "see --nproc")
    parser.ignore("--checkpoint_interval", "see --save_every")
    parser.ignore("--quiet", "see --log_every")


def _per_rank(workers: int, args: Namespace) -> int:
    """The published number is for a whole node."""
    return math.ceil(workers / (args.nproc or torch.cuda.device_count() or 1))


def read_config(path: str, parser: cli.Parser) -> dict[str, Any]:
    """A flat file of flags, or the published file with its `dataset` and `model`."""
    tree = config.read(path)
    if not any(isinstance(value, dict) for value in tree.values()):
        return tree
    entries = dict(_leaves(tree))
    of_job = os.getenv("GROUP_WORLD_SIZE") or os.getenv("NNODES") or os.getenv("SLURM_NNODES")
    nodes = str(entries.pop("num_node", of_job or 1))
    refuse_if(not (nodes.isdecimal() and int(nodes)), f"{path}: num_node cannot be {nodes}")
    known = vars(parser.parse_args([]))

    values: dict[str, Any] = {}
    unused = []
    for key, value in entries.items():
        flag = _look_up(_FLAGS, key) or config.name_of(key)
        if required := _look_up(_ONLY, key):
            refuse_if(str(value).lower() != required, f"{path}: {key} must be {required}")
        elif flag in known:
            value = _converted(flag, value, int(nodes)) if _look_up(_FLAGS, key) else value
            first = values.setdefault(flag, value)
            refuse_if(first != value, f"{path}: {key} is {value}, but another key gives {first}")
        else:
            unused.append(key)
    if values.get("audio_local_views") == values.get("local_views"):
        values.pop("audio_local_views", None)  # so that typing --local_views changes both
    if unused:
        parser.notes.append(f"{path}: no effect: {', '.join(unused)}")
    return values


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested dicts, with its dotted key."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        yield from _leaves(value, f"{key}.") if isinstance(value, dict) else [(key, value)]


def _look_up(table: dict[str, str], key: str) -> str | None:
    """The entry of the first pattern that ends `key`, with the pattern's groups filled in."""
    key = key.replace("vid_", "video_").replace("aud_", "audio_")
    for pattern, entry in table.items():
        if found := re.search(rf"\b{pattern}$", key):
            return found.expand(entry)
    return None


def _converted(flag: str, value: Any, nodes: int) -> Any:
    """A published value, as our flag takes it."""
    if re.fullmatch(r"\d+\.0*", str(value)):  # such as a rate of 16000.
        value = int(float(value))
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


def is_run(path: str | Path) -> bool:
    """Whether this is one of our runs, or a training checkpoint from one."""
    return {"step", "model"} <= checkpoint.load(checkpoint.find(path), verify=False).keys()


def _exported_pair(path: str | Path, role: str) -> dict[str, Path]:
    """{modality: file} if `path` is an export's folder with both backbones of this role."""
    files = {modality: Path(path, f"{modality}_{role}.safetensors") for modality in EMBEDDINGS}
    is_run = Path(path, "checkpoints").is_dir()  # then its newest checkpoint counts
    return files if not is_run and all(file.is_file() for file in files.values()) else {}


def settings_file(path: str) -> str:
    """An export's folder has the settings, and the `seen`, of any file in it."""
    files = _exported_pair(path, "student") or _exported_pair(path, "teacher")
    return str(files["video"]) if files else path


def read_backbones(path: str | Path, role: str) -> dict[str, dict[str, Tensor]]:
    """{modality: weights} from one backbone's file or a training checkpoint, ours or published,
    or from an export's folder. `role` chooses between "student" and "teacher" backbones."""
    if files := _exported_pair(path, role):
        video, audio = checkpoint.load(files["video"]), checkpoint.load(files["audio"])
        refuse_if(video.get("args") != audio.get("args"), f"the files in {path} are of two runs")
        return {"video": video["model"], "audio": audio["model"]}

    path = checkpoint.find(path)
    weights = checkpoint.weights_in(checkpoint.load(path))
    found = {}
    for modality, embedding in EMBEDDINGS.items():
        ending = f"{embedding}.proj.weight"
        prefixes = [name.removesuffix(ending) for name in weights if name.endswith(ending)]
        if not prefixes:
            continue
        ours = ("", f"{role}s.{modality}.backbone.", "backbone.")  # the last is a classifier's
        own = [prefix for prefix in prefixes if prefix in ours]
        chosen = own or [prefix for prefix in prefixes if role in prefix.lower()]
        problem = f"{path}: cannot tell which backbone is the {role}, among {some(prefixes)}"
        refuse_if(len(chosen) != 1, f"{problem}. Give a file that holds one backbone.")
        (prefix,) = chosen
        names = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
        if not own:  # in a published checkpoint, a head or a decoder may have the same prefix
            parts = (embedding, "cls_token", "enc_pos_embed", "encoder", "encoder_norm")
            names = [name for name in names if name.split(".")[0] in parts]
        found[modality] = {name: weights[prefix + name] for name in names}
    refuse_if(not found, f"{path} holds no XKD backbone")
    return found


def load_backbones(networks: dict[str, Any], paths: list, role: str = "student") -> set[str]:
    """Load what the files hold into each modality's `.backbone`. Return those modalities."""
    loaded = []
    for path in paths:
        for modality, weights in read_backbones(path, role).items():
            if modality in networks:
                checkpoint.load_weights(networks[modality].backbone, weights, path)
                loaded.append((modality, weights))
                log.info(f"the {modality} backbone comes from {path}")
    refuse_if(not loaded, f"there is no {some(networks)} backbone in {some(paths)}")
    for modality, weights in loaded:
        current = networks[modality].backbone.state_dict()
        is_kept = all(current[name].equal(value.float()) for name, value in weights.items())
        advice = "Give one file a modality, and --variant XKD unless they have the same blocks."
        refuse_if(not is_kept, f"the {role}s in {some(paths)} overwrite each other. {advice}")
    return {modality for modality, _ in loaded}
