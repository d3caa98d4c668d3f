"""The parts of XKD, against reference values and against plain versions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

import train_xkd as xkd
from common import distributed
from common.augment import random_box
from common.data import audio
from common.data.video_index import _RECORD, Videos
from common.errors import UserError
from common.methods.xkd.augment import ClipAugment
from common.methods.xkd.model import Backbone, patchify, pick, unpatchify
from common.optim import clip_each_
from common.schedules import cosine
from tests.helpers import on_ranks, vector

MODALITIES = xkd.MODALITIES


def case(name):
    """A reference case's inputs, and `check(key, actual)`."""
    inputs, expected, tolerance = vector("xkd", name)

    def check(key, actual):
        actual = actual.tolist() if isinstance(actual, torch.Tensor) else actual
        assert np.array(actual) == pytest.approx(np.array(expected[key]), **tolerance), key

    return inputs, check


def parse(*flags):
    return xkd.parse_args([*map(str, flags)])


def make_batch(args, size=4):
    """A real batch of views, cut from noise instead of from files."""
    samples = xkd.Samples(Videos(["a"], np.zeros(1, _RECORD)), args)
    rng, (frames, side, _) = np.random.default_rng(0), samples.shapes.whole["video"]
    samples.reader.read = lambda *_: (
        rng.integers(256, size=(frames, side, side + 5, 3), dtype=np.uint8),
        rng.normal(0, 0.1, samples.shapes.samples).astype("f4"),
    )
    return samples, default_collate([samples.load(0, rng) for _ in range(size)])


def all_losses(model, samples, batch):
    whole, local, orders = samples.views(batch)
    outputs = model(whole, local, orders)
    targets = model.targets(outputs[2], xkd.teacher_temperatures(model.args, 0))
    return xkd.losses(model, whole, orders, outputs, targets) | model.observe(outputs[2], targets)


# ----------------------------------------------------------------------------- reference values


def test_mmd():
    inputs, check = case("mmd")
    x = torch.tensor(inputs["x"], requires_grad=True)
    loss = xkd.mmd(x, torch.tensor(inputs["y"]))
    check("loss", loss)
    check("grad_x", torch.autograd.grad(loss, x)[0])
    inputs, check = case("mmd_far_apart")
    check("loss", xkd.mmd(torch.tensor(inputs["x"]), torch.tensor(inputs["y"])))


def test_mmd_is_accurate_in_float32_at_the_published_width():
    torch.manual_seed(0)
    rows = F.layer_norm(torch.randn(1, 8192) + 0.5 * torch.randn(32, 8192), [8192])
    results = []
    for x in (rows.requires_grad_(), rows.double()):
        loss = xkd.mmd(x[:16], x[16:])
        results.append((loss.item(), torch.autograd.grad(loss, x)[0]))
    (single, gradient), (double, exact) = results
    assert single == pytest.approx(double, rel=1e-5)
    assert (gradient - exact).norm() < 1e-3 * exact.norm()


def test_distillation_and_centres():
    inputs, check = case("distillation")
    model = xkd.XKD(parse("--head", 4, 4, 4))
    model.centres[:] = torch.tensor(inputs["centre"])
    student = torch.tensor(inputs["student"], requires_grad=True)
    teacher = dict.fromkeys(MODALITIES, torch.tensor(inputs["teacher"]))
    for names in (("loss", "centre_after"), ("second_loss", "centre_after_second")):
        targets = model.targets(teacher, dict.fromkeys(MODALITIES, inputs["teacher_temp"]))
        loss = xkd.distillation_loss(student.view(3, 2, 4), targets["video"], 0.1)
        check(names[0], loss)
        if names[0] == "loss":
            check("grad_student", torch.autograd.grad(loss, student)[0])
        model.observe(teacher, targets)
        model.update_teachers(dict.fromkeys(MODALITIES, 1.0))
        check(names[1], model.centres[1])


@pytest.mark.parametrize("mode", ["mean", "softmax"])
def test_refinement(mode):
    inputs, check = case(f"refinement_{mode}")
    for m, other in xkd.OTHER.items():
        names = (f"{m}_tokens", f"{m}_attn", f"{other}_attn")
        check(f"{m}_pooled", xkd.refine(*(torch.tensor(inputs[name]) for name in names), mode))


@pytest.mark.parametrize("m", MODALITIES)
def test_patches(m):
    inputs, check = case(f"patchify_{m}")
    shape, patch = inputs.values()
    x = torch.arange(math.prod(shape)).view(shape)
    check("patches", patchify(x, patch)[0])
    assert unpatchify(patchify(x, patch), patch, shape[2:]).equal(x)


def test_reconstruction():
    inputs, check = case("reconstruction")
    hidden = torch.tensor(inputs["mask"]).bool()
    predicted, target = (torch.tensor(inputs[name])[hidden] for name in ("prediction", "target"))
    check("loss_normalised", xkd.reconstruction_loss(predicted, target, True))
    check("loss_raw", xkd.reconstruction_loss(predicted, target, False))


def test_visible_tokens():
    inputs, check = case("visible_tokens")
    flags = ["--spec_patch_spatial", 1, 64, "--local_views", 0]
    runs = [parse(*flags, "--n_mels", n, "--audio_mask_ratio", r) for n, r in inputs["pairs"]]
    check("kept", [xkd.Shapes(args).visible["audio"] for args in runs])


def test_schedules_and_clipping():
    case("lr_schedule")[1]("values", [cosine(step, 10, 1e-4, 0, 4, 0) for step in range(10)])
    case("ema_schedule")[1]("values", [cosine(step, 8, 0.997, 1) for step in range(8)])
    args = parse("--preset", "paper", "--variant", "MAS")
    ramp = [list(xkd.teacher_temperatures(args, epoch).values()) for epoch in range(40)]
    expected = [*np.linspace([0.09, 0.04], [0.11, 0.06], 30), *[[0.11, 0.06]] * 10]
    assert np.array(ramp) == pytest.approx(np.array(expected))
    inputs, check = case("clip_per_tensor")
    weights = [torch.zeros(2), torch.zeros(2)]
    for weight, gradient in zip(weights, inputs["grads"], strict=True):
        weight.grad = torch.tensor(gradient)
    clip_each_(weights, inputs["clip"])
    check("grads", torch.stack([weight.grad for weight in weights]))


@pytest.mark.parametrize("m", MODALITIES)
def test_positions(m):
    inputs, check = case(f"position_{m}")
    backbone = Backbone(inputs["grid"], [1] * len(inputs["grid"]), 1, 1, 1)
    table = backbone.enc_pos_embed.data
    table[0, :, 0] = torch.sin(0.7 * torch.arange(table.shape[1]))
    check("table", F.pad(backbone.positions(inputs["new_grid"]).flatten(), (1, 0)))


@pytest.mark.parametrize("m", MODALITIES)
def test_backbone_under_the_published_keys(m):
    inputs, check = case(f"backbone_{m}")

    def squares(shape):
        return torch.arange(math.prod(shape), dtype=torch.float64).view(shape) ** 2

    patch = inputs.get("patch_thw") or inputs["patch_mel_time"]
    backbone = Backbone(inputs["global_shape"][2:], patch, 8, 2, 2)
    for key, value in backbone.state_dict().items():
        is_gain = "norm" in key and key.endswith("weight")
        value.copy_(0.3 * torch.sin(0.37 * squares(value.shape) + len(key)) + is_gain)
    whole, local = (torch.sin(0.11 * squares(inputs[f"{v}_shape"])) for v in ("global", "local"))
    tokens, attention = backbone.tokens_and_attention(whole.float())
    check("pooled_global", tokens.mean(1)[0])
    check("pooled_global", backbone.features(whole.float())[0])
    check("cls_attention", attention[0])
    check("pooled_local", backbone.features(local.float())[0])


def test_head():
    inputs, check = case("head")
    weights = {k.removesuffix("_v"): torch.tensor(v) for k, v in inputs["weights"].items()}
    weights |= {f"mlp.4.{name}": weights[f"mlp.1.{name}"] for name in ("weight", "bias")}
    head = xkd.Head(3, 4, 2, 5)
    head.load_state_dict(weights)
    check("logits", head(torch.tensor(inputs["x"])))


def test_log_mel():
    inputs, check = case("log_mel")
    n = torch.arange(64000, dtype=torch.float64)
    t = n / 16000
    wave = 0.5 * torch.sin(2 * math.pi * 440 * t + 1) + 0.05 * (n**2 % 1009 / 1009 - 0.5)
    wave += 0.2 * torch.sin(2 * math.pi * (500 * t + 800 * t**2))
    result = audio.log_mel(wave.float()[None], 16000, 1024, 143, 80)[0, 0]
    check("shape", result.shape)
    check("values", result[inputs["mel_bins"]][:, inputs["frames"]])
    check("mean", result.mean())
    check("std", result.std())

    _, check = case("log_mel_silence")
    silence = audio.log_mel(torch.zeros(1, 16000), 16000, 1024, 143, 80)[0, 0]
    check("shape", silence.shape)
    check("value", silence.max())

    inputs, check = case("mel_filterbank")
    rows = audio._mel_filters(16000, 1024, 80)[inputs["rows"]]
    check("first_bin", (rows > 0).int().argmax(1))
    check("peak_bin", rows.argmax(1))
    check("peak", rows.amax(1))
    check("row_sum", rows.sum(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_log_mel_ignores_autocast(dtype):
    """Evaluation and prediction take it under autocast, and training does not."""
    waves = torch.tensor([[1.0], [1e-4]]) * torch.sin(torch.arange(16000) * math.pi / 8)
    with torch.autocast("cpu", dtype):
        mixed = audio.log_mel(waves, 16000, 1024, 143, 80)
    assert mixed.equal(audio.log_mel(waves, 16000, 1024, 143, 80))


def test_spectrogram_crop():
    _, check = case("spectrogram_crop")
    x = torch.sin(0.9 * torch.arange(24.0)).view(1, 1, 4, 6)
    check("output", audio.crop_spectrograms(x, torch.tensor([[[1, 3], [-1, 7]]]))[0, 0])


@pytest.mark.parametrize(
    ("variant", "count", "views"),
    [("XKD", 206_346_560, 1), ("MAS", 121_319_744, 3), ("MATS", 121_319_744, 3)],
)
def test_the_published_size_on_the_meta_device(variant, count, views):
    """The meta device also raises if anything in a step reads a value on the host."""
    args = parse("--preset", "paper", "--variant", variant)
    with torch.device("meta"):
        model = xkd.XKD(args)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == count
    backbones = [model.teacher[m].backbone for m in MODALITIES]
    assert [sum(p.numel() for p in b.parameters()) for b in backbones] == [87_691_008, 85_509_888]
    assert [len(backbone.state_dict()) for backbone in backbones] == [138, 138]
    assert (backbones[0].encoder is backbones[1].encoder) == (variant == "MATS")
    assert args.local_views == views and model.visible == {"video": 59, "audio": 112}
    if variant == "XKD":
        samples, batch = make_batch(args, 2)
        batch = {name: value.to("meta") for name, value in batch.items()}
        all_losses(model, samples, batch)["loss"].backward()
        model.update_teachers(dict.fromkeys(MODALITIES, 0.9))
        assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


# ------------------------------------------------------------------------------- plain versions


@given(st.integers(0, 2**32))
def test_batched_colours_match_torchvision(seed):
    rng = np.random.default_rng(seed)
    augment = ClipAugment(40, [0.2, 1], [0.4, 0.4, 0.4, 0.2], 0.5, 0.3, 0.5)
    clips = torch.from_numpy(rng.integers(256, size=(2, 3, 2, 40, 40), dtype=np.uint8))
    clips[..., :2] = clips[:, :1, ..., :2]  # grey pixels have no hue
    draws = torch.from_numpy(np.stack([augment.draw(rng), augment.draw(rng)]))
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for clip, draw, fast in zip(clips, draws.tolist(), augment.recolour(clips, draws), strict=True):
        x = clip.transpose(0, 1) / 255
        for i in np.argsort(draw[4:8]):
            x = jitters[i](x, draw[i] + (1 if i < 3 else 0))
        x = TF.rgb_to_grayscale(x, 3) if draw[8] else x
        x = TF.gaussian_blur(x, 5, draw[9]) if draw[9] else x
        torch.testing.assert_close(fast, x.transpose(0, 1), atol=1e-4, rtol=0)


def test_the_smallest_views_are_blurred_too():
    augment, rng = ClipAugment(16, [1, 1], [0] * 4, 0, 0, 1), np.random.default_rng(0)
    clips = torch.from_numpy(rng.integers(256, size=(1, 3, 2, 16, 16), dtype=np.uint8))
    draws = torch.from_numpy(augment.draw(rng))[None]
    plain = TF.gaussian_blur(clips[0] / 255, 3, draws[0, 9].item())
    torch.testing.assert_close(augment.recolour(clips, draws)[0], plain)


@given(st.integers(0, 2**32), st.integers(16, 200), st.integers(16, 200))
def test_crops_stay_inside_and_treat_frames_alike(seed, height, width):
    rng, augment = np.random.default_rng(seed), ClipAugment(8, [0.5, 1], [0] * 4, 0.5, 0, 0)
    left, top, w, h, _ = random_box((width, height), augment.crop_scale, rng)
    assert 0 <= top <= height - h and 0 <= left <= width - w and 0.68 < w / h < 1.47
    frame = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    clip = augment.crop(np.stack([frame, frame]), rng)
    assert clip.shape == (3, 2, 8, 8) and clip.dtype == torch.uint8 and clip[:, 0].equal(clip[:, 1])


@given(st.integers(0, 2**32))
def test_batched_spectrogram_crops_match_interpolate(seed):
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(rng.normal(size=(1, 1, 8, 14))).float()
    box = audio.draw_spectrogram_box(rng, (8, 14), [1.0, 1.5], [[0.6, 1.5], [0.6, 1.5]])
    (top, height), (left, width) = box
    cut = F.pad(x, (3, 4))[..., top : top + height, left + 3 : left + 3 + width]
    assert cut.shape[2:] == (height, width)
    plain = F.interpolate(cut, (8, 14), mode="bicubic", align_corners=True)
    fast = audio.crop_spectrograms(x, torch.from_numpy(box)[None])
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


def test_masking_matches_embedding_all_and_unshuffling():
    torch.manual_seed(0)
    backbone = Backbone((4, 12), (2, 3), 8, 1, 2)
    decoder, x = xkd.Decoder(backbone, 6, 1, 2), torch.randn(1, 1, 4, 12)
    order = torch.randperm(8)
    kept = F.pad(order[:3] + 1, (1, 0))
    encoded = backbone.encoder_norm(backbone.encoder(backbone.embed(x)[:, kept]))
    tokens = decoder.mask_token.repeat(1, 9, 1).index_copy(1, kept, decoder.embed(encoded))
    plain = decoder.output(decoder.transformer(tokens + decoder.positions))[:, 1:]
    fast = decoder(backbone(x, order[None, :3]), order[None])
    torch.testing.assert_close(fast, pick(plain, order[None, 3:]))


def test_pair_gap_and_retrieval():
    torch.manual_seed(0)
    student, targets = torch.randn(6, 5), torch.randn(6, 5).softmax(1)
    rolled = [xkd.distillation_loss(student.roll(i, 0), targets, 0.5).item() for i in range(6)]
    gap = np.mean(rolled[1:]) - rolled[0]
    assert xkd.pair_gap(student, targets, 0.5) == pytest.approx(gap, abs=1e-5)
    video, sound = torch.eye(4), torch.eye(4)[[1, 0, 2, 3]] + 9  # an offset must not matter
    assert xkd.retrieval(video, sound, torch.arange(4))["a2v_r1"] == 0.5
    by_class = xkd.retrieval(video, sound, torch.tensor([0, 0, 1, 1]))
    assert by_class["v2a_r1"] == 1 and by_class["r1_chance"] == 0.5


def alignment_and_gradient(group):
    logits = torch.randn(2, 3, 12, 5, generator=torch.Generator().manual_seed(0))
    mine = logits.chunk(distributed.world_size(), dim=2)[distributed.rank()].requires_grad_()
    loss = xkd.alignment_loss(*mine, group) / distributed.world_size()
    return loss.detach(), torch.autograd.grad(loss, mine)[0]


def alignments():
    return [alignment_and_gradient(group) for group in (3, 4, 5, 32)]


def test_alignment_groups_ignore_the_world_size():
    for (loss, gradient), first, second in zip(alignments(), *on_ranks(alignments), strict=True):
        torch.testing.assert_close(first[0] + second[0], loss)
        torch.testing.assert_close(torch.cat([first[1], second[1]], dim=2), gradient)
    far_apart = 100 * torch.eye(24).view(2, 1, 12, 24)
    assert xkd.alignment_loss(*far_apart, 4).item() == pytest.approx(7 / 4 + 7 / 4)


# --------------------------------------------------------------------------------- the whole step


def test_the_loss_is_the_weighted_mean_and_each_student_has_its_temperature():
    results = []
    for flags in ([], ["--video_student_temp", 0.3]):
        torch.manual_seed(0)
        args = parse(*flags)
        results.append(all_losses(xkd.XKD(args), *make_batch(args)))
    terms, changed = results
    recon, align, cmkd = (
        sum(value for name, value in terms.items() if name.startswith(kind)) / 2
        for kind in ("recon", "align", "cmkd")
    )
    torch.testing.assert_close(terms["loss"], (5 * recon + align + cmkd) / 7)
    assert {name for name in terms if terms[name] != changed[name]} == {"loss", "cmkd_video"}


@pytest.mark.parametrize("view", ["global", "local"])
def test_what_the_teachers_see(view):
    args = parse("--teacher_view", view, "--local_views", 2)
    model, (samples, batch) = xkd.XKD(args), make_batch(args)
    whole, local, orders = samples.views(batch)
    _, student, teacher = model(whole, local, orders)
    seen = whole if view == "global" else {m: local[m][:4] for m in MODALITIES}
    torch.testing.assert_close(teacher, model.teach(seen))
    assert student["audio"].shape == (3, 4, 256) and not teacher["audio"].requires_grad


@pytest.mark.parametrize(("variant", "momentum"), [("XKD", 0.9), ("MAS", 0.9), ("MATS", 0.72)])
def test_teacher_momentum(variant, momentum):
    model = xkd.XKD(parse("--variant", variant))
    for parameter in model.parameters():
        parameter.data.fill_(0 if parameter.requires_grad else 1)
    model.update_teachers({"video": 0.9, "audio": 0.8})
    block = next(model.teacher["video"].backbone.encoder.parameters())
    assert block[0].item() == pytest.approx(momentum)
    assert model.teacher["audio"].head.last_layer.weight[0, 0].item() == pytest.approx(0.8)


def test_collapse_is_reported(capsys):
    healthy = {"entropy_audio": 2.0, "batch_entropy_audio": 4.0}
    for each, overall, remedy in ((5.5, 5.54, "lower"), (0.01, 0.02, "raise")):
        xkd.warn_of_collapse(healthy | {"entropy_video": each, "batch_entropy_video": overall}, 256)
        said = capsys.readouterr().err
        assert f"{remedy} --video_teacher_temp" in said and "audio" not in said


# ---------------------------------------------------------------------------------------- flags

NESTED = """
name: xkd
num_workers: 6
apex: false
sync_bn: true
progress: {print_freq: 7}
dataset:
  batch_size: 128
  audio_fps: 16000.
  train:
    clips_per_video: 2
    vid_aug_kwargs:
      temporal_ratio: 2
      num_local_views: 2
      global: {crop_scale: [0.3, 1.], p_gray: 0.1}
      local: {color: [0.1, 0.2, 0.3, 0.05]}
    aud_aug_kwargs: {num_local_views: 2, local: {vol: 0.3, time_scale: [0.7, 1.2]}}
hyperparams:
  num_epochs: 400
  optimizer: {name: adamw, betas: [0.8, 0.9]}
  lr: {base_lr: 2e-4, warmup_epochs: 5}
  weight_decay: {base: 0.1, final: 0.2, warmup_epochs: 0}
  aud_ema: {base: 0.99, final: 1}
model:
  name: XKD_MAS
  kwargs: {teacher_cfg: large_encoder, student_cfg: large_encoder, apply_cls_token: true,
           projector_cfg: 1024-gelu-3-128-4096-norm3}
  audio_temp_kwargs: {teacher_temp: 0.05, warmup_teacher_temp_epochs: 3}
  fwd_kwargs: {vid_mask_ratio: 0.9, cm_attn_mode: softmax}
"""


def test_the_published_yaml(tmp_path, monkeypatch):
    path = tmp_path / "xkd.yaml"
    path.write_text(NESTED)
    monkeypatch.setenv("NNODES", "2")
    args = parse("-c", path, "--data-dir", "x", "--nproc", 2, "--epochs", 9, "--db", "kinetics400")
    expected = yaml.safe_load("""{
        workers: 3, precision: fp32, log_every: 7, batch_size: 256, clips_per_video: 2, epochs: 9,
        video_temporal_ratio: 2, audio_temporal_ratio: 4, local_views: 2, global_p_gray: 0.1,
        global_crop_scale: [0.3, 1], local_color: [0.1, 0.2, 0.3, 0.05], local_vol: 0.3,
        time_scale: [0.7, 1.2], betas: [0.8, 0.9], base_lr: 0.0002, warmup_epochs: 5,
        weight_decay: 0.1, weight_decay_final: 0.2, audio_ema: 0.99, video_ema: 0.997, variant: MAS,
        encoder: large_encoder, head: [1024, 128, 4096], audio_teacher_temp: 0.05,
        video_teacher_temp: 0.11, audio_temp_epochs: 3, video_mask_ratio: 0.9, cm_attn_mode: softmax
    }""")
    assert {name: getattr(args, name) for name in expected} == expected
    assert f"{path}: no effect: name, sync_bn" in args._flags.notes
    for old, new, message in (
        ("student_cfg: large", "student_cfg: base", "student_cfg is base_encoder, but"),
        ("apply_cls_token: true", "apply_cls_token: false", "apply_cls_token must be True"),
        ("num_epochs: 400", "num_epochs: many", "xkd.yaml: --epochs"),
    ):
        path.write_text(NESTED.replace(old, new))
        with pytest.raises(UserError, match=message):
            parse("--config-file", path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--crop_size 224", r"\(8, 193, 193\) .* --spatial_ratio"),
        ("--hop_length 160", "--hop_length"),
        ("--audio_temporal_ratio 3", "--audio_temporal_ratio"),
        ("--video_mask_ratio 1", "--video_mask_ratio"),
        ("--audio_mask_ratio 0", "--audio_mask_ratio"),
        ("--encoder 50,2,4", "--encoder"),
        ("--decoder huge", "--decoder"),
        ("--teacher_view local --local_views 0", "--local_views"),
        ("--time_scale 1.5 0.6", "--time_scale"),
        ("--n_fft 32768", "--n_fft"),
        ("--n_fft 1023", "--n_fft must be even"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse("--preset", "paper", *flags.split())


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--batch_size 64 --gradient_accumulation_steps 4", ""),
        ("--batch_size 16", ""),
        ("--batch_size 16 --gradient_accumulation_steps 2", "--mmd_group"),
        ("--epochs 20", "--warmup_epochs"),
        ("--epochs 20 --warmup_epochs 2 --variant MAS", "--audio_temp_epochs"),
    ],
)
def test_doubtful_flags_are_named(flags, warning, capsys):
    xkd.warn_of_flags(parse("--preset", "paper", *flags.split()))
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_training_flags_say_that_evaluation_ignores_them(tmp_path):
    torch.save({}, tmp_path / "a.pt")
    flags = ["--shuffle_pairs", "--clips_per_video", 2, "--transcode"]
    notes = parse("--mode", "eval", "--checkpoint", tmp_path / "a.pt", *flags)._flags.notes
    assert sorted(note.split()[0] for note in notes) == ["--clips_per_video", "--shuffle_pairs"]


def test_shuffled_pairs_take_one_other_videos_sound():
    samples = xkd.Samples(Videos("abcdefgh", np.zeros(8, _RECORD)), parse("--shuffle_pairs"))
    samples.reader.read = lambda index, *_: (
        np.full((4, 16, 16, 3), index, np.uint8),
        np.full(8000, 2.0**index, "f4"),
    )
    heard = []
    for seed in (0, 1):
        loaded = [samples.load(index, np.random.default_rng(seed)) for index in range(8)]
        assert [sample["video"].max() for sample in loaded] == list(range(8))
        heard.append([round(math.log2(sample["audio"][0])) for sample in loaded])
    assert heard[0] == heard[1] != list(range(8)) == sorted(heard[0])
