"""The demo: videos in which a handwritten digit drifts while its tones sound."""

from pathlib import Path

import numpy as np
from PIL import Image

from common.data.demo import DIGIT_NAMES, digits
from common.data.video import write_video

_RATE = 8000


def write_sounding_digits(folder: Path) -> None:
    """train/<digit>/ and val/<digit>/: MP4 files of one second, 32 x 32 at 4 frames a second."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 256), ("val", 64)):
        glyphs, classes = digits(split)
        for number in range(count):
            glyph = glyphs[number].resize((28, 28), Image.Resampling.BICUBIC)
            frames = []
            first, last = rng.integers(1, 4, (2, 2))
            corners = np.linspace(first, last, 4).round().astype(int)  # (x, y) in each frame
            for x, y in corners.tolist():
                frame = Image.new("RGB", (32, 32))
                frame.paste(glyph, (x, y))
                frames.append(np.asarray(frame))
            path = folder / split / DIGIT_NAMES[classes[number]] / f"{number}.mp4"
            sound = _tones(classes[number], rng)
            write_video(path, frames, 4, sound, _RATE, sound_codec="flac")  # twice as fast as AAC


def _tones(digit: int, rng: np.random.Generator) -> np.ndarray:
    """Two tones that stand for the digit, a little out of tune, at any loudness, over a hiss."""
    time = np.arange(_RATE) / _RATE
    pitches = np.array([300 + 200 * (digit % 5), 1600 + 200 * (3 * digit % 10)])
    pitches = pitches * rng.uniform(0.98, 1.02, 2)
    tones = np.sin(2 * np.pi * pitches[:, None] * time).mean(0)
    envelope = np.exp(-(((time - rng.uniform(0.4, 0.6)) / rng.uniform(0.15, 0.3)) ** 4))
    return rng.uniform(0.2, 0.6) * envelope * tones + rng.normal(0, 0.003, _RATE)
