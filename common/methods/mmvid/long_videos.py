"""Videos longer than the model's T frames, made window by window from frames that are kept.

A video is tokens [B, frames, n]. In a window [B, T, n], the frames yet to be drawn are PAD.
"""

from argparse import Namespace
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from common import flags, log
from common.cli import Parser, note_idle
from common.data.video import VIDEO_SUFFIXES
from common.errors import Unreadable, UserError, refuse_if
from common.methods.mmvid.footage import Footage, count_frames
from common.methods.mmvid.text import PAD

_Fill = Callable[[Tensor], Tensor]  # draws the PAD frames of a window, and keeps the others
_DEFAULT_REPEATS = {"long": 10, "interp": 2, "interp_real": 2}
_MODES = list(_DEFAULT_REPEATS)


def add_long_flags(parser: Parser) -> None:
    add = parser.group("long videos", kind="action", modes=["predict"])
    modes = "long extends a clip; interp and interp_real put new frames between its frames"
    add("--long_mode", None, modes, choices=_MODES)
    repeat = "rounds of sampling, the first clip included; by default 10 for long, or else 2"
    add("--t_repeat", None, repeat, type=flags.positive_int)
    overlap = "with long, the frames that a window keeps of the one before"
    add("--t_overlap", 1, overlap, type=flags.positive_int)
    source = "a video, GIF or folder of frames whose start serves as the first clip"
    add("--source_clip", None, source, type=flags.path)


def check_long_flags(args: Namespace) -> None:
    mode, frames = args.long_mode, args.num_targets
    if args.mode != "predict":
        return
    if not mode:
        refuse_if(args.source_clip, "--source_clip needs --long_mode")
        note_idle(args, "t_repeat t_overlap frame_step mask_predict_steps", "without --long_mode")
        return
    refuse_if(mode not in _MODES, f"--long_mode is one of {', '.join(_MODES)}, not {mode}")
    if not args.source_clip:
        note_idle(args, "frame_step", "without --source_clip")
    if mode == "long":
        refuse_if(args.t_overlap >= frames, f"--t_overlap must be below the {frames} --num_targets")
    else:
        refuse_if(args.ar, f"--long_mode {mode} does not apply to --ar, which sees no later frame")
        multiple = 4 if mode == "interp_real" else 2
        problem = f"--long_mode {mode} needs a model whose --num_targets is a multiple of"
        refuse_if(frames % multiple, f"{problem} {multiple}, not {frames}")
        note_idle(args, "t_overlap", f"with --long_mode {mode}")
    if mode == "interp_real":
        refuse_if(not args.source_clip, "--long_mode interp_real needs --source_clip")
        refuse_if(args.t_repeat == 1, "--long_mode interp_real needs a --t_repeat of 2 or more")


def announce_long_mode(args: Namespace) -> None:
    """Say which frames of --source_clip serve, and what the model's training did not cover."""
    if args.source_clip:
        read_source(args)  # a bad file fails before anything is written
        log.info(f"the first clip is frames {[*_source_frames(args)]} of {args.source_clip}")
    if args.ar:
        return
    most = args.num_targets // 2
    if not args.pc_prob:
        log.warn("--long_mode: the model had --pc_prob 0, so it never learned from whole frames")
    elif args.long_mode == "long" and args.t_overlap > most:
        log.warn(f"--t_overlap {args.t_overlap}: training revealed at most {most} whole frames")


def _source_frames(args: Namespace) -> range:
    return range(0, args.num_targets * args.frame_step, args.frame_step)


def read_source(args: Namespace) -> Tensor:
    """The first T frames of --source_clip, spaced and cropped as in training: [T, 3, S, S]."""
    path = Path(args.source_clip)
    refuse_if(not path.exists(), f"--source_clip: {path}: no such file or folder")
    is_video = path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES
    refuse_if(not is_video, f"--source_clip: {path} is no video file, GIF or folder of frames")
    frames = _source_frames(args)
    try:
        length = count_frames(path)
        if length > frames[-1]:
            return Footage([path], [length], args.image_size).read(0, frames)
    except Unreadable as error:
        raise UserError(f"--source_clip: {error}") from error
    remedy = ". Lower --frame_step." if length >= len(frames) else ""
    raise UserError(
        f"--source_clip: {path} has {length} frames, too few for {len(frames)} at a step of "
        f"{args.frame_step}{remedy}"
    )


def lengthen(clip: Tensor, fill: _Fill, args: Namespace) -> Tensor:
    """The video that --long_mode makes of a first clip [B, T, n]."""
    size = clip.shape[1]
    video = clip
    repeats = args.t_repeat or _DEFAULT_REPEATS[args.long_mode]
    for _ in range(repeats - 1):
        if args.long_mode == "long":
            video = _extend(video, fill, size, args.t_overlap)
        elif args.long_mode == "interp":
            video = _interpolate(video, fill, size)
        else:
            video = _interpolate(video, fill, size)[:, :-1]  # it ends with a real frame
    return video


def _extend(video: Tensor, fill: _Fill, size: int, overlap: int) -> Tensor:
    """L frames become L + T - overlap."""
    window = torch.full_like(video[:, :size], PAD)
    window[:, :overlap] = video[:, -overlap:]
    return torch.cat([video, fill(window)[:, overlap:]], 1)


def _interpolate(video: Tensor, fill: _Fill, size: int) -> Tensor:
    """L frames become 2L, with a new one after each. The windows overlap by half, and each gives
    only what lies before the next, so that a new frame has seen the kept frame that follows it."""
    kept = size // 2  # frames in a window
    last = video.shape[1] - kept  # the last window is aligned with the end
    starts = [*range(0, last, max(1, kept // 2)), last]
    pieces = []
    for start, end in pairwise([*starts, video.shape[1]]):
        window = torch.full_like(video[:, :size], PAD)
        window[:, ::2] = video[:, start : start + kept]
        pieces.append(fill(window)[:, : 2 * (end - start)])
    return torch.cat(pieces, 1)
