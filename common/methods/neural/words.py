"""Words for what voxels prefer: the tags that are most over-represented among their top images."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scipy.stats import hypergeom

from common import flags, log
from common.cli import Parser
from common.data.tags.label_files import Record, read_records
from common.data.tags.sidecars import find_sidecar
from common.data.tags.tag_cells import tag_key
from common.errors import UserError, refuse_if
from common.methods.neural.stimuli import Stimuli

TAG_COLUMNS = "target rank tag count_in_top top_images count_in_bank bank_images p".split()
_LISTED = 5  # tags for each voxel or region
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
    p: float  # of a count at least so high, among as many images drawn from the bank at random


class BankTags:
    """`tags` has those of each of the bank's images by its index, unless they are unknown."""

    def __init__(self, tags: dict[int, Sequence[str]]) -> None:
        spellings: dict[str, str] = {}
        self.tags = {
            image: {spellings.setdefault(tag_key(tag), tag) for tag in own}
            for image, own in tags.items()
        }
        self.counts = Counter(tag for own in self.tags.values() for tag in own)

    def over_represented(self, images: Sequence[int]) -> list[TagCount]:
        """The least likely by chance come first. A ratio would put rare tags there."""
        known = [self.tags[image] for image in images if image in self.tags]
        found = []
        for tag, count in Counter(tag for own in known for tag in own).items():
            counts = (count, len(known), self.counts[tag], len(self.tags))
            if count / len(known) > self.counts[tag] / len(self.tags):
                found.append(TagCount(tag, *counts, _chance(*counts)))
        return sorted(found, key=lambda each: (each.p, each.tag))[:_LISTED]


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
