"""From the text of a table's cells, or of sidecars, to tags."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from common import log
from common.data.cells import parse_cell
from common.data.tables import heading_key
from common.errors import UserError

# Titles of columns, and keys of JSON objects, as `heading_key` gives them.
TAG_TITLE = r"(tag|label|class|categor|keyword)(s|es|y|ies)?(name|list|string)?s?\d*"
CLASS_ID_TITLE = r"(tag|label|class|category)ids?"
OTHER_TAG_TITLE = rf".*(tag|label)s?|{CLASS_ID_TITLE}|targets?|objects|shapes"
SCORE_TITLE = r"(confidence|conf|score|prob)s?|probabilit(y|ies)|(is)?present|presence"

_DISTINCT_TAGS = 2**20  # to cache, since a million images repeat a few thousand tags
_MISSING = {"", "NA", "#N/A", "N/A", "n/a", "<NA>", "nan", "NaN", "None", "NULL", "null"}
_MARKS = ",;|\n\t\N{FULLWIDTH COMMA}"
_WHOLE = re.compile(r"-?\d+(\.0*)?")
_SAMPLE = 20_000  # cells that are enough to tell the separator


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
        self.least = 0.5 if options.min_confidence is None else options.min_confidence
        self.blanks = 0
        self.scores = 0
        self.doubtful = 0  # tags left out for a score that is low, but not 0

    def read(self, texts: Sequence[str], spaces: str, also_at: str = "") -> list[list[str]]:
        """Each cell's tags. All cells have one separator, since tags may contain the others.

        `spaces` says what the layout suggests about spaces as that separator: "yes", "likely",
        "unlikely" or "if sure". The marks in `also_at` separate tags too.
        """
        missing = _MISSING - set(self.options.known_tags)
        values = [self._value("" if text in missing else text, i) for i, text in enumerate(texts)]
        self.blanks += values.count("")
        plain = [value for value in values if value and isinstance(value, str)]
        if plain and all(text[0] + text[-1] in ("[]", "{}") for text in plain):  # [sky, red car]
            values = [self._unquoted(x) if isinstance(x, str) else x for x in values]
            plain = []
        separator = self.options.separator or self._separator(plain, spaces)
        rows = []
        for value in values:
            if isinstance(value, str):
                for mark in also_at:
                    value = value.replace(mark, separator)
                value = value.split() if separator == " " else value.split(separator)
            rows.append(clean_tags(value))
        return rows

    def is_present(self, score: float) -> bool:
        self.scores += 1
        self.doubtful += 0 < score < self.least
        return score >= self.least

    def warn_about_scores(self) -> None:
        if self.options.min_confidence is None and self.doubtful:
            log.warn(
                f"{self.source}: {self.doubtful} tags with a score below {self.least} count as "
                "absent. Choose the limit with --min_confidence; 0 keeps all."
            )
        is_idle = self.options.min_confidence is not None and not self.scores
        if is_idle and not self.options.for_other_file:
            log.warn(f"{self.source} has no scores, so --min_confidence has no effect on it")

    def finish(self, rows: list[list[str]]) -> Sequence[Sequence[str | int]]:
        """The rows' tags, with numbers read as class ids or as a 0 or 1 for each class."""
        self.warn_about_scores()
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

    def _value(self, text: str, index: int) -> str | list[str]:
        """A cell's tags if it holds a list or a dict, and else the text that is still to be cut."""
        try:
            value = parse_cell(text, "the cell")
            if isinstance(value, dict) and not _is_scores(value):
                value = value[_tag_field(value)]  # {"tags": ..., "width": 640}
            return value if isinstance(value, str) else self._names(value)
        except UserError as error:
            raise UserError(f"{self.place(index)}: {error}") from error

    def _names(self, value: Any) -> list[str]:
        match value:
            case None:
                return []
            case [str(name), float(score)]:
                return [name] if self.is_present(score) else []
            case list() if all(isinstance(item, str) for item in value):
                return value
            case list():
                return [name for item in value for name in self._item_names(item)]
            case dict() if _is_scores(value):
                return [str(name) for name, score in value.items() if self.is_present(score)]
            case dict():
                return self._item_names(value)
            case bool():
                return [str(int(value))]
        return [str(value)]

    def _item_names(self, item: Any) -> list[str]:
        """An item of a list may be an object, such as {"label": "sky", "score": 0.9}."""
        if not isinstance(item, dict):
            return self._names(item)
        score = next((item[key] for key in _keys(item, SCORE_TITLE)), None)
        if isinstance(score, int | float) and not self.is_present(score):
            return []
        return self._names(item[_tag_field(item, also="name")])

    def _unquoted(self, text: str) -> list[str]:
        items = text[1:-1].split(self.options.separator or ",")
        return [re.sub(r"""^\s*(['"])(.*)\1\s*$""", r"\2", item) for item in items]

    def _separator(self, cells: list[str], spaces: str) -> str:
        """The mark that most cells hold, or a space where there is none."""
        known = set(map(tag_key, self.options.known_tags))
        if known:
            cells = [cell for cell in cells if tag_key.__wrapped__(cell) not in known]
        sample = list(islice(filter(re.compile(f"[ {_MARKS}]").search, cells), _SAMPLE))
        faceless = [_without_faces(cell) for cell in sample]
        counts = {mark: sum(mark in cell for cell in faceless) for mark in _MARKS}
        mark = max(counts, key=lambda each: counts[each])
        spaced = [cell for cell in sample if " " in cell]
        has_underscores = any(re.search(r"[^\W_]_\w", cell) for cell in spaced)
        is_rare = has_underscores and 10 * counts[mark] < len(spaced)  # as in steins;gate
        if spaces == "yes" and 2 * counts[mark] < len(spaced):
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
        if spaces == "likely" or (spaces == "unlikely" and recur):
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


def _is_scores(value: dict[Any, Any]) -> bool:
    return all(isinstance(score, int | float) and score <= 100 for score in value.values())


def _keys(value: dict[Any, Any], pattern: str) -> list[Any]:
    return [key for key in value if re.fullmatch(pattern, heading_key(str(key)))]


def _tag_field(value: dict[Any, Any], also: str = TAG_TITLE) -> Any:
    keys = _keys(value, TAG_TITLE) or _keys(value, also) or _keys(value, OTHER_TAG_TITLE)
    if not keys:
        raise UserError(f"expected a list of tags, or a key 'tags', not {str(value)[:80]}")
    return keys[0]
