"""The words that name a split, in a folder's name or in a table."""

import re

SPLIT_WORDS = dict.fromkeys(["training", "train"], "train")
SPLIT_WORDS |= dict.fromkeys(["validation", "valid", "val", "dev", "evaluation", "eval"], "val")
SPLIT_WORDS |= dict.fromkeys(["testing", "test", "holdout"], "test")
_NAME = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})[ _-]?(set|data|images)?\d*(?![a-z])")


def split_of(name: str, anywhere: bool = False) -> str | None:
    """The split that Val, val2017 or test_set names. With `anywhere`, that of my_val_clips too."""
    found = _NAME.search(name.lower()) if anywhere else _NAME.fullmatch(name.lower())
    return SPLIT_WORDS[found[1]] if found else None
