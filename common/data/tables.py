"""Text, JSON, YAML and CSV files, as people, spreadsheets, Windows and macOS save them."""

import csv
import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from common import log
from common.data.files import write_atomically
from common.data.limits import CONFIG_VALUES, DEPTH, FILE_BYTES, NOTE_BYTES, read_bytes
from common.data.signatures import file_kind
from common.errors import UserError, refuse_if

Row = tuple[int, list[str]]  # a line number, counted from 1, and that row's cells
_REAL_UTF8 = re.compile("[\xa0-\xff\u0800-\ufffc]|[\u0100-\u07ff]{2}")  # hardly valid by chance
_DATUM = re.compile(
    r"\w\.(?!csv|xls)[a-z]\w{2,3}$"  # a file's name
    r"|^-?\d+\.\d+(e[-+]?\d+)?$"
    r"|^#(N/A|\S+[!?])$",  # a spreadsheet's error
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]?\d+([eE][-+]?\d+)?")
_HEADING = re.compile(r"(image|video|file)(path|name|id)?|path|(tag|label|caption|prompt)s?")


def read_text(path: str | Path, max_bytes: int = FILE_BYTES) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, with plain line ends and composed accents."""
    data = read_bytes(path, max_bytes)
    # The library's own choice takes a sidecar as short as "niño" or "€5" for another script. So
    # UTF-16 without a mark needs a zero byte, and the shortest reading wins: valid UTF-8 is that.
    encodings = ["utf_16_le", "utf_16_be"] if b"\0" in data[:2] else ["utf_8", "utf_16", "cp1252"]
    readings = from_bytes(data, cp_isolation=encodings, threshold=math.inf)
    reading = min(readings, key=lambda each: (len(str(each)), str(each)), default=None)
    is_binary = reading is None or "\0" in str(reading)
    if is_binary or data.lstrip().startswith((b"<", b"%PDF", b"version https:")):
        kind = Path(path).is_file() and file_kind(path)  # a pipe cannot be read again
        refuse_if(kind, f"{path} is not a text file of data: it is {kind}")
    if reading is None or is_binary:
        raise UserError(f"{path} is not a text file that we can read. Save it as UTF-8.")
    if reading.encoding == "cp1252":  # nearly any bytes are valid in it, so it is a guess
        as_utf8 = data.decode(errors="replace")
        line = as_utf8.count("\n", 0, as_utf8.index("\ufffd")) + 1
        problem = f"{path}, line {line}: not UTF-8"
        refuse_if(_REAL_UTF8.search(as_utf8), f"{problem}, unlike other parts. Save it as UTF-8.")
        log.warn_once("encoding", f"{problem}, so we assume Windows-1252")
    text = re.sub(r"\r+\n|\r", "\n", str(reading)).removesuffix("\x1a")
    return unicodedata.normalize("NFC", text)


def read_lines(path: str | Path, max_bytes: int = FILE_BYTES) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path, max_bytes).split("\n") if line.strip()]


def read_json(path: str | Path, text: str | None = None) -> Any:
    try:
        return json.loads(read_text(path) if text is None else text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a data file") from error
    except ValueError as error:  # a number of thousands of digits
        raise UserError(f"{path} is not valid JSON ({error})") from error


class _LiteralLoader(yaml.SafeLoader):
    """YAML 1.1 reads 020 as 16, 1.10 as 1.1 and no as false. Such values stay text here."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_converted = isinstance(node, yaml.ScalarNode) and not isinstance(value, str | None)
        return node.value if is_converted and str(value).lower() != node.value.lower() else value

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"it sets {repeated[0]} twice")
        return node


def read_yaml(path: str | Path) -> Any:
    try:
        content = yaml.load(read_text(path, NOTE_BYTES), _LiteralLoader)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply: the limit is {DEPTH} levels") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    waiting = [(content, 0)]  # values, each with its depth
    count = 0
    while waiting:  # aliases can make a short file endless
        value, depth = waiting.pop()
        if depth > DEPTH:
            raise UserError(f"{path} is nested too deeply: the limit is {DEPTH} levels")
        if isinstance(value, dict | list | tuple):
            count += len(value)
            if count > CONFIG_VALUES:
                raise UserError(f"{path} has too many values: the limit is {CONFIG_VALUES:,}")
            items = value.values() if isinstance(value, dict) else value
            waiting += [(item, depth + 1) for item in items]
    return content


def read_table(path: str | Path, is_matrix: bool = False, text: str | None = None) -> list[Row]:
    """The rows of a CSV or TSV file, from the header on, padded to the header's width.

    The separator is detected. Blank rows and columns, and titles above the header, are left out.
    A matrix keeps its blank columns, and a comma between its semicolons belongs to a number.
    `text` is the file's, if it has been read already.
    """
    text = read_text(path) if text is None else text
    if declared := re.match(r'"?sep=(.)"?\n', text):  # how Excel names its separator
        separator = declared[1]
        text = text[declared.end() - 1 :]
    else:
        has_tabs = re.search(r"[^,;|\s]\t *\S", text[:50_000])  # and not as padding
        has_decimal_commas = is_matrix and re.search(r";\S?\d+,\d|\d,\d+;\S", text[:50_000])
        marks = ("\t" if has_tabs else "") + (";" if has_decimal_commas else "") + ",\t;|"
        separator = max(marks, key=lambda mark: _fitness(text, mark))  # the first wins a tie
    lines = [line + "\n" for line in text.split("\n")]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            spanned = lines[line - 1 : reader.line_num]
            if len(spanned) > 1:
                _check_quotes(spanned, separator)
            if any(cell.strip() for cell in cells):
                rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}") from error
    rows = _without_preamble(rows, is_matrix)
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
    if is_matrix:
        return rows
    used = [column for column in range(width) if any(cells[column] for _, cells in rows)]
    return [(line, [cells[column] for column in used]) for line, cells in rows]


def _check_quotes(lines: list[str], separator: str) -> None:
    """Refuse a stray quotation mark, which would swallow the rows after it."""
    lines = [re.sub('" +', '"', line) for line in lines]
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise csv.Error("a quotation mark is never closed") from error


def _fitness(text: str, separator: str) -> int:
    """How many of the first rows this separator cuts into one same number of cells."""
    unquoted = re.sub(r'"[^"]*"', "", text[:50_000])
    counts = [line.count(separator) for line in unquoted.split("\n")[:50]]
    return max((counts.count(count) for count in counts if count), default=0)


def _without_preamble(rows: list[Row], is_matrix: bool) -> list[Row]:
    """Start at the header or, if there is none, at the first row that is no title or comment."""
    for start, (line, cells) in enumerate(rows[:20]):
        below = rows[start + 1][1] if start + 1 < len(rows) else []
        if cells[0].startswith("#") and not _DATUM.fullmatch(cells[0]):
            cells = [cells[0].lstrip("# "), *cells[1:]]  # np.savetxt writes its header so
            are_words = all(re.fullmatch(r"([^\W\d][\w-]*)?", cell) for cell in cells)
            if not (are_words and len(below) == len(cells) and _is_data(below)):
                continue
        is_title = sum(map(bool, cells)) < 2 or (_is_header(below) and not _is_header(cells))
        is_lone_number = is_matrix and _NUMBER.fullmatch("".join(cells))
        if not is_title or (len(cells) > 1 and (is_lone_number or _is_data(cells[:1]))):
            return [(line, cells), *rows[start + 1 :]]
    return rows


def _is_data(cells: list[str]) -> bool:
    return any(_DATUM.search(cell) for cell in cells)


def _is_header(cells: list[str]) -> bool:
    return sum(bool(_HEADING.fullmatch(heading_key(cell))) for cell in cells) > 1


def heading_key(cell: str) -> str:
    """A column's title, for matching: `File Name` is `filename`."""
    return re.sub(r"[\W_]", "", cell.casefold())


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(inert, row) for row in itertools.chain([header], rows))
