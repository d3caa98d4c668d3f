"""Demo sets, made from the handwritten digits and the two photos that ship with scikit-learn."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image

from common import distributed, log
from common.cache import cache_folder, optional_cache

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Found without the second that importing scikit-learn takes.
_BUNDLED = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets")))


def demo_folder(name: str, write: Callable[[Path], None], real_flags: str) -> Path:
    """Announce the demo, and return its folder. `write` fills the folder the first time, so
    change `name` when you change what `write` does."""
    folder = cache_folder("demo") / name
    with optional_cache():
        folder.parent.mkdir(parents=True, exist_ok=True)
    if not (os.path.exists(folder) or os.access(folder.parent, os.W_OK)):
        folder = Path(tempfile.gettempdir(), f"five-trainers-{os.getuid()}", name)
        folder.parent.mkdir(exist_ok=True)
    log.info(f"no data given, so this is the demo set, in {folder}")
    log.info(f"for your own data: {real_flags}")
    with distributed.main_first():
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as temporary:
                partial = Path(temporary, name)
                partial.mkdir()
                write(partial)
                with suppress(OSError):  # another job was faster
                    partial.rename(folder)
    return folder


def digits(split: str) -> tuple[list[Image.Image], np.ndarray]:
    """8 x 8 grey images and their classes. "train" and "val" share no image."""
    rows = np.loadtxt(_BUNDLED / "data/digits.csv.gz", int, delimiter=",")  # 64 pixels and a class
    rows = rows[:1500] if split == "train" else rows[1500:]
    pixels = (rows[:, :64].reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    return [Image.fromarray(image) for image in pixels], rows[:, 64]


def photos() -> list[Image.Image]:
    return [Image.open(_BUNDLED / f"images/{name}.jpg").copy() for name in ("china", "flower")]
