"""The files that a prediction writes: their names, and the claim on them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from common.data.outputs import claim

TABLE = "generated.csv"


def prompt_name(number: int, text: str) -> str:
    words = "-".join(re.findall(r"\w+", text.lower()))[:50]
    return f"{number:04d}_{words}"


def files_of(folder: Path, clips: Iterable[str]) -> list[Path]:
    return [folder / f"{clip}{suffix}" for clip in clips for suffix in (".gif", ".mp4")]


def claim_clips(folder: Path, names: Sequence[str], per_prompt: int) -> None:
    """`names` are the prompts'."""
    clips = (f"{name}_{number}" for name in names for number in range(per_prompt))
    claim([folder / TABLE, *files_of(folder, clips)])
