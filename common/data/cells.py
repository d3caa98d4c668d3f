"""Tables whose cells may hold lists, as pandas, NumPy and JSON Lines write them."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.data.tables import Row, heading_key, read_table, read_text
from common.errors import UserError, refuse_if, some

# How pandas, R, spreadsheets and databases write a missing value.
BLANKS = frozenset(["", "nan", "NaN", "None", "NULL", "null", "NA", "<NA>", r"\N"])
BLANKS |= {"N/A", "n/a", "#N/A"}
_CALL = r"(?:np\.\w+|array|tensor|list|set|frozenset)\("  # only wraps a value
_START = re.compile(rf"[\[{{]|\((?!\d+\)$)|{_CALL}")  # (9) is no tuple
_TOKEN = re.compile(
    r"""u?'(?:[^'\\]|\\.)*'|u?"(?:[^"\\]|\\.)*"|"""  # quoted text
    rf"""(?:dtype|shape)=(?:\(.*?\)|[^,)]+)|{_CALL}|[^\s,:()\[\]{{}}]+|[^\s,]"""
)
_WORDS = {"true": True, "false": False} | dict.fromkeys(["none", "null", "nan", "<na>"])
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_NEXT_VALUE = re.compile(r"[^\s,]")


def parse_cell(text: str, place: str = "a cell") -> Any:
    """The list or dict that a cell spells in Python, NumPy or JSON, or else the text itself.

    Tuples, sets and arrays become lists, and NaN becomes None. `place` starts an error message.
    """
    if not _START.match(text):
        return text
    with suppress(ValueError, RecursionError):  # most are JSON but for their quotes: far faster
        as_json = text if '"' in text or "\\" in text else text.replace("'", '"')
        return _JSON.decode(as_json)
    tokens = _TOKEN.findall(text)
    try:
        (value,) = _items(tokens[::-1], None)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text  # such as "(laughs) a dog"
    if "..." in tokens and len(tokens) > 3:
        raise UserError(f"{place}: NumPy cut a list short with '...'. Save it with .tolist().")
    return value if isinstance(value, list | dict) and "..." not in tokens else text


def _items(tokens: list[str], closer: str | None) -> Any:
    """Take values off the end of `tokens`, up to a closing bracket. NumPy writes no commas."""
    items: list[Any] = []
    colons = 0
    while (token := tokens.pop() if tokens else None) != closer:
        if token is None:
            raise ValueError("a bracket is never closed")
        if token in ("[", "(", "{"):
            items.append(_items(tokens, {"[": "]", "(": ")", "{": "}"}[token]))
        elif token.endswith("("):
            (wrapped,) = _items(tokens, ")") or [[]]
            items.append(wrapped)
        elif token == ":" and closer == "}":
            colons += 1
        elif token != "..." and not token.startswith(("dtype=", "shape=")):
            items.append(_scalar(token))
    is_dict = closer == "}" and (colons or not items)
    return dict(zip(items[::2], items[1::2], strict=True)) if is_dict else items


def _scalar(token: str) -> Any:
    if quoted := re.fullmatch(r"""u?(['"])(.*)\1""", token, re.DOTALL):
        if "\\" not in token:
            return quoted[2]
        is_json = token[0] == '"' and "\\x" not in token and "\\U" not in token
        return json.loads(token) if is_json else ast.literal_eval(token)
    if (word := token.lower().removeprefix("np.").removesuffix("_")) in _WORDS:
        return _WORDS[word]
    if not re.fullmatch(r"[-+.\deE]+", token):  # Python would take 1_000 and "infinity" too
        raise ValueError("a word has no quotes")
    return int(token) if token.lstrip("-").isdigit() else float(token)


def read_rows(path: str | Path, text: str | None = None) -> list[Row]:
    """`read_table`, also for JSON Lines and a JSON list of objects, whose keys are the header.

    Values other than text are given as JSON, for `parse_cell`. A null is a blank cell.
    """
    text = (read_text(path) if text is None else text).rstrip()
    if not re.match(r'\s*(\{\s*["}]|\[\s*[\[{"\]])', text):
        return read_table(path, text=text)
    if text.lstrip().startswith("["):
        refuse_if(not text.endswith("]"), f"{path}: not valid JSON (its list is never closed)")
        text = text[:-1].replace("[", " ", 1)
    objects = []
    line, start, end = 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise UserError(f'{path}, line {line}: expected an object, as in {{"path": ...}}')
        objects.append((line, value))
    header = list(dict.fromkeys(key for _, value in objects for key in value))
    refuse_if(not header, f"{path} is empty")
    rows = [(line, [_cell(value.get(key)) for key in header]) for line, value in objects]
    return [(1, header), *rows]


def _cell(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def find_column(header: Sequence[str], name: str, flag: str, path: str | Path) -> int:
    """The index of the column that `flag` names, by its title or by its number from 1."""
    for titles, wanted in [(list(header), name), ([*map(heading_key, header)], heading_key(name))]:
        if wanted in titles:
            return titles.index(wanted)
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise UserError(f"{flag}: {path} has no column {name!r}. Its columns are {some(header, 30)}.")
