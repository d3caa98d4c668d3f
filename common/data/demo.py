"""Demo sets, made from the handwritten digits and the two photos that ship with scikit-learn."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from common import distributed, log
from common.cache import cache_folder
from common.data.outputs import check_writable
from common.errors import UserError

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def demo_folder(name: str, write: Callable[[Path], None], real_flags: str) -> Path:
    """Announce the demo, and return its folder. `write` fills the folder the first time, so
    change `name` when you change what `write` does."""
    folder = cache_folder("demo") / name
    try:
        if not folder.exists():
            check_writable(folder, "$XDG_CACHE_HOME")
    except (UserError, OSError) as error:
        folder = Path(tempfile.gettempdir(), f"five-trainers-{os.getuid()}", name)
        log.warn_once("cache", f"{error}. The demo set goes to {folder} instead.")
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
