"""The captioned demo sets, of tinted digits that move, and a judge of what a clip shows."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.data.demo import DIGIT_NAMES, digits

_DIGIT_SIDE = 16
_DARK = 0.2  # the judge takes pixels below this for background
_COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
_TINTS = np.clip(list(_COLOURS.values()), 0.15, 1)  # no channel of a digit is quite dark
_DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def write_set(folder: Path, on_grid: bool, counts: tuple[int, int] = (2048, 256)) -> None:
    """train/ and val/, which share neither a handwritten image nor a caption.

    A digit moves 4 px a frame, from anywhere in a 32 px frame. `on_grid`, it crosses a 40 px frame
    by a token's 8 px a frame, always 8 px from the top or left.
    """
    side, speed = (40, 8) if on_grid else (32, 4)
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        glyphs, classes = digits(split)
        (folder / split / "txt").mkdir(parents=True)
        for number in range(count):
            while True:  # a fifth of the captions are kept for validation
                glyph, colour, direction = rng.integers([len(glyphs), 4, 4])
                if ((colour + classes[glyph] + direction) % 5 == 0) == (split == "val"):
                    break
            name, word = list(_COLOURS)[colour], list(_DIRECTIONS)[direction]
            step = np.array(_DIRECTIONS[word])
            if on_grid:
                start = np.select([step > 0, step < 0], [0, 24], default=8)
            else:
                start = rng.integers(np.maximum(0, -12 * step), 17 - np.maximum(0, 12 * step))
            caption = f"a {name} {DIGIT_NAMES[classes[glyph]]} moves {word}\n"
            (folder / split / "txt" / f"{number}.txt").write_text(caption)
            tinted = (_ink(glyphs[glyph])[..., None] * _TINTS[colour]).round()
            frames = folder / split / "video" / str(number)
            frames.mkdir(parents=True)
            for time in range(4):
                x, y = start + time * speed * step  # the digit's top left corner
                canvas = np.zeros((side, side, 3), np.uint8)
                canvas[y : y + _DIGIT_SIDE, x : x + _DIGIT_SIDE] = tinted
                Image.fromarray(canvas).save(frames / f"{time}.png")


def _ink(glyph: Image.Image) -> np.ndarray:
    return np.asarray(glyph.resize((_DIGIT_SIDE, _DIGIT_SIDE), Image.Resampling.BILINEAR))


def _centres(weights: Tensor) -> Tensor:
    """[..., S, S] -> the centres of mass [..., 2], as x and y. A dark frame's is NaN."""
    profiles = torch.stack([weights.sum(-2), weights.sum(-1)], -2)  # [..., 2, S]
    return (profiles * torch.arange(weights.shape[-1])).sum(-1) / profiles.sum(-1)


def judge(clips: Tensor) -> Tensor:
    """uint8 [B, T, 3, S, S] -> [B, 2]: places in _COLOURS and _DIRECTIONS, or -1 for no motion.

    The colour is the tint nearest to the bright pixels' mean. The direction is the main axis along
    which their centre moves from the first frame to the last, by an eighth of the side or more.
    """
    pixels = clips.cpu() / 255
    weights = (pixels.amax(2) - _DARK).clamp(min=0)  # [B, T, S, S]

    tints = torch.from_numpy(_TINTS).float()
    mean = (pixels * weights[:, :, None]).sum((1, 3, 4))  # [B, 3]
    colour = (mean @ (tints / tints.norm(dim=1, keepdim=True)).T).argmax(1)
    colour = colour.where(mean.any(1), -1)

    centres = _centres(weights)  # [B, T, 2]
    movement = centres[:, -1] - centres[:, 0]  # [B, 2]
    directions = torch.tensor(list(_DIRECTIONS.values())).float()  # [4, 2]
    distance, direction = (movement @ directions.T).max(1)
    direction = direction.where(distance >= clips.shape[-1] / 8, -1)
    return torch.stack([colour, direction], 1)


def _cut_out(brightness: Tensor) -> Tensor:
    """[N, S, S] from 0 to 1 -> [N, 16 * 16]: the pixels around each centre of mass."""
    centres = _centres((brightness - _DARK).clamp(min=0)).nan_to_num()  # [N, 2]
    offsets = torch.arange(_DIGIT_SIDE) - (_DIGIT_SIDE - 1) / 2
    window = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), -1)  # [16, 16, 2]
    places = centres[:, None, None] + window  # [N, 16, 16, 2], in pixels
    places = 2 * places / (brightness.shape[-1] - 1) - 1  # from -1 to 1
    return F.grid_sample(brightness[:, None], places, align_corners=True).flatten(1)


@functools.cache
def _classifier() -> Any:
    """A support vector machine that has seen the training digits, and nothing of the models."""
    from sklearn.svm import SVC

    glyphs, classes = digits("train")
    brightness = torch.from_numpy(np.stack([_ink(glyph) for glyph in glyphs])) / 255
    return SVC(C=10).fit(_cut_out(brightness).numpy(), classes)


def _read_digits(clips: Tensor, side: int) -> Tensor:
    """uint8 [B, T, 3, S, S] -> each frame's digit [B, T], or -1 if it is dark. `side` is the S at
    which a digit has 16 px."""
    brightness = clips.cpu().amax(2).flatten(0, 1) / 255  # [B * T, S, S]
    brightness = F.interpolate(brightness[:, None], side, mode="bilinear", antialias=True)[:, 0]
    found = torch.from_numpy(_classifier().predict(_cut_out(brightness).numpy()))
    return found.where(brightness.amax((1, 2)) > _DARK, -1).view(clips.shape[:2])


def scores(
    generated: Tensor, reconstructed: Tensor, real: Tensor, captions: list[str], args: Namespace
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each clip and score, a value and whether it counts. A digit's accuracy is the share of
    the frames that show the caption's."""
    truth = judge(real)  # [B, 2]; it is what the caption says
    agrees, known = judge(generated) == truth, truth >= 0
    found = {"colour_acc": (agrees[:, 0], known[:, 0])}
    found["direction_acc"] = agrees[:, 1], known[:, 1]
    if args.video_only:
        return found
    asked = torch.tensor([DIGIT_NAMES.index(caption.split()[2]) for caption in captions])[:, None]
    side = 40 if args.preset == "demo" else 32
    drawn = _read_digits(generated, side)  # [B, T]
    hits = {"digit_acc": drawn == asked}
    hits["digit_acc_reconstructed"] = _read_digits(reconstructed, side) == asked
    hits["digit_acc_real"] = _read_digits(real, side) == asked
    hits["same_digit"] = ((drawn == drawn[:, :1]) & (drawn >= 0)).all(1, keepdim=True)
    return found | {name: (hit, torch.ones_like(hit)) for name, hit in hits.items()}
