"""Tags of images, from label files, sidecars and folders. docs/formats.md shows the forms."""

import functools
import json
import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, permutations, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from common import distributed, log
from common.data import split_folders, tables
from common.data.images import IMAGE_SUFFIXES, list_images
from common.data.locate import locate
from common.data.tables import BLANKS, NOTE_BYTES, Table, heading_key, parse_cell, read_text
from common.errors import UserError, refuse_if, some
from common.report import show_reading

Tags = list[Any]  # an image's names, class numbers, or pairs of a name and its score
_IMAGE_TITLE = r"(image|img|file|photo|picture)(path|name|file|filename|id|index)?s?"
_TAG_TITLE = r"(tag|label|class|categor|keyword)(s|es|y|ies)?(name|list|string)?s?\d*"
_CLASS_KEY = "(tag|label|class|category)(ids?)?|target|id"
_OTHER_TAG_TITLE = rf"(?!num|has|n(tag|label)).*(tag|label)s?|{_CLASS_KEY}|targets|objects|shapes"
_SCORE_TITLE = r"(confidence|conf|score|prob)s?|probabilit(y|ies)|(is)?present|presence"
_MAY_BE_NO_TAG = rf"{tables.GROUP_TITLE}|(sample|class)?weights?|k?fold|is(train|val|valid|test)"
_WORD_SCORES = {"true": 1, "yes": 1, "false": 0, "no": 0}
_FACE = re.compile(r"(?<!\S)(;\w|([^\w\s,]|_){2,})(?!\S)")  # ;d and :| hold no separator
_SIDECAR_MARKS = "[\n,\N{FULLWIDTH COMMA}]"
_BARS = r"\s*\|\|\|\s*"  # kohya's mark after the tags that are not to be shuffled
_IN_SIDECAR = re.compile(f"{_SIDECAR_MARKS}|{_BARS}")
_GIVE_SEPARATOR = "Give --tag_separator, such as ',' or ' ', and for a table check --tag_column."
_SAMPLE = 20_000  # cells that are enough to tell the separator
_WHOLE = re.compile(r"-?\d+(\.0*)?")
_PREDICTION = re.compile(r'\{("(\\.|[^"\\])*": (0\.\d+|1\.0|\S+e-\d+)(, )?)*\}')
_ODD_TAG = re.compile(r"""[][{}";|/]\w\w|\w\w[][{}";|/]|\d\.\d|_\w+ | \w+_""")
_YOLO_BOX = re.compile(r"\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4,}\s*")


@dataclass(slots=True)
class Record:
    """One image. Its tags are names, or indices into the vocabulary."""

    name: str  # as the label file spells it
    path: str | None  # None when the image, or its sidecar, is missing
    tags: list[Any]
    split: str | None = None
    group: str | None = None


def read_records(
    images: str | None,
    labels: str | None,
    args: Namespace,
    flags: tuple[str, str] = ("--imgs_train", "--label_train"),
    known_tags: Collection[str] = (),
    fallback_folders: Sequence[str] = (),
    for_other_file: bool = False,
) -> list[Record]:
    """All ranks call this. With no `labels`, tags come from sidecars, or else from class folders.
    Images that are not in `images` are sought beside the file and in `fallback_folders`. If the
    flags in `args` were given `for_other_file`, columns that this one lacks are detected."""
    refuse_if(images and not Path(images).is_dir(), f"{flags[0]}: {images} is not a folder")
    known = set(known_tags)
    if labels:
        records = _from_table(as_table(labels, IMAGE_SUFFIXES), args, known, for_other_file)
        records = _located(records, labels, images, fallback_folders, flags[0], args)
    else:
        if (args.path_column or args.tag_column) and not for_other_file:
            log.warn("--path_column and --tag_column have no effect on sidecars")
        records = _from_sidecars(str(images), args, known, flags[0])

    first = [f"{each.name}: {some(map(repr, each.tags), 8)}" for each in records[:3]]
    untagged = f"{sum(not each.tags for each in records)} of {len(records)} images have no tags"
    show_reading(f"How {labels or images} was read", [*first, untagged])
    # A real list has a few odd tags, such as fate/zero. A misread file has many, or none twice.
    uses = [str(tag) for each in records for tag in each.tags]
    new = set(uses) - known
    odd = list(filter(_ODD_TAG.search, new))
    is_unlikely = 5 * len(odd) > len(set(uses)) or len(new) > max(10, 0.95 * len(uses))
    if is_unlikely and not args.tag_separator:
        problem = f"{labels or images} gives unlikely tags, such as {min(odd or new)!r}"
        _refuse_if_new(problem, _GIVE_SEPARATOR, args)
    return records


def _refuse_if_new(problem: str, advice: str, args: Namespace) -> None:
    """A stored run keeps its reading of its own data."""
    is_own = args._flags.training or (args.mode == "eval" and not args.given & args._flags.data)
    refuse_if(not (args.is_stored and is_own), f"{problem}. {advice}")
    log.warn(problem)


@functools.lru_cache(2**20)  # a million images repeat a few thousand tags
def tag_key(tag: str) -> str:
    """Spellings with one key are one tag: `Red_Car` is `red car`."""
    return " ".join(tables.as_seen(tag).replace("_", " ").casefold().split()) or tag


def with_spaces(tag: str) -> str:
    """`red_car` as `red car`. A face such as `<o>_<o>` has no word, and keeps its underscore."""
    return tag.replace("_", " ") if re.search(r"[^\W_]{2}", tag) else tag


@functools.lru_cache(2**20)
def clean_tag(tag: Any) -> Any:
    """Prompts escape brackets, as in `saber \\(fate\\)`. The face `\\(^o^)/` has an arm instead."""
    if isinstance(tag, tuple):
        return clean_tag(tag[0]), tag[1]
    tag = " ".join(tag.split())
    return tag if tag.endswith(")/") else re.sub(r"\\([()])", r"\1", tag)


# ------------------------------------------------------------------------------------- sidecars


def find_sidecar(image: Path, suffix: str) -> Path:
    """a.txt for a.png, unless only a.TXT or a.png.txt exists."""
    names = [image.stem + suffix, image.stem + suffix.upper(), image.name + suffix]
    paths = [image.with_name(name) for name in names]
    return next((path for path in paths if path.is_file()), paths[0])


def sidecar_text(tags: Sequence[str], old: str = "") -> str:
    """The `old` text of a sidecar, with those of `tags` that it lacks. It becomes a JSON list if
    one of them would not be read back from between commas, such as `tench, Tinca tinca`."""
    old = old.strip(", \n")
    is_list = isinstance(listed := parse_cell(old), list)
    kept = listed if is_list else [*map(str.strip, _IN_SIDECAR.split(old))]
    keys = {tag_key(clean_tag(str(tag))) for tag in kept}
    added = [tag for tag in tags if tag_key(clean_tag(tag)) not in keys]
    separator = "\n" if "\n" in old and "," not in old else ", "
    text = separator.join([old, *added] if old else added)
    is_cut = any(map(_IN_SIDECAR.search, added))
    is_cut |= "," not in text and any(re.search("[;|]", _FACE.sub("", tag)) for tag in added)
    if is_list or is_cut or text in BLANKS - {""} or text[:1] + text[-1:] in ("[]", "{}"):
        text = json.dumps([*filter(None, kept), *added], ensure_ascii=False)
    return text + "\n"


def _from_sidecars(folder: str, args: Namespace, known: set[str], flag: str) -> list[Record]:
    def read(image: Path) -> tuple[Path, str | None]:
        path = find_sidecar(image, suffix)
        return path, read_text(path, NOTE_BYTES, is_xml).strip() if path.exists() else None

    images, suffix = list_images(folder, flag), args.sidecar_suffix
    is_xml = suffix.lower().endswith(".xml")
    sidecars = distributed.shared_map(read, images)
    texts = {path: text for path, text in sidecars if text is not None}
    if not texts:
        problem = f"{flag}: no image in {folder} has a {suffix} file of tags beside it"
        has_others = any(find_sidecar(images[0], other).exists() for other in (".caption", ".tags"))
        refuse_if(suffix != ".txt" or has_others, f"{problem}. Check --sidecar_suffix.")
        return _from_class_folders(images, folder, known)
    lines = filter(None, chain.from_iterable(map(str.splitlines, texts.values())))
    if all(map(_YOLO_BOX.fullmatch, lines)) and any("." in text for text in texts.values()):
        rows = [re.findall(r"^\d+", text, re.MULTILINE) for text in texts.values()]
    elif is_xml:
        rows = [_voc_objects(path, text) for path, text in texts.items()]
    else:
        rows = _read_cells([*texts.values()], folder, args, known, "sidecars")
    rows = _with_ids(_reaching(rows, args.min_confidence, folder), known)
    tags = dict(zip(texts, rows, strict=True))
    sides, _ = split_folders.read([str(image).removeprefix(folder) for image in images])
    return [
        Record(str(image), str(image), tags[path]) if path in tags else Record(str(path), None, [])
        for image, (path, _), side in zip(images, sidecars, sides, strict=True)
        if path in tags or side != "mask"
    ]


def _from_class_folders(images: list[Path], folder: str, known: set[str]) -> list[Record]:
    for root in (folder, os.path.commonpath(images)):  # an archive may unpack to pets/pets/dog/
        sides, classes = split_folders.read([str(image).removeprefix(root) for image in images])
        names = set(map(tag_key, classes)) - {""}
        if len(names) > 1 or names & set(map(tag_key, known)):
            break
    else:
        problem = f"{folder} has no .txt files of tags, and no two folders of classes"
        raise UserError(f"{problem}. Give --sidecar_suffix, or a label file.")
    log.info(f"{folder} has no .txt files, so its {len(names)} folders are classes")
    return [
        Record(str(image), str(image), [name] if name else [])
        if name or side == "test"
        else Record(f"a class folder for {image}", None, [])
        for image, side, name in zip(images, sides, classes, strict=True)
        if side != "mask"
    ]


def _voc_objects(path: Path, text: str) -> Tags:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not valid XML ({error})") from error
    refuse_if(root.tag != "annotation", f"{path} is not Pascal VOC's XML")
    return [clean_tag(name.text) for name in root.findall("object/name") if name.text]


# --------------------------------------------------------------------------------------- tables


def as_table(file: str | Path, suffixes: Collection[str]) -> Table:
    """Any table, or COCO's JSON, or a list with spaces between its cells."""
    table = Table(file, suffixes)
    if table.is_json and {"images", "annotations"} <= set(table.header):
        rows = _coco_rows(file, dict(zip(table.header, table.rows[0][1], strict=True)))
        return Table(file, rows=list(enumerate([["path", "tags"], *rows])))
    if len(table.header) > 1 or table.is_json:
        return table
    table.lacks_header()  # spaces separate the cells
    lines = [(line, cells[0].split()) for line, cells in table.rows if not cells[0].isdecimal()]
    if all(Path(words[0]).suffix.lower() in suffixes for _, words in lines):  # a.jpg 3 17
        pairs = [(line, [words[0], " ".join(words[1:])]) for line, words in lines]
        return Table(file, rows=[(0, ["path", "tags"]), *pairs])
    if len(lines[0][1]) < len(lines[-1][1]):  # CelebA: a count, the tags' names, then a.jpg -1 1
        lines[0][1].insert(0, "path")
    refuse_if(len({len(words) for _, words in lines}) > 1, f"{file}: expected columns: path,tags")
    return Table(file, suffixes, lines)


def _coco_rows(file: str | Path, content: dict[str, Any]) -> list[list[Any]]:
    def key(identity: object) -> str:  # 7, 7.0 and "007" are one id
        return re.sub(r"^0*(\d+)(\.0)?$", r"\1", str(identity))

    try:
        names = {key(each["id"]): clean_tag(each["name"]) for each in content["categories"]}
        files = {key(each["id"]): each["file_name"] for each in content["images"]}
        distinct = {each["file_name"] for each in content["images"]}
        refuse_if(len(files) < len(distinct), f"{file}: several images have one id")
        tags: dict[str, Tags] = {identity: [] for identity in files}
        for each in content["annotations"]:
            name = [names[key(each["category_id"])]]
            tags[key(each["image_id"])] += _with_scores(name, each.get("score"))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} is not COCO instances JSON ({error!r})") from error
    return [[files[identity], tags[identity]] for identity in files]


def _from_published(table: Table) -> Iterator[Record]:
    """ML-Danbooru's names get no suffix, since its trainer ignores that and reads WebP."""
    for row, (_, entry) in enumerate(table.rows):
        match entry:
            case [int(identity), str(), list(tags)] if all(type(x) is int and x >= 0 for x in tags):
                yield Record(f"{identity % 1000:04d}/{identity}", None, tags)
            case _:
                raise UserError(f'{table.place(row)}: expected [id, "png", [class indices]]')


def _from_table(table: Table, args: Namespace, known: set[str], is_other: bool) -> list[Record]:
    def applies(name: str | None) -> bool:
        is_here = name and (name.isdecimal() or table.titled(re.escape(heading_key(name))))
        return bool(is_here if is_other else name)

    if table.is_json and not any(table.header):
        return list(_from_published(table))
    chosen = args.path_column if applies(args.path_column) else ""
    if chosen.isdecimal() and not table.titled(_IMAGE_TITLE, "path|name|id", _TAG_TITLE):
        table.lacks_header()
    files = [] if chosen else table.files_in()
    path = files[0] if files else table.path_column(chosen, _IMAGE_TITLE, "path|name|id")
    names = table.names(path)
    if len(table.header) > 2 and set(table.cells(-1)) <= {"train", "val"}:
        table.header[-1] = "split"

    columns = [table.choose("--tag_column", x) for x in filter(applies, args.tag_column or ())]
    splits, groups = table.splits(besides=columns), table.optional(tables.GROUP_TITLE, columns)
    advice = "" if columns else "Name all columns of tags with --tag_column."
    columns = columns or _tag_columns(table, path, args)
    used = some(table.header[i] or i + 1 for i in columns)
    log.info(f"{table.path}: images from the column {table.header[path]}, and tags from {used}")
    if rows := marked(table, columns, advice, args):
        rows = _reaching(rows, args.min_confidence, table.path)
    else:
        rows = confident(table, _listed(table, columns, args, known, names), columns, names, args)
    return list(map(Record, names, repeat(None), _with_ids(rows, known), splits, groups))


def _tag_columns(table: Table, path: int, args: Namespace) -> list[int]:
    groups = table.titled(tables.GROUP_TITLE)
    taken = [path, *groups, *table.titled(tables.SPLIT_TITLE)]
    ids = table.titled(r"|unnamed\d+|index|idx|(image|patient|subject|study)?id")
    free = table.titled(".*", besides=taken + ids) or table.titled(".*", besides=taken)
    if _is_column_per_tag(table, free, args):
        return sorted(free + groups) if _is_column_per_tag(table, free + groups, args) else free
    titled = table.titled(_TAG_TITLE, besides=taken)
    for numbers, names in permutations(titled, 2) if len(titled) == 2 else ():
        pairs = set(zip(table.cells(numbers), table.cells(names), strict=True))
        is_one_to_one = len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
        if is_one_to_one and all(map(_WHOLE.fullmatch, dict(pairs))):  # label and label_name
            return [names]
    likely = table.titled(_OTHER_TAG_TITLE, besides=taken + ids)
    likely = [i for i in likely if not _is_column_per_tag(table, [i], args)]
    if not titled and len(likely or free) != 1:
        advice = f"name its columns of tags with --tag_column: {some(table.header, 30)}"
        raise UserError(f"{table.path}: {advice}. If they hold scores, give --min_confidence.")
    return titled or likely or free


def _is_column_per_tag(table: Table, columns: list[int], args: Namespace) -> bool:
    is_class = len(columns) == 1 and columns[0] in table.titled(_TAG_TITLE, "categoryid|value")
    if is_class or not columns or not all(table.header[i] for i in columns):
        return False
    cells = set(chain.from_iterable(map(table.cells, columns))) - BLANKS
    # Columns that mix two of these spellings hold tags and other data.
    spellings = [r"(-?1|0)(\.0+)?([eE]\+00)?", "(?i)true|false", "(?i)yes|no"]
    if args.min_confidence is not None and not table.titled(_TAG_TITLE, _SCORE_TITLE):
        spellings.append(r"[-+.\de]+")
    return any(all(re.fullmatch(spelling, cell) for cell in cells) for spelling in spellings)


def marked(table: Table, columns: list[int], advice: str, args: Namespace) -> list[Tags]:
    """Each row's scored tags, if each tag has a column. `advice` comes with guessed columns."""
    if not _is_column_per_tag(table, columns, args):
        return []
    if advice and (odd := [table.header[i] for i in table.titled(_MAY_BE_NO_TAG) if i in columns]):
        _refuse_if_new(f"{table.path}: the column {odd[0]} may be a tag, or not", advice, args)
    rows: list[Tags] = [[] for _ in table.rows]
    for column in columns:
        cells = table.cells(column)
        marks = {cell: (table.header[column], _score(cell)) for cell in set(cells) - BLANKS}
        for row, cell in zip(rows, cells, strict=True):
            if cell in marks and marks[cell][1] > 0:
                row.append(marks[cell])
    return rows


def _listed(
    table: Table, columns: list[int], args: Namespace, known: set[str], names: list[str]
) -> list[Tags]:
    is_row_per_tag = _is_row_per_tag(table, names)
    rows: list[Tags] = [[] for _ in names]
    for column in columns:
        cells = table.cells(column)
        is_number = any(cells) and all(re.fullmatch(r"[-.\d]*", cell) for cell in cells)
        if is_number and len(columns) > 1 and column not in table.titled(_TAG_TITLE, ""):
            raise UserError(f"{table.path}: --tag_column needs 0 or 1 in each, or --min_confidence")
        is_class = column in table.titled(r"(tag|label|class|category)(name)?\d*")
        kind = "tag" if is_row_per_tag else "class" if is_class else "list"
        is_kaggle = table.titled("imagename") and not re.search("[,;|]", "".join(cells))
        if column in table.titled("tagstring.*") or (kind == "list" and is_kaggle):
            kind = "words"
        more = _read_cells(cells, str(table.path), args, known, kind)
        rows = [old + new for old, new in zip(rows, more, strict=True)]
    return rows


def _is_row_per_tag(table: Table, names: list[str]) -> bool:
    return len(set(names)) < 0.9 * len(names) or bool(table.titled("xmin|bbox"))


def confident(
    table: Table, rows: Any, columns: list[int], names: list[str], args: Namespace
) -> Any:
    """Of each row's labels from `columns`, those that no column of scores denies."""
    rows, least = list(map(list, rows)), args.min_confidence
    scored = [i for i in table.titled(_SCORE_TITLE, besides=columns) if any(table.cells(i))]
    cells = table.cells(scored[0]) if scored and least != 0 else []
    may_be_rating = cells and scored[0] in table.titled("score") and "[" not in cells[0]
    if may_be_rating and not _is_row_per_tag(table, names):
        are_shares = all(re.fullmatch(r"0?([.,]\d.*)?|1([.,]0*)?", cell) for cell in cells)
        is_confidence = least or (are_shares and re.search("[2-9]", "".join(cells)))
        if not is_confidence or max(map(len, rows)) > 1:
            log.info(f"{table.path}: its score may rate the image, so every tag is kept")
            cells = []
    for row, cell in enumerate(cells):
        try:
            rows[row] = _with_scores(rows[row], parse_cell(cell))
        except ValueError as error:
            problem = f"{table.place(row)}: expected a score for each tag, not {cell!r}"
            raise UserError(f"{problem}. --min_confidence 0 ignores the column.") from error
    # Our predictions list only the tags that passed their own threshold.
    is_ours = table.header == ["path", "tags"] and all(map(_PREDICTION.fullmatch, table.cells(1)))
    return _reaching(rows, 1e-9 if is_ours and least is None else least, table.path)


def _located(
    records: list[Record], file: str, images: Any, fallbacks: Sequence[str], flag: str, args: Any
) -> list[Record]:
    """One record for each image, with its path."""
    names = [record.name for record in records]
    paths = locate(names, [Path(images)], IMAGE_SUFFIXES) if images else []
    if not any(paths):
        paths = locate(names, [Path(file).parent, *map(Path, fallbacks), Path("/")], IMAGE_SUFFIXES)
        problem = f"{images or 'its folder'} has none of the {len(names)} images in {file}"
        advice = f"Point {flag} at their folder, or --path_column at their names."
        refuse_if(not any(paths), f"{problem}, such as {names[0]}. {advice}")
        if flag.lstrip("-") in args.given:
            _refuse_if_new(f"{problem}, which lie elsewhere", f"Leave out {flag} for those.", args)
    merged: dict[str, Record] = {}  # an image may have one row for each of its tags
    for each, path in zip(records, paths, strict=True):
        first = merged.setdefault(path or each.name, Record(each.name, path, [], each.split))
        refuse_if(first.split != each.split, f"{file} puts {each.name} in two splits")
        first.tags += each.tags
        first.group = first.group or each.group
    return list(merged.values())


# ---------------------------------------------------------------------------------------- cells


def _read_cells(
    cells: list[str], source: str, args: Namespace, known: set[str], kind: str
) -> list[Tags]:
    """All cells have one separator, since tags may contain the others. `kind` is what the cells
    should hold: a "list", "words", a "class", one "tag" of several rows, or "sidecars"."""
    blanks = BLANKS - known
    values = [None if cell in blanks else parse_cell(cell, source) for cell in cells]
    # A column of dicts of numbers is like {"sky": 0.9}, unless most are like {"label": 3}.
    dicts: list[Any] = [value for value in values if _holds_scores(value)]
    ids = [x[key] for x in dicts for key in _keys(x, _CLASS_KEY) if x[key] % 1 == 0]
    are_marks = all(len(x) > 1 and set(x.values()) <= {0, 1} for x in dicts)
    are_scores = are_marks or 2 * len(ids) <= len(dicts)
    try:
        values = [_tags_in(x, are_scores) if isinstance(x, list | dict) else x for x in values]
    except (ValueError, TypeError) as error:
        raise UserError(f"{source}: cannot read its tags and scores ({error})") from error

    texts = [value for value in values if isinstance(value, str) and value]
    is_bracketed = all(text[0] + text[-1] in ("[]", "{}") for text in texts)  # [sky, red car]
    bars = [] if any("|||" in tag for tag in known) else [_BARS]
    texts = [part for text in texts for part in re.split(_BARS, text)] if bars else texts
    marks = args.tag_separator or ("," if is_bracketed else None)
    marks = marks or _separator(texts, source, args, known, kind)
    pattern = "|".join([*bars, r"\s" if marks == " " else re.escape(marks)])
    if kind == "sidecars":
        pattern += "|\n" if args.tag_separator else f"|{_SIDECAR_MARKS}"
    rows = []
    for value in values:
        if isinstance(value, str):
            value = re.split(pattern, value[1:-1].replace('"', "") if is_bracketed else value)
        rows.append(list(filter(None, map(clean_tag, value or ()))))
    return rows


def _separator(texts: list[str], source: str, args: Namespace, known: set[str], kind: str) -> str:
    """The mark that most cells hold, or else a space if the words look like tags."""
    keys = set(map(tag_key, known))
    texts = [text for text in texts[:: 1 + len(texts) // _SAMPLE] if tag_key(text) not in keys]
    faceless = [_FACE.sub("", text) for text in texts]
    counts = {mark: sum(mark in x for x in faceless) for mark in ",;|\n\t\N{FULLWIDTH COMMA}"}
    mark = max(counts, key=counts.__getitem__)
    spaced = [text for text in texts if " " in text]
    has_underscores = any(re.search(r"[^\W_]_\w", text) for text in spaced)
    # A rare mark belongs to a name, such as steins;gate.
    if kind == "words" and 2 * counts[mark] < len(spaced):
        return " "
    if has_underscores and 10 * counts[mark] < len(spaced):
        mark = ","
    elif counts[mark]:
        return "," if kind == "sidecars" and 10 * counts[mark] < len(texts) else mark
    if not spaced or any(" " in tag for tag in known):
        return mark
    words = set(" ".join(texts).split())
    recur = len(words) < len(set(texts))  # as in combinations of a few tags
    are_tags = all(_WHOLE.fullmatch(word) or tag_key(word) in keys for word in words)
    is_cut = kind == "list" or (kind == "class" and recur)
    if are_tags or (has_underscores and (recur or is_cut)):
        return " "
    if is_cut or recur:
        _refuse_if_new(f"{source}: {spaced[0]!r} may be one tag or several", _GIVE_SEPARATOR, args)
    return " " if is_cut else mark


def _tags_in(value: Any, are_scores: bool = False, is_item: bool = False) -> Any:
    """The tags in a list or an object, or else the text in it that is still to be cut."""
    match value:
        case None:
            return []
        case [str(tag), int(score) | float(score)] | [float(score), str(tag)]:
            return [(tag, score)]
        case list():
            return [tag for item in value for tag in _tags_in(item, is_item=True)]
        case dict() if _holds_scores(value) and (are_scores or not _keys(value, _CLASS_KEY)):
            return list(value.items())
        case dict():
            own = r"(tag|label|keyword)s?(name|list|string)?s?|(class|category)names?"
            keys = _keys(value, f"{own}|name" if is_item else own, _TAG_TITLE, _OTHER_TAG_TITLE)
            if not keys:
                raise ValueError(f"expected a key 'tags' in {str(value)[:80]}")
            key = min(keys, key=lambda key: (isinstance(value[key], int), key.lower() == "name"))
            stated = next(map(value.get, _keys(value, _SCORE_TITLE)), None)
            # Beside "tags", a single score rates the image.
            if is_item or isinstance(stated, list) or (type(stated) is float and key[-1] != "s"):
                return _with_scores(_tags_in(value[key], True), stated)
            return value[key] if isinstance(value[key], str) else _tags_in(value[key], True)
    return [str(int(value) if isinstance(value, bool) else value)]


def _keys(value: dict[str, Any], *patterns: str) -> list[str]:
    """Those that fit the first pattern that any fits."""
    fits = ([key for key in value if re.fullmatch(x, heading_key(key))] for x in patterns)
    return next(filter(None, fits), [])


def _holds_scores(value: Any) -> bool:
    numbers = value.values() if isinstance(value, dict) else [None]
    return all(isinstance(number, int | float) and number <= 100 for number in numbers)


def _score(value: Any) -> float:
    text = str(value).lower().replace(",", ".").removesuffix("%")
    return float(_WORD_SCORES.get(text, text))


def _with_scores(tags: Tags, scores: Any) -> Tags:
    """`scores` is one for all of the tags, or a list with one for each. A blank one is sure."""
    pairs = zip(tags, scores if isinstance(scores, list) else [scores] * len(tags), strict=True)
    return [tag if str(score) in BLANKS else (tag, _score(score)) for tag, score in pairs]


def _reaching(rows: list[Tags], least: float | None, source: object) -> list[Tags]:
    """The names of the tags that have no score, or one that reaches --min_confidence."""
    scores = [tag[1] for tag in chain.from_iterable(rows) if isinstance(tag, tuple) and tag[1] > 0]
    are_large = 2 * sum(score > 1 for score in scores) > len(scores)
    is_percent = are_large and 50 <= max(scores) <= 100
    limit = (0.5 if least is None else least) * (100 if is_percent else 1)
    if least is None and (low := sum(score < limit for score in scores)):
        log.info(f"{source}: {low} tags score below {limit:g}, and are absent (--min_confidence)")
    if least and not scores:
        log.info(f"{source} has no scores, so --min_confidence has no effect on it")
    for row in rows:
        kept = [tag for tag in row if isinstance(tag, str) or tag[1] >= limit or least == 0]
        row[:] = [tag if isinstance(tag, str) else tag[0] for tag in kept]
    return rows


def _with_ids(rows: list[Tags], known: set[str]) -> list[Tags]:
    """Tags that are all numbers are class ids, or a 0 or 1 for each class."""
    distinct = set(chain.from_iterable(rows))
    if not all(map(_WHOLE.fullmatch, distinct)):
        return rows
    ids = {tag: tag if tag in known else tag.partition(".")[0] for tag in distinct}
    lengths = {len(row) for row in rows if row}
    if set(ids.values()) <= {"-1", "0", "1"} and len(lengths) == 1 and lengths != {1}:
        return [[place for place, tag in enumerate(row) if ids[tag] == "1"] for row in rows]
    return [list(map(ids.get, row)) for row in rows]
