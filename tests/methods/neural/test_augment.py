"""The shift and the resize, against reference values and plain versions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from common.augment import shift
from common.methods.neural.augment import smooth_resize
from tests.helpers import vector
from tests.methods.neural.helpers import double


def test_shift_reference():
    inputs, expected, _ = vector("neural", "shift")
    offsets = torch.tensor(inputs["offsets_dy_dx"])
    images = torch.tensor(inputs["image"]).expand(len(offsets), 2, -1, -1)
    assert shift(images, offsets)[:, 1].tolist() == expected["shifted"]


@given(st.integers(1, 7), st.integers(1, 7), st.integers(-9, 9), st.integers(-9, 9))
def test_shift_is_a_crop_of_the_padded_image(height, width, dy, dx):
    image = torch.randn(1, height, width, 3).permute(0, 3, 1, 2)
    padded = F.pad(image, (9, 9, 9, 9), mode="replicate")
    plain = padded[..., 9 + dy : 9 + dy + height, 9 + dx : 9 + dx + width]
    assert torch.equal(shift(image, torch.tensor([[dy, dx]])), plain)


@given(st.integers(2, 60), st.integers(2, 60), st.integers(1, 20))
def test_resize_is_a_blur_and_a_zoom(height, width, side):
    pixels = np.random.default_rng(0).random((height, width))
    sigma = [max(0, (size / side - 1) / 2) for size in pixels.shape]
    blurred = ndimage.gaussian_filter(pixels, sigma, mode="mirror")
    zoom = [side / height, side / width]
    plain = ndimage.zoom(blurred, zoom, order=1, mode="mirror", grid_mode=True)
    assert smooth_resize(double(pixels)[None], side)[0].numpy() == pytest.approx(plain, abs=1e-5)
