"""The demo set of tagged photos."""

from pathlib import Path

import numpy as np
from PIL import Image

from common.data.demo import DIGIT_NAMES, digits, photos


def write_tagged_digits(folder: Path) -> None:
    """train/ and val/: one or two digits on a piece of photo, with their tags in sidecars."""
    rng = np.random.default_rng(0)
    backgrounds = [photo.point(lambda value: value // 3) for photo in photos()]
    for split, count in (("train", 2240), ("val", 300)):
        (folder / split).mkdir()
        glyphs, classes = digits(split)
        for number in range(count):
            scene = rng.integers(2)
            photo, tags = backgrounds[scene], {("pagoda", "flower")[scene]}
            left, top = rng.integers([photo.width - 64, photo.height - 64]).tolist()
            image = photo.crop((left, top, left + 64, top + 64))
            for side in rng.permutation(2)[: rng.integers(1, 3)]:
                glyph = rng.integers(len(glyphs))
                mask = glyphs[glyph].resize((32, 32), Image.Resampling.BICUBIC)
                image.paste("white", (32 * int(side), int(rng.integers(14, 19))), mask)
                tags.add(DIGIT_NAMES[classes[glyph]])
            image.save(folder / split / f"{number}.jpg", quality=92)
            (folder / split / f"{number}.txt").write_text(", ".join(sorted(tags)) + "\n")
