"""What a plain command takes from the user's data: the preset, the captions, and the rate."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import train_mmvid as mmvid
from common import checkpoint
from common.data import video
from common.methods.mmvid import data
from tests import helpers
from tests.helpers import newest, read_rows
from tests.methods.mmvid.test_published import write_dalle
from tests.methods.mmvid.tools import parse, write


def run(*flags):
    return helpers.run("train_mmvid.py", *flags, "--workers", 0)


def write_metadata(folder, captions):
    rows = [json.dumps({"file_name": name, "text": text}) for name, text in captions.items()]
    write(folder / "metadata.jsonl", "\n".join(rows))


@pytest.fixture
def root(tmp_path):
    """As on Hugging Face, each split has its own table, and the files' names repeat."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 2)):
        for number in range(count):
            frames = rng.integers(256, size=(13, 8, 8, 3), dtype=np.uint8)
            video.write_video(tmp_path / f"set/{split}/{number}.mp4", frames, 20)
        captions = {f"{number}.mp4": split + " on" * number for number in range(count)}
        write_metadata(tmp_path / "set" / split, captions)
    return tmp_path / "set"


def test_the_preset_follows_the_number_of_videos(tmp_path):
    def choice():
        args = parse(f"--image_text_folder {tmp_path}")
        return args.preset, args.dim, args._flags.why_this_preset.split()[3]

    for name in ("video/frames/1.png", "video/frames/2.png", "mask/0.mp4"):
        write(tmp_path / name, "")
    for number in range(4998):
        (tmp_path / f"video/{number}.mp4").touch()
    assert choice() == ("small", 64, "4999")
    (tmp_path / "video/last.gif").touch()
    assert choice() == ("paper", 768, "5000")


def test_published_flags_and_files_mean_the_published_recipe(tmp_path):
    for name in ("small", "paper"):
        checkpoint.save_safetensors(tmp_path / f"{name}.safetensors", {}, args={"preset": name})
    for flags, preset in {
        "--ar --controls clip:0": "small",
        f"--vae_path {tmp_path}/small.safetensors": "small",
        f"--vae_path {tmp_path}/paper.safetensors": "paper",
        f"--vae_path {tmp_path}/small.safetensors --openai_clip_model_path clip.pt": "paper",
        f"--dalle_path {write_dalle(tmp_path / 'dalle.pt', '')}": "paper",
        "--which_transformer scratch": "paper",
        "--fixed_language_model roberta-large": "paper",
        "--attr_mode mask+text_dropout": "paper",
    }.items():
        assert parse(f"--image_text_folder {tmp_path} {flags}").preset == preset, flags


def test_a_folders_own_table_gives_way_to_other_captions(root):
    def captions(flags=""):
        args = parse(f"--image_text_folder {root} --val_folder {root}/val {flags}")
        args.resume_from = None
        return data.read_validation_data(args).captions, args._flags.notes

    assert captions("--caption_column text") == ([["val"], ["val on"]], [])
    assert captions("--video_only")[0] == [["a video"]] * 2
    for number in range(2):
        write(root / f"val/{number}.txt", "beside")
    assert captions()[0] == [["beside"]] * 2


@pytest.mark.slow
def test_a_plain_run_fits_its_data(root, tmp_path):
    folder, tuned = tmp_path / "run", tmp_path / "tuned"
    flags = ["--image_text_folder", root, "--iters", 2, "--n_sample", 0]
    sizes = ["--image_size", 8, "--vae_iters", 1, "--gradient_accumulation_steps", 2]
    assert "--preset small, for 6 videos" in run(*flags, *sizes, "--out_dir", folder).text
    stored = newest(folder)["args"]
    assert (stored["text_seq_len"], stored["gradient_accumulation_steps"]) == (4, 2)
    assert newest(folder / "vqgan")["args"]["gradient_accumulation_steps"] == 1

    run(*flags, *sizes, "--num_targets", 8, "--frame_num", 8, "--out_dir", tmp_path / "long")
    assert newest(tmp_path / "long")["args"]["frame_step"] < stored["frame_step"] == 4

    write_metadata(root / "train", {f"{number}.mp4": f"{number}" for number in range(4)})
    run(*flags, "--dalle_path", folder, "--out_dir", tuned)
    assert [newest(tuned)["args"][name] for name in ("preset", "text_seq_len")] == ["small", 4]
    asked = ["--input", "on", "--output", tmp_path, "--long_mode", "long", "--guidance", 2]
    said = run("--mode", "predict", "--checkpoint", tuned, *asked, "--t_repeat", 2).stderr
    assert "--pc_prob" not in said and "--caption_dropout" not in said
    assert np.diff(video.frame_times(tmp_path / "0000_on_0.mp4")) == pytest.approx([4 / 20] * 6)
    assert Image.open(tmp_path / "0000_on_0.gif").info["duration"] % 200 == 0


@pytest.mark.slow
def test_the_default_beats_its_baselines_and_draws_real_digits(real_data, tmp_path):
    """Two digits, a quarter of the pixels and a short run. The judge sees only real frames."""
    from sklearn.svm import SVC

    names, root, folder = ["zero", "one"], tmp_path / "set", tmp_path / "run"
    for split in ("train", "val"):
        for digit in range(len(names)):
            shutil.copytree(real_data / f"digit_clips/{split}/{digit}", root / f"{split}/{digit}")
        paths = sorted((root / split).glob("*/*.mp4"))
        write_metadata(root / split, {str(x): names[int(x.parent.name)] for x in paths})
    flags = ["--image_size", 16, "--frame_step", 1, "--vae_iters", 120, "--iters", 80]
    flags += ["--batch_size", 8, "--mp_T", 4, "--n_sample", 0]
    run("--image_text_folder", root, *flags, "--out_dir", folder)
    first, second = read_rows(folder / "vqgan")[-1], read_rows(folder)[-1]
    assert first["val/psnr"] > first["val/psnr_mean_frame"] + 1
    assert second["val/msm"] < second["val/msm_baseline"] - 1

    paths = sorted(root.glob("train/*/*.mp4"))
    frames = [video.read_frames(path, [0], 16).flatten() for path in paths]
    judge = SVC().fit(frames, [names[int(path.parent.name)] for path in paths])
    maker, wanted = mmvid.load(folder), names * 20

    def accuracy(prompts, **options):
        last_frames = [clip[-1].flatten() for clip in maker.predict(prompts, **options)]
        return (judge.predict(last_frames) == wanted).mean()

    assert accuracy(wanted, guidance=2, long_mode="long", t_repeat=2) >= 0.9
    assert accuracy(["null"] * len(wanted)) == pytest.approx(0.5, abs=0.2)
