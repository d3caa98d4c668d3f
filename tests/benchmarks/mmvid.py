"""The cost of a training step at the published size, the gain from the key-value cache, and the
time to learn a vocabulary from Chinese captions.

python -m tests.benchmarks.mmvid
python -m tests.benchmarks.mmvid --full   # five minutes more: the plain learner at the large size
"""

import argparse
import heapq
import random
import time
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch
from torch.utils.flop_counter import FlopCounterMode

import train_mmvid as mmvid
from common.methods.mmvid.text import PAD, Tokenizer, _pieces, _spell, learn_merges
from common.methods.mmvid.vqgan import VQGAN

PUBLISHED_GFLOP = 1527


def build(flags):
    """Random weights, the published VQGAN and as many ids as CLIP's vocabulary has."""
    args = mmvid.parse_args(["--preset", "paper", *flags.split()])
    text, vae = Tokenizer([]), VQGAN(args).requires_grad_(False)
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


def with_cache(model, prefix, args, generator):
    blank = prefix.new_full([len(prefix), model.target_slots], PAD)
    return mmvid.autoregress(model, prefix, blank, args, generator)


def without_cache(model, prefix, args, generator):
    """The plain sampler: the whole sequence again for every token."""
    x, tokens = model.embed_prefix(prefix), []
    for position in model.target_pos_emb():
        state = model.transformer(x, "causal")[:, -1:]
        tokens.append(mmvid.draw_tokens(model.logits(state, "msm"), 0, args, generator)[0])
        x = torch.cat([x, model.image_emb(tokens[-1]) + position], 1)
    return torch.cat(tokens, 1)


def chinese_captions(count, seed=0):
    """Sentences of 6 to 12 words without spaces. Characters and words follow Zipf's law."""
    rng = random.Random(seed)
    characters = [chr(code) for code in rng.sample(range(0x4E00, 0x9FA6), 3000)]
    odds = list(accumulate(1 / rank for rank in range(1, 3001)))
    words = ["".join(rng.choices(characters, cum_weights=odds, k=rng.randint(1, 3))) for _ in odds]
    lengths = [rng.randint(6, 12) for _ in range(count)]
    return ["".join(rng.choices(words, cum_weights=odds, k=length)) for length in lengths]


def fused(word, pair):
    tokens = []
    for token in word:
        if tokens and (tokens[-1], token) == pair:
            tokens[-1] += token
        else:
            tokens.append(token)
    return tokens


def merges_by_whole_pieces(texts, limit):
    """The plain learner: a merge counts again every piece that has ever held its pair."""
    frequency = Counter(piece for text in texts for piece in _pieces(text))
    words = {piece: _spell(piece) for piece in frequency}
    counts, holders, queue, merges = Counter(), defaultdict(set), [], []

    def tally(pieces, sign):
        changed = set()
        for piece in pieces:
            for pair in pairwise(words[piece]):
                counts[pair] += sign * frequency[piece]
                holders[pair].add(piece)
                changed.add(pair)
        for pair in changed:
            heapq.heappush(queue, (-counts[pair], pair))

    tally(words, 1)
    while queue and len(merges) < limit:
        count, pair = heapq.heappop(queue)
        if count and -count == counts[pair]:
            merges.append(" ".join(pair))
            pieces = list(holders[pair])
            tally(pieces, -1)
            words.update({piece: fused(words[piece], pair) for piece in pieces})
            tally(pieces, 1)
    return merges


def timed_merges(learner, captions):
    start = time.process_time()
    merges = learner(captions, 8000)
    return merges, time.process_time() - start


def time_merges(full):
    for count in (2000, 20_000):
        captions = chinese_captions(count)
        merges, seconds = timed_merges(learn_merges, captions)
        line = f"8,000 merges from {count:,} Chinese captions: {seconds:.1f} s of CPU"
        if full or count == 2000:
            plain_merges, plain = timed_merges(merges_by_whole_pieces, captions)
            assert merges == plain_merges, "the two learners differ"
            line += f", {plain:.1f} s by whole pieces, {plain / seconds:.0f}x; the same merges"
        print(line)


def main(full=False):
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
    for sampler in (with_cache, without_cache):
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
    time_merges(full)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="time the plain learner at both sizes")
    main(parser.parse_args().full)
