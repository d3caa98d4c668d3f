"""Control images: where they come from, and how they are tinted and partly hidden."""

import math
import re
from argparse import Namespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import flags
from common.cli import Parser, note_idle
from common.errors import UserError, refuse_if
from common.methods.mmvid.footage import Crop, random_crop

MAIN = ""  # in place of a folder of controls: the videos themselves
_VC_MODES = ["face_8x8", "face2_8x8", "face3_8x8", "mask_8x8", "mask2_8x8", "shape_4x4"]
_NEED_CONTROLS = ["cvae_path", "vc_mode", "rand_visual", "insert_sep", "use_separate_visual_emb"]
_ATTR_MODES: dict[str, dict[str, Any]] = {  # the published face recipes, as flags
    "object": {},
    "text": {},
    "mask+text_dropout": {"controls": ["mask"], "caption_dropout": 0.1},
    "draw+text_dropout": {"controls": ["draw/style1"], "caption_dropout": 0.1},
    "image+text_dropout": {"controls": ["either:frame"], "caption_dropout": 0.1},
    "image+mask2": {"controls": ["sibling:frame", "mask"], "video_only": True},
    "draw+mask2": {"controls": ["sibling:draw/style1", "mask"], "video_only": True},
    "image+video33": {"controls": ["frame", "clip:0", "clip:3", "clip:6"], "video_only": True},
}


def add_control_flags(parser: Parser) -> None:
    add = parser.group("control images")
    add("--controls", [], "a source for each control image: frame, clip:N or a folder", nargs="*")
    add("--visual", False, "short for --controls frame", type=flags.boolean)
    add("--num_visuals", None, "control images that --visual gives", type=flags.non_negative_int)
    add("--attr_mode", "object", "a published choice of controls", choices=_ATTR_MODES)
    add("--insert_sep", False, "put a [SEP] token after each control image", type=flags.boolean)
    add("--use_separate_visual_emb", False, "give controls their own embedding", type=flags.boolean)
    add("--rand_visual", False, "hide a random box; in sampling, the bottom", type=flags.boolean)
    add("--vc_mode", None, "keep only a fixed part of each control image", choices=_VC_MODES)
    parts = ["eyes_nose", "mouth"]
    add("--face_mode", None, "the part that face_8x8 keeps; by default either", choices=parts)
    add = parser.group("control images", modes=["train"])
    add("--dropout_vc", 0.1, "chance that a sample's controls are all hidden", type=flags.share)
    add("--fullvc", False, "switch --dropout_vc off, and require controls", type=flags.boolean)
    add("--visual_aug_mode", None, "tint all controls but the first", choices=["motion_color"])
    add("--cvae_path", None, "a second VQGAN, for the control images alone", type=flags.path)


def resolve_control_flags(args: Namespace) -> None:
    """Spell out the shorthands, so that `args.controls` alone lists the control images."""
    if "attr_mode" in args.given:
        implied = _ATTR_MODES[args.attr_mode].keys() - args.given
        if args.mode in ("predict", "export"):
            implied.discard("video_only")  # ours store it, and published weights need their prompt
        for name in implied:
            setattr(args, name, _ATTR_MODES[args.attr_mode][name])
    if args.visual and not args.controls:
        args.controls = ["frame"] * (1 if args.num_visuals is None else args.num_visuals)
    stated = args.num_visuals if "num_visuals" in args.given else None
    if args.controls and stated not in (None, len(args.controls)):
        raise UserError(f"--num_visuals {args.num_visuals}, but the controls are {args.controls}")
    if args.num_visuals and not args.controls:
        note_idle(args, "num_visuals", "without --visual")
    for name in _NEED_CONTROLS:
        if getattr(args, name) and not args.controls:
            raise UserError(f"--{name} needs --controls or --visual")
    if args.visual_aug_mode and len(args.controls) < 2:
        raise UserError("--visual_aug_mode needs two or more --controls")
    refuse_if(args.face_mode and args.vc_mode != "face_8x8", "--face_mode needs --vc_mode face_8x8")
    for position in (Control(source).position for source in args.controls):
        if position is not None and position >= args.frame_num:
            raise UserError(f"--controls clip:{position} needs a --frame_num above {position}")
    args.use_separate_visual_emb |= bool(args.cvae_path) and not args.ar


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


def read_controls(
    samples: Any, index: int, frames: range, crop: Crop, rng: np.random.Generator
) -> Tensor:
    """The controls for a clip of the script's `samples`: uint8 [V, 3, S, S], or cached [V, n]."""
    videos = samples.videos
    images = []
    for control in samples.controls:
        source = samples.sources[control.folder]
        if control.position is not None:  # a frame of the clip itself, with the clip's crop
            images.append(source.read(index, [frames[control.position]], crop))
        else:
            owner = videos.sibling(index, rng) if rng.random() < control.sibling_chance else index
            length = videos.footage[control.folder].lengths[owner]
            frame = int(rng.integers(1 if samples.args.deterministic else length))
            images.append(source.read(owner, [frame], random_crop(samples.least_share, rng)))
    return torch.cat(images)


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


def check_vc_mode(vc_mode: str | None, grid: int) -> None:
    if vc_mode and not vc_mode.endswith(f"_{grid}x{grid}"):
        raise UserError(f"--vc_mode {vc_mode}: a frame has {grid} x {grid} tokens here")


def visible_cells(grid: int, args: Namespace, rng: np.random.Generator, training: bool) -> Tensor:
    """The cells [V * n] of the control images that the model gets to see."""
    check_vc_mode(args.vc_mode, grid)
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
