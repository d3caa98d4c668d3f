"""Finding the files that a table names, wherever the table was written."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path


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
    return [folders.find(root, name[skip:]) for name in parts]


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
