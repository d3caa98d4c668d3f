"""train_xkd.py through its command line."""

import os
import random
import re
import runpy
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import train_xkd as xkd
from common import checkpoint
from common.data.video import write_video
from common.errors import UserError
from common.methods.xkd.data import read_unlabelled
from common.methods.xkd.model import Backbone
from common.methods.xkd.sound import read_sound
from tests.helpers import ROOT, assert_same_run, column, newest, read_rows, run
from tests.methods.xkd.helpers import parse_new_run, save_as_published, write_sound

SCRIPT = "train_xkd.py"
TERMS = "loss recon_video recon_audio cmkd_video cmkd_audio align_student align_teacher".split()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Two classes of 1.5 s clips, and a file without sound."""
    folder, rng = tmp_path_factory.mktemp("videos"), np.random.default_rng(0)
    for split, count in (("train", 17), ("val", 5)):
        for number in range(count):
            frames = rng.integers(256, size=(6, 16, 24, 3), dtype=np.uint8) // (1 + number % 2)
            sound = np.sin(np.arange(12000) / (1 + number % 2)) / 3 + rng.normal(0, 0.1, 12000)
            write_video(folder / split / f"c{number % 2}" / f"{number}.mp4", frames, 4, sound, 8000)
    write_video(folder / "val" / "c0" / "silent.mp4", frames, 4)
    return folder


@pytest.fixture(scope="module")
def flags(videos):
    """20 steps, with every augmentation and schedule at work."""
    words = """--preset tiny --batch_size 8 --epochs 10 --warmup_epochs 2 --log_every 1
        --encoder 16,1,2 --head 16 8 32 --local_color 0.4 0.4 0.4 0.2 --local_p_blur 0.5
        --local_p_gray 0.2 --global_p_flip 0.5 --freeze_last_layer 2 --weight_decay_final 0.1
        --video_warmup_teacher_temp 0.3 --video_temp_epochs 4 --export_every 6
        --max_bad_share 0.2"""
    return ["--data_dir", videos, *words.split()]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    said = run(SCRIPT, *flags, "--out_dir", folder)
    assert "silent.mp4: it has no sound" in said.stderr
    *_, headline, _, _, _, command = said.stdout.splitlines()
    assert re.fullmatch(r"val/a2v_r1 \S+ \(95% CI \S+ to \S+\), against 0.52 for chance", headline)
    assert f"--mode predict --checkpoint {folder} --input" in command
    return folder


def assert_same_losses(first, second, *more):
    for name in [*TERMS, "entropy_video", *more]:
        assert column(second, name) == pytest.approx(column(first, name), rel=1e-4), name


def test_what_a_run_leaves(trained):
    evaluations = [row for row in read_rows(trained) if "val/pair_gap" in row]
    assert [row["step"] for row in evaluations] == [0, 20]
    assert evaluations[1]["val/clips"] == 5 and evaluations[1]["val/audio_probe"] == 1
    assert all(len(column(trained, name)) == 20 for name in TERMS)
    assert column(trained, "teacher_temp_video")[::6] == pytest.approx([0.3, 0.35, 0.35, 0.35])
    assert (trained / "report.html").read_text().count("input, masked, reconstructed") == 8
    exports = sorted(path.parent.name for path in trained.glob("backbones/*/*.safetensors"))
    assert exports == ["epoch_0006"] * 4 + ["epoch_0010"] * 4


def test_the_curves_have_baselines(trained):
    lines = {name: line[0] for name, line in newest(trained)["progress"]["baselines"].items()}
    assert lines["val/a2v_r1"] == pytest.approx(column(trained, "val/r1_chance")[-1])
    assert lines["val/v2a_r1"] == lines["val/a2v_r1"] and lines["val/video_probe"] == 0.6
    assert lines["val/pair_gap"] >= 0.01 and lines["val/v2a_r5"] == 1  # of five clips


@pytest.mark.slow
def test_evaluation_changes_nothing_in_the_model(flags):
    args = parse_new_run(*flags)
    data = read_unlabelled(args)
    model = xkd.XKD(args)

    def state():
        tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
        return [tensor.detach().clone() for tensor in tensors]

    before = state()
    xkd.evaluate(model, data.val, data.known)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.training


@pytest.mark.slow
def test_load_gives_the_features_of_mode_predict(videos, trained, tmp_path):
    export = trained / "backbones" / "epoch_0010"
    flags = ["--checkpoint", export, "--input", videos / "val", "--output", tmp_path]
    run(SCRIPT, "--mode", "predict", *flags, "--clips", 2, "--weights", "teacher")
    expected = np.load(tmp_path / "features.npz")
    has_sound = np.isfinite(expected["audio"]).all(1)
    expected = {name: rows[has_sound] for name, rows in expected.items()}
    paths = expected["paths"].tolist()
    for source in (trained, checkpoint.find(trained), export):
        rows = xkd.load(source, weights="teacher").predict(paths, clips=2)
        for modality in ("video", "audio"):
            assert np.array_equal([row[modality] for row in rows], expected[modality])
    students = xkd.load(export).predict(paths, clips=2)
    assert not np.allclose(students[0]["audio"], expected["audio"][0])

    alone = xkd.load(export / "video_teacher.safetensors")
    rows = alone.predict([*paths, videos / "val" / "c0" / "silent.mp4"], clips=2)
    assert list(alone.model) == list(rows[-1]) == ["video"]
    assert rows[0]["video"] == pytest.approx(expected["video"][0], abs=1e-5)


def test_load_leaves_the_program_alone(videos, trained, tmp_path, monkeypatch, capsys):
    saved = checkpoint.load(checkpoint.find(trained))
    saved["args"] |= {"data_dir": str(tmp_path / "gone"), "transcode": True}
    checkpoint.save(tmp_path / "model.pt", saved)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["program.py", "--checkpoint", "other", "--unknown"])
    for owner, name in ((os, "fork"), (subprocess, "Popen"), (threading.Thread, "start")):
        monkeypatch.setattr(owner, name, None)
    states = torch.get_rng_state(), random.getstate()

    extractor, paths = xkd.load("model.pt"), sorted(videos.glob("val/c1/*.mp4"))
    first = extractor.predict(paths)
    assert first[0]["audio"].shape == (16,) and first[0]["audio"].dtype == np.float32
    assert not np.array_equal(extractor.predict(paths, clips=1)[0]["video"], first[0]["video"])
    assert extractor.predict(paths[::-1])[-1]["video"] == pytest.approx(first[0]["video"], abs=1e-5)
    assert extractor.predict([]) == []
    assert os.listdir(tmp_path) == ["model.pt"] and not capsys.readouterr().out
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]


def test_predict_names_what_is_wrong(videos, trained, tmp_path):
    extractor, good = xkd.load(trained), videos / "val" / "c0" / "0.mp4"
    (tmp_path / "notes.mp4").write_text("no video")
    for path in (tmp_path / "notes.mp4", tmp_path / "x", tmp_path):
        with pytest.raises(UserError, match=f"cannot read {re.escape(str(path))}: "):
            extractor.predict([good, path])
    for inputs, options, named in [
        (good, {}, "takes a list"),
        ([good], {"clips": 0}, "clips"),
        ([good], {"top": 1}, "top"),
        ([good], {"batch_size": 1.5}, "batch_size"),
    ]:
        with pytest.raises(UserError, match=named):
            extractor.predict(inputs, **options)
    with pytest.raises(TypeError, match="PathLike"):
        extractor.predict([np.zeros((4, 16, 16, 3), np.uint8)])


@pytest.fixture(scope="module")
def mixed(videos, tmp_path_factory):
    """A video, its sound alone, and a silent video."""
    folder = tmp_path_factory.mktemp("mixed")
    shutil.copy(videos / "val/c1/1.mp4", folder / "both.mp4")
    shutil.copy(videos / "val/c0/silent.mp4", folder)
    write_sound(folder / "sound.flac", read_sound(folder / "both.mp4", 0, 12000, 8000), 8000)
    return folder


def test_a_file_gets_the_features_of_what_it_has(mixed, trained):
    both, silent, sound = xkd.load(trained).predict(sorted(mixed.iterdir()))
    assert [list(both), list(silent), list(sound)] == [["video", "audio"], ["video"], ["audio"]]
    assert sound["audio"] == pytest.approx(both["audio"], abs=2e-3)
    alone = xkd.load(trained / "backbones/epoch_0010/audio_student.safetensors")
    with pytest.raises(UserError, match=r"silent\.mp4: it has no sound"):
        alone.predict([mixed / "silent.mp4"])


@pytest.mark.slow
def test_the_rows_of_a_missing_modality_are_nan(mixed, trained, tmp_path):
    flags = ["--mode", "predict", "--checkpoint", trained, "--output"]
    said = run(SCRIPT, *flags, tmp_path / "all.npz", "--input", mixed).stderr
    rows = np.load(tmp_path / "all.npz")
    assert np.isnan(rows["video"]).any(1).tolist() == [False, False, True]
    assert np.isnan(rows["audio"]).any(1).tolist() == [False, True, False] and "NaN" in said
    run(SCRIPT, *flags, tmp_path / "one.npz", "--input", mixed / "sound.flac")
    assert list(np.load(tmp_path / "one.npz")) == ["paths", "audio"]


@pytest.mark.slow
def test_search_within_a_modality(mixed, videos, trained, tmp_path):
    def nearest(source, query, *more, code=0):
        flags = ["--checkpoint", source, "--input", query, "--among", videos / "val", *more]
        return run(SCRIPT, "--mode", "search", *flags, code=code)

    export = trained / "backbones/epoch_0010"
    lines = nearest(export, mixed / "sound.flac", "--top", 2, "--output", tmp_path).stdout
    found = [line.split() for line in lines.splitlines()[1:]]
    assert found[0] == ["1.000", str(videos / "val/c1/1.mp4")]
    assert found[1][1] == str(videos / "val/c1/3.mp4") and len(found) == 2
    assert len((tmp_path / "nearest.csv").read_text().splitlines()) == 3

    lines = nearest(trained, videos / "val/c1/1.mp4").stdout.splitlines()
    assert len(lines) == 6 and lines[1].endswith("c1/3.mp4"), "the query itself is left out"
    refusal = nearest(export, mixed / "sound.flac", "--match", "audio", "video", code=2)
    assert "an export has no heads" in refusal.stderr


@pytest.mark.slow
def test_search_across_modalities_ranks_as_retrieval_does(trained, videos, mixed, capsys):
    def nearest(query, among):
        flags = ["--checkpoint", trained, "--input", query, "--among", among, "--workers", 0]
        xkd.search(parse_new_run("--mode", "search", "--match", "audio", "video", *flags))
        lines = capsys.readouterr().out.splitlines()
        return [float(line.split()[0]) for line in lines if line.startswith("  ")]

    folder = videos / "val/c1"
    args = parse_new_run("--mode", "eval", "--checkpoint", trained, "--workers", 0)
    val = read_unlabelled(args).val
    encoded = xkd.encode(xkd.restore(args), val, with_logits=True)
    rows = [val.paths[index].parent == folder for index in encoded["index"].tolist()]
    audio, video = (encoded[f"{name}_student"][rows] for name in ("audio", "video"))
    expected = torch.cosine_similarity((audio - audio.mean(0))[:1], video - video.mean(0))
    cosines = sorted(expected.tolist(), reverse=True)
    assert nearest(folder / "1.mp4", folder) == pytest.approx(cosines, abs=0.02)
    assert len(nearest(mixed / "sound.flac", videos / "val/c0/silent.mp4")) == 1


def test_a_folder_with_backbones_of_two_runs_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained / "backbones" / "epoch_0010", tmp_path / "mixed")
    saved = checkpoint.load(path := folder / "audio_student.safetensors")
    checkpoint.save_safetensors(path, saved["model"], args=saved["args"] | {"n_fft": 128})
    with pytest.raises(UserError, match="of two runs"):
        xkd.load(folder)


@pytest.mark.slow
def test_resume_is_exact_and_the_last_layer_rests(flags, trained, tmp_path):
    run(SCRIPT, *flags, "--out_dir", tmp_path, "--stop_after", 3)
    early, key = newest(tmp_path)["model"], "s.audio.head.last_layer.weight"
    assert early[f"student{key}"].equal(early[f"teacher{key}"])
    run(SCRIPT, "--resume", tmp_path, "--workers", 2)
    assert_same_run(trained, tmp_path)
    assert not newest(tmp_path)["model"][f"student{key}"].equal(early[f"student{key}"])


@pytest.mark.slow
def test_two_ranks_log_and_score_as_one_does(flags, trained, tmp_path):
    run(SCRIPT, *flags, "--out_dir", tmp_path, "--nproc", 2)
    assert_same_losses(trained, tmp_path, "batch_entropy_audio")
    assert read_rows(tmp_path)[-1] == pytest.approx(read_rows(trained)[-1], abs=1e-3)


@pytest.mark.slow
def test_exports_and_published_files_give_the_runs_features(videos, trained, tmp_path):
    def predict(source, *more):
        output = tmp_path / "features.npz"
        arguments = ["--checkpoint", source, "--input", videos / "val", "--output", output]
        run(SCRIPT, "--mode", "predict", *arguments, *more)
        return dict(np.load(output))

    run(SCRIPT, "--mode", "export", "--checkpoint", trained, "--output", tmp_path)
    both = predict(trained, "--weights", "teacher")
    assert both["video"].shape == both["audio"].shape == (6, 16)
    has_sound = np.isfinite(both["audio"]).all(1)
    assert has_sound.sum() == 5 and both["audio"][has_sound].std(0).all()

    alone = predict(tmp_path / "video_teacher.safetensors")  # this needs no sound
    assert set(alone) == {"paths", "video"} and len(alone["paths"]) == 6
    assert alone["video"][np.isin(alone["paths"], both["paths"])] == pytest.approx(
        both["video"], abs=1e-5
    )

    saved = checkpoint.load(tmp_path / "audio_teacher.safetensors")
    Backbone(**saved["about"]["backbone"]).load_state_dict(saved["model"])
    torch.save(saved["model"], tmp_path / "aud_teacher.pth.tar")  # bare, as published
    bare = predict(tmp_path / "aud_teacher.pth.tar", "--preset", "tiny", "--encoder", "16,1,2")
    assert bare["audio"] == pytest.approx(both["audio"][has_sound], abs=1e-5)


@pytest.mark.slow
def test_a_published_checkpoint_gives_the_runs_probes_and_features(videos, trained, tmp_path):
    path = save_as_published(newest(trained)["model"], tmp_path)
    source = ["--checkpoint", path, "--preset", "tiny", "--encoder", "16,1,2"]
    data = ["--data_dir", videos, "--max_bad_share", 0.2]
    metrics = run(SCRIPT, "--mode", "eval", *source, *data).metrics
    last = read_rows(trained)[-1]
    expected = {name: last[name] for name in last if "probe" in name}
    assert metrics == {**expected, "val/clips": 5} and metrics["val/probe_chance"] == 0.6

    predict = ["--mode", "predict", "--input", videos / "val", "--weights", "teacher"]
    run(SCRIPT, *predict, *source, "--output", tmp_path / "theirs.npz")
    run(SCRIPT, *predict, "--checkpoint", trained, "--output", tmp_path / "ours.npz")
    theirs, ours = np.load(tmp_path / "theirs.npz"), np.load(tmp_path / "ours.npz")
    for modality in ("video", "audio"):
        assert theirs[modality] == pytest.approx(ours[modality], abs=1e-5, nan_ok=True)


@pytest.mark.slow
def test_an_edited_copy_evaluates_predicts_and_exports_with_its_own_model(flags, videos, tmp_path):
    """The copy's backbones have one more weight, and give features that are 100 too high."""
    shifted = """
class Shifted(nets.Backbone):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.shift = nn.Parameter(torch.tensor(100.0))

    def forward(self, x, visible=None):
        return super().forward(x, visible) + self.shift


def make_backbone("""
    text = (ROOT / SCRIPT).read_text().replace("\ndef make_backbone(", shifted)
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    script.write_text(text.replace("return nets.Backbone(", "return Shifted("))
    run(script, *flags, "--out_dir", folder, "--stop_after", 2)

    assert run(script, "--mode", "eval", "--checkpoint", folder).metrics["val/clips"] == 5
    assert "shift" in run(SCRIPT, "--mode", "eval", "--checkpoint", folder, code=2).stderr
    run(script, "--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    export = tmp_path / "audio_student.safetensors"
    learned = newest(folder)["model"]["students.audio.backbone.shift"]
    assert checkpoint.load(export)["model"]["shift"] == learned != 100
    for source in (folder, export):
        output = tmp_path / f"{source.stem}.npz"
        arguments = ["--checkpoint", source, "--input", videos / "val/c1", "--output", output]
        run(script, "--mode", "predict", *arguments)
        assert np.load(output)["audio"].mean() == pytest.approx(100, abs=1)
    (row,) = runpy.run_path(script)["load"](folder).predict([videos / "val" / "c0" / "0.mp4"])
    assert row["audio"].mean() == pytest.approx(100, abs=1)


@pytest.mark.slow
def test_every_mode_uses_the_inputs_of_an_edited_script(flags, videos, tmp_path):
    """The copy's pixels are all zero, so every clip gets the same video features."""
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    text = (ROOT / SCRIPT).read_text()
    script.write_text(text.replace("(channel - mean) / std", "0 * channel"))
    run(script, *flags, "--out_dir", folder, "--stop_after", 1)
    assert column(folder, "val/video_probe") == [0.6]  # the share of the larger class
    assert run(script, "--mode", "eval", "--checkpoint", folder).metrics["val/video_probe"] == 0.6
    arguments = ["--checkpoint", folder, "--input", videos / "val/c1", "--output", tmp_path]
    run(script, "--mode", "predict", *arguments)
    features = np.load(tmp_path / "features.npz")
    assert features["video"].std(0).max() < 1e-5 < features["audio"].std(0).max()


@pytest.mark.slow
def test_eval_repeats_the_last_evaluation(trained):
    metrics = run(SCRIPT, "--mode", "eval", "--checkpoint", trained).metrics
    assert {"step": 20, **metrics} == read_rows(trained)[-1]


@pytest.mark.slow
def test_shared_blocks_and_unequal_views_with_accumulation_checkpointing_and_copies(
    flags, tmp_path
):
    flags = [*flags, "--variant", "MATS", "--audio_local_views", 1]
    flags += ["--mmd_group", 2, "--transcode"]
    run(SCRIPT, *flags, "--out_dir", tmp_path / "one")
    split = ["--batch_size", 4, "--gradient_accumulation_steps", 2, "--nproc", 2]
    split += ["--shard_optimizer", "--grad_checkpointing"]
    run(SCRIPT, *flags, *split, "--out_dir", tmp_path / "two")
    assert_same_losses(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision, flags, trained, tmp_path):
    run(SCRIPT, *flags, "--out_dir", tmp_path, "--precision", precision, "--stop_after", 2)
    assert column(tmp_path, "loss") == pytest.approx(column(trained, "loss")[:2], rel=0.02)


@pytest.mark.slow
def test_starting_from_backbones(flags, trained, tmp_path):
    files = sorted(trained.glob("backbones/epoch_0010/*_student.safetensors"))
    flags = [*flags, "--init", *files, "--local_views", 0, "--stop_after", 1]  # its rate is 0
    run(SCRIPT, *flags, "--out_dir", tmp_path)
    key = "s.video.backbone.enc_pos_embed"
    assert newest(tmp_path)["model"][f"teacher{key}"].equal(
        newest(trained)["model"][f"student{key}"]
    )
    said = run(SCRIPT, *flags, "--variant", "MAS", code=2).stderr
    assert "overwrite each other" in said and "--variant XKD" in said


@pytest.mark.slow
def test_a_small_set_gets_clips_of_its_length_and_teachers_for_a_short_run(videos, tmp_path):
    flags = ["--data_dir", videos, "--max_bad_share", 0.2, "--workers", 0, "--stop_after", 1]
    run(SCRIPT, *flags, "--hop_length", 160, "--n_mels", 64)  # the other sizes follow
    said = run(SCRIPT, *flags, "--audio_ema", 0.99, "--out_dir", tmp_path).stdout
    assert "--preset small, for 23 files" in said
    stored = newest(tmp_path)["args"]
    assert (stored["clip_duration"], stored["audio_ema"]) == (1.5, 0.99)
    assert stored["video_ema"] == pytest.approx(1 - 10 / 120)
    for stage in ([], ["--mode", "finetune", "--modality", "audio"]):
        child = parse_new_run(*stage, "--init", tmp_path, "--data_dir", "other")
        assert (child.preset, child.hop_length, child.probe) == ("small", 378, False)


@pytest.mark.slow
def test_the_demo_learns_the_pairing(tmp_path):
    result = run(SCRIPT, "--out_dir", tmp_path)
    assert "demo set" in result.stdout and "learned nothing" not in result.text
    gaps = column(tmp_path, "val/pair_gap")
    assert abs(gaps[0]) < 0.1 and gaps[-1] >= 1 and column(tmp_path, "val/a2v_r1")[-1] > 0.5

    val = Path(re.search(r"demo set, in (.*)", result.stdout)[1], "val")
    flags = ["--input", val, "--among", val, "--match", "audio", "video", "--top", 1]
    lines = run(SCRIPT, "--mode", "search", "--checkpoint", tmp_path, *flags).stdout.splitlines()
    classes = np.array([line.split("/")[-2] for line in lines]).reshape(64, 2)  # query, nearest
    assert (classes[:, 0] == classes[:, 1]).mean() == column(tmp_path, "val/a2v_r1")[-1]


@pytest.mark.slow
def test_predict_and_export_replace_only_their_own_files(videos, trained, tmp_path):
    commands = {
        "features.npz": ["--mode", "predict", "--input", videos / "val/c1"],
        "audio_teacher.safetensors": ["--mode", "export"],
    }
    for name, command in commands.items():
        command += ["--checkpoint", trained, "--output", tmp_path]
        (tmp_path / name).write_text("mine")
        assert name in run(SCRIPT, *command, code=2).stderr
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
        for _ in range(2):
            run(SCRIPT, *command)


@pytest.mark.slow
def test_a_run_does_not_replace_a_users_backbones(flags, tmp_path):
    theirs = tmp_path / "backbones/epoch_0006/video_student.safetensors"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    assert str(theirs) in run(SCRIPT, *flags, "--out_dir", tmp_path, code=2).stderr


@pytest.mark.slow
def test_a_killed_prediction_goes_on_after_a_move_and_on_two_ranks(videos, trained, tmp_path):
    """The copy of the script dies in its third batch of 4 videos, if it has a $KILL."""
    script, place = tmp_path / "dying.py", "        rows: list[dict[str, Any]] = [{}"
    strike = """        import os
        if "KILL" in os.environ and 8 in batch["index"]:
            os.kill(os.getpid(), 9)
"""
    script.write_text((ROOT / SCRIPT).read_text().replace(place, strike + place))
    flags = ["--mode", "predict", "--checkpoint", trained, "--clips", 2, "--input"]
    run(script, *flags, videos / "train", "--output", tmp_path / "whole.npz")
    output = ["--output", tmp_path / "parts.npz"]
    run(script, *flags, videos / "train", *output, env={"KILL": "1"}, code=-signal.SIGKILL)
    moved = shutil.copytree(videos / "train", tmp_path / "moved")
    assert "after the 8 rows" in run(script, *flags, moved, *output, "--nproc", 2).stderr

    parts, whole = np.load(tmp_path / "parts.npz"), np.load(tmp_path / "whole.npz")
    assert all(path.startswith(str(moved)) for path in parts["paths"])
    assert all(np.array_equal(parts[name], whole[name]) for name in ("video", "audio"))
