"""Reading tags from sidecars, tables, COCO instances JSON and ML-Danbooru's JSON."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import log
from common.data import split_folders
from common.data.cells import read_rows
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.limits import NOTE_BYTES
from common.data.locate import locate
from common.data.parallel import each_file
from common.data.tables import Row, read_json, read_text
from common.data.tags.label_tables import LabelTable, is_image_name
from common.data.tags.plausibility import warn_if_implausible
from common.data.tags.sidecars import are_yolo, find_sidecar, sidecar_tags
from common.data.tags.tag_cells import Options, clean_tags
from common.data.tags.tag_scores import Threshold
from common.errors import UserError, some
from common.report import show_reading


@dataclass(slots=True)
class Record:
    """One image. Its tags are names, or indices into the vocabulary."""

    name: str  # as the label file spells it
    path: str | None  # None when the image, or its sidecar, is missing
    tags: Sequence[str | int]
    split: str | None = None
    group: str | None = None


def read_records(
    images: str | None,
    labels: str | None,
    flags: tuple[str, str] = ("--imgs_train", "--label_train"),
    sidecar_suffix: str = ".txt",
    separator: str | None = None,
    known_tags: Collection[str] = (),
    fallback_folders: Sequence[str] = (),
    path_column: str | None = None,
    tag_columns: Sequence[str] = (),
    min_confidence: float | None = None,
    for_other_file: bool = False,
) -> list[Record]:
    """Detect the format and read it. With no label file, tags come from sidecars.

    With no `images`, those of a label file are sought beside it and in `fallback_folders`.
    With `for_other_file`, columns that this file lacks are detected instead.
    """
    if images and not Path(images).is_dir():
        raise UserError(f"{flags[0]}: {images} is not a folder")
    options = Options(
        separator, known_tags, path_column, tag_columns, min_confidence, for_other_file
    )
    if labels is None:
        assert images
        source = f"{images} (its {sidecar_suffix} files)"
        records, notes = _from_sidecars(images, flags, sidecar_suffix, options)
    else:
        source = labels
        file = Path(labels)
        if not file.is_file():
            raise UserError(
                f"{flags[1]}: {file} is not a file. For sidecars, give only {flags[0]}."
            )
        records, notes = _from_file(file, options)
        if not records:
            raise UserError(f"{flags[1]}: {file} lists no images")
        records = _located(records, file, images, flags, fallback_folders)
    found = [record for record in records if record.path]
    first = [
        f"{record.path}: {some(map(repr, record.tags), 8) or 'no tags'}" for record in found[:3]
    ]
    untagged = f"{sum(not record.tags for record in found)} of {len(found)} images have no tags"
    show_reading(f"How {source} was read", [*first, *notes, untagged])
    warn_if_implausible(source, [record.tags for record in found], known_tags)
    return records


def _from_file(file: Path, options: Options) -> tuple[list[Record], list[str]]:
    """The records of a label file, which is known by its content, and notes on how it was read."""
    text = read_text(file)
    start = text[:1_000_000]
    is_one_value = re.match(r'\s*(\{\s*"|\[\s*[\[\]])', start) and not re.search(r"}\s*\n{", start)
    if not is_one_value:
        return _from_table(file, read_rows(file, text), options)
    content = read_json(file, text)
    if isinstance(content, dict) and all(map(is_image_name, content)):  # {"a.png": ["sky"]}
        cells = [[name, x if isinstance(x, str) else json.dumps(x)] for name, x in content.items()]
        return _from_table(file, [(1, row) for row in [["image", "tags"], *cells]], options)
    if isinstance(content, dict) and not {"images", "annotations"} & content.keys():
        return _from_table(file, read_rows(file, text), options)  # JSON Lines, with one line
    given = {"--path_column": options.path_column, "--tag_column": options.tag_columns or None}
    if isinstance(content, list):
        _note_idle(file, given | {"--min_confidence": options.min_confidence}, options)
        return _from_published(file, content), ["ML-Danbooru's JSON"]
    _note_idle(file, given, options)
    return _from_coco(file, content, options), ["COCO instances JSON"]


def _note_idle(source: str | Path, given: dict[str, Any], options: Options) -> None:
    idle = [flag for flag, value in given.items() if value is not None]
    if idle and not options.for_other_file:
        log.warn(f"{source} is no table, so {some(idle)} has no effect on it")


def _from_table(file: Path, rows: list[Row], options: Options) -> tuple[list[Record], list[str]]:
    table = LabelTable(file, _cut_at_spaces(rows) if len(rows[0][1]) == 1 else rows, options)
    columns = zip(table.names, table.tags, table.splits, table.groups, strict=True)
    return [
        Record(name, None, tags, side, group) for name, tags, side, group in columns
    ], table.notes


def _cut_at_spaces(rows: list[Row]) -> list[Row]:
    """Lines of `a.jpg 3`, or CelebA's list: a count, the tags' names, then `a.jpg -1 1`."""
    cut = [(line, cells[0].split()) for line, cells in rows]
    if len(cut) > 1 and rows[0][1][0].isdecimal():
        del cut[0]
    if all(is_image_name(words[0]) for _, words in cut):
        has_tags = any(words[1:] for _, words in cut)
        return (
            [(line, [words[0], " ".join(words[1:])]) for line, words in cut] if has_tags else rows
        )
    (line, header), *below = cut
    if below and len(header) == len(below[0][1]) - 1:
        header = ["path", *header]
    is_table = below and all(len(words) == len(header) for _, words in below)
    return [(line, header), *below] if is_table else rows


def _located(
    records: list[Record],
    file: Path,
    images: str | None,
    flags: tuple[str, str],
    fallback_folders: Sequence[str],
) -> list[Record]:
    """One record for each image, with its path."""
    names = [record.name for record in records]
    paths = locate(names, [Path(images)], IMAGE_SUFFIXES) if images else []
    if not any(paths):
        roots = [file.parent, *map(Path, fallback_folders)]
        roots += [Path("/")] if any(name.startswith("/") for name in names) else []
        paths = locate(names, roots, IMAGE_SUFFIXES)
        if not any(paths):
            raise UserError(
                f"none of the {len(names)} images in {file} (the first is {names[0]}) is in "
                f"{images or file.parent}. Point {flags[0]} at their folder, or "
                "--path_column at their names."
            )
        if images:
            example = next(path for path in paths if path)
            log.warn(f"{flags[0]} {images} has none of the images in {file}; using {example} etc.")
    merged: dict[str, Record] = {}  # an image may have one row for each of its tags
    for record, path in zip(records, paths, strict=True):
        record.path = path
        first = merged.setdefault(path or record.name, record)
        if first.split != record.split:
            raise UserError(f"{file} puts {record.name} in both {first.split} and {record.split}")
        if first is not record:
            first.tags = [*first.tags, *record.tags]
            first.group = first.group or record.group
    return list(merged.values())


def _from_sidecars(
    folder: str, flags: tuple[str, str], suffix: str, options: Options
) -> tuple[list[Record], list[str]]:
    def read(image: Path) -> tuple[str, str | None]:
        sidecar = find_sidecar(image, suffix)
        return str(sidecar), read_text(sidecar, NOTE_BYTES).strip() if sidecar.exists() else None

    images = list_images(folder, flags[0])
    sides, _ = split_folders.read([str(image).removeprefix(folder) for image in images])
    records, sidecars, texts = [], [], []
    for image, side, (sidecar, text) in zip(images, sides, each_file(read, images), strict=True):
        if text is not None:
            records.append(Record(str(image), str(image), []))
            sidecars.append(sidecar)
            texts.append(text)
        elif side != "mask":
            records.append(Record(sidecar, None, []))
    if not sidecars:
        raise UserError(
            f"{flags[0]}: no image in {folder} has a {suffix} file of tags beside it. "
            f"Write those, give --sidecar_suffix, or name a CSV or JSON file with {flags[1]}."
        )
    given = {"--path_column": options.path_column, "--tag_column": options.tag_columns or None}
    _note_idle(folder, given, options)

    notes = [f"{texts.count('')} blank sidecars of {len(texts)}"]
    if are_yolo(texts):
        notes.append("YOLO boxes, whose class ids are the tags")
    tags = sidecar_tags(folder, sidecars, texts, options)
    for record, row in zip((record for record in records if record.path), tags, strict=True):
        record.tags = row
    return records, notes


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _from_published(file: Path, content: list[Any]) -> list[Record]:
    records = []
    for number, entry in enumerate(content, 1):
        match entry:
            case [identity, str(), list(tags)] if all(map(_is_whole_number, [identity, *tags])):
                # Without its suffix: the published trainer ignores that, and reads WebP.
                records.append(Record(f"{identity % 1000:04d}/{identity}", None, tags))
            case _:
                raise UserError(
                    f'{file}, record {number}: expected [id, "png", [class indices]], '
                    f"not {str(entry)[:80]}"
                )
    return records


def _from_coco(file: Path, content: Any, options: Options) -> list[Record]:
    threshold = Threshold(str(file), options.min_confidence, options.for_other_file)
    place = "top level"
    try:
        categories, images, annotations = (
            content[key] for key in ("categories", "images", "annotations")
        )
        place = "categories"
        names = {
            _coco_id(category["id"]): clean_tags([category["name"]])[0] for category in categories
        }
        place = "images"
        tags: dict[Any, list[str]] = {_coco_id(image["id"]): [] for image in images}
        records = [Record(str(x["file_name"]), None, tags[_coco_id(x["id"])]) for x in images]
        if len(tags) < len({record.name for record in records}):
            raise UserError(f"{file}, images: several files have one id, which mixes their tags")
        for number, annotation in enumerate(annotations, 1):
            place = f"annotation {number}"
            name = names[_coco_id(annotation["category_id"])]
            image_tags = tags[_coco_id(annotation["image_id"])]
            score = annotation.get("score")
            if score is None or threshold.is_present(float(score)):
                image_tags.append(name)
    except (LookupError, TypeError, ValueError) as error:
        problem = (
            f"no key or id {error}" if isinstance(error, KeyError) else "an empty or wrong value"
        )
        raise UserError(f"{file}, {place}: not COCO instances JSON ({problem})") from error
    threshold.warn()
    return records


def _coco_id(value: Any) -> Any:
    """7, 7.0, "7" and "007" are one id."""
    is_number = isinstance(value, str) and re.fullmatch(r"\d{1,100}(\.0)?", value)
    return int(value.removesuffix(".0")) if is_number else value
