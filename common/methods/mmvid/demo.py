"""The captioned demo set, of tinted digits that move, and a judge of their colour and direction."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.data.demo import DIGIT_NAMES, digits

_COLOURS = {
    "red": (1, 0.15, 0.15),
    "green": (0.15, 1, 0.15),
    "blue": (0.15, 0.15, 1),
    "yellow": (1, 1, 0.15),
}
_DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def write_moving_digits(folder: Path, counts: tuple[int, int] = (2048, 256)) -> None:
    """train/ and val/, in which a 16 px digit moves 4 px a frame over four 32 px frames.

    The two share neither a handwritten image nor a caption.
    """
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        glyphs, classes = digits(split)
        (folder / split / "txt").mkdir(parents=True)
        for number in range(count):
            while True:  # a fifth of the captions are kept for validation
                glyph, colour, direction = rng.integers([len(glyphs), 4, 4])
                if ((colour + classes[glyph] + direction) % 5 == 0) == (split == "val"):
                    break
            name, tint = list(_COLOURS.items())[colour]
            word, step = list(_DIRECTIONS.items())[direction]
            caption = f"a {name} {DIGIT_NAMES[classes[glyph]]} moves {word}\n"
            (folder / split / "txt" / f"{number}.txt").write_text(caption)
            ink = np.asarray(glyphs[glyph].resize((16, 16), Image.Resampling.BILINEAR))
            travel = 12 * np.array(step)
            start = rng.integers(np.maximum(0, -travel), 17 - np.maximum(0, travel))
            frames = folder / split / "video" / str(number)
            frames.mkdir(parents=True)
            for time in range(4):
                x, y = start + time * travel // 3
                canvas = np.zeros((32, 32, 3), np.uint8)
                canvas[y : y + 16, x : x + 16] = (ink[..., None] * tint).round()
                Image.fromarray(canvas).save(frames / f"{time}.png")


def judge(clips: Tensor) -> Tensor:
    """uint8 [B, T, 3, S, S] -> [B, 2]: places in _COLOURS and _DIRECTIONS, or -1 for no motion.

    The colour is the tint nearest to the bright pixels' mean. The direction is the main axis along
    which their centre moves from the first frame to the last, by an eighth of the side or more.
    """
    pixels = clips.cpu() / 255
    side = clips.shape[-1]
    weights = (pixels.amax(2) - 0.2).clamp(min=0)  # [B, T, S, S]

    tints = torch.tensor(list(_COLOURS.values()))
    mean = (pixels * weights[:, :, None]).sum((1, 3, 4))  # [B, 3]
    colour = (mean @ (tints / tints.norm(dim=1, keepdim=True)).T).argmax(1)
    colour = colour.where(mean.any(1), -1)

    profiles = torch.stack([weights.sum(2), weights.sum(3)], 2)  # [B, T, 2, S]: along x and y
    centres = (profiles * torch.arange(side)).sum(-1) / profiles.sum(-1)  # NaN in a dark frame
    movement = centres[:, -1] - centres[:, 0]  # [B, 2]
    directions = torch.tensor(list(_DIRECTIONS.values())).float()  # [4, 2]
    distance, direction = (movement @ directions.T).max(1)
    direction = direction.where(distance >= side / 8, -1)
    return torch.stack([colour, direction], 1)


def judge_samples(generated: Tensor, real: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Whether each generated clip agrees with the real one, and whether that could be judged."""
    truth = judge(real).to(generated.device)  # [B, 2]; it is what the caption says
    agrees = judge(generated).to(generated.device) == truth
    known = truth >= 0
    return {"colour_acc": (agrees[:, 0], known[:, 0]), "direction_acc": (agrees[:, 1], known[:, 1])}
