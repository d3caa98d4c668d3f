"""What has nothing to do with the pictures scores at chance, or the run is refused."""

import shutil

import numpy as np
import pytest

from common.data.video import write_video
from tests.helpers import column, read_rows, run

pytestmark = pytest.mark.slow
SCRIPT = "train_xkd.py"
SOURCES, CLIPS = 32, 3
SMALL = "--preset tiny --encoder 32,1,2 --batch_size 16 --warmup_epochs 1".split()
FINETUNE = [*SMALL, *"--mode finetune --modality video --epochs 20 --eval_every 20".split()]
CHANCE_AND_LUCK = 0.6  # of four classes, on 16 sources


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Three similar clips of each of 32 random pictures, called SOURCE_CLIP.mp4."""
    folder, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for source in range(SOURCES):
        picture = rng.integers(240, size=(2, 2, 3)).repeat(8, 0).repeat(8, 1)
        for clip in range(CLIPS):
            frames = (picture + rng.integers(16, size=(4, 16, 16, 3))).astype(np.uint8)
            write_video(folder / f"{source}_{clip}.mp4", frames, 4, rng.normal(0, 0.1, 8000), 8000)
    return folder


def lay_out(clips, folder, name, sources=range(SOURCES), as_copies=False):
    """The clips as `folder / name`, and beside that a table with a group and a fold for each."""
    lines = ["path,label,group,fold"]
    for source, clip in ((source, clip) for source in sources for clip in range(CLIPS)):
        label = "ABCD"[source % 4]
        path = folder / "data" / name.format(label=label, source=source, clip=clip)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clips / f"{source}_{0 if as_copies else clip}.mp4", path)
        lines.append(f"{path.relative_to(folder / 'data')},{label},s{source},{1 + source // 16}")
    (folder / "folds.csv").write_text("\n".join(lines))
    (folder / "groups.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    return ["--data_dir", folder / "data"]


@pytest.mark.parametrize(
    "name, flags, as_copies",
    [
        ("{label}/{clip}_{source}.mp4", [], True),
        ("{clip}_{source}.mp4", ["--label_train", "groups.csv"], False),
    ],
    ids=["copies", "a group column"],
)
def test_clips_of_one_source_stay_on_one_side(name, flags, as_copies, clips, tmp_path):
    data = lay_out(clips, tmp_path, name, as_copies=as_copies)
    run(SCRIPT, *FINETUNE, *data, *flags, "--val_share", 0.5, "--out_dir", "run", cwd=tmp_path)
    last = read_rows(tmp_path / "run")[-1]
    assert last["val/clips"] == 48 and last["val/top1"] < CHANCE_AND_LUCK
    assert last["val/top1_high"] - last["val/top1_low"] > 0.3, "of 16 sources, not of 48 clips"


def test_a_trained_fold_is_refused_also_by_an_export(clips, tmp_path):
    data = lay_out(clips, tmp_path, "{source}_{clip}.mp4")
    table, folder = tmp_path / "folds.csv", tmp_path / "run"
    run(SCRIPT, *FINETUNE, *data, "--label_train", table, "--fold", 1, "--out_dir", folder)
    assert column(folder, "val/top1")[-1] < CHANCE_AND_LUCK
    run(SCRIPT, "--mode", "export", "--checkpoint", folder, "--output", tmp_path)

    evaluate = [SCRIPT, "--mode", "eval", "--checkpoint", tmp_path / "classifier.safetensors"]
    assert "--allow_overlap" in run(*evaluate, "--fold", 2, code=2).stderr
    assert run(*evaluate, "--fold", 2, "--allow_overlap").metrics["val/top1"] > 0.8
    assert run(*evaluate, "--label_val", table).metrics["val/clips"] == 48


def test_a_val_folder_of_copies_is_refused(clips, tmp_path):
    for side in ("train", "val"):
        data = lay_out(clips, tmp_path, side + "/{label}/{source}_{clip}.mp4", range(4))
    for stage in (SMALL, FINETUNE):
        assert "left to train on" in run(SCRIPT, *stage, *data, code=2).stderr


def test_a_test_folder_is_scored_once_and_pretraining_on_it_is_said(clips, tmp_path):
    lay_out(clips, tmp_path, "train/{label}/{source}_{clip}.mp4", range(12))
    data = lay_out(clips, tmp_path, "test/{label}/{source}_{clip}.mp4", range(12, 16))
    brief = [*data, "--group_by", r"(\d+)_", "--epochs", 2, "--eval_every", 1, "--out_dir"]
    run(SCRIPT, *SMALL, *brief, tmp_path / "pre")
    start = ["--init", tmp_path / "pre/backbones/epoch_0002"]
    said = run(SCRIPT, *FINETUNE, *start, "--val_share", 0.5, *brief, tmp_path / "fine").stdout
    assert "scored files were in pretraining" in said
    for folder, score in (("pre", "video_probe"), ("fine", "top1")):
        assert len(column(tmp_path / folder, f"val/{score}")) == 3
        (row,) = (row for row in read_rows(tmp_path / folder) if f"test/{score}" in row)
        assert row["test/clips"] == 12
        low, high = row[f"test/{score}_low"], row[f"test/{score}_high"]
        assert low <= row[f"test/{score}"] <= high and high - low > 0.48, "of four groups"


@pytest.mark.parametrize(
    "stage",
    [
        [*SMALL, "--batch_size", 4, "--stop_after", 2],
        [*FINETUNE, "--modality", "audio", "--clips_per_video", 10],
    ],
    ids=["pretraining", "sound"],
)
def test_30_unreadable_files_of_40_are_refused(stage, clips, tmp_path):
    lay_out(clips, tmp_path, "val/{label}/{source}_{clip}.mp4", range(2))
    data = lay_out(clips, tmp_path, "train/{label}/{source}_{clip}.mp4", range(2, 6))
    for number in range(30):
        (tmp_path / f"data/train/A/{number}.mp4").write_text(f"lost {number}")
    for spare in sorted(tmp_path.glob("data/train/*/*_*"))[4:]:
        spare.unlink()
    assert "--max_bad_share" in run(SCRIPT, *stage, *data, code=2).stderr


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Videos in no class folders, whose sound is low if they are dark."""
    folder, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    for number in range(40):
        kind = number % 2
        frames = rng.integers(64, size=(4, 16, 16, 3), dtype=np.uint8) + 160 * kind
        sound = np.sin(np.arange(8000) / (4 - 3 * kind)) / 3 + rng.normal(0, 0.01, 8000)
        write_video(folder / f"{number}.mp4", frames, 4, sound, 8000, sound_codec="flac")
    return folder


@pytest.mark.parametrize("rate, warns", [(1e-9, True), (5e-3, False)])
def test_a_run_that_learned_nothing_says_so(rate, warns, pairs, tmp_path):
    flags = [*SMALL, "--data_dir", pairs, "--val_share", 0.2, "--base_lr", rate]
    flags += ["--encoder", "16,1,2", "--head", 16, 8, 32, "--epochs", 16, "--eval_every", 16]
    result = run(SCRIPT, *flags, "--out_dir", tmp_path)
    assert ("learned nothing" in result.stderr) == warns
    assert ("learned nothing" in (tmp_path / "report.html").read_text()) == warns
