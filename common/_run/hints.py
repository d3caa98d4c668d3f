"""What a user probably meant by a flag that does not exist, or by a stray word."""

import difflib
import os
from collections.abc import Collection, Sequence

# Each script keeps its method's published words, so users mix them up.
_DATA_WORDS = "data data_dir data_root data_path dataset images imgs_train videos".split()
_SYNONYMS = [
    ["lr", "learning_rate", "base_lr", "lr_base", "lr_init"],
    ["epochs", "iters", "steps", "num_epochs"],
    ["nproc", "gpus"],
    ["workers", "num_workers"],
    ["out_dir", "output_dir"],
]


def similar_flag(flag: str, known: Collection[str], data_flags: Sequence[str]) -> str | None:
    name = flag.lstrip("-")
    if name in _DATA_WORDS and data_flags:
        return f"--{data_flags[0]}"
    synonyms = [f"--{word}" for words in _SYNONYMS if name in words for word in words]
    close = difflib.get_close_matches(f"--{name}", known, n=1, cutoff=0.75)
    longer = [other for other in known if other.startswith(f"--{name}_")]
    return next((other for other in [*synonyms, *close, *longer] if other in known), None)


def stray_word_advice(
    word: str, known: Collection[str], data_flags: Sequence[str], modes: Sequence[str]
) -> str:
    if word in modes:
        return f"try --mode {word}"
    if word.endswith((".yaml", ".yml")):
        return f"try --config {word}"
    name = "data" if os.path.isdir(word) else word.partition("=")[0]
    flag = similar_flag(name, known, data_flags)
    return f"try {flag}" if flag else "a value with spaces needs quotes"
