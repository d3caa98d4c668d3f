"""Reading tags from sidecars, CSV, COCO instances JSON and ML-Danbooru's JSON."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import log
from common.data.files import write_text
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.limits import NOTE_BYTES
from common.data.locate import locate
from common.data.tables import Row, heading_key, read_json, read_table, read_text
from common.errors import UserError, some

_DISTINCT_TAGS = 2**20  # to cache, since a million images repeat a few thousand tags
_PATH_COLUMN = r"(image|img|file|photo|picture)?(path|name|file|id)?s?"
_TAG_COLUMN = r"(tag|label|class|categor|keyword)(s|es|y|ies)?(name|list|string)?s?\d*"
_SPLIT_COLUMN = r"split(name)?|set|subset|partition"
_BITS, _BOOLEANS = {"0", "0.0", "1", "1.0", ""}, {"false", "true", ""}
_YES = {"1", "1.0", "true"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "": None}
_SPLITS |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")


@dataclass(slots=True)
class Record:
    """One image. Its tags are names, or class indices in the published JSON."""

    name: str  # as the label file spells it
    path: str | None  # None when the image, or its sidecar, is missing
    tags: Sequence[str | int]
    split: str | None = None


@functools.lru_cache(_DISTINCT_TAGS)
def tag_key(tag: str) -> str:
    """Spellings with one key are one tag: `Red_Car` is `red car`."""
    return " ".join(tag.replace("_", " ").casefold().split()) or tag


def read_records(
    images: str | None,
    labels: str | None,
    flags: tuple[str, str] = ("--imgs_train", "--label_train"),
    sidecar_suffix: str = ".txt",
    separator: str | None = None,
    known_tags: Collection[str] = (),
    fallback_folders: Sequence[str] = (),
) -> list[Record]:
    """Detect the format and read it. With no label file, tags come from sidecars.

    With no `images`, those of a label file are sought beside it and in `fallback_folders`.
    """
    if images and not Path(images).is_dir():
        raise UserError(f"{flags[0]}: {images} is not a folder")
    if labels is None:
        assert images
        return _from_sidecars(images, flags, sidecar_suffix)
    file = Path(labels)
    if not file.is_file():
        raise UserError(f"{flags[1]}: {file} is not a file. For sidecars, give only {flags[0]}.")
    if file.suffix.lower() != ".json":
        records = _from_table(file, separator, known_tags)
    elif isinstance(content := read_json(file), list):
        records = _from_published(file, content)
    else:
        records = _from_coco(file, content)
    if not records:
        raise UserError(f"{flags[1]}: {file} lists no images")
    names = [record.name for record in records]
    paths = locate(names, [Path(images)], IMAGE_SUFFIXES) if images else []
    if not any(paths):
        roots = [file.parent, *map(Path, fallback_folders)]
        roots += [Path("/")] if any(name.startswith("/") for name in names) else []
        paths = locate(names, roots, IMAGE_SUFFIXES)
        if not any(paths):
            raise UserError(
                f"none of the {len(names)} images in {file} (the first is {names[0]}) is in "
                f"{images or file.parent}. Point {flags[0]} at their folder."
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
    return list(merged.values())


def write_sidecars(tags: Mapping[Path, Sequence[str]], suffix: str, mode: str) -> None:
    """Write each image's tags beside it. An existing sidecar is kept if `mode` is "new", gains
    the tags that it lacks if "append", and is replaced if "overwrite"."""
    kept = 0
    for image, names in tags.items():
        sidecar = _sidecar(image, suffix)
        if sidecar.exists() and mode == "new":
            kept += 1
            continue
        if sidecar.exists() and mode == "append":
            present = set(map(tag_key, _read_sidecar(sidecar)))
            added = [name for name in names if tag_key(name) not in present]
            names = [text for text in [read_text(sidecar).strip(", \n"), *added] if text]
        write_text(sidecar, ", ".join(names) + "\n")
    log.info(f"wrote {len(tags) - kept} sidecars")
    if kept:
        log.warn(f"kept {kept} existing sidecars. To change them: --sidecars append, or overwrite")


def _sidecar(image: Path, suffix: str) -> Path:
    """a.txt for a.png, unless only a.TXT or a.png.txt exists."""
    names = [image.stem + suffix, image.stem + suffix.upper(), image.name + suffix]
    paths = [image.with_name(name) for name in names]
    return next((path for path in paths if path.is_file()), paths[0])


def _read_sidecar(path: Path) -> list[str]:
    tags = _clean(re.split("[,\n\N{FULLWIDTH COMMA}]", read_text(path, NOTE_BYTES)))
    if len(tags) == 1 and re.search(r"\w; ?\w", tags[0]):
        log.warn_once("separator", f"{path}: {tags[0]!r} is one tag. Put commas between tags.")
    return tags


def _clean(tags: Sequence[str]) -> list[str]:
    return list(filter(None, map(_unescaped, tags)))


@functools.lru_cache(_DISTINCT_TAGS)
def _unescaped(tag: str) -> str:
    return " ".join(re.sub(r"\\([()])", r"\1", tag).split())


def _from_sidecars(folder: str, flags: tuple[str, str], suffix: str) -> list[Record]:
    records = []
    for image in list_images(folder, flags[0]):
        sidecar = _sidecar(image, suffix)
        if sidecar.exists():
            records.append(Record(str(image), str(image), _read_sidecar(sidecar)))
        else:
            records.append(Record(str(sidecar), None, []))
    if not any(record.path for record in records):
        raise UserError(
            f"{flags[0]}: no image in {folder} has a {suffix} file of tags beside it. "
            f"Write those, or name a CSV or JSON file with {flags[1]}."
        )
    return records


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


def _from_coco(file: Path, content: Any) -> list[Record]:
    place = "top level"
    try:
        categories, images, annotations = (
            content[key] for key in ("categories", "images", "annotations")
        )
        place = "categories"
        names = {category["id"]: _clean([category["name"]])[0] for category in categories}
        place = "images"
        tags: dict[Any, list[str]] = {image["id"]: [] for image in images}
        records = [Record(str(image["file_name"]), None, tags[image["id"]]) for image in images]
        if len(tags) < len({record.name for record in records}):
            raise UserError(f"{file}, images: several files have one id, which mixes their tags")
        for number, annotation in enumerate(annotations, 1):
            place = f"annotation {number}"
            tags[annotation["image_id"]].append(names[annotation["category_id"]])
    except (LookupError, TypeError) as error:
        problem = (
            f"no key or id {error}" if isinstance(error, KeyError) else "an empty or wrong value"
        )
        raise UserError(f"{file}, {place}: not COCO instances JSON ({problem})") from error
    return records


def _from_table(file: Path, separator: str | None, known_tags: Collection[str]) -> list[Record]:
    rows = read_table(file)
    header_line, header = rows[0]
    if len(header) < 2:
        raise UserError(f"{file}, line {header_line}: expected two columns, as in 'path,tags'")
    if any(map(_is_image_name, header)):
        header = [""] * len(header)  # there is none
    else:
        rows = rows[1:]
    titles = [heading_key(title) for title in header]

    def titled(pattern: str, among: Sequence[int]) -> list[int]:
        return [i for i in among if titles[i] and re.fullmatch(pattern, titles[i])]

    def holds_only(i: int, values: Collection[str]) -> bool:
        return all(cells[i].casefold() in values for _, cells in rows)

    columns = range(len(header))
    with_files = [i for i in columns if rows and _is_image_name(rows[0][1][i])]
    candidates = with_files or titled(_PATH_COLUMN, columns)
    if not candidates:
        raise UserError(f"{file}, line {header_line}: expected a header, as in 'path,tags'")
    path_column = candidates[0]
    others = [i for i in columns if i != path_column]
    split_column = next(iter(titled(_SPLIT_COLUMN, others)), None)
    if split_column is None and len(others) > 1 and holds_only(others[-1], {"train", "val"}):
        split_column = others[-1]
    others = [i for i in others if i != split_column]
    tag_columns = titled(_TAG_COLUMN, others)

    lists: list[list[str]] = [[] for _ in rows]
    spellings = _BITS, _BOOLEANS  # columns that mix the two hold tags and metadata
    one_hot = any(all(header[i] and holds_only(i, marks) for i in others) for marks in spellings)
    if one_hot and others and (len(others) > 1 or not tag_columns):
        lists = [[header[i] for i in others if row[i].casefold() in _YES] for _, row in rows]
    elif not tag_columns and len(others) != 1:
        cells = [(line, row[i]) for line, row in rows for i in others]
        odd = [(line, cell) for line, cell in cells if cell.casefold() not in _BITS | _BOOLEANS]
        if 0 < len(odd) < len(cells) / 2:
            raise UserError(f"{file}, line {odd[0][0]}: expected 0 or 1, not {odd[0][1]!r}")
        raise UserError(f"{file}, line {header_line}: name the column that holds the tags 'tags'")
    else:
        if unused := [header[i] for i in others if tag_columns and i not in tag_columns]:
            log.info(f"{file}: the columns {some(unused)} are not used")
        for i in tag_columns or others:
            texts = ["" if row[i] in ("NA", "#N/A") else row[i] for _, row in rows]  # R, Excel
            is_kaggle = titles[path_column] == "imagename" and not re.search(
                "[,;|]", "".join(texts)
            )
            split = _split_tags(file, texts, separator or (" " if is_kaggle else None), known_tags)
            lists = [old + new for old, new in zip(lists, split, strict=True)]
    tagged = zip(rows, lists, strict=True)
    return [_record(file, row, path_column, split_column, tags) for row, tags in tagged]


def _is_image_name(cell: str) -> bool:
    return Path(cell).suffix.lower() in IMAGE_SUFFIXES


def _record(
    file: Path, row: Row, path_column: int, split_column: int | None, tags: list[str]
) -> Record:
    line, cells = row
    if not cells[path_column]:
        raise UserError(f"{file}, line {line}: the image's name is empty")
    split = "" if split_column is None else cells[split_column].casefold()
    if split not in _SPLITS:
        raise UserError(f"{file}, line {line}: the split is {split!r}, not train, val or test")
    return Record(cells[path_column], None, tags, _SPLITS[split])


def _split_tags(
    file: Path, cells: list[str], separator: str | None, known_tags: Collection[str]
) -> list[list[str]]:
    """Each cell's tags. The whole column has one separator, since tags may contain the others."""
    if all(cell[:1] + cell[-1:] in ("[]", "") for cell in cells):  # [sky, red car] or ['sky']
        items = [cell[1:-1].split(separator or ",") for cell in cells]
        unquoted = [
            [re.sub(r"""^\s*(['"])(.*)\1\s*$""", r"\2", tag) for tag in row] for row in items
        ]
        return [_clean(row) for row in unquoted]
    if separator is None:
        known = set(map(tag_key, known_tags))
        unknown = [cell for cell in cells if not known or tag_key.__wrapped__(cell) not in known]
        counts = {mark: sum(mark in cell for cell in unknown) for mark in ",;|\n"}
        separator = max(counts, key=lambda mark: counts[mark])
        spaced = [cell for cell in unknown if " " in cell]
        if spaced and not counts[separator] and all(" " not in tag for tag in known_tags):
            separator = " "
            log.warn(
                f"{file}: reading {spaced[0]!r} as several tags. If a space can be part of a tag, "
                "pass --tag_separator ','"
            )
    return [_clean(cell.split(separator)) for cell in cells]
