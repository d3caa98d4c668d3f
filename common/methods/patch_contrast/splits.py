"""Folders such as train/, val2017/ and seg_test/, whose names are splits and not classes."""

import re
from collections.abc import Collection, Sequence

from common import log
from common.data.split_folders import SPLIT_WORDS, split_of
from common.errors import some

_WORD = re.compile("|".join(sorted(SPLIT_WORDS, key=len, reverse=True)))


def find_splits(folders: Collection[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, str]]:
    """The split ("train", "val" or "test") and the class of each folder, given as its path's parts.

    The first split's name on a path counts, and a folder below none is for training. The result is
    empty if no name is a split's. So a folder "train" among "bus" and "car" stays a class.
    """
    splits = _split_names({name for folder in folders for name in folder})
    depths = {folder: _depth_of_split(folder, splits) for folder in folders}
    found = {splits[folder[depth]] for folder, depth in depths.items() if depth is not None}
    is_all_in_one = len({folder[:1] for folder in folders}) == 1 and 0 in depths.values()
    has_splits = bool(found - {"train"}) or is_all_in_one
    others = {folder[0] for folder, depth in depths.items() if folder and depth is None}
    if has_splits or (len(folders) > 1 and all(split_of(x, anywhere=True) for x in others)):
        _warn_if_held_out(others)
    if not has_splits:
        return {}
    if "train" not in found and None in depths.values():
        names = some(sorted(splits))
        log.warn(
            f"--data_root: folders called {names} are held out. If they are classes, rename them."
        )

    children: dict[tuple[str, ...], set[str]] = {}
    for folder in folders:
        for level, name in enumerate(folder):
            children.setdefault(folder[:level], set()).add(name)

    places = {}
    for folder, depth in depths.items():
        if depth is None:  # beside train/, a folder such as unlabeled/ is no class
            split, classes = "train", () if "train" in found else folder
        else:  # train/dog/, or else dog/train/
            split = splits[folder[depth]]
            below = folder[depth + 1 :]
            # Archives unpack to train/train/dog/ or train/images/dog/.
            is_alone = below and len(children[folder[: depth + 1]]) == 1
            if is_alone and (
                splits.get(below[0]) == split or below[0].lower() in ("images", "data")
            ):
                classes = below[1:]
            else:
                classes = below or folder[:depth]
        places[folder] = (split, classes[0] if classes else "")
    return places


def _warn_if_held_out(names: Collection[str]) -> None:
    if held_out := sorted(x for x in names if split_of(x, anywhere=True) in ("val", "test")):
        log.warn(
            f"--data_root: {some(held_out)} may be meant as held out, but is trained on. "
            "Give the training folder as --data_root, and the other as --val_root."
        )


def _split_names(names: Collection[str]) -> dict[str, str]:
    """The names that are a split's, each with that split.

    Other words may stand beside the split's only if a training and a held-out name share them, as
    in seg_train and seg_test, or train.X1 and val.X. That keeps bullet_train and test_tube
    apart.
    """
    by_pattern: dict[str, dict[str, str]] = {}
    for name in names:
        lower = name.lower()
        for word in _WORD.finditer(lower):
            pattern = re.sub(r"\d", "", f"{lower[: word.start()]}*{lower[word.end() :]}")
            by_pattern.setdefault(pattern, {})[name] = SPLIT_WORDS[word[0]]

    splits = {name: split for name in names if (split := split_of(name))}
    for _, group in sorted(by_pattern.items()):
        if "train" in group.values() and len(set(group.values())) > 1:
            splits |= group
    return splits


def _depth_of_split(folder: Sequence[str], splits: Collection[str]) -> int | None:
    return next((depth for depth, name in enumerate(folder) if name in splits), None)
