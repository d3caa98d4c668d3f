"""What the VID head of a run on a demo set can tell, for each kind of negative.

python -m tests.benchmarks.mmvid_vid RUN
"""

import sys

import numpy as np
import torch

import train_mmvid as mmvid
from common.methods.mmvid import data


def negatives(clips, captions, rng):
    """Each kind's corrupted clips, uint8 [B, T, 3, S, S]. "digit" is a swap that training seldom
    draws: the same frame of a clip with this colour and direction, and another digit."""
    kinds = {name: clips.clone() for name in ("shuffle", "swap", "colour", "affine", "digit")}
    count, length = clips.shape[:2]
    words = [caption.split() for caption in captions]
    for row, (_, colour, digit, _, direction) in enumerate(words):
        frame, order = rng.integers(length), np.arange(length)
        while (order == np.arange(length)).all():
            rng.shuffle(order)
        alike = [i for i, x in enumerate(words) if x[1::3] == [colour, direction] and x[2] != digit]
        kinds["shuffle"][row] = clips[row, order]
        kinds["swap"][row, frame] = clips[(row + 1) % count, rng.integers(length)]
        kinds["colour"][row, frame] = mmvid.shift_colour(clips[row, frame], rng)
        kinds["affine"][row, frame] = mmvid.random_warp(clips[row, frame], rng)
        kinds["digit"][row, frame] = clips[rng.choice(alike), frame]
    return kinds


@torch.no_grad()
def main(run):
    maker, rng = mmvid.load(run, "cpu"), np.random.default_rng(0)
    args = mmvid.parse_args(["--mode", "eval", "--checkpoint", run])
    model, videos = maker.model, data.read_validation_data(args)
    frames = range(maker.args.num_targets)
    clips = torch.stack([videos.main_footage.read(index, frames) for index in range(len(videos))])
    captions = [lines[0] for lines in videos.captions]
    ids = torch.tensor([model.text.row(caption, model.text_slots) for caption in captions])
    prefix, true = model.embed_prefix(ids), model.vae.encode(clips).flatten(1)
    wrong = negatives(clips, captions, rng)
    wrong = {kind: model.vae.encode(pixels).flatten(1) for kind, pixels in wrong.items()}

    print("visible", *wrong, sep="\t")
    for visible in (0.2, 1.0):
        masked = torch.from_numpy(rng.random(true.shape) >= visible)
        of_true, *of_wrong = (model.fill(prefix, x, masked)["vid"] for x in [true, *wrong.values()])
        hits = [torch.cat([of_true > 0, logits <= 0]) for logits in of_wrong]
        print(visible, *(f"{each.float().mean():.2f}" for each in hits), sep="\t")


if __name__ == "__main__":
    main(sys.argv[1])
