"""The weak RandAugment."""

import math

import numpy as np
import torchvision.transforms.functional as TF
from PIL import Image

from common.methods.tagger import augment
from tests.helpers import vector


def test_augmentation_equals_torchvision_at_the_reference_magnitudes():
    inputs, size, _ = vector("tagger", "weak_randaugment")
    pixels = np.random.default_rng(0).integers(20, 200, (inputs["height"], inputs["width"], 3))
    image = Image.fromarray(pixels.astype(np.uint8))
    assert list(augment.OPERATIONS) == list(size)
    for sign in (1, -1):
        shear = math.degrees(math.atan(sign * size["ShearX"]))
        expected = {
            "Identity": image,
            "ShearX": TF.affine(image, 0, [0, 0], 1, [shear, 0], center=[0, 0]),
            "ShearY": TF.affine(image, 0, [0, 0], 1, [0, shear], center=[0, 0]),
            "TranslateX": TF.affine(image, 0, [int(sign * size["TranslateX"]), 0], 1, [0, 0]),
            "TranslateY": TF.affine(image, 0, [0, int(sign * size["TranslateY"])], 1, [0, 0]),
            "Rotate": TF.rotate(image, sign * size["Rotate"]),
            "Brightness": TF.adjust_brightness(image, 1 + sign * size["Brightness"]),
            "Contrast": TF.adjust_contrast(image, 1 + sign * size["Contrast"]),
            "Sharpness": TF.adjust_sharpness(image, 1 + sign * size["Sharpness"]),
            "Posterize": TF.posterize(image, int(size["Posterize"])),
            "AutoContrast": TF.autocontrast(image),
            "Equalize": TF.equalize(image),
        }
        for name, operation in augment.OPERATIONS.items():
            same = np.asarray(operation(image, 0.3 * sign)) == np.asarray(expected[name])
            assert same.mean() > 0.995, name
