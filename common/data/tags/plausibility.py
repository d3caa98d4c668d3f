"""Noticing labels that were probably read otherwise than their maker meant."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

from common import log
from common.data.tags.tag_cells import words_recur

_MANY = 0.2  # of the distinct tags. Real lists have a few odd ones, such as steins;gate
_WORD = re.compile(r"[^\W_]{2}")  # faces such as ;d and |_| have none
_SEPARATOR = re.compile(r"[,;|/+\N{IDEOGRAPHIC COMMA}\N{FULLWIDTH SEMICOLON}]")
_SCORE = re.compile(r"(^|[\s:=(])-?\d*\.\d+([eE]-?\d+)?\)?($|\s\d)")
_CHECK_COLUMN = "Check --tag_column and --tag_separator"


def warn_if_implausible(
    source: str, images: Sequence[Sequence[str | int]], known_tags: Collection[str] = ()
) -> None:
    """One warning at most, about each image's tags. Those in `known_tags` are above suspicion."""
    uses = Counter(chain.from_iterable(images))
    known = set(known_tags)
    tags = [tag for tag in uses if isinstance(tag, str) and tag not in known]
    is_one_each = sum(len(row) > 1 for row in images) <= len(images) / 10
    problem = _stray_marks(tags) or _uncut(tags, uses, is_one_each)
    if not problem and len(images) >= 10 and sum(uses[t] == 1 for t in tags) > 0.9 * uses.total():
        problem = f"nearly every tag is on one image only, such as {tags[0]!r}. {_CHECK_COLUMN}"
    if not problem and uses and len(images) > 2 and all(uses.keys() == set(x) for x in images):
        problem = (
            f"every image has the same tags, such as {next(iter(uses))!r}, and no other. "
            "Check --tag_column, or give --min_confidence if the tags have scores"
        )
    if problem:
        log.warn(f"{source} may be misread: {problem}.")


def _stray_marks(tags: list[str]) -> str | None:
    names = set(tags)
    wrapped = [tag for tag in tags if _WORD.search(tag) and _has_stray_bracket_or_quote(tag)]
    if len(wrapped) > _MANY * len(tags) or any(tag.strip("[](){}'\"") in names for tag in wrapped):
        return f"tags such as {wrapped[0]!r} have stray brackets or quotes. {_CHECK_COLUMN}"
    dotted = [tag for tag in tags if tag[-1] == "." and tag[:-1] in names and _WORD.search(tag)]
    if dotted:
        return f"{dotted[0]!r} is another tag than {dotted[0][:-1]!r}. {_CHECK_COLUMN}"
    numbers = [tag for tag in tags if _SCORE.search(tag)]
    whole = [tag for tag in tags if re.fullmatch(r"-?\d+", tag)]
    if 2 < len(whole) < len(tags):  # among names; by themselves they are class ids
        numbers += whole
    if len(numbers) > _MANY * len(tags):
        return f"tags such as {numbers[0]!r} hold numbers, like scores or boxes. {_CHECK_COLUMN}"
    return None


def _has_stray_bracket_or_quote(tag: str) -> bool:
    is_unpaired = any(tag.count(left) != tag.count(right) for left, right in ("()", "[]", "{}"))
    return is_unpaired or tag[0] in "[{<'\"\N{LEFT SINGLE QUOTATION MARK}" or "' '" in tag


def _uncut(tags: list[str], all_tags: Collection[str | int], is_one_each: bool) -> str | None:
    """Tags that look like several. That is likelier if hardly any image has two."""
    joined = []
    for tag in tags:
        if mark := _SEPARATOR.search(tag):
            parts = [part.strip() for part in _SEPARATOR.split(tag)]
            is_made_of_tags = all(part in all_tags and part[-1:].isalnum() for part in parts)
            message = f"{tag!r} is read as one tag. Try --tag_separator '{mark[0]}'"
            if is_made_of_tags and (is_one_each or mark[0] not in "/+"):  # not black/white
                return message
            if sum(bool(_WORD.search(part)) for part in parts) > 1:
                joined.append(message)
    if is_one_each and len(joined) > _MANY * len(tags):
        return joined[0]

    spaced = [tag for tag in tags if " " in tag]
    long = [tag for tag in spaced if tag.count(" ") > 4]
    like_lists = [tag for tag in spaced if "_" in tag or all(x in all_tags for x in tag.split())]
    is_listed = words_recur(tags) or len(like_lists) > _MANY * len(tags)
    # As `solo long_hair` is, in a set where other lines have commas.
    mixed = [tag for tag in like_lists if "_" in tag and any(x in all_tags for x in tag.split())]
    if mixed or len(long) > len(tags) / 2 or (is_one_each and spaced and is_listed):
        example = (mixed or long or spaced)[0]
        return (
            f"whole lines such as {example!r} are read as one tag. If spaces separate "
            "the tags, give --tag_separator ' '. If not, list the tags with --class_map"
        )
    return None
