"""The cost of a training step at the published size, and the gain from the key-value cache.

python -m tests.benchmarks.mmvid
"""

import time
from types import SimpleNamespace

import torch
from torch.utils.flop_counter import FlopCounterMode

import train_mmvid as mmvid
from common.methods.mmvid.sampling import autoregress, draw_tokens
from common.methods.mmvid.text import Tokenizer
from common.methods.mmvid.vqgan import VQGAN

PUBLISHED_GFLOP = 1527


def build(flags):
    """Random weights, the published VQGAN and as many ids as CLIP's vocabulary has."""
    args = mmvid.parse_args(["--preset", "paper", *flags.split()])
    text, vae = Tokenizer([]), VQGAN().requires_grad_(False)
    text.size = 49_408
    parts = SimpleNamespace(text=text, vae=vae, cvae=None, grid=args.image_size // vae.stride)
    kind = mmvid.CausalModel if args.ar else mmvid.MaskedModel
    return kind(args, parts, mmvid.new_blocks(args)), args


def published_batch(device, cached=True):
    """Four clips as the loader gives them, one for each of VID's equally likely corruptions."""
    with torch.device(device):
        pixels = torch.zeros(4, 8, 3, 128, 128, dtype=torch.uint8)
        return {
            "text": torch.zeros(4, 50, dtype=torch.long),
            "target": torch.zeros(4, 8, 64, dtype=torch.long) if cached else pixels,
            "masked": torch.ones(4, 512, dtype=torch.bool),
            "informative": torch.ones(4, dtype=torch.bool),
            "corruption": ["swap", "shuffle", "colour", "affine"],
            "order": torch.zeros(4, 8, dtype=torch.long),
            "donor": torch.zeros(4, 2, dtype=torch.long),
            "altered": pixels[:, 0],
        }


def step_gflop(model, batch, args):
    """For one clip: the encoding, the three passes, the losses and the backward pass."""
    with FlopCounterMode(display=False) as counter:
        x = mmvid.prepare(batch, model, training=True)
        loss, _ = mmvid.training_loss(mmvid.loss_terms(model(x), x, model, True), args)
        loss.backward()
    return counter.get_total_flops() / len(batch["text"]) / 1e9


def without_cache(model, prefix, args, generator):
    """The plain sampler: the whole sequence again for every token."""
    x, tokens = model.embed_prefix(prefix), []
    for position in model.target_pos_emb():
        state = model.transformer(x, "causal")[:, -1:]
        tokens.append(draw_tokens(model.logits(state, "msm"), 0, args, generator)[0])
        x = torch.cat([x, model.image_emb(tokens[-1]) + position], 1)
    return torch.cat(tokens, 1)


def main():
    with torch.device("meta"):
        model, args = build("")
    for name, cached in (("cached tokens", True), ("no token cache", False)):
        cost = step_gflop(model, published_batch("meta", cached), args)
        print(
            f"training step, {name}: {cost:,.0f} GFLOP a clip; "
            f"the published code takes {PUBLISHED_GFLOP / cost:.2f}x as many"
        )

    torch.manual_seed(0)
    model, args = build("--ar --depth 2 --num_targets 2 --top_k 1")
    prefix, seconds, tokens = torch.randint(49_408, (1, 50)), [], []
    for sampler in (autoregress, without_cache):
        start = time.process_time()
        with torch.no_grad():
            tokens.append(sampler(model, prefix, args, torch.Generator()))
        seconds.append(time.process_time() - start)
    assert torch.equal(*tokens), "the cache changed the greedy tokens"
    print(
        f"--ar, {model.target_slots} tokens through 2 blocks of the published width: "
        f"{seconds[0]:.2f} s of CPU with the cache, {seconds[1]:.2f} s without, "
        f"{seconds[1] / seconds[0]:.1f}x; the same greedy tokens"
    )


if __name__ == "__main__":
    main()
