"""The files of --data_dir, and their labels, as the training, validation and test sets."""

import re
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import cache, checkpoint, distributed, log, precision, resume, row_cache, sampler
from common.data import fingerprints, label_files, locate, split_folders, splits, tables, video
from common.data.demo import demo_folder
from common.data.files import list_files, natural_key
from common.data.fingerprints import digest
from common.data.video_index import index_videos
from common.errors import Unreadable, UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.xkd import demo, media, published

# Titles in the order of preference. ESC-50 has a name in "category" and a number in "target".
_PATHS = ["(file)?path", "f(ile)?name", "file", "(video|audio)path", "video|audio"]
_LABELS = ["label", "labels", "category", "classname", "class", "classes", "tags", "tag", "target"]
_LABELS += ["(label|category)names?|keywords", "(?!num|has).+labels?", "(class|label|category)id"]
_NO_CLASSES = [tables.SPLIT_TITLE, tables.GROUP_TITLE, "fold", r"(unnamed\d+)?|id|index"]
_MARK = re.compile(r"(?i)[01](\.0)?|true|false")


class Row(NamedTuple):
    name: str  # of a file, as `locate` finds it
    labels: tuple[str, ...] = ()
    split: str | None = None  # "train", "val" or "test"
    group: str | None = None  # its files stay on one side of the split


class Found:
    """The files that --label_train names, or --label_val if `is_named`, or else all files, in the
    folder's order. Missing ones and unusable videos are left out. The loaders find the unreadable
    sounds. A class is spelled as among the `known` ones, or else as it mostly is."""

    def __init__(self, args: Namespace, is_named: bool = False, known: Any = ()) -> None:
        own_data, suffixes = "--data_dir FOLDER", media.suffixes_for([args.modality])
        root = Path(args.data_dir or demo_folder("clips-2", demo.write_sounding_digits, own_data))
        refuse_if(root.is_file(), f"--data_dir: {root} is a file, not a folder")
        listed = list_files(root, suffixes, "--data_dir")
        rows = (_validation_rows if is_named else _training_rows)(listed, args)
        self.args, self.by_folder = args, not rows
        self.is_multi_label = any(len(row.labels) != 1 for row in rows if row.split != "test")
        if rows:
            located = locate.locate([row.name for row in rows], [root], suffixes, among=listed)
            paths = [Path(path) if path else None for path in located]
            spelled = _spellings((name for row in rows for name in row.labels), known, args)
            rows = [row._replace(labels=tuple(spelled[x] for x in row.labels)) for row in rows]
        else:
            newer = {} if splits.is_older(args) else locate.replacements(listed)
            own = sorted(set(listed) - set(newer.values()), key=natural_key) if newer else listed
            rows = [Row(path.relative_to(root).as_posix()) for path in own]
            paths = [newer.get(path, path) for path in own]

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
        hashes = self.videos.hashes if self.videos else fingerprints.hashes(originals)
        names, _, sides, groups = zip(*self.rows, strict=True)
        placed = [root / name for name in names] if self.by_folder else self.paths
        self.files = splits.Files(placed, root, args, sides, groups, names, hashes)
        if self.by_folder:
            spelled = _spellings(self.files.classes, known, args)
            self.files.classes = [spelled[name] for name in self.files.classes]
            loose = [at for at, name in enumerate(self.files.classes) if args.modality and not name]
            problem = f"{some(names[place] for place in loose)} are in no class folder"
            refuse_if(len(loose) == len(names), f"--data_dir: {problem}; see --label_train")
            for place in loose:
                log.warn_once("loose", f"{len(loose)} files have no label: {problem}")
                self.files.sides[place] = "unused"

    def labels(self, index: int) -> tuple[str, ...]:
        if self.by_folder:
            return (unicodedata.normalize("NFC", self.files.classes[index]),)
        return self.rows[index].labels

    def count(self, indices: Iterable[int]) -> Counter[str]:
        return Counter(name for index in indices for name in self.labels(index))

    def split(self, by_class: bool, named: "Found | None" = None) -> splits.Split:
        args, is_tuning = self.args, bool(self.args.modality)
        classes = ["".join(self.labels(index)) for index in range(len(self.paths))]
        thumbnail = media.sound_thumbnail if args.modality == "audio" else video.thumbnail
        rule: Any = {"classes": classes if by_class else None, "balanced": is_tuning, "least": 2}
        rule |= {"named": named and named.files, "with_labels": is_tuning}
        parents = [args.image_vit, *map(published.settings_file, args.init)]
        return splits.split(self.files, args, args.val_share, thumbnail, parents=parents, **rule)


class Side(media.Clips):
    """One side of the split. `groups` of its files are independent. `labels` holds each file's
    class number, or -1, or, if a file may have several classes, booleans [files, classes]."""

    def __init__(self, found: Found, indices: np.ndarray, labels: Any, marks: Any = None) -> None:
        args, paths = found.args, [found.paths[index] for index in indices]
        modalities = [args.modality] if args.modality else media.MODALITIES
        super().__init__(paths, modalities, args, found.videos and found.videos.subset(indices))
        self.groups, self.labels = len(set(found.files.keys[indices])), labels
        self.marks = marks  # in fine-tuning, those booleans in either case
        self.features: Any = None  # from `compute_features`; they replace the views

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        if self.features is None:
            return super().load(index, rng)
        if self.features[index].isnan().any():
            raise Unreadable(self.paths[index], "it gave no features")
        return {self.args.modality: self.features[index]}


class Sets(NamedTuple):
    train: Side
    val: Side
    test: Side | None
    description: dict[str, Any]  # for `Run`, as is `seen`
    seen: dict[str, Any]
    known: Any  # in pretraining with classes: the `Side` to fit the probes on
    about: Any  # the "classes" and, in fine-tuning, "multi_label" and the five "commonest" ones


def _spellings(names: Iterable[str], known: Collection[str], args: Namespace) -> dict[str, str]:
    """Classes are told apart as the tagger's tags are."""
    uses = Counter(names)
    known = uses if splits.is_older(args) else known
    best = {label_files.tag_key(x): x for x in reversed([*known, *dict(uses.most_common())])}
    spelled = {name: name if name in known else best[label_files.tag_key(name)] for name in uses}
    if changed := [f"{name!r} is {same!r}" for name, same in spelled.items() if name != same]:
        log.info(f"classes that differ only in their spelling are one: {some(changed)}")
    return spelled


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


def read_unlabelled(args: Namespace) -> Sets:
    found = Found(args)
    split = found.split(by_class=args.class_folders)
    refuse_if(len(split.val) < 2, "--data_dir gives one video to score, and needs two")
    sides = split.train, split.val, split.test
    trained, scored, tested = (set(found.count(side)) for side in sides)
    classes: list[str] = []
    if args.class_folders and len(trained) > 1 and trained & scored and "" not in trained | scored:
        classes = sorted({found.files.classes[index] for index in np.concatenate(sides)} - {""})
        for index in np.concatenate(sides[:2] if "" in tested else sides):  # test/ often has none
            found.videos.records["label"][index] = classes.index(found.files.classes[index])

    def side_of(indices: np.ndarray, most: int) -> Side:
        count = min(most or len(indices), len(indices))
        chosen = indices[np.arange(count) * len(indices) // count]  # so each class keeps its share
        return Side(found, chosen, found.videos.records["label"][chosen])

    train = side_of(split.train, 0)
    known, val, test = (side_of(side, args.eval_clips) for side in sides)
    description = train.videos.describe("training") | val.videos.describe("validation")
    description |= test.videos.describe("test")
    probed = known if len(set(known.labels)) > 1 else None
    return Sets(train, val, test, description, split.seen(), probed, {"classes": classes})


def _labelled(found: Found, indices: np.ndarray, about: dict[str, Any]) -> Side:
    numbers = {name: number for number, name in enumerate(about["classes"])}
    labels = np.zeros((len(indices), len(numbers)), bool)
    for marks, index in zip(labels, indices, strict=True):
        marks[[numbers[name] for name in found.labels(index)]] = True
    odd = not about["multi_label"] and some(found.paths[at] for at in indices[labels.sum(1) != 1])
    refuse_if(odd, f"{odd} must be listed with one label, or give --multi_label true")
    return Side(found, indices, labels if about["multi_label"] else labels.argmax(1), labels)


def read_labelled(args: Namespace) -> Sets:
    found = Found(args)
    named = Found(args, True, found.count(range(len(found.paths)))) if args.label_val else None
    multi_label = args.multi_label or any(each.is_multi_label for each in (found, named) if each)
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
    train, val = _labelled(found, split.train, about), _labelled(val_files, val_side, about)
    test = _labelled(found, split.test, about) if tested else None
    description: dict[str, Any] = {}
    for name, side in (("training", train), ("validation", val), ("test", test)):
        if side:
            description[f"{name} files"] = len(side)
            description[f"{name} labels"] = digest([*side.paths.names(), *classes, side.labels])
            description[f"{name} file contents"] = fingerprints.of_files(side.paths)
    return Sets(train, val, test, description, split.seen(), None, about)


def compute_features(sets: Sets, probe: Any, args: Namespace) -> Any:
    """Give each side the `inputs` of the script's probe, and return those of the readable training
    files. One entry of the cache holds all sides, so it serves every fold."""
    sides = [side for side in (sets.train, sets.val, sets.test) if side]
    places = {path: at for at, path in enumerate(sorted({x for side in sides for x in side.paths}))}
    names = [name for name, kind in args._flags.kinds.items() if kind == "model"]
    identity = [getattr(args, name) for name in [*names, "input_size", "test_clips", "test_crops"]]
    identity += [fingerprints.hashes(places), fingerprints.of_weights(probe.backbone)]
    identity += [precision.chosen_for(probe, args)]
    folder, row = cache.cache_folder("features", args.cache_dir), np.dtype(("f4", len(probe.mean)))
    rows = row_cache.RowCache(folder, row, identity, [type(probe)])
    with precision.evaluating(probe, args):
        loader = media.Clips(places, [args.modality], args).loader
        rows.fill(loader, lambda batch: probe.inputs(batch[args.modality]))
    for side in sides:
        side.features = rows.floats([places[path] for path in side.paths])
    return sets.train.features[~sets.train.features.isnan().any(1)]


def fold_or_all(text: str) -> int | str:
    return text if text == "all" else int(text)


def runs_of_folds(args: Namespace) -> Iterator[Namespace]:
    """For --fold all: the flags of each fold's run, which has a subfolder. A folder of lists is
    UCF101's or HMDB51's, with three splits."""
    path, suffixes = Path(args.label_train), media.suffixes_for(["audio"])
    folds = [1, 2, 3] if path.is_dir() else label_files.as_table(path, suffixes).numbers("fold")
    for fold in sorted(set(folds)):
        own = Namespace(**vars(args) | {"fold": fold, "resume": None})
        own.out_dir = str(Path(args.out_dir, f"fold_{fold}"))
        if own.transcode is None and checkpoint.newest(Path(own.out_dir)):  # it has chosen
            own.transcode = resume.read_args(own.out_dir)["transcode"]
        resume.prepare_run(own)
        if distributed.is_main():
            resume.write_config(args)  # so that --resume takes the folder of all folds
        sampler.seed_everything(args.seed)  # as in a run of this fold alone
        yield own


def read_validation(args: Namespace, about: dict[str, Any]) -> Side:
    """For --mode eval: the validation files that the model, with these classes, has not seen."""
    is_multi = about["multi_label"]
    reading = Namespace(**vars(args) | {"multi_label": is_multi or args.multi_label})
    found = Found(reading, bool(args.label_val), about["classes"])
    val = splits.unseen(found.files, args) if args.label_val else found.split(not is_multi).val
    unknown = sorted(found.count(val).keys() - set(about["classes"]))
    refuse_if(unknown, f"the model was not trained for these classes: {some(unknown)}")
    return _labelled(found, val, about)


def _a_few_of_each_class(found: Found, train: np.ndarray, args: Namespace) -> np.ndarray:
    """A file is kept if one of its classes is still short of --files_per_class."""
    counts: Counter[str] = Counter()
    kept = []
    for index in sorted(train, key=lambda index: digest([args.seed, found.files.names[index]])):
        if any(counts[name] < args.files_per_class for name in found.labels(index)):
            counts.update(found.labels(index))
            kept.append(index)
    return np.sort(kept)


# ------------------------------ label files: tables, UCF101, HMDB51, Kinetics, ESC-50 and FSD50K


def _training_rows(files: list[Path], args: Namespace) -> list[Row]:
    """The rows of --label_train that are used. There are none if class folders give the labels."""
    is_by_folder = args.label_train == args.data_dir and args.fold is None
    if is_by_folder or not (args.label_train and args.modality):
        return []
    rows = read_rows(Path(args.label_train), files, args, args.fold)
    if args.label_val:
        rows = [row for row in rows if row.split not in ("val", "test")]
    elif {row.split for row in rows} & {"val", "test"} == {"test"}:
        log.info(f"{args.label_train} has no val rows, so its test rows are scored")
        rows = [row._replace(split="val") if row.split == "test" else row for row in rows]
    refuse_if(not rows, f"--label_train: {args.label_train} lists no training files")
    scored = [row for row in rows if row.split == "val"]
    return scored if scored and args.mode == "eval" else rows  # training files may be absent


def _validation_rows(files: list[Path], args: Namespace) -> list[Row]:
    """All rows of --label_val but those that it marks for training."""
    source = Path(args.label_val)
    has_fold = source.is_dir() or (args.mode == "eval" and "fold" in args.given)
    rows = read_rows(source, files, args, args.fold if has_fold else None)
    wanted = "val" if any(row.split == "val" for row in rows) else "test"
    rows = [row._replace(split="val") for row in rows if row.split in (wanted, None)]
    refuse_if(not rows, f"--label_val: {source} lists no validation files")
    return rows


def read_rows(path: Path, files: list[Path], args: Namespace, fold: int | None) -> list[Row]:
    if path.is_dir():
        return _official_rows(path, fold)
    if one_list := re.fullmatch(r"(?:trainlist|testlist|.+_test_split)(\d+)\.txt", path.name):
        refuse_if(fold not in (None, int(one_list[1])), f"{path} is not of --fold {fold}")
        return _official_rows(path.parent, int(one_list[1]))

    table = label_files.as_table(path, media.suffixes_for(["audio"]))
    if (args.path_column or "").isdecimal() and not table.titled(*_PATHS, *_LABELS):
        table.lacks_header()
    of_names = table.path_column(args.path_column, *_PATHS)
    names = locate.names_in(table, of_names, files)
    columns = table.titled(".*", besides=[of_names, *table.titled(*_NO_CLASSES)])
    may_mark = len(columns) > 1 and not (args.label_column or table.titled(*_LABELS))
    marks = may_mark and label_files.marked(table, columns, "Remove it, or rename it.", args)
    if not marks:  # then one column names the labels
        columns = [table.choose("--label_column", args.label_column, *_LABELS, besides=[of_names])]
    is_plural = columns[0] in table.titled(".*labels|classes|tags|keywords")
    multi_label = True if marks or (is_plural and args.multi_label is None) else args.multi_label
    sides = table.splits("split" if splits.is_older(args) else tables.SPLIT_TITLE, besides=columns)
    if fold is not None:
        folds = table.numbers("fold")
        refuse_if(fold not in folds, f"--fold {fold}: {path} has {some(sorted(set(folds)), 10)}")
        refuse_if("test" in sides, f"--fold would train on the test rows of {path}. Remove them.")
        sides = ["val" if each == fold else "train" for each in folds]
    elif table.titled("fold") and not (any(sides) or args.label_val):
        raise UserError(f"{path} has folds. Give --fold all, or the one to score, as in --fold 1")
    unscored = ["test"] if "val" in sides else []  # such rows need no label

    cells = table.cells(columns[0])
    named = (_labels(cell, multi_label, table.place(row)) for row, cell in enumerate(cells))
    listed: list[Any] = marks or list(named)
    if multi_label:
        listed = label_files.confident(table, listed, columns, names, args)

    for row, (cell, labels) in enumerate(zip(cells, listed, strict=True)):
        if not labels and not multi_label and sides[row] not in unscored:
            advice = f". If {cell!r} is a class, give --multi_label false." if cell else ""
            raise UserError(f"{table.place(row)}: {names[row]} has no label{advice}")
    groups = table.optional(tables.GROUP_TITLE, besides=columns)
    return list(map(Row, names, map(tuple, listed), sides, groups))


def _official_rows(folder: Path, fold: int | None) -> list[Row]:
    """Both sides of one split, from HMDB51's or UCF101's folder of lists."""
    refuse_if(fold is None, f"{folder} has several splits. Choose one, as in --fold 1")
    rows = []
    for file in sorted(folder.glob(f"[!.]*_test_split{fold}.txt")):
        label = file.stem.rpartition("_test_split")[0]
        for *words, tag in map(str.split, tables.read_lines(file)):
            refuse_if(tag not in ("0", "1", "2"), f"{file}: expected lines such as 'name.avi 1'")
            if side := {"1": "train", "2": "val"}.get(tag):  # videos tagged 0 are not used
                rows.append(Row(f"{label}/{' '.join(words)}", (label,), side))
    if rows:
        return rows
    for stem, side in (("trainlist", "train"), ("testlist", "val")):  # "Archery/name.avi 3"
        file = folder / f"{stem}{fold:02d}.txt"
        refuse_if(not file.is_file(), f"--fold {fold}: {folder} has no list for it ({file.name})")
        names = [re.sub(r"\s+\d+$", "", x).replace("\\", "/") for x in tables.read_lines(file)]
        refuse_if(not names, f"{file} is empty")
        rows += [Row(name, (Path(name).parent.name,), side) for name in names]
    return rows


def _labels(cell: str, multi_label: bool | None, place: str) -> tuple[str, ...]:
    if multi_label is False:  # a cell is a label as it stands, even "None" or "a, b"
        return (cell,) if cell else ()
    labels = tables.texts_in(cell, place)
    if labels == [cell]:
        marks = " " if re.fullmatch(r"[\d ]+", cell) else "[,;|]"
        parts = [part.strip("[]'\" ") for part in re.split(marks, cell)]
        labels = [part for part in parts if part not in tables.BLANKS]
    is_one_hot = all(map(_MARK.fullmatch, labels)) and len(set(labels)) < len(labels)
    refuse_if(is_one_hot, f"{place}: {cell!r} marks classes by position. List their names instead.")
    is_unclear = multi_label is None and len(labels) > 1
    refuse_if(is_unclear, f"{place}: is {cell!r} several labels? Give --multi_label true or false.")
    return tuple(labels)
