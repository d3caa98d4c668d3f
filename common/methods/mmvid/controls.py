"""Control images: where they come from, and how they are tinted and partly hidden."""

import math
import re
from argparse import Namespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError

MAIN = ""  # in place of a folder of controls: the videos themselves
VC_MODES = ["face_8x8", "face2_8x8", "face3_8x8", "mask_8x8", "mask2_8x8", "shape_4x4"]


class Control:
    """`clip:N` is the clip's own frame N. `frame` or FOLDER is any frame of the video or of
    FOLDER/KEY; after `sibling:` it comes from a related video, and after `either:` half the time.
    """

    def __init__(self, source: str) -> None:
        match = re.fullmatch(r"clip:(\d+)|(?:(sibling|either):)?([^:]+)", source)
        if not match:
            raise UserError(f"--controls: expected frame, clip:N or a sub-folder, not {source!r}")
        self.position = int(match[1]) if match[1] else None
        self.sibling_chance = {"sibling": 1.0, "either": 0.5, None: 0.0}[match[2]]
        self.folder = MAIN if match[3] in (None, "frame") else match[3]


def random_cells(grid: int, low: float, high: float, rng: np.random.Generator) -> np.ndarray:
    """True inside a box of `low` to `high` of the grid's area. Ten failed tries give no box."""
    box = np.zeros((grid, grid), bool)
    for _ in range(10):
        area = grid**2 * rng.uniform(low, high)
        ratio = 2 ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if height < grid and width < grid:
            top, left = rng.integers(grid - height + 1), rng.integers(grid - width + 1)
            box[top : top + height, left : left + width] = True
            break
    return box


def visible_cells(grid: int, args: Namespace, rng: np.random.Generator, training: bool) -> Tensor:
    """The cells [V * n] of the control images that the model gets to see."""
    visible = np.ones((len(args.controls), grid, grid), bool)
    if training and not args.fullvc and rng.random() < args.dropout_vc:
        visible[:] = False
    if args.rand_visual and args.ar:
        visible &= ~random_cells(grid, 0.4, 0.8, rng)
    elif args.rand_visual and not training:
        visible[:, grid // 2 :] = False
    elif args.rand_visual and rng.random() < 0.95:
        visible &= ~random_cells(grid, 0.55, 0.85, rng)

    kept = np.zeros_like(visible) if args.vc_mode else visible
    if args.vc_mode == "face_8x8":
        mouth = args.face_mode == "mouth" if args.face_mode else rng.random() < 0.5
        kept[np.s_[:, 5:7, 2:6] if mouth else np.s_[:, 2:5, 1:7]] = True
    elif args.vc_mode in ("face2_8x8", "face3_8x8"):
        kept[0] = kept[1:, 2:6, 2:6] = True
    elif args.vc_mode in ("mask_8x8", "mask2_8x8"):
        margin = rng.choice([0, 0, 2, 1]) if training else 1
        kept[:, margin : 8 - margin, margin : 8 - margin] = True
    elif args.vc_mode == "shape_4x4":
        kept[:] = True
        kept[:, 1:3, 1:3] = False
    return torch.from_numpy(visible & kept).flatten()


def shift_colour(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Add one amount to all channels of uint8 [..., 3, S, S], or to a single one."""
    channels = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 1]][rng.integers(4)])
    shift = 255 * rng.uniform(-0.5, 0.5) * channels[:, None, None]
    return (pixels + shift).clamp(0, 255).round().byte()


def warp(frame: Tensor, angle: float, x: float, y: float, scale: float) -> Tensor:
    """Rotate, shift and zoom [C, H, W], mirroring it at the edges."""
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    matrix = torch.tensor([[[cos, -sin, x], [sin, cos, y]]], dtype=torch.float32)
    places = F.affine_grid(matrix, [1, *frame.shape], align_corners=False)
    return F.grid_sample(frame[None].float(), places, "bilinear", "reflection", False)[0]


def random_warp(frame: Tensor, rng: np.random.Generator) -> Tensor:
    """uint8 [3, S, S], slightly rotated, shifted and zoomed."""
    angle = math.radians(rng.uniform(-30, 30))
    x, y = rng.uniform(-0.1, 0.1, 2)
    scale = rng.uniform(0.9, 1.1)
    return warp(frame, angle, x, y, scale).round().byte()
