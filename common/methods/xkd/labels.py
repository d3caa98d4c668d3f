"""Labelled files for fine-tuning: the two splits, their classes, and the file that a row names."""

import os
import unicodedata
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.data import fingerprints
from common.data.demo import demo_folder
from common.data.files import PathList, list_files, natural_key
from common.data.fingerprints import digest
from common.data.video_index import Videos, index_videos
from common.errors import UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.xkd.demo import write_sounding_digits
from common.methods.xkd.label_lists import Row, is_official, read_official, read_rows
from common.methods.xkd.media import suffixes_for
from common.methods.xkd.splits import split_folders, warn_of_inner_splits

_Found = dict[Path, list[str]]  # files, each with its labels


class Labelled:
    """One split. `labels` holds a class's number for each file or, if a file may have several,
    booleans [files, classes]. `videos` is the index of the files, if their pictures are used."""

    def __init__(self, found: _Found, about: dict[str, Any], index: Videos | None) -> None:
        self.paths = PathList(found)
        self._classes = about["classes"]
        numbers = {name: number for number, name in enumerate(self._classes)}
        if about["multi_label"]:
            self.labels = np.zeros((len(found), len(numbers)), bool)
            for row, names in zip(self.labels, found.values(), strict=True):
                row[[numbers[name] for name in names]] = True
        else:
            self.labels = np.array([numbers[name] for (name,) in found.values()])
        self.videos = None
        if index:
            places = {path: place for place, path in enumerate(index.paths)}
            self.videos = index.subset(np.array([places[path] for path in found]))

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        return {
            f"{name} files": len(self.paths),
            f"{name} labels": digest([*self.paths.names(), *self._classes, self.labels]),
            f"{name} file contents": fingerprints.of_files(self.paths),
        }


def read_labelled(args: Namespace) -> tuple[Labelled, Labelled, dict[str, Any]]:
    """The training and validation files, and {"classes": their names, "multi_label": bool}."""
    folder = _Folder(args)
    rows = _split_rows(folder, args, args.multi_label)
    train = folder.find([row for row in rows if row.split == "train"], "training")
    val = folder.find([row for row in rows if row.split == "val"], "validation")
    leaked = [path for path in val if path in train]
    refuse_if(leaked, f"{len(leaked)} files are listed to train on and to score: {some(leaked)}")

    multi_label = args.multi_label or any(len(row.labels) != 1 for row in rows if _is_used(row))
    if not multi_label:
        _refuse_several_labels(train | val, "Correct that, or give --multi_label true.")
    trained = {name for names in train.values() for name in names}
    scored = {name for names in val.values() for name in names}
    classes = sorted(trained | scored, key=natural_key)
    refuse_if(len(trained) < 2, f"training needs two classes or more, and has: {some(trained)}")
    refuse_if(trained.isdisjoint(scored), "no validation file has a class that is trained on")
    if unseen := sorted(scored - trained):
        log.warn(f"these classes are scored, but have no training file: {some(unseen)}")
    spellings = Counter(name.casefold() for name in classes)
    if alike := [name for name in classes if spellings[name.casefold()] > 1]:
        log.warn(f"these classes differ only in letter case, and stay apart: {some(alike)}")
    if args.files_per_class:
        train = _a_few_of_each_class(train, folder.root, args)

    kind = "several labels" if multi_label else "one label"
    log.info(
        f"{len(train)} training and {len(val)} validation files, with {kind} a file; "
        f"{len(classes)} classes: {some(classes)}"
    )
    about = {"classes": classes, "multi_label": multi_label}
    return Labelled(train, about, folder.index), Labelled(val, about, folder.index), about


def read_validation(args: Namespace, about: dict[str, Any]) -> Labelled:
    """The validation files alone, for a model with these classes."""
    folder = _Folder(args)
    multi_label = about["multi_label"] or args.multi_label  # None leaves it to the table
    if args.label_val:
        fold = args.fold if args.mode == "eval" and "fold" in args.given else None
        rows = _validation_rows(args, multi_label, fold)
    else:
        rows = _split_rows(folder, args, multi_label)
    val = folder.find([row for row in rows if row.split == "val"], "validation")
    unknown = sorted({name for names in val.values() for name in names} - set(about["classes"]))
    refuse_if(unknown, f"the model was not trained for these classes: {some(unknown)}")
    if not about["multi_label"]:
        _refuse_several_labels(val, "This model gives one.")
    return Labelled(val, about, folder.index)


def _is_used(row: Row) -> bool:
    return row.split in ("train", "val")


def _refuse_several_labels(found: _Found, advice: str) -> None:
    for path, names in found.items():
        refuse_if(len(names) > 1, f"{path} is listed with several labels: {some(names)}. {advice}")


def _split_rows(folder: "_Folder", args: Namespace, multi_label: bool | None) -> list[Row]:
    """Every row, with its split settled."""
    source = Path(args.label_train or folder.root)
    has_lists = args.fold is not None or any(map(is_official, source.glob("*.txt")))
    if not args.label_train or (source == folder.root and not has_lists):
        rows = folder.class_rows()
    elif is_official(source):
        rows = read_official(source, args.fold, "--label_train")
    else:
        rows = read_rows(source, args.label_column, multi_label, args.fold)
    splits = {row.split for row in rows}

    if args.label_val:
        renamed = {None: "train", "fold": "train", "val": "unused"}
        rows = [row._replace(split=renamed.get(row.split, row.split)) for row in rows]
        rows += _validation_rows(args, multi_label)
    elif "fold" in splits:
        raise UserError(f"{source} has folds. Choose the one to score, as in --fold 1")
    elif "val" not in splits and "test" in splits:
        log.info(f"{source} has no val rows, so its test rows are scored")
        rows = [row._replace(split="val") if row.split == "test" else row for row in rows]
    elif "val" not in splits:
        stems = {row.name: os.path.splitext(row.name)[0] for row in rows}  # a.mp4 goes with a.wav
        names = sorted(set(stems.values()), key=lambda name: digest([name]))
        held_out = set(names[: max(2, round(args.val_share * len(names)))])
        split = {name: "val" if stem in held_out else "train" for name, stem in stems.items()}
        rows = [row._replace(split=split[row.name]) for row in rows]
        log.info(f"{source} has no validation split, so {len(held_out)} are held out (--val_share)")
    if unused := sum(not _is_used(row) for row in rows):
        log.info(f"{source}: {unused} files are in neither split, and are not used")
    return rows


def _validation_rows(
    args: Namespace, multi_label: bool | None, fold: int | None = None
) -> list[Row]:
    """All rows of --label_val but those that it marks for training, or else those of a `fold`."""
    path = Path(args.label_val)
    if is_official(path):
        return [row for row in read_official(path, args.fold, "--label_val") if row.split == "val"]
    rows = read_rows(path, args.label_column, multi_label, fold)
    if any(row.split == "fold" for row in rows):
        log.warn(f"--label_val: all folds of {path} are scored, even any that were trained on")
    wanted = "val" if any(row.split == "val" for row in rows) else "test"
    return [row._replace(split="val") for row in rows if row.split in (wanted, None, "fold")]


def _a_few_of_each_class(train: _Found, root: Path, args: Namespace) -> _Found:
    """A file is kept if one of its classes is still short of --files_per_class."""
    counts: Counter[str] = Counter()
    kept = set()
    for path in sorted(train, key=lambda path: digest([args.seed, path.relative_to(root)])):
        if any(counts[name] < args.files_per_class for name in train[path]):
            counts.update(train[path])
            kept.add(path)
    return {path: names for path, names in train.items() if path in kept}


def _key(name: str) -> tuple[str, ...]:
    """A path's parts, whatever its slashes, letter case and encoding of accents."""
    text = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part for part in text.split("/") if part not in ("", "."))


class _Folder:
    """The files of --data_dir. A row may give the end of a path, or a longer path that ends in
    it, and may lack the suffix or have another."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        flag = "--data_dir FILES"
        self.root = Path(args.data_dir or demo_folder("clips-2", write_sounding_digits, flag))
        refuse_if(self.root.is_file(), f"--data_dir: {self.root} is a file; see --label_train")
        self.suffixes = suffixes_for([args.modality])
        paths = list_files(self.root, self.suffixes, "--data_dir")
        self.files = {path.relative_to(self.root).as_posix(): path for path in paths}
        self.index = None
        if args.modality == "video":
            self.index = index_videos(paths, args, need_sound=False)

        self.whole: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self.ends: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for name, path in self.files.items() if args.label_train or args.label_val else []:
            for key in (_key(name), _key(os.path.splitext(name)[0])):
                self.whole[key].append(path)
                for start in range(1, len(key)):
                    self.ends[key[start:]].append(path)

    def class_rows(self) -> list[Row]:
        """The first folder below a split names the class."""
        train_root, val_root = split_folders(self.root)
        rows, inner = [], []
        for split, root in (("train", train_root), ("val", val_root)):
            for name, path in self.files.items():
                if root and path.is_relative_to(root):
                    folders = path.relative_to(root).parts[:-1]
                    refuse_if(not folders, f"{path} is in no class folder; see --label_train")
                    rows.append(Row(name, (unicodedata.normalize("NFC", folders[0]),), split))
                    inner += [folders] if split == "train" else []
        warn_of_inner_splits(inner, train_root)
        return rows

    def find(self, rows: Sequence[Row], split: str) -> _Found:
        """The rows' files, in the folder's order. Missing and unreadable ones are left out."""
        refuse_if(not rows, f"there are no {split} files: check --label_train and --label_val")
        found: _Found = defaultdict(list)
        missing = []
        for row in rows:
            if path := self._file_of(row.name):
                found[path] += [name for name in row.labels if name not in found[path]]
            else:
                missing.append(row.name)
        usable = self.index.paths if self.index else self.files.values()
        kept = {path: found[path] for path in usable if path in found}
        unreadable = [str(path) for path in found if path not in kept]  # the index has named them
        problem = f"for {split} are missing from {self.root}, or cannot be read"
        check_bad_share(missing + unreadable, len(found) + len(missing), problem, self.args)
        if missing:
            log.warn(f"{len(missing)} {split} files are not in {self.root}: {some(missing)}")
        return kept

    def _file_of(self, name: str) -> Path | None:
        if name in self.files:
            return self.files[name]
        stem, suffix = os.path.splitext(name)
        for key in [_key(name), _key(stem)] if suffix.lower() in self.suffixes else [_key(name)]:
            candidates = [self.whole.get(key), self.ends.get(key)]
            for start in range(1, len(key)):  # its leading folders must be those of the root
                if key[start - 1] == _key(self.root.name or "_")[0]:
                    candidates.append(self.whole.get(key[start:]))
            if paths := next(filter(None, candidates), None):
                refuse_if(len(paths) > 1, f"{name} could be any of {some(paths)}: give its path")
                return paths[0]
        return None
