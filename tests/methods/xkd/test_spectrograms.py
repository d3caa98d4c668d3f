"""Log-mel spectrograms and their crops, against XKD's reference values and plain versions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from common.data import audio
from common.methods.xkd import augment
from tests.methods.xkd.helpers import case


def test_log_mel():
    inputs, check = case("log_mel")
    n = torch.arange(64000, dtype=torch.float64)
    t = n / 16000
    wave = 0.5 * torch.sin(2 * math.pi * 440 * t + 1) + 0.05 * (n**2 % 1009 / 1009 - 0.5)
    wave += 0.2 * torch.sin(2 * math.pi * (500 * t + 800 * t**2))
    result = audio.log_mel(wave.float()[None], 16000, 1024, 143, 80)[0, 0]
    check("shape", result.shape)
    check("values", result[inputs["mel_bins"]][:, inputs["frames"]])
    check("mean", result.mean())
    check("std", result.std())

    _, check = case("log_mel_silence")
    silence = audio.log_mel(torch.zeros(1, 16000), 16000, 1024, 143, 80)[0, 0]
    check("shape", silence.shape)
    check("value", silence.max())

    inputs, check = case("mel_filterbank")
    rows = audio._mel_filters(16000, 1024, 80)[inputs["rows"]]
    check("first_bin", (rows > 0).int().argmax(1))
    check("peak_bin", rows.argmax(1))
    check("peak", rows.amax(1))
    check("row_sum", rows.sum(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_log_mel_ignores_autocast(dtype):
    """Evaluation and prediction take it under autocast, and training does not."""
    waves = torch.tensor([[1.0], [1e-4]]) * torch.sin(torch.arange(16000) * math.pi / 8)
    with torch.autocast("cpu", dtype):
        mixed = audio.log_mel(waves, 16000, 1024, 143, 80)
    assert mixed.equal(audio.log_mel(waves, 16000, 1024, 143, 80))


def test_spectrogram_crop():
    _, check = case("spectrogram_crop")
    x = torch.sin(0.9 * torch.arange(24.0)).view(1, 1, 4, 6)
    check("output", augment.crop_spectrograms(x, torch.tensor([[[1, 3], [-1, 7]]]))[0, 0])


@given(st.integers(0, 2**32))
def test_batched_spectrogram_crops_match_interpolate(seed):
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(rng.normal(size=(1, 1, 8, 14))).float()
    box = augment.draw_spectrogram_box(rng, (8, 14), [1.0, 1.5], [[0.6, 1.5], [0.6, 1.5]])
    (top, height), (left, width) = box
    cut = F.pad(x, (3, 4))[..., top : top + height, left + 3 : left + 3 + width]
    assert cut.shape[2:] == (height, width)
    plain = F.interpolate(cut, (8, 14), mode="bicubic", align_corners=True)
    fast = augment.crop_spectrograms(x, torch.from_numpy(box)[None])
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)
