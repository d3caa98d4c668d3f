"""The rows, columns and cells of a file of captions or prompts, and whether they look right."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from common import log
from common.data.cells import BLANKS, find_column, parse_cell, read_rows
from common.data.tables import Row, heading_key, read_json, read_text
from common.errors import UserError, refuse_if, some

CAPTION_HEADING = r"(caption|text|prompt|description|sentence|transcript)s?\d*"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_FORMS = (
    "We read JSON Lines, a list of objects, a map of name to caption or captions, "
    "MSR-VTT's file, and for prompts a list of texts."
)
_NOT_CAPTIONS = {
    "numbers": r"[-+\[(]*\d[-+\d\s.,:eE\])]*",
    "URLs": r"\w+://\S+",
    "file names": r"(?i)\S+\.(mp4|avi|mov|mkv|webm|gif|jpe?g|png|txt|json|npy)",
}


def columns(header: Sequence[str], pattern: str) -> list[int]:
    keys = map(heading_key, header)
    return [number for number, key in enumerate(keys) if re.fullmatch(pattern, key)]


def caption_columns(header: Sequence[str], chosen: str | None, file: str | Path) -> list[int]:
    if chosen:
        return [find_column(header, chosen, "--caption_column", file)]
    return columns(header, CAPTION_HEADING)


def is_json(file: str | Path, text: str) -> bool:
    """By its suffix or its start. A first line such as ["Hi"] she said is no JSON."""
    start = r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{|\[\s*"|"(\\.|[^"\\\n])*"\s*(,|\]\s*\Z)))'
    return Path(file).suffix.lower() in JSON_SUFFIXES or bool(re.match(start, text))


def caption_rows(file: str | Path, caption_column: str | None) -> list[Row]:
    """The header and the rows of a CSV, TSV, JSON Lines or JSON file."""
    text = read_text(file)
    if not is_json(file, text):
        return read_rows(file, text)
    is_object_list = re.match(r"\s*\[\s*\{", text)
    is_object_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    if is_object_list or is_object_lines:
        return read_rows(file, text)
    content = read_json(file)
    if isinstance(content, dict):
        return _object_rows(content, caption_column, file)
    if isinstance(content, list) and _holds_texts(content):
        return _as_rows(["caption"], [[item] for item in content])
    form = "a JSON list of lists or numbers" if isinstance(content, list) else "a single JSON value"
    raise UserError(f"{file} holds {form}. {_JSON_FORMS}")


def _object_rows(
    content: dict[str, Any], caption_column: str | None, file: str | Path
) -> list[Row]:
    """A file that is one JSON object: MSR-VTT's, a single row, or a map of names."""
    values = content.values()
    tables = {key: value for key, value in content.items() if _holds_objects(value)}
    if "videos" in content and "sentences" in tables:
        sides = {video.get("video_id"): video.get("split") for video in tables.get("videos", [])}
        pairs = [(row.get("video_id"), row.get("caption")) for row in tables["sentences"]]
        records = [[name, caption, sides.get(name)] for name, caption in pairs]
        return _as_rows(["video_id", "caption", "split"], records)
    if columns(list(content), CAPTION_HEADING) or caption_column in content:
        is_by_column = len(content) > 1 and all(isinstance(each, list | dict) for each in values)
        if not tables and not is_by_column:
            return read_rows(file)
    elif all(map(_holds_texts, values)):
        return _as_rows(["path", "caption"], [list(item) for item in content.items()])
    form = f"a JSON object of another form, with the keys {some(content)}"
    raise UserError(f"{file} holds {form}. {_JSON_FORMS}")


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _holds_texts(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | None) or item != item for item in items)  # NaN is blank


def _as_rows(header: list[str], records: list[list[Any]]) -> list[Row]:
    """As `read_rows` gives them. Each has the line on which the whole JSON value starts."""

    def cell(value: Any) -> str:
        return json.dumps(value) if isinstance(value, list) else str(value).strip()

    return [(1, header), *((1, [cell(value) for value in record]) for record in records)]


def alternatives(cell: str, place: str, blanks: Collection[str] | None = None) -> list[str]:
    """The texts in a cell: none if it is blank, those of a list, or else the cell as it is."""
    value = parse_cell(cell, place)
    is_nested = isinstance(value, list) and any(isinstance(x, list | dict) and x for x in value)
    refuse_if(
        is_nested or (isinstance(value, dict) and value),
        f"{place}: expected a text or a list of texts, not {cell[:60]}. "
        "In a table, --caption_column chooses another column.",
    )
    is_aside = cell.startswith("(") and len(value) == 1 and not cell.endswith(",)")  # ("Hello")
    if isinstance(value, list) and _holds_texts(value) and not is_aside:
        texts = [item.strip() for item in value if item]
    else:
        texts = [cell]
    return [text for text in texts if text not in (blanks or BLANKS)]


def warn_if_implausible(
    captions: Sequence[Sequence[str]], source: str | Path, remedy: str, may_repeat: bool = False
) -> None:
    """`captions` has the alternatives of each video, or of each row of prompts."""
    groups = [group for group in captions if group]
    texts = [text for group in groups for text in group]
    if not texts:
        return
    problems = []
    for kind, pattern in _NOT_CAPTIONS.items():
        if sum(bool(re.fullmatch(pattern, text)) for text in texts) > 0.9 * len(texts):
            problems.append(f"are {kind}, such as {texts[0]!r}")
    if len(groups) > 2 and len(set(texts)) == 1 and not may_repeat:
        problems.append(f"are all the same, {texts[0]!r}")
    are_words = all(re.fullmatch(r"[!-~]+", text) for text in texts)
    if are_words and len(groups) > 1 and len(texts) > 3 * len(groups):
        problems.append(f"are single words, such as {some(groups[0])}")
    if broken := [text for text in texts if re.match(r"""\[(['"]).*\1, ['"]""", text)]:
        problems.append(f"include {len(broken)} broken lists, such as {broken[0][:60]}")
    if problems:
        log.warn(f"the captions in {source} {problems[0]}. {remedy}")
