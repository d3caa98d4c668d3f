"""Words for what voxels prefer: the tags that are most over-represented among their top images."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from common import flags, log
from common.cli import Parser
from common.data.tags.label_files import Record, read_records
from common.data.tags.sidecars import find_sidecar
from common.data.tags.tag_cells import tag_key
from common.errors import UserError, refuse_if
from common.methods.neural.stimuli import Stimuli

TAG_COLUMNS = "target rank tag count_in_top top_images count_in_bank bank_images p".split()
_LISTED = 5  # tags for each voxel or region, at most
_SIGNIFICANT = 0.05
_DRAWS = 1999  # random sets of images
_READING_FLAGS = {"sidecar_suffix", "tag_separator", "path_column", "tag_column", "min_confidence"}


def add_tag_flags(parser: Parser) -> None:
    add = parser.group("the bank's tags, read as by the tagger", kind="action", modes=["interpret"])
    add("--bank_tags", None, "a table or JSON file of tags, if not sidecars", type=flags.path)
    add("--sidecar_suffix", ".txt", "suffix of the tag files beside the images")
    add("--tag_separator", None, "the mark between tags in a cell or sidecar; by default, detected")
    add("--path_column", None, "the table's column of images; by default, detected")
    add("--tag_column", None, "its column or columns of tags; by default, detected", nargs="+")
    add("--min_confidence", None, "least score of a scored tag; 0 keeps all", type=flags.share)


class TagCount(NamedTuple):
    tag: str
    count_in_top: int
    top_images: int
    count_in_bank: int
    bank_images: int
    p: float  # that any tag stands out so much, among as many images drawn at random


class BankTags:
    """`tags` has those of each of the bank's images by its index, unless they are unknown."""

    def __init__(self, tags: dict[int, Sequence[str]]) -> None:
        spellings: dict[str, str] = {}
        self.tags = {
            image: {spellings.setdefault(tag_key(tag), tag) for tag in own}
            for image, own in tags.items()
        }
        self.counts = Counter(tag for own in self.tags.values() for tag in own)
        self._tried = sum(count < len(self.tags) for count in self.counts.values())
        self._nulls: dict[int, np.ndarray] = {}  # by the number of images

    def over_represented(self, images: Sequence[int]) -> list[TagCount]:
        """The tags that are significant, allowing for all that were tried. The surest is first."""
        known = [self.tags[image] for image in images if image in self.tags]
        found = []
        for chance, tag, count in sorted(self._chances(known))[:_LISTED]:
            as_lucky = np.count_nonzero(self._null(len(known)) <= chance)
            # Bonferroni's bound resolves what no draw reaches.
            p = min((1 + as_lucky) / (1 + _DRAWS), chance * self._tried)
            if chance < 1 and p <= _SIGNIFICANT:
                found.append(TagCount(tag, count, len(known), self.counts[tag], len(self.tags), p))
        return found

    def _chances(self, images: list[set[str]]) -> list[tuple[float, str, int]]:
        """For each tag of these images: the chance of at least its count, the tag and the count."""
        counts = Counter(tag for own in images for tag in own)
        return [
            (_chance(count, len(images), self.counts[tag], len(self.tags)), tag, count)
            for tag, count in counts.items()
        ]

    def _null(self, size: int) -> np.ndarray:
        """The least chance of any tag, in random sets of `size` images (Westfall and Young's
        minimum p). Bonferroni's bound alone is far too strict for such small counts."""
        if size not in self._nulls:
            rng = np.random.default_rng(0)
            bank = [self.tags[image] for image in sorted(self.tags)]
            least = []
            for _ in range(_DRAWS):
                drawn = [bank[image] for image in rng.choice(len(bank), size, replace=False)]
                least.append(min((chance for chance, _, _ in self._chances(drawn)), default=1))
            self._nulls[size] = np.array(least)
        return self._nulls[size]


@cache
def _chance(count: int, drawn: int, count_in_bank: int, bank_images: int) -> float:
    return float(hypergeom.sf(count - 1, bank_images, count_in_bank, drawn))


def read_bank_tags(bank: Stimuli, args: Namespace) -> BankTags | None:
    """From --bank_tags, or else from sidecars if there are any."""
    suffix = "." + args.sidecar_suffix.lstrip(".")
    is_asked = bool(args.bank_tags or _READING_FLAGS & args.given)
    if not is_asked and not any(find_sidecar(path, suffix).exists() for path in bank.names):
        log.info("the bank has no tags. For words as well as pictures, give --bank_tags.")
        return None

    try:
        records = _read(suffix, args)
    except UserError as error:
        if is_asked:
            raise
        log.warn(f"no words are listed, as the bank's {suffix} files give no tags: {error}")
        return None
    index_of = {path.resolve(): index for index, path in enumerate(bank.names)}
    tags: dict[int, Sequence[str]] = {}
    for record in records:
        if record.path and (path := Path(record.path).resolve()) in index_of:
            tags[index_of[path]] = [str(tag) for tag in record.tags]
    refuse_if(not tags, f"--bank_tags: {args.bank_tags} names no image in {args.bank}")
    if len(tags) < len(bank):
        log.warn(
            f"only {len(tags)} of the bank's {len(bank)} images are listed, and count for tags"
        )
    return BankTags(tags)


def _read(suffix: str, args: Namespace) -> list[Record]:
    return read_records(
        args.bank,
        args.bank_tags,
        flags=("--bank", "--bank_tags"),
        sidecar_suffix=suffix,
        separator=args.tag_separator,
        path_column=args.path_column,
        tag_columns=args.tag_column or (),
        min_confidence=args.min_confidence,
    )
