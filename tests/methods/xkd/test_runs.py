"""train_xkd.py through its command line."""

import re
import shutil

import numpy as np
import pytest
import torch

from common import checkpoint
from common.data.video import write_video
from common.methods.xkd.model import Backbone
from tests.helpers import ROOT, assert_same_run, column, newest, read_rows, run
from tests.methods.xkd.helpers import save_as_published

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
        --video_warmup_teacher_temp 0.3 --video_temp_epochs 4 --export_every 6"""
    return ["--data_dir", videos, *words.split()]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert "silent.mp4: it has no sound" in run(SCRIPT, *flags, "--out_dir", folder).stderr
    return folder


def assert_same_losses(first, second, more=()):
    for name in [*TERMS, *more]:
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


@pytest.mark.slow
def test_resume_is_exact_and_the_last_layer_rests(flags, trained, tmp_path):
    run(SCRIPT, *flags, "--out_dir", tmp_path, "--stop_after", 3)
    early, key = newest(tmp_path)["model"], "s.audio.head.last_layer.weight"
    assert early[f"student{key}"].equal(early[f"teacher{key}"])
    run(SCRIPT, "--resume", tmp_path, "--workers", 2)
    assert_same_run(trained, tmp_path)
    assert not newest(tmp_path)["model"][f"student{key}"].equal(early[f"student{key}"])


def test_two_ranks_match_one(flags, trained, tmp_path):
    run(SCRIPT, *flags, "--out_dir", tmp_path, "--nproc", 2, "--cache_dir", tmp_path / "cache")
    assert_same_losses(trained, tmp_path, ["entropy_video", "batch_entropy_audio"])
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
    assert both["video"].shape == both["audio"].shape == (5, 16) and both["audio"].std(0).all()

    alone = predict(tmp_path / "video_teacher.safetensors")  # this needs no sound
    assert set(alone) == {"paths", "video"} and len(alone["paths"]) == 6
    assert alone["video"][np.isin(alone["paths"], both["paths"])] == pytest.approx(
        both["video"], abs=1e-5
    )

    saved = checkpoint.load(tmp_path / "audio_teacher.safetensors")
    Backbone(**saved["about"]["backbone"]).load_state_dict(saved["model"])
    torch.save(saved["model"], tmp_path / "aud_teacher.pth.tar")  # bare, as published
    bare = predict(tmp_path / "aud_teacher.pth.tar", "--preset", "tiny", "--encoder", "16,1,2")
    assert bare["audio"] == pytest.approx(both["audio"], abs=1e-5)


@pytest.mark.slow
def test_a_published_checkpoint_gives_the_runs_probes_and_features(videos, trained, tmp_path):
    path = save_as_published(newest(trained)["model"], tmp_path)
    source = ["--checkpoint", path, "--preset", "tiny", "--encoder", "16,1,2"]
    metrics = run(SCRIPT, "--mode", "eval", *source, "--data_dir", videos).metrics
    last = read_rows(trained)[-1]
    expected = {name: last[name] for name in ("val/video_probe", "val/audio_probe", "val/clips")}
    assert metrics == {**expected, "val/probe_chance": 0.6}

    predict = ["--mode", "predict", "--input", videos / "val", "--weights", "teacher"]
    run(SCRIPT, *predict, *source, "--output", tmp_path / "theirs.npz")
    run(SCRIPT, *predict, "--checkpoint", trained, "--output", tmp_path / "ours.npz")
    theirs, ours = np.load(tmp_path / "theirs.npz"), np.load(tmp_path / "ours.npz")
    for modality in ("video", "audio"):
        assert theirs[modality] == pytest.approx(ours[modality], abs=1e-5)


@pytest.mark.slow
def test_an_edited_copy_evaluates_predicts_and_exports_with_its_own_model(flags, videos, tmp_path):
    """The copy's backbones have one more weight, and give features that are 100 too high."""
    shifted = """
class Shifted(Backbone):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.shift = nn.Parameter(torch.tensor(100.0))

    def forward(self, x, visible=None):
        return super().forward(x, visible) + self.shift


def make_backbone("""
    text = (ROOT / SCRIPT).read_text().replace("\ndef make_backbone(", shifted)
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    script.write_text(text.replace("return Backbone(", "return Shifted("))
    run(script, *flags, "--out_dir", folder, "--stop_after", 2)

    assert run(script, "--mode", "eval", "--checkpoint", folder).metrics["val/clips"] == 5
    assert "shift" in run(SCRIPT, "--mode", "eval", "--checkpoint", folder, code=2).stderr
    run(script, "--mode", "export", "--checkpoint", folder, "--output", tmp_path)
    export = tmp_path / "audio_student.safetensors"
    learned = newest(folder)["model"]["students.audio.backbone.shift"]
    assert checkpoint.load(export)["model"]["shift"] == learned != 100
    for source in (folder, export):
        output = tmp_path / f"{source.stem}.npz"
        arguments = ["--checkpoint", source, "--input", videos / "val", "--output", output]
        run(script, "--mode", "predict", *arguments)
        assert np.load(output)["audio"].mean() == pytest.approx(100, abs=1)


@pytest.mark.slow
def test_copies_of_the_folders_files_train_alike(flags, trained, tmp_path):
    text = (ROOT / SCRIPT).read_text()
    names = re.findall(r"common\.methods\.xkd\.(\w+)", text)
    assert "model" in names and len(names) == len(set(names)), "one import a file"
    for name in names:
        shutil.copy(ROOT / f"common/methods/xkd/{name}.py", tmp_path)
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    script.write_text(text.replace("common.methods.xkd.", ""))
    run(script, *flags, "--out_dir", folder, "--stop_after", 2, "--grad_checkpointing")
    assert column(folder, "loss") == column(trained, "loss")[:2]


def test_prediction_uses_an_edited_copy_of_the_data_file(trained, videos, tmp_path):
    """The copy's spectrograms are all zero, so every video gets the same audio features."""
    source = (ROOT / "common/methods/xkd/data.py").read_text()
    (tmp_path / "data.py").write_text(source.replace("audio.log_mel(", "0 * audio.log_mel("))
    script, output = tmp_path / "my_idea.py", tmp_path / "features.npz"
    script.write_text((ROOT / SCRIPT).read_text().replace("common.methods.xkd.data", "data"))
    arguments = ["--checkpoint", trained, "--input", videos / "val", "--output", output]
    run(script, "--mode", "predict", *arguments)
    features = np.load(output)
    assert features["audio"].std(0).max() < 1e-5 < features["video"].std(0).max()


@pytest.mark.slow
def test_every_mode_uses_the_inputs_of_an_edited_script(flags, videos, tmp_path):
    """The copy's pixels are all zero, so every clip gets the same video features."""
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    text = (ROOT / SCRIPT).read_text()
    script.write_text(text.replace("return augment.normalise(pixels)", "return 0 * pixels"))
    run(script, *flags, "--out_dir", folder, "--stop_after", 1)
    assert column(folder, "val/video_probe") == [0.6]  # the share of the larger class
    assert run(script, "--mode", "eval", "--checkpoint", folder).metrics["val/video_probe"] == 0.6
    arguments = ["--checkpoint", folder, "--input", videos / "val", "--output", tmp_path]
    run(script, "--mode", "predict", *arguments)
    features = np.load(tmp_path / "features.npz")
    assert features["video"].std(0).max() < 1e-5 < features["audio"].std(0).max()


def test_a_folder_without_sound_is_refused(videos, tmp_path):
    shutil.copy(videos / "val" / "c0" / "silent.mp4", tmp_path)
    result = run(SCRIPT, "--data_dir", tmp_path, code=2)
    assert "silent.mp4: it has no sound" in result.stderr and "--data_dir" in result.stderr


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
    assert "--init" in run(SCRIPT, *flags, "--variant", "MAS", code=2).stderr


@pytest.mark.slow
def test_the_demo_learns_the_pairing(tmp_path):
    result = run(SCRIPT, "--out_dir", tmp_path)
    assert "demo set" in result.stdout and "learned nothing" not in result.text
    gaps = column(tmp_path, "val/pair_gap")
    assert abs(gaps[0]) < 0.1 and gaps[-1] >= 1 and column(tmp_path, "val/a2v_r1")[-1] > 0.5
