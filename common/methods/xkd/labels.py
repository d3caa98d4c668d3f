"""Label files: plain tables, and the lists of UCF101, HMDB51, Kinetics, ESC-50 and FSD50K."""

import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from common import log
from common.data.tables import BLANKS, Table, read_lines, texts_in
from common.errors import UserError, refuse_if, some
from common.methods.xkd.media import suffixes_for

# Titles in the order of preference. ESC-50 has a name in "category" and a number in "target".
_PATHS = ["(file)?path", "f(ile)?name", "file", "(video|audio)path", "video|audio", "name", "id"]
_LABELS = ["label", "labels", "category", "classname", "class", "classes", "tags", "tag", "target"]
_HMDB_TAGS = {"1": "train", "2": "val", "0": "unused"}


class Row(NamedTuple):
    name: str  # of a file, as `locate` finds it
    labels: tuple[str, ...] = ()
    split: str | None = None  # "train", "val", "test", "unused", or "fold" until one is chosen
    group: str | None = None  # its files stay on one side of the split


def training_rows(args: Namespace, multi_label: bool | None) -> list[Row]:
    """The rows of --label_train that are used. There are none if class folders give the labels."""
    if not args.label_train or (args.label_train == args.data_dir and args.fold is None):
        return []
    source = Path(args.label_train)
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
    rows = [row for row in rows if row.split != "unused"]
    refuse_if(not rows, f"--label_train: {source} lists no training files")
    return rows


def validation_rows(args: Namespace, multi_label: bool | None) -> list[Row]:
    """All rows of --label_val but those that it marks for training."""
    source = Path(args.label_val)
    has_fold = source.is_dir() or (args.mode == "eval" and "fold" in args.given)
    rows = read_rows(source, args.label_column, multi_label, args.fold if has_fold else None)
    wanted = "val" if any(row.split == "val" for row in rows) else "test"
    rows = [row._replace(split="val") for row in rows if row.split in (wanted, None, "fold")]
    refuse_if(not rows, f"--label_val: {source} lists no validation files")
    return rows


def read_rows(
    path: Path, column: str | None, multi_label: bool | None, fold: int | None
) -> list[Row]:
    if path.is_dir():
        return _official_rows(path, fold)
    if one_list := re.fullmatch(r"(?:trainlist|testlist|.+_test_split)(\d+)\.txt", path.name):
        refuse_if(fold not in (None, int(one_list[1])), f"{path} is not of --fold {fold}")
        return _official_rows(path.parent, int(one_list[1]))

    table = Table(path, suffixes_for(["audio"]))
    is_kinetics = table.titled("youtubeid") and not table.titled(*_PATHS[:-1])
    name_column = table.choose("the title path", "youtube_id" if is_kinetics else None, *_PATHS)
    names = table.names(name_column)
    if is_kinetics:
        clips = zip(names, _numbers(table, "timestart"), _numbers(table, "timeend"), strict=True)
        names = [f"{name}_{start:06d}_{end:06d}" for name, start, end in clips]
    label_column = table.choose("--label_column", column, *_LABELS, besides=[name_column])
    if multi_label is None and label_column in table.titled("labels|classes|tags"):
        multi_label = True
    sides = _sides(table, fold)
    unscored = ["test"] if "val" in sides else []  # such rows need no label
    groups = table.optional("group")
    has_groups = label_column not in table.titled("group")

    rows = []
    for row, cell in enumerate(table.cells(label_column)):
        labels = _labels(cell, multi_label, table.place(row))
        if not labels and not multi_label and sides[row] not in unscored:
            advice = f". If {cell!r} is a class, give --multi_label false." if cell else ""
            raise UserError(f"{table.place(row)}: {names[row]} has no label{advice}")
        rows.append(Row(names[row], labels, sides[row], groups[row] if has_groups else None))
    return rows


def _official_rows(folder: Path, fold: int | None) -> list[Row]:
    """Both sides of one split, from HMDB51's or UCF101's folder of lists."""
    refuse_if(fold is None, f"{folder} has several splits. Choose one, as in --fold 1")
    rows = []
    for file in sorted(folder.glob(f"[!.]*_test_split{fold}.txt")):
        label = file.stem.rpartition("_test_split")[0]
        for *words, tag in map(str.split, read_lines(file)):
            refuse_if(tag not in _HMDB_TAGS, f"{file}: expected lines such as 'name.avi 1'")
            rows.append(Row(f"{label}/{' '.join(words)}", (label,), _HMDB_TAGS[tag]))
    if rows:
        return rows
    for stem, side in (("trainlist", "train"), ("testlist", "val")):  # "Archery/name.avi 3"
        file = folder / f"{stem}{fold:02d}.txt"
        refuse_if(not file.is_file(), f"--fold {fold}: {folder} has no list for it ({file.name})")
        names = [re.sub(r"\s+\d+$", "", line).replace("\\", "/") for line in read_lines(file)]
        refuse_if(not names, f"{file} is empty")
        rows += [Row(name, (Path(name).parent.name,), side) for name in names]
    return rows


def _labels(cell: str, multi_label: bool | None, place: str) -> tuple[str, ...]:
    if multi_label is False:  # a cell is a label as it stands, even "None" or "a, b"
        return (cell,) if cell else ()
    labels = texts_in(cell, place)
    if labels == [cell]:
        parts = [part.strip("[]'\" ") for part in re.split("[,;|]", cell)]
        labels = [part for part in parts if part not in BLANKS]
    are_marks = set(labels) <= {"0", "1", "0.0", "1.0", "false", "true", "False", "True"}
    is_one_hot = are_marks and len(set(labels)) < len(labels)
    refuse_if(is_one_hot, f"{place}: {cell!r} marks classes by position. List their names instead.")
    is_unclear = multi_label is None and len(labels) > 1
    refuse_if(is_unclear, f"{place}: is {cell!r} several labels? Give --multi_label true or false.")
    return tuple(labels)


def _numbers(table: Table, title: str) -> list[int]:
    """A spreadsheet or pandas may have written 5 as 5.0."""
    cells = [re.sub(r"[.,]0+$", "", cell or "") for cell in table.optional(title)]
    for row, cell in enumerate(cells):
        refuse_if(not cell.isdecimal(), f"{table.place(row)} needs a whole number under {title}")
    return [int(cell) for cell in cells]


def _sides(table: Table, fold: int | None) -> list[str | None]:
    """From the column fold if `fold` is given, else from the column split."""
    sides = table.splits()
    if fold is None:
        return ["fold"] * len(sides) if table.titled("fold") and not any(sides) else sides
    folds = _numbers(table, "fold")
    refuse_if(fold not in folds, f"--fold {fold}: {table.path} has {some(sorted(set(folds)), 10)}")
    refuse_if("test" in sides, f"--fold would train on the test rows of {table.path}. Remove them.")
    return ["val" if each == fold else "train" for each in folds]
