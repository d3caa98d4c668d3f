"""Making clips from a prefix: by mask-predict (arXiv:1904.09324), or token by token.

`model` is the script's. B clips have T frames of n tokens each, out of K codes.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import flags, log
from common.cli import Parser, note_idle
from common.data.video import VIDEO_SUFFIXES
from common.errors import Unreadable, UserError, refuse_if
from common.methods.mmvid.footage import Footage, count_frames
from common.methods.mmvid.text import EMPTY_PROMPT, PAD

_PATIENCE = 5  # with --pnag_dynamic, a clip is done after this many passes without a better score
# cuDNN's attention makes a new plan for each length, and in autoregression no length repeats.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_Fill = Callable[[Tensor], Tensor]  # draws the PAD frames of a window, and keeps the others
_DEFAULT_REPEATS = {"long": 10, "interp": 2, "interp_real": 2}
_MODES = list(_DEFAULT_REPEATS)


def add_sampling_flags(parser: Parser) -> None:
    add = parser.group("sampling", kind="free")
    add("--temperature", 1.0, "lower gives safer and less varied clips", type=flags.positive_float)
    add("--top_k", None, "draw from this many best codes; 1 is greedy", type=flags.positive_int)
    add("--mp_T", 20, "mask-predict passes", type=flags.positive_int)
    add("--mp_B", 1, "candidates in each pass, judged by REL and VID", type=flags.positive_int)
    add("--pnag_dynamic", False, "keep the best pass; stop after 5 worse ones", type=flags.boolean)
    weight = "above 1, follow the prompt more closely, at twice the cost; needs --caption_dropout"
    add("--guidance", 1.0, weight, type=flags.non_negative_float)

    # Two schedules of three phases: a straight line, and then two constant values.
    count, noise = flags.non_negative_int, flags.non_negative_float
    add("--mp_T1n", 10, "passes in phase 1 of masking again", type=count)
    add("--mp_T2n", 10, "passes in phase 2 of masking again", type=count)
    add("--mp_T3n", 30, "passes in phase 3 of masking again", type=count)
    add("--mp_N1n", 0.9, "share masked again at the start of phase 1", type=flags.share)
    add("--mp_N2n", 0.1, "share masked again at the end of phase 1", type=flags.share)
    add("--mp_N3n", 0.125, "share masked again in phase 2", type=flags.share)
    add("--mp_N4n", 0.0625, "share masked again in phase 3", type=flags.share)
    add("--mp_T1t", 10, "passes in phase 1 of the Gumbel noise", type=count)
    add("--mp_T2t", 5, "passes in phase 2 of the Gumbel noise", type=count)
    add("--mp_T3t", 35, "passes in phase 3 of the Gumbel noise", type=count)
    add("--mp_N1t", 0.0, "Gumbel noise at the start of phase 1", type=noise)
    add("--mp_N2t", 0.0, "Gumbel noise at the end of phase 1", type=noise)
    add("--mp_N3t", 0.0, "Gumbel noise in phase 2", type=noise)
    add("--mp_N4t", 0.0, "Gumbel noise in phase 3", type=noise)


def _embed_prefixes(model: Any, prefix: Tensor, args: Namespace) -> list[Tensor]:
    """The embedded prefix; with --guidance, also one with the same controls and no prompt."""
    if args.guidance == 1:
        return [model.embed_prefix(prefix)]
    if not args.caption_dropout:
        log.warn_once(
            "guidance", "--guidance needs a model that was trained with --caption_dropout"
        )
    empty = prefix.clone()
    empty[:, : model.text_slots] = prefix.new_tensor(model.text.row(EMPTY_PROMPT, model.text_slots))
    return [model.embed_prefix(prefix), model.embed_prefix(empty)]


def _guided(logits: list[Tensor], args: Namespace) -> Tensor:
    """Classifier-free guidance (arXiv:2207.12598), from the logits of each of those prefixes."""
    if len(logits) == 1:
        return logits[0]
    prompted, empty = (each.float() for each in logits)
    return empty + args.guidance * (prompted - empty)


def gumbel(like: Tensor, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(like.shape, generator=generator, device=like.device).clamp(min=1e-20)
    return -(-uniform.log()).log()


def draw_tokens(
    logits: Tensor, noise: float, args: Namespace, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A token for each row of logits, and the logarithm of its probability."""
    logits = logits.float() / args.temperature
    if args.top_k and args.top_k < logits.shape[-1]:
        kth_best = logits.topk(args.top_k).values[..., -1:]
        logits = logits.where(logits >= kth_best, -math.inf)
    if noise:
        logits = logits + noise * gumbel(logits, generator)
    tokens = (logits + gumbel(logits, generator)).argmax(-1)  # a draw from the softmax
    return tokens, logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def pass_schedule(args: Namespace, letter: str, passes: int) -> list[float]:
    """For each pass, the share to mask again (`letter` "n") or the noise ("t")."""
    lengths = [getattr(args, f"mp_T{phase}{letter}") for phase in "123"]
    start, end, second, third = (getattr(args, f"mp_N{place}{letter}") for place in "1234")
    values = np.linspace(start, end, lengths[0]).tolist()
    values += [second] * lengths[1] + [third] * lengths[2]
    last = values[-1] if values else third  # which serves all further passes
    return (values + [last] * passes)[:passes]


def remask_counts(slots: int, args: Namespace, passes: int) -> list[int]:
    """How many of `slots` tokens each pass after the first masks again: after phase 1, never 0."""
    shares = enumerate(pass_schedule(args, "n", passes))
    return [max(int(number >= args.mp_T1n), int(slots * share)) for number, share in shares]


def mask_predict(
    model: Any,
    prefix: Tensor,
    passes: int,
    args: Namespace,
    generator: torch.Generator,
    history: list[Tensor] | None = None,
    given: Tensor | None = None,
) -> Tensor:
    """Draw all tokens [B, T * n]; then, pass by pass, mask less confident ones and draw them again.

    `history` gets the tokens and the mask [2, B, T * n] of each pass after the first.
    `given` [B, T * n] holds tokens to keep, and PAD at the others, which are the same in all clips.
    """
    batch_size = len(prefix)
    given = prefix.new_full([batch_size, model.target_slots], PAD) if given is None else given
    is_free = given == PAD
    free_slots = int(is_free[0].sum())
    given_slots = model.target_slots - free_slots
    beams = args.mp_B
    noises = pass_schedule(args, "t", passes)

    def guided_logits(prefixes: list[Tensor], tokens: Tensor, masked: Tensor) -> dict[str, Tensor]:
        outputs = [model.fill(each, tokens, masked) for each in prefixes]
        return outputs[0] | {"msm": _guided([each["msm"] for each in outputs], args)}

    # The first pass sees only the prefix and the given tokens.
    prefixes = _embed_prefixes(model, prefix, args)
    logits = guided_logits(prefixes, given, is_free)
    tokens, confidence = draw_tokens(logits["msm"], noises[0], args, generator)  # each [B, T * n]
    tokens = tokens.where(is_free, given)
    confidence = confidence.where(is_free, math.inf)  # so that a given token is never masked

    best_tokens = tokens
    best_score = confidence.new_full([batch_size], -1)
    passes_since_best = prefix.new_zeros(batch_size)
    prefixes = [each.repeat_interleave(beams, 0) for each in prefixes]
    for count, noise in zip(remask_counts(free_slots, args, passes), noises[1:], strict=False):
        # Each beam keeps its own draw of the tokens. The top of log(p) + Gumbel noise is a draw
        # without replacement, in proportion to p.
        tokens = tokens.repeat_interleave(beams, 0)  # [B * beams, T * n]
        confidence = confidence.repeat_interleave(beams, 0)
        kept_slots = given_slots + max(1, free_slots - count)
        kept = (confidence + gumbel(confidence, generator)).topk(kept_slots).indices
        masked = torch.ones_like(tokens, dtype=torch.bool).scatter(1, kept, False)
        logits = guided_logits(prefixes, tokens, masked)
        drawn, drawn_confidence = draw_tokens(logits["msm"], noise, args, generator)

        # The beam with the best REL and VID score goes on.
        scores = confidence.new_zeros(batch_size * beams)
        for name in ("rel", "vid"):
            if name in model.terms:
                scores = scores + logits[name].float().sigmoid()
        score, beam = scores.view(batch_size, beams).max(1)
        chosen = beam + beams * torch.arange(batch_size, device=beam.device)
        tokens = drawn.where(masked, tokens)[chosen]  # [B, T * n]
        confidence = drawn_confidence.where(masked, confidence)[chosen]
        if history is not None:
            history.append(torch.stack([tokens, masked[chosen]]))

        if args.pnag_dynamic:
            better = (score > best_score) & (passes_since_best < _PATIENCE)
            best_tokens = tokens.where(better[:, None], best_tokens)
            best_score = score.where(better, best_score)
            passes_since_best = (passes_since_best + 1).masked_fill(better, 0)
            if passes_since_best.min() >= _PATIENCE:
                break
    return best_tokens if args.pnag_dynamic else tokens


def autoregress(
    model: Any,
    prefix: Tensor,
    args: Namespace,
    generator: torch.Generator,
    given: Tensor | None = None,
) -> Tensor:
    """Draw [B, T * n] token by token. A cache holds earlier slots, so a pass computes just one.

    `given` [B, T * n] starts with tokens to keep, and has PAD at the others.
    """
    prefixes = _embed_prefixes(model, prefix, args)
    inputs = torch.cat(prefixes)  # [B or 2 * B, prefix slots, width]
    positions = model.target_pos_emb()  # [T * n, width]
    prefix_slots = inputs.shape[1]
    cache = model.transformer.new_cache(len(inputs), prefix_slots + len(positions), inputs.device)
    tokens = []
    for place, position in enumerate(positions):
        so_far = cache[..., : prefix_slots + place, :]
        with sdpa_kernel(_NOT_CUDNN):
            state = model.transformer(inputs, "causal", slice(-1, None), so_far)
        logits = _guided(model.logits(state, "msm").split(len(prefix)), args)
        token, _ = draw_tokens(logits, 0, args, generator)  # [B, 1]
        if given is not None:
            token = token.where(given[:, place, None] == PAD, given[:, place, None])
        tokens.append(token)
        inputs = model.image_emb(token.repeat(len(prefixes), 1)) + position
    return torch.cat(tokens, 1)


def generate(model: Any, prefix: Tensor, args: Namespace, seed: int, passes: int = 0) -> Tensor:
    """One clip for each prefix: uint8 [B, T, 3, S, S], or with more frames for --long_mode.
    With `passes` 0, --mp_T decides."""
    generator = torch.Generator(prefix.device).manual_seed(args.seed * 1_000_003 + seed)

    def complete(window: Tensor) -> Tensor:
        given = window.flatten(1)
        if hasattr(model, "fill"):  # the masked model
            tokens = mask_predict(model, prefix, passes or args.mp_T, args, generator, given=given)
        else:
            tokens = autoregress(model, prefix, args, generator, given)
        return tokens.view_as(window)

    blank = prefix.new_full([len(prefix), args.num_targets, model.grid**2], PAD)  # [B, T, n]
    if args.long_mode and args.source_clip:
        clip = model.vae.encode(read_source(args).to(prefix.device)).expand_as(blank)
    else:
        clip = complete(blank)
    return model.vae.decode(lengthen(clip, complete, args) if args.long_mode else clip)


# ---------------------------------------------------------------------------------- long videos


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
    """The video that --long_mode makes of a first clip [B, T, n], window by window. In a window,
    the frames yet to be drawn are PAD."""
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
