"""Drawing tokens, mask-predict, autoregression and long videos."""

from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_mmvid as mmvid
from common.data.video import write_video
from common.errors import UserError
from common.methods.mmvid.footage import read_source
from common.methods.mmvid.text import PAD
from tests.benchmarks import mmvid as benchmark
from tests.helpers import vector
from tests.methods.mmvid.tools import build, close, parse, write

SMALL = "--image_size 4 --ch_mult 1 2 --num_targets 2 --text_seq_len 3 --dim 16 --heads 2"
PREFIX = torch.tensor([[1, 2, 3], [4, 5, PAD]])
BLANK = torch.full([2, 32], PAD)


def masked_again(slots, passes):
    """How many tokens each pass after the first masks."""
    counts = []

    def fill(prefix, tokens, masked):
        counts.append(int(masked.sum()))
        return {"msm": torch.zeros(1, slots, 2)}

    model = SimpleNamespace(fill=fill, embed_prefix=torch.clone, target_slots=slots, terms={})
    args, blank = parse(f"--mp_T {passes}"), torch.full([1, slots], PAD)
    mmvid.mask_predict(model, PREFIX[:1], blank, args, torch.Generator())
    return counts[1:]


def test_mask_predict_schedules():
    inputs, expected, _ = vector("mmvid", "mask_predict_counts")
    assert [masked_again(slots, 23) for slots in inputs["free_tokens"]] == expected
    assert masked_again(512, 81)[49:] == [32] * 31
    inputs, expected, tolerance = vector("mmvid", "mask_predict_noise")
    found = mmvid.pass_schedule(Namespace(**inputs, mp_T=8), "t")
    assert found == pytest.approx(expected, **tolerance)


def test_tokens_follow_their_probabilities():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)
    cases = {"": [0.1, 0.2, 0.7], "--top_k 2": [0, 2 / 9, 7 / 9]}
    cases["--temperature 0.5"] = [1 / 54, 4 / 54, 49 / 54]
    for flags, expected in cases.items():
        tokens, confidence = mmvid.draw_tokens(logits, 0, parse(flags), torch.Generator())
        close(tokens.bincount(minlength=3) / len(tokens), expected, {"abs": 0.01})
        torch.testing.assert_close(confidence.exp(), torch.tensor(expected)[tokens])
    assert mmvid.draw_tokens(logits, 9, parse(), torch.Generator())[0].bincount()[0] > 5000


@torch.no_grad()
def spied_passes(flags, passes):
    """The result, and each pass's tokens, mask and score."""
    args, calls = parse(f"{SMALL} --image_size 8 --mp_T {passes} {flags}"), []
    model = build(args)
    fill = model.fill

    def spy(prefix, tokens, masked):
        logits = fill(prefix, tokens, masked)
        calls.append((tokens, masked, logits["rel"].sigmoid() + logits["vid"].sigmoid()))
        return logits

    model.fill = spy
    result = mmvid.mask_predict(model, PREFIX, BLANK, args, torch.Generator())
    assert result.shape == (2, 32) and result.max() < model.codes
    return result, calls


@pytest.mark.parametrize("passes", [1, 55])
def test_any_number_of_passes(passes):
    counts = [32, *masked_again(32, passes)]
    assert len(counts) == passes
    assert [int(masked[0].sum()) for _, masked, _ in spied_passes("", passes)[1]] == counts


def test_beams_start_alike_and_the_best_goes_on():
    result, calls = spied_passes("--mp_B 3", 6)
    results = [*(tokens[::3] for tokens, *_ in calls[2:]), result]  # of each pass after the first
    for after, (tokens, masked, score) in zip(results, calls[1:], strict=True):
        tokens, masked = tokens.view(2, 3, -1), masked.view(2, 3, -1)
        assert (tokens == tokens[:, :1]).all() and (masked != masked[:, :1]).any()
        changed, best = after != tokens[:, 0], masked[[0, 1], score.view(2, 3).argmax(1)]
        assert changed.any() and best[changed].all()


def test_dynamic_sampling_keeps_each_clips_best_pass():
    result, calls = spied_passes("--pnag_dynamic", 200)
    assert len(calls) < 200
    for clip in range(2):
        scores, best = [float(score[clip]) for *_, score in calls[1:]], 0
        for number, score in enumerate(scores):
            best = number if score > scores[best] and number - best <= 5 else best
        assert torch.equal(result[clip], calls[best + 2][0][clip])  # which the next pass reads


@pytest.mark.parametrize("flags", ["--top_k 1", "--num_targets 1"])
@torch.no_grad()
def test_the_key_value_cache_gives_the_same_tokens(flags):
    args = parse(f"{SMALL} --image_size 8 --ar --table_std 1 {flags}")
    model, prefix = build(args), torch.tensor([[1, 2, 3], [4, 5, PAD]])
    tokens = mmvid.autoregress(
        model, prefix, BLANK[:, : model.target_slots], args, torch.Generator()
    )
    assert torch.equal(tokens, benchmark.without_cache(model, prefix, args, torch.Generator()))
    assert len(tokens.unique()) > 3
    if args.top_k:
        assert torch.equal(model({"prefix": prefix, "target": tokens})["msm"].argmax(-1), tokens)


@torch.no_grad()
def test_autoregression_rules_out_cudnns_attention():
    args = parse(f"{SMALL} --image_size 8 --ar")
    model, allowed, is_allowed = build(args), set(), torch.backends.cuda.cudnn_sdp_enabled
    model.transformer.register_forward_hook(lambda *_: allowed.add(is_allowed()))
    mmvid.autoregress(model, PREFIX, BLANK, args, torch.Generator())
    assert allowed == {False} and is_allowed()


@pytest.mark.parametrize("variant", ["", "--ar"])
@torch.no_grad()
def test_guidance_steers_away_from_the_empty_prompt_with_the_same_controls(variant):
    flags = f"{SMALL} {variant} --visual --table_std 1 --top_k 1 --mp_T 1 --text_seq_len 4"
    flags += " --caption_dropout 0.1"
    model, args = build(parse(flags), vocabulary=600), parse(f"{flags} --guidance 3")
    prefix = torch.tensor([[1, 2, 3, PAD, 4, 5, 6, 7], [4, 5, PAD, PAD, 0, 1, 2, 3]])
    empty = torch.cat([torch.tensor([model.text.row("null", 4)] * 2), prefix[:, 4:]], 1)
    model.vae.decode = lambda tokens: tokens.flatten(1)
    tokens = mmvid.generate(model, prefix, args, 0)

    model.terms = {}  # no negatives
    inputs = {"target": tokens, "masked": torch.ones_like(tokens, dtype=bool)}
    prompted, plain = (model(inputs | {"prefix": each})["msm"] for each in (prefix, empty))
    assert torch.equal(tokens, (plain + 3 * (prompted - plain)).argmax(-1))
    assert not torch.equal(tokens, prompted.argmax(-1))


@torch.no_grad()
def test_no_guidance_at_all_samples_the_empty_prompt_in_every_pass():
    flags = f"{SMALL} --image_size 8 --table_std 1 --text_seq_len 4 --mp_T 4 --temperature 0.05"
    model, prefix = build(parse(flags), vocabulary=600), torch.tensor([[1, 2, 3, PAD]])
    model.transformer.resblocks[0].attn.out_proj.weight *= 30  # so that the prompt matters
    empty = torch.tensor([model.text.row("null", 4)])
    unguided = mmvid.generate(model, prefix, parse(f"{flags} --guidance 0 --caption_dropout 1"), 0)
    assert torch.equal(unguided, mmvid.generate(model, empty, parse(flags), 0))
    assert not torch.equal(unguided, mmvid.generate(model, prefix, parse(flags), 0))


def lengthened(mode, size, repeat=None, overlap=1):
    """Every frame is one token, with a number of its own. Also gives each window but the first."""
    windows = []

    def fill(model, prefix, window, args, generator):
        filled = window.where(window != PAD, size * len(windows) + torch.arange(size))
        windows.append(filled.flatten().tolist())
        return filled

    args = Namespace(mode="predict", long_mode=mode, t_repeat=repeat, t_overlap=overlap)
    vars(args).update(seed=0, num_targets=size, source_clip=None)
    model = SimpleNamespace(grid=1, vae=SimpleNamespace(decode=torch.flatten))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mmvid, "mask_predict", fill)
        return mmvid.generate(model, PREFIX[:1], args, 0).tolist(), windows[1:]


def test_the_published_frame_counts():
    modes = "long", "interp", "interp_real"
    assert [len(lengthened(mode, 8, 10)[0]) for mode in modes] == [71, 4096, 7 * 2**9 + 1]
    assert [len(lengthened(mode, 8)[0]) for mode in modes] == [71, 16, 15]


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
    args = parse(f"{SMALL} --image_size 16 --num_targets 8 --depth 1 --mp_B 2 --mp_T 12")
    model, masks = build(args), []
    window = torch.full([2, 8, 64], PAD)
    window[:, kept] = torch.randint(16, [2, len(kept), 64])
    given, fill = window.flatten(1), model.fill

    def spy(prefix, tokens, masked):
        masks.append(masked[0])
        assert torch.equal(tokens[0][given[0] != PAD], given[0][given[0] != PAD])
        return fill(prefix, tokens, masked)

    model.fill = spy
    tokens = mmvid.mask_predict(model, PREFIX, given, args, torch.Generator())
    assert [int(masks[number].sum()) for number in (0, 1, 2, 3, 10, 11)] == counts
    assert not torch.stack(masks)[:, given[0] != PAD].any()
    assert torch.equal(tokens[given != PAD], given[given != PAD]) and tokens.min() >= 0


@torch.no_grad()
def test_autoregression_continues_from_the_kept_tokens():
    args = parse(f"{SMALL} --image_size 8 --ar --table_std 1 --top_k 1")
    model, given = build(args), torch.full([2, 32], PAD)
    given[:, :16] = torch.randint(16, [2, 16])
    tokens = mmvid.autoregress(model, PREFIX, given, args, torch.Generator())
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
        ("interp --t_repeat 40", "over 100,000 frames"),
        ("long --t_repeat 1000000000", "over 100,000 frames"),
        ("long --guidance 2 --caption_dropout 0", "trained with --caption_dropout"),
    ],
)
def test_flags_that_cannot_work(flags, named):
    with pytest.raises(UserError, match=named):
        parse(f"{SMALL} --long_mode {flags}")


def test_a_source_is_read_as_it_is_now_or_refused(tmp_path):
    def read(name):
        args = Namespace(
            source_clip=tmp_path / name, num_targets=4, image_size=16, frame_step=1, white=None
        )
        return read_source(args).float().mean((1, 2, 3))

    ramp = [np.full((16, 16, 3), shade, np.uint8) for shade in range(0, 240, 15)]
    for count in (4, 16):
        write_video(tmp_path / "clip.mp4", ramp[:count], count)
        assert read("clip.mp4").tolist() == pytest.approx([0, 15, 30, 45], abs=3)
    write_video(tmp_path / "brief.mp4", ramp[:3], 4)
    (tmp_path / "empty").mkdir()
    write(tmp_path / "words.mp4", "a dog")
    for name in ("brief.mp4", "words.mp4", "empty", "missing.gif"):
        with pytest.raises(UserError, match=name):
            read(name)
