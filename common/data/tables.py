"""Text files and tables, as people, spreadsheets, pandas, Windows and macOS save them."""

import ast
import csv
import gzip
import io
import itertools
import json
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ftfy
import regex
import yaml

from common.data.files import write_atomically
from common.data.split_folders import split_of
from common.errors import UserError, refuse_if, some

# These limits catch a wrong or corrupt file before it fills the memory.
FILE_BYTES = 8_000_000_000
NOTE_BYTES = 16_000_000  # of a config, or of one sample's tags or captions
_STREAM_BYTES = 1_000_000_000  # of a gzip file once unpacked, or of a pipe
_CONFIG_VALUES = 100_000  # with its aliases spelled out

Row = tuple[int, list[Any]]  # the number of a line or a JSON record, from 1, and its cells
# How pandas, R, spreadsheets and databases write a missing value.
BLANKS = {"", "nan", "NaN", "None", "NULL", "null", "NA", "<NA>", "N/A", "n/a", "#N/A", r"\N"}
SPLIT_TITLE = r"split(name)?|set|subset|partition"
GROUP_TITLE = r"group(id)?"
YOUTUBE_TITLE = r"youtubeid|ytid"
_FILE_TITLE = r"(image|img|video|clip|audio|sound|wav)(path|name|file|id)?|.*file(path|name)?"
_HEADING = r"(image|video|file)(path|name|id|s)?|path|(tag|label|caption|prompt)s?"
# A file's name, a fraction, or a spreadsheet's error: no title looks like these.
_DATUM = re.compile(r"(?i)\w\.(?!csv|xls)[a-z]\w{2,3}$|^-?\d+\.\d+(e[-+]?\d+)?$|^#(N/A|\S+[!?])$")
_JSON_START = r'\s*(\{\s*("[^"\n]*"\s*:|\})|\[\s*([\[{\]]|"(\\.|[^"\\\n])*"\s*(,|\]\s*\Z)))'
_JSON_START += r"|\s*\[[-\d.,\s]+\]\s*\Z"  # or a list of numbers
_FLOAT_ID = re.compile(r"^(\d+)[.,]0+$")  # pandas or a spreadsheet may write 5 as 5.0
_FORMULA = re.compile(r" *[-=+@\t\r]")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.<>+-]+\(?|\S""")
_WRAPPER = re.compile(r"(np\.\w+|array|tensor|list|set)\(")
_AS_PYTHON = {"nan": "None", "null": "None", "<NA>": "None", "np.True_": "1", "np.False_": "0"}
_OTHER_FORMATS = {  # by their first bytes
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook, an Office document or a zip archive",
    rb"PAR1\x15|ARROW1\0": "a Parquet or Arrow file",
    rb"\x80[\x02-\x05]|\([dl]p\d\n|ccopy_reg\n": "a pickle",
    rb"%PDF-|\{\\rtf": "a PDF or RTF document",
}
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table|annotations?>)", re.IGNORECASE)
_NOT_READ = "a format that we do not read here. Export what it holds as a .csv or .txt file."


def read_bytes(path: str | Path, limit: int = FILE_BYTES) -> bytes:
    """A whole file, unpacked if it is gzipped."""
    data = io.BytesIO()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            if stream is not file or not size:  # gzip and pipes tell no size
                limit = min(limit, _STREAM_BYTES)
            while size <= limit and data.write(stream.read(2**16)):
                size = max(size, data.tell())
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
    refuse_if(size > limit, f"{path} is too large: the limit is {limit:,} bytes")
    return data.getvalue()


def read_text(path: str | Path, max_bytes: int = FILE_BYTES, is_xml: bool = False) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, with plain line ends and composed accents."""
    data = read_bytes(path, max_bytes)
    for start, name in _OTHER_FORMATS.items():
        refuse_if(re.match(start, data), f"{path} is {name}, {_NOT_READ}")
    try:
        text, _ = ftfy.guess_bytes(data)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is binary, {_NOT_READ}") from error
    is_binary = "\0" in text or re.search(r"[\x01-\x08\x0e-\x19]", text[:64])
    refuse_if(is_binary, f"{path} has control characters, so it is binary, {_NOT_READ}")
    refuse_if(_MARKUP.match(text) and not is_xml, f"{path} is XML or HTML, {_NOT_READ}")
    text = re.sub(r"\r+\n|\r", "\n", text).removeprefix("\ufeff").removesuffix("\x1a")
    return unicodedata.normalize("NFC", text)


def read_lines(path: str | Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_json(path: str | Path, text: str | None = None) -> Any:
    try:
        return json.loads(text or read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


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
        spelled_out = json.JSONEncoder(skipkeys=True, default=str).iterencode(content)
        if any(itertools.islice(spelled_out, _CONFIG_VALUES, None)):  # aliases can make it endless
            raise ValueError(f"it is over the limit of {_CONFIG_VALUES:,} values")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    return content


class Table:
    """A CSV, TSV, JSON or JSON Lines file, or else these `rows`, of which the first is the header.

    Columns are counted from 0. A first row that names a file with one of `suffixes` is no header.
    """

    def __init__(
        self, path: str | Path, suffixes: Collection[str] = (), rows: Sequence[Row] = ()
    ) -> None:
        self.path, self.suffixes = path, suffixes
        text = "" if rows else read_text(path)
        self.is_json = is_json(path, text)
        rows = rows or (_json_rows(path, text) if self.is_json else read_table(path, text=text))
        self._first, *self.rows = rows
        self.header: list[str] = self._first[1]
        is_file = [os.path.splitext(cell)[1].lower() in suffixes for cell in self.header]
        if any(is_file):
            self.lacks_header(["path" if mark else "" for mark in is_file])

    def lacks_header(self, titles: Sequence[str] = ()) -> None:
        """Take the first row for data. The columns get these `titles`, or none."""
        if not self.is_json and self.header is self._first[1]:
            self.rows.insert(0, self._first)
            self.header = list(titles) or [""] * len(self.header)

    def place(self, row: int) -> str:
        """To start a message."""
        return f"{self.path}, {'record' if self.is_json else 'line'} {self.rows[row][0]}"

    def titled(self, *patterns: str, besides: Collection[int] = ()) -> list[int]:
        """The columns whose `heading_key` fits a pattern, those of the first pattern first."""
        keys = [(i, heading_key(title)) for i, title in enumerate(self.header) if i not in besides]
        found = [i for pattern in patterns for i, key in keys if re.fullmatch(pattern, key)]
        return list(dict.fromkeys(found))

    def choose(
        self, flag: str, chosen: str | None, *usual: str, besides: Collection[int] = ()
    ) -> int:
        """The column `chosen` with `flag`, by its title or its number from 1. Without a choice it
        is the first with a `usual` title, or else the only one, `besides` those that are taken."""
        if chosen:
            found = [i for i, title in enumerate(self.header) if title == chosen]
            found = found or self.titled(re.escape(heading_key(chosen)))
            if chosen.isdecimal() and 1 <= int(chosen) <= len(self.header):
                found.append(int(chosen) - 1)
        else:
            free = self.titled(".*", besides=besides)
            found = free if len(free) == 1 else self.titled(*usual, besides=besides)
        titles = [self.header[i] for i in found]
        if not found or (not chosen and titles[0] in titles[1:]):
            problem = f"has no column {chosen!r}" if chosen else "has no clear title for a column"
            raise UserError(f"{self.path} {problem}. Choose with {flag}: {some(self.header, 30)}")
        return found[0]

    def files_in(self, besides: Collection[int] = ()) -> list[int]:
        """The columns that begin with the name of a file, and then those with its URL."""
        first = {i: str(cell) for _, cells in self.rows[:1] for i, cell in enumerate(cells)}
        found = [i for i in first if os.path.splitext(first[i])[1].lower() in self.suffixes]
        return sorted(set(found) - set(besides), key=lambda i: ("://" in first[i], i))

    def path_column(self, chosen: str | None, *usual: str, besides: Collection[int] = ()) -> int:
        """That of --path_column, or with a `usual` title, or of files' names, or of ids."""
        local = [i for i in self.files_in(besides) if "://" not in self.rows[0][1][i]]
        if local and not (chosen or self.titled(*usual, besides=besides)):
            return local[0]
        others = YOUTUBE_TITLE, "name", "id", _FILE_TITLE
        return self.choose("--path_column", chosen, *usual, *others, besides=besides)

    def cells(self, column: int) -> list[str]:
        return [as_text(cells[column]) for _, cells in self.rows]

    def names(self, column: int) -> list[str]:
        """Cells that name files, so none may be empty."""
        names = [_FLOAT_ID.sub(r"\1", cell) for cell in self.cells(column)]
        refuse_if(not names, f"{self.path} has a header, and no rows")
        if "" in names:
            raise UserError(f"{self.place(names.index(''))}: the file's name is empty")
        return names

    def lists(self, column: int, blanks: Collection[str] = BLANKS) -> list[list[str]]:
        cells = self.cells(column)
        return [texts_in(cell, self.place(row), blanks) for row, cell in enumerate(cells)]

    def optional(self, title: str, besides: Collection[int] = ()) -> list[str | None]:
        """The cells under this title, such as "group". Blanks, or no such column, give None."""
        columns = self.titled(title, besides=besides)
        cells = self.cells(columns[0]) if columns else [""] * len(self.rows)
        return [None if cell in BLANKS else _FLOAT_ID.sub(r"\1", cell) for cell in cells]

    def numbers(self, title: str) -> list[int]:
        cells = [cell or "" for cell in self.optional(title)]
        for row, cell in enumerate(cells):
            refuse_if(not cell.isdecimal(), f"{self.place(row)} needs a whole number under {title}")
        return [int(cell) for cell in cells]

    def splits(self, title: str = SPLIT_TITLE, besides: Collection[int] = ()) -> list[str | None]:
        """Each row's "train", "val", "test" or None."""
        words = self.optional(title, besides)
        sides = {word: split_of(as_seen(word or "")) for word in set(words)}
        for row, word in enumerate(words):
            if word and not sides[word]:
                raise UserError(f"{self.place(row)}: the split is {word!r}, not train, val or test")
        return [sides[word] for word in words]


def as_seen(name: str) -> str:
    """One spelling for all names that look the same, whatever their invisible characters, kinds of
    space, hyphen and quotation mark, widths of letters and encoding of accents."""
    if not name.isascii():
        name = regex.sub(r"\p{Default_Ignorable_Code_Point}", "", name)
        name = unicodedata.normalize("NFKC", ftfy.fixes.uncurl_quotes(name))
        name = regex.sub(r"\p{Dash}", "-", name)
    return " ".join(name.split())


def heading_key(cell: str) -> str:
    """A column's title, for matching: `File Name` is `filename`."""
    return re.sub(r"[\W_]", "", as_seen(cell).casefold())


def is_json(path: str | Path, text: str) -> bool:
    return str(path).lower().endswith((".json", ".jsonl")) or bool(re.match(_JSON_START, text))


def _json_rows(path: str | Path, text: str) -> list[Row]:
    """Objects give their keys as titles, {name: value} gives the columns path and value, and the
    items of other lists have no titles. A document such as COCO's is a table of one row."""
    joined, breaks = re.subn(r"}(?=\s*\n\s*{)", "},", text)  # JSON Lines
    content = read_json(path, f"[{joined}]" if breaks else text)
    refuse_if(not content or not isinstance(content, list | dict), f"{path} holds no table")
    if isinstance(content, dict):
        is_row = any(re.fullmatch(f"{_HEADING}|text", heading_key(key)) for key in content)
        content = [content] if is_row else [{"path": k, "value": v} for k, v in content.items()]
    if all(isinstance(item, dict) for item in content):
        header = list(dict.fromkeys(itertools.chain.from_iterable(content)))
        records = [list(map(item.get, header)) for item in content]
    else:
        records = [item if isinstance(item, list) else [item] for item in content]
        header = [""] * len(records[0])
    refuse_if(set(map(len, records)) != {len(header)}, f"{path}: its records differ in length")
    return list(enumerate([header, *records]))


def read_table(path: str | Path, is_matrix: bool = False, text: str | None = None) -> list[Row]:
    """The rows of a CSV or TSV file, or of its `text`, from the header on, all of one width.

    The separator is detected. Blank rows and columns, and titles above the header, are left out.
    A matrix keeps its blank columns, and a comma between its semicolons belongs to a number.
    """
    text = read_text(path) if text is None else text
    suffix = Path(path).suffix.lower()
    refuse_if(suffix in (".yaml", ".yml", ".toml", ".md"), f"{path} ends in {suffix}, {_NOT_READ}")
    separator = _separator(text[:50_000], is_matrix)
    lines = [line + "\n" for line in re.sub(r'^"?sep=."?', "", text).split("\n")]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:  # a stray quotation mark would swallow the rows after it
                spanned = [re.sub('" +', '"', each) for each in lines[line - 1 : reader.line_num]]
                list(csv.reader(spanned, reader.dialect, strict=True))
            if any(cell.strip() for cell in cells):
                rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quotation mark open?") from error
    refuse_if(not rows, f"{path} is empty")
    rows = _without_preamble(rows, is_matrix)
    width = len(rows[0][1])
    for line, cells in rows:
        if any(cells[width:]):
            problem = f"{path}, line {line}: {len(cells)} cells, but line {rows[0][0]} has {width}"
            raise UserError(f"{problem}. Put quotes around a cell that holds {separator!r}.")
        cells[:] = (cells + [""] * width)[:width]
    used = [i for i in range(width) if is_matrix or any(cells[i] for _, cells in rows)]
    return [(line, [cells[i] for i in used]) for line, cells in rows]


def _separator(text: str, is_matrix: bool) -> str:
    """The mark that cuts most of the first rows into one same number of cells."""
    if declared := re.match(r'"?sep=(.)"?\n', text):  # as Excel does
        return declared[1]
    lines = re.sub(r'"[^"]*"', "", text).split("\n")[:50]
    has_tabs = re.search(r"[^,;|\s]\t *\S", text)  # and not as padding
    has_decimal_commas = is_matrix and re.search(r";\S?\d+,\d|\d,\d+;\S", text)
    preferred = "\t" if has_tabs else ";" if has_decimal_commas else ""
    marks = preferred + ",\t;|"  # the first wins a tie
    widths = {mark: Counter(line.count(mark) for line in lines if mark in line) for mark in marks}
    return max(marks, key=lambda mark: max(widths[mark].values(), default=0))


def _without_preamble(rows: list[Row], is_matrix: bool) -> list[Row]:
    """Start at the header or, if there is none, at the first row that is no title or comment."""

    def is_header(cells: list[str]) -> bool:
        return sum(bool(re.fullmatch(_HEADING, heading_key(cell))) for cell in cells) > 1

    for start, (line, cells) in enumerate(rows[:20]):
        below = rows[start + 1][1] if start + 1 < len(rows) else []
        if cells[0].startswith("#") and not _DATUM.fullmatch(cells[0]):
            cells = [cells[0].lstrip("# "), *cells[1:]]  # np.savetxt writes its header so
            are_words = all(re.fullmatch(r"([^\W\d][\w-]*)?", cell) for cell in cells)
            if not (are_words and len(below) == len(cells) and any(map(_DATUM.search, below))):
                continue
        is_title = sum(map(bool, cells)) < 2 or (is_header(below) and not is_header(cells))
        is_lone_number = is_matrix and re.fullmatch(r"\W?[\d.,]+([eE].?\d+)?", "".join(cells))
        if not is_title or (len(cells) > 1 and (is_lone_number or _DATUM.search(cells[0]))):
            return [(line, cells), *rows[start + 1 :]]
    return rows


def as_text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def parse_cell(text: str, place: str = "a cell") -> Any:
    """The list or dict that a cell spells in JSON, Python or NumPy, or else the text itself."""
    if not text.endswith(("]", "}", ")")) or not (text[0] in "[{(" or _WRAPPER.match(text)):
        return text
    with suppress(ValueError, RecursionError):  # most are JSON but for their quotes: far faster
        as_json = text if '"' in text or "\\" in text else text.replace("'", '"')
        return json.loads(as_json, parse_constant=lambda _: None)
    python = ["["]
    for token in _TOKEN.findall(re.sub(r",\s*dtype=[^)]*\)$", ")", text)):
        if python[-1] not in "[{(,:" and token not in "]}),:":  # NumPy writes no commas
            python.append(",")
        python.append("(" if _WRAPPER.fullmatch(token) else _AS_PYTHON.get(token, token))
    try:
        (value,) = ast.literal_eval("".join(python) + "]")
        if "..." in python and len(python) > 4:
            raise UserError(f"{place}: NumPy cut a list short with '...'. Save it with .tolist().")
        value = json.loads(json.dumps(value, default=sorted))  # tuples and sets become lists
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text  # such as "(laughs) a dog (barks)"
    return value if isinstance(value, list | dict) else text


def texts_in(cell: str, place: str, blanks: Collection[str] = BLANKS) -> list[str]:
    """The items of the list that a cell spells, or else the cell itself, less the blank ones."""
    value = parse_cell(cell, place)
    items = value if isinstance(value, list) else [value]
    if any(item and isinstance(item, list | dict) for item in items):
        raise UserError(f"{place}: expected a text or a list of texts, not {cell[:60]}")
    texts = [as_text(item) for item in items if item not in ([], {})]
    return [text for text in texts if text and text not in blanks]


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    as_utf8: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with write_atomically(path) as temporary, temporary.open("w", **as_utf8) as file:
        writer = csv.writer(file)
        for row in itertools.chain([header], rows):  # one at a time: they may not fit in memory
            writer.writerow(f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x for x in row)
