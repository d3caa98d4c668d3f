"""The colour steps and the centre crop."""

import colorsys
from argparse import Namespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import train_patch_contrast as pc
from common.methods.patch_contrast.data import SingleViews, _turn_hue


@given(st.floats(-0.5, 0.5), st.sampled_from([1, 85]))
def test_hue_equals_a_turn_in_hsv(turns, step):
    pixels = np.random.default_rng(0).integers(256, size=(1, 200, 3), dtype=np.uint8) // step * step
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels[0].tolist()]
    exact = [colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv]
    assert np.abs(np.asarray(_turn_hue(Image.fromarray(pixels), turns))[0] - exact).max() < 0.501


def test_each_colour_step_obeys_its_flag():
    pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    off = {"jitter": 0, "greyscale": 0, "blur": (0, 0), "solarize": (0, 0)}

    def result(view, **on):
        how, rng = Namespace(**off | on), np.random.default_rng(1)
        return np.asarray(pc.recolour(Image.fromarray(pixels), view, how, rng))

    assert (result(0) == pixels).all() and (result(0, solarize=(0, 1)) == pixels).all()
    assert (result(1, solarize=(0, 1)) == np.where(pixels < 128, pixels, 255 - pixels)).all()
    assert np.ptp(result(0, greyscale=1), axis=2).max() == 0
    assert result(0, blur=(1, 0)).std() < 0.9 * pixels.std() < result(1, blur=(1, 0)).std()
    assert (result(0, jitter=1, jitter_strength=[0] * 4) == pixels).all()
    for strengths in 0.4 * np.eye(4):
        assert (result(0, jitter=1, jitter_strength=strengths) != pixels).mean() > 0.5


def test_centre_view_is_a_resize_and_a_centre_crop():
    pixels = np.random.default_rng(0).integers(256, size=(512, 640, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    plain = image.resize((320, 256), Image.Resampling.BICUBIC).crop((48, 16, 272, 240))
    view = SingleViews([image], 224, None).load(0, None)["image"]
    assert np.array_equal(view.permute(1, 2, 0), plain)
