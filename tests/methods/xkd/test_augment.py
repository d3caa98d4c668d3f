"""Video augmentation, against torchvision."""

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from common.augment import random_box
from common.methods.xkd.augment import ClipAugment
from tests.methods.xkd.helpers import parse


@given(st.integers(0, 2**32))
def test_batched_colours_match_torchvision(seed):
    rng = np.random.default_rng(seed)
    augment = ClipAugment(40, [0.2, 1], [0.4, 0.4, 0.4, 0.2], 0.5, 0.3, 0.5)
    clips = torch.from_numpy(rng.integers(256, size=(2, 3, 2, 40, 40), dtype=np.uint8))
    clips[..., :2] = clips[:, :1, ..., :2]  # grey pixels have no hue
    draws = torch.from_numpy(np.stack([augment.draw(rng), augment.draw(rng)]))
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for clip, draw, fast in zip(clips, draws.tolist(), augment.recolour(clips, draws), strict=True):
        x = clip.transpose(0, 1) / 255
        for i in np.argsort(draw[4:8]):
            x = jitters[i](x, draw[i] + (1 if i < 3 else 0))
        x = TF.rgb_to_grayscale(x, 3) if draw[8] else x
        x = TF.gaussian_blur(x, 5, draw[9]) if draw[9] else x
        torch.testing.assert_close(fast, x.transpose(0, 1), atol=1e-4, rtol=0)


def test_the_smallest_views_are_blurred_too():
    augment, rng = ClipAugment(16, [1, 1], [0] * 4, 0, 0, 1), np.random.default_rng(0)
    clips = torch.from_numpy(rng.integers(256, size=(1, 3, 2, 16, 16), dtype=np.uint8))
    draws = torch.from_numpy(augment.draw(rng))[None]
    plain = TF.gaussian_blur(clips[0] / 255, 3, draws[0, 9].item())
    torch.testing.assert_close(augment.recolour(clips, draws)[0], plain)


@given(st.integers(0, 2**32), st.integers(16, 200), st.integers(16, 200))
def test_crops_stay_inside_and_treat_frames_alike(seed, height, width):
    rng, augment = np.random.default_rng(seed), ClipAugment(8, [0.5, 1], [0] * 4, 0.5, 0, 0)
    left, top, w, h, _ = random_box((width, height), augment.crop_scale, rng)
    assert 0 <= top <= height - h and 0 <= left <= width - w and 0.68 < w / h < 1.47
    frame = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    clip = augment.crop(np.stack([frame, frame]), rng)
    assert clip.shape == (3, 2, 8, 8) and clip.dtype == torch.uint8 and clip[:, 0].equal(clip[:, 1])


@pytest.mark.parametrize("view", ["global", "local"])
def test_each_view_gets_its_own_augmentation_flags(view):
    values = {"crop_scale": [0.3, 0.7], "color": [0.1, 0.2, 0.3, 0.4]}
    values |= {"p_flip": 0.11, "p_gray": 0.22, "p_blur": 0.33}
    args = parse("--preset", "paper")
    vars(args).update({f"{view}_{name}": value for name, value in values.items()})
    assert ClipAugment.from_flags(args, view, 96) == ClipAugment(96, **values)
