"""Text, tables and folders as people, spreadsheets, Windows and macOS leave them; safe writing."""

import codecs
import csv
import hashlib
import io
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import RunError, UserError

Row = tuple[int, list[str]]  # a line number, counted from 1, and that row's cells
_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini", "__pycache__"}


def read_text(path: str | Path) -> str:
    """UTF-8, UTF-16 or Windows-1252 text, with plain line ends and composed accents."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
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


def read_lines(path: str | Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a data file") from error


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


def natural_key(name: str | Path) -> list[Any]:
    """Sorts img2 before img10, whatever the letter case."""
    text = unicodedata.normalize("NFC", str(name))
    parts = re.split(r"([0-9]+)", text.casefold())
    return [[int(part) if i % 2 else part for i, part in enumerate(parts)], text]


def list_files(root: str | Path, suffixes: Collection[str], flag: str) -> list[Path]:
    """The files with these suffixes below a folder (or that one file), in natural order.

    Hidden files and system litter are left out. Finding none is an error that names `flag`.
    """
    root = Path(root)
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise UserError(f"{flag}: {root} does not exist")

    def refuse(error: OSError) -> None:
        raise UserError(f"{flag}: cannot list {error.filename}: {error.strerror}")

    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link back to where we have been
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_litter(name))
        wanted = [name for name in names if os.path.splitext(name)[1].lower() in suffixes]
        found += [Path(folder, name) for name in wanted if not _is_litter(name)]
    if not found:
        raise UserError(f"{flag}: {root} holds no {', '.join(sorted(suffixes))} files")
    return sorted(found, key=natural_key)


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _LITTER


class PathList:
    """Many paths in one array. Forked workers share it, whereas they would copy a list."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.array = np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Path:
        return Path(os.fsdecode(self.array[index]))

    def __iter__(self) -> Iterator[Path]:
        return (self[index] for index in range(len(self)))


def digest(items: Iterable[object]) -> str:
    """A short fingerprint of arrays, names or numbers, for `Run(data=...)` and cache keys."""
    state = hashlib.sha256()
    for item in items:
        state.update(item.tobytes() if isinstance(item, np.ndarray) else os.fsencode(str(item)))
        state.update(b"\0")
    return state.hexdigest()[:16]


def cache_folder(name: str) -> Path:
    """Where things go that can be made again: below $XDG_CACHE_HOME, or ~/.cache."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "five-trainers", name)


def output_file(output: str | Path, name: str, signature: bytes | None = None) -> Path:
    """`--output` as a file: `name` inside it if it is a folder.

    A slip must not destroy labels or responses. So an existing file is replaced only if it starts
    with `signature` or, where the format has none, is called `name`.
    """
    path = Path(output)
    if path.is_dir() or not (path.suffix or path.exists()):
        path = path / name
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            is_ours = file.read(len(signature)) == signature if signature else path.name == name
        if not is_ours:
            raise UserError(f"--output: {path} exists. Remove it, or choose another name.")
    return path


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write. It becomes `path` only once it is whole and on the disk."""
    path = Path(path)
    temporary = path.with_name(f".{path.name[:200]}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _sync(temporary)
            temporary.replace(path)
            _sync(path.parent)
        finally:
            temporary.unlink(missing_ok=True)
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: str | Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in [header, *rows])
    write_text(path, text.getvalue())
