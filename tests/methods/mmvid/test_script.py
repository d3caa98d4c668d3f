"""The method: reference values, masks, negatives, losses, flags and rates."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import train_mmvid as mmvid
from common.errors import UserError
from common.methods.mmvid.data import random_cells, visible_cells
from common.methods.mmvid.model import SavedModel
from common.methods.mmvid.text import PAD
from common.methods.mmvid.vqgan import VQGAN, below, vqgan_from_weights
from common.optim import count_parameters
from tests.benchmarks import mmvid as benchmark
from tests.helpers import vector
from tests.methods.mmvid.tools import build, close, formula, losses, parse, small

SMALL = "--image_size 4 --ch_mult 1 2 --num_targets 2 --text_seq_len 3 --dim 16 --heads 2"


def published_model(path, ar):
    """The reference cases' model, from a dalle.pt with the published keys and shapes."""
    d = 128
    shapes = {"text_emb.weight": (13, d), "text_pos_emb.weight": (3 + ar, d)}
    shapes |= {"image_emb.weight": (16 if ar else 18, d), "special_emb.weight": (5, d)}
    target = "image_pos_emb" if ar else "target_pos_emb"
    for name, axes in ((target, 3), ("visual_pos_emb.module_list.0", 2)):
        for axis in range(axes):
            shapes[f"{name}.weights_{axis}"] = (1, *(1 + (a == axis) for a in range(axes)), d)
    if ar:
        shapes |= {"visual_emb.weight": (20, d), "estimation_pos_emb.weight": (1, d)}
    else:
        shapes["special_pos_emb.weight"] = (5, d)
    layers = {}
    for name, outputs in ({"": 49} if ar else {"": 16, "_rel": 1, "_vid": 1}).items():
        layers |= {f"to_logits{name}.0.": (d,), f"to_logits{name}.1.": (outputs, d)}
    block = {"ln_1.": (d,), "ln_2.": (d,), "attn.in_proj_": (3 * d, d), "attn.out_proj.": (d, d)}
    block |= {"mlp.c_fc.": (4 * d, d), "mlp.c_proj.": (d, 4 * d)}
    for number in range(2):
        layers |= {f"transformer.transformer.resblocks.{number}.{k}": v for k, v in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    weights = {key: formula(key, shape) for key, shape in shapes.items()}
    weights |= {f"vae.model.{key}": value for key, value in small().state_dict().items()}
    weights["vae.model.loss.perceptual_loss.lin0.weight"] = torch.zeros(1)
    torch.save({"iter": 5, "hparams": {}, "vae_params": None, "weights": weights}, path)
    args, saved = parse(f"--mode eval --dalle_path {path}"), SavedModel(path)
    model = build(args, vqgan_from_weights(below("vae.", saved.weights), path))
    saved.load_into(model)
    return model


def reference_inputs(inputs):
    text, visual = torch.tensor(inputs["text"]), torch.tensor(inputs["visual"])
    prefix = torch.cat([text.where(text != 0, PAD), visual.where(visual != 16, PAD)], 1)
    return {"prefix": prefix, "target": torch.tensor(inputs["target"])}


def test_masked_reference_values(tmp_path):
    inputs, expected, tolerance = vector("mmvid", "masked_model_losses")
    model, x = published_model(tmp_path / "dalle.pt", ar=False), reference_inputs(inputs)
    x |= {"masked": torch.tensor(inputs["keep"]) == 0, "informative": torch.ones(2, dtype=bool)}
    x |= {"wrong_prefix": x["prefix"].flip(0), "wrong_target": torch.tensor(inputs["vid_negative"])}
    logits = model(x)
    close(logits["msm"][0, 1], expected["token_logits_row0_pos1"], tolerance)
    loss, means = mmvid.training_loss(mmvid.loss_terms(logits, x, model, True), model.args)
    for name in ("msm", "rel", "vid"):
        close(means[name], expected[name], tolerance)
    for name in ("rel", "vid"):
        both = torch.stack([logits[name], logits[f"wrong_{name}"]])
        close(both, expected[f"{name}_logits_pos_neg"], tolerance)
    close(loss, 7 * expected["msm"] + (expected["rel"] + expected["vid"]) / 2, {"abs": 1e-3})


def test_autoregressive_reference_values(tmp_path):
    inputs, expected, tolerance = vector("mmvid", "autoregressive_loss")
    model, x = published_model(tmp_path / "dalle.pt", ar=True), reference_inputs(inputs)
    x["masked"] = torch.ones(2, 8, dtype=bool)
    logits = model(x)
    close(logits["msm"][0, 3], expected["next_logits"], tolerance)
    loss, _ = mmvid.training_loss(mmvid.loss_terms(logits, x, model, True), model.args)
    close(loss, expected["loss"], tolerance)


def test_attention_mask_and_sequence_lengths():
    _, expected, _ = vector("mmvid", "attention_mask")
    model = build(parse(f"{SMALL} --image_size 2 --text_seq_len 2 --visual"))
    assert model.allowed.int().tolist() == expected["allowed"]
    inputs, expected, _ = vector("mmvid", "sequence_length")
    for (length, visuals, sep), sizes in zip(inputs["text_visuals_sep"], expected, strict=True):
        flags = f"--text_seq_len {length} --insert_sep {sep} --controls {'frame ' * visuals}"
        model = build(parse(f"{SMALL} --image_size 16 --num_targets 8 {flags}"))
        assert [len(model.allowed), model.vid_slot] == sizes
        erased = torch.full((1, length + 64 * visuals), PAD)
        assert model.embed_prefix(erased).shape[1] == model.vid_slot + 1


@pytest.mark.slow
def test_published_size_and_cost():
    with torch.device("meta"):
        args = parse("--preset paper")
        model = build(args, VQGAN(args), vocabulary=49_408)
    parts = model, model.transformer, model.text_emb
    assert [round(count_parameters(part, True) / 1e6, 1) for part in parts] == [124.7, 85.1, 38.0]
    assert 900 < benchmark.step_gflop(model, benchmark.published_batch("meta"), model.args) <= 1000


def batch_of(size, frames=2, cells=4, **changes):
    """Frame t of clip i is all token i * frames + t."""
    ids = torch.arange(size * frames).view(size, frames, 1)
    return {
        "text": torch.arange(size)[:, None].repeat(1, 3),
        "target": ids.repeat(1, 1, cells),
        "masked": torch.rand(size, frames * cells) < 0.7,
        "informative": torch.ones(size, dtype=bool),
        "corruption": ["swap"] * size,
        "order": torch.tensor([[frames, *range(1, frames)]] * size),
        "donor": torch.stack([torch.randint(2**31, [size]), torch.randint(frames, [size])], 1),
        "altered": torch.zeros(size, 3, 4, 4, dtype=torch.uint8),
        **changes,
    }


@pytest.mark.parametrize("size", [2, 3, 6, 7])
def test_negatives_come_from_other_clips(size):
    x = mmvid.prepare(batch_of(size), build(parse(SMALL)), training=True)
    sources = x["wrong_prefix"][:, 0]
    assert sorted(sources.tolist()) == list(range(size)) and (sources != x["rows"]).all()
    assert size != 6 or sources.tolist() == vector("mmvid", "rel_swap")[1]
    assert (x["wrong_target"][:, 0] // 2 != x["rows"]).all()
    assert torch.equal(x["wrong_target"][:, 4:], x["target"][:, 4:])


def test_which_samples_count_for_rel_and_vid():
    model = build(parse(SMALL))
    batch = batch_of(4, informative=torch.tensor([True, False, False, False]))
    x = mmvid.prepare(batch, model, training=True)
    logits = model(x)
    for name in ("rel", "vid"):
        each = F.softplus(-logits[name]) + F.softplus(logits[f"wrong_{name}"])
        torch.testing.assert_close(losses(model, batch)[1][name], each[0])
        torch.testing.assert_close(losses(model, batch, False)[1][name], each.mean())
    _, means = losses(model, batch_of(4, text=torch.ones(4, 3, dtype=torch.long)))
    assert means["rel"] == 0 and means["vid"] > 0


def test_an_empty_mask_costs_nothing():
    model = build(parse(f"{SMALL} --beta_dis 1"))
    loss, means = losses(model, batch_of(2, masked=torch.zeros(2, 8, dtype=bool)))
    loss.backward()
    assert means["msm"] == means["dis"] == 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_dis_has_its_worked_value_and_a_gradient():
    logits = torch.tensor([[[1.0, 0, 0]], [[0, 0, 1]]], requires_grad=True)
    x = {"masked": torch.ones(2, 1, dtype=bool), "rows": torch.arange(2)}
    x["all_targets"] = torch.tensor([[0], [1]])
    values, _ = mmvid.dis_loss(logits, x, torch.tensor([[1.0, 0], [0, 1], [-1, -1]]))
    close(values.mean(), 0.3595, {"abs": 1e-4})
    assert torch.autograd.grad(values.mean(), logits)[0].any()


VARIANTS = ["", "--beta_rel 0", "--beta_vid 0", "--beta_msm 0", "--beta_msm 0 --beta_dis 1", "--ar"]
VARIANTS += ["--visual --insert_sep --use_separate_visual_emb", "--visual --ar"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", VARIANTS)
def test_every_parameter_trains_and_no_step_reads_the_device(flags):
    args = parse(f"{SMALL} {flags}")
    batch = batch_of(2, corruption=["swap", "colour"])
    if args.controls:
        batch |= {"controls": batch["altered"][:, None], "visible": torch.ones(2, 4, dtype=bool)}
    if args.ar:
        del batch["masked"]
    model = build(args).to("meta")
    loss, _ = losses(
        model, {k: v.to("meta") if torch.is_tensor(v) else v for k, v in batch.items()}
    )
    loss.backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


# ---------------------------------------------------------------------------------------- masks


@given(st.integers(1, 16), st.integers(0, 2**32))
def test_a_random_box_is_one_rectangle_smaller_than_the_grid(grid, seed):
    box = random_cells(grid, 0.2, 0.8, np.random.default_rng(seed))
    rows, columns = np.flatnonzero(box.any(1)), np.flatnonzero(box.any(0))
    assert box.sum() == len(rows) * len(columns) and max(len(rows), len(columns)) < grid
    assert (np.diff(rows) == 1).all() and (np.diff(columns) == 1).all()


@pytest.mark.parametrize(
    ("odds", "share"),
    [("1,0,0,0", 0.8), ("0,1,0,0", 1), ("0,0,1,0", 0.43), ("0,0,0,1", 0.57), ("7,1,1,1", 0.76)],
)
def test_masked_shares(odds, share):
    args, rng = parse(f"--msm_strategy_prob {odds}"), np.random.default_rng(0)
    masks = [mmvid.draw_mask(8, args, rng) for _ in range(800)]
    assert np.mean([mask["masked"] for mask in masks]) == pytest.approx(share, abs=0.02)
    assert all(mask["informative"] != mask["masked"].all() for mask in masks if odds != "0,0,0,1")


@pytest.mark.parametrize(("frames", "revealed"), [(1, {0}), (8, {1, 2, 3, 4})])
def test_revealed_frames(frames, revealed):
    args = parse(f"--num_targets {frames} --pc_prob 1 --msm_strategy_prob 0,1,0,0")
    masks = (mmvid.draw_mask(2, args, np.random.default_rng(seed))["masked"] for seed in range(40))
    assert {(~mask).sum() // 4 for mask in masks} == revealed


def test_vc_modes():
    _, expected, _ = vector("mmvid", "vc_mode_patterns")
    rng = np.random.default_rng(0)
    for name, pattern in expected.items():
        flags = name.removesuffix(":mask").replace(":", " --face_mode ")
        args = parse(f"--controls frame frame --vc_mode {flags}")
        first, second = visible_cells(8, args, rng, False).reshape(2, 8, 8).astype(int)
        assert first.sum() == pattern["kept_in_first"]
        assert ["".join(map(str, row)) for row in second.tolist()] == pattern["second"]
    args = parse("--visual --vc_mode shape_4x4")
    assert np.flatnonzero(~visible_cells(4, args, rng, False)).tolist() == [5, 6, 9, 10]


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("--dropout_vc 0.4", {0: 0.4, 64: 0.6}),
        ("--dropout_vc 0.4 --fullvc", {64: 1}),
        ("--fullvc --vc_mode mask_8x8", {64: 0.5, 16: 0.25, 36: 0.25}),
        ("--fullvc --vc_mode mask_8x8 --ar", {64: 0.5, 16: 0.25, 36: 0.25}),
        ("--fullvc --vc_mode face_8x8", {18: 0.5, 8: 0.5}),
    ],
)
def test_visible_cells_in_training(flags, shares):
    args, rng = parse(f"--visual {flags}"), np.random.default_rng(0)
    counts = Counter(int(visible_cells(8, args, rng, True).sum()) for _ in range(600))
    assert {cells: n / 600 for cells, n in counts.items()} == pytest.approx(shares, abs=0.06)


def test_random_erasing():
    args, rng = parse("--visual --fullvc --rand_visual"), np.random.default_rng(0)
    hidden = [64 - int(visible_cells(8, args, rng, True).sum()) for _ in range(200)]
    assert 0 in hidden and 30 <= min(set(hidden) - {0}) <= max(hidden) <= 49
    assert visible_cells(8, args, rng, False).tolist() == [True] * 32 + [False] * 32


def test_pixel_corruptions():
    inputs, expected, tolerance = vector("mmvid", "vid_affine")
    close(mmvid.warp(torch.arange(16).view(1, 4, 4) / 15, *inputs.values())[0], expected, tolerance)
    grey, rng = torch.full((3, 1, 1), 128, dtype=torch.uint8), np.random.default_rng(0)
    shifts = torch.stack([mmvid.shift_colour(grey, rng).flatten() for _ in range(200)]).int() - 128
    assert shifts.min() < -120 and shifts.max() > 120
    changed = {tuple(row.nonzero().flatten().tolist()) for row in shifts}
    assert changed - {()} == {(0,), (1,), (2,), (0, 1, 2)}


# -------------------------------------------------------------------------- flags and rates


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--batch_size 1", "--negvc"),
        ("--batch_size 1 --negvc", "--vid_strategy_prob"),
        ("--msm_strategy_prob 1,2", "--msm_strategy_prob"),
        ("--msm_strategy_prob 1,-2,1,1", "--msm_strategy_prob"),
        ("--vid_strategy_prob 0,0,0,0", "--vid_strategy_prob"),
        ("--msm_bernoulli_prob 0.9,0.1", "--msm_bernoulli_prob"),
        ("--beta_msm 0 --beta_rel 0 --beta_vid 0", "--beta_msm"),
        ("--ar --beta_dis 1", "--beta_dis"),
        ("--ar --mp_B 2", "--mp_B"),
        ("--heads 5", "--heads"),
        ("--vc_mode mask_8x8", "--visual"),
        ("--controls clip:4", "--frame_num"),
        ("--controls clip:x", "--controls"),
        ("--controls frame --num_visuals 2", "--num_visuals"),
        ("--frame_num 2", "--num_targets"),
        ("--start_iter 3", "--dalle_path"),
        ("--image_size 30", "--image_size"),
    ],
)
def test_flags_that_cannot_work(flags, named):
    with pytest.raises(UserError, match=named):
        mmvid.new_blocks(parse(flags))


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--ar --beta_rel 2 --vae_path x --n_embed 9 --ch 16", "beta_rel ch n_embed"),
        ("--vae_path x --restart_every 9 --random_resize_crop_lower_ratio 0.5", "restart_every"),
        ("--disc_start 5 --dropout_vc 0.3", "disc_start dropout_vc"),
        ("--disc_start 5 --disc_weight 1 --dropout_vc 0.3 --visual", ""),
        ("--lr_scheduler steplr --lr_scheduler_warmup 5", "lr_scheduler_warmup"),
        ("--mode train_vae --dalle_path x --depth 3 --n_embed 9", "dalle_path depth"),
    ],
)
def test_flags_without_effect_are_named(flags, idle):
    assert sorted(note.split()[0][2:] for note in parse(flags)._flags.notes) == idle.split()


def test_rel_is_off_when_all_prefixes_are_equal():
    assert list(mmvid.loss_weights(parse("--video_only"))) == ["msm", "vid"]
    assert "rel" in mmvid.loss_weights(parse("--video_only --visual"))


def test_the_demo_has_its_own_preset_which_serves_both_models():
    args = mmvid.parse_args(["--ar"])
    assert (args.preset, args.image_size, args._flags.notes) == ("demo", 40, [])


def test_reference_rates():
    inputs, expected, tolerance = vector("mmvid", "lr_schedules")
    flags = "--preset paper --iters 20000"
    for kind, rates in expected.items():
        rate = mmvid.LRSchedule(parse(f"{flags} --lr_scheduler {kind}"))
        assert [rate.at(step) for step in inputs["updates"]] == pytest.approx(rates, **tolerance)
    assert mmvid.LRSchedule(parse(f"{flags} --lr_scheduler_every 3")).at(301) == mmvid.LRSchedule(
        parse(flags)
    ).at(100)
    assert mmvid.LRSchedule(parse(f"{flags} --no_lr_decay")).at(0) == 1e-4


def test_the_plateau_schedule_is_pytorchs_on_window_means():
    rate = mmvid.LRSchedule(parse("--lr_scheduler reducelronplateau --lr_scheduler_every 2"))
    optimizer = torch.optim.SGD([torch.zeros(1)], rate.at(0))
    options = {"factor": 0.5, "patience": 2, "cooldown": 5, "min_lr": 1e-6}
    plain = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    for window in torch.rand(150, 2, generator=torch.Generator()):
        for loss in window:
            rate.observe(loss)
        plain.step(window.mean())
        assert rate.at(0) == optimizer.param_groups[0]["lr"]
    assert rate.at(0) == 1e-6
