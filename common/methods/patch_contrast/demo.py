"""The demo set of unlabelled scenes."""

from pathlib import Path

import numpy as np
from PIL import Image

from common.data import demo

_SIDE = 96


def write_scenes(folder: Path) -> None:
    """train/ and val/: pieces of two photos, with coloured digits on them. Training takes the
    left two thirds of each photo and validation the rest, so that they share no pixel."""
    rng = np.random.default_rng(0)
    for split, count, start, end in (("train", 960, 0, 426), ("val", 300, 426, 640)):
        (folder / split).mkdir()
        glyphs, _ = demo.digits(split)
        parts = [photo.crop((start, 0, end, photo.height)) for photo in demo.photos()]
        for number in range(count):
            part = parts[number % 2]
            side = int(rng.integers(_SIDE, 2 * _SIDE))
            left, top = rng.integers([part.width - side, part.height - side]).tolist()
            scene = part.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))
            for glyph in rng.integers(len(glyphs), size=3):
                size = int(rng.integers(24, 48))
                x, y = rng.integers(_SIDE - size, size=2).tolist()
                mask = glyphs[glyph].resize((size, size), Image.Resampling.BICUBIC)
                scene.paste(tuple(rng.integers(256, size=3).tolist()), (x, y), mask)
            scene.save(folder / split / f"{number}.jpg", quality=92)
