"""Log-mel spectrograms, for whole batches on any device."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.precision import full_precision

LOG_MEL_MEAN, LOG_MEL_STD = -5.3688107, 4.410007  # over Kinetics-400


@functools.cache
def _mel_filters(rate: int, n_fft: int, n_mels: int, device: torch.device | None = None) -> Tensor:
    """Triangles of unit area on Slaney's scale, up to half the rate: [n_mels, n_fft // 2 + 1]."""
    per_log = 27 / math.log(6.4)  # the scale is linear up to 1000 Hz, which is 15 mel
    top = 15 + per_log * math.log(rate / 2000) if rate > 2000 else 3 * rate / 400
    mels = np.linspace(0, top, n_mels + 2)[:, None]
    edges = np.where(mels < 15, 200 * mels / 3, 1000 * np.exp((mels - 15) / per_log))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.fft.rfftfreq(n_fft, 1 / rate)
    triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(0)
    return torch.tensor(triangles * 2 / (high - low), dtype=torch.float32, device=device)


def log_mel(waves: Tensor, rate: int, n_fft: int, hop: int, n_mels: int) -> Tensor:
    """[B, samples] -> normalised [B, 1, n_mels, 1 + samples // hop], lowest band first."""
    window = torch.hann_window(n_fft, device=waves.device)
    spectrum = torch.stft(waves, n_fft, hop, window=window, return_complex=True)
    squares = torch.view_as_real(spectrum.mT).square()  # [B, time, bins, 2], the order in memory
    power = squares[..., 0] + squares[..., 1]
    with full_precision(waves.device):  # loud bands would overflow float16, and quiet ones vanish
        mel = F.linear(power, _mel_filters(rate, n_fft, n_mels, waves.device)).mT  # [B, mel, time]
    return ((mel + 2**-23).log()[:, None] - LOG_MEL_MEAN) / LOG_MEL_STD
