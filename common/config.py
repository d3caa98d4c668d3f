"""The entries of a config file, as the command line would have them."""

import argparse
from collections.abc import Mapping
from typing import Any

from common.data.tables import read_yaml
from common.errors import UserError, refuse_if

_YAML_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def read(path: str) -> dict[str, Any]:
    entries = read_yaml(path) or {}
    refuse_if(not isinstance(entries, dict), f"{path}: expected lines of the form 'flag: value'")
    return entries


def name_of(flag: object) -> str:
    return str(flag).lstrip("-").replace("-", "_")


def as_words(
    entries: Mapping[str, Any], actions: Mapping[str, argparse.Action]
) -> tuple[list[str], dict[str, Any]]:
    """Words for the parser, and the values that no words can give, such as None."""
    by_dest = {action.dest: action for action in reversed(list(actions.values()))}
    words: list[str] = []
    values: dict[str, Any] = {}
    for key, value in entries.items():
        name = name_of(key)
        action = actions.get(name) or by_dest.get(name)
        flag = action.option_strings[-1] if action else f"--{name}"
        if isinstance(value, dict):
            raise UserError(f"{key} should be a value or a list, not a section")
        elif action is None:
            words.append(flag)  # the parser refuses it, with a hint
        elif value is None:
            refuse_if(action.default is not None, f"{key} has no value")
            values[action.dest] = None
        elif action.nargs == 0:  # one of argparse's own switches, such as store_false
            value = _YAML_SWITCHES.get(str(value).lower(), value)
            is_stored_form = action.const is None or value in (action.const, action.default)
            if name == action.dest and is_stored_form:  # as a run's config.yaml has it
                values[name] = value
            elif value:
                words.append(flag)
        elif isinstance(value, bool) and isinstance(action.default, bool):
            values[action.dest] = value
        elif value is True:
            words.append(flag)
        elif str(value) in ("False", "") and action.default is None and action.metavar != "BOOL":
            values[action.dest] = None  # an optional name or path is off
        elif isinstance(value, list) and isinstance(action, argparse._AppendAction):
            words += [f"{flag}={item}" for item in value]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return words, values
