"""The demo study: coloured digits on photos, and simulated voxels with known preferences."""

from pathlib import Path

import numpy as np
from PIL import Image

from common.data.demo import digits, photos

_COLOURS = {"red": (255, 60, 60), "green": (60, 255, 60), "blue": (60, 60, 255)}
_PLACES = {"upper left": (0, 0), "upper right": (0, 1), "lower left": (1, 0), "lower right": (1, 1)}
_SIDE = 48
_VOXELS_A_REGION = 20


def write_simulated_voxels(folder: Path) -> None:
    """A voxel prefers one colour anywhere, or brightness around one place. Its response is linear
    in the pixels, plus noise of a known size, which gives its noise ceiling."""
    rng = np.random.default_rng(0)
    regions = np.repeat([*_COLOURS, *_PLACES], _VOXELS_A_REGION)
    fields = np.stack([_receptive_field(region, rng).ravel() for region in regions], axis=1)
    ceiling = rng.uniform(0.3, 0.9, len(regions))
    for split, count in (("train", 960), ("val", 240)):
        (folder / split).mkdir()
        images = _pictures(split, count, rng)
        for number, image in enumerate(images):
            image.save(folder / split / f"{number:04d}.png")
        signal = np.stack([np.asarray(image).ravel() for image in images]) @ fields
        signal = (signal - signal.mean(0)) / signal.std(0)
        responses = ceiling**0.5 * signal + (1 - ceiling) ** 0.5 * rng.normal(size=signal.shape)
        np.save(folder / f"{split}.npy", responses.astype(np.float32))
    np.save(folder / "ceiling.npy", ceiling)
    (folder / "regions.txt").write_text("\n".join(regions) + "\n")


def _receptive_field(region: str, rng: np.random.Generator) -> np.ndarray:
    if region in _COLOURS:
        tuning = np.array(_COLOURS[region]) + rng.normal(0, 30, 3)
        return np.broadcast_to(tuning - tuning.mean(), (_SIDE, _SIDE, 3))
    centre = _SIDE * (0.25 + 0.5 * np.array(_PLACES[region]) + rng.normal(0, 0.05, 2))
    rows, columns = np.exp(-0.5 * ((np.arange(_SIDE) - centre[:, None]) / (_SIDE / 6)) ** 2)
    return np.outer(rows, columns)[:, :, None].repeat(3, axis=2)


def _pictures(split: str, count: int, rng: np.random.Generator) -> list[Image.Image]:
    backgrounds = [photo.point(lambda value: value // 6) for photo in photos()]
    glyphs = digits(split)[0]
    images = []
    for _ in range(count):
        photo = backgrounds[rng.integers(2)]
        left, top = rng.integers([photo.width - _SIDE, photo.height - _SIDE]).tolist()
        image = photo.crop((left, top, left + _SIDE, top + _SIDE))
        for corner in rng.permutation(4)[: rng.integers(1, 4)]:
            mask = glyphs[rng.integers(len(glyphs))].resize((20, 20), Image.Resampling.BICUBIC)
            x, y = _SIDE // 2 * np.array(divmod(corner, 2)) + rng.integers(5, size=2)
            image.paste(list(_COLOURS.values())[rng.integers(3)], (x, y, x + 20, y + 20), mask)
        images.append(image)
    return images
