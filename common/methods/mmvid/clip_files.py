"""The files that a prediction writes: their names, and which of them are ours to replace."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.data import video
from common.data.outputs import claim
from common.data.tables import read_own_csv
from common.errors import Unreadable

TABLE = "generated.csv"
_X264_OPTIONS = [b" subme=6 ", b" threads=1 ", b" keyint=250 ", b" crf=18.0 "]  # `write_video`'s
_GREY_LEVELS = 8  # by which compression may part a GIF from its MP4, on average


def prompt_name(number: int, text: str) -> str:
    words = "-".join(re.findall(r"\w+", text.lower()))[:50]
    return f"{number:04d}_{words}"


def files_of(folder: Path, clips: Iterable[str]) -> list[Path]:
    return [folder / f"{clip}{suffix}" for clip in clips for suffix in (".gif", ".mp4")]


def claim_clips(folder: Path, names: Sequence[str], per_prompt: int, no_caption: str) -> None:
    """`names` are the prompts'. `no_caption` is what the table lists for a model without text."""
    claim([folder / TABLE], is_ours=lambda path: _is_our_table(path, no_caption))
    clips = (f"{name}_{number}" for name in names for number in range(per_prompt))
    claim(files_of(folder, clips), is_ours=_is_our_clip)


def _is_our_table(path: Path, no_caption: str) -> bool:
    """The first release left no receipts. Its table names each clip after its place and caption."""
    rows = read_own_csv(path, "path,caption")
    per_prompt = sum(name.startswith("0000_") for name, _ in rows)
    if not per_prompt or len(rows) % per_prompt:
        return False
    for place, (name, caption) in enumerate(rows):
        prompt, number = divmod(place, per_prompt)
        if caption == no_caption:  # the name has the words of a prompt that the table lacks
            is_expected = name.startswith(f"{prompt:04d}_") and name.endswith(f"_{number}")
        else:
            is_expected = name == f"{prompt_name(prompt, caption)}_{number}"
        if not is_expected:
            return False
    return True


def _is_our_clip(path: Path) -> bool:
    """Without a receipt: a GIF and an MP4 of one square clip, made with our encoder's options."""
    gif, mp4 = path.with_suffix(".gif"), path.with_suffix(".mp4")
    try:
        with mp4.open("rb") as file:
            start = file.read(4096)
        if not all(option in start for option in _X264_OPTIONS):
            return False
        with Image.open(gif) as image:
            is_our_form = image.info.get("loop") == 0 and image.width == image.height
            from_gif = np.asarray(image.convert("L"), float)
        from_mp4 = np.asarray(Image.fromarray(video.read_frames(mp4, [0.0])[0]).convert("L"))
    except (OSError, Unreadable, Image.DecompressionBombError):
        return False
    if not is_our_form or from_gif.shape != from_mp4.shape:
        return False
    return bool(np.abs(from_gif - from_mp4).mean() < _GREY_LEVELS)
