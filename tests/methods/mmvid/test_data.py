"""Videos on disk: layouts, splits, samples, controls, the token cache and the demo's judge."""

import json
import random
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import default_collate

import train_mmvid as mmvid
from common.data.video import write_video
from common.errors import Unreadable, UserError
from common.methods.mmvid import data, demo
from common.methods.mmvid.footage import TokenCache, one_series, random_crop, square
from common.methods.mmvid.model import FrozenModels
from tests.methods.mmvid.tools import add_frames, losses, small, write

SMALL = "--preset tiny --image_size 8 --num_targets 2 --ch_mult 1 2 --text_seq_len 12 --dim 16"


def parse(root, flags=""):
    args = mmvid.parse_args(f"{SMALL} --image_text_folder {root} {flags}".split())
    args.resume_from = None
    return args


@pytest.fixture
def root(tmp_path):
    for number in range(6):
        key = f"person{number // 3}#a#{number}.0"
        add_frames(tmp_path / "set" / "video" / key, number)
        add_frames(tmp_path / "set" / "mask" / key, 100 + number, 2)
        write(tmp_path / "set" / "txt" / f"{key}.txt", f"Kind {number % 2}. B. C\n\nother\n")
    return tmp_path / "set"


def samples_of(root, flags="", training=True):
    args = parse(root, f"--val_folder {root} {flags}")
    videos = data.read_validation_data(args)
    parts = FrozenModels(args, None, [lines[0] for lines in videos.captions])
    torch.manual_seed(0)
    parts.vae = small().requires_grad_(False)
    parts.vae.quantize.embedding.weight.normal_(0, 0.3)
    model = mmvid.MaskedModel(args, parts, mmvid.new_blocks(args))
    model.args = args  # for the loss
    return mmvid.Samples(videos, parts, args, training), model


def draws(samples, index, count=60):
    return [samples.load(index, np.random.default_rng(seed)) for seed in range(count)]


def test_files_gifs_and_folders_give_the_same_frames(tmp_path):
    frames = [np.full((16, 32, 3), 40 * frame, np.uint8) for frame in range(6)]
    for frame in frames:
        frame[:, :4] = 255  # outside the centre crop
    write_video(tmp_path / "a.MP4", frames, 5)
    first, *rest = images = [Image.fromarray(frame) for frame in frames]
    first.save(tmp_path / "b.gif", save_all=True, append_images=rest, duration=100)
    first.save(tmp_path / "thumbnail.jpg")
    (tmp_path / "c.v1").mkdir()
    for number, image in enumerate(images):
        image.save(tmp_path / "c.v1" / f"{number + 7}.png")
    for name in ("a.txt", "b.gif.txt", "c.v1.txt"):
        write(tmp_path / name, name)
    videos = data.read_validation_data(parse(tmp_path, f"--val_folder {tmp_path}"))
    assert videos.captions == [["a.txt"], ["b.gif.txt"], ["c.v1.txt"]]
    assert videos.main_footage.lengths.tolist() == [6, 6, 6]
    for index in range(3):
        pixels = videos.main_footage.read(index, [5, 0, 2]).int()
        assert pixels.shape == (3, 3, 8, 8)
        assert (pixels - torch.tensor([200, 0, 80]).view(3, 1, 1, 1)).abs().max() <= 6


def test_unusable_videos_are_named_and_counted(root, capsys):
    add_frames(root / "video" / "mute", 9)
    add_frames(root / "video" / "brief", 9, count=1)
    write(root / "txt" / "brief.txt", "short")
    train, val, *_ = data.read_training_data(parse(root, "--max_bad_share 0.13"))
    assert (len(train), len(val)) == (3, 3) and not {*train.keys} & {*val.keys}
    warnings = capsys.readouterr().err
    assert "1 videos have no caption" in warnings and ": mute" in warnings
    assert "1 videos have under 2 frames" in warnings and ": brief" in warnings
    with pytest.raises(UserError, match=r"no video .* can be used.*8 videos have under 21 frames"):
        data.read_training_data(parse(root, "--frame_step 20"))
    shutil.rmtree(root / "txt")
    with pytest.raises(UserError, match="7 videos have no caption"):
        data.read_training_data(parse(root))
    for flags, need_captions in [("--video_only", True), ("", False)]:
        sets = data.read_training_data(parse(root, flags), need_captions)
        assert len(sets.train) + len(sets.val) == 7


def test_16_bit_frames_have_one_white(tmp_path):
    for name, value in {"train/a": 800, "train/b": 4000, "val/c": 200}.items():
        (tmp_path / name).mkdir(parents=True)
        for number in range(2):
            frame = np.full((8, 8), value, np.uint16)
            Image.fromarray(frame).save(tmp_path / name / f"{number}.png")
    for flags, white, levels in [
        ("", [0, 4095], [50, 249, 12]),
        ("--white 8000", [8000], [26, 128, 6]),
    ]:
        sets = data.read_training_data(parse(tmp_path, f"--video_only {flags}"))
        videos = [(sets.train, 0), (sets.train, 1), (sets.val, 0)]
        assert [side.main_footage.read(index, [0]).max() for side, index in videos] == levels
        assert sets.flags["white"] == white


def test_subsets(root):
    write(root / "keys.txt", "person0#a#0.0\nperson0#a#1.0\nperson1#a#5.0\n")
    train, val, *_ = data.read_training_data(parse(root, f"--dataset_keys {root}/keys.txt"))
    assert sorted(key[-3] for key in train.keys + val.keys) == ["0", "1", "5"]
    args = parse(root, "--limit_train_batches 0.6")
    first, again = (data.read_training_data(args)[0].keys for _ in range(2))
    assert len(first) == 2 and first == again


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.01, 1), st.integers(0, 99))
def test_a_crop_stays_inside_its_image(width, height, least, seed):
    crop = random_crop(least, np.random.default_rng(seed))
    pixels = square(Image.new("RGB", (width, height), "white"), 4, crop)
    assert least <= crop[0] <= 1 and pixels.shape == (3, 4, 4) and (pixels == 255).all()


def test_clips_and_captions(root):
    flags = "--frame_num 3 --frame_step 4 --drop_sentence --caption_dropout 0.2"
    found = draws(samples_of(root, flags)[0], 1, 150)
    frames = {tuple((sample["target"][:, 1, 0, 0] // 20).tolist()) for sample in found}
    assert frames == {(0, 4), (1, 5), (2, 6), (3, 7)}
    parts = {"Kind 1", "B", "C", "Kind 1. B", "Kind 1. C", "B. C", "Kind 1. B. C"}
    assert {sample["caption"] for sample in found} == parts | {"other", "null"}
    for sample in draws(samples_of(root, f"{flags} --deterministic --visual", False)[0], 1, 5):
        assert sample["caption"] == "Kind 1. B. C"
        assert sample["target"][0, 1, 0, 0] == sample["controls"][0, 1, 0, 0] == 0


def test_control_sources_and_loader_negatives(root):
    flags = "--controls frame clip:1 mask sibling:mask --negvc"
    found = draws(samples_of(root, flags)[0], 4)
    owners = torch.stack([sample["controls"][:, 0, 0, 0] for sample in found]).T
    assert [set(row.tolist()) for row in owners] == [{4}, {4}, {104}, {103, 104, 105}]
    assert all(torch.equal(sample["controls"][1], sample["target"][1]) for sample in found)
    assert {int(sample["negative_controls"][0, 0, 0, 0]) for sample in found} == {1, 3, 5}


def test_motion_colour_spares_the_first_control(root):
    found = draws(samples_of(root, "--controls clip:0 clip:1 --visual_aug_mode motion_color")[0], 4)
    same = [[torch.equal(s["controls"][i], s["target"][i]) for s in found] for i in (0, 1)]
    assert all(same[0]) and 0 < sum(same[1]) < 20


def test_negatives_from_tokens_equal_encoding_the_corrupted_clip(root):
    samples, model = samples_of(root, "--num_targets 3")
    batch = default_collate([samples.load(i % 6, np.random.default_rng(i)) for i in range(24)])
    assert set(batch["corruption"]) == {"swap", "shuffle", "colour", "affine"}
    x = mmvid.prepare(batch, model, training=True)
    for row, (distance, frame) in enumerate(batch["donor"]):
        donor = batch["target"][(row + 1 + distance % 23) % 24, frame]
        pool = [*batch["target"][row], donor, batch["altered"][row]]
        clip = torch.stack([pool[place] for place in batch["order"][row]])
        changed = (clip != batch["target"][row]).flatten(1).any(1).sum()
        assert changed >= 2 if batch["corruption"][row] == "shuffle" else changed == 1
        assert torch.equal(model.vae.encode(clip).flatten(), x["wrong_target"][row])


def test_cached_and_uncached_losses_are_equal(root):
    samples, model = samples_of(root, "--controls frame mask --negvc --rand_visual --beta_dis 1")
    results = []
    for dtype in (torch.uint8, torch.long):
        batch = default_collate([samples.load(i % 6, np.random.default_rng(i)) for i in range(12)])
        assert batch["target"].dtype == batch["controls"].dtype == dtype
        results.append(losses(model, batch))
        samples.cache_tokens(model)
    assert len(batch["target"].unique()) > 4
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_cache_follows_the_vqgan_the_size_and_the_files(root, capsys):
    add_frames(root / "video" / "short", 6, count=5)  # so the others have 3 chunks of 5 frames
    write(root / "txt" / "short.txt", "short")
    vqgan, folders = small(), sorted((root / "video").iterdir())

    def cache(model=vqgan, size=8):
        args = parse(root, f"--val_folder {root} --image_size {size}")
        return TokenCache(data.read_validation_data(args).main_footage, model, args)

    first = cache()
    capsys.readouterr()
    path = first.chunks.path
    assert cache().chunks.path == path and "19 of 19 rows are cached" in capsys.readouterr().out
    assert path not in (cache(model=small()).chunks.path, cache(size=4).chunks.path)
    tokens = first.read(5, [4, 5, 11])  # on both sides of a chunk's end
    assert torch.equal(tokens, vqgan.encode(first.footage.read(5, [4, 5, 11])))
    path.write_bytes(path.read_bytes()[:200])
    assert torch.equal(cache().read(5, [4, 5, 11]), tokens)
    (folders[2] / "3.png").write_bytes(b"broken")
    with pytest.raises(Unreadable, match="person0#a#2"):
        cache().read(2, [3])
    assert "3.png" in capsys.readouterr().err
    assert torch.equal(cache().read(5, [4, 5, 11]), tokens)
    assert "18 of 19 rows are cached" in capsys.readouterr().out  # the other is tried again


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "size"), [("tiny", 32), ("demo", 40), ("demo", 64)])
def test_the_judge_reads_demo_clips_as_their_captions_do(preset, size, tmp_path):
    demo.write_set(tmp_path, on_grid=preset == "demo", counts=(60, 40))
    flags = f"--image_size {size} --val_folder {tmp_path}/val"
    train, val, *_ = data.read_training_data(parse(tmp_path / "train", flags))
    assert not {lines[0] for lines in train.captions} & {lines[0] for lines in val.captions}
    clips = torch.stack([val.main_footage.read(index, range(4)) for index in range(len(val))])
    colours, directions = list(demo._COLOURS), list(demo._DIRECTIONS)
    verdicts = [[colours[c], directions[d]] for c, d in demo.judge(clips)]
    assert verdicts == [lines[0].split()[1::3] for lines in val.captions]
    assert (demo.judge(clips[:, [0, 0]])[:, 1] == -1).all()
    assert (demo.judge(0 * clips) == -1).all()

    def judged(generated):
        args, captions = Namespace(preset=preset, video_only=False), [x[0] for x in val.captions]
        found = demo.scores(generated, 0 * clips, clips, captions, args)
        return {name: float(values.float().mean()) for name, (values, _) in found.items()}

    right, wrong = judged(clips), judged(clips.roll(1, 0))
    assert right["digit_acc"] == right["digit_acc_real"] > 0.9 and wrong["digit_acc"] < 0.25
    assert right["digit_acc_reconstructed"] == judged(0 * clips)["same_digit"] == 0
    changing = torch.cat([clips[:, :3], clips.roll(1, 0)[:, 3:]], 1)
    assert right["same_digit"] == wrong["same_digit"] > 0.95 > 0.25 > judged(changing)["same_digit"]


def named(template, numbers=range(1, 5)):
    return [Path(template.format(number)) for number in numbers]


@pytest.mark.parametrize(
    ("frames", "others"),
    [
        ("img_{:05}.jpg", ["flow_x_{:05}.jpg", "flow_y_{:05}.jpg"]),
        ("img_{:05}.jpg", ["x_{:05}.jpg", "y_{:05}.jpg"]),
        ("frame-{:06}.color.png", ["frame-{:06}.depth.png"]),
        ("{:04}.png", ["{:04}_mask.png", "{:04}_edges.png"]),
        ("{:04}.jpg", ["{:04}.png"]),
        ("rgb_100{}.png", ["depth_200{}.png"]),
        ("take_{}.png", ["other_take_{}.png"]),
        ("left_{}.png", ["right_{}.png"]),
        ("cam0_{}.png", ["cam1_{}.png"]),
        ("mask_{}.png", ["cover.png"]),
        ("flow_of_water_{}.png", ["flow_of_water_{}_depth.png"]),
        ("{:04}.png", ["thumbnail.jpg", "poster_1080.jpg", "folder.jpg", "0002 (1).png"]),
    ],
)
def test_one_series_is_kept(frames, others):
    images = {*named(frames), *(image for other in others for image in named(other))}
    assert one_series(sorted(images)) == named(frames)


def test_ordinary_folders_keep_every_image():
    rng = random.Random(0)
    for images in [
        named("{}.png", "abcd"),
        named("{}.png") + named("{}.JPG", [5, 6]),
        named("frame_{}.png") + named("img_{}.png", [5, 6]),
        named("{}_I.png", [0, 4]) + named("{}_P.png", [1, 2, 3, 5]),
        named("view_{}.png", range(300)),
        named("12-00-{:02}.png") + named("12-01-{:02}.png"),
        *(named("{:032x}.png", [rng.getrandbits(128) for _ in range(n)]) for n in range(1, 30)),
    ]:
        assert one_series(images) == images


def test_the_series_is_named_and_can_be_chosen(tmp_path, capsys):
    for video in "ab":
        (tmp_path / video).mkdir()
        for series, reds in {"img": [10, 20, 30], "flow_x": [1, 2, 3, 4]}.items():
            for red in reds:
                file = tmp_path / video / f"{series}_{red}.png"
                Image.new("RGB", (8, 8), (red, 0, 0)).save(file)

    def reds(flags=""):
        args = parse(tmp_path, f"--val_folder {tmp_path} --video_only {flags}")
        footage = data.read_validation_data(args).main_footage
        return footage.read(1, range(footage.lengths[1]))[:, 0, 0, 0].tolist()

    assert reds() == [10, 20, 30]
    assert "img_10.png to img_30.png" in capsys.readouterr().out
    assert reds("--frame_pattern flow_*") == [1, 2, 3, 4]
    with pytest.raises(UserError, match="no video"):
        reds("--frame_pattern rgb_*")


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


@pytest.mark.slow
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
    for row, message in {"0,x,val,a": "line 8: an earlier row", "0,x,7,a": "'7'"}.items():
        write(table, f"path,caption,split,group\n{text}{row}")
        with pytest.raises(UserError, match=message):
            sides(tmp_path, f"--captions {table}")

    # As in MSR-VTT, whose test videos come in another archive.
    splits = {"0": "train", "1": "train", "2": "validate", "8": "test", "9": "test"}
    videos = [{"video_id": name, "split": split} for name, split in splits.items()]
    sentences = [{"video_id": name, "caption": f"clip {name}"} for name in splits]
    write(tmp_path / "t.json", json.dumps({"videos": videos, "sentences": sentences}))
    assert sides(tmp_path, f"--captions {tmp_path}/t.json") == [{"0", "1"}, {"2"}, set()]


@pytest.mark.parametrize("fault", ["row", "key", "caption", "control"])
def test_too_many_bad_videos_are_refused(tmp_path, fault):
    add_clips(tmp_path / "video", range(6))
    flags = ""
    if fault == "row":
        write(tmp_path / "t.csv", "".join(f"{number},clip {number}\n" for number in range(8)))
        flags = f"--captions {tmp_path}/t.csv"
    elif fault == "key":
        write(tmp_path / "keys.txt", "\n".join("01234567"))
        flags = f"--dataset_keys {tmp_path}/keys.txt"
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


@pytest.mark.slow
def test_real_video_files(real_data, capsys):
    args = parse(real_data / "video_formats", "--video_only --frame_step 4 --val_share 0.2")
    train, val, *_ = data.read_training_data(args)
    assert (len(train), len(val)) == (7, 2) and "1 videos have under 5" in capsys.readouterr().err
    for footage in (train.main_footage, val.main_footage):
        for index, length in enumerate(footage.lengths):
            assert footage.read(index, [length - 5, length - 1]).float().std() > 1
