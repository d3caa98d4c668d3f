"""Folders such as train/, val2017/ and seg_test/, whose names are splits and not classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

SPLIT_WORDS = dict.fromkeys(["training", "train"], "train")
SPLIT_WORDS |= dict.fromkeys(["validation", "validate", "valid", "val", "dev"], "val")
SPLIT_WORDS |= dict.fromkeys(["evaluation", "eval"], "val")
SPLIT_WORDS |= dict.fromkeys(["testing", "test", "holdout"], "test")
_WORD = re.compile("|".join(sorted(SPLIT_WORDS, key=len, reverse=True)))
_NAME = re.compile(rf"(?<![a-z])({_WORD.pattern})[ _-]?(set|data|images)?\d*(?![a-z])")
_PLAIN = re.compile(r"(val|validation|test|testing|holdout)(set|data)?(?![a-z])", re.IGNORECASE)
_IMAGES = re.compile(r"(jpeg)?images?|imgs?", re.IGNORECASE)
_MASKS = re.compile(r"(mask|annotation|label|segmentation(class|object)?)s?", re.IGNORECASE)

_Folder = tuple[str, ...]


def split_of(name: str, anywhere: bool = False) -> str | None:
    """The split that Val, val2017 or test_set names. With `anywhere`, that of my_val_clips too."""
    found = _NAME.search(name.lower()) if anywhere else _NAME.fullmatch(name.lower())
    return SPLIT_WORDS[found[1]] if found else None


def read(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each file's side and class, from its path below the data folder, such as "val/dog/1.jpg".

    A side is "train", "val", "test" or "mask". A file in no class folder has the class "".
    """
    parents = [name.rpartition("/")[0] for name in names]
    folders = {parent: tuple(filter(None, parent.split("/"))) for parent in set(parents)}
    children = _children(folders.values())
    photos = [folder for folder in folders.values() if not _holds_masks(folder, children)]
    places = _places(photos)
    found = [places.get(folders[parent], ("mask", "")) for parent in parents]
    return [side for side, _ in found], [label for _, label in found]


def split_names(names: Collection[str]) -> dict[str, str]:
    """The names that are a split's, each with that split.

    Other words may stand beside the split's only if a training and a held-out name share them, as
    in seg_train and seg_test, or train.X1 and val.X. That keeps bullet_train and test_tube apart.
    """
    by_pattern: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        lower = name.lower()
        for word in _WORD.finditer(lower):
            pattern = re.sub(r"\d", "", f"{lower[: word.start()]}*{lower[word.end() :]}")
            by_pattern[pattern][name] = SPLIT_WORDS[word[0]]

    splits = {name: split for name in names if (split := split_of(name))}
    for _, group in sorted(by_pattern.items()):
        if "train" in group.values() and len(set(group.values())) > 1:
            splits |= group
    return splits


def _children(folders: Collection[_Folder]) -> dict[_Folder, set[str]]:
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    return children


def _holds_masks(folder: _Folder, children: dict[_Folder, set[str]]) -> bool:
    depths = [depth for depth, name in enumerate(folder) if _MASKS.fullmatch(name)]
    return any(_IMAGES.fullmatch(name) for depth in depths for name in children[folder[:depth]])


def _places(folders: list[_Folder]) -> dict[_Folder, tuple[str, str]]:
    children = _children(folders)
    splits = split_names({name for folder in folders for name in folder})
    for siblings in children.values():  # beside train/, my_val_clips/ is a split too
        loose = {name: splits.get(name) or split_of(name, anywhere=True) for name in siblings}
        has_train = any(loose[name] == "train" for name in loose if name.lower()[:5] == "train")
        if has_train and (all(loose.values()) or {"val", "test"} & set(map(splits.get, loose))):
            splits |= {name: split for name, split in loose.items() if split}
    # A train/ among bus/ and car/ is a class, and so is a valid/ beside invalid/.
    found = set(splits.values())
    is_all_train = all(splits.get(name) == "train" for name in children[()])
    is_plain = any(_PLAIN.match(name) for name in splits)
    if not (is_all_train or is_plain or len(found) > 1):
        splits = {}
    # Beside val/test/, the folder train/test/ is a class too.
    held_out = [name for name in children[()] if splits.get(name) in ("val", "test")]
    classes = {name for parent in held_out for name in children[parent,] if name != parent}

    places = {}
    for folder in folders:
        depths = [depth for depth, name in enumerate(folder) if name in splits]
        if not depths:  # beside train/, a folder such as unlabeled/ is no class
            is_class = folder and "train" not in splits.values()
            places[folder] = ("train", folder[0] if is_class else "")
            continue
        depth, *inner = depths
        sides = [splits[folder[depth]]]
        sides += [splits[folder[each]] for each in inner if folder[each] not in classes]
        side = next((side for side in sides if side != "train"), "train")

        # The class is that of train/dog/, or else of dog/train/.
        below = folder[depth + 1 :]
        is_alone = below and len(children[folder[: depth + 1]]) == 1
        if is_alone and (splits.get(below[0]) == side or below[0].lower() in ("images", "data")):
            labels = below[1:]  # archives unpack to train/train/dog/ or train/images/dog/
        else:
            labels = below or folder[:depth]
        places[folder] = (side, labels[0] if labels else "")
    return places
