"""Augmentation and spectrograms, against reference values and plain versions."""

import math
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from common.augment import random_box
from common.methods.xkd import augment, sound
from tests.methods.xkd.helpers import case

BLACK = np.zeros((1, 8, 8, 3), np.uint8)


def local_augment(size, crop_scale, color):
    chances = {"local_p_flip": 0.5, "local_p_gray": 0.3, "local_p_blur": 0.5}
    args = Namespace(local_crop_scale=crop_scale, local_color=color, **chances)
    return augment.ClipAugment(args, "local", size)


@given(st.integers(0, 2**32))
def test_batched_colours_match_torchvision(seed):
    rng = np.random.default_rng(seed)
    augment = local_augment(40, [0.2, 1], [0.4, 0.4, 0.4, 0.2])
    clips = torch.from_numpy(rng.integers(256, size=(2, 3, 2, 40, 40), dtype=np.uint8))
    clips[..., :2] = clips[:, :1, ..., :2]  # grey pixels have no hue
    draws = torch.from_numpy(np.stack([augment.crop(BLACK, rng)[1] for _ in clips]))
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for clip, draw, fast in zip(clips, draws.tolist(), augment.recolour(clips, draws), strict=True):
        x = clip.transpose(0, 1) / 255
        for i in np.argsort(draw[4:8]):
            x = jitters[i](x, draw[i] + (1 if i < 3 else 0))
        x = TF.rgb_to_grayscale(x, 3) if draw[8] else x
        x = TF.gaussian_blur(x, 5, draw[9]) if draw[9] else x
        torch.testing.assert_close(fast, x.transpose(0, 1), atol=1e-4, rtol=0)


def test_the_smallest_views_are_blurred_too():
    augment = local_augment(16, [1, 1], [0] * 4)
    clips, draws = torch.randint(256, (1, 3, 2, 16, 16)), torch.tensor([[0.0] * 9 + [1.5]])
    plain = TF.gaussian_blur(clips[0] / 255, 3, 1.5)
    torch.testing.assert_close(augment.recolour(clips, draws)[0], plain)


@given(st.integers(0, 2**32), st.integers(16, 200), st.integers(16, 200))
def test_crops_stay_inside_and_treat_frames_alike(seed, height, width):
    rng, augment = np.random.default_rng(seed), local_augment(8, [0.5, 1], [0] * 4)
    left, top, w, h, _ = random_box((width, height), augment.crop_scale, rng)
    assert 0 <= top <= height - h and 0 <= left <= width - w and 0.68 < w / h < 1.47
    frame = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    clip, _ = augment.crop(np.stack([frame, frame]), rng)
    assert clip.shape == (3, 2, 8, 8) and clip.dtype == torch.uint8 and clip[:, 0].equal(clip[:, 1])


def test_log_mel():
    inputs, check = case("log_mel")
    n = torch.arange(64000, dtype=torch.float64)
    t = n / 16000
    wave = 0.5 * torch.sin(2 * math.pi * 440 * t + 1) + 0.05 * (n**2 % 1009 / 1009 - 0.5)
    wave += 0.2 * torch.sin(2 * math.pi * (500 * t + 800 * t**2))
    result = sound.log_mel(wave.float()[None], 16000, 1024, 143, 80)[0, 0]
    check("shape", result.shape)
    check("values", result[inputs["mel_bins"]][:, inputs["frames"]])
    check("mean", result.mean())
    check("std", result.std())

    _, check = case("log_mel_silence")
    silence = sound.log_mel(torch.zeros(1, 16000), 16000, 1024, 143, 80)[0, 0]
    check("shape", silence.shape)
    check("value", silence.max())

    inputs, check = case("mel_filterbank")
    rows = sound._mel_filters(16000, 1024, 80)[inputs["rows"]]
    check("first_bin", (rows > 0).int().argmax(1))
    check("peak_bin", rows.argmax(1))
    check("peak", rows.amax(1))
    check("row_sum", rows.sum(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_log_mel_ignores_autocast(dtype):
    """Evaluation and prediction take it under autocast, and training does not."""
    waves = torch.tensor([[1.0], [1e-4]]) * torch.sin(torch.arange(16000) * math.pi / 8)
    with torch.autocast("cpu", dtype):
        mixed = sound.log_mel(waves, 16000, 1024, 143, 80)
    assert mixed.equal(sound.log_mel(waves, 16000, 1024, 143, 80))


def test_spectrogram_crop():
    _, check = case("spectrogram_crop")
    x = torch.sin(0.9 * torch.arange(24.0)).view(1, 1, 4, 6)
    check("output", augment.crop_spectrograms(x, torch.tensor([[[1, 3], [-1, 7]]]))[0, 0])


@given(st.integers(0, 2**32))
def test_batched_spectrogram_crops_match_interpolate(seed):
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(rng.normal(size=(1, 1, 8, 14))).float()
    args = Namespace(virtual_crop_scale=[1, 1.5], freq_scale=[0.6, 1.5], time_scale=[0.6, 1.5])
    box = augment.draw_box(rng, (8, 14), args)
    (top, height), (left, width) = box
    cut = F.pad(x, (3, 4))[..., top : top + height, left + 3 : left + 3 + width]
    assert cut.shape[2:] == (height, width)
    plain = F.interpolate(cut, (8, 14), mode="bicubic", align_corners=True)
    fast = augment.crop_spectrograms(x, torch.from_numpy(box)[None])
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)
