"""Making clips from a prefix: by mask-predict (arXiv:1904.09324), or token by token.

`model` is the script's. B clips have T frames of n tokens each, out of K codes.
"""

import math
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import flags
from common.cli import Parser

_PATIENCE = 5  # with --pnag_dynamic, a clip is done after this many passes without a better score


def add_sampling_flags(parser: Parser) -> None:
    add = parser.group("sampling", kind="free")
    add("--temperature", 1.0, "lower gives safer and less varied clips", type=flags.positive_float)
    add("--top_k", None, "draw from this many best codes; 1 is greedy", type=flags.positive_int)
    add("--mp_T", 20, "mask-predict passes", type=flags.positive_int)
    add("--mp_B", 1, "candidates in each pass, judged by REL and VID", type=flags.positive_int)
    add("--pnag_dynamic", False, "keep the best pass; stop after 5 worse ones", type=flags.boolean)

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
    if letter == "n":
        lengths = args.mp_T1n, args.mp_T2n, args.mp_T3n
        start, end, second, third = args.mp_N1n, args.mp_N2n, args.mp_N3n, args.mp_N4n
    else:
        lengths = args.mp_T1t, args.mp_T2t, args.mp_T3t
        start, end, second, third = args.mp_N1t, args.mp_N2t, args.mp_N3t, args.mp_N4t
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
) -> Tensor:
    """Draw all tokens [B, T * n]; then, pass by pass, mask less confident ones and draw them again.

    `history` gets the tokens and the mask [2, B, T * n] of each pass after the first.
    """
    batch_size = len(prefix)
    slots = model.target_slots
    beams = args.mp_B
    noises = pass_schedule(args, "t", passes)

    # The first pass sees only the prefix.
    embedded = model.embed_prefix(prefix)
    masked = prefix.new_ones(batch_size, slots, dtype=torch.bool)
    logits = model.fill(embedded, masked.long(), masked)
    tokens, confidence = draw_tokens(logits["msm"], noises[0], args, generator)  # each [B, T * n]

    best_tokens = tokens
    best_score = confidence.new_full([batch_size], -1)
    passes_since_best = prefix.new_zeros(batch_size)
    embedded = embedded.repeat_interleave(beams, 0)
    for count, noise in zip(remask_counts(slots, args, passes), noises[1:], strict=False):
        # Each beam keeps its own draw of the tokens. The top of log(p) + Gumbel noise is a draw
        # without replacement, in proportion to p.
        tokens = tokens.repeat_interleave(beams, 0)  # [B * beams, T * n]
        confidence = confidence.repeat_interleave(beams, 0)
        kept = (confidence + gumbel(confidence, generator)).topk(max(1, slots - count)).indices
        masked = torch.ones_like(tokens, dtype=torch.bool).scatter(1, kept, False)
        logits = model.fill(embedded, tokens, masked)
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


def autoregress(model: Any, prefix: Tensor, args: Namespace, generator: torch.Generator) -> Tensor:
    """Draw [B, T * n] token by token. A cache holds earlier slots, so a pass computes just one."""
    inputs = model.embed_prefix(prefix)  # [B, prefix slots, width]
    positions = model.target_pos_emb()  # [T * n, width]
    prefix_slots = inputs.shape[1]
    cache = model.transformer.new_cache(len(inputs), prefix_slots + len(positions), inputs.device)
    tokens = []
    for slots, position in enumerate(positions, prefix_slots):
        state = model.transformer(inputs, "causal", slice(-1, None), cache[..., :slots, :])
        token, _ = draw_tokens(model.logits(state, "msm"), 0, args, generator)  # [B, 1]
        tokens.append(token)
        inputs = model.image_emb(token) + position  # [B, 1, width]
    return torch.cat(tokens, 1)


def generate(model: Any, prefix: Tensor, args: Namespace, seed: int, passes: int = 0) -> Tensor:
    """One clip for each prefix: uint8 [B, T, 3, S, S]. With `passes` 0, --mp_T decides."""
    generator = torch.Generator(prefix.device).manual_seed(args.seed * 1_000_003 + seed)
    if hasattr(model, "fill"):  # the masked model
        tokens = mask_predict(model, prefix, passes or args.mp_T, args, generator)
    else:
        tokens = autoregress(model, prefix, args, generator)
    return model.vae.decode(tokens.unflatten(1, (args.num_targets, -1)))
