"""What --input holds in prediction: a prompt, a text file of prompts, or a table of them."""

import csv
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from common import log
from common.data.cells import BLANKS, find_column
from common.data.tables import Row, heading_key, read_lines, read_text
from common.errors import UserError, refuse_if, some
from common.methods.mmvid import caption_cells
from common.report import show_reading

_TABLE_SUFFIXES = (".csv", ".tsv", *caption_cells.JSON_SUFFIXES)
_BLANKS = BLANKS - {"null"}  # which --caption_dropout teaches as the empty prompt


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
    if has_columns or suffix in _TABLE_SUFFIXES or caption_cells.is_json(file, read_text(file)):
        entries = _table_entries(file, path_column, caption_column)
    else:
        lines = read_lines(file)
        entries = [_Entry(caption_cells.alternatives(x, str(file), _BLANKS), []) for x in lines]
    _show(entries, file)
    return entries


def _show(entries: list[_Entry], file: Path) -> None:
    filled = [entry for entry in entries if entry.texts]
    lines = [" ".join([*map(repr, texts), *map(str, images)]) for texts, images in filled[:3]]
    show_reading(f"Prompts from {file}", [*lines, f"blank cells: {len(entries) - len(filled)}"])
    remedy = "If they are in another column of a table, give --caption_column."
    has_images = any(entry.images for entry in entries)  # one template may serve them all
    caption_cells.warn_if_implausible([entry.texts for entry in filled], file, remedy, has_images)


def _rows(file: Path, caption_column: str | None) -> list[Row]:
    lines = read_lines(file)
    heading = re.escape(heading_key(caption_column or "")) or caption_cells.CAPTION_HEADING
    is_json = caption_cells.is_json(file, "\n".join(lines))
    if is_json or not caption_cells.columns(lines[:1], heading):
        return caption_cells.caption_rows(file, caption_column)
    padding = lines[0][-1] if lines[0][-1] in ",;" else ""  # a spreadsheet's empty column
    reader = csv.reader(line.removesuffix(padding) + "\n" for line in lines)
    try:  # there is one column, so commas belong to the prompts
        return [(reader.line_num, [",".join(cells).strip()]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{file}: {error}") from error


def _table_entries(file: Path, path_column: str | None, caption_column: str | None) -> list[_Entry]:
    (line, header), *rows = _rows(file, caption_column)
    text_columns = caption_cells.caption_columns(header, caption_column, file)
    if not text_columns:
        raise UserError(
            f"{file}, line {line}: expected a column named 'prompt'. "
            f"Choose one of {some(header, 30)} with --caption_column."
        )
    heading = header[text_columns[0]]
    if caption_column and caption_column.isdecimal() and " " in heading:
        log.warn(f"{file}, line {line}: {heading!r} is taken as a heading, not as a prompt")
    image_columns = caption_cells.columns(header, r"(control|image)\d*")
    image_columns.sort(key=lambda column: int(re.sub(r"\D", "", header[column]) or 0))
    if path_column:
        image_columns = [find_column(header, path_column, "--path_column", file)]

    entries = []
    for line, cells in rows:
        place = f"{file}, line {line}"
        refuse_if(cells[0] == "```", f"{place}: remove the Markdown fence around the table")
        texts = caption_cells.alternatives(cells[text_columns[0]], place, _BLANKS)
        names = [x for i in image_columns for x in caption_cells.alternatives(cells[i], place)]
        refuse_if(names and not texts, f"{place}: the prompt is empty")
        images = [file.parent / name.replace("\\", "/") for name in names]
        entries.append(_Entry([" ".join(text.split()) for text in texts], images))
    return entries
