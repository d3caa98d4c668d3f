"""The tagger's fast forms beside the usual ones: python -m tests.benchmarks.tagger"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from common.methods.tagger.metrics import Scorer
from common.optim import EMA
from tests.benchmarks.timing import best_time, compare
from tests.methods.tagger.test_metrics import SETS, interval_coverage

CLASSES = 12547


def batches(images):
    """Logits and about 30 tags an image, which score higher than the rest."""
    rng = np.random.default_rng(0)
    for _ in range(images // 256):
        targets = rng.random((256, CLASSES), np.float32) < 30 / CLASSES
        logits = rng.standard_normal((256, CLASSES), np.float32) + np.float32(2) * targets
        yield torch.from_numpy(logits), torch.from_numpy(targets)


def our_ap(data, images):
    scorer = Scorer(CLASSES, np.arange(images), np.ones(images, bool))
    for (logits, targets), index in zip(data, torch.arange(images).split(256), strict=True):
        scorer.add(logits, targets, index)
    return scorer.compute().ap


def peak_gigabytes(images):
    our_ap(batches(images), images)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def head(tagger, args):
    fast = tagger.GroupHead(2048, CLASSES, args, (1, 1))
    tokens = torch.randn(4, 196, 2048)

    def one_matmul_a_group(tokens):
        answers = fast.decoder(tokens, fast.queries)
        groups = [answers[:, g] @ fast.weight[g] for g in range(len(fast.weight))]
        return torch.cat(groups, dim=1)[:, :CLASSES] + fast.bias

    with torch.no_grad():
        fast.eval()
        torch.testing.assert_close(fast(tokens), one_matmul_a_group(tokens), atol=1e-5, rtol=0)
    fast.train()
    times = [
        best_time(lambda f=f: f(tokens).sum().backward(), 2) for f in (fast, one_matmul_a_group)
    ]
    compare("head forward + backward, batch 4 / one matmul a group", *times, 4)


def loss(tagger):
    from timm.loss import AsymmetricLossMultiLabel

    logits = torch.randn(56, CLASSES, requires_grad=True)
    tags = torch.rand(56, CLASSES) < 30 / CLASSES
    timms, floats = AsymmetricLossMultiLabel(gamma_neg=4, gamma_pos=0, clip=0.05), tags.float()
    torch.testing.assert_close(tagger.asymmetric_loss(logits, tags), timms(logits, floats))
    ours = best_time(lambda: tagger.asymmetric_loss(logits, tags).backward(), 20)
    theirs = best_time(lambda: timms(logits, floats).backward(), 20)
    compare("loss + gradient, 56 x 12,547 / timm", ours, theirs, 2)


def ema(tagger, args):
    from timm.utils import ModelEmaV2, ModelEmaV3

    model = tagger.Tagger(args, [""] * CLASSES)
    average = EMA(model)
    ours = best_time(lambda: average.update(0.997))
    for kind in (ModelEmaV2, ModelEmaV3):
        timms = kind(model, decay=0.997)
        theirs = best_time(lambda timms=timms: timms.update(model))
        compare(f"EMA of the default model / timm's {kind.__name__}", ours, theirs, 2)


def mean_average_precision():
    from sklearn.metrics import average_precision_score

    data = list(batches(10240))
    logits, targets = (torch.cat(part).numpy() for part in zip(*data, strict=True))
    start = time.process_time()
    ours = our_ap(data, len(logits))
    middle = time.process_time()
    theirs = average_precision_score(targets, logits, average=None)
    compare("mAP, 10,240 x 12,547 / scikit-learn", middle - start, time.process_time() - middle, 3)
    print(f"largest difference in a class's AP: {np.nanmax(abs(ours - theirs)):.1e}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(peak_gigabytes, 40960).result()
    print(f"peak memory of a process that scores 40,960 x 12,547: {peak:.2f} GB")


def coverage():
    """How often the interval holds the mAP that the scored tags have on far more images."""
    for name, (shares, skill, shared) in SETS.items():
        for images in (30, 100, 1000):
            covered, width = interval_coverage(shares, skill, shared, images, trials=200)
            print(f"{name}, {images} images: {covered:.0%} covered, {width:.0f} points wide")


def main():
    import train_tagger as tagger

    args = tagger.parse_args(["--preset", "paper"])
    print(f"{'':58} {'ours':>12} {'theirs':>12}")
    head(tagger, args)
    loss(tagger)
    ema(tagger, args)
    mean_average_precision()
    coverage()


if __name__ == "__main__":
    main()
