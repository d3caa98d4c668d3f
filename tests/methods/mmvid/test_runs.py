"""The real command line: both stages, resuming, two ranks, prediction and the published size."""

import os
import random
import runpy
import shutil
import signal
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.footage import write_clip
from common.methods.mmvid.model import Transformer
from common.methods.mmvid.text import PAD, LanguageModel
from tests import helpers
from tests.benchmarks import mmvid as benchmark
from tests.helpers import assert_same_run, column, newest, read_rows
from tests.methods.mmvid.test_data import add_frames, write
from tests.methods.mmvid.test_script import published_model

SMALL = """--preset tiny --image_size 24 --num_targets 2 --ch 4 --ch_mult 1 1 1 1 --norm_groups 2
--n_embed 16 --vae_iters 4 --vae_batch_size 4 --disc_weight 0.8 --disc_start 1 --disc_width 2
--restart_every 2 --dim 16 --depth 1 --heads 2 --iters 20 --batch_size 4 --lr_scheduler_warmup 2
--log_every 1 --eval_num 5 --mp_T 2 --n_sample 2 --n_per_sample 1 --text_seq_len 12""".split()
# Everything whose draws or counts could depend on the world size, or on a restart.
BUSY = """--visual --rand_visual --beta_dis 0.7 --debug --lr_scheduler reducelronplateau
--lr_scheduler_every 2""".split()
LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run(*flags, **options):
    return helpers.run("train_mmvid.py", *flags, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for number in range(14):
        add_frames(root / str(number), 18 * number, count=3)
        write(root / f"{number}.txt", f"<b>café {number % 5}")
    return [*SMALL, "--image_text_folder", root, "--val_share", 0.35]


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert "a VQGAN is trained first" in run(*data, *BUSY, "--out_dir", folder).text
    return folder


def test_both_stages_leave_their_records(trained):
    last, stage = read_rows(trained)[-1], read_rows(trained / "vqgan")
    assert {"val/msm", "val/msm_baseline", "val/rel_acc", "val/vid_acc"} <= last.keys()
    assert {"val/psnr", "val/codes_used"} <= stage[-1].keys() and last["val/clips"] == 5
    assert ["discriminator" in row for row in stage[1:3]] == [False, True]
    row = read_rows(trained)[1]
    total = 7 * row["msm"] + 0.5 * row["rel"] + 0.5 * row["vid"] + 0.7 * row["dis"]
    assert row["loss"] == pytest.approx(total)
    assert all(f"  {name} " in (trained / "log.txt").read_text() for name in mmvid.TERMS)
    page = (trained / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;café" in page and "<b>" not in page and "data:image/gif" in page
    weights = newest(trained)["model"]
    for key, value in newest(trained / "vqgan")["model"].items():
        assert torch.equal(weights[f"vae.{key}"], value)


def test_both_stages_score_the_untrained_model_and_draw_baselines(trained):
    for folder, name, baseline in [
        (trained, "val/msm", "val/msm_baseline"),
        (trained / "vqgan", "val/psnr", "val/psnr_mean_frame"),
    ]:
        first, *_, last = read_rows(folder)
        assert first["step"] == 0 and first.keys() == last.keys() and first[name] != last[name]
        assert newest(folder)["progress"]["baselines"][name][0] == last[baseline]
    assert newest(trained)["progress"]["baselines"]["val/rel_acc"][0] == 0.5
    assert checkpoint.load(trained / "best.pt")["step"] == 20


def assert_written(clips, folder):
    """GIF and MP4 files lose detail, so the clips are written too, and the bytes compared."""
    for number, (clip, gif) in enumerate(zip(clips, sorted(folder.glob("*.gif")), strict=True)):
        stem = folder / "again" / str(number)
        write_clip(stem, torch.from_numpy(clip).permute(0, 3, 1, 2), fps=4.0)
        for suffix in (".gif", ".mp4"):
            assert stem.with_suffix(suffix).read_bytes() == gif.with_suffix(suffix).read_bytes()


@pytest.mark.slow
def test_load_gives_the_frames_of_mode_predict(trained, data, tmp_path):
    first, second = data[-3] / "3" / "0.png", data[-3] / "9" / "1.png"
    write(tmp_path / "prompts.csv", f"prompt,control1\ncafé 1,{first}\ncafé 2,\nnew,{second}\n")
    options = {"seed": 7, "batch_size": 2, "temperature": 2.0, "top_k": 9, "mp_T": 3, "mp_B": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--input", tmp_path / "prompts.csv", "--output", tmp_path, "--pnag_dynamic"]
    run("--mode", "predict", "--checkpoint", trained, *flags)

    maker, prompts = mmvid.load(trained), ["café 1", "café 2", "new"]
    clips = maker.predict(prompts, controls=[first, None, [second]], pnag_dynamic=True, **options)
    assert_written(clips, tmp_path)
    in_memory = [Image.open(first), [], np.array(Image.open(second))]
    again = maker.predict(prompts, controls=in_memory, pnag_dynamic=True, **options)
    assert np.array_equal(again, clips)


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
        (["a", "b"], {"controls": [image]}, "1 entries, for 2 prompts"),
        (["a"], {"controls": [[image, image]]}, "the model takes 1"),
        (["a"], {"controls": [3]}, r"controls\[0\]"),
        (["a"], {"controls": ["missing.png"]}, "cannot read missing.png"),
        (["a"], {"temperature": 0}, "temperature"),
        (["a"], {"seed": -1}, "seed"),
        (["a"], {"depth": 3}, "depth is none of the options"),
    ]:
        with pytest.raises(UserError, match=named):
            maker.predict(prompts, **options)
    with pytest.raises(UserError, match="holds only a VQGAN"):
        mmvid.load(trained / "vqgan")


def write_language_model(folder, seed):
    transformers = pytest.importorskip("transformers")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] clip 0 1 2 3 4".split()
    write(folder / "vocab.txt", "\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=8, **sizes)
    torch.manual_seed(seed)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)


OFFLINE = """
import sys
import numpy as np
import train_mmvid

output, *sources = sys.argv[1:]
np.save(output, [train_mmvid.load(source).predict(["clip 1"])[0] for source in sources])
"""


def assert_loads_offline(folder, scratch):
    """The run, its checkpoint and its export, in a new process with no network or model cache."""
    flags = ["--checkpoint", folder, "--output", scratch]
    run("--mode", "predict", *flags, "--input", "clip 1")
    run("--mode", "export", *flags)
    write(scratch / "offline.py", OFFLINE)
    sources = [folder, checkpoint.find(folder), scratch / "model.safetensors"]
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "empty")}
    process = helpers.start(scratch / "offline.py", scratch / "clips.npy", *sources, env=env)
    said = process.communicate()[0]
    assert process.returncode == 0, said
    clips = np.load(scratch / "clips.npy")
    assert (clips == clips[0]).all()
    assert_written(clips[:1], scratch)


@pytest.mark.slow
def test_load_needs_none_of_the_files_that_a_run_began_with(data, trained, tmp_path):
    sources = tmp_path / "sources"
    shutil.copytree(data[-3], sources / "videos")
    shutil.copytree(trained / "vqgan", sources / "vqgan")
    write_language_model(sources / "words", seed=0)
    blocks = Transformer(16, 1, 2).state_dict()
    torch.save({f"visual.transformer.{key}": x for key, x in blocks.items()}, sources / "clip.pt")
    flags = [*data, "--image_text_folder", sources / "videos", "--vae_path", sources / "vqgan"]
    flags += ["--which_transformer", "openai_clip_visual", "--heads", 2, "--iters", 2]
    flags += ["--openai_clip_model_path", sources / "clip.pt"]
    run(*flags, "--fixed_language_model", sources / "words", "--out_dir", tmp_path / "run")
    shutil.rmtree(sources)
    assert_loads_offline(tmp_path / "run", tmp_path)

    alone = shutil.copy(tmp_path / "run" / "best.pt", tmp_path)
    with pytest.raises(UserError, match=r"has no language_model-\*\.pt"):
        mmvid.load(alone)


def test_two_ranks_give_the_same_losses(data, trained, tmp_path):
    machine = ["--nproc", 2, "--shard_optimizer", "--cache_dir", tmp_path / "cache"]
    run(*data, *BUSY, *machine, "--out_dir", tmp_path)
    for stage in ("vqgan", ""):
        for one, two in zip(read_rows(trained / stage), read_rows(tmp_path / stage), strict=True):
            assert two == pytest.approx(one, rel=1e-4, abs=1e-6)


def test_resuming_is_exact(data, trained, tmp_path):
    run(*data, *BUSY, "--out_dir", tmp_path, "--stop_after", 3)
    assert (newest(tmp_path)["step"], newest(tmp_path / "vqgan")["step"]) == (3, 4)
    run("--resume", tmp_path, "--workers", 1, "--token_cache", 0)
    assert_same_run(trained, tmp_path)


@pytest.mark.slow
def test_a_published_name_resumes_with_the_stored_settings(data, trained, tmp_path):
    folder = tmp_path / "logs" / "foo"
    run(*data, *BUSY, "--name", "foo", "--stop_after", 3, cwd=tmp_path)
    run("--name", "foo", "--resume", 1, "--stop_after", 4, cwd=tmp_path)
    assert newest(folder)["step"] == 4
    run("--name", "foo", "--log_root", folder.parent, "--resume", 1, "--stop_after", 5)
    assert newest(folder)["step"] == 5
    write(tmp_path / "flags.yaml", f"name: foo\nlog_root: {folder.parent}\nresume: true\n")
    run("--config", tmp_path / "flags.yaml")
    assert_same_run(trained, folder)


def test_resume_false_does_not_continue_a_vqgans_run(data, trained, tmp_path):
    folder = shutil.copytree(trained / "vqgan", tmp_path / "vqgan")
    flags = [*data, *BUSY, "--iters", 4, "--learning_rate", 1e-3, "--out_dir", folder]
    assert "holds a VQGAN" in run(*flags, "--resume", "false", code=2).text


def replaced(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


@pytest.mark.slow
def test_a_copy_with_its_own_model_loss_and_sampler(data, trained, tmp_path, monkeypatch):
    source = (helpers.ROOT / "train_mmvid.py").read_text()
    gain = "self.gain = nn.Parameter(torch.ones(()))"
    size = 'terms["size"] = logits["msm"].square().mean(-1), x["masked"]'
    for old, new in {
        "self.insert_sep = args.insert_sep": f"self.insert_sep = args.insert_sep; {gain}",
        "video = self.image_emb(tokens)": "video = self.gain * self.image_emb(tokens)",
        "    return terms\n": f"    {size}\n    return terms\n",
        "args.beta_dis * dis": 'args.beta_dis * dis + 3 * means["size"]',
        'return batch["text"]': 'print("own prefix"); return batch["text"]',
        " sampling, vqgan_stage\n": " vqgan_stage\nimport sampling\n",
    }.items():
        source = replaced(source, old, new)
    script, folder = tmp_path / "idea.py", tmp_path / "run"
    script.write_text(source)
    sampler = (helpers.ROOT / "common/methods/mmvid/sampling.py").read_text()
    black = replaced(sampler, "return model.vae.decode", "return 0 * model.vae.decode")
    (tmp_path / "sampling.py").write_text(black)

    helpers.run(script, *data, "--vae_path", trained, "--iters", 2, "--out_dir", folder)
    row = read_rows(folder)[1]
    total = 7 * row["msm"] + 0.5 * row["rel"] + 0.5 * row["vid"] + 3 * row["size"]
    assert row["size"] > 0 and row["loss"] == pytest.approx(total)
    helpers.run(script, "--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    assert checkpoint.load(tmp_path / "model.safetensors")["model"]["gain"] != 1
    model = ["--checkpoint", tmp_path / "model.safetensors"]
    metrics = helpers.run(script, "--mode", "eval", *model).metrics
    assert metrics | {"step": 2} == read_rows(folder)[-1]
    asked = ["--mode", "predict", *model, "--input", "a", "--output", tmp_path]
    assert "own prefix" in helpers.run(script, *asked).text
    assert Image.open(tmp_path / "0000_a_0.gif").convert("L").getextrema() == (0, 0)
    assert "gain" in run(*asked, code=2).text
    monkeypatch.syspath_prepend(tmp_path)
    assert not runpy.run_path(script)["load"](folder).predict(["a"])[0].any()


def test_a_checkpoint_alone_predicts_and_evaluates(trained, data, tmp_path):
    run("--mode", "export", "--checkpoint", trained, "--output", tmp_path)
    model = ["--checkpoint", tmp_path / "model.safetensors"]
    write(tmp_path / "prompts.txt", "café 1\n../../an unseen 🐶\n")
    flags = ["--input", tmp_path / "prompts.txt", "--control", data[-3] / "3" / "0.png"]
    run("--mode", "predict", *model, *flags, "--output", tmp_path / "out", "--mp_B", 2)
    for stem in ("0000_café-1_0", "0001_an-unseen_0"):
        assert Image.open(tmp_path / "out" / f"{stem}.gif").size == (24, 24)
        with av.open(tmp_path / "out" / f"{stem}.mp4") as file:
            assert len(list(file.decode(video=0))) == 2
    assert run("--mode", "eval", *model).metrics | {"step": 20} == read_rows(trained)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_stops_in_the_first_stage_goes_on_through_both(data, tmp_path, stop):
    flags = [*data, "--vae_iters", 40, "--iters", 3, "--save_every", 3, "--out_dir"]
    run(*flags, tmp_path / "whole")
    fault = {"signal_at_pass": 6, "signal": stop.name, "to": "rank"}
    folder, code = tmp_path / "broken", 75 if stop == signal.SIGTERM else -stop
    said = helpers.run_faulty(fault, "train_mmvid.py", *flags, folder, code=code).text
    assert newest(folder / "vqgan")["step"] < 40
    if stop == signal.SIGTERM:
        assert said.rstrip().endswith(f"--resume {folder}")
        early = ["--checkpoint", folder, "--input", "a", "--output", tmp_path]
        assert "no transformer yet" in run("--mode", "predict", *early, code=2).text
        assert "--dim was 16" in run(*flags, folder, "--dim", 32, code=2).text
        run("--resume", folder)
    else:
        run(*flags, folder)
    assert_same_run(tmp_path / "whole" / "vqgan", folder / "vqgan")
    assert_same_run(tmp_path / "whole", folder)


@pytest.mark.slow
def test_the_vqgan_as_a_run_of_its_own(data, trained, tmp_path):
    folder = tmp_path / "vae"
    flags = [*data, "--iters", 4, "--learning_rate", 1e-3, "--out_dir", folder]
    run(*flags, "--mode", "train_vae", "--stop_after", 2)
    assert "holds a VQGAN" in run(*flags, code=2).text
    run("--resume", folder)
    assert_same_run(trained / "vqgan", folder)
    assert (
        run("--mode", "eval", "--checkpoint", folder).metrics | {"step": 4} == read_rows(folder)[-1]
    )
    asked = ["--mode", "predict", "--checkpoint", folder, "--input", "a", "--output", tmp_path]
    assert "only a VQGAN" in run(*asked, code=2).text
    run(*data, *BUSY, "--vae_path", folder, "--out_dir", tmp_path / "second")
    assert_same_run(trained, tmp_path / "second")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--ar --visual --rand_visual --gradient_accumulation_steps 2",
        "--beta_rel 0 --random_resize_crop_lower_ratio 0.5 --optimizer adamw --weight_decay 0.1",
        "--negvc --controls frame clip:1 --insert_sep --visual_aug_mode motion_color --cvae_path",
    ],
)
def test_variants_on_two_ranks(data, trained, tmp_path, flags):
    second = [trained / "vqgan"] if flags.endswith("path") else []
    flags = [*data, "--vae_path", trained / "vqgan", *flags.split(), *second]
    run(*flags, "--out_dir", tmp_path / "one")
    run(*flags, "--out_dir", tmp_path / "two", "--nproc", 2, "--stop_after", 15)
    run("--resume", tmp_path / "two", "--nproc", 1)
    expected = pytest.approx(column(tmp_path / "one", "loss"), rel=1e-4)
    assert column(tmp_path / "two", "loss") == expected
    run("--mode", "predict", "--checkpoint", tmp_path / "two", "--input", "a", "--output", tmp_path)
    assert_written(mmvid.load(tmp_path / "two").predict(["a"]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--fp16", "--precision bf16 --ar --grad_checkpointing"])
def test_mixed_precision_keeps_float32_weights(data, tmp_path, flags):
    run(*data, "--visual", "--vae_iters", 14, "--iters", 14, *flags.split(), "--out_dir", tmp_path)
    for folder in (tmp_path, tmp_path / "vqgan"):
        weights = [value for value in newest(folder)["model"].values() if value.is_floating_point()]
        assert all(value.dtype == torch.float32 and value.isfinite().all() for value in weights)
        assert newest(folder)["optimizer"]["state"], "no update was made"


@pytest.mark.slow
def test_starting_from_other_weights(data, trained, tmp_path):
    flags = ["--preset", "tiny", *data[-4:], "--batch_size", 4, "--iters", 22, "--log_every", 1]
    flags += ["--eval_num", 2, "--n_sample", 0]
    run(*flags, "--dalle_path", trained, "--start_iter", 20, "--out_dir", tmp_path / "ours")
    assert (
        column(tmp_path / "ours", "step")[:2] == [20, 21] and not (tmp_path / "ours/vqgan").exists()
    )
    assert column(tmp_path / "ours", "msm")[0] < column(trained, "msm")[0]

    published_model(path := tmp_path / "dalle.pt", ar=False)
    asked = ["--mode", "predict", "--dalle_path", path, "--input", "the", "--output", tmp_path]
    assert "--bpe_path" in run(*asked, code=2).text
    write(tmp_path / "merges.txt", "#version\nt h\n")
    assert "text_emb" in run(*asked, "--bpe_path", tmp_path / "merges.txt", code=2).text
    saved = torch.load(path)
    saved["weights"]["text_emb.weight"] = torch.zeros(515 + 3, 128)
    torch.save(saved, path)
    run(*asked, "--bpe_path", tmp_path / "merges.txt")
    assert Image.open(tmp_path / "0000_the_3.gif").size == (4, 4)
    (clip,) = mmvid.load(path, bpe_path=tmp_path / "merges.txt").predict(["the"])
    assert clip.shape == (2, 4, 4, 3)
    run(
        *flags,
        "--dalle_path",
        path,
        "--bpe_path",
        tmp_path / "merges.txt",
        "--out_dir",
        tmp_path / "b",
    )
    assert newest(tmp_path / "b")["about"]["merges"] == ["t h"]


@pytest.mark.slow
def test_fine_tuning_adds_controls_and_resumes(data, trained, tmp_path):
    text, tuned = tmp_path / "text", tmp_path / "tuned"
    run(*data, "--vae_path", trained, "--iters", 2, "--out_dir", text)
    flags = [*data, "--dalle_path", text, "--controls", "clip:0", "--iters", 2, "--out_dir", tuned]
    assert "fresh weights in visual_pos_emb" in run(*flags, "--stop_after", 1).text
    before, after = newest(text)["model"], newest(tuned)["model"]
    torch.testing.assert_close({name: after[name] for name in before}, before, atol=1e-4, rtol=0)
    assert "fresh weights" not in run(*flags).text and newest(tuned)["step"] == 2
    assert "does not fit" in run(*flags, "--ar", "--out_dir", tmp_path / "other", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--perceptual no_such_net", "--perceptual"),
        ("--kid_backbone no_such_net", "--kid_backbone"),
        ("--kid_backbone resnet18 --eval_num 3", "4 or more validation clips"),
        ("--batch_size 12", "--batch_size"),
        ("--vae_path missing.ckpt", "missing.ckpt"),
        ("--which_transformer openai_clip_text", "--openai_clip_model_path"),
        ("--visual --vc_mode mask_8x8", "--vc_mode"),
        ("--controls mask", "--controls"),
        ("--video_only --negvc", "--negvc"),
        ("--vae_batch_size 1000", "--vae_batch_size"),
        ("--image_size 30", "--image_size"),
        ("--frame_step 9", "14 have under 10 frames"),
    ],
)
def test_mistakes_are_refused_before_the_first_stage(data, tmp_path, flags, named):
    assert named in run(*data, *flags.split(), "--out_dir", tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_frozen_language_model(data, trained, tmp_path):
    pytest.importorskip("transformers")
    try:
        text = LanguageModel(LANGUAGE_MODEL, 12)
    except UserError as error:
        pytest.skip(str(error))
    lines = ["a dog runs", "a puppy is running", "tax law " * 20]
    ids = torch.tensor([text.row(line, 12) for line in lines])
    dog, puppy, law = features = text.embed(ids)
    assert dog.shape == (384,) and dog @ puppy > 2 * abs(dog @ law)
    torch.testing.assert_close(text.embed(ids[:1, ids[0] != PAD]), features[:1], atol=1e-4, rtol=0)
    for number, flags in enumerate([["--negvc", "--text_emb_bottleneck", 8], ["--ar"]]):
        flags += ["--vae_path", trained, "--fixed_language_model", LANGUAGE_MODEL, "--iters", 2]
        run(*data, *flags, "--out_dir", folder := tmp_path / str(number))
        assert sum(value.numel() for value in newest(folder)["model"].values()) < 100_000
    assert "copy is used" not in run(*data, *flags, "--out_dir", folder).stderr
    assert_loads_offline(tmp_path / "0", tmp_path)


@pytest.mark.slow
def test_the_published_size_takes_a_step():
    model, args = benchmark.build("--negvc")
    batch = {name: value[2:3] for name, value in benchmark.published_batch("cpu").items()}
    batch["negative_text"] = batch["text"] + 1
    optimizer = mmvid.new_optimizer([p for p in model.parameters() if p.requires_grad], args)
    before = model.transformer.resblocks[0].attn.in_proj_weight.clone()
    x = mmvid.prepare(batch, model, training=True)
    loss, means = mmvid.training_loss(mmvid.loss_terms(model(x), x, model, True), args)
    loss.backward()
    optimizer.step()
    after = model.transformer.resblocks[0].attn.in_proj_weight
    assert all(0 < means[name] < 10 for name in model.terms)
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.slow
def test_real_video_files(real_data, tmp_path):
    flags = [*SMALL, "--iters", 2, "--video_only", "--frame_step", 4, "--val_share", 0.2]
    said = run(*flags, "--image_text_folder", real_data / "video_formats", "--out_dir", tmp_path)
    assert "1 have under 5 frames" in said.stderr and "7 training and 2 validation" in said.stdout


@pytest.mark.skipif("FULL_DEMO" not in os.environ, reason="takes 15 minutes: set FULL_DEMO=1")
def test_the_demo_draws_its_digit(tmp_path):
    command = [sys.executable, helpers.ROOT / "train_mmvid.py", "--out_dir", tmp_path]
    subprocess.run(command, env=helpers.environment(), check=True)
    first, *_, last = read_rows(tmp_path)
    assert first["val/digit_acc"] < 0.2 and last["val/digit_acc"] >= 0.8
    assert last["val/digit_acc_real"] > 0.9
    assert min(last["val/colour_acc"], last["val/direction_acc"]) >= 0.95
