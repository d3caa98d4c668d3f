"""Captioned videos on disk: layouts, samples, controls, the token cache and prompts."""

import shutil
from argparse import Namespace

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
from common.methods.mmvid.caption_files import match_captions, read_prompts
from common.methods.mmvid.footage import Footage, random_crop, square
from common.methods.mmvid.frozen import FrozenModels
from common.methods.mmvid.token_cache import TokenCache
from tests.methods.mmvid.test_script import losses
from tests.methods.mmvid.test_vqgan import small

SMALL = "--preset tiny --image_size 8 --num_targets 2 --ch_mult 1 2 --text_seq_len 12 --dim 16"


def parse(root, flags=""):
    args = mmvid.parse_args(f"{SMALL} --image_text_folder {root} {flags}".split())
    args.resume_from = None
    return args


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def add_frames(folder, red, count=12):
    """Red tells the video and green the frame; blue is noise."""
    folder.mkdir(parents=True)
    for frame in range(count):
        pixels = np.random.default_rng([red, frame]).integers(256, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., :2] = red, 20 * frame
        Image.fromarray(pixels).save(folder / f"{frame}.png")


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


def test_a_folder_of_frames_is_listed_only_at_the_start(root, monkeypatch):
    footage = samples_of(root)[0].videos.main_footage
    plain = Footage(list(footage.paths), footage.lengths, 8).read(1, [2, 10])
    monkeypatch.setattr(f"{Footage.__module__}.list_files", None)
    (footage.paths[1] / "0.png").unlink()  # which must not shift the later frames
    assert footage.read(1, [2, 10]).equal(plain) and plain[:, 1, 0, 0].tolist() == [40, 200]
    with pytest.raises(Unreadable, match=r"0\.png"):
        footage.read(1, [0])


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
    assert "1 have no caption" in warnings and ": mute" in warnings
    assert "1 have under 2 frames" in warnings and ": brief" in warnings
    with pytest.raises(UserError, match=r"no video .* can be used.*7 have under 21 frames"):
        data.read_training_data(parse(root, "--frame_step 20"))
    shutil.rmtree(root / "txt")
    with pytest.raises(UserError, match="8 have no caption"):
        data.read_training_data(parse(root))
    for flags, need_captions in [("--video_only", True), ("", False)]:
        sets = data.read_training_data(parse(root, flags), need_captions)
        assert len(sets.train) + len(sets.val) == 7


def test_subsets(root):
    write(root / "keys.txt", "person0#a#0.0\nperson0#a#1.0\nperson1#a#5.0\n")
    train, val, *_ = data.read_training_data(parse(root, f"--dataset_keys {root}/keys.txt"))
    assert sorted(key[-3] for key in train.keys + val.keys) == ["0", "1", "5"]
    args = parse(root, "--limit_train_batches 0.6")
    first, again = (data.read_training_data(args)[0].keys for _ in range(2))
    assert len(first) == 2 and first == again


@pytest.mark.parametrize(
    "table",
    [
        'path,caption\nclips/a.mp4,"one, two"\nclips/a.mp4,three\nclips/sub/é,four\ngone.mp4,x\n',
        "\ufeffClips\r\nText;Video\r\none, two;A\r\nthree;a.MP4\r\nfour;sub\\é\r\nx;gone.mp4\r\n",
        "a.mp4\tone, two\na.mp4\tthree\nsub/é/\tfour\ngone.mp4\tx\n",
        'video_id,caption1,caption2,score\na,"one, two",three,1\nsub/é,four,,2\ngone.mp4,x,,3\n',
    ],
)
def test_caption_tables(tmp_path, table):
    write(tmp_path / "t.csv", table)
    videos = [tmp_path / "clips" / name for name in ("a.mp4", "sub/é", "b.mp4")]
    captions, _, unknown, _ = match_captions(tmp_path / "t.csv", videos, [tmp_path / "clips"])
    assert captions == [["one, two", "three"], ["four"], []] and unknown == ["gone.mp4"]


def test_videos_with_similar_names_keep_their_own_captions(tmp_path):
    write(tmp_path / "t.csv", "path,caption\nab.mp4,one\nab.gif,two\nAb,three\nab,both\n")
    videos = [tmp_path / name for name in ("ab.mp4", "ab.gif", "Ab.mp4")]
    captions = match_captions(tmp_path / "t.csv", videos, []).captions
    assert captions == [["one", "both"], ["two", "both"], ["three"]]


def test_a_table_without_a_caption_column_is_refused(tmp_path):
    write(tmp_path / "t.csv", "path,label,score\na.mp4,x,1\n")
    with pytest.raises(UserError, match=r"t\.csv, line 1"):
        match_captions(tmp_path / "t.csv", [], [])


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.01, 1), st.integers(0, 99))
def test_a_crop_stays_inside_its_image(width, height, least, seed):
    crop = random_crop(least, np.random.default_rng(seed))
    pixels = square(Image.new("RGB", (width, height), "white"), 4, crop)
    assert least <= crop.share <= 1 and pixels.shape == (3, 4, 4) and (pixels == 255).all()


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
    vqgan, folders = small(), sorted((root / "video").iterdir())

    def cache(model=vqgan, size=8):
        args = parse(root, f"--val_folder {root} --image_size {size}")
        return TokenCache(data.read_validation_data(args).main_footage, model, args)

    first = cache()
    capsys.readouterr()
    path = first.chunks.path
    assert cache().chunks.path == path and "2 of 2 rows are cached" in capsys.readouterr().out
    assert path not in (cache(model=small()).chunks.path, cache(size=4).chunks.path)
    tokens = first.read(5, [3, 4])  # on both sides of a chunk's end
    assert torch.equal(tokens, vqgan.encode(first.footage.read(5, [3, 4])))
    path.write_bytes(path.read_bytes()[:200])
    assert torch.equal(cache().read(5, [3, 4]), tokens)
    (folders[2] / "3.png").write_bytes(b"broken")
    with pytest.raises(Unreadable, match=r"3\.png"):
        cache().read(2, [3])
    capsys.readouterr()
    assert torch.equal(cache().read(5, [3, 4]), tokens)
    assert "1 of 2 rows are cached" in capsys.readouterr().out  # the other is tried again


def test_prompts(root):
    def read(text, *flags):
        args = parse(root, " ".join(["--visual", *flags]))
        args.input, args.output = str(text), root / "out"
        return [(prompt.name, prompt.text, len(prompt.files)) for prompt in read_prompts(args)]

    image = "mask/person0#a#0.0/0.png"
    assert read("../A b/c.", f"--control {root / image}") == [("0000_a-b-c", "../A b/c.", 1)]
    assert read("x" * 5000)[0][0] == "0000_" + "x" * 50
    assert read("b", "--video_only") == [("0000_b", "a video", 0)]
    write(root / "p.txt", "\ufeffone, two\r\n\r\nthree\r\n")
    assert read(root / "p.txt") == [("0000_one-two", "one, two", 0), ("0001_three", "three", 0)]
    write(root / "p.csv", f"Prompt,Control 1\none,{image}\ntwo,\n")
    assert read(root / "p.csv") == [("0000_one", "one", 1), ("0001_two", "two", 0)]
    write(root / "one.csv", "prompt\none; two\nthree\n")
    assert [text for _, text, _ in read(root / "one.csv")] == ["one; two", "three"]
    for text, message in {"typo.txt": "not a file", " ": "no prompt"}.items():
        with pytest.raises(UserError, match=message):
            read(text)
    with pytest.raises(UserError, match="takes 1"):
        read("a", "--fullvc")


def test_control_columns_go_by_number_and_absent_images_are_named(root, capsys):
    args = parse(root, "--controls frame mask")
    args.input, args.output = str(root / "p.csv"), root / "out"
    image = "person0#a#0.0/0.png"
    write(root / "p.csv", f"prompt,control2,control1\none,mask/{image},video/{image}\ntwo,,\n")
    assert [int(image[0, 0, 0]) for image in read_prompts(args)[0].read_images(8)] == [0, 100]
    assert "1 prompts are sampled without control images: two" in capsys.readouterr().err
    write(root / "p.csv", f"prompt,control1\none,\n,{image}\n")
    with pytest.raises(UserError, match="line 3: the prompt is empty"):
        read_prompts(args)


@pytest.mark.parametrize(("preset", "size"), [("tiny", 32), ("demo", 40), ("demo", 64)])
def test_the_judge_reads_demo_clips_as_their_captions_do(preset, size, tmp_path):
    write_set = demo.write_moving_digits if preset == "tiny" else demo._write_digits_on_the_grid
    write_set(tmp_path, counts=(60, 40))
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
        found = demo.judge_digits(generated, 0 * clips, clips, captions, args)
        return {name: float(values.mean()) for name, (values, _) in found.items()}

    right, wrong = judged(clips), judged(clips.roll(1, 0))
    assert right["digit_acc"] == right["digit_acc_real"] > 0.9 and wrong["digit_acc"] < 0.25
    assert right["digit_acc_reconstructed"] == judged(0 * clips)["same_digit"] == 0
    changing = torch.cat([clips[:, :3], clips.roll(1, 0)[:, 3:]], 1)
    assert right["same_digit"] == wrong["same_digit"] > 0.95 > 0.25 > judged(changing)["same_digit"]
