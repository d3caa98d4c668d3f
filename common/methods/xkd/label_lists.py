"""Label files: plain tables, and the lists of UCF101, HMDB51, Kinetics, ESC-50 and FSD50K."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from common import log
from common.data.cells import BLANKS, parse_cell
from common.data.split_folders import split_of
from common.data.tables import heading_key, read_table, read_text
from common.errors import UserError, refuse_if, some
from common.methods.xkd.media import suffixes_for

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
