"""Files of older releases, turned into today's form as they are loaded."""

import hashlib
import os
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.data import fingerprints, split_folders
from common.data.fingerprints import digest
from common.errors import refuse_if

# The value that a flag had, in effect, in the runs that did not store it.
_IMPLIED_FLAGS: dict[str, dict[str, Any]] = {
    "neural": {"groups": "none"},
    "mmvid": {"frame_pattern": "*", "metadata": ""},
    "patch_contrast": {"ignore_index": "rest"},
    "xkd": {"mixup": 0.0, "spec_masks": [0, 0], "min_confidence": 0.0},
}


def stored_file(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint or an export. An older one has no list of what it was trained on."""
    if "format" not in saved or not isinstance(saved.get("args"), dict):
        return saved
    stored = saved["args"]
    method = stored.get("method")
    if "seen" not in saved and "command" not in stored:
        stored = saved["args"] = _IMPLIED_FLAGS.get(method, {}) | stored
        saved["seen"] = {"is_older": True}
        if rule := stored.pop("hold_out_by", None):  # the tagger's, which is no flag today
            saved["seen"]["hold_out_by"] = rule
        if method == "neural":  # it took the first order of rows that fitted
            stored.setdefault("row_order", "natural" if stored["images"] else "trials")
        if method == "mmvid":
            saved.setdefault("about", {})  # a VQGAN had none
            for name in ("debug", "mask_predict_steps", "mask_predict_steps1"):
                stored.pop(name, None)
        saved.get("progress", {}).pop("starting_files", None)  # they were hashed in another way
    if "command" not in stored:
        mode = "finetune" if stored.get("modality") else "train"
        stored["command"] = {"mode": "train_vae" if "critic" in saved else mode}
    stored["command"].setdefault("precision", "fp32")  # on a CPU; a GPU chooses as it did
    return saved


def is_placeholder(saved: dict[str, Any]) -> bool:
    """While its VQGAN trained, an MMVID run kept its flags in a checkpoint without a model."""
    return "model" not in saved


def normalisation(stated: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """Of a backbone's processor, only the mean and std were read. Its spec had no "pools" either,
    and a spec without that gives the class token or the mean, as it did."""
    if stated.get("do_normalize") is False:
        return {"mean": [0.0], "std": [1.0]}
    return {key: np.ravel(stated.get(f"image_{key}", usual[key])).tolist() for key in usual}


# ----------------------------------------------------------------------------------------- data


def data_description(stored: Mapping[str, Any], today: Mapping[str, Any]) -> dict[str, Any]:
    """A set was known by parts of 1,000 of its files. If those are unchanged, so is the set."""
    upgraded = dict(stored)
    for name, value in today.items():
        paths = fingerprints.described.get(value) if isinstance(value, str) else None
        if paths and stored.get(name, value) != value:
            count = min(len(paths), 1000)
            parts = (_sampled_file(paths[number * len(paths) // count]) for number in range(count))
            upgraded[name] = value if stored[name] == digest(parts) else stored[name]
    return upgraded


def tag_key(tag: str) -> str:
    """Tags that only looked the same were apart."""
    return " ".join(tag.replace("_", " ").casefold().split()) or tag


def _sampled_file(path: Any) -> str:
    if not os.access(path, os.R_OK):
        return "unreadable"
    if (size := os.path.getsize(path)) <= 2**20:
        return fingerprints.of_file(path)
    state = hashlib.sha256()
    with open(path, "rb") as file:
        for start in np.linspace(0, size - 2**18, 4):
            file.seek(int(start))
            state.update(file.read(2**18))
    return digest([size, state.hexdigest()])


# --------------------------------------------------------------------------------------- splits


def sides(saved: dict[str, Any], args: Namespace, files: Any, named: Any) -> np.ndarray:
    """Where an older run put each of its `splits.Files`. Each script had a rule of its own."""
    for flag in args.given & {"val_share", "val_images"} & saved["args"].keys():
        refuse_if(vars(args)[flag] != saved["args"][flag], f"--{flag}: this run keeps its split")
    rules = {"tagger": _tagger, "patch_contrast": _patch_contrast, "xkd": _xkd, "mmvid": _mmvid}
    listed, keys, count = rules[args.method](saved, args, files, named)
    found = np.array(listed, "U6")
    if named:
        found[found == "val"] = "unused"
    elif "val" not in found:  # those with the lowest keys were held out
        pool = np.flatnonzero(found == "train")
        lowest = sorted({keys[index] for index in pool.tolist()})[: max(count, 0)]
        found[pool[np.isin(np.array(keys)[pool], lowest)]] = "val"
    return found


def sides_of_parent(
    parent: dict[str, Any], args: Namespace, files: Any, named: Any
) -> np.ndarray | None:
    """`sides` of an older model with labels, if a new run that starts from it has the same data."""
    stored = parent.get("args", {})
    if stored.get("method") != args.method or not parent.get("seen", {}).get("is_older"):
        return None
    has_labels = args.method in ("tagger", "mmvid") or stored.get("modality")
    then, now = (
        {name: path for name in args._flags.data if os.path.isabs(path := str(flags.get(name)))}
        for flags in (stored, vars(args))
    )
    if not (has_labels and now and then == now):
        return None
    return sides(parent, Namespace(**vars(args) | stored), files, named)


def refuse_training_folder(saved: dict[str, Any], scored: str) -> None:
    """An older tagger trained on all of its folder, a test/ in it too, but for its hold-out."""
    stored = saved["args"] if saved.get("seen", {}).get("is_older") else {}
    folder = not stored.get("label_train") and stored.get("imgs_train")
    refuse_if(
        folder and Path(scored).is_relative_to(folder),
        f"the model was trained on {scored}, within {folder}. --allow_overlap scores it anyway.",
    )


_Rule = tuple[Sequence[str], Sequence[str], int]  # the named sides, keys, and how many to hold out


def _tagger(saved: dict[str, Any], args: Namespace, files: Any, named: Any) -> _Rule:
    found = [side or "train" for side in files.listed]
    names = [os.path.basename(name) for name in files.names]
    if saved["seen"].get("hold_out_by") == "path":
        uses = Counter(name for name, side in zip(names, found, strict=True) if side == "train")
        paths = [unicodedata.normalize("NFC", path) for path in files.names]
        names = [path if uses[name] > 1 else name for name, path in zip(names, paths, strict=True)]
    keys = [digest([name]) for name in names]
    pool = [key for key, side in zip(keys, found, strict=True) if side == "train"]
    draws = {int(key, 16) / 16**16 for key in pool}
    return found, keys, max(1, sum(draw <= args.val_share for draw in draws))


def _patch_contrast(saved: dict[str, Any], args: Namespace, files: Any, named: Any) -> _Rule:
    paths = [name.split("/") for name in files.names]
    keys = [digest(parts) for parts in paths]
    splits = split_folders.split_names({name for parts in paths for name in parts[:-1]})
    found = [next((splits[x] for x in parts[:-1] if x in splits), "train") for parts in paths]

    # The first release read no split folders. Its runs show that by the names that they trained on.
    data = saved.get("data", {})
    kept = set(sorted(keys)[len(keys) - data.get("training images", 0) :])
    numbers = np.array([int(key, 16) for key in keys if key in kept], np.uint64)
    if digest([numbers]) == data.get("training file names"):
        found = ["train"] * len(keys)
    total = found.count("train")
    return found, keys, min(args.val_images, total // 10, total - saved["args"]["batch_size"])


def _xkd(saved: dict[str, Any], args: Namespace, files: Any, named: Any) -> _Rule:
    tops = [name.partition("/")[0].lower() if "/" in name else "" for name in files.names]
    val = next((name for name in ("val", "valid", "validation") if name in tops), None)
    train = "train" if "train" in tops else "training" if val else None
    found = [{train: "train", val: "val"}.get(top, "unused") if train else "train" for top in tops]
    below = [name.partition("/")[2] if train else name for name in files.names]
    files.classes = [name.partition("/")[0] if "/" in name else "" for name in below]
    if not saved["args"].get("modality"):
        count = max(2, round(args.val_share * found.count("train")))
        return found, [digest([name]) for name in below], count

    is_other_fold = args.fold != saved["args"]["fold"] and "label_train" not in args.given
    problem = f"the model was trained on --fold {args.fold}. --allow_overlap scores it anyway."
    refuse_if(is_other_fold and not (args.allow_overlap or named), problem)
    if any(files.listed) or args.label_train not in (None, args.data_dir):
        found = ["unused" if side == "test" else side or "train" for side in files.listed]
    keys = [digest([os.path.splitext(name)[0]]) for name in files.spelled]
    pool = sorted(key for key, side in zip(keys, found, strict=True) if side == "train")
    if stored := saved.get("data", {}).get("validation files"):  # unusable files were drawn too
        return found, keys, len(set(pool[:stored]))
    return found, keys, max(2, round(args.val_share * len(set(pool))))


def _mmvid(saved: dict[str, Any], args: Namespace, files: Any, named: Any) -> _Rule:
    scored = set(named.paths if named else [])
    found = ["unused" if path in scored else "train" for path in files.paths]
    keys = [f"{digest(['val', key])}{place:09}" for place, key in enumerate(files.spelled)]
    return found, keys, max(1, round(args.val_share * len(keys)))
