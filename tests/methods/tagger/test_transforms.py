"""Buckets, and the choices of --augment."""

import math

import numpy as np
import pytest
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.data.files import PathList
from common.methods.tagger import transforms
from common.methods.tagger.transforms import area_size, build_buckets, fit, read_buckets
from tests.helpers import vector


def test_augmentation_equals_torchvision_at_the_reference_magnitudes():
    inputs, size, _ = vector("tagger", "weak_randaugment")
    pixels = np.random.default_rng(0).integers(20, 200, (inputs["height"], inputs["width"], 3))
    image = Image.fromarray(pixels.astype(np.uint8))
    assert list(transforms.OPERATIONS) == list(size)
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
        for name, operation in transforms.OPERATIONS.items():
            same = np.asarray(operation(image, 0.3 * sign)) == np.asarray(expected[name])
            assert same.mean() > 0.995, name


def results(choice, size, count):
    """An image whose pixels all differ and none is black, and `count` augmentations of it."""
    columns, rows = np.meshgrid(*map(np.arange, size))
    pixels = np.stack([columns, rows, np.full_like(rows, 99)], 2).astype(np.uint8)
    image = Image.fromarray(pixels)
    rngs = map(np.random.default_rng, range(count))
    return pixels, [np.asarray(transforms.AUGMENTATIONS[choice](image, rng)) for rng in rngs]


@pytest.mark.parametrize("size", [(48, 48), (24, 72), (240, 80)])
def test_geometry_keeps_colours_and_never_mirrors(size):
    pixels, found = results("geometry", size, 150)
    assert len({each.tobytes() for each in found}) > 20
    for each in found:
        assert each.shape == pixels.shape and (each[..., 2] == 99).all()
        assert each[0, 0, 0] < each[0, -1, 0] and each[0, 0, 1] < each[-1, 0, 1]


@pytest.mark.parametrize(("size", "turns"), [((8, 8), [0, 1, 2, 3]), ((8, 12), [0, 2])])
def test_flips_give_every_symmetry_that_keeps_the_shape(size, turns):
    pixels, found = results("flips", size, 80)
    expected = {np.rot90(x, turn).tobytes() for x in (pixels, pixels[::-1]) for turn in turns}
    assert {each.tobytes() for each in found} == expected
    assert {each.shape for each in found} == {pixels.shape}


def test_area_size_reference():
    inputs, expected, _ = vector("tagger", "area_resize")
    assert [list(area_size(size, 448)) for size in inputs["sizes"]] == expected["integer_exact"]


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_image_fits_any_bucket_without_a_border(width, height):
    fitted = fit(Image.new("RGB", (width, height), "white"), (56, 40), 48)
    assert fitted.size == (56, 40) and np.asarray(fitted).min() == 255


def test_buckets(tmp_path):
    sizes = [(640, 480), (640, 470), (480, 640), (480, 640), (900, 100)]
    paths = PathList(tmp_path / f"{i}.jpg" for i in range(5))
    for path, size in zip(paths, sizes, strict=True):
        Image.new("RGB", size).save(path)

    def plain(buckets):
        return {size: indices.tolist() for size, indices in buckets}

    assert plain(build_buckets(paths, 448))[768, 256] == [4]
    merged = plain(build_buckets(paths, 448, at_least=2))
    assert merged.pop((384, 512)) == [2, 3] and list(merged.values()) == [[0, 1, 4]]
    (tmp_path / "arb.json").write_text('{"wide": [0, 99], "tall": ["2.jpg", 3]}')
    listed = plain(read_buckets(tmp_path / "arb.json", paths, 448))
    assert listed == {(512, 384): [0], (384, 512): [2, 3]}
