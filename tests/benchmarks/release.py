"""Whole jobs beside the release: predicting, ridge folds, a step's bytes and a demo's start."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common import precision
from common.methods.mmvid.vqgan import VQGAN
from tests.benchmarks.cases import PUBLISHED, SCRIPTS, write_files
from tests.benchmarks.neural import folds_ratio
from tests.helpers import ROOT

TURNS = 3  # of a short job, of which the fastest counts
VIT = "vit_small_patch16_224"
MODELS = {  # frozen, and untrained, which is as fast
    "tagger": f"--model_name {VIT} --image_size 224 --use_ml_decoder 0 --freeze_backbone "
    "--pretrained 0 --batch_size 8 --stop_after 1",
    "neural": f"--backbone {VIT} --image_size 224 --batch_size 8 --solver ridge",
}
PREDICT = """
import glob, sys, time
from {script} import load

model, photos = load(sys.argv[1], "cpu"), sorted(glob.glob(sys.argv[2]))[:32]
model.predict(photos[:8])
start = time.process_time()
model.predict(photos)
print((time.process_time() - start) / len(photos))
"""


def row(name, measure, now, then, target=""):
    print(f"| {name} | {measure} | {now:.3g} | {then:.3g} | {then / now:.2f}x | {target} |")


def command_in(checkout, folder, *words):
    """Popen's arguments for Python on a checkout's code, with a cache and a folder of its own."""
    own = tempfile.mkdtemp(dir=folder)
    env = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": own}
    return {"args": [sys.executable, "-u", *words], "env": env, "cwd": own, "text": True}


def output_of(checkout, folder, *words):
    result = subprocess.run(**command_in(checkout, folder, *words), capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def published_flags(name, files):
    flags = [word.format(files) for word in PUBLISHED[name].split()]
    return [*flags, "--device", "cpu", "--workers", "0"]


def predicting(name, release, files):
    """Both checkouts predict with one model, which the release has made."""
    script, run = SCRIPTS[name], files / f"{name}-run"
    flags = [*published_flags(name, files), *MODELS[name].split(), "--precision", "fp32"]
    output_of(release, files, release / f"{script}.py", *flags, "--out_dir", run)
    words = ["-c", PREDICT.format(script=script), run, files / "photos/*.jpg"]
    now, then = (1e3 * float(output_of(each, files, *words)) for each in (ROOT, release))
    target = "1.8x" if precision._cpu_has_bf16() else "none, since this CPU has no bf16"
    row(name, "predict, ms an image", now, then, target)
    if name == "tagger":
        export = ["--mode", "export", "--checkpoint", run, "--output", run / "model.onnx"]
        output_of(ROOT, files, ROOT / f"{script}.py", *export)
        row("onnxruntime", "the same", 1e3 * onnx_seconds(run / "model.onnx", files), then)


def onnx_seconds(model, files):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)

    def predict(paths):
        pixels = np.stack([Image.open(path).resize((224, 224)) for path in paths])
        session.run(None, {"input": pixels.transpose(0, 3, 1, 2) / np.float32(255)})

    batches = np.split(np.array(sorted(files.glob("photos/*.jpg"))[:32]), 4)
    predict(batches[0])
    start = time.process_time()
    for batch in batches:
        predict(batch)
    return (time.process_time() - start) / 32


def traffic(name, release, files):
    flags = published_flags(name, files)
    if name == "mmvid":
        from train_mmvid import parse_args

        flags += ["--preset", "paper"]
        torch.save(VQGAN(parse_args(flags)).state_dict(), files / "published.pt")
        flags += ["--vae_path", files / "published.pt"]
    words = [Path(__file__).with_name("traffic.py"), SCRIPTS[name], *flags]
    now, then = (float(output_of(each, files, *words)) for each in (ROOT, release))
    row(name, "GB moved in a published step", now, then, {"tagger": 260, "mmvid": 170}[name])


def seconds_to_first_step(checkout, name, folder):
    """In CPU time, with writing the demo's data."""
    words = [checkout / f"{SCRIPTS[name]}.py", "--device", "cpu", "--log_every", "1"]
    before = sum(os.times()[2:4])
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(**command_in(checkout, folder, *words), **pipe) as process:
        seen = any("step 1/" in line for line in process.stdout)
        process.kill()
    assert seen, f"{words} took no step"
    return sum(os.times()[2:4]) - before


def print_table(names, parts, release, files):
    write_files(files, videos=48)
    print("\n| Script | Measure | Today | In the release | Gain | Target |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for name in names if "start" in parts else []:
        checkouts = [ROOT, release] * TURNS
        seconds = [seconds_to_first_step(checkout, name, files) for checkout in checkouts]
        row(name, "the demo's first step, s", min(seconds[::2]), min(seconds[1::2]), "1.25x")
    for name in names if "jobs" in parts else []:
        if name in MODELS:
            predicting(name, release, files)
        if name == "neural":
            row(name, "five ridge folds, s", *folds_ratio(release, files), "1.5x")
        if name in ("tagger", "mmvid"):
            traffic(name, release, files)
