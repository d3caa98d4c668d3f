"""Nothing trained on is scored, baselines come from training data, and changes are noticed."""

import json
import math
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

import train_mmvid as mmvid
from common import checkpoint
from common.errors import Unreadable, UserError
from common.methods.mmvid import data, vqgan_training
from common.methods.mmvid.footage import Footage
from tests.helpers import column, newest, read_rows
from tests.methods.mmvid.test_data import parse, write
from tests.methods.mmvid.test_runs import SMALL, run

FLAGS = [*SMALL, "--iters", 2, "--vae_iters", 2, "--n_sample", 0, "--eval_num", 99]


def add_clip(folder, seed, count=2, caption=True):
    folder.mkdir(parents=True)
    frames = np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.bmp")
    if caption:
        write(folder.with_name(f"{folder.name}.txt"), f"clip {seed}")


def add_clips(root, names, **options):
    for seed, name in enumerate(names):
        add_clip(root / str(name), seed, **options)


def sides(root, flags=""):
    sets = data.read_training_data(parse(root, flags))
    return [set(videos.keys if videos else []) for videos in sets[:3]]


def test_copies_and_clips_of_one_source_stay_on_one_side(tmp_path):
    for number in range(40):
        add_clip(tmp_path / "copies" / f"{number % 10}_{number}", number % 10)
    add_clips(tmp_path / "published", [f"id{n % 10}#video#{n}#{n + 1}" for n in range(40)])
    add_clips(tmp_path / "pattern", [f"id{n % 10}_take{n}" for n in range(40)])
    for name, flag, length in [("copies", "", 1), ("published", "", 3), ("pattern", r"id\d", 3)]:
        flags = "--val_share 0.3" + (f" --group_by {flag}" if flag else "")
        train, val, _ = sides(tmp_path / name, flags)
        assert (len(train), len(val)) == (28, 12)
        assert not {key[:length] for key in train} & {key[:length] for key in val}


def test_a_table_names_splits_and_groups(tmp_path):
    add_clips(tmp_path, range(6), caption=False)
    table = tmp_path / "t.csv"
    rows = ["train,a", "train,b", "train,", "Validation,a", "val,", "test,"]
    text = "".join(f"{number},clip {number},{row}\n" for number, row in enumerate(rows))
    write(table, f"path,caption,split,group\n{text}")
    assert sides(tmp_path, f"--captions {table}") == [{"1", "2"}, {"3", "4"}, {"5"}]
    for row, message in {"0,x,val,a": "line 8: an earlier row", "0,x,7,a": "not '7'"}.items():
        write(table, f"path,caption,split,group\n{text}{row}")
        with pytest.raises(UserError, match=message):
            sides(tmp_path, f"--captions {table}")

    # As in MSR-VTT, whose test videos come in another archive.
    splits = {"0": "train", "1": "train", "2": "validate", "8": "test", "9": "test"}
    videos = [{"video_id": name, "split": split} for name, split in splits.items()]
    sentences = [{"video_id": name, "caption": f"clip {name}"} for name in splits]
    write(tmp_path / "t.json", json.dumps({"videos": videos, "sentences": sentences}))
    assert sides(tmp_path, f"--captions {tmp_path}/t.json") == [{"0", "1"}, {"2"}, set()]


@pytest.mark.parametrize("fault", ["row", "key", "caption", "control", "unreadable"])
def test_too_many_bad_videos_are_refused(tmp_path, fault):
    add_clips(tmp_path / "video", range(6))
    flags = ""
    if fault == "row":
        write(tmp_path / "t.csv", "".join(f"{number},clip {number}\n" for number in range(8)))
        flags = f"--captions {tmp_path}/t.csv"
    elif fault == "key":
        write(tmp_path / "keys.txt", "\n".join("01234567"))
        flags = f"--dataset_keys {tmp_path}/keys.txt"
    elif fault == "unreadable":
        for number in range(8):
            write_avi(tmp_path / "video" / f"v{number}.avi", number)
            write(tmp_path / "video" / f"v{number}.txt", "a square")
        for number in (6, 7):
            write(tmp_path / "video" / f"v{number}.avi", "not found")
    else:
        for number in (6, 7):
            add_clip(tmp_path / "video" / str(number), number, caption=fault == "control")
    if fault == "control":
        add_clips(tmp_path / "mask", range(6), caption=False)
        flags = "--controls mask"
    with pytest.raises(UserError, match=r"2 of 8 files .*--max_bad_share"):
        sides(tmp_path, flags)
    assert all(sides(tmp_path, f"{flags} --max_bad_share 0.25")[:2])


def test_unchosen_and_short_videos_are_no_bad_files(tmp_path):
    add_clips(tmp_path / "clips", range(8), caption=False)
    add_clip(tmp_path / "clips" / "short", 8, count=1)
    add_clip(tmp_path / "other", 9)
    names = ["clips/0", "clips/1", "clips/2", "clips/short", "other"]
    write(tmp_path / "t.csv", "".join(f"{name},clip {name}\n" for name in names))
    train, val, _ = sides(tmp_path / "clips", f"--captions {tmp_path}/t.csv --max_bad_share 0")
    assert train | val == {"0", "1", "2"}


def test_the_vqgan_counts_undecodable_videos_against_videos_not_frames(tmp_path):
    class Damaged(Footage):
        def read(self, index, frames, crop):
            if index < 2:
                raise Unreadable(self.paths[index], "it is damaged")
            return torch.zeros(1, 3, 8, 8, dtype=torch.uint8)

    footage = Damaged([tmp_path / f"{number}.mp4" for number in range(4)], [24] * 4, 8)
    with pytest.raises(UserError, match="2 of 4 files cannot be read"):
        vqgan_training.mean_frame(footage, parse(tmp_path))


def write_avi(path, seed, recoloured=()):
    """24 uncompressed frames of a square on black, with more than a megabyte in all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("rawvideo", rate=8)
        stream.width, stream.height, stream.pix_fmt = 128, 128, "bgr24"
        for number in range(24):
            pixels = np.zeros((128, 128, 3), np.uint8)
            pixels[40:88, 8 * seed : 8 * seed + 48, int(number in recoloured)] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))


@pytest.mark.slow
def test_changed_frames_get_new_tokens_and_do_not_resume(tmp_path):
    root, cache, first = tmp_path / "videos", tmp_path / "cache", tmp_path / "first"
    for number in range(4):
        write_avi(root / "train" / f"{number}.avi", number)
    add_clip(root / "train" / "frames" / "a", 0, count=24)
    write_avi(root / "val" / "0.avi", 9)
    flags = [*FLAGS, "--image_text_folder", root, "--video_only", "--cache_dir", cache]
    run(*flags, "--out_dir", first, "--stop_after", 1)
    (original,) = cache.glob("*.rows")

    def rows_with_new_tokens(name):
        before = set(cache.glob("*.rows"))
        assert "video contents" in run("--resume", first, code=2).stderr
        run(*flags, "--vae_path", first / "vqgan", "--out_dir", tmp_path / name)
        (new,) = set(cache.glob("*.rows")) - before
        differs = np.fromfile(new, np.uint8) != np.fromfile(original, np.uint8)
        frames = differs.reshape(2, -1)[:, :-4].reshape(2 * 64, -1)  # without each chunk's checksum
        return np.flatnonzero(frames.any(1)).tolist()

    write_avi(root / "train" / "1.avi", 1, recoloured=range(7, 17))
    assert rows_with_new_tokens("video") == list(range(24 + 7, 24 + 17))
    write_avi(root / "train" / "1.avi", 1)
    Image.new("RGB", (8, 8), "red").save(root / "train/frames/a/11.bmp")  # of the same size
    assert rows_with_new_tokens("folder") == [4 * 24 + 11]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    add_clips(root, [*(f"train/{n}" for n in range(8)), "val/0", "test/0", "test/1", "test/2"])
    shutil.copytree(root / "test/0", root / "train/copy")
    write(root / "train/copy.txt", "a copy")
    return root


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    said = run(*FLAGS, "--image_text_folder", root, "--eval_every", 1, "--out_dir", folder)
    assert "8 training and 1 validation videos, and 3 for the test" in said.stdout
    return folder


def test_each_stage_scores_the_test_set_once_at_its_end(trained):
    assert column(trained, "test/clips") == [3] and column(trained, "val/clips") == [1] * 3
    assert column(trained / "vqgan", "test/frames") == [6]
    assert "test/msm" in read_rows(trained)[-1]
    transformer, vqgan = newest(trained)["seen"], newest(trained / "vqgan")["seen"]
    assert transformer["with_labels"] and transformer | {"with_labels": False} == vqgan


def test_baselines_come_from_the_training_set(trained, root):
    sets = data.read_training_data(parse(root, "--image_size 24"))
    train, val = (
        torch.cat([videos.main_footage.read(index, [0, 1]) for index in range(len(videos))])
        for videos in sets[:2]
    )
    error = (val / 255 - train.float().mean(0) / 255).square().mean()
    psnr = pytest.approx(-10 * math.log10(error), abs=0.02)
    assert column(trained / "vqgan", "val/psnr_mean_frame") == [psnr] * 3

    model = mmvid.load(trained).model
    counts = model.vae.encode(train).flatten().bincount(minlength=model.codes)
    assert newest(trained)["about"]["code_counts"] == counts.tolist()


@pytest.mark.slow
def test_an_export_knows_its_baseline_and_what_it_was_trained_on(trained, root, tmp_path):
    for stage, baseline, count in [
        ("vqgan", "psnr_mean_frame", "frames"),
        ("", "msm_baseline", "clips"),
    ]:
        export = tmp_path / f"{baseline}.safetensors"
        run("--mode", "export", "--checkpoint", trained / stage, "--output", export)
        flags = ["--mode", "eval", "--checkpoint", export, "--val_folder"]
        found = run(*flags, root / "val").metrics[f"val/{baseline}"]
        assert found == column(trained / stage, f"val/{baseline}")[-1]
        frames = 2 if stage else 1
        assert run(*flags, root / "train").metrics[f"val/{count}"] == frames  # the copy
        assert run(*flags, root / "train", "--allow_overlap").metrics[f"val/{count}"] == 9 * frames

    seen = shutil.copytree(
        root / "train", tmp_path / "seen", ignore=shutil.ignore_patterns("copy*")
    )
    assert "--allow_overlap" in run(*flags, seen, code=2).stderr
    tuning = [*FLAGS, "--dalle_path", export, "--image_text_folder", root / "test"]
    said = run(*tuning, "--val_folder", seen, "--out_dir", tmp_path / "tuned", code=2)
    assert "left to score" in said.stderr


def test_the_msm_baseline_is_the_loss_of_the_stored_frequencies(trained, root):
    args = mmvid.parse_args(["--mode", "eval", "--checkpoint", str(trained)])
    args.msm_strategy_prob = "0,1,0,0"  # all tokens are masked
    model = mmvid.load(trained).model
    val = mmvid.Samples(data.read_validation_data(args), model, args, training=False)
    counts = np.arange(model.codes)
    tokens = model.vae.encode(val.videos.main_footage.read(0, [0, 1])).numpy()
    expected = -np.log((counts + 1) / (counts + 1).sum())[tokens].mean()
    found = mmvid.evaluate(model, val, counts.tolist(), args)["msm_baseline"]
    assert found == pytest.approx(expected)
    assert "msm_baseline" not in mmvid.evaluate(model, val, None, args)


def test_a_run_folder_means_its_best_checkpoint(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    best = checkpoint.load(folder / "best.pt") | {"step": 1}
    table = best["model"]["image_emb.weight"].neg_()
    checkpoint.save(folder / "best.pt", best)
    assert mmvid.load(folder).model.image_emb.weight.equal(table)
    run("--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    assert checkpoint.load(tmp_path / "model.safetensors")["model"]["image_emb.weight"].equal(table)
    scores = [
        run("--mode", "eval", "--checkpoint", x).metrics for x in (folder, folder / "best.pt")
    ]
    assert scores[0] == scores[1]
    assert scores[0]["val/msm"] not in column(trained, "val/msm")
