"""The captions of each video, from a table or from text files, and the prompts to sample."""

import csv
import json
import os
import re
import unicodedata
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from common import distributed, log
from common.data.cells import BLANKS, find_column, parse_cell, read_rows
from common.data.images import read_image
from common.data.limits import NOTE_BYTES
from common.data.parallel import each_file
from common.data.split_folders import split_of
from common.data.tables import Row, heading_key, read_json, read_lines, read_text
from common.data.video import VIDEO_SUFFIXES
from common.errors import UserError, refuse_if, some
from common.methods.mmvid.footage import square
from common.report import show_reading

NO_CAPTION = "a video"  # every video's caption with --video_only
_PATH = r"((video|file|clip|gif)?(path|name|id|key)|video|file|clip|folder)"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_BLANKS = BLANKS - {"null"}  # which --caption_dropout teaches as the empty prompt
CAPTION_HEADING = r"(caption|text|prompt|description|sentence|transcript)s?\d*"
_JSON_FORMS = (
    "We read JSON Lines, a list of objects, a map of name to caption or captions, "
    "MSR-VTT's file, and for prompts a list of texts."
)
_NOT_CAPTIONS = {
    "numbers": r"[-+\[(]*\d[-+\d\s.,:eE\])]*",
    "URLs": r"\w+://\S+",
    "file names": r"(?i)\S+\.(mp4|avi|mov|mkv|webm|gif|jpe?g|png|txt|json|npy)",
}


class Placement(NamedTuple):
    """What a table's columns `split` and `group` say of a video."""

    side: str | None = None
    group: str | None = None


class Reading(NamedTuple):
    captions: list[list[str]]  # each video's alternatives
    blanks: int  # cells or lines that hold no caption
    unknown: list[str]  # names in a table that are none of the videos
    placements: dict[int, Placement]  # of the videos that a table lists, by their number


def _spellings(path: Path) -> list[tuple[str, str]]:
    """A video's path from strict to loose: as it is, without its suffix, and in any letter case."""
    text = unicodedata.normalize("NFC", os.path.normpath(str(path).replace("\\", "/")))
    stem, suffix = os.path.splitext(text)
    stem = stem if suffix.lower() in VIDEO_SUFFIXES else text
    return [("exact", text), ("stem", stem), ("any case", stem.casefold())]


def _find_columns(
    header: list[str], path_column: str | None, caption_column: str | None, file: str | Path
) -> tuple[list[int], list[int]]:
    """The numbers of the columns of names, and of captions. Either list may be empty."""
    texts = caption_columns(header, caption_column, file)
    if path_column:
        names = [find_column(header, path_column, "--path_column", file)]
        refuse_if(caption_column and names == texts, "--path_column and --caption_column are equal")
        texts = [column for column in texts if column not in names]
    else:
        names = [column for column in columns(header, _PATH) if column not in texts]
    if len(header) == 2 and len(names) + len(texts) == 1:  # one known heading implies the other
        return names or [1 - texts[0]], texts or [1 - names[0]]
    return names, texts


def _placement(side: str, group: str, place: str) -> Placement:
    is_known = side in BLANKS or split_of(side)
    refuse_if(not is_known, f"{place}: the split must be train, val or test, not {side!r}")
    return Placement(split_of(side), None if group in BLANKS else group)


def match_captions(
    file: str | Path,
    videos: Sequence[Path],
    roots: Sequence[Path],
    path_column: str | None = None,
    caption_column: str | None = None,
) -> Reading:
    """Names are relative to the table or to one of `roots`, or bare if only one folder has such a
    video. Rows for one video are alternatives."""
    known = defaultdict(list)  # spelling -> the numbers of the videos that it may mean
    bare = defaultdict(list)  # the same, for names without their folders
    for number, path in enumerate(videos):
        for spelling in _spellings(path):
            known[spelling].append(number)
        for spelling in _spellings(Path(path.name)):
            bare[spelling].append(number)

    def namesakes(tries: list[str]) -> list[int]:
        spellings = (spelling for name in tries for spelling in _spellings(Path(name)))
        return next((bare[spelling] for spelling in spellings if spelling in bare), [])

    def owners(tries: list[str]) -> list[int]:
        places = (root / name for name in tries for root in [Path(file).parent, *roots])
        spellings = (spelling for place in places for spelling in _spellings(place))
        if numbers := next((known[spelling] for spelling in spellings if spelling in known), []):
            return numbers
        numbers = namesakes(tries)
        is_unique = all(videos[number].parent == videos[numbers[0]].parent for number in numbers)
        return numbers if is_unique else []

    (line, header), *rows = caption_rows(file, caption_column)
    names, texts = _find_columns(header, path_column, caption_column, file)
    if len(header) == 2 and not names and not texts:  # there is no header
        rows.insert(0, (line, header))
        names, texts = [0], [1]
    elif not names or not texts:
        flag = "--caption_column" if names else "--path_column"
        wanted = flag if names or texts else "--path_column and --caption_column"
        raise UserError(
            f"{file}, line {line}: expected columns named 'path' and 'caption'. "
            f"Choose among {some(header, 30)} with {wanted}."
        )
    elif not columns(header, _PATH) and owners([header[names[0]]]):  # flags gave column numbers
        rows.insert(0, (line, header))
    others = [column for column in names if column not in columns(header, "id")]
    if others != names and any(owners([cells[i] for i in others if cells[i]]) for _, cells in rows):
        names = others  # a plain id may then count the rows, and match 1.mp4 by chance

    placing = [columns(header, title)[:1] for title in ("split", "group")]
    captions: list[list[str]] = [[] for _ in videos]
    blanks = 0
    unknown = {}  # name -> its split
    placements: dict[int, Placement] = {}
    for line, cells in rows:
        place = f"{file}, line {line}"
        tries = [cells[column] for column in names if cells[column]]
        refuse_if(not tries, f"{place}: the video's name is empty")
        found = [alternatives(cells[column], place) for column in texts]
        blanks += found.count([])
        side, group = (cells[column[0]] if column else "" for column in placing)
        placement = _placement(side, group, place)
        numbers = owners(tries)
        for number in numbers:
            captions[number] += [" ".join(text.split()) for cell in found for text in cell]
            if placements.setdefault(number, placement) != placement:
                raise UserError(f"{place}: an earlier row gives {tries[0]} another split or group")
        if not numbers and not _lies_elsewhere(Path(file).parent / tries[0], roots):
            name = f"{tries[0]} (in several folders)" if namesakes(tries) else tries[0]
            unknown[name] = placement.side
    # One table may serve all splits, and one that has no video here lies in another folder.
    here = {placement.side for placement in placements.values()}
    missing = [name for name, side in unknown.items() if not (side and here) or side in here]
    return Reading(captions, blanks, missing, placements)


def _lies_elsewhere(path: Path, roots: Sequence[Path]) -> bool:
    return os.path.exists(path) and not any(path.is_relative_to(root) for root in roots)


def read_sidecars(files: Sequence[Path | None]) -> Reading:
    """One text file for each video, or None. Each line is an alternative, or a list of them."""
    captions = []
    blanks = 0
    contents = each_file(lambda file: read_lines(file, NOTE_BYTES) if file else [], files)
    for file, lines in zip(files, contents, strict=True):
        if lines[:1] in (["["], ["{"]):  # one JSON value over several lines
            lines = [" ".join(lines)]
        found = [alternatives(line, str(file)) for line in lines]
        is_empty = file is not None and not lines
        blanks += found.count([]) + is_empty
        captions.append([text for line in found for text in line])
    return Reading(captions, blanks, [], {})


class Prompt(NamedTuple):
    text: str
    name: str  # for the files that are made from it
    files: Sequence[Any]  # the control images: paths or, from a program, images too

    def read_images(self, size: int) -> list[Tensor]:
        return [square(read_image(file), size) for file in self.files]


def _prompts(listed: Sequence[tuple[str, Sequence]], args: Namespace, flag: str) -> list[Prompt]:
    """From pairs of a text and its control images, which came from `flag` and are not read yet."""
    if args.video_only:
        log.warn("the model was trained with --video_only, so a prompt only names the files")
    wanted = len(args.controls)
    prompts = []
    for number, (text, files) in enumerate(listed):
        if len(files) != wanted and (files or args.fullvc):
            raise UserError(f"{flag}: {text!r} has {len(files)} images; the model takes {wanted}")
        caption = NO_CAPTION if args.video_only else text
        words = "-".join(re.findall(r"\w+", text.lower()))[:50]
        prompts.append(Prompt(caption, f"{number:04d}_{words}", files))
    bare = [prompt.text for prompt in prompts if not prompt.files]
    if wanted and bare:
        log.warn(f"{len(bare)} prompts are sampled without control images: {some(bare, 3)}")
    return prompts


def prompts_in_memory(
    texts: Sequence[str], controls: Iterable[Any] | None, args: Namespace
) -> list[Prompt]:
    """A program's prompts. `controls` holds for each an image, a list of images, or None."""
    if _is_one_image(controls):
        raise UserError("controls takes a list with an entry for each prompt, as in [one_image]")
    entries = [None] * len(texts) if controls is None else list(controls)
    if len(entries) != len(texts):
        raise UserError(f"controls has {len(entries)} entries, for {len(texts)} prompts")

    listed = []
    for number, (text, entry) in enumerate(zip(texts, entries, strict=True)):
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"prompts[{number}]: expected some text, not {text!r}")
        if entry is None:
            entry = []
        is_several = isinstance(entry, Iterable) and not _is_one_image(entry)
        images = list(entry) if is_several else [entry]
        if not all(map(_is_one_image, images)):
            raise UserError(f"controls[{number}]: expected an image, a path, or a list of them")
        listed.append((text.strip(), images))
    return _prompts(listed, args, "controls")


def _is_one_image(value: object) -> bool:
    is_array = isinstance(value, np.ndarray | Tensor) and value.ndim < 4
    return is_array or isinstance(value, str | os.PathLike | Image.Image)


def read_prompts(args: Namespace) -> list[Prompt]:
    """`--input` is one prompt, a text file with one a line, or a table with the columns prompt,
    control1, control2 and so on. `--control` serves the prompts that have no images.

    This also checks that the images can be read.
    """
    refuse_if(os.path.isfile(args.output), f"--output: {args.output} is a file, not a folder")
    listed = [
        (text, entry.images or args.control) for entry in read_input(args) for text in entry.texts
    ]
    refuse_if(not listed, f"--input: {args.input!r} holds no prompt")
    prompts = _prompts(listed, args, "--control")
    distinct = list(dict.fromkeys(file for prompt in prompts for file in prompt.files))
    for file in distinct[distributed.rank() :: distributed.world_size()]:
        read_image(file)
    return prompts


# -------------------------------------------------------------------------------------- prompts


class _Entry(NamedTuple):
    """A line or row. It has no texts if it is blank, and several if it holds a list."""

    texts: list[str]
    images: list[Path]


def read_input(args: Namespace) -> list[_Entry]:
    # A run stores the columns of its training table, which say nothing about this one.
    caption_column = args.caption_column if "caption_column" in args.given else None
    path_column = args.path_column if "path_column" in args.given else None
    if path_column and not args.controls:
        log.warn("--path_column has no effect: the model takes no control images")
        path_column = None
    has_columns = bool(caption_column or path_column)
    suffix = os.path.splitext(args.input.lower().removesuffix(".gz"))[1]
    if not os.path.isfile(args.input):
        is_folder = os.sep in args.input and os.path.isdir(args.input)
        if suffix in (".txt", *_TABLE_SUFFIXES) or is_folder:
            problem = f"{args.input} is not a file"
            raise UserError(f"--input: {problem}. Give a prompt, or a file of prompts.")
        if has_columns:
            log.warn("--path_column and --caption_column have no effect: --input is no table")
        return [_Entry([args.input.strip()], [])] if args.input.strip() else []

    file = Path(args.input)
    refuse_if(suffix in (".yaml", ".yml"), f"--input: {file} is YAML. Give text, CSV or JSON.")
    if has_columns or suffix in _TABLE_SUFFIXES or is_json(file, read_text(file)):
        entries = _table_entries(file, path_column, caption_column)
    else:
        lines = read_lines(file)
        entries = [_Entry(alternatives(x, str(file), _BLANKS), []) for x in lines]
    _show(entries, file)
    return entries


def _show(entries: list[_Entry], file: Path) -> None:
    filled = [entry for entry in entries if entry.texts]
    lines = [" ".join([*map(repr, texts), *map(str, images)]) for texts, images in filled[:3]]
    show_reading(f"Prompts from {file}", [*lines, f"blank cells: {len(entries) - len(filled)}"])
    remedy = "If they are in another column of a table, give --caption_column."
    has_images = any(entry.images for entry in entries)  # one template may serve them all
    warn_if_implausible([entry.texts for entry in filled], file, remedy, has_images)


def _rows(file: Path, caption_column: str | None) -> list[Row]:
    lines = read_lines(file)
    heading = re.escape(heading_key(caption_column or "")) or CAPTION_HEADING
    if is_json(file, "\n".join(lines)) or not columns(lines[:1], heading):
        return caption_rows(file, caption_column)
    padding = lines[0][-1] if lines[0][-1] in ",;" else ""  # a spreadsheet's empty column
    reader = csv.reader(line.removesuffix(padding) + "\n" for line in lines)
    try:  # there is one column, so commas belong to the prompts
        return [(reader.line_num, [",".join(cells).strip()]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{file}: {error}") from error


def _table_entries(file: Path, path_column: str | None, caption_column: str | None) -> list[_Entry]:
    (line, header), *rows = _rows(file, caption_column)
    text_columns = caption_columns(header, caption_column, file)
    if not text_columns:
        raise UserError(
            f"{file}, line {line}: expected a column named 'prompt'. "
            f"Choose one of {some(header, 30)} with --caption_column."
        )
    heading = header[text_columns[0]]
    if caption_column and caption_column.isdecimal() and " " in heading:
        log.warn(f"{file}, line {line}: {heading!r} is taken as a heading, not as a prompt")
    image_columns = columns(header, r"(control|image)\d*")
    image_columns.sort(key=lambda column: int(re.sub(r"\D", "", header[column]) or 0))
    if path_column:
        image_columns = [find_column(header, path_column, "--path_column", file)]

    entries = []
    for line, cells in rows:
        place = f"{file}, line {line}"
        refuse_if(cells[0] == "```", f"{place}: remove the Markdown fence around the table")
        texts = alternatives(cells[text_columns[0]], place, _BLANKS)
        names = [x for i in image_columns for x in alternatives(cells[i], place)]
        refuse_if(names and not texts, f"{place}: the prompt is empty")
        images = [file.parent / name.replace("\\", "/") for name in names]
        entries.append(_Entry([" ".join(text.split()) for text in texts], images))
    return entries


# ---------------------------------------------------------------------- rows, columns and cells


def columns(header: Sequence[str], pattern: str) -> list[int]:
    keys = map(heading_key, header)
    return [number for number, key in enumerate(keys) if re.fullmatch(pattern, key)]


def caption_columns(header: Sequence[str], chosen: str | None, file: str | Path) -> list[int]:
    if chosen:
        return [find_column(header, chosen, "--caption_column", file)]
    return columns(header, CAPTION_HEADING)


def is_json(file: str | Path, text: str) -> bool:
    """By its suffix or its start. A first line such as ["Hi"] she said is no JSON."""
    start = r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{|\[\s*"|"(\\.|[^"\\\n])*"\s*(,|\]\s*\Z)))'
    return Path(file).suffix.lower() in JSON_SUFFIXES or bool(re.match(start, text))


def caption_rows(file: str | Path, caption_column: str | None) -> list[Row]:
    """The header and the rows of a CSV, TSV, JSON Lines or JSON file."""
    text = read_text(file)
    if not is_json(file, text):
        return read_rows(file, text)
    is_object_list = re.match(r"\s*\[\s*\{", text)
    is_object_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    if is_object_list or is_object_lines:
        return read_rows(file, text)
    content = read_json(file)
    if isinstance(content, dict):
        return _object_rows(content, caption_column, file)
    if isinstance(content, list) and _holds_texts(content):
        return _as_rows(["caption"], [[item] for item in content])
    form = "a JSON list of lists or numbers" if isinstance(content, list) else "a single JSON value"
    raise UserError(f"{file} holds {form}. {_JSON_FORMS}")


def _object_rows(
    content: dict[str, Any], caption_column: str | None, file: str | Path
) -> list[Row]:
    """A file that is one JSON object: MSR-VTT's, a single row, or a map of names."""
    values = content.values()
    tables = {key: value for key, value in content.items() if _holds_objects(value)}
    if "videos" in content and "sentences" in tables:
        sides = {video.get("video_id"): video.get("split") for video in tables.get("videos", [])}
        pairs = [(row.get("video_id"), row.get("caption")) for row in tables["sentences"]]
        records = [[name, caption, sides.get(name)] for name, caption in pairs]
        return _as_rows(["video_id", "caption", "split"], records)
    if columns(list(content), CAPTION_HEADING) or caption_column in content:
        is_by_column = len(content) > 1 and all(isinstance(each, list | dict) for each in values)
        if not tables and not is_by_column:
            return read_rows(file)
    elif all(map(_holds_texts, values)):
        return _as_rows(["path", "caption"], [list(item) for item in content.items()])
    form = f"a JSON object of another form, with the keys {some(content)}"
    raise UserError(f"{file} holds {form}. {_JSON_FORMS}")


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _holds_texts(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | None) or item != item for item in items)  # NaN is blank


def _as_rows(header: list[str], records: list[list[Any]]) -> list[Row]:
    """As `read_rows` gives them. Each has the line on which the whole JSON value starts."""

    def cell(value: Any) -> str:
        return json.dumps(value) if isinstance(value, list) else str(value).strip()

    return [(1, header), *((1, [cell(value) for value in record]) for record in records)]


def alternatives(cell: str, place: str, blanks: Collection[str] | None = None) -> list[str]:
    """The texts in a cell: none if it is blank, those of a list, or else the cell as it is."""
    value = parse_cell(cell, place)
    is_nested = isinstance(value, list) and any(isinstance(x, list | dict) and x for x in value)
    refuse_if(
        is_nested or (isinstance(value, dict) and value),
        f"{place}: expected a text or a list of texts, not {cell[:60]}. "
        "In a table, --caption_column chooses another column.",
    )
    is_aside = cell.startswith("(") and len(value) == 1 and not cell.endswith(",)")  # ("Hello")
    if isinstance(value, list) and _holds_texts(value) and not is_aside:
        texts = [item.strip() for item in value if item]
    else:
        texts = [cell]
    return [text for text in texts if text not in (blanks or BLANKS)]


def warn_if_implausible(
    captions: Sequence[Sequence[str]], source: str | Path, remedy: str, may_repeat: bool = False
) -> None:
    """`captions` has the alternatives of each video, or of each row of prompts."""
    groups = [group for group in captions if group]
    texts = [text for group in groups for text in group]
    if not texts:
        return
    problems = []
    for kind, pattern in _NOT_CAPTIONS.items():
        if sum(bool(re.fullmatch(pattern, text)) for text in texts) > 0.9 * len(texts):
            problems.append(f"are {kind}, such as {texts[0]!r}")
    if len(groups) > 2 and len(set(texts)) == 1 and not may_repeat:
        problems.append(f"are all the same, {texts[0]!r}")
    are_words = all(re.fullmatch(r"[!-~]+", text) for text in texts)
    if are_words and len(groups) > 1 and len(texts) > 3 * len(groups):
        problems.append(f"are single words, such as {some(groups[0])}")
    if broken := [text for text in texts if re.match(r"""\[(['"]).*\1, ['"]""", text)]:
        problems.append(f"include {len(broken)} broken lists, such as {broken[0][:60]}")
    if problems:
        log.warn(f"the captions in {source} {problems[0]}. {remedy}")
