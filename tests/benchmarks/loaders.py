"""Samples a second from one core, today and in the release, which take turns at the same files."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common.data import demo
from tests.benchmarks.cases import MODES, PUBLISHED, SCRIPTS, write_files
from tests.helpers import ROOT
from tests.methods.mmvid.tools import small

EPOCHS, FRAMES, LARGE_PHOTOS = 5, 300, 16
FOLDERS = "--image_text_folder {0}/frames --val_folder {0}/clips/val --frame_step 1"
FOLDERS += " --preset paper"
SMALL_MODEL = " --vae_path {0}/vqgan.pt --which_transformer scratch --dim 16 --depth 1 --heads 1"
LARGE = "12-megapixel JPEGs"
# The script, its files, the flags and the target. A case's flags replace those of PUBLISHED.
CASES = [
    ("neural", "640 x 480 JPEGs", None, 3),
    ("patch_contrast", "640 x 480 JPEGs", None, 2.5),
    ("tagger", "640 x 480 JPEGs", None, None),
    ("xkd", "H.264", None, 5),
    ("mmvid", "frame folders", FOLDERS + SMALL_MODEL, None),
    ("vqgan", "frame folders", FOLDERS, None),
    ("patch_contrast", LARGE, None, None),
    ("tagger", LARGE, None, None),
]
# Samples a second that one H100 is estimated to take. They count a published step's arithmetic,
# bytes and kernels on fake tensors, at 600 TFLOP/s, 2.8 TB/s and 10 microseconds a kernel.
H100 = {"neural": 1500, "patch_contrast": 2735, "tagger": 463, "xkd": 522, "mmvid": 320}
H100["vqgan"] = 665


def write_frames(folder):
    """Folders of 340 x 256 JPEGs, and a VQGAN that is quick to fill the token cache with."""
    photo = demo.photos()[0]
    (folder / "frames/0").mkdir(parents=True)
    for number in range(FRAMES):
        frame = photo.crop((number, number // 2, number + 340, number // 2 + 256))
        frame.save(folder / f"frames/0/{number:04}.jpg", quality=90)
    for clip in range(16):
        if clip:
            shutil.copytree(folder / "frames/0", folder / f"frames/{clip}")
            photo.crop((clip, 0, clip + 340, 256)).save(folder / f"frames/{clip}/0000.jpg")
        (folder / f"frames/{clip}.txt").write_text(f"clip {clip}")
    vqgan = small(ch=4, ch_mult=[1] * 5, z_channels=8, embed_dim=8, norm_groups=2)
    torch.save(vqgan.state_dict(), folder / "vqgan.pt")


def write_large_photos(folder, small):
    """Tiles of a photo with grain, which take about as many bytes as a camera's files."""
    rng = np.random.default_rng(0)
    (folder / "photos").mkdir(parents=True)
    for number in range(LARGE_PHOTOS):
        tile = np.asarray(demo.photos()[number % 2].resize((1000, 750)))
        pixels = np.tile(tile, (4, 4, 1)) + rng.integers(-4, 5, (3000, 4000, 1))
        path = folder / f"photos/{number:02}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        shutil.copy(small / f"photos/{number:02}.txt", folder / "photos")
    shutil.copy(small / "tags.txt", folder)


def seconds_a_sample(checkouts, command, folder):
    """[checkout, epoch]"""
    timers = []
    for checkout in checkouts:
        own = Path(tempfile.mkdtemp(dir=folder))
        env = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(own)}
        words = [sys.executable, Path(__file__).with_name("sample_timer.py"), *command]
        words += ["--device", "cpu", "--batch_size", "2", "--out_dir", own / "run"]
        with (own / "log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            timers.append((subprocess.Popen(words, env=env, text=True, **pipes), own / "log"))
    for timer, log in timers:
        assert timer.stdout.readline() == "ready\n", log.read_text()

    def epoch(timer):
        print(file=timer.stdin, flush=True)
        return float(timer.stdout.readline())

    seconds = [[epoch(timer) for timer, _ in timers] for _ in range(EPOCHS)]
    for timer, _ in timers:
        timer.communicate()
    return np.array(seconds).T


def print_table(names, release, folder):
    small, large = folder / "small", folder / "large"
    small.mkdir()
    write_files(small, videos=16)  # too many for XKD to keep in memory
    write_frames(small)
    write_large_photos(large, small)

    print("\n| Loader | Files | Samples/s | In the release | Gain | Target | Cores, H100 |")
    print("| --- | --- | ---: | ---: | ---: | --- | ---: |")
    for name, files, flags, target in (case for case in CASES if case[0] in names):
        data = large if files.startswith(LARGE) else small
        words = [word.format(data) for word in (flags or PUBLISHED[name]).split()]
        command = [SCRIPTS[name], *MODES.get(name, []), *words]
        seconds = seconds_a_sample([ROOT, release], command, folder)
        now, then = 1 / seconds[:, 1:].mean(1)
        verdict = f"{target}x: {'met' if now / then >= target else 'MISSED'}" if target else ""
        cells = name, files, f"{now:.1f}", f"{then:.1f}", f"{now / then:.2f}x", verdict
        print("|", " | ".join(cells), f"| {H100[name] / now:.1f} |", flush=True)
