"""Folders such as train/, val2017/ and seg_test/, whose names are splits and not classes."""

import re
from collections.abc import Collection, Sequence

from common import log
from common.errors import some

_WORD = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?")
_PLAIN_NAME = re.compile(r"\*[ _-]?(\d*|set|data|images)")  # * stands for the word


def find_splits(folders: Collection[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, str]]:
    """The split ("train", "val" or "test") and the class of each folder, given as its path's parts.

    The first split's name on a path counts, and a folder below none is for training. The result is
    empty if no name is a split's. So a folder "train" among "bus" and "car" stays a class.
    """
    splits = _split_names({name for folder in folders for name in folder})
    depths = {folder: _depth_of_split(folder, splits) for folder in folders}
    found = {splits[folder[depth]] for folder, depth in depths.items() if depth is not None}
    is_all_in_one = len({folder[:1] for folder in folders}) == 1 and 0 in depths.values()
    if not (found - {"train"} or is_all_in_one):
        return {}
    if "train" not in found and None in depths.values():
        names = some(sorted(splits))
        log.warn(
            f"--data_root: folders called {names} are held out. If they are classes, rename them."
        )

    places = {}
    for folder, depth in depths.items():
        if depth is None:  # beside train/, a folder such as unlabeled/ is no class
            split, classes = "train", () if "train" in found else folder
        else:  # train/dog/, or else dog/train/
            split, classes = splits[folder[depth]], folder[depth + 1 :] or folder[:depth]
        places[folder] = (split, classes[0] if classes else "")
    return places


def _split_names(names: Collection[str]) -> dict[str, str]:
    """The names that are a split's, each with that split.

    Other words may stand beside the split's only if a training and a held-out name share them, as
    in seg_train and seg_test. That keeps bullet_train and test_tube apart.
    """
    by_pattern: dict[str, dict[str, str]] = {}
    for name in names:
        lower = name.lower()
        for word in _WORD.finditer(lower):
            pattern = f"{lower[: word.start()]}*{lower[word.end() :]}"
            split = next(each for each in ("train", "val", "test") if word[0].startswith(each))
            by_pattern.setdefault(pattern, {})[name] = split

    splits: dict[str, str] = {}
    for pattern, group in sorted(by_pattern.items()):
        is_pair = "train" in group.values() and len(set(group.values())) > 1
        if is_pair or _PLAIN_NAME.fullmatch(pattern):
            splits |= group
    return splits


def _depth_of_split(folder: Sequence[str], splits: Collection[str]) -> int | None:
    return next((depth for depth, name in enumerate(folder) if name in splits), None)
