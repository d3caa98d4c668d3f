"""The real command line: both stages, resuming, two ranks, prediction and the published size."""

import math
import os
import random
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid import data
from common.methods.mmvid.footage import read_source
from common.methods.mmvid.predict import Clips
from common.methods.mmvid.text import PAD, LanguageModel
from tests import helpers
from tests.benchmarks import mmvid as benchmark
from tests.helpers import assert_same_run, column, newest, read_rows
from tests.methods.mmvid.test_published import write_dalle
from tests.methods.mmvid.tools import add_frames, parse, write, write_backbone

SMALL = """--preset tiny --image_size 24 --num_targets 2 --ch 4 --ch_mult 1 1 1 1 --norm_groups 2
--n_embed 16 --vae_iters 4 --vae_batch_size 4 --disc_weight 0.8 --disc_start 1 --disc_width 2
--restart_every 2 --dim 16 --depth 1 --heads 2 --iters 8 --batch_size 4 --lr_scheduler_warmup 2
--log_every 1 --eval_num 5 --mp_T 2 --n_sample 2 --n_per_sample 1 --text_seq_len 12""".split()
# Everything whose draws or counts could depend on the world size, or on a restart.
BUSY = """--visual --rand_visual --beta_dis 0.7 --lr_scheduler reducelronplateau
--lr_scheduler_every 2""".split()


def run(*flags, **options):
    return helpers.run("train_mmvid.py", *flags, **options)


def next_command(result):
    """The flags of the command in a run's last line."""
    words = shlex.split(result.stdout.splitlines()[-1].removeprefix("next: "))
    start = next(place for place, word in enumerate(words) if word.startswith("--"))
    return mmvid.parse_args(words[start:])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for number in range(16):
        name = f"test/{number}" if number > 13 else f"train/{number}"
        add_frames(root / name, 15 * number, count=4)
        write(root / f"{name}.txt", f"<b>café {number % 5}")
    return root


@pytest.fixture(scope="module")
def flags(root):
    return [*SMALL, "--image_text_folder", root, "--val_share", 0.35]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    said = run(*flags, *BUSY, "--out_dir", folder)
    assert "also hold the module" not in said.text and said.text.count("next: ") == 1
    assert next_command(said).checkpoint == str(folder)
    return folder


def test_both_stages_leave_their_records(trained):
    for folder, name, baseline in [
        (trained, "val/msm", "val/msm_baseline"),
        (trained / "vqgan", "val/psnr", "val/psnr_mean_frame"),
    ]:
        first, *_, last, test = read_rows(folder)
        assert first["step"] == 0 and first.keys() == last.keys() and first[name] != last[name]
        assert newest(folder)["progress"]["baselines"][name][0] == last[baseline]
        assert name.replace("val", "test") in test
        assert last[f"{name}_low"] < last[name] < last[f"{name}_high"]
        page = (folder / "report.html").read_text(encoding="utf-8")
        assert "9 training and 5 validation videos" in page and f"<li><b>{name} " in page
    low, rel, high = (column(trained, f"val/rel_acc{end}")[-1] for end in ("_low", "", "_high"))
    assert low <= rel <= high and high - low > 0.4, "of five clips at most"
    assert column(trained, "test/clips") == [2] and column(trained, "val/clips") == [5, 5]
    assert ["discriminator" in row for row in read_rows(trained / "vqgan")[1:3]] == [False, True]
    row = read_rows(trained)[1]
    total = 7 * row["msm"] + 0.5 * row["rel"] + 0.5 * row["vid"] + 0.7 * row["dis"]
    assert row["loss"] == pytest.approx(total)
    page = (trained / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;café" in page and "<b>café" not in page and "data:image/gif" in page
    weights = newest(trained)["model"]
    for key, value in newest(trained / "vqgan")["model"].items():
        assert torch.equal(weights[f"vae.{key}"], value)


def test_load_leaves_the_program_alone(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["program.py", "--unknown"])
    monkeypatch.setattr(os, "fork", None)
    states = torch.get_rng_state(), random.getstate()

    maker = mmvid.load(trained)
    (clip,) = maker.predict(["café 1"])
    assert clip.shape == (2, 24, 24, 3) and clip.dtype == np.uint8
    assert not np.array_equal(maker.predict(["café 1"], seed=1, mp_T=1)[0], clip)
    assert np.array_equal(maker.predict(["café 1"])[0], clip)
    assert maker.predict([]) == [] and isinstance(maker.model, mmvid.MaskedModel)
    assert not os.listdir(tmp_path) and not capsys.readouterr().out
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]


def test_predict_names_what_is_wrong(trained):
    maker, image = mmvid.load(trained), Image.new("RGB", (30, 24))
    for prompts, options, named in [
        ("a", {}, "takes a list"),
        (["a", " "], {}, r"prompts\[1\]"),
        ([image], {}, r"prompts\[0\]"),
        (["a"], {"controls": image}, "an entry for each prompt"),
        (["a", "b"], {"controls": [image]}, "an entry for each prompt"),
        (["a"], {"controls": [[image, image]]}, "the model takes 1"),
        (["a"], {"controls": [3]}, "an entry for each prompt"),
        (["a"], {"controls": ["missing.png"]}, "cannot read missing.png"),
        (["a"], {"temperature": 0}, "temperature"),
        (["a"], {"long_mode": "slow"}, "long_mode"),
        (["a"], {"depth": 3}, "the options of predict"),
    ]:
        with pytest.raises(UserError, match=named):
            maker.predict(prompts, **options)
    with pytest.raises(UserError, match="holds only a VQGAN"):
        mmvid.load(trained / "vqgan")


def test_a_program_gets_the_frames_that_it_kept(trained, root, capsys):
    maker, options = mmvid.load(trained), {"controls": [root / "train/1/0.png"]}
    (plain,) = maker.predict(["café 1"], **options)
    (longer,) = maker.predict(["café 1"], long_mode="long", t_repeat=3, **options)
    assert "--pc_prob" in capsys.readouterr().err
    (slower,) = maker.predict(["café 1"], long_mode="interp", **options)
    assert len(longer) == len(slower) == 4
    np.testing.assert_allclose(np.stack([longer[:2], slower[::2]]), [plain, plain], atol=1)

    options |= {"source_clip": root / "train/3", "frame_step": 2}
    real = read_source(Namespace(**vars(maker.args) | options))
    assert real[:, 1, 0, 0].tolist() == [0, 40]
    expected = maker.model.vae.decode(maker.model.vae.encode(real)).permute(0, 2, 3, 1)
    (between,) = maker.predict(["café 1"], long_mode="interp", **options)
    np.testing.assert_allclose(between[::2], expected, atol=1)


def test_baselines_come_from_the_training_set(trained, flags):
    args = mmvid.parse_args([*map(str, flags), "--msm_strategy_prob", "0,1,0,0", "--deterministic"])
    args.resume_from = None
    sets = data.read_training_data(args)
    train, val = (
        torch.stack([videos.main_footage.read(index, range(4)) for index in range(len(videos))])
        for videos in sets[:2]
    )
    mean = train.float().mean((0, 1))
    torch.testing.assert_close(
        torch.tensor(newest(trained / "vqgan")["about"]["mean_frame"]).float(),
        mean,
        atol=0.5,
        rtol=0,
    )
    error = ((val.flatten(0, 1)[::4] - mean) / 255).square().mean()  # --eval_num frames
    psnr = pytest.approx(-10 * math.log10(error), abs=0.02)
    assert column(trained / "vqgan", "val/psnr_mean_frame") == [psnr] * 2

    model = mmvid.load(trained).model
    counts = model.vae.encode(train).flatten().bincount(minlength=model.codes)
    assert newest(trained)["about"]["code_counts"] == counts.tolist()
    expected = -((counts + 1) / (counts + 1).sum()).log()[model.vae.encode(val[:, :2])].mean()
    samples = mmvid.Samples(sets.val, model, args, training=False)
    found = mmvid.evaluate(model, samples, {"code_counts": counts.tolist()}, args)["msm_baseline"]
    assert found == pytest.approx(float(expected))


def test_a_run_folder_means_its_best_checkpoint(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    best = checkpoint.load(folder / "best.pt") | {"step": 1}
    table = best["model"]["image_emb.weight"].neg_()
    checkpoint.save(folder / "best.pt", best)
    assert mmvid.load(folder).model.image_emb.weight.equal(table)


def assert_written(maker, clips, folder):
    """GIF and MP4 files lose detail, so the clips are written too, and the bytes compared."""
    gifs = sorted(folder.glob("*.gif"))
    args = Namespace(**vars(maker.args) | {"output": folder / "again", "n_per_sample": 1})
    writer = Clips([("clip", [])], maker.model, args)
    for clip, gif in zip(clips, gifs, strict=True):
        writer.write(0, clip)
        for file in writer.files(0):
            assert file.read_bytes() == gif.with_suffix(file.suffix).read_bytes()


def last_scores(folder):
    *_, row = (row for row in read_rows(folder) if any(name.startswith("val/") for name in row))
    if "val/msm" in row:  # the best is a run's, and no score of a model
        assert row.pop("val/best_msm") == min(column(folder, "val/msm")[1:])
    return {name: value for name, value in row.items() if name != "step"}


@pytest.mark.slow
def test_an_export_evaluates_and_predicts_as_load_does(trained, root, tmp_path):
    run("--mode", "export", "--checkpoint", trained, "--output", tmp_path)
    model = ["--checkpoint", tmp_path / "model.safetensors"]
    assert run("--mode", "eval", *model).metrics == last_scores(trained)
    assert run("--mode", "eval", *model, "--val_folder", root / "train").metrics["val/clips"] == 5

    first, second = root / "train/3/0.png", root / "train/9/1.png"
    write(tmp_path / "p.csv", f"prompt,control1\ncafé 1,{first}\n../an unseen 🐶,\nnew,{second}\n")
    options = {"seed": 7, "batch_size": 2, "top_k": 9, "mp_T": 3, "mp_B": 2, "pnag_dynamic": True}
    asked = [*(f"--{name}={value}" for name, value in options.items()), "--nproc", 2]
    run("--mode", "predict", *model, *asked, "--input", tmp_path / "p.csv", "--output", tmp_path)
    assert "0001_an-unseen_0,../an unseen 🐶" in (tmp_path / "generated.csv").read_text("utf-8")
    maker, prompts = mmvid.load(trained), ["café 1", "../an unseen 🐶", "new"]
    assert_written(
        maker, maker.predict(prompts, controls=[first, None, [second]], **options), tmp_path
    )
    in_memory = [Image.open(first), [], np.array(Image.open(second))]
    assert_written(maker, maker.predict(prompts, controls=in_memory, **options), tmp_path)


# Runs the script, and kills it when it is about to write its fifth clip.
DYING = """
import os, runpy, signal, sys
from common.methods.mmvid.predict import Clips

write = Clips.write
Clips.write = lambda self, index, clip: (
    os.kill(os.getpid(), signal.SIGKILL) if index == 4 else write(self, index, clip)
)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_a_stopped_prediction_goes_on_and_keeps_the_users_files(trained, tmp_path):
    def contents(folder):
        return {path.name: path.read_bytes() for path in (tmp_path / folder).glob("[!.]*")}

    write(tmp_path / "p.txt", "one\ntwo\nthree\n")
    asked = ["--mode", "predict", "--checkpoint", trained, "--input", tmp_path / "p.txt"]
    asked += ["--n_per_sample", 2, "--batch_size", 3, "--output"]
    run(*asked, tmp_path / "whole")
    write(tmp_path / "dying.py", DYING)
    script = helpers.ROOT / "train_mmvid.py"
    helpers.run(tmp_path / "dying.py", script, *asked, tmp_path / "broken", code=-signal.SIGKILL)
    changed = shutil.copytree(tmp_path / "broken", tmp_path / "changed")
    assert len(run(*asked, tmp_path / "broken").stdout.splitlines()) == 3
    assert contents("broken") == contents("whole") and len(contents("whole")) == 13
    (changed / "0000_one_0.mp4").unlink()
    assert "0000_one_0" in run(*asked, changed, code=2).stderr

    write(tmp_path / "mine/0002_three_1.gif", "mine")
    assert "0002_three_1.gif" in run(*asked, tmp_path / "mine", code=2).stderr
    assert contents("mine") == {"0002_three_1.gif": b"mine"}


@pytest.mark.slow
def test_the_plateau_schedule_sees_every_pass_of_an_update(flags, trained, tmp_path):
    passes = ["--gradient_accumulation_steps", 2, "--iters", 2, "--vae_path", trained / "vqgan"]
    run(*flags, *BUSY, *passes, "--out_dir", tmp_path)
    assert newest(tmp_path)["rate"]["best"] == pytest.approx(sum(column(tmp_path, "loss")) / 2)


@pytest.mark.slow
def test_two_ranks_give_the_same_losses(flags, trained, tmp_path):
    machine = ["--nproc", 2, "--shard_optimizer", "--cache_dir", tmp_path / "cache"]
    run(*flags, *BUSY, *machine, "--out_dir", tmp_path)
    for stage in ("vqgan", ""):
        for one, two in zip(read_rows(trained / stage), read_rows(tmp_path / stage), strict=True):
            assert two == pytest.approx(one, rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_a_run_that_stops_in_either_stage_goes_on(flags, trained, tmp_path):
    folder, fault = tmp_path / "logs/foo", {"signal_at_pass": 2, "signal": "SIGTERM", "to": "rank"}
    named = [*flags, *BUSY, "--name", "foo", "--log_root", folder.parent]
    said = helpers.run_faulty(fault, "train_mmvid.py", *named, code=75).text
    assert newest(folder / "vqgan")["step"] < 4 and said.rstrip().endswith(f"--resume {folder}")
    said = run("--resume", folder, "--out_dir", tmp_path / "branch").stdout
    assert f"resuming from {folder / 'vqgan'}" in said
    run("--name", "foo", "--resume", 1, "--stop_after", 3, cwd=tmp_path)
    run(*named, "--workers", 1, "--token_cache", 0)
    for result in (folder, tmp_path / "branch"):
        assert_same_run(trained / "vqgan", result / "vqgan")
        assert_same_run(trained, result)


@pytest.mark.slow
def test_the_vqgan_as_a_run_of_its_own(flags, trained, tmp_path):
    own = [*flags, "--iters", 4, "--out_dir", tmp_path]
    assert "next: " not in run(*own, "--mode", "train_vae", "--stop_after", 2).text
    assert "train_vae" in run(*own, code=2).text
    then = next_command(run("--resume", tmp_path))
    assert (then.mode, then.vae_path, then.image_size) == ("train", str(tmp_path), 24)
    assert (then.image_text_folder, then.val_share) == (str(flags[-3]), 0.35)
    assert_same_run(trained / "vqgan", tmp_path)
    assert run("--mode", "eval", "--checkpoint", tmp_path).metrics == last_scores(tmp_path)


@pytest.mark.slow
def test_data_may_move_and_starting_files_go_but_no_frame_may_change(
    flags, trained, root, tmp_path
):
    first, start = (shutil.copytree(x, tmp_path / x.name) for x in (root, trained / "vqgan"))
    write(start / "merges.txt", "\n".join(["#version", *newest(trained)["about"]["merges"]]))
    flags = [*flags, *BUSY, "--vae_path", start, "--bpe_path", start / "merges.txt"]
    flags += ["--out_dir", tmp_path / "run", "--image_text_folder"]
    run(*flags, first, "--stop_after", 2)
    shutil.rmtree(start)
    moved = first.rename(tmp_path / "moved")
    shutil.copy(root / "test/15/0.png", moved / "test/14/3.png")
    assert "video contents" in run(*flags, moved, code=2).stderr
    shutil.copy(root / "test/14/3.png", moved / "test/14/3.png")
    run(*flags, moved)
    assert read_rows(tmp_path / "run") == read_rows(trained)


@pytest.mark.slow
def test_the_export_and_the_first_stage_keep_the_users_files(flags, trained, tmp_path):
    export = ["--mode", "export", "--checkpoint", trained, "--output"]
    for name, command in {
        "model.safetensors": export,
        "vqgan/config.yaml": [*flags, "--out_dir"],
    }.items():
        write(tmp_path / name, "mine")
        assert name in run(*command, tmp_path, code=2).stderr
        assert (tmp_path / name).read_text() == "mine"


def test_a_stopped_prediction_knows_its_control_images_by_content(trained, root, tmp_path):
    maker = mmvid.load(trained)
    paths = [
        root / "train/1/0.png",
        shutil.copy(root / "train/1/0.png", tmp_path),
        root / "train/2/0.png",
    ]
    first, moved, other = (
        list(Clips([("a", [x])], maker.model, maker.args).identity()) for x in paths
    )
    assert first == moved != other


def replaced(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


@pytest.mark.slow
def test_a_copy_with_its_own_model_loss_and_sampler(flags, trained, tmp_path):
    source = (helpers.ROOT / "train_mmvid.py").read_text()
    gain = "self.gain = nn.Parameter(torch.ones(()))"
    size = 'terms["size"] = logits["msm"].square().mean(-1), x["masked"]'
    for old, new in {
        "self.insert_sep = args.insert_sep": f"self.insert_sep = args.insert_sep; {gain}",
        "video = self.image_emb(tokens)": "video = self.gain * self.image_emb(tokens)",
        "    return terms\n": f"    {size}\n    return terms\n",
        '"dis": args.beta_dis}': '"dis": args.beta_dis, "size": 3}',
        'return batch["text"]': 'print("own prefix"); return batch["text"]',
        "return model.vae.decode(video)": "return 0 * model.vae.decode(video)",
    }.items():
        source = replaced(source, old, new)
    script, folder = tmp_path / "idea.py", tmp_path / "run"
    script.write_text(source)

    helpers.run(script, *flags, "--vae_path", trained, "--iters", 2, "--out_dir", folder)
    row = read_rows(folder)[1]
    total = 7 * row["msm"] + 0.5 * row["rel"] + 0.5 * row["vid"] + 3 * row["size"]
    assert row["size"] > 0 and row["loss"] == pytest.approx(total)
    helpers.run(script, "--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    assert checkpoint.load(tmp_path / "model.safetensors")["model"]["gain"] != 1
    model = ["--checkpoint", tmp_path / "model.safetensors"]
    metrics = helpers.run(script, "--mode", "eval", *model).metrics
    assert metrics == last_scores(folder)
    asked = ["--mode", "predict", *model, "--input", "a", "--output", tmp_path]
    assert "own prefix" in helpers.run(script, *asked).text
    assert Image.open(tmp_path / "0000_a_0.gif").convert("L").getextrema() == (0, 0)
    assert "gain" in run(*asked, code=2).text
    assert not runpy.run_path(script)["load"](folder).predict(["a"])[0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        "--ar --visual --rand_visual --gradient_accumulation_steps 2",
        "--beta_rel 0 --random_resize_crop_lower_ratio 0.5 --optimizer adamw --weight_decay 0.1",
        "--negvc --controls frame clip:1 --insert_sep --visual_aug_mode motion_color --cvae_path",
    ],
)
def test_variants_on_two_ranks(flags, trained, tmp_path, variant):
    second = [trained / "vqgan"] if variant.endswith("path") else []
    flags = [*flags, "--vae_path", trained / "vqgan", *variant.split(), *second]
    run(*flags, "--out_dir", tmp_path / "one")
    run(*flags, "--out_dir", tmp_path / "two", "--nproc", 2)
    expected = pytest.approx(column(tmp_path / "one", "loss"), rel=1e-4)
    assert column(tmp_path / "two", "loss") == expected
    assert mmvid.load(tmp_path / "two").predict(["a"])[0].shape == (2, 24, 24, 3)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["--fp16", "--precision bf16 --ar --grad_checkpointing"])
def test_mixed_precision_keeps_float32_weights(flags, tmp_path, variant):
    lengths = ["--vae_iters", 14, "--iters", 14]
    run(*flags, "--visual", *lengths, *variant.split(), "--out_dir", tmp_path)
    for folder in (tmp_path, tmp_path / "vqgan"):
        weights = [value for value in newest(folder)["model"].values() if value.is_floating_point()]
        assert all(value.dtype == torch.float32 and value.isfinite().all() for value in weights)
        assert newest(folder)["optimizer"]["state"], "no update was made"


@pytest.mark.slow
def test_fine_tuning_adds_controls_and_outlives_its_start(flags, trained, tmp_path):
    start, tuned = shutil.copytree(trained, tmp_path / "start"), tmp_path / "tuned"
    tuning = ["--preset", "tiny", *flags[-4:], "--batch_size", 4, "--log_every", 1, "--n_sample", 0]
    tuning += ["--dalle_path", start, "--controls", "frame", "clip:0", "--start_iter", 8]
    tuning += ["--iters", 10, "--learning_rate", 1e-5, "--out_dir", tuned]
    assert "fresh weights in visual_pos_emb.1" in run(*tuning, "--stop_after", 9).text
    before, after = newest(start)["model"], newest(tuned)["model"]
    torch.testing.assert_close({name: after[name] for name in before}, before, atol=1e-4, rtol=0)
    assert "does not fit" in run(*tuning, "--ar", "--out_dir", tmp_path / "other", code=2).stderr
    shutil.rmtree(start)
    run(*tuning)
    assert column(tuned, "step")[:3] == [8, 9, 10]


@pytest.mark.slow
def test_a_published_file_predicts_exports_and_is_fine_tuned(flags, tmp_path):
    dalle = write_dalle(tmp_path / "dalle.pt", "--visual --insert_sep")
    write(tmp_path / "merges.txt", "#version\na b\n")
    with pytest.raises(UserError, match="--bpe_path"):
        mmvid.load(dalle)
    (clip,) = mmvid.load(dalle, bpe_path=tmp_path / "merges.txt").predict(["ab"])
    source = ["--dalle_path", dalle, "--bpe_path", tmp_path / "merges.txt"]
    run("--mode", "export", *source, "--output", tmp_path)
    export = tmp_path / "model.safetensors"
    assert np.array_equal(mmvid.load(export).predict(["ab"])[0], clip)
    tuning = ["--preset", "tiny", *flags[-4:], "--iters", 2, "--batch_size", 2, "--n_sample", 0]
    run(*tuning, "--dalle_path", export, "--out_dir", tmp_path / "run")
    saved = newest(tmp_path / "run")
    assert saved["args"]["mask_sep"] and saved["about"]["merges"] == ["a b"]


def write_language_model(folder, seed):
    transformers = pytest.importorskip("transformers")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] clip 0 1 2 3 4".split()
    write(folder / "vocab.txt", "\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=8, **sizes)
    torch.manual_seed(seed)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["--negvc --text_emb_bottleneck 8", "--ar"])
def test_a_language_model_is_stored_once_and_in_an_export(flags, trained, tmp_path, variant):
    words, folder = tmp_path / "words", tmp_path / "run"
    write_language_model(words, seed=0)
    flags = [*flags, "--vae_path", trained, "--fixed_language_model", words, *variant.split()]
    run(*flags, "--out_dir", folder, "--stop_after", 2)
    assert not any("language_model" in name for name in newest(folder)["model"])
    shutil.rmtree(words)
    run(*flags, "--out_dir", folder)
    run("--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    export = tmp_path / "model.safetensors"
    with mock.patch("common.distributed.barrier", side_effect=AssertionError("it waits for ranks")):
        assert np.array_equal(*(mmvid.load(path).predict(["clip 1"]) for path in (folder, export)))

    write_language_model(words, seed=1)
    args = parse(f"--mode eval --checkpoint {export} --fixed_language_model {words}")
    with pytest.raises(UserError, match="other weights"):
        mmvid.eval_checkpoint(args)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["T5", "CLIP"])
def test_the_part_of_a_larger_model_that_reads_text(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = sizes if kind == "T5" else {"text_config": sizes, "vision_config": sizes}
    whole = transformers.AutoModel.from_config(getattr(transformers, f"{kind}Config")(**sizes))
    whole.eval().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="lacks its tokeniser"):
        LanguageModel(str(tmp_path))
    write_language_model(tmp_path / "words", seed=0)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "words").save_pretrained(tmp_path)

    text = LanguageModel(str(tmp_path))
    ids = torch.tensor([text.row("clip 1", 6)])
    encoder = whole.encoder if kind == "T5" else whole.text_model
    wanted = encoder(ids[ids != PAD][None]).last_hidden_state.mean(1)
    for each in (text, LanguageModel("gone", text.pack())):
        torch.testing.assert_close(each.embed(ids), wanted)
        assert each.fingerprint == text.fingerprint


@pytest.mark.slow
def test_a_language_model_fails_before_the_first_stage(flags, tmp_path):
    write_language_model(tmp_path / "words", seed=0)  # it has 512 positions
    flags = [*flags, "--fixed_language_model", tmp_path / "words", "--text_seq_len", 600]
    assert "cannot encode 600 tokens" in run(*flags, "--out_dir", tmp_path / "run", code=2).stderr
    assert not (tmp_path / "run/vqgan").exists()


@pytest.mark.slow
def test_a_real_language_model():
    pytest.importorskip("transformers")
    try:
        text = LanguageModel("sentence-transformers/all-MiniLM-L6-v2")
    except UserError as error:
        pytest.skip(str(error))
    lines = ["a dog runs", "a puppy is running", "tax law " * 20]
    ids = torch.tensor([text.row(line, 12) for line in lines])
    dog, puppy, law = features = text.embed(ids)
    assert dog.shape == (384,) and dog @ puppy > 2 * abs(dog @ law)
    torch.testing.assert_close(text.embed(ids[:1, ids[0] != PAD]), features[:1], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_perceptual_loss_and_kid(flags, root, tmp_path):
    backbone, folder = write_backbone(tmp_path / "net"), tmp_path / "run"
    flags = [*flags, "--image_text_folder", root / "train", "--iters", 2, "--out_dir", folder]
    flags += ["--perceptual", backbone, "--kid_backbone", backbone]
    assert "also hold the module" not in run(*flags, "--nproc", 2).text
    row, last = read_rows(folder / "vqgan")[1], last_scores(folder)
    assert row["loss"] == pytest.approx(1.25 * row["pixel"] + row["codebook"])
    assert len({last[f"val/{name}"] for name in ("kid", "kid_reconstructed", "kid_real")}) == 3
    asked = ["--mode", "eval", "--checkpoint", folder]
    assert run(*asked).metrics == pytest.approx(last, rel=1e-3, abs=1e-6)
    write_backbone(tmp_path / "net", seed=1)
    assert "--perceptual" in run("--resume", folder / "vqgan", code=2).stderr
    shutil.rmtree(backbone)
    assert "val/kid" not in run(*asked, "--kid_backbone", "none").metrics


@pytest.mark.slow
def test_stages_that_learned_nothing_say_so(flags, tmp_path):
    rates = ["--vae_learning_rate", 1e-9, "--learning_rate", 1e-9, "--iters", 2]
    said = run(*flags, *rates, "--out_dir", tmp_path).stderr
    for stage, name in (("vqgan", "psnr"), ("", "msm")):
        page = (tmp_path / stage / "report.html").read_text()
        assert all(f"nothing: val/{name}" in text for text in (said, page))


@pytest.mark.slow
def test_the_vqgan_counts_bad_files_against_videos_not_frames(flags, root, tmp_path):
    videos = shutil.copytree(root / "train", tmp_path / "videos")
    for number in range(3):  # of 14 videos, and of 56 frames
        (videos / f"{number}/1.png").write_bytes(b"broken %d" % number)
    flags = [*flags, "--image_text_folder", videos, "--val_folder", root / "test", "--iters", 14]
    said = run(*flags, "--mode", "train_vae", "--out_dir", tmp_path / "run", code=2).stderr
    assert "of 14 files cannot be read" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("--perceptual no_such_net", "--perceptual"),
        ("--kid_backbone resnet18 --eval_num 3", "needs 4 clips"),
        ("--which_transformer openai_clip_text", "--openai_clip_model_path"),
        ("--visual --vc_mode mask_8x8", "--vc_mode"),
        ("--controls mask", "--controls"),
    ],
)
def test_mistakes_are_refused_before_the_first_stage(flags, tmp_path, mistake, named):
    assert named in run(*flags, *mistake.split(), "--out_dir", tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_published_size_takes_a_step():
    model, args = benchmark.build("--negvc")
    batch = {name: value[2:3] for name, value in benchmark.published_batch("cpu").items()}
    batch["negative_text"] = batch["text"] + 1
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
    before = model.transformer.resblocks[0].attn.in_proj_weight.clone()
    x = mmvid.prepare(batch, model, training=True)
    loss, means = mmvid.training_loss(mmvid.loss_terms(model(x), x, model, True), args)
    loss.backward()
    optimizer.step()
    after = model.transformer.resblocks[0].attn.in_proj_weight
    assert all(0 < means[name] < 10 for name in model.terms)
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.skipif("FULL_DEMO" not in os.environ, reason="takes 15 minutes: set FULL_DEMO=1")
def test_the_demo_draws_its_digit(tmp_path):
    command = [sys.executable, helpers.ROOT / "train_mmvid.py", "--out_dir", tmp_path]
    subprocess.run(command, env=helpers.environment(), check=True)
    first, *_, last = read_rows(tmp_path)
    assert first["val/digit_acc"] < 0.2 and last["val/digit_acc"] >= 0.8
    assert last["val/digit_acc_real"] > 0.9
    assert min(last["val/colour_acc"], last["val/direction_acc"]) >= 0.95
