"""The views against Pillow's, which the published code uses, and the centre crop."""

import colorsys

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image, ImageFilter, ImageOps

import train_patch_contrast as pc
from common import augment
from common.data import demo, images
from common.loader import as_batch
from common.methods.patch_contrast.data import SingleViews
from tests.methods.patch_contrast.inputs import paper


def published_colours(view, draw):
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for step in np.argsort(draw[4:8]) if any(draw[:4]) else []:
        view = jitters[step](view, draw[step] + (1 if step < 3 else 0))
    view = view.convert("L").convert("RGB") if draw[8] else view
    view = view.filter(ImageFilter.GaussianBlur(draw[9] * view.width / 224))
    return ImageOps.solarize(view, 128) if draw[10] else view


def distance(view, image):
    return (view.float() - images.to_tensor(image)).abs()


@pytest.mark.slow
@pytest.mark.parametrize("side", [224, 96])
def test_views_are_the_published_ones(side):
    photo, how = demo.photos()[0], paper(image_size=side)
    drawn = [pc.two_views(photo, how, np.random.default_rng(seed)) for seed in range(8)]
    batch = as_batch([sample for _, sample in drawn])
    boxes = [box for two, _ in drawn for box in two]
    plain, draws = batch["views"].flatten(0, 1), batch["draws"].flatten(0, 1)
    assert draws.any(0).all() and not draws[:, [0, 8, 9, 10]].all(0).any(), "each step, on and off"
    recoloured = pc.recolour(batch, how).flatten(0, 1)
    for box, before, draw, after in zip(boxes, plain, draws.tolist(), recoloured, strict=True):
        view = TF.resized_crop(photo, box.top, box.left, box.height, box.width, (side, side))
        view = TF.hflip(view) if box.flipped else view
        assert distance(before, view).max() <= 2 and distance(before, view).mean() < 0.3
        # Pillow rounds down after each step, keeps hues in 8 bits, and blurs with three boxes.
        assert distance(after, published_colours(view, draw)).mean() < 2


def test_draws_have_the_published_chances_and_ranges():
    photo, rng, how = Image.new("RGB", (8, 8)), np.random.default_rng(0), paper(image_size=4)
    draws = np.stack([pc.two_views(photo, how, rng)[1]["draws"] for _ in range(500)])
    chances = (draws[:, :, [0, 8, 9, 10]] != 0).mean(0)  # jitter, greyscale, blur and solarize
    assert chances == pytest.approx(np.array([[0.8, 0.2, 1, 0], [0.8, 0.2, 0.1, 0.2]]), abs=0.05)
    amounts, sigmas = draws[:, :, :4], draws[:, 0, 9]
    for largest in (amounts.max((0, 1)), -amounts.min((0, 1))):
        assert largest == pytest.approx([0.4, 0.4, 0.2, 0.1], rel=0.02)
    assert [sigmas.min(), sigmas.max()] == pytest.approx([0.1, 2], abs=0.02)
    assert len(np.unique(draws[:, 0, 4:8], axis=0)) == 24


@pytest.mark.parametrize("step", [1, 85])  # the coarse one gives greys, and ties between bands
def test_hue_equals_a_turn_in_hsv(step):
    pixels = np.random.default_rng(0).integers(256, size=(200, 3)) // step * step / 255
    draws = torch.tensor([[0, 0, 0, turns, 0, 1, 2, 3] for turns in np.linspace(-0.5, 0.5, 11)])
    x = torch.tensor(pixels).T.repeat(11, 1, 1)
    augment.jitter_(x[..., None, None], draws)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels]
    for turned, turns in zip(x, draws[:, 3].tolist(), strict=True):
        exact = [colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv]
        np.testing.assert_allclose(turned.T, exact, atol=1e-6)


def test_each_colour_step_obeys_its_flag():
    photo = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    off = {"jitter": 0, "greyscale": 0, "blur": (0, 0), "solarize": (0, 0)}

    def result(**on):
        how = paper(**off | on)
        batch = as_batch([pc.two_views(photo, how, np.random.default_rng(2))[1]])
        return pc.recolour(batch, how)[0].numpy()

    plain = result(colour=False, jitter=1, greyscale=1, blur=(1, 1), solarize=(1, 1))
    assert (result() == plain).all()
    first, second = result(solarize=(0, 1))
    assert (first == plain[0]).all() and (second == np.minimum(plain[1], 255 - plain[1])).all()
    assert np.ptp(result(greyscale=1), axis=1).max() == 0
    first, second = result(blur=(1, 0))
    assert first.std() < 0.9 * plain[0].std() and (second == plain[1]).all()
    assert (result(jitter=1, jitter_strength=[0] * 4) == plain).all()
    for strengths in 0.4 * np.eye(4):
        assert (result(jitter=1, jitter_strength=strengths) != plain).mean() > 0.5


def test_centre_view_is_a_resize_and_a_centre_crop():
    pixels = np.random.default_rng(0).integers(256, size=(512, 640, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    plain = image.resize((320, 256), Image.Resampling.BICUBIC).crop((48, 16, 272, 240))
    view = SingleViews([image], 224, None).load(0, None)["image"]
    assert np.array_equal(view.permute(1, 2, 0), plain)
