"""Demo sets, made from the handwritten digits and the two photos that ship with scikit-learn."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from common import distributed, log
from common.data.files import cache_folder
from common.errors import UserError

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TINTS = {"red": "#ff9090", "green": "#90ff90", "blue": "#9090ff", "yellow": "#ffff90"}


def demo_folder(name: str, write: Callable[[Path], None], real_flags: str) -> Path:
    """Announce the demo, and return its folder. `write` fills the folder the first time, so
    change `name` when you change what `write` does."""
    folder = cache_folder("demo") / name
    log.info(
        f"no data given, so this is the demo set, in {folder}\nfor your own data: {real_flags}"
    )
    with distributed.main_first():
        if not folder.exists():
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                partial = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".partial-"))
            except OSError as error:
                raise UserError(f"cannot create {folder}: {error}. Set XDG_CACHE_HOME.") from error
            try:
                write(partial)
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # or else another job was faster
                    raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def digits(split: str) -> tuple[list[Image.Image], np.ndarray]:
    """8 x 8 grey images and their classes. "train" and "val" share no image."""
    from sklearn.datasets import load_digits

    data = load_digits()
    rows = slice(0, 1500) if split == "train" else slice(1500, None)
    pixels = (data.images[rows] * 255 / 16).astype(np.uint8)
    return [Image.fromarray(image) for image in pixels], data.target[rows]


def photos() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(image) for image in load_sample_images().images]


def write_tagged_digits(folder: Path) -> None:
    """train/ and val/: up to three coloured digits on a piece of photo, with tags in sidecars."""
    rng = np.random.default_rng(0)
    backgrounds = [photo.point(lambda value: value // 4) for photo in photos()]
    for split, count in (("train", 2240), ("val", 300)):
        (folder / split).mkdir()
        glyphs, classes = digits(split)
        for number in range(count):
            photo = backgrounds[rng.integers(2)]
            left, top = rng.integers([photo.width - 64, photo.height - 64]).tolist()
            image = photo.crop((left, top, left + 64, top + 64))
            tags = set()
            for corner in rng.permutation(4)[: rng.integers(1, 4)]:
                glyph, colour = rng.integers(len(glyphs)), list(_TINTS)[rng.integers(len(_TINTS))]
                mask = glyphs[glyph].resize((20, 20), Image.Resampling.BICUBIC)
                x, y = 32 * np.array(divmod(corner, 2)) + rng.integers(4, 9, size=2)
                image.paste(_TINTS[colour], (x, y, x + 20, y + 20), mask)
                tags |= {DIGIT_NAMES[classes[glyph]], colour}
            image.save(folder / split / f"{number}.jpg", quality=92)
            (folder / split / f"{number}.txt").write_text(", ".join(sorted(tags)) + "\n")
