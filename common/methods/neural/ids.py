"""Stimulus ids and runs from a list or a table, and the images that the ids name."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from common import log
from common.data.images import IMAGE_SUFFIXES
from common.data.locate import locate
from common.data.signatures import file_kind
from common.data.tables import heading_key, read_table, read_text
from common.errors import UserError, refuse_if, some
from common.methods.neural.containers import read_stored, split_name
from common.methods.neural.matrices import (
    NAME_HEADING,
    SeveralColumns,
    as_column,
    read_text_column,
)

_GROUPING = re.compile(r"group|(run|session|sess?)(id|no|nr|num|number|idx|index)?")


class ImageFolder:
    """`paths` are the images below `folder`, in natural order."""

    def __init__(self, folder: str, paths: list[Path]) -> None:
        self.folder = folder
        self.paths = paths
        self._by_name: dict[str, list[Path]] = {}
        for path in paths:
            for name in {path.name.casefold(), path.stem.casefold()}:
                self._by_name.setdefault(name, []).append(path)

    def matches(self, ids: Sequence[str]) -> list[list[Path]]:
        """An id is a path from the folder, or the bare name of a file at any depth below it."""
        found = locate(ids, [Path(self.folder)], IMAGE_SUFFIXES)
        return [
            [Path(path)] if path else self._by_name.get(name.casefold(), [])
            for name, path in zip(ids, found, strict=True)
        ]

    def find(self, ids: Sequence[str], source: object) -> list[str]:
        """Each id's one image."""
        matches = dict(zip(ids, self.matches(ids), strict=True))
        if missing := [name for name, paths in matches.items() if not paths]:
            raise UserError(
                f"{source}: {len(missing)} ids name no image in {self.folder}: {some(missing)}. "
                "An id is a file's name, with or without its suffix."
            )
        for name, paths in matches.items():
            advice = "Put its folder before it."
            refuse_if(len(paths) > 1, f"{source}: the id {name} may be {some(paths)}. {advice}")
        return [str(matches[name][0]) for name in ids]


def read_ids(source: str, rows: Collection[int], images: ImageFolder | None) -> list[str]:
    """From a list, an array, or a table's column. `rows` has the numbers of ids that would fit."""
    if stored := read_stored(source):
        return as_column(stored.values, source)
    path, heading = split_name(source)
    if heading:
        return _from_table(path, heading, images)
    try:
        ids = read_text_column(path)
    except SeveralColumns:
        return _from_table(path, None, images)

    is_one_too_many = len(ids) not in rows and len(ids) - 1 in rows
    if is_one_too_many and _may_be_heading(ids, images):
        log.warn(f"{path} has one line too many, so {ids[0]!r} is taken for its heading")
        return ids[1:]
    return ids


def grouping_columns(source: str) -> dict[str, list[str]]:
    """By heading, the columns of runs, sessions or groups, if `source` is a table that has any."""
    path, _ = split_name(source)
    if not path.is_file() or file_kind(path):
        return {}
    with path.open("rb") as file:  # a quick look spares a large matrix a second reading
        start = file.read(2**20).replace(b"\0", b"").decode("latin-1")
    words = set(re.findall(r"[A-Za-z][-.\w]*", start, re.ASCII))
    if not any(_GROUPING.fullmatch(heading_key(word)) for word in words):
        return {}
    header, columns = _columns(path)
    pairs = zip(header, columns, strict=True) if len(header) > 1 else ()
    return {title: cells for title, cells in pairs if _GROUPING.fullmatch(heading_key(title))}


def runs_in(columns: dict[str, list[str]], source: str, rows: int) -> list[str]:
    """Each row's run, if `columns` name any. Run 1 of another session is another run."""
    named = {title: cells for title, cells in columns.items() if heading_key(title) != "group"}
    for title, cells in named.items():
        filled = sum(map(bool, cells))
        problem = f"{source} names the {title} of {filled} rows, and the responses have {rows}"
        refuse_if(not filled == len(cells) == rows, f"{problem}. Mend it, or give --groups none.")
    return ["/".join(cells) for cells in zip(*named.values(), strict=True)]


def read_runs(source: str, rows: int) -> list[str]:
    """What --groups names: a list, an array or a table's column."""
    path, heading = split_name(source)
    if stored := read_stored(source):
        runs = as_column(stored.values, source)
    elif heading:
        runs = _from_table(path, heading, None)
    else:
        runs = runs_in(grouping_columns(source), source, rows) or read_text_column(path, rows)
    return runs_in({"run": runs}, f"--groups: {source}", rows)


def _may_be_heading(ids: list[str], images: ImageFolder | None) -> bool:
    names_an_image = images and images.matches(ids[:1])[0]
    return not (names_an_image or ids[0].isdecimal() or ids[0] in ids[1:])


def _columns(path: Path) -> tuple[list[str], list[list[str]]]:
    """A table's first row, and the columns below it."""
    text = read_text(path)
    words = [line.split() for line in text.splitlines() if line.strip()]
    if not re.search(r"[,;|\t]", text) and len({len(row) for row in words}) == 1:
        text = "\n".join(map("\t".join, words))  # spaces were its separator
    header, *body = (cells for _, cells in read_table(path, text=text))
    return header, [[cells[index] for cells in body] for index in range(len(header))]


def _from_table(path: Path, heading: str | None, images: ImageFolder | None) -> list[str]:
    """The column with this `heading`, or with a known one, or else the one that names images."""
    header, columns = _columns(path)
    numbers = [str(index + 1) for index in range(len(header))]
    if heading in numbers and heading not in header:  # of a table without a header
        index = numbers.index(heading)
        return as_column([header[index], *columns[index]], path)
    if heading:
        chosen = [index for index, title in enumerate(header) if title == heading]
    else:
        chosen = [index for index, title in enumerate(header) if NAME_HEADING.fullmatch(title)]
    if not heading and images:
        # Numbers could be those of trials or runs, which name 1.png and 2.png by accident.
        texts = [index for index, cells in enumerate(columns) if not "".join(cells).isdecimal()]
        naming = [index for index in texts if all(images.matches(columns[index]))]
        if len(chosen) != 1:
            chosen = naming
        elif chosen[0] not in texts:
            numbered = images.matches(columns[chosen[0]])
            chosen += [index for index in naming if images.matches(columns[index]) != numbered]
    if len(chosen) != 1:
        raise UserError(
            f"{path} has the columns {some(header, 30)}. "
            f"Name the one that you mean, as in {path.name}:COLUMN. "
            "If there is no header, give its number, from 1."
        )
    if not heading:
        log.info(f"{path}: the stimulus ids are its column {header[chosen[0]]}")
    return as_column(columns[chosen[0]], path)
