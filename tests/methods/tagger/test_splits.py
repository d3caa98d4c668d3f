"""The part of the training set that is held out, in new runs and in those of the release."""

import hashlib
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import train_tagger
from common import checkpoint
from common.data.tags.label_files import Record
from common.errors import UserError
from common.methods.tagger.data import _hold_out, read_training_data, read_validation_data
from tests.helpers import assert_same_run, column, newest, run
from tests.test_release import release, run_released  # noqa: F401

SCRIPT = "train_tagger.py"
SMALL = ["--preset", "tiny", "--batch_size", 8, "--epochs", 2, "--log_every", 1, "--val_share", 0.3]
LAYOUTS = {
    "one name": [f"{n}/image.jpg" for n in range(600)],
    "two names": [f"{n}/{side}.jpg" for n in range(300) for side in ("front", "back")],
    "deep": [f"{year}/{n}/scans/0.jpg" for year in (2023, 2024) for n in range(300)],
    "classes": [f"class{c}/{n}.jpg" for c in range(100) for n in range(6)],
}
PETS = [f"{pet}/{number}.png" for pet in ("cat", "dog") for number in range(20)]


def write_set(folder, names):
    """Empty images with sidecars, which is all that a split looks at."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
        (folder / name).with_suffix(".txt").write_text("sky")
    return folder


def held_out(folder, *flags):
    args = train_tagger.parse_args(list(map(str, flags or ["--imgs_train", folder])))
    _, val = read_training_data(args, None)
    return {str(path.relative_to(folder)) for path in val.paths}


def held_out_by_the_release(names, share=0.1):
    def draw(name):
        file_name = name.rpartition("/")[2]
        return int(hashlib.sha256(file_name.encode() + b"\0").hexdigest()[:16], 16) / 16**16

    return {name for name in names if draw(name) <= share}


def test_held_out_images_stay_held_out_as_the_set_grows(tmp_path):
    records = [Record("", tmp_path / f"{i}.png", []) for i in range(1000)]
    few, many = _hold_out(records[:500], 0.1)[1], _hold_out(records[::-1], 0.1)[1]
    assert 70 < len(many) < 130
    assert {r.path for r in few} == {r.path for r in many if int(r.path.stem) < 500}


@pytest.mark.parametrize("names", LAYOUTS.values(), ids=LAYOUTS)
def test_repeated_names_give_the_share_wherever_the_set_lies_and_as_it_grows(names, tmp_path):
    early = held_out(write_set(tmp_path / "photos", names[:300]))
    whole = held_out(write_set(tmp_path / "photos", names[300:]))
    assert 40 < len(whole) < 80
    assert early == whole & set(names[:300])
    (tmp_path / "far").mkdir()
    assert held_out((tmp_path / "photos").rename(tmp_path / "far/away")) == whole


def test_unique_names_keep_their_side_even_beside_repeated_ones(tmp_path):
    names = [f"{number % 7}/{number}.jpg" for number in range(300)]
    expected = held_out_by_the_release(names)
    assert held_out(write_set(tmp_path, names)) == expected
    assert held_out(write_set(tmp_path, LAYOUTS["one name"][:50])) & set(names) == expected


@pytest.mark.parametrize(
    ("table", "prefix"), [("photos", ""), ("labels", "../photos/"), ("labels", "{}/")]
)
def test_a_label_file_gives_the_split_of_sidecars(tmp_path, table, prefix):
    names = LAYOUTS["one name"][:100]
    folder = write_set(tmp_path / "photos", names)
    (tmp_path / "labels").mkdir()
    rows = [f"{prefix.format(folder)}{name},sky\n" for name in reversed(names)]
    (file := tmp_path / table / "tags.csv").write_text("path,tags\n" + "".join(rows))
    assert held_out(folder, "--label_train", file) == held_out(folder)


def test_the_encoding_of_accents_does_not_change_the_split(tmp_path):
    splits = []
    for form in ("NFC", "NFD"):
        names = [unicodedata.normalize(form, f"café {n}/image.jpg") for n in range(100)]
        found = held_out(write_set(tmp_path / form, names))
        splits.append({unicodedata.normalize("NFC", name) for name in found})
    assert splits[0] == splits[1]


def test_the_released_rule_can_be_asked_for(tmp_path):
    pets = write_set(tmp_path / "pets", PETS)
    by_name = held_out(pets, "--imgs_train", pets, "--hold_out_by", "name")
    assert by_name == held_out_by_the_release(PETS) != held_out(pets)
    alike = write_set(tmp_path / "alike", LAYOUTS["one name"][:9])
    with pytest.raises(UserError, match="--hold_out_by path"):
        held_out(alike, "--imgs_train", alike, "--hold_out_by", "name")


def test_a_published_checkpoint_is_scored_on_the_split_of_a_new_run(tmp_path):
    folder = write_set(tmp_path / "photos", LAYOUTS["one name"][:100])
    checkpoint.save(tmp_path / "published.ckpt", {"model": {}})
    flags = ["--mode", "eval", "--ckpt", tmp_path / "published.ckpt", "--imgs_train", folder]
    val = read_validation_data(train_tagger.parse_args(list(map(str, flags))), ["sky"])
    assert {str(path.relative_to(folder)) for path in val.paths} == held_out(folder)


def test_a_program_gets_the_training_split_of_a_run_that_stored_no_rule(tmp_path):
    pets = write_set(tmp_path / "pets", PETS)
    checkpoint.save(tmp_path / "old.pt", {"about": {}, "args": {"method": "tagger"}})
    flags = ["--mode", "eval", "--checkpoint", tmp_path / "old.pt", "--imgs_train", pets]
    assert held_out(pets, *flags) == held_out_by_the_release(PETS)


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = write_set(tmp_path_factory.mktemp("pets"), PETS)
    rng = np.random.default_rng(0)
    for name in PETS:
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / name)
        (folder / name).with_suffix(".txt").write_text(name.partition("/")[0])
    return folder


def scored_images(source):
    """The images that `--mode eval` takes for a run or an export."""
    args = train_tagger.parse_args(["--mode", "eval", "--checkpoint", str(source)])
    val = read_validation_data(args, ["cat", "dog"])
    return {f"{path.parent.name}/{path.name}" for path in val.paths}


def test_a_new_run_keeps_its_split(pets, tmp_path):
    command = [SCRIPT, *SMALL, "--imgs_train", pets, "--out_dir", tmp_path]
    run(*command, "--stop_after", 1)
    run(SCRIPT, "--resume", tmp_path, "--stop_after", 2)
    run(*command, "--stop_after", 3)
    export = tmp_path / "model.safetensors"
    run(SCRIPT, "--mode", "export", "--checkpoint", tmp_path, "--output", export)
    expected = held_out(pets, "--imgs_train", pets, "--val_share", 0.3)
    assert expected != held_out_by_the_release(PETS, 0.3)
    assert scored_images(tmp_path) == scored_images(export) == expected
    assert "data has changed" in run(*command, "--hold_out_by", "name", code=2).stderr


@pytest.fixture(scope="module")
def stored(release, pets, tmp_path_factory):  # noqa: F811
    """A folder with what the release made: a run at step 1, its export, and the finished run."""
    folder = tmp_path_factory.mktemp("stored")
    command = [release, SCRIPT, *SMALL, "--imgs_train", pets]
    run_released(*command, "--out_dir", folder / "begun", "--stop_after", 1)
    run_released(*command, "--out_dir", folder / "finished")
    flags = ["--checkpoint", folder / "begun", "--output", folder / "model.safetensors"]
    run_released(release, SCRIPT, "--mode", "export", *flags)
    assert "hold_out_by" not in newest(folder / "begun")["args"], "that was today's code"
    shutil.copy(release / SCRIPT, folder / "copy.py")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("copied", [False, True], ids=["today", "copied"])
def test_a_run_of_the_release_keeps_its_split(stored, pets, tmp_path, copied):
    script = stored / "copy.py" if copied else SCRIPT
    expected = held_out_by_the_release(PETS, 0.3)
    assert set(column(stored / "finished", "val/images")) == {len(expected)}
    sources = [stored / "begun", stored / "model.safetensors"]

    for name in ("resumed", "repeated"):
        folder = shutil.copytree(stored / "begun", tmp_path / name)
        resume = ["--resume", folder]
        repeat = [*SMALL, "--imgs_train", pets, "--out_dir", folder]
        run(script, *(resume if name == "resumed" else repeat), "--stop_after", 2)
        run(script, *repeat, "--stop_after", 3)  # these two continue what today's code saved
        run(script, *resume)
        assert_same_run(stored / "finished", folder)
        sources.append(folder)

    for source in (stored / "begun", tmp_path / "resumed"):
        export = tmp_path / f"{source.name}.safetensors"
        run(script, "--mode", "export", "--checkpoint", source, "--output", export)
        sources.append(export)
    for source in sources:
        assert scored_images(source) == expected, source
    metrics = run(script, "--mode", "eval", "--checkpoint", stored / "finished").metrics
    assert metrics["val/mAP"] == pytest.approx(max(column(stored / "finished", "val/mAP")))
    assert metrics["val/images"] == len(expected)
