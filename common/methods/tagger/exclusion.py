"""--exclude_tags. Labels are read over all tags, since class numbers count the excluded ones too,
and are narrowed after that."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from common import log
from common.cli import Parser
from common.data.files import PathList
from common.data.tags.tag_cells import tag_key
from common.errors import UserError, refuse_if, some
from common.methods.tagger.labels import Labels, read_vocabulary

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")


def settle_exclusions(parser: Parser, args: Namespace) -> None:
    """Replace files by the names in them, so that a run stores these and needs no file again."""
    if "exclude_tags" in args.given:
        args.exclude_tags = listed_names(args.exclude_tags or []) or None
    elif args.mode == "train" and args.ckpt:
        parser.inherit(args, args.ckpt, ["exclude_tags"])


def listed_names(words: Iterable[str | Path]) -> list[str]:
    """Each word is a tag or, if it has the suffix of one, a file that lists tags."""
    names = set()
    for word in map(str, words):
        try:
            is_file = word.lower().endswith(_LIST_SUFFIXES)
            names.update(read_vocabulary(Path(word).expanduser()) if is_file else [word])
        except UserError as error:
            raise UserError(f"--exclude_tags: {error}") from error
    return sorted(names)


def without(tags: Iterable[str], excluded: Iterable[str]) -> list[str]:
    keys = set(map(tag_key, excluded))
    return [tag for tag in tags if tag_key(tag) not in keys]


def warn_of_unknown(excluded: Iterable[str], tags: Iterable[str]) -> None:
    if unknown := without(excluded, tags):
        log.warn(f"--exclude_tags: {len(unknown)} names match no tag: {some(unknown, 20)}")


def narrow(labels: Labels, tags: Sequence[str], drop_untagged: bool, source: str) -> None:
    """Keep only `tags`. With `drop_untagged`, an image that loses its last tag goes too."""
    place = {tag: index for index, tag in enumerate(tags)}
    places = np.array([place.get(tag, -1) for tag in labels.tags], np.int32)
    indices = places[labels.indices]  # of each label in `tags`, or -1
    stays = indices >= 0
    refuse_if(not stays.any(), f"--exclude_tags leaves no tag on any image of {source}")
    offsets = np.append(0, stays.cumsum())[labels.offsets]  # [images + 1]
    if drop_untagged:
        is_kept = (np.diff(offsets) > 0) | (np.diff(labels.offsets) == 0)  # [images]
        labels.paths = PathList(itertools.compress(labels.paths, is_kept))
        labels.hashes, labels.keys = labels.hashes[is_kept], labels.keys[is_kept]
        offsets = offsets[np.append(True, is_kept)]
    labels.all_tags = labels.tags
    labels.tags = list(tags)
    labels.indices = indices[stays]
    labels.offsets = offsets
