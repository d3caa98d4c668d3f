"""Finding the files that a table names, wherever the table was written."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from common.data.tables import YOUTUBE_TITLE, Table, as_seen
from common.errors import UserError, refuse_if, some

# What the downloaders of Kinetics, VGGSound and AudioSet call a clip, from its id, start and end.
_CLIP_NAMES = ["{}_{:06}_{:06}", "{}_{:06}", "{}_{}_{}", "{}_{:.3f}_{:.3f}", "{}", "Y{}"]


def names_in(table: Table, column: int, files: Iterable[Path]) -> list[str]:
    """The names in a column. An id of YouTube becomes the name that its clip has among `files`."""
    names, start, end = table.names(column), "timestart|start(s|seconds|time)?", "timeend|end.*"
    if column not in table.titled(YOUTUBE_TITLE) or not table.titled(start):
        return names
    stems, starts = {file.stem for file in files}, table.numbers(start)
    ends = table.numbers(end) if table.titled(end) else [second + 10 for second in starts]
    for row, clip in enumerate(zip(names, starts, ends, strict=True)):
        spellings = [form.format(*clip) for form in _CLIP_NAMES]
        names[row] = next((name for name in spellings if name in stems), spellings[0])
    return names


def replacements(files: Collection[Path]) -> dict[Path, Path]:
    """Kinetics-400 mends broken files of train/ and val/ by namesakes in replacement/."""
    newer = {file.name: file for file in files if "replacement" in file.parts}
    found = {}
    for old, new in ((file, newer[file.name]) for file in files if file.name in newer):
        forks = (pair for pair in zip(old.parts, new.parts, strict=False) if pair[0] != pair[1])
        if next(forks, None) in [(side, "replacement") for side in ("train", "val", "test")]:
            found[old] = new
    return found


def locate(
    names: Sequence[str],
    roots: Sequence[Path],
    suffixes: Collection[str],
    among: Collection[str | Path] = (),
) -> list[str | None]:
    """Each name's file, or None. A name may use backslashes, differ from the file in letter case
    or invisibly, lack its suffix, or begin with folders that the root already includes.

    One root and one number of leading folders serve the whole table: those that find the most.
    To accept absolute names as they are, put Path("/") among the roots.
    The files `among` are also found by the end of their path, and under another of the `suffixes`.
    """

    @functools.cache  # listing each folder once is far cheaper than asking for a million files
    def listing(folder: str) -> dict[str, str]:
        entries = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        stems = {_stem(_fold(entry), suffixes): entry for entry in entries}
        return stems | {_fold(entry): entry for entry in entries} | {x: x for x in [*entries, ".."]}

    def find(root: Path, parts: Sequence[str]) -> str | None:
        path = str(root)
        for part in parts:
            entry = listing(path).get(part) or listing(path).get(_fold(part))
            if not entry:
                return None
            path = os.path.join(path, entry)
        return os.path.normpath(path) if parts else None

    split = [_parts(name) for name in names]
    sample = split[:: 1 + len(split) // 100]
    layouts = [(root, skip) for skip in range(max([1, *map(len, sample)])) for root in roots]
    counts = [len({find(root, each[skip:]) for each in sample} - {None}) for root, skip in layouts]
    root, skip = layouts[counts.index(max(counts))]
    paths = [find(root, parts[skip:]) for parts in split]
    if skip:  # without their leading folders, train/1.jpg and test/1.jpg would name one file
        is_inside = [_fold("".join(parts[skip - 1 : skip])) == _fold(root.name) for parts in split]
        if any(is_inside):  # the root is train/, so test/ lies beside it
            paths = [x if inside else None for x, inside in zip(paths, is_inside, strict=True)]
        first: dict[str, int] = {}
        for row, path in enumerate(paths):
            if path and split[first.setdefault(path, row)][:skip] != split[row][:skip]:
                both = f"{names[first[path]]} and {names[row]} would both be {path}"
                raise UserError(f"{both}. Name the folder where their paths begin.")
    if not among:  # which spares a pass over all names
        return paths

    by_end = defaultdict(list)
    files = [*map(Path, among)] if None in paths else []
    for file in sorted(set(files) - set(replacements(files))):
        parts = _parts(_stem(_fold(os.path.abspath(file)), suffixes))
        for start in range(len(parts)):
            by_end[parts[start:]].append(str(file))
    spelled = {os.path.abspath(file): str(file) for file in among}
    for row, (name, path) in enumerate(zip(names, paths, strict=True)):
        found = [path] if path else by_end[_parts(_stem(_fold(name), suffixes))]
        refuse_if(len(found) > 1, f"{name} could be any of {some(found)}: give its path")
        paths[row] = spelled.get(os.path.abspath(found[0]), path) if found else None
    return paths


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _stem(name: str, suffixes: Collection[str]) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix in suffixes else name


def _fold(name: str) -> str:
    return as_seen(name).casefold()
