"""The entries of a config file, as the command line would have them."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import flags
from common.errors import UserError, refuse_if


def with_underscores(flag: str) -> str:
    """--a-b and --a_b are one flag."""
    return "--" + flag.lstrip("-").replace("-", "_")


def translate(
    config: Mapping[str, Any], actions: Mapping[str, argparse.Action]
) -> tuple[list[str], dict[str, Any]]:
    """Words for the parser, and the values that no words can give, such as None."""
    by_flag = {f"--{action.dest}": action for action in actions.values()}
    by_flag |= {with_underscores(flag): action for flag, action in actions.items()}
    words: list[str] = []
    values: dict[str, Any] = {}
    for key, value in config.items():
        flag = with_underscores(str(key))
        action = by_flag.get(flag)
        if action is None:
            words.append(flag)  # the parser refuses it, with a hint
        elif isinstance(value, dict):
            raise UserError(f"{key} should be a value or a list, not a section")
        elif value is None:
            refuse_if(action.default is not None, f"{key} has no value")
            values[action.dest] = None
        elif action.nargs == 0:  # one of argparse's own switches, such as store_true
            if isinstance(action.default, bool):
                value = _as_boolean(key, value)
            is_stored_form = action.const is None or value in (action.const, action.default)
            if flag == f"--{action.dest}" and is_stored_form:
                values[action.dest] = value
            elif _as_boolean(key, value):
                words.append(flag)
        elif isinstance(value, bool) and isinstance(action.default, bool):
            values[action.dest] = value
        elif value is False and _takes_text(action):
            refuse_if(action.default, f"{key} needs a value, and cannot be switched off")
            values[action.dest] = action.default
        elif value is True and _takes_text(action):
            refuse_if(action.nargs not in ("?", "*"), f"{key} needs a value, not true")
            words.append(flag)
        elif isinstance(value, list) and type(action) is argparse._AppendAction:
            words += [f"{flag}={item}" for item in value]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return words, values


def _as_boolean(key: str, value: Any) -> bool:
    try:
        return flags.boolean(str(value))
    except argparse.ArgumentTypeError as error:
        raise UserError(f"{key}: {error}") from error


def _takes_text(action: argparse.Action) -> bool:
    """Whether the flag would take the word False for a name or a path."""
    own_words = map(str, [action.default, *(action.choices or [])])
    if {"true", "false"} & {word.lower() for word in own_words}:
        return False
    convert: Any = action.type or str
    try:
        return isinstance(convert("False"), str | Path)
    except (argparse.ArgumentTypeError, ValueError):
        return False
