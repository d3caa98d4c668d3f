"""The files of --data_dir as the sets of a stage: training, validation and test."""

import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.data import fingerprints, split_folders, splits, video
from common.data.demo import demo_folder
from common.data.files import list_files, natural_key
from common.data.fingerprints import digest
from common.data.locate import locate
from common.data.video_index import index_videos
from common.errors import refuse_if, some
from common.loader import check_bad_share
from common.methods.xkd import media, published
from common.methods.xkd.demo import write_sounding_digits
from common.methods.xkd.labels import Row, training_rows, validation_rows


class Sets(NamedTuple):
    train: Any  # `Videos` in pretraining, and `Labelled` in fine-tuning
    val: Any  # `MiddleClips` in pretraining, and `Labelled` in fine-tuning
    test: Any  # the same, and false if there is none
    description: dict[str, Any]  # for `Run`, as is `seen`
    seen: dict[str, Any]
    known: Any = None  # in pretraining with classes: the clips to fit the probes on
    about: Any = None  # in fine-tuning: "classes", "multi_label" and the five "commonest" classes


class Found:
    """The files that `rows` name, or without rows all files, in the folder's order. Missing ones
    and unusable videos are left out. The loaders find the unreadable sounds."""

    def __init__(self, rows: Sequence[Row], args: Namespace) -> None:
        demo = "clips-2", write_sounding_digits, "--data_dir FOLDER"
        root = Path(args.data_dir or demo_folder(*demo))
        refuse_if(root.is_file(), f"--data_dir: {root} is a file, not a folder")
        self.args, self.by_folder = args, not rows
        suffixes = media.suffixes_for([args.modality])
        listed = list_files(root, suffixes, "--data_dir")
        if rows:
            located = locate([row.name for row in rows], [root], suffixes, among=listed)
            paths = [Path(path) if path else None for path in located]
        else:
            rows, paths = [Row(path.relative_to(root).as_posix()) for path in listed], [*listed]

        wanted = set(paths)
        usable, index = [path for path in listed if path in wanted], None
        if usable and args.modality != "audio":
            index = index_videos(usable, args, need_sound=not args.modality)
        places = {path: place for place, path in enumerate(index.paths if index else usable)}
        _check_each_side(rows, [path in places for path in paths], args)

        merged: dict[tuple[Path, str | None], Row] = {}  # a file may have a row for each label
        for path, row in zip(paths, rows, strict=True):
            if path in places:
                first = merged.get((path, row.split), row)
                labels = tuple(dict.fromkeys(first.labels + row.labels))
                merged[path, row.split] = first._replace(labels=labels)
        keys = sorted(merged, key=lambda key: places[key[0]])
        self.paths, self.rows = [path for path, _ in keys], [merged[key] for key in keys]
        self.videos: Any = index and index.subset(np.array([places[path] for path in self.paths]))
        firsts: dict[Path, Path] = {}  # for its sound, a.wav counts as a copy of a.mp4 beside it
        originals = (firsts.setdefault(path.with_suffix(""), path) for path in self.paths)
        hashes = self.videos.hashes if index else fingerprints.hashes(originals)
        names, _, sides, groups = zip(*self.rows, strict=True)
        self.files = splits.Files(self.paths, root, args, sides, groups, names, hashes)

        if self.by_folder and args.modality:
            loose = [place for place, name in enumerate(self.files.classes) if not name]
            problem = f"{some(names[place] for place in loose)} are in no class folder"
            refuse_if(len(loose) == len(names), f"--data_dir: {problem}; see --label_train")
            for place in loose:
                log.warn_once("loose", f"{len(loose)} files have no label: {problem}")
                self.files.sides[place] = "unused"

    def labels(self, index: int) -> tuple[str, ...]:
        if self.by_folder:
            return (unicodedata.normalize("NFC", self.files.classes[index]),)
        return self.rows[index].labels

    def count(self, indices: np.ndarray) -> Counter[str]:
        return Counter(name for index in indices for name in self.labels(index))

    def split(self, by_class: bool, named: "Found | None" = None) -> splits.Split:
        args = self.args
        classes = ["".join(self.labels(index)) for index in range(len(self.paths))]
        return splits.split(
            self.files,
            args,
            args.val_share,
            media.sound_thumbnail if args.modality == "audio" else video.thumbnail,
            named=named.files if named else None,
            classes=classes if by_class else None,
            balanced=bool(args.modality),
            least=2,
            with_labels=bool(args.modality),
            parents=[args.image_vit, *map(published.settings_file, args.init)],
        )


def _announce(split: splits.Split, classes: list[str], trained: set[str]) -> None:
    named = f"{len(classes)} classes: {some(classes)}" if classes else "no classes, so no probes"
    log.info(f"{len(split.train)} training and {len(split.val)} validation files; {named}")
    if untrained := [name for name in classes if name not in trained]:
        log.warn(f"these classes are scored, but have no training file: {some(untrained)}")


def _check_each_side(rows: Sequence[Row], are_usable: list[bool], args: Namespace) -> None:
    """--max_bad_share holds for each side, or a small val/ could lose most of its files."""
    if all(are_usable):
        return
    names, is_lost = np.array([row.name for row in rows]), ~np.array(are_usable)
    folders, _ = split_folders.read(names.tolist())
    sides = np.array([row.split or side for row, side in zip(rows, folders, strict=True)])
    for side in np.unique(sides[is_lost]):
        own = sides == side
        if side != "test" or is_lost.all() or not is_lost[own].all():  # a test set may be absent
            problem = f"of the {side} set are missing from --data_dir, or cannot be used"
            check_bad_share(names[own & is_lost].tolist(), own.sum(), problem, args)
    log.warn(f"{is_lost.sum()} files are missing or cannot be used: {some(names[is_lost])}")


# ---------------------------------------------------------------------------------- pretraining


def read_unlabelled(args: Namespace) -> Sets:
    found = Found([], args)
    split = found.split(by_class=args.class_folders)
    refuse_if(len(split.val) < 2, "--data_dir gives one video to score, and needs two")
    sides = split.train, split.val, split.test
    trained, scored, tested = (set(found.count(side)) for side in sides)
    classes: list[str] = []
    if args.class_folders and len(trained) > 1 and trained & scored and "" not in trained | scored:
        classes = sorted({found.files.classes[index] for index in np.concatenate(sides)} - {""})
        for index in np.concatenate(sides[:2] if "" in tested else sides):  # test/ often has none
            found.videos.records["label"][index] = classes.index(found.files.classes[index])
    _announce(split, classes, trained)

    def middle_clips(side: np.ndarray) -> media.MiddleClips:
        chosen = found.videos.subset(side).at_most(args.eval_clips)
        groups = set(split.keys[np.isin(split.hashes, chosen.hashes)])
        return media.MiddleClips(chosen, len(groups), args)

    train = found.videos.subset(split.train)
    known, val, test = map(middle_clips, sides)
    has_classes = len(set(known.videos.records["label"])) > 1
    description = train.describe("training") | val.videos.describe("validation")
    description |= test.videos.describe("test")
    return Sets(train, val, test, description, split.seen(), known if has_classes else None)


# ---------------------------------------------------------------------------------- fine-tuning


class Labelled(media.Views):
    """One side of the split. `labels` holds a class's number for each file or, if a file may have
    several, booleans [files, classes]. `groups` of the files are independent."""

    def __init__(self, found: Found, indices: np.ndarray, about: dict[str, Any]) -> None:
        self.videos = found.videos and found.videos.subset(indices)
        paths = [found.paths[index] for index in indices]
        super().__init__(paths, [found.args.modality], found.args, self.videos)
        self.groups = len(set(found.files.keys[indices]))
        self.classes = about["classes"]
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.zeros((len(indices), len(numbers)), bool)
        for marks, index in zip(self.labels, indices, strict=True):
            marks[[numbers[name] for name in found.labels(index)]] = True
        if not about["multi_label"]:
            odd = some(paths[place] for place in np.flatnonzero(self.labels.sum(1) != 1))
            refuse_if(odd, f"{odd} must be listed with one label, or give --multi_label true")
            self.labels = self.labels.argmax(1)

    def describe(self, name: str) -> dict[str, Any]:
        known = self.videos.hashes if self.videos else None
        return {
            f"{name} files": len(self),
            f"{name} labels": digest([*self.paths.names(), *self.classes, self.labels]),
            f"{name} file contents": fingerprints.of_files(self.paths, known),
        }


def read_labelled(args: Namespace) -> Sets:
    rows = training_rows(args, args.multi_label)
    named_rows = validation_rows(args, args.multi_label) if args.label_val else []
    counts = {len(row.labels) for row in rows + named_rows if row.split != "test"}
    multi_label = args.multi_label or bool(counts - {1})

    found = Found(rows, args)
    named = Found(named_rows, args) if named_rows else None
    split = found.split(not multi_label, named)
    val_files, val_side = (named, split.val - len(found.paths)) if named else (found, split.val)
    trained, scored = set(found.count(split.train)), set(val_files.count(val_side))
    tested = set(found.count(split.test))
    refuse_if(len(trained) < 2, f"training needs two classes or more, and has: {some(trained)}")
    refuse_if(not trained & scored, "no validation file has a class that is trained on")
    if args.files_per_class:
        split.train = _a_few_of_each_class(found, split.train, args)

    classes = sorted(trained | scored | tested, key=natural_key)
    commonest = [name for name, _ in found.count(split.train).most_common(5)]
    about = {"classes": classes, "multi_label": multi_label, "commonest": commonest}
    train, val = Labelled(found, split.train, about), Labelled(val_files, val_side, about)
    test = Labelled(found, split.test, about) if tested else None
    _announce(split, classes, trained)
    description = train.describe("training") | val.describe("validation")
    description |= test.describe("test") if test else {}
    return Sets(train, val, test, description, split.seen(), about=about)


def read_validation(args: Namespace, about: dict[str, Any]) -> Labelled:
    """For --mode eval: the validation files that the model, with these classes, has not seen."""
    multi_label = about["multi_label"] or args.multi_label  # None leaves it to the table
    if args.label_val:
        found = Found(validation_rows(args, multi_label), args)
        val = splits.unseen(found.files, args)
    else:
        rows = training_rows(args, multi_label)
        val_rows = [row for row in rows if row.split == "val"]
        found = Found(val_rows or rows, args)  # the training files need not be at hand
        val = found.split(by_class=not about["multi_label"]).val
    unknown = sorted(found.count(val).keys() - set(about["classes"]))
    refuse_if(unknown, f"the model was not trained for these classes: {some(unknown)}")
    return Labelled(found, val, about)


def _a_few_of_each_class(found: Found, train: np.ndarray, args: Namespace) -> np.ndarray:
    """A file is kept if one of its classes is still short of --files_per_class."""
    counts: Counter[str] = Counter()
    kept = []
    for index in sorted(train, key=lambda index: digest([args.seed, found.files.names[index]])):
        if any(counts[name] < args.files_per_class for name in found.labels(index)):
            counts.update(found.labels(index))
            kept.append(index)
    return np.sort(kept)
