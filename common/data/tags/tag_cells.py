"""From the text of a table's cells, or of sidecars, to tags."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice
from typing import Any

from common import log
from common.data.cells import BLANKS, parse_cell
from common.data.tags.tag_scores import Threshold, full_score
from common.data.tags.tag_values import Scored, are_scores, cell_tags
from common.errors import UserError

_DISTINCT_TAGS = 2**20  # to cache, since a million images repeat a few thousand tags
_MARKS = ",;|\n\t\N{FULLWIDTH COMMA}"
_WHOLE = re.compile(r"-?\d+(\.0*)?")
_SAMPLE = 20_000  # cells that are enough to tell the separator


class Layout(Enum):
    """Where cells come from, which says whether to cut them at spaces if they hold no other mark.

    In any layout, spaces separate numbers, known tags, and recurring words like long_hair.
    """

    SPACED_TAGS = auto()  # Danbooru's tag_string: cut
    TAG_COLUMN = auto()  # cut, with a warning
    CLASS_COLUMN = auto()  # `label` or `class`: cut with a warning, but only if its words recur
    ROW_PER_TAG = auto()  # kept whole
    SIDECARS = auto()  # kept whole. Commas and line breaks always separate


@dataclass
class Options:
    """What the flags and the training set say about how to read labels."""

    separator: str | None = None
    known_tags: Collection[str] = ()
    path_column: str | None = None
    tag_columns: Sequence[str] = ()
    min_confidence: float | None = None
    for_other_file: bool = False  # the flags were given for another file, and may not fit this one


@functools.lru_cache(_DISTINCT_TAGS)
def tag_key(tag: str) -> str:
    """Spellings with one key are one tag: `Red_Car` is `red car`."""
    return " ".join(tag.replace("_", " ").casefold().split()) or tag


def with_spaces(tag: str) -> str:
    """`red_car` as `red car`. A face such as `<o>_<o>` has no word, and keeps its underscore."""
    return tag.replace("_", " ") if re.search(r"[^\W_]{2}", tag) else tag


def clean_tags(tags: Sequence[str]) -> list[str]:
    return list(filter(None, map(_unescaped, tags)))


@functools.lru_cache(_DISTINCT_TAGS)
def _unescaped(tag: str) -> str:
    """Prompts escape brackets, as in `saber \\(fate\\)`. The face `\\(^o^)/` has an arm instead."""
    if not re.fullmatch(r"\s*\\\([^\\]*\)/\s*", tag):
        tag = re.sub(r"\\([()])", r"\1", tag)
    return " ".join(tag.split())


class TagCells:
    """Reads the cells of one file. `place` names cell number i in a message."""

    def __init__(self, source: str, place: Callable[[int], str], options: Options) -> None:
        self.source = source
        self.place = place
        self.options = options
        self.threshold = Threshold(source, options.min_confidence, options.for_other_file)
        self.blanks = 0

    def read(
        self, texts: Sequence[str], layout: Layout, may_be_predictions: bool = False
    ) -> list[list[str]]:
        """Each cell's tags. All cells have one separator, since tags may contain the others."""
        missing = BLANKS - set(self.options.known_tags)
        texts = ["" if text in missing else text for text in texts]
        parsed = self._each(lambda text: parse_cell(text, "the cell"), texts)
        dicts_are_scores = are_scores(parsed)
        values = self._each(lambda value: cell_tags(value, dicts_are_scores), parsed)
        are_predictions = may_be_predictions and all(isinstance(x, dict) for x in parsed)
        values = self._present(values, are_predictions and all(map(_holds_shares, parsed)))

        self.blanks += values.count("")
        plain = [value for value in values if value and isinstance(value, str)]
        if plain and all(text[0] + text[-1] in ("[]", "{}") for text in plain):  # [sky, red car]
            values = [self._unquoted(x) if isinstance(x, str) else x for x in values]
            plain = []
        separator = self.options.separator or self._separator(plain, layout)
        also_at = ""
        if layout is Layout.SIDECARS:
            also_at = "\n" if self.options.separator else "\n,\N{FULLWIDTH COMMA}"
        rows = []
        for value in values:
            if isinstance(value, str):
                for mark in also_at:
                    value = value.replace(mark, separator)
                value = value.split() if separator == " " else value.split(separator)
            rows.append(clean_tags(value))
        return rows

    def finish(self, rows: list[list[str]]) -> Sequence[Sequence[str | int]]:
        """The rows' tags, with numbers read as class ids or as a 0 or 1 for each class."""
        self.threshold.warn()
        distinct = set(chain.from_iterable(rows))
        if not all(map(_WHOLE.fullmatch, distinct)):
            return rows
        floats = distinct - set(self.options.known_tags)
        ids = {tag: tag.partition(".")[0] if tag in floats else tag for tag in distinct}
        rows = [[ids[tag] for tag in row] for row in rows]
        lengths = {len(row) for row in rows if row}
        is_binary = set(ids.values()) <= {"-1", "0", "1"}
        if is_binary and len(lengths) == 1 and lengths != {1}:
            return [[index for index, tag in enumerate(row) if tag == "1"] for row in rows]
        if is_binary and max(lengths, default=0) > 3:
            log.warn(f"{self.source}: its lists of 0 and 1 differ in length, so they are class ids")
        return rows

    def _each(self, function: Callable[[Any], Any], cells: Sequence[Any]) -> list[Any]:
        """`function` of each cell. A refusal gains the cell's place."""
        results: list[Any] = []
        try:
            for cell in cells:
                results.append(function(cell))
        except UserError as error:
            raise UserError(f"{self.place(len(results))}: {error}") from error
        return results

    def _present(self, values: list[Any], are_predictions: bool) -> list[str | list[str]]:
        """The cells without the tags whose scores are too low. One scale serves all cells."""
        lists = (value for value in values if isinstance(value, list))
        scores = [tag.score for tag in chain.from_iterable(lists) if isinstance(tag, Scored)]
        if not scores:
            return values
        full = full_score(scores)
        if self.options.min_confidence is None:
            if are_predictions:
                self.threshold.least = 1e-9  # ours list only what passed their own threshold
            if full is None:
                log.warn(
                    f"{self.source}: its scores are neither shares nor percentages, so any from "
                    "0.5 up counts as present. Choose the limit with --min_confidence."
                )

        def present(tags: list[str | Scored]) -> Iterator[str]:
            for tag in tags:
                if isinstance(tag, str):
                    yield tag
                elif self.threshold.is_present(tag.score / (full or 1)):
                    yield tag.tag

        return [value if isinstance(value, str) else list(present(value)) for value in values]

    def _unquoted(self, text: str) -> list[str]:
        items = text[1:-1].split(self.options.separator or ",")
        return [re.sub(r"""^\s*(['"])(.*)\1\s*$""", r"\2", item) for item in items]

    def _separator(self, cells: list[str], layout: Layout) -> str:
        """The mark that most cells hold, or a space where there is none."""
        known = set(map(tag_key, self.options.known_tags))
        if known:
            cells = [cell for cell in cells if tag_key.__wrapped__(cell) not in known]
        sample = list(islice(filter(re.compile(f"[ {_MARKS}]").search, cells), _SAMPLE))
        faceless = [_without_faces(cell) for cell in sample]
        counts = {mark: sum(mark in cell for cell in faceless) for mark in _MARKS}
        if layout is Layout.SIDECARS:
            counts |= {x: 0 for x in ";|" if counts[x] and not _cuts_into_tags(x, cells, counts[x])}
        mark = max(counts, key=lambda each: counts[each])
        spaced = [cell for cell in sample if " " in cell]
        has_underscores = any(re.search(r"[^\W_]_\w", cell) for cell in spaced)
        is_rare = has_underscores and 10 * counts[mark] < len(spaced)  # as in steins;gate
        if layout is Layout.SPACED_TAGS and 2 * counts[mark] < len(spaced):
            return " "
        if not spaced or (counts[mark] and not is_rare):
            return mark
        if any(" " in tag for tag in self.options.known_tags):
            return mark

        words = {word for cell in spaced for word in cell.split()}
        are_numbers = all(map(_WHOLE.fullmatch, words))
        are_known = {tag_key(word) for word in words} <= known
        recur = words_recur(set(cells[:_SAMPLE]))
        if are_numbers or are_known or (has_underscores and recur):
            return " "
        if layout is Layout.TAG_COLUMN or (layout is Layout.CLASS_COLUMN and recur):
            log.warn(
                f"{self.source}: reading {spaced[0]!r} as several tags. If a space can be part of "
                "a tag, pass --tag_separator ','"
            )
            return " "
        return mark


def words_recur(texts: Collection[str]) -> bool:
    """Whether distinct texts outnumber their words, as combinations of a few tags do."""
    return len({word for text in texts for word in text.split()}) < len(texts)


def _without_faces(cell: str) -> str:
    """`;d`, `:|` and `|_|` are tags, so their marks separate nothing. `3;` may be either."""
    face = r";\w|(?:[^\w\s,]|_){2,}" + (r"|\w;" if "_" in cell else "")
    return re.sub(rf"(?<!\S)(?:{face})(?!\S)", "", cell)


def _cuts_into_tags(mark: str, cells: list[str], marked: int) -> bool:
    """Whether `mark`, which `marked` cells hold, is common and leaves parts that recur elsewhere.

    If not, it belongs to a name such as steins;gate.
    """
    sample = cells[:_SAMPLE]
    items = set(clean_tags(re.split("[,\n]", "\n".join(sample))))
    uses = Counter(part for item in items for part in clean_tags(item.split(mark)))
    return 10 * marked >= len(sample) and max(uses.values(), default=0) > 1


def _holds_shares(value: dict[Any, Any]) -> bool:
    return all(isinstance(score, float) and score <= 1 for score in value.values())
