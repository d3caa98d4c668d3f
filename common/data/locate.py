"""Finding the files that a table names, wherever the table was written."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from common.errors import UserError


def locate(
    names: Sequence[str], roots: Sequence[Path], suffixes: Collection[str]
) -> list[str | None]:
    """Each name's file, or None. A name may use backslashes, differ from the file in letter case
    or accent encoding, lack its suffix, or begin with folders that the root already includes.

    One root and one number of leading folders serve the whole table: those that find the most.
    To accept absolute names as they are, put Path("/") among the roots.
    """
    folders = _Folders(suffixes)
    parts = [
        [p for p in name.replace("\\", "/").split("/") if p not in ("", ".")] for name in names
    ]
    sample = parts[:: 1 + len(parts) // 100]
    layouts = [(root, skip) for skip in range(max(map(len, sample), default=1)) for root in roots]

    def found(layout: tuple[Path, int]) -> int:
        return len({folders.find(layout[0], name[layout[1] :]) for name in sample} - {None})

    root, skip = max(layouts, key=found)
    paths = [folders.find(root, name[skip:]) for name in parts]
    return _kept_apart(names, [name[:skip] for name in parts], paths, root) if skip else paths


def _kept_apart(
    names: Sequence[str], skipped: list[list[str]], paths: list[str | None], root: Path
) -> list[str | None]:
    """Without their `skipped` folders, train/1.jpg and test/1.jpg would name one file."""
    is_inside = [bool(folders) and _fold(folders[-1]) == _fold(root.name) for folders in skipped]
    if any(is_inside):  # the root is train/, so test/ lies beside it
        paths = [path if inside else None for path, inside in zip(paths, is_inside, strict=True)]
    first: dict[str, int] = {}
    for index, path in enumerate(paths):
        if path and skipped[first.setdefault(path, index)] != skipped[index]:
            raise UserError(
                f"{names[first[path]]} and {names[index]} would both be {path}. "
                "Name the folder where their paths begin."
            )
    return paths


class _Folders:
    """Lists each folder once, which is far cheaper than asking for a million files in turn."""

    def __init__(self, suffixes: Collection[str]) -> None:
        self.suffixes = suffixes
        self.listings: dict[str, dict[str, str]] = {}

    def find(self, root: Path, parts: Sequence[str]) -> str | None:
        path = str(root)
        for part in parts:
            listing = self._listing(path)
            name = part if part == ".." else listing.get(part) or listing.get(_fold(part))
            if name is None:
                return None
            path = os.path.join(path, name)
        is_media = os.path.splitext(path)[1].lower() in self.suffixes
        return os.path.normpath(path) if parts and (is_media or os.path.isfile(path)) else None

    def _listing(self, folder: str) -> dict[str, str]:
        if folder not in self.listings:
            names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
            pairs = [os.path.splitext(name) for name in names]
            stems = {_fold(a): a + b for a, b in pairs if b.lower() in self.suffixes}
            folded = {_fold(name): name for name in names}
            self.listings[folder] = stems | folded | {name: name for name in names}
        return self.listings[folder]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
