"""Which columns of a table hold the images, their tags, their split and their group."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from common import log
from common.data.cells import BLANKS, find_column
from common.data.images import IMAGE_SUFFIXES
from common.data.split_folders import split_of
from common.data.tables import Row, heading_key
from common.data.tags.tag_cells import Layout, Options, TagCells
from common.data.tags.tag_scores import SCORE_TITLE, ScoreColumn, as_score
from common.data.tags.tag_values import (
    CLASS_ID_TITLE,
    ONE_TAG_TITLE,
    OTHER_TAG_TITLE,
    TAG_TITLE,
)
from common.errors import UserError, refuse_if, some

_IMAGE_TITLE = r"(image|img|file|photo|picture)(path|name|file|filename|id|index)?s?"
_PATH_TITLE = rf"{_IMAGE_TITLE}|(path|name|id)s?"
_ROW_ID_TITLE = r"|unnamed\d+|index|idx|(image|patient|subject|study)?id"
_COUNT_TITLE = r"(?i)(n|num|number|has|is)[ _]"  # as in num_labels
_SPLIT_TITLE = r"split(name)?|set|subset|partition"
# Ways to mark a tag in its own column. Columns that mix two of them hold tags and other data.
_SPELLINGS = [
    {"1", "1.0", "0", "0.0", "-1", "-1.0", ""},
    {"true", "false", ""},
    {"yes", "no", ""},
]
_YES = {"1", "1.0", "true", "yes"}


def is_image_name(text: str) -> bool:
    return Path(text).suffix.lower() in IMAGE_SUFFIXES


class LabelTable:
    """Each row's entry in `names`, `tags`, `splits` and `groups`, and `notes` on the reading."""

    def __init__(self, file: Path, rows: list[Row], options: Options) -> None:
        self.file = file
        self.options = options
        line, self.header = rows[0]
        self.top = f"{file}, line {line}"
        refuse_if(len(self.header) < 2, f"{self.top}: expected two columns, as in 'path,tags'")
        self.has_header = _is_header(self.header, options.path_column)
        self.rows = rows[1:] if self.has_header else rows
        if not self.has_header:
            self.header = [str(number + 1) for number in range(len(self.header))]
        self.titles = [heading_key(title) for title in self.header]
        self.cells = TagCells(str(file), self._place, options)

        path_column = self._path_column()
        self.names = self._names(path_column)
        others = [i for i in range(len(self.header)) if i != path_column]
        chosen = self._flagged(options.tag_columns, "--tag_column")
        group_columns = self._titled("group(id)?", [i for i in others if i not in chosen])
        others = [i for i in others if i not in group_columns]
        split_column = self._split_column([i for i in others if i not in chosen])
        self.splits = self._splits(split_column)
        others = [i for i in others if i != split_column]
        self.used = chosen or self._tag_columns(others)
        is_per_tag = self._is_column_per_tag(self.used)
        self.tags = self._marked_tags() if is_per_tag else self._listed_tags(path_column, others)
        self.groups = self._groups(group_columns, may_be_tag=is_per_tag and not chosen)

        used = some(self.header[i] for i in self.used)
        self.notes = [f"images from the column {self.header[path_column]}; tags from {used}"]
        if unused := [self.header[i] or "(untitled)" for i in others if i not in self.used]:
            self.notes.append(f"the columns {some(unused)} are not used")
        self.notes.append(f"{self.cells.blanks} blank cells of tags in {len(self.rows)} rows")

    def _place(self, row: int) -> str:
        return f"{self.file}, line {self.rows[row][0]}"

    def _column(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def _titled(self, pattern: str, among: Sequence[int]) -> list[int]:
        return [i for i in among if re.fullmatch(pattern, self.titles[i])]

    def _holds_only(self, column: int, values: Collection[str]) -> bool:
        return all(cells[column].casefold() in values for _, cells in self.rows)

    def _holds_numbers(self, column: int) -> bool:
        return all(re.fullmatch(r"[-+.\de]*", cells[column]) for _, cells in self.rows)

    def _flagged(self, names: Sequence[str], flag: str) -> list[int]:
        fits = any(heading_key(name) in self.titles or name.isdecimal() for name in names)
        if self.options.for_other_file and not fits:
            return []
        return [find_column(self.header, name, flag, self.file) for name in names]

    def _path_column(self) -> int:
        name = self.options.path_column
        columns = range(len(self.header))
        first = self.rows[0][1] if self.rows else []
        files = [i for i, cell in enumerate(first) if is_image_name(cell)]
        files.sort(key=lambda i: "://" in first[i])  # a file's name comes before its URL
        candidates = self._flagged([name] if name else [], "--path_column") or files
        candidates += self._titled(_IMAGE_TITLE, columns) + self._titled(_PATH_TITLE, columns)
        if not candidates:
            raise UserError(
                f"{self.top}: expected a header, as in 'path,tags'. If this is one, name the "
                f"column of images with --path_column: {some(self.header, 30)}"
            )
        return candidates[0]

    def _names(self, column: int) -> list[str]:
        names = self._column(column)
        if "" in names:
            raise UserError(f"{self._place(names.index(''))}: the image's name is empty")
        if all(re.fullmatch(r"\d+\.0", name) for name in names):  # ids that became floats
            return [name.removesuffix(".0") for name in names]
        return names

    def _split_column(self, others: list[int]) -> int | None:
        if titled := self._titled(_SPLIT_TITLE, others):
            return titled[0]
        is_last = len(others) > 1 and self._holds_only(others[-1], {"train", "val"})
        return others[-1] if is_last else None

    def _splits(self, column: int | None) -> list[str | None]:
        if column is None:
            return [None] * len(self.rows)
        words = self._column(column)
        splits = {word: split_of(word) for word in set(words)}
        for row, word in enumerate(words):
            if word and not splits[word]:
                raise UserError(
                    f"{self._place(row)}: the split is {word!r}, not train, val or test"
                )
        return [splits[word] for word in words]

    def _groups(self, columns: list[int], may_be_tag: bool) -> list[str | None]:
        if not columns:
            return [None] * len(self.rows)
        refuse_if(
            may_be_tag and self._is_column_per_tag([*self.used, columns[0]]),
            f"{self.top}: the column {self.header[columns[0]]} may be a tag, or name the groups "
            "that stay on one side of the split. Name the columns of tags with --tag_column.",
        )
        return [None if cell in BLANKS else cell for cell in self._column(columns[0])]

    def _tag_columns(self, others: list[int]) -> list[int]:
        if self._is_column_per_tag(others):
            return others
        ids = self._titled(_ROW_ID_TITLE, others)
        others = [i for i in others if i not in ids] or others
        titled = self._titled(TAG_TITLE, others)
        if self._is_column_per_tag(others) and not (titled and others == titled[:1]):
            return others
        if titled:
            return self._without_named_ids(titled)
        likely = self._titled(OTHER_TAG_TITLE, others)
        likely = [i for i in likely if not re.match(_COUNT_TITLE, self.header[i])]
        if len(likely) == 1 and not self._is_column_per_tag(likely):
            return likely
        if len(others) == 1:
            return others
        raise UserError(self._why_unclear(others))

    def _without_named_ids(self, columns: list[int]) -> list[int]:
        """Of `label` and `label_name`, the names, if each id has its own."""
        names = [i for i in columns if not self._holds_numbers(i)]
        ids = [i for i in columns if i not in names and not self._is_one_to_one(i, names)]
        if names and any(any(self._column(i)) for i in ids):
            titles = some(self.header[i] for i in columns)
            log.warn(f"{self.top}: the columns {titles} all give tags. Choose with --tag_column.")
        return sorted(names + ids)

    def _is_one_to_one(self, column: int, others: list[int]) -> bool:
        ids = self._column(column)
        return any(
            len(set(ids)) == len(set(names)) == len(set(zip(ids, names, strict=True)))
            for names in map(self._column, others)
        )

    def _why_unclear(self, others: list[int]) -> str:
        marks = set().union(*_SPELLINGS)
        marked = [i for i in others if self._holds_only(i, marks)]
        choose = f"name the column of tags with --tag_column: {some(self.header, 30)}"
        advice = choose
        if marked:
            titles = shlex.join(self.header[i] for i in marked[:50])
            advice += f". If each tag has its own column, name those: --tag_column {titles}"
        if others and all(map(self._holds_numbers, others)):
            advice += ". If they hold scores from 0 to 1, give --min_confidence"
        for column in others:
            odd = [row for row, x in enumerate(self._column(column)) if x.casefold() not in marks]
            if 0 < len(odd) < len(self.rows) / 2:
                cell = self.rows[odd[0]][1][column]
                return f"{self._place(odd[0])}: expected 0 or 1, not {cell!r}. Or {choose}"
        return f"{self.top}: {advice}"

    def _is_column_per_tag(self, columns: list[int]) -> bool:
        if not columns or not self.has_header or not all(self.header[i] for i in columns):
            return False
        if len(columns) == 1 and self._titled(TAG_TITLE, columns):
            return False  # the classes 0 and 1
        titled = self._titled(
            f"{SCORE_TITLE}|{TAG_TITLE}|{_ROW_ID_TITLE}|{CLASS_ID_TITLE}", columns
        )
        may_hold_scores = self.options.min_confidence is not None and not titled
        if may_hold_scores and all(map(self._holds_numbers, columns)):
            return True
        return any(all(self._holds_only(i, marks) for i in columns) for marks in _SPELLINGS)

    def _marked_tags(self) -> Sequence[Sequence[str | int]]:
        """The titles of the columns that say yes."""
        tags: list[list[str]] = [[] for _ in self.rows]
        seen = set()
        for column in self.used:
            cells = self._column(column)
            self.cells.blanks += cells.count("")
            distinct = set(cells)
            seen |= {cell.removesuffix(".0") for cell in distinct}
            yes = {cell for cell in distinct if self._says_yes(cell, column)}
            for row, cell in zip(tags, cells, strict=True):
                if cell in yes:
                    row.append(self.header[column])
        if "-1" in seen and "0" in seen:
            log.warn(
                f"{self.file} has both 0 and -1. Only 1 counts as present: if -1 means uncertain "
                "and should count, replace it with 1."
            )
        return tags

    def _says_yes(self, cell: str, column: int) -> bool:
        if self.options.min_confidence is None or cell.casefold() in ("", "nan"):
            return cell.casefold() in _YES
        score = as_score(cell)
        refuse_if(score is None, f"{self.file}: {self.header[column]} is {cell!r}, not a number")
        return self.cells.threshold.is_present(score or 0)

    def _listed_tags(self, path_column: int, others: list[int]) -> Sequence[Sequence[str | int]]:
        """The tags that the cells name, less those that a column of scores rules out."""
        untitled = [i for i in self.used if not self._titled(TAG_TITLE, [i])]
        numeric = [i for i in untitled if self._holds_numbers(i) and any(self._column(i))]
        if numeric and len(self.used) > 1 and self.has_header:  # meant as a column for each tag
            raise UserError(self._why_unclear(self.used))
        is_row_per_tag = len(set(self.names)) < 0.9 * len(self.names)
        tags: list[list[str]] = []
        for column in self.used:
            layout = Layout.TAG_COLUMN
            if self.titles[column].startswith("tagstring"):  # Danbooru's
                layout = Layout.SPACED_TAGS
            elif is_row_per_tag or {"xmin", "bbox"} & set(self.titles):
                layout = Layout.ROW_PER_TAG
            elif self._titled(ONE_TAG_TITLE, [column]):
                layout = Layout.CLASS_COLUMN
            elif self.titles[path_column] == "imagename":  # Kaggle's
                has_marks = re.search("[,;|]", "".join(self._column(column)))
                layout = Layout.TAG_COLUMN if has_marks else Layout.SPACED_TAGS
            more = self.cells.read(self._column(column), layout, self.header == ["path", "tags"])
            tags = [old + new for old, new in zip(tags, more, strict=True)] if tags else more
        unused = [i for i in others if i not in self.used]
        for column in self._titled(SCORE_TITLE, unused)[:1]:
            scores = ScoreColumn(self.header[column], self._column(column), self._place)
            if scores.is_confidence(tags, is_row_per_tag, self.options.min_confidence):
                tags = scores.present(tags, self.cells.threshold)
                self.used = [*self.used, column]
            elif self.options.min_confidence == 0:
                self.cells.threshold.has_scores = True  # the flag has had its effect
        return self.cells.finish(tags)


def _is_header(cells: list[str], path_column: str | None) -> bool:
    """Where a flag gives the images' column by number, they may be ids with no title above."""
    if any(map(is_image_name, cells)):
        return False
    has_title = any(re.fullmatch(f"{_PATH_TITLE}|{TAG_TITLE}", heading_key(x)) for x in cells)
    return has_title or not (path_column or "").isdecimal()
