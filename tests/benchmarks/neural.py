"""Ridge against scikit-learn and himalaya, one fit and five folds with all statistics at the size
of one NSD subject, the feature cache's lookup, and the false positives among related rows.

python -m tests.benchmarks.neural [cache | folds [VOXELS] | noise]
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import train_neural
from common.data.fingerprints import digest, of_code
from common.errors import require
from common.loader import EvalLoader
from common.methods.neural import ridge
from common.row_cache import RowCache
from tests import helpers
from tests.benchmarks.timing import best_time
from tests.methods.neural.helpers import rows_of
from tests.methods.neural.series import write_study
from train_neural import parse_args

ALPHAS = np.logspace(-2, 4, 13)
IMAGES, HELD_OUT, FEATURES = 9000, 1000, 512


def simulate(voxels):
    """Unit-length features with a power-law spectrum, and voxels of varied reliability."""
    torch.manual_seed(0)
    spectrum = torch.arange(1, FEATURES + 1) ** -0.5
    x = F.normalize(torch.randn(IMAGES + HELD_OUT, FEATURES) * spectrum, dim=1)
    y = torch.empty(len(x), voxels)
    for part in y.split(1000, dim=1):
        signal = x @ torch.randn(FEATURES, part.shape[1])
        share = 0.5 * torch.rand(part.shape[1])
        part[:] = share**0.5 * signal / signal.std(0) + (1 - share) ** 0.5 * torch.randn(part.shape)
    return x[:IMAGES], y[:IMAGES], x[IMAGES:], y[IMAGES:]


def ours(x, y, cv="auto"):
    return ridge.Ridge(x, [y.numpy()], rows_of(y), Namespace(alphas=[*ALPHAS], cv=cv)).fit().predict


def ours_exact(x, y):
    return ours(x, y, "loo")


def scikit_learn(x, y):
    peer = require("sklearn.linear_model", "this benchmark").RidgeCV(ALPHAS, alpha_per_target=True)
    peer.fit(x.numpy(), y.numpy())
    return lambda new: torch.from_numpy(peer.predict(new.numpy()))


def himalaya(x, y):
    require("himalaya.backend", "this benchmark").set_backend("torch")
    peer = require("himalaya.ridge", "this benchmark").RidgeCV(ALPHAS, fit_intercept=True, cv=5)
    return peer.fit(x, y).predict


def measure(fit, data, repeats=1):
    """CPU seconds, and the mean held-out R2."""
    x, y, new_x, new_y = data
    models = []
    seconds = best_time(lambda: models.append(fit(x, y)), repeats)
    error = (models[-1](new_x) - new_y).square().mean(0)
    return seconds, float((1 - error / new_y.var(0, correction=0)).mean())


def peak_gigabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def write_data(folder, voxels):
    data = simulate(voxels)
    np.save(folder / "features.npy", data[0])
    np.save(folder / "responses.npy", data[1])
    return data


def folds_command(folder, out_dir):
    flags = [f"--{name}={folder / name}.npy" for name in ("features", "responses")]
    flags += ["--solver=ridge", "--folds=5", "--device=cpu", f"--out_dir={out_dir}"]
    return ["train_neural.py", *flags]


def folds_ratio(release_folder, scratch_folder):
    """CPU seconds of the whole command with five folds of 8,000 voxels: ours, and the release's."""
    with tempfile.TemporaryDirectory(dir=scratch_folder) as name:
        folder = Path(name).resolve()
        write_data(folder, 8000)

        def seconds(checkout, run):
            env = os.environ | {"PYTHONPATH": str(Path(checkout).resolve()), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, *folds_command(folder, folder / run)]
            before = os.times()
            result = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
            after = os.times()
            assert result.returncode == 0, result.stderr
            user = after.children_user - before.children_user
            return user + after.children_system - before.children_system

        return seconds(helpers.ROOT, "ours"), seconds(release_folder, "release")


def one_fit(folder, voxels):
    """Also leaves the data in `folder`."""
    data = write_data(folder, voxels)
    return *measure(ours, data), peak_gigabytes()


def five_folds(folder):
    """CPU seconds of the folds with their scores, statistics and tables, and of the whole command,
    which also reads and fingerprints the files and fits the model on all."""
    parts = []

    def timed(function):
        return lambda *given: parts.append(best_time(lambda: function(*given), 1))

    ridge.cross_validate = timed(ridge.cross_validate)
    train_neural.validate = timed(train_neural.validate)
    sys.argv = folds_command(folder, folder / "run")
    start = time.process_time()
    with suppress(SystemExit):
        train_neural.main()
    assert len(parts) == 2, "the run failed"
    return sum(parts), time.process_time() - start, peak_gigabytes()


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def full_size(voxels=40_000):
    with tempfile.TemporaryDirectory() as folder:
        fit, r2, fit_peak = in_a_fresh_process(one_fit, Path(folder), voxels)
        folded, whole, peak = in_a_fresh_process(five_folds, Path(folder))
    print(f"{IMAGES} x {FEATURES} x {voxels} voxels; peaks include the data")
    print(f"  one fit: {fit:.1f} s, {fit_peak:.2f} GB, held-out R2 {r2:.4f}")
    print(f"  five folds with all statistics: {folded:.1f} s, {folded / fit:.1f} fits")
    print(f"  their whole command: {whole:.1f} s, {whole / fit:.1f} fits, {peak:.2f} GB")


class Blanks(list):
    """Samples that cost nothing to load."""

    def load(self, index, rng):
        return {}


def cache_lookup(images):
    """CPU seconds to find all of so many images in a cache that has just them. The code's
    fingerprint costs the same at any size, and is timed apart."""
    keys = [digest([index]) for index in range(images)]
    loader = EvalLoader(Blanks(keys), parse_args(["--workers", "0"]))

    def compute(batch):
        return torch.ones(len(batch["index"]), FEATURES)

    def look_up(folder):
        rows = RowCache(Path(folder), np.dtype((np.float32, FEATURES)), keys, [])
        rows.fill(loader, compute)
        return rows.floats(range(images))

    no_fingerprint = mock.patch(f"{RowCache.__module__}.of_code", lambda *makers: "")
    with tempfile.TemporaryDirectory() as folder, no_fingerprint:
        return best_time(lambda: look_up(folder), 3)  # a warm-up fills the cache


def false_positives():
    kinds = ["independent", "ar", "smooth", "sessions", "categories", "unnamed sessions"]
    for kind, signal in [*((kind, 0) for kind in kinds), ("ar", 0.7)]:
        with tempfile.TemporaryDirectory() as folder:
            train, val = write_study(Path(folder), kind, signal, voxels=4000)
            for how, flags in {"folds": ["--folds=5"], "held out": [], "separate": val}.items():
                run = Path(folder, how)
                helpers.run("train_neural.py", *train, *flags, "--solver=ridge", "--out_dir", run)
                with np.load(run / "scores/subj01/voxels.npz") as scores:
                    r, share = scores["r"].mean(), np.mean(scores["p"] < 0.05)
                print(f"{kind}, signal {signal}, {how}: r {r:.2f}, p < 0.05 in {share:.1%}")


def main():
    if "noise" in sys.argv:
        return false_positives()
    if "folds" in sys.argv:
        return full_size(*map(int, sys.argv[2:]))
    print(
        f"fingerprint of the code, in each lookup: {best_time(lambda: of_code(parse_args)):.2f} s"
    )
    for images in (10_000, 100_000):
        print(f"cache lookup of {images} images: {cache_lookup(images):.3f} s")
    if "cache" in sys.argv:
        return
    full_size()
    for peer, voxels in ((scikit_learn, 2000), (himalaya, 500)):
        data = simulate(voxels)
        measure(peer, [part[:100, :10] for part in data])  # imports are not timed
        theirs, their_r2 = measure(peer, data)
        print(f"{voxels} voxels, {peer.__name__}: {theirs:.2f} s, held-out R2 {their_r2:.4f}")
        for name, fit in (("auto", ours), ("loo", ours_exact)):
            seconds, r2 = measure(fit, data)
            print(f"  --cv {name}: {seconds:.2f} s, held-out R2 {r2:.4f}, {theirs / seconds:.1f}x")


if __name__ == "__main__":
    main()
