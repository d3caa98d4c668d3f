"""The choices of --augment. The default is ML-Danbooru's weak RandAugment (arXiv:1909.13719)."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def weak_randaugment(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Two operations of RandAugment, with small ranges and without Color and Solarize."""
    return _two_of(list(OPERATIONS), image, rng)


def _geometry(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Its shears, shifts and rotations alone. Each pixel is a copy of one of the image's own."""
    border = max(image.size) // 10 + 2  # the edge is repeated, so that no black moves in
    pixels = np.pad(np.asarray(image), [(border, border), (border, border), (0, 0)], mode="edge")
    names = ["Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"]
    return ImageOps.crop(_two_of(names, Image.fromarray(pixels), rng), border)


def _flips(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Any mirror image or turn that keeps the shape: one of 8 for a square, or else one of 4."""
    flips = [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM]
    if image.width == image.height:
        flips.append(Image.Transpose.TRANSPOSE)  # with one of the others, a quarter turn
    for flip in flips:
        if rng.random() < 0.5:
            image = image.transpose(flip)
    return image


def _two_of(names: list[str], image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for _ in range(2):
        name = names[rng.integers(len(names))]
        level = 0.3 if rng.random() < 0.5 else -0.3
        image = OPERATIONS[name](image, level)
    return image


def affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _translate(image: Image.Image, right: float = 0, down: float = 0) -> Image.Image:
    """Move by these shares of the width and the height."""
    return affine(image, 1, 0, -int(right * image.width), 0, 1, -int(down * image.height))


OPERATIONS = {  # each takes an image and a level from -1 to 1
    "Identity": lambda image, level: image,
    "ShearX": lambda image, level: affine(image, 1, 0.1 * level, 0, 0, 1, 0),
    "ShearY": lambda image, level: affine(image, 1, 0, 0, 0.1 * level, 1, 0),
    "TranslateX": lambda image, level: _translate(image, right=0.1 * level),
    "TranslateY": lambda image, level: _translate(image, down=0.1 * level),
    "Rotate": lambda image, level: image.rotate(8 * level),
    "Brightness": lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.1 * level),
    "Contrast": lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.1 * level),
    "Sharpness": lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.2 * level),
    "Posterize": lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    "AutoContrast": lambda image, level: ImageOps.autocontrast(image),
    "Equalize": lambda image, level: ImageOps.equalize(image),
}
CHOICES: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "weak": weak_randaugment,
    "geometry": _geometry,
    "flips": _flips,
    "none": lambda image, rng: image,
}
