"""Log-mel spectrograms and their random crops, for whole batches on any device."""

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


def draw_spectrogram_box(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    canvas_scale: list[float],
    scales: list[list[float]],
) -> np.ndarray:
    """A random box on a zero canvas that has the spectrogram at its centre.

    The result is [[top, height], [left, width]], counted from the spectrogram's own corner.
    """
    box = []
    for size, stretch, (low, high) in zip(shape, canvas_scale, scales, strict=True):
        canvas = int(size * stretch)
        length = min(max(int(size * rng.uniform(low, high)), 1), canvas)
        box.append([rng.integers(canvas - length + 1) - (canvas - size) // 2, length])
    return np.array(box)


def crop_spectrograms(spectrograms: Tensor, boxes: Tensor) -> Tensor:
    """Cut each [1, mel, time] spectrogram to its own box, and resize that to [mel, time]."""
    rows = _bicubic_weights(boxes[:, 0], spectrograms.shape[2])
    columns = _bicubic_weights(boxes[:, 1], spectrograms.shape[3])
    return rows[:, None] @ spectrograms @ columns.mT[:, None]


def _bicubic_weights(spans: Tensor, size: int) -> Tensor:
    """PyTorch's bicubic resize (align_corners=True) of each span, as matrices [B, size, size]."""
    first, last = spans[:, 0, None, None], spans[:, 1, None, None] - 1
    position = torch.linspace(0, 1, size, device=spans.device)[:, None] * last
    taps = position.floor() + torch.arange(-1, 3, device=spans.device)
    d = (position - taps).abs()
    weights = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    source = first + torch.minimum(F.relu(taps.long()), last)
    on_canvas = (source < 0) | (source >= size)
    matrices = weights.new_zeros(len(spans), size, size)
    return matrices.scatter_add(2, source.clamp(0, size - 1), weights.masked_fill(on_canvas, 0))
