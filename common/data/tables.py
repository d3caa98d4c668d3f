"""Text, JSON, YAML and CSV files, as people, spreadsheets, Windows and macOS save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from common.data._limits import CONFIG_VALUES, DEPTH, FILE_BYTES, NOTE_BYTES, read_bytes
from common.data.files import write_text
from common.errors import UserError

Row = tuple[int, list[str]]  # a line number, counted from 1, and that row's cells


def read_text(path: str | Path, max_bytes: int = FILE_BYTES) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, with plain line ends and composed accents."""
    data = read_bytes(path, max_bytes)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text and not data.startswith(b"PK\3\4"):
            text = re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
            return unicodedata.normalize("NFC", text)
    raise UserError(f"{path} is not a text file that we can read. Save it as UTF-8 text or CSV.")


def read_lines(path: str | Path, max_bytes: int = FILE_BYTES) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path, max_bytes).split("\n") if line.strip()]


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a data file") from error
    except ValueError as error:  # a number of thousands of digits
        raise UserError(f"{path} is not valid JSON ({error})") from error


def read_yaml(path: str | Path) -> Any:
    try:
        content = yaml.safe_load(read_text(path, NOTE_BYTES))
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply: the limit is {DEPTH} levels") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    waiting, count = [(content, 0)], 0
    while waiting:  # aliases can make a short file endless
        value, depth = waiting.pop()
        if depth > DEPTH:
            raise UserError(f"{path} is nested too deeply: the limit is {DEPTH} levels")
        if isinstance(value, dict | list | tuple):
            if (count := count + len(value)) > CONFIG_VALUES:
                raise UserError(f"{path} has too many values: the limit is {CONFIG_VALUES:,}")
            items = value.values() if isinstance(value, dict) else value
            waiting += [(item, depth + 1) for item in items]
    return content


def read_table(path: str | Path, keep_blank_columns: bool = False) -> list[Row]:
    """The rows of a CSV or TSV file, from the header on, padded to the header's width.

    The separator is detected. Blank rows and columns, and titles above the header, are left out.
    """
    text = read_text(path)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # how Excel names its separator
        text, separator = text[declared.end() - 1 :], declared[1]
    else:
        separator = max(",\t;|", key=lambda candidate: _fitness(text, candidate))
    lines = [line + "\n" for line in text.split("\n")]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            spanned = lines[line - 1 : reader.line_num]
            if len(spanned) > 1 and sum(part.count('"') for part in spanned) % 2:
                raise csv.Error("a quotation mark is never closed")
            if any(cell.strip() for cell in cells):
                rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}") from error
    rows = _without_preamble(rows)
    if not rows:
        raise UserError(f"{path} is empty")
    width = len(rows[0][1])
    for line, cells in rows:
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but line {rows[0][0]} has {width}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        cells[:] = (cells + [""] * width)[:width]
    if keep_blank_columns:
        return rows
    used = [column for column in range(width) if any(cells[column] for _, cells in rows)]
    return [(line, [cells[column] for column in used]) for line, cells in rows]


def _fitness(text: str, separator: str) -> int:
    """How many of the first rows this separator cuts into one same number of cells."""
    unquoted = re.sub(r'"[^"]*"', "", text[:50_000])
    counts = [line.count(separator) for line in unquoted.split("\n")[:50]]
    return max((counts.count(count) for count in counts if count), default=0)


def _without_preamble(rows: list[Row]) -> list[Row]:
    """Start at the first row with two filled cells or a file name, if there is one."""
    file_name = re.compile(r"\w\.(?!csv|xls)[a-z]\w{2,3}$", re.IGNORECASE)
    for start, (_, cells) in enumerate(rows[:20]):
        is_data = sum(map(bool, cells)) > 1 or (len(cells) > 1 and file_name.search(cells[0]))
        if is_data and not cells[0].startswith("#"):
            return rows[start:]
    return rows


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in [header, *rows])
    write_text(path, text.getvalue())
