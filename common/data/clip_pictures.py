"""Clips to look at: rows of animations for a report, and GIF and MP4 files."""

import contextlib
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import distributed
from common.data import video
from common.data.files import write_atomically
from common.data.images import to_image
from common.errors import Unreadable
from common.loader import Batch, Dataset


def spread_samples(dataset: Dataset, count: int) -> Batch:
    """Up to `count` evenly spaced samples, on the device and always the same, for a report."""
    samples = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, count).astype(int)).tolist():
        with contextlib.suppress(Unreadable):  # the loader has named it
            samples.append(dataset.load(index, np.random.default_rng(index)))
    batch = torch.utils.data.default_collate(samples) if samples else {}
    return {k: v.to(distributed.device()) if isinstance(v, Tensor) else v for k, v in batch.items()}


def side_by_side(clips: Tensor) -> list[Image.Image]:
    """uint8 [clips, T, 3, S, S] -> T images, with white gaps, and large enough to be seen."""
    zoom = math.ceil(96 / clips.shape[-1])
    clips = clips.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2)
    row = torch.cat(list(torch.nn.functional.pad(clips, (0, 4), value=255)), -1)
    return [to_image(frame) for frame in row[..., :-4]]


def tinted(frames: Tensor, cells: Tensor) -> Tensor:
    """uint8 [..., 3, S, S], turned red in the grid's cells [..., n] that are not 0."""
    grid = round(cells.shape[-1] ** 0.5)
    zoom = frames.shape[-1] // grid
    where = (
        cells.unflatten(-1, (grid, grid)).repeat_interleave(zoom, -1).repeat_interleave(zoom, -2)
    )
    red = torch.where(where != 0, frames[..., 0, :, :] // 2 + 128, frames[..., 0, :, :])
    return torch.cat([red[..., None, :, :], frames[..., 1:, :, :]], -3)


def write_clip(stem: Path, clip: Tensor, fps: float) -> None:
    """uint8 [T, 3, S, S] as STEM.gif and STEM.mp4."""
    first, *rest = images = [to_image(frame) for frame in clip]
    with write_atomically(f"{stem}.gif") as file:
        first.save(file, "gif", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    video.write_video(f"{stem}.mp4", map(np.asarray, images), fps)
