"""Scores that come with tags: their scale, and which of them say that a tag is present."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from common import log
from common.data.cells import BLANKS, parse_cell
from common.data.tables import heading_key
from common.errors import UserError

SCORE_TITLE = r"(confidence|conf|score|prob)s?|probabilit(y|ies)|(is)?present|presence"
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def as_score(value: Any) -> float | None:
    """A number or its text as a score. A blank is NaN, and anything else is None."""
    text = str(value)
    if text in BLANKS:
        return math.nan
    try:
        return float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        return _WORDS.get(text.casefold())


def full_score(scores: Iterable[float]) -> int | None:
    """1 for shares and 100 for percentages. None for the rest, such as ratings and counts."""
    positive = [score for score in scores if score > 0]
    highest = round(max(positive, default=0), 2)
    if highest <= 1:
        return 1
    above_one = sum(score > 1 for score in positive)
    return 100 if 50 <= highest <= 100 and 2 * above_one > len(positive) else None


class Threshold:
    """Applies --min_confidence to the scores of one file."""

    def __init__(self, source: str, min_confidence: float | None, for_other_file: bool) -> None:
        self.least = 0.5 if min_confidence is None else min_confidence
        self.has_scores = False
        self._source = source
        self._is_given = min_confidence is not None
        self._for_other_file = for_other_file
        self._doubtful = 0  # tags left out for a score that is low, but not 0

    def is_present(self, score: float) -> bool:
        self.has_scores = True
        self._doubtful += 0 < score < self.least
        return score >= self.least or self.least == 0 or math.isnan(score)

    def warn(self) -> None:
        if self._doubtful and not self._is_given:
            log.warn(
                f"{self._source}: {self._doubtful} tags with a score below {self.least} count as "
                "absent. Choose the limit with --min_confidence; 0 keeps all."
            )
        if self._is_given and not self.has_scores and not self._for_other_file:
            log.warn(f"{self._source} has no scores, so --min_confidence has no effect on it")


class ScoreColumn:
    """A table's column with a title such as `confidence`. `place` names row i in a message."""

    def __init__(self, title: str, cells: list[str], place: Callable[[int], str]) -> None:
        self._title = title
        self._cells = cells
        self._place = place
        self._rows = []
        for row, cell in enumerate(cells):
            value = parse_cell(cell, place(row))
            self._rows.append(list(map(as_score, value if isinstance(value, list) else [value])))
        self._numbers = [
            x for row in self._rows for x in row if x is not None and not math.isnan(x)
        ]
        self._full = full_score(self._numbers)

    def is_confidence(
        self, tags: list[list[str]], is_row_per_tag: bool, min_confidence: float | None
    ) -> bool:
        """Whether it says how sure each tag is. Warns where that is left in doubt."""
        if min_confidence == 0 or not any(self._cells):
            return False
        fits = bool(self._numbers and self._full)
        if heading_key(self._title) == "score":  # which may also be a sentiment, or votes
            fits = fits and min(self._numbers) >= 0
            may_rate_image = not is_row_per_tag and max(map(len, self._rows)) == 1
            if may_rate_image and (not fits or max(map(len, tags)) > 1):
                return False
            are_shares = self._full == 1 and not set(self._numbers) <= {0, 1}
            if may_rate_image and not are_shares and min_confidence is None:
                self._warn_unused("may rate the image. If it rates the tag, give --min_confidence")
                return False
        if not fits:
            self._warn_unused("holds neither shares from 0 to 1 nor percentages")
        return fits

    def present(self, tags: list[list[str]], threshold: Threshold) -> list[list[str]]:
        """Each row's tags, less those whose score is too low."""
        assert self._full
        advice = f"If {self._title} is no confidence, give --min_confidence 0."
        kept = []
        unscored = []
        for row, (names, cell_scores) in enumerate(zip(tags, self._rows, strict=True)):
            scores = [score / self._full for score in cell_scores if score is not None]
            if len(scores) < len(cell_scores):
                problem = f"{self._title} is {self._cells[row]!r}, not a number"
                raise UserError(f"{self._place(row)}: {problem}. {advice}")
            scores = scores * len(names) if len(scores) == 1 else scores
            if len(scores) != len(names):
                problem = f"{len(names)} tags, but {len(scores)} scores"
                raise UserError(f"{self._place(row)}: {problem}. {advice}")
            if any(map(math.isnan, scores)):
                unscored.append(row)
            pairs = zip(names, scores, strict=True)
            kept.append([name for name, score in pairs if threshold.is_present(score)])
        if unscored:
            log.warn(f"{self._place(unscored[0])}: a tag with no score, as here, counts as present")
        return kept

    def _warn_unused(self, reason: str) -> None:
        log.warn(
            f"{self._place(0)}: every tag is kept, since the column {self._title} {reason}. "
            "--min_confidence 0 says that it is no confidence."
        )
