"""Nothing scored is trained on: not as a copy, by its group, as a neighbour or by a parent."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common import checkpoint
from common.cli import Parser
from common.data import hold_out, splits
from common.data.images import list_images, thumbnail
from common.errors import UserError


def write(root, names, scenes=None, seed=0):
    """An image for each name. Those of one scene differ only by a little noise."""
    rng = np.random.default_rng(seed)
    for name, scene in zip(names, range(len(names)) if scenes is None else scenes, strict=True):
        pixels = np.random.default_rng([seed, scene]).integers(240, size=(8, 8, 3))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + rng.integers(16, size=(8, 8, 3))).astype(np.uint8)).save(
            root / name
        )
    return root


def numbered(count, pattern="{}.png"):
    return [pattern.format(number) for number in range(count)]


def parse(*flags):
    parser = Parser("", "toy", {"tiny": {}}, data_flags=[])
    splits.add_flags(parser)
    args = parser.resolve(list(map(str, flags)))
    args.resume_from = None
    return args


def files_in(root, args):
    return splits.Files(list_images(root, "--data"), root, args)


def sides(root, *flags, val_root=None, save=None, **options):
    """The names of the files to train on, to validate on and to test on."""
    args = parse(*flags)
    files, named = files_in(root, args), val_root and files_in(val_root, args)
    split = splits.split(files, args, 0.2, thumbnail, named, files.classes, **options)
    if save:
        checkpoint.save(save, {"format": 1, "args": {"method": "toy"}, "seen": split.seen()})
    names = files.names + (named.names if named else [])
    return [{names[index] for index in side} for side in (split.train, split.val, split.test)]


def test_the_hold_out_follows_content_alone(tmp_path):
    train, val, _ = sides(write(tmp_path, numbered(50)))
    assert (len(train), len(val)) == (40, 10)
    for name in numbered(50):
        shutil.copy(tmp_path / name, tmp_path / name.replace(".", " (copy)."))
    assert sides(tmp_path)[1] == val | {name.replace(".", " (copy).") for name in val}


def test_a_set_of_one_group_is_scored_only_on_request(tmp_path):
    write(tmp_path, names := numbered(5, "v_Run_g01_c{:02}.png"))
    with pytest.raises(UserError, match=r"all are of one group.*--allow_overlap"):
        sides(tmp_path)
    assert sides(tmp_path, "--allow_overlap", least=2) == [set(names), set(names[:2]), set()]


@pytest.mark.parametrize(
    "pattern, flags", [("v_Run_g{:02}_c{:02}.png", []), ("p{}/{}.png", ["--group_by", r"(p\d+)/"])]
)
def test_groups_stay_whole(tmp_path, pattern, flags):
    group_of = {pattern.format(group, clip): group for group in range(10) for clip in range(4)}
    train, val, _ = sides(write(tmp_path, group_of), *flags)
    assert (len(train), len(val)) == (32, 8)
    assert {group_of[name] for name in train}.isdisjoint(group_of[name] for name in val)
    with pytest.raises(UserError, match="--group_by matches no path"):
        sides(tmp_path, "--group_by", "patient")


@pytest.mark.parametrize(
    "name_of",
    [
        lambda video, frame: f"{23 * video + frame}.png",
        lambda video, frame: f"video{video}_{frame}.png",
        lambda video, frame: f"{'abcdefghijkl'[video]}_{frame}.png",
        lambda video, frame: f"{'ab'[video % 2]}/video{video}/{frame}.png",
    ],
)
def test_frames_of_one_video_stay_on_one_side(tmp_path, name_of):
    video_of = {name_of(video, frame): video for video in range(12) for frame in range(23)}
    train, val, _ = sides(write(tmp_path, video_of, video_of.values()))
    assert len(train) + len(val) == len(video_of) and 40 < len(val) < 100
    assert {video_of[name] for name in train}.isdisjoint(video_of[name] for name in val)


def test_frames_are_found_among_photos_and_beside_a_group(tmp_path):
    scene_of = {f"video{video}_{frame}.png": video for video in range(12) for frame in range(9)}
    scene_of |= {f"photo{number}.png": 12 + number for number in range(200)}
    _, val, _ = sides(write(tmp_path, scene_of, scene_of.values()), "--group_by", "video0_")
    train = scene_of.keys() - val
    assert {name[0] for name in val} == {"v", "p"}
    assert {scene_of[name] for name in train}.isdisjoint(scene_of[name] for name in val)


def test_long_videos_are_parted_where_their_names_change(tmp_path):
    video_of = {f"video{video}_{frame}.png": video for video in range(3) for frame in range(270)}
    _, val, _ = sides(write(tmp_path, video_of, video_of.values()))
    assert val == {name for name in video_of if video_of[name] == 2}


def test_groups_that_are_named_after_training_count_too(tmp_path):
    root = write(tmp_path / "data", [f"{'abc'[number % 3]}{number}.png" for number in range(30)])
    sides(root, save=tmp_path / "run.pt")
    with pytest.raises(UserError, match="left to score"):
        sides(root, "--mode", "eval", "--checkpoint", tmp_path / "run.pt", "--group_by", "^.")


def test_look_alike_classes_are_on_both_sides(tmp_path):
    names = [f"{label}/{number}.png" for label in "abcd" for number in range(20)]
    _, val, _ = sides(write(tmp_path, names, np.arange(80) // 20))
    assert val == {f"{label}/{number}.png" for label in "abcd" for number in range(16, 20)}


@pytest.mark.parametrize(
    "folder, is_ordered", [("camvid11/train/images", 1), ("coco_mini/train", 0)]
)
def test_real_frames_are_split_in_time(real_data, capsys, folder, is_ordered):
    train, val, _ = sides(real_data / folder)
    assert ("look alike" in capsys.readouterr().out) == is_ordered
    assert 0.15 < len(val) / len(train | val) < 0.3
    if is_ordered:
        assert all(late > early for late in val for early in train if late[:6] == early[:6])


def test_a_scored_file_leaves_training(tmp_path):
    root = write(tmp_path / "data", [*numbered(6, "train/{}.png"), "val/a.png", "test/b.png"])
    shutil.copy(root / "train/0.png", root / "val/copy.png")
    shutil.copy(root / "train/1.png", root / "test/copy.png")
    train, val, test = sides(root)
    assert train == set(numbered(6, "train/{}.png")[2:]) and len(val) == len(test) == 2
    assert len(sides(root, "--allow_overlap")[0]) == 6
    with pytest.raises(UserError, match="left to train on"):
        sides(root, val_root=root / "train")


def test_eval_scores_what_was_held_out_and_nothing_that_was_trained_on(tmp_path):
    root = write(tmp_path / "data", numbered(20))
    train, val, _ = sides(root, save=tmp_path / "run.pt")
    write(root, numbered(20, "new{}.png"), seed=1)
    flags = ["--mode", "eval", "--checkpoint", tmp_path / "run.pt"]
    assert sides(root, *flags)[1] == val
    assert len(splits.unseen(files_in(root, parse(*flags)), parse(*flags))) == 24

    for path in list(root.iterdir()):
        if path.name not in train:
            path.unlink()
    with pytest.raises(UserError, match="--allow_overlap"):
        splits.unseen(files_in(root, parse(*flags)), parse(*flags))
    args = parse(*flags, "--allow_overlap")
    assert len(splits.unseen(files_in(root, args), args)) == 16


@pytest.mark.parametrize("with_labels", [True, False])
def test_what_an_ancestor_learned_with_labels_is_not_scored(tmp_path, capsys, with_labels):
    first, second, third = (write(tmp_path / str(n), numbered(10), seed=n) for n in range(3))
    _, unseen, _ = sides(first, save=tmp_path / "1.pt", with_labels=with_labels)
    sides(second, save=tmp_path / "2.pt", parents=[tmp_path / "1.pt", None, "resnet18"])
    _, val, _ = sides(third, val_root=first, parents=[tmp_path / "2.pt"])
    assert val == (unseen if with_labels else set(numbered(10)))
    assert ("8 of 10 scored files were in pretraining" in capsys.readouterr().out) != with_labels


def test_fine_tuning_keeps_its_parents_hold_out_and_trains_on_most_new_files(tmp_path):
    root = write(tmp_path / "data", numbered(50))
    _, first, _ = sides(root, save=tmp_path / "1.pt")
    assert sides(root, parents=[tmp_path / "1.pt"])[1] == first
    write(root, numbered(10, "new{}.png"), seed=1)
    _, second, _ = sides(root, parents=[tmp_path / "1.pt"])
    assert first < second and len(second) == 12


@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.integers(1, 40), st.booleans())
def test_by_hash_parts_no_group_and_keeps_each_class_on_both_sides(groups, count, has_classes):
    keys = np.array(groups, np.uint64)
    classes = keys % 3 if has_classes else np.zeros(len(keys))
    held_out = hold_out.by_hash(keys, count, classes if has_classes else None)
    assert set(keys[held_out]).isdisjoint(keys[~held_out]) and not held_out.all()
    for label in set(classes):
        if len(set(keys[classes == label])) > 1:
            assert label in classes[held_out] and label in classes[~held_out]


def test_independent_rows_are_seldom_taken_for_alike():
    rows = np.random.default_rng(0).normal(size=(200, 15, 2))
    assert sum(hold_out.Neighbours(15, each.__getitem__).are_alike() for each in rows) <= 4
