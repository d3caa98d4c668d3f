"""What a newcomer gets wrong. Each mistake gets one message, with no traceback, and exit code 2."""

import shlex

import numpy as np
import pytest

from tests.helpers import run
from tests.stages import write_photos

pytestmark = pytest.mark.slow
PHOTOS = "--preset tiny --batch_size 8 --imgs_train data/train"
MISTAKES = [  # the script, its flags, and what the message must say
    ("tagger", "--bacth_size 8", "try --batch_size"),
    ("tagger", "data/train", "follows no flag"),
    ("tagger", "--log_dir transposed.npy", "cannot write a log"),
    ("tagger", "--mode eval --checkpoint .", "Name one of"),
    ("tagger", "--mode predict --checkpoint run --input data --output tags.csv", ".jsonl"),
    ("tagger", "--epochs ten", "--epochs: expected a whole number"),
    ("tagger", "--lr", "--lr: expected one argument"),
    ("tagger", "--mode test", "'eval'"),
    ("tagger", "--device cuda", "no GPU"),
    ("tagger", "--config nowhere.yaml", "nowhere.yaml"),
    ("tagger", "--imgs_train dta", "--imgs_train"),
    ("tagger", "--imgs_train data/train.npy", "not a folder"),
    ("tagger", "--imgs_train data/train --multi_label 0", "exactly one"),
    ("tagger", "--imgs_train data/train --sidecar_suffix .tags", "Check --sidecar_suffix"),
    ("tagger", f"{PHOTOS} --model_name resnet_18", "resnet18"),
    ("tagger", f"{PHOTOS} --out_dir run --lr 0.1", "--lr was"),
    ("tagger", "--resume data", "holds no checkpoint"),
    ("tagger", "--mode predict --input data/val", "needs --checkpoint"),
    ("tagger", "--mode predict --checkpoint run", "needs --input"),
    ("tagger", "--mode predict --checkpoint run --input nowhere.jpg", "nowhere.jpg"),
    ("tagger", "--mode eval --checkpoint run/config.yaml", "not a checkpoint"),
    ("tagger", "--mode export --checkpoint run", "needs --output"),
    ("tagger", f"{PHOTOS} --checkpoint run", "--resume"),
    ("neural", "--images data/train", "needs --responses"),
    ("neural", "--images data/train --responses transposed.npy", "transposed"),
    ("patch_contrast", "--mode export --checkpoint run --output out", "Use train_tagger.py"),
    ("patch_contrast", "--data_root data --cells 16 32 100", "must divide --image_size 224"),
    ("patch_contrast", "--data_root data --batch_size 7 --nproc 2", "2 processes"),
    ("xkd", "--data_dir data", ".mp4"),
    ("xkd", "--out_dir run", "holds a tagger model"),
    ("mmvid", "--mode predict --input a red ball", "quotes"),
    ("mmvid", "--image_text_folder data/train", "holds images, not videos"),
    ("mmvid", "--resume run", "holds a tagger model"),
    ("mmvid", "--vae_path run", "VQGAN"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    write_photos(folder / "data")
    np.save(folder / "transposed.npy", np.load(folder / "data/train.npy").T)
    run("train_tagger.py", *PHOTOS.split(), "--stop_after", 1, "--out_dir", "run", cwd=folder)
    return folder


@pytest.mark.parametrize(("script", "flags", "advice"), MISTAKES)
def test_one_useful_message(folder, script, flags, advice):
    result = run(f"train_{script}.py", *shlex.split(flags), code=2, cwd=folder)
    assert advice in result.stderr.partition("error:")[2]
    assert not list(folder.glob("runs/*/*")), "it left a run folder behind"


def test_an_export_folder_serves_as_a_checkpoint(folder):
    export = ["--mode", "export", "--checkpoint", "run", "--output", "out/tagger.safetensors"]
    run("train_tagger.py", *export, cwd=folder)
    result = run("train_tagger.py", "--mode", "eval", "--checkpoint", "out", cwd=folder)
    assert result.metrics["val/images"] == 8  # a quarter of 32


def test_scoring_the_training_folder_says_that_it_takes_the_held_out_part(folder):
    flags = ["--mode", "eval", "--checkpoint", "run", "--imgs_train", "data/train"]
    result = run("train_tagger.py", *flags, cwd=folder)
    assert result.metrics["val/images"] == 8  # a quarter of 32
    assert "give --imgs_val" in result.stderr and "no effect" not in result.stderr
