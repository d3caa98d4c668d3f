"""One set of photos and one trained run, which the tests of the command line share."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import run

SCRIPT = "train_tagger.py"
COLOURS = {"red": (255, 0, 0), "<b>green</b>": (0, 255, 0), "=blue_ish": (0, 0, 255)}
SMALL = ["--preset", "tiny", "--batch_size", 8, "--epochs", 4, "--log_every", 1, "--eval_every", 2]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Wide and tall noise with coloured stripes, tagged in sidecars."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(48):
        pixels = rng.integers(60, size=(40, 60, 3) if number % 3 else (60, 40, 3), dtype=np.uint8)
        tags = [tag for tag in COLOURS if rng.random() < 0.5]
        for stripe, tag in enumerate(tags):
            pixels[12 * stripe : 12 * stripe + 10] = COLOURS[tag]
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(", ".join(tags))
    return folder


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    result = run(SCRIPT, *SMALL, "--imgs_train", photos, "--out_dir", folder)
    assert "are held out" in result.stdout and "--mode predict" in result.stdout
    return folder
