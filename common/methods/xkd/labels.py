"""Labelled files for fine-tuning: plain tables and the lists of UCF101, HMDB51, Kinetics, ESC-50
and FSD50K; the file that a row names; splits and classes."""

import os
import re
import unicodedata
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from common import log
from common.data import fingerprints, splits, video
from common.data.cells import BLANKS, parse_cell
from common.data.demo import demo_folder
from common.data.files import PathList, list_files, natural_key
from common.data.fingerprints import digest
from common.data.parallel import shared_by_ranks
from common.data.split_folders import split_of
from common.data.tables import heading_key, read_table, read_text
from common.data.video_index import index_videos
from common.errors import UserError, refuse_if, some
from common.methods.xkd.demo import write_sounding_digits
from common.methods.xkd.media import sound_thumbnail, suffixes_for
from common.methods.xkd.splits import check_each_side, parents

# Headings in the order of preference. ESC-50 has a name in "category" and a number in "target".
_PATH_HEADINGS = "path filepath filename fname file videopath audiopath video audio name id".split()
_LABEL_HEADINGS = "label labels category classname class classes tags tag target".split()
_PLURAL_HEADINGS = ("labels", "classes", "tags")
_KINETICS_HEADINGS = ("youtubeid", "timestart", "timeend")
_OFFICIAL_NAME = re.compile(r"(?:trainlist|testlist|.+_test_split)(\d+)\.txt|classInd\.txt")
_HMDB_TAGS = {"1": "train", "2": "val", "0": "unused"}


class Row(NamedTuple):
    name: str  # a file's path, or the end of it, perhaps without a suffix
    labels: tuple[str, ...]
    split: str | None  # "train", "val", "test", "unused", "fold" until one is chosen, or None
    group: str | None = None  # its files stay on one side of the split


def is_official(path: Path) -> bool:
    """Whether this is UCF101's or HMDB51's folder of lists, or a file in it."""
    return path.is_dir() or bool(_OFFICIAL_NAME.fullmatch(path.name))


def read_official(path: Path, fold: int | None, flag: str) -> list[Row]:
    """Both splits of UCF101 or HMDB51. The fold is in the file's name, or else in `fold`."""
    refuse_if(not path.exists(), f"{flag}: {path} does not exist")
    named = _OFFICIAL_NAME.fullmatch(path.name)
    if named and named[1]:
        refuse_if(fold not in (None, int(named[1])), f"{flag}: {path} is not of --fold {fold}")
        fold = int(named[1])
    folder = path if path.is_dir() else path.parent
    lists = sorted(file for file in folder.glob("[!.]*.txt") if _OFFICIAL_NAME.fullmatch(file.name))
    refuse_if(not lists, f"{flag}: {folder} is a folder, but has no lists of UCF101 or HMDB51")
    refuse_if(fold is None, f"{flag}: {folder} has several splits. Choose one, as in --fold 1")

    hmdb = [file for file in lists if file.stem.endswith(f"_test_split{fold}")]
    if hmdb:
        return [row for file in hmdb for row in _hmdb_rows(file)]
    train, test = folder / f"trainlist{fold:02d}.txt", folder / f"testlist{fold:02d}.txt"
    for file in (train, test):
        refuse_if(file not in lists, f"--fold {fold}: {folder} has no list for it ({file.name})")
    return _ucf_rows(train, "train") + _ucf_rows(test, "val")


def _entries(path: Path, pattern: str, example: str) -> list[re.Match[str]]:
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            entry = re.fullmatch(pattern, line.strip().replace("\\", "/"))
            if not entry:
                raise UserError(f"{path}, line {number}: expected a line such as '{example}'")
            entries.append(entry)
    refuse_if(not entries, f"{path} is empty")
    return entries


def _ucf_rows(path: Path, split: str) -> list[Row]:
    """The folder is the class. The number after a training video only repeats it."""
    entries = _entries(path, r"((?:.*/)?([^/]+)/[^/]+\.\w+)(\s+\d+)?", "Archery/v_01.avi 3")
    return [Row(entry[1], (entry[2],), split) for entry in entries]


def _hmdb_rows(path: Path) -> list[Row]:
    label = path.stem.rpartition("_test_split")[0]
    entries = _entries(path, r"(.+\.\w+)\s+([012])", "name.avi 1")
    return [Row(f"{label}/{entry[1]}", (label,), _HMDB_TAGS[entry[2]]) for entry in entries]


def read_rows(
    path: Path, column: str | None, multi_label: bool | None, fold: int | None
) -> list[Row]:
    """A table. Its splits come from a "fold" column if `fold` is given, else from a "split" one."""
    table = read_table(path)
    header = table[0][1]
    is_file = [PurePosixPath(cell).suffix.lower() in suffixes_for(["audio"]) for cell in header]
    if is_file in ([True, False], [False, True]):  # two columns need no header
        header = ["path" if mark else "label" for mark in is_file]
    else:
        table = table[1:]
    refuse_if(not table, f"{path} has a header, and no rows")
    keys = [heading_key(cell) for cell in header]
    lines = [(f"{path}, line {line}", dict(zip(keys, cells, strict=True))) for line, cells in table]

    path_key = _first_of(_PATH_HEADINGS, keys)
    is_kinetics = set(_KINETICS_HEADINGS) <= set(keys) and path_key in (None, "id")
    if not (path_key or is_kinetics):
        raise UserError(f"{path} needs a column called path. It has: {some(header, 9)}")
    others = [key for key in keys if key != path_key]
    label_key = heading_key(column) if column else _first_of(_LABEL_HEADINGS, others)
    if not label_key and len(others) == 1:
        label_key = others[0]
    if label_key not in others:
        raise UserError(f"{path}: name the labels' column with --label_column: {some(header, 9)}")
    for key in (path_key, label_key):
        refuse_if(keys.count(str(key)) > 1, f"{path} has two columns called {key}")
    if not column and len(set(_LABEL_HEADINGS) & set(others)) > 1:
        log.info(f"{path}: the labels are in {header[keys.index(label_key)]} (--label_column)")
    if multi_label is None and label_key in _PLURAL_HEADINGS:
        multi_label = True
    splits = _splits(path, lines, fold)
    unused = ["test"] if "val" in splits else []

    rows = []
    for (place, cells), split in zip(lines, splits, strict=True):
        name = _kinetics_stem(cells, place) if is_kinetics else cells[str(path_key)]
        refuse_if(not name, f"{place}: the file's name is missing")
        labels = _labels(cells[label_key], multi_label, place)
        is_needed = split not in unused and not multi_label
        if is_needed and not labels:
            word = cells[label_key]
            advice = f". If {word!r} is a class, give --multi_label false." if word else ""
            raise UserError(f"{place}: {name} has no label{advice}")
        group = cells.get("group", "") if label_key != "group" else ""
        rows.append(Row(name, labels, split, None if group in BLANKS else group))
    return rows


def _first_of(wanted: Sequence[str], keys: Sequence[str]) -> str | None:
    return next((key for key in wanted if key in keys), None)


def _whole_number(cell: str, place: str, meaning: str) -> int:
    """A spreadsheet or pandas may have written 5 as 5.0."""
    number = re.fullmatch(r"([0-9]{1,9})([.,]0+)?", cell)
    if not number:
        raise UserError(f"{place}: {meaning} must be a whole number, not {cell!r}")
    return int(number[1])


def _kinetics_stem(cells: dict[str, str], place: str) -> str:
    start = _whole_number(cells["timestart"], place, "time_start")
    end = _whole_number(cells["timeend"], place, "time_end")
    return f"{cells['youtubeid']}_{start:06d}_{end:06d}"


def _labels(cell: str, multi_label: bool | None, place: str) -> tuple[str, ...]:
    """With `--multi_label false`, a cell is a label as it stands, even "None" or "a, b"."""
    if multi_label is False:
        return (cell,) if cell else ()
    value = parse_cell(cell, place)
    if isinstance(value, str):
        value = [part.strip("[]'\" ") for part in re.split("[,;|]", cell)]
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    refuse_if(not is_flat, f"{place}: expected a label or a list of labels, not {cell!r}")
    labels = tuple(str(item) for item in value if str(item) not in BLANKS)

    are_marks = set(labels) <= {"0", "1", "0.0", "1.0", "False", "True"}
    if are_marks and len(set(labels)) < len(labels):
        raise UserError(f"{place}: {cell!r} marks classes by position. List their names instead.")
    if multi_label is None and len(value) > 1:
        raise UserError(f"{place}: is {cell!r} several labels? Give --multi_label true or false.")
    return labels


def _splits(
    path: Path, lines: list[tuple[str, dict[str, str]]], fold: int | None
) -> list[str | None]:
    keys = lines[0][1].keys()
    if fold is not None:
        refuse_if("fold" not in keys, f"--fold {fold}: {path} has no column called fold")
        folds = [_whole_number(cells["fold"], place, "the fold") for place, cells in lines]
        refuse_if(fold not in folds, f"--fold {fold}: {path} has {some(sorted(set(folds)), 10)}")
        is_test = [split_of(cells.get("split", "")) == "test" for _, cells in lines]
        refuse_if(any(is_test), f"--fold would train on the test rows of {path}. Remove them.")
        return ["val" if each == fold else "train" for each in folds]
    if "split" not in keys:
        return ["fold" if "fold" in keys else None for _ in lines]

    splits: list[str | None] = []
    scored = set()
    for place, cells in lines:
        word = cells["split"]
        split = "val" if word.lower() == "validate" else split_of(word)  # as Kinetics has it
        refuse_if(not split, f"{place}: the split must be train, val or test, not {word!r}")
        splits.append(split)
        if split == "val":
            scored.add(word.lower())
    advice = "Call one of them val, and the rest test."
    refuse_if(len(scored) > 1, f"{path} has the splits {some(sorted(scored))}. {advice}")
    return splits


class Labelled:
    """One split. `labels` holds a class's number for each file or, if a file may have several,
    booleans [files, classes]. `videos` is the index of the files, if their pictures are used."""

    def __init__(self, found: "_Found", indices: np.ndarray, about: dict[str, Any]) -> None:
        self.paths = PathList(found.paths[index] for index in indices)
        self.videos = found.videos.subset(indices) if found.videos else None
        self.groups = len(set(found.files.keys[indices]))  # a file without one is its own
        self._classes = about["classes"]
        numbers = {name: number for number, name in enumerate(self._classes)}
        rows = [[numbers[name] for name in found.labels(index)] for index in indices]
        if about["multi_label"]:
            self.labels = np.zeros((len(rows), len(numbers)), bool)
            for marks, row in zip(self.labels, rows, strict=True):
                marks[row] = True
        else:
            for path, row in zip(self.paths, rows, strict=True):
                problem = "has no label" if not row else "is listed with several labels"
                advice = "Correct that, or train with --multi_label true."
                refuse_if(len(row) != 1, f"{path} {problem}. {advice}")
            self.labels = np.array([number for (number,) in rows])

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        known = self.videos.hashes if self.videos else None
        return {
            f"{name} files": len(self.paths),
            f"{name} labels": digest([*self.paths.names(), *self._classes, self.labels]),
            f"{name} file contents": fingerprints.of_files(self.paths, known),
        }


class LabelledSets(NamedTuple):
    train: Labelled
    val: Labelled
    test: Labelled | None
    about: dict[str, Any]  # "classes", "multi_label", and the five "commonest" classes in training
    seen: dict[str, Any]


def read_labelled(args: Namespace) -> LabelledSets:
    folder = _Folder(args)
    rows = _listed_rows(folder, args, args.multi_label)
    named_rows = _validation_rows(args, args.multi_label) if args.label_val else []
    used = [row for row in (rows or []) + named_rows if row.split != "test"]
    multi_label = args.multi_label or any(len(row.labels) != 1 for row in used)

    found = _Found(folder, rows, args)
    named = _Found(folder, named_rows, args) if args.label_val else None
    split = _split(found, named, multi_label, args)
    val_files, val = (named, split.val - len(found.paths)) if named else (found, split.val)
    trained, scored = found.count(split.train), val_files.count(val)
    refuse_if(len(trained) < 2, f"training needs two classes or more, and has: {some(trained)}")
    refuse_if(not trained & scored, "no validation file has a class that is trained on")

    tested = found.count(split.test)
    if len(split.test) and not tested:
        log.info(f"the {len(split.test)} test files have no labels, so they are not scored")
    classes = sorted(trained | scored | tested, key=natural_key)
    if unseen := [name for name in classes if name not in trained]:
        log.warn(f"these classes are scored, but have no training file: {some(unseen)}")
    spellings = Counter(name.casefold() for name in classes)
    if alike := [name for name in classes if spellings[name.casefold()] > 1]:
        log.warn(f"these classes differ only in letter case, and stay apart: {some(alike)}")
    if args.files_per_class:
        split.train = _a_few_of_each_class(found, split.train, args)

    kind = "several labels" if multi_label else "one label"
    log.info(
        f"{len(split.train)} training and {len(split.val)} validation files, with {kind} a file; "
        f"{len(classes)} classes: {some(classes)}"
    )
    commonest = [name for name, _ in found.count(split.train).most_common(5)]
    about = {"classes": classes, "multi_label": multi_label, "commonest": commonest}
    train = Labelled(found, split.train, about)
    test = Labelled(found, split.test, about) if tested else None
    return LabelledSets(train, Labelled(val_files, val, about), test, about, split.seen())


def read_validation(args: Namespace, about: dict[str, Any]) -> Labelled:
    """For --mode eval: the validation files that the model, with these classes, has not seen."""
    folder = _Folder(args)
    multi_label = about["multi_label"] or args.multi_label  # None leaves it to the table
    if args.label_val:
        fold = args.fold if "fold" in args.given else None
        found = _Found(folder, _validation_rows(args, multi_label, fold), args)
        val = splits.unseen(found.files, args)
    else:
        rows = _listed_rows(folder, args, multi_label)
        val_rows = [row for row in rows or [] if row.split == "val"]
        found = _Found(folder, val_rows or rows, args)  # the training files need not be at hand
        val = _split(found, None, about["multi_label"], args).val
    unknown = sorted(found.count(val).keys() - set(about["classes"]))
    refuse_if(unknown, f"the model was not trained for these classes: {some(unknown)}")
    return Labelled(found, val, about)


def _split(
    found: "_Found", named: "_Found | None", multi_label: bool, args: Namespace
) -> splits.Split:
    classes = ["".join(found.labels(index)) for index in range(len(found.paths))]
    return splits.split(
        found.files,
        args,
        args.val_share,
        video.thumbnail if args.modality == "video" else sound_thumbnail,
        named=named.files if named else None,
        classes=None if multi_label else classes,
        balanced=True,
        least=2,
        parents=parents(args),
    )


def _listed_rows(folder: "_Folder", args: Namespace, multi_label: bool | None) -> list[Row] | None:
    """The rows of --label_train that are used. None stands for class folders."""
    source = Path(args.label_train or folder.root)
    has_lists = args.fold is not None or any(map(is_official, source.glob("*.txt")))
    if not args.label_train or (source == folder.root and not has_lists):
        return None
    if is_official(source):
        rows = read_official(source, args.fold, "--label_train")
    else:
        rows = read_rows(source, args.label_column, multi_label, args.fold)

    sides = {row.split for row in rows}
    renamed: dict[str | None, str | None] = {}
    if args.label_val:
        renamed = {"fold": None, "val": "unused", "test": "unused"}
    elif "fold" in sides:
        raise UserError(f"{source} has folds. Choose the one to score, as in --fold 1")
    elif "val" not in sides and "test" in sides:
        log.info(f"{source} has no val rows, so its test rows are scored")
        renamed = {"test": "val"}
    rows = [row._replace(split=renamed.get(row.split, row.split)) for row in rows]
    used = [row for row in rows if row.split != "unused"]
    if len(used) < len(rows):
        log.info(f"{source}: {len(rows) - len(used)} files are in neither split, and are not used")
    refuse_if(not used, f"--label_train: {source} lists no training files")
    return used


def _validation_rows(
    args: Namespace, multi_label: bool | None, fold: int | None = None
) -> list[Row]:
    """All rows of --label_val but those that it marks for training, or else those of a `fold`."""
    path = Path(args.label_val)
    if is_official(path):
        rows = read_official(path, args.fold, "--label_val")
    else:
        rows = read_rows(path, args.label_column, multi_label, fold)
    wanted = "val" if any(row.split == "val" for row in rows) else "test"
    rows = [row._replace(split="val") for row in rows if row.split in (wanted, None, "fold")]
    refuse_if(not rows, f"--label_val: {path} lists no validation files")
    return rows


def _a_few_of_each_class(found: "_Found", train: np.ndarray, args: Namespace) -> np.ndarray:
    """A file is kept if one of its classes is still short of --files_per_class."""
    counts: Counter[str] = Counter()
    kept = []
    for index in sorted(train, key=lambda index: digest([args.seed, found.files.names[index]])):
        if any(counts[name] < args.files_per_class for name in found.labels(index)):
            counts.update(found.labels(index))
            kept.append(index)
    return np.sort(kept)


class _Found:
    """The files that rows name, or without rows all files, in the folder's order. Missing ones and
    unreadable videos are left out. The loaders find the unreadable sounds."""

    def __init__(self, folder: "_Folder", rows: Sequence[Row] | None, args: Namespace) -> None:
        self._by_folder = rows is None
        rows = rows or [Row(name, (), None) for name in folder.files]
        paths = [folder.file_of(row.name) for row in rows]
        wanted = set(paths)
        usable = [path for path in folder.files.values() if path in wanted]
        index = index_videos(usable, args, need_sound=False) if args.modality == "video" else None
        places = {path: place for place, path in enumerate(index.paths if index else usable)}
        names = [row.name for row in rows]
        check_each_side(names, [row.split for row in rows], [x in places for x in paths], args)
        if missing := [name for name, path in zip(names, paths, strict=True) if not path]:
            log.warn(f"{len(missing)} listed files are not in {folder.root}: {some(missing)}")

        merged: dict[tuple[Path, str | None], Row] = {}  # a file may have a row for each label
        for path, row in zip(paths, rows, strict=True):
            if path in places:
                first = merged.get((path, row.split), row)
                labels = tuple(dict.fromkeys(first.labels + row.labels))
                merged[path, row.split] = first._replace(labels=labels)
        keys = sorted(merged, key=lambda key: places[key[0]])
        self.paths, self._rows = [path for path, _ in keys], [merged[key] for key in keys]
        self.videos = index.subset(np.array([places[x] for x in self.paths])) if index else None
        self.files = splits.Files(
            self.paths,
            folder.root,
            args,
            listed=[row.split for row in self._rows],
            groups=[row.group for row in self._rows],
            spelled=[row.name for row in self._rows],
            hashes=self.videos.hashes if self.videos else _sound_hashes(self.paths),
        )
        if self._by_folder:
            self._leave_out_loose_files()

    def labels(self, index: int) -> tuple[str, ...]:
        if self._by_folder:
            return (unicodedata.normalize("NFC", self.files.classes[index]),)
        return self._rows[index].labels

    def count(self, indices: np.ndarray) -> Counter[str]:
        return Counter(name for index in indices for name in self.labels(index))

    def _leave_out_loose_files(self) -> None:
        loose = [index for index, name in enumerate(self.files.classes) if not name]
        problem = f"{some(self.files.names[index] for index in loose)} are in no class folder"
        refuse_if(len(loose) == len(self.paths), f"--data_dir: {problem}; see --label_train")
        if loose:
            log.warn(f"{len(loose)} files have no label: {problem}")
        for index in loose:
            self.files.sides[index] = "unused"


def _sound_hashes(paths: list[Path]) -> np.ndarray:
    """a.wav counts as a copy of a.mp4 beside it, since both are read for their sound."""
    firsts: dict[Path, Path] = {}
    with shared_by_ranks():
        return fingerprints.hashes(firsts.setdefault(path.with_suffix(""), path) for path in paths)


def _key(name: str) -> tuple[str, ...]:
    """A path's parts, whatever its slashes, letter case and encoding of accents."""
    text = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part for part in text.split("/") if part not in ("", "."))


class _Folder:
    """The files of --data_dir. A row may give the end of a path, or a longer path that ends in
    it, and may lack the suffix or have another."""

    def __init__(self, args: Namespace) -> None:
        flag = "--data_dir FILES"
        self.root = Path(args.data_dir or demo_folder("clips-2", write_sounding_digits, flag))
        refuse_if(self.root.is_file(), f"--data_dir: {self.root} is a file; see --label_train")
        self.suffixes = suffixes_for([args.modality])
        paths = list_files(self.root, self.suffixes, "--data_dir")
        self.files = {path.relative_to(self.root).as_posix(): path for path in paths}

        self.whole: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self.ends: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for name, path in self.files.items() if args.label_train or args.label_val else []:
            for key in (_key(name), _key(os.path.splitext(name)[0])):
                self.whole[key].append(path)
                for start in range(1, len(key)):
                    self.ends[key[start:]].append(path)

    def file_of(self, name: str) -> Path | None:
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
