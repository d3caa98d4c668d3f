"""Long videos: frame counts, kept tokens, and the first clip from a file."""

from argparse import Namespace

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_mmvid as mmvid
from common.errors import UserError
from common.methods.mmvid import sampling
from common.methods.mmvid.footage import write_clip
from common.methods.mmvid.text import PAD
from tests import helpers
from tests.methods.mmvid.test_data import add_frames, write
from tests.methods.mmvid.test_published import write_dalle
from tests.methods.mmvid.test_runs import SMALL as SMALL_RUN
from tests.methods.mmvid.test_script import SMALL, build, parse

PREFIX = torch.tensor([[1, 2, 3], [4, 5, PAD]])


def lengthened(mode, size, repeat=None, overlap=1):
    """Every frame is one token, with a number of its own. Also gives each filled window."""
    windows = []

    def fill(window):
        new = size * (len(windows) + 1) + torch.arange(size).view(1, size, 1)
        windows.append(window.where(window != PAD, new).flatten().tolist())
        return window.where(window != PAD, new)

    args = Namespace(long_mode=mode, t_repeat=repeat, t_overlap=overlap)
    video = sampling.lengthen(torch.arange(size).view(1, size, 1), fill, args)
    return video.flatten().tolist(), windows


def test_the_published_frame_counts():
    counts = [len(lengthened(mode, 8, 10)[0]) for mode in ("long", "interp", "interp_real")]
    assert counts == [71, 4096, 7 * 2**9 + 1]
    assert [len(lengthened(mode, 8)[0]) for mode in ("long", "interp", "interp_real")] == [
        71,
        16,
        15,
    ]


@given(st.integers(2, 9), st.integers(1, 5), st.data())
def test_each_window_starts_with_the_end_of_the_one_before(size, repeat, data):
    overlap = data.draw(st.integers(1, size - 1))
    video, windows = lengthened("long", size, repeat, overlap)
    assert len(video) == len(set(video)) == size + (repeat - 1) * (size - overlap)
    for number, window in enumerate(windows, 1):
        assert window == video[number * (size - overlap) :][:size]


@given(st.sampled_from(["interp", "interp_real"]), st.integers(1, 8), st.integers(2, 4))
def test_a_level_keeps_every_frame_and_puts_new_ones_between(mode, half, repeat):
    size = 2 * half if mode == "interp" else 4 * half
    before, (video, windows) = lengthened(mode, size, repeat - 1)[0], lengthened(mode, size, repeat)
    assert video[::2] == before and len(set(video)) == 2 * len(before) - (mode == "interp_real")
    for place in range(1, len(video) - 1, 2):
        window = next(window for window in windows if video[place] in window)
        start = window.index(video[place]) - 1
        assert window[start : start + 3] == video[place - 1 : place + 2] or size == 2


@pytest.mark.parametrize(
    ("kept", "counts"),
    [([0], [448, 403, 363, 323, 44, 56]), ([0, 2, 4, 6], [256, 230, 207, 184, 25, 32])],
)
@torch.no_grad()
def test_the_schedule_counts_free_tokens_and_never_masks_a_kept_one(kept, counts):
    args = parse(f"{SMALL} --image_size 16 --num_targets 8 --depth 1 --mp_B 2")
    model, masks = build(args), []
    window = torch.full([2, 8, 64], PAD)
    window[:, kept] = torch.randint(16, [2, len(kept), 64])
    given, fill = window.flatten(1), model.fill

    def spy(prefix, tokens, masked):
        masks.append(masked[0])
        assert torch.equal(tokens[0][given[0] != PAD], given[0][given[0] != PAD])
        return fill(prefix, tokens, masked)

    model.fill = spy
    tokens = sampling.mask_predict(model, PREFIX, 12, args, torch.Generator(), given=given)
    assert [int(masks[number].sum()) for number in (0, 1, 2, 3, 10, 11)] == counts
    assert not torch.stack(masks)[:, given[0] != PAD].any()
    assert torch.equal(tokens[given != PAD], given[given != PAD]) and tokens.min() >= 0


@torch.no_grad()
def test_autoregression_continues_from_the_kept_tokens():
    args = parse(f"{SMALL} --image_size 8 --ar --table_std 1 --top_k 1")
    model, given = build(args), torch.full([2, 32], PAD)
    given[:, :16] = torch.randint(16, [2, 16])
    tokens = sampling.autoregress(model, PREFIX, args, torch.Generator(), given)
    likeliest = model({"prefix": PREFIX, "target": tokens})["msm"].argmax(-1)
    assert torch.equal(tokens, given.where(given != PAD, likeliest))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("long --t_overlap 0", "--t_overlap"),
        ("long --t_overlap 2", "--t_overlap"),
        ("interp --ar", "--ar"),
        ("interp --num_targets 3", "multiple of 2"),
        ("interp_real --source_clip a.gif", "multiple of 4"),
        ("interp_real --num_targets 4", "--source_clip"),
        ("interp_real --num_targets 4 --source_clip a.gif --t_repeat 1", "--t_repeat"),
    ],
)
def test_flags_that_cannot_work(flags, named, tmp_path):
    model = write_dalle(tmp_path / "dalle.pt", "")
    with pytest.raises(UserError, match=named):
        parse(f"--mode predict --dalle_path {model} --input a --output b --long_mode {flags}")


def test_real_files_as_the_first_clip(real_data):
    def first_clip(path, step=4):
        args = Namespace(source_clip=real_data / path, num_targets=4, image_size=128)
        return sampling.read_source(Namespace(**vars(args), frame_step=step)).float()

    upright = first_clip("video_formats/talker_upright.mp4")
    (rotated,) = (real_data / "video_formats").glob("talker_rot*")
    assert upright.shape == (4, 3, 128, 128) and (first_clip(rotated) - upright).abs().mean() < 3
    with pytest.raises(UserError, match="too few for 4 at a step of 40"):
        first_clip("video_formats/talker_upright.mp4", 40)


def test_a_source_is_read_as_it_is_now_or_refused_by_its_flag(tmp_path):
    def read(name):
        args = Namespace(source_clip=tmp_path / name, num_targets=4, image_size=16, frame_step=1)
        return sampling.read_source(args).float().mean((1, 2, 3))

    ramp = torch.arange(0, 240, 15, dtype=torch.uint8).view(16, 1, 1, 1).expand(-1, 3, 16, 16)
    for count in (4, 16):
        write_clip(tmp_path / "clip", ramp[:count], fps=count)
        assert read("clip.mp4").tolist() == pytest.approx([0, 15, 30, 45], abs=3)
    (tmp_path / "empty").mkdir()
    for name in ("words.txt", "words.mp4"):
        write(tmp_path / name, "a dog")
    for name in ("words.txt", "words.mp4", "empty", "missing.gif"):
        with pytest.raises(UserError, match=f"--source_clip: .*{name}"):
            read(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds videos/, and a run/ with four frames, a control image and a VQGAN for that."""
    root = tmp_path_factory.mktemp("long")
    for number in range(8):
        add_frames(root / "videos" / str(number), 18 * number, count=7)
        write(root / "videos" / f"{number}.txt", f"clip {number % 3}")
    flags = [*SMALL_RUN, "--image_text_folder", root / "videos", "--num_targets", 4, "--iters", 2]
    helpers.run("train_mmvid.py", *flags, "--mode", "train_vae", "--out_dir", root / "other")
    flags += ["--visual", "--cvae_path", root / "other", "--seed", 1]
    helpers.run("train_mmvid.py", *flags, "--out_dir", root / "run")
    return root


def test_a_program_gets_the_frames_that_it_kept(folder, capsys):
    maker = mmvid.load(folder / "run")
    options = {"controls": [folder / "videos/1/0.png"]}
    (plain,) = maker.predict(["clip 1"], **options)
    (longer,) = maker.predict(["clip 1"], long_mode="long", t_repeat=3, t_overlap=2, **options)
    assert "--pc_prob 0" in capsys.readouterr().err
    (slower,) = maker.predict(["clip 1"], long_mode="interp", **options)
    assert len(longer) == len(slower) == 8
    np.testing.assert_allclose(np.stack([longer[:4], slower[::2]]), [plain, plain], atol=1)

    options |= {"source_clip": folder / "videos/3", "frame_step": 2}
    real = sampling.read_source(Namespace(**vars(maker.args) | options))
    expected = maker.model.vae.decode(maker.model.vae.encode(real)).permute(0, 2, 3, 1)
    (between,) = maker.predict(["clip 1"], long_mode="interp_real", t_repeat=3, **options)
    assert len(between) == 13
    np.testing.assert_allclose(between[::4], expected, atol=1)
    for wrong, named in [({}, "needs --long_mode"), ({"long_mode": "slow"}, "not slow")]:
        with pytest.raises(UserError, match=named):
            maker.predict(["clip 1"], **options, **wrong)


def test_the_command_line(folder, tmp_path):
    write_clip(tmp_path / "source", torch.randint(256, [4, 3, 30, 30], dtype=torch.uint8), 4)
    asked = ["--checkpoint", folder / "run", "--description", "clip 1", "--n_per_sample", 2]
    asked += ["--eval_mode", "long", "--name", "test", "--name_suffix", "_long", "--no_debug"]
    asked += ["--long_mode", "interp_real", "--source_clip", tmp_path / "source.gif"]
    said = helpers.run("train_mmvid.py", *asked, "--frame_step", 2, cwd=tmp_path, code=2).stderr
    assert "source.gif has 4 frames" in said and not list(tmp_path.glob("logs/**/*.gif"))
    helpers.run("train_mmvid.py", *asked, "--nproc", 2, "--batch_size", 1, cwd=tmp_path)
    for take in range(2):
        with av.open(tmp_path / f"logs/test_long/clips/0000_clip-1_{take}.mp4") as file:
            assert len(list(file.decode(video=0))) == 7
