"""The tags, and any scores, in a list or a dict that a cell spells."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from common.data.tables import heading_key
from common.data.tags.tag_scores import SCORE_TITLE, as_score
from common.errors import UserError

# Titles of columns, and keys of JSON objects, as `heading_key` gives them.
TAG_TITLE = r"(tag|label|class|categor|keyword)(s|es|y|ies)?(name|list|string)?s?\d*"
ONE_TAG_TITLE = r"(tag|label|class|category)(name)?\d*"
CLASS_ID_TITLE = r"(tag|label|class|category)ids?"
OTHER_TAG_TITLE = rf".*(tag|label)s?|{CLASS_ID_TITLE}|targets?|objects|shapes"
# Beside one of these, a class or a category is only the tag's number or its kind.
_OWN_TITLE = r"(tag|label|keyword)s?(name|list|string)?s?|(class|category)names?"


class Scored(NamedTuple):
    tag: str
    score: float


def are_scores(values: Sequence[Any]) -> bool:
    """Whether the dicts of numbers among `values` are like {"sky": 0.9}, and not {"label": 3}."""
    dicts = [value for value in values if value and _holds_numbers(value)]
    numbers = {number for value in dicts for number in value.values()}
    has_several_tags = any(len(value) - len(_keys(value, SCORE_TITLE)) > 1 for value in dicts)
    if has_several_tags and numbers <= {0, 1}:  # {"bottle": 1, "label": 0}
        return True
    return 2 * sum(map(_has_class_id, dicts)) <= len(dicts)


def cell_tags(value: Any, dicts_are_scores: bool) -> str | Sequence[str | Scored]:
    """The tags in a cell's value, or the text in it that is still to be cut."""
    if not isinstance(value, dict):
        return value if isinstance(value, str) else _tags(value)
    if _holds_numbers(value) and (dicts_are_scores or not value):
        return [Scored(str(tag), score) for tag, score in value.items()]
    key = _key_of_tags(value)  # {"tags": ..., "width": 640}
    score = _score_in(value)
    is_one_tag = re.fullmatch(ONE_TAG_TITLE, heading_key(str(key)))
    if isinstance(score, list) or (is_one_tag and isinstance(score, float)):
        return _with_scores(_tags(value[key]), score)
    return value[key] if isinstance(value[key], str) else _tags(value[key])


def _tags(value: Any) -> Sequence[str | Scored]:
    match value:
        case None:
            return []
        case [str(tag), float(score)]:
            return [Scored(tag, score)]
        case list() if all(isinstance(item, str) for item in value):
            return value
        case list():
            return [tag for item in value for tag in _item_tags(item)]
        case dict() if _holds_numbers(value) and are_scores([value]):
            return cell_tags(value, dicts_are_scores=True)
        case dict():
            return _item_tags(value)
        case bool():
            return [str(int(value))]
    return [str(value)]


def _item_tags(item: Any) -> Sequence[str | Scored]:
    """An item of a list may be a pair, or an object such as {"name": "sky", "score": 0.9}."""
    match item:
        case [str(tag), int(score) | float(score)] | [float(score), str(tag)]:
            return [Scored(tag, score)]
        case dict():
            tags = _tags(item[_key_of_tags(item, own=f"{_OWN_TITLE}|name")])
            return _with_scores(tags, _score_in(item))
    return _tags(item)


def _with_scores(tags: Sequence[str | Scored], given: Any) -> Sequence[str | Scored]:
    """`given` is one score for all of the tags, or a list with one for each."""
    if given is None:
        return tags
    scores = given if isinstance(given, list) else [given] * len(tags)
    if len(scores) != len(tags):
        raise UserError(f"{len(tags)} tags, but {len(scores)} scores")
    return [
        Scored(tag, score) if isinstance(tag, str) and score is not None else tag
        for tag, score in zip(tags, map(as_score, scores), strict=True)
    ]


def _score_in(value: dict[Any, Any]) -> Any:
    return next((value[key] for key in _keys(value, SCORE_TITLE)), None)


def _holds_numbers(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return all(isinstance(number, int | float) and number <= 100 for number in value.values())


def _has_class_id(value: dict[Any, Any]) -> bool:
    """Numbered keys, such as class1 and class2, are tags themselves."""
    keys = _keys(value, rf"tag|label|class|category|target|{CLASS_ID_TITLE}")
    return any(value[key] % 1 == 0 for key in keys) or list(value) == ["id"]


def _keys(value: dict[Any, Any], pattern: str) -> list[Any]:
    return [key for key in value if re.fullmatch(pattern, heading_key(str(key)))]


def _key_of_tags(value: dict[Any, Any], own: str = _OWN_TITLE) -> Any:
    keys = _keys(value, own) or _keys(value, TAG_TITLE) or _keys(value, OTHER_TAG_TITLE)
    if list(value) == ["id"]:
        return "id"
    if not keys:
        raise UserError(f"expected a list of tags, or a key 'tags', not {str(value)[:80]}")
    # Names come before numbers, and `label` before a `name` that may be the object's own.
    return min(keys, key=lambda key: (isinstance(value[key], int | float), key in ("name", "Name")))
