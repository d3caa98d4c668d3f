"""The samples, model and loss of train_xkd.py, against reference values and plain versions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import train_xkd as xkd
from common import distributed
from common.methods.xkd.media import MODALITIES, Clips, Shapes
from common.methods.xkd.model import Transformer
from common.optim import clip_each_
from common.schedules import cosine
from tests.helpers import on_ranks
from tests.methods.xkd.helpers import case, parse

OTHER = {"video": "audio", "audio": "video"}


def make_batch(args, size=4):
    """A real batch of views, cut from noise instead of from files."""
    clips, rng = Clips(["a"], MODALITIES, args), np.random.default_rng(0)
    frames, side, _ = clips.shapes.global_view["video"]
    clips.pictures = lambda *_: rng.integers(256, size=(frames, side, side + 5, 3), dtype=np.uint8)
    clips.sound = lambda *_: rng.normal(0, 0.1, clips.shapes.samples).astype("f4")
    samples = xkd.Samples(clips, args)
    return samples, default_collate([samples.load(0, rng) for _ in range(size)])


def all_losses(model, samples, batch):
    whole, local, orders = samples.views(batch)
    outputs = model(whole, local, orders)
    targets = model.targets(outputs[2], xkd.teacher_temperatures(model.args, 0))
    return xkd.losses(model, whole, orders, outputs, targets) | model.observe(outputs[2], targets)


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
    for m, other in OTHER.items():
        names = (f"{m}_tokens", f"{m}_attn", f"{other}_attn")
        check(f"{m}_pooled", xkd.refine(*(torch.tensor(inputs[name]) for name in names), mode))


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
    check("kept", [Shapes(args).visible["audio"] for args in runs])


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


@pytest.mark.slow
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
    backbones = [model.teachers[m].backbone for m in MODALITIES]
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


def alignment_and_gradient(group, audio_views):
    logits = torch.randn(2, 3, 12, 5, generator=torch.Generator().manual_seed(0))
    mine = logits.chunk(distributed.world_size(), dim=2)[distributed.rank()].requires_grad_()
    loss = xkd.alignment_loss(mine[0], mine[1, :audio_views], group) / distributed.world_size()
    return loss.detach(), torch.autograd.grad(loss, mine)[0]


def alignments():
    return [alignment_and_gradient(group, views) for group in (3, 4, 5, 32) for views in (3, 2)]


@pytest.mark.slow
def test_alignment_groups_ignore_the_world_size():
    for (loss, gradient), first, second in zip(alignments(), *on_ranks(alignments), strict=True):
        torch.testing.assert_close(first[0] + second[0], loss)
        torch.testing.assert_close(torch.cat([first[1], second[1]], dim=2), gradient)
    far_apart = 100 * torch.eye(24).view(2, 1, 12, 24)
    assert xkd.alignment_loss(*far_apart, 4).item() == pytest.approx(7 / 4 + 7 / 4)


def test_well_separated_rows_of_unequal_views():
    video, sound = (100 * torch.eye(192)).view(6, 32, 192).split([4, 2])
    assert xkd.alignment_loss(video, sound, 32).item() == pytest.approx(7 / 128 + 7 / 64)


def plain_mmd(x, y):
    def kernel(a, b):
        distances = (a[:, None] - b).double().square().sum(-1)
        return sum((-(10.0**power) * distances).exp() for power in range(-3, 4)).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


@pytest.mark.parametrize(("video_views", "audio_views"), [(3, 1), (0, 2), (1, 0)])
def test_unequal_views_against_a_plain_loss(video_views, audio_views):
    torch.manual_seed(0)
    counts = ["--local_views", video_views, "--audio_local_views", audio_views]
    args = parse("--variant", "MAS", "--encoder", "16,1,2", *counts)
    model, (samples, batch) = xkd.XKD(args), make_batch(args)
    terms = all_losses(model, samples, batch)

    whole, local, orders = samples.views(batch)
    teacher = model.teach(whole)
    temperatures = xkd.teacher_temperatures(args, 0)
    rows, cmkd = {}, 0
    for modality, count in (("video", video_views), ("audio", audio_views)):
        student, other = model.students[modality], OTHER[modality]
        visible = orders[modality][:, : model.visible[modality]]
        tokens = [student.backbone(whole[modality], visible)]
        tokens += [student.backbone(local[modality][4 * n : 4 * n + 4]) for n in range(count)]
        views = [student.head(each[:, 1:].mean(1)) for each in tokens]
        targets = (teacher[other] / temperatures[other]).softmax(1)
        cmkd += sum(F.cross_entropy(view, targets) for view in views) / (1 + count) / 2
        rows[modality] = torch.cat(views)
    align = (plain_mmd(*rows.values()) + plain_mmd(*teacher.values())) / 2
    recon = (terms["recon_video"] + terms["recon_audio"]) / 2
    plain = (5 * recon + align + cmkd) / 7

    assert terms["loss"].item() == pytest.approx(plain.item(), rel=1e-5)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(plain, weights, retain_graph=True)
    found = torch.autograd.grad(terms["loss"], weights)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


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
    block = next(model.teachers["video"].backbone.encoder.parameters())
    assert block[0].item() == pytest.approx(momentum)
    assert model.teachers["audio"].head.last_layer.weight[0, 0].item() == pytest.approx(0.8)


def test_checkpointing_reaches_a_transformer_that_a_copy_adds():
    model = xkd.XKD(parse())
    added = model.students["video"].neck = Transformer(8, 1, 2)
    xkd.wrap(model, parse("--grad_checkpointing"))
    passes = []
    added.blocks[0].norm1.register_forward_hook(lambda *_: passes.append(1))
    added(torch.randn(1, 2, 8, requires_grad=True)).sum().backward()
    assert len(passes) == 2


def test_shuffled_pairs_take_one_other_videos_sound():
    args = parse("--shuffle_pairs")
    clips = Clips("abcdefgh", MODALITIES, args)
    clips.pictures = lambda index, _: np.full((4, 16, 16, 3), index, np.uint8)
    clips.sound = lambda index, _: np.full(8000, 2.0**index, "f4")
    samples = xkd.Samples(clips, args)
    heard = []
    for seed in (0, 1):
        loaded = [samples.load(index, np.random.default_rng(seed)) for index in range(8)]
        assert [sample["video"].max() for sample in loaded] == list(range(8))
        heard.append([round(math.log2(sample["audio"][0])) for sample in loaded])
    assert heard[0] == heard[1] != list(range(8)) == sorted(heard[0])


def test_pair_gap_and_retrieval():
    torch.manual_seed(0)
    student, targets = torch.randn(6, 5), torch.randn(6, 5).softmax(1)
    rolled = [xkd.distillation_loss(student.roll(i, 0), targets, 0.5).item() for i in range(6)]
    gap = np.mean(rolled[1:]) - rolled[0]
    assert xkd.pair_gap(student, targets, 0.5)[0] == pytest.approx(gap, abs=1e-5)
    video, sound = torch.eye(4), torch.eye(4)[[1, 0, 2, 3]] + 9  # an offset must not matter
    assert xkd.retrieval(video, sound, torch.arange(4), 4)["a2v_r1"] == 0.5
    by_class = xkd.retrieval(video, sound, torch.tensor([0, 0, 1, 1]), 2)
    assert by_class["v2a_r1"] == 1 and by_class["r1_chance"] == 0.5
    assert by_class["a2v_r1_low"] == pytest.approx(0.342, abs=1e-3), "of two groups"
    uneven = xkd.retrieval(torch.eye(10), torch.eye(10), torch.tensor([0] * 8 + [1] * 2), 10)
    assert uneven["r1_chance"] == pytest.approx(0.8 * 0.8 + 0.2 * 0.2)
    assert uneven["r5_chance"] == pytest.approx(1 - 0.2 * 56 / 252), "8 and 10, choose 5"


def test_each_view_gets_its_own_augmentation_flags():
    flags = "--global_p_gray 1 --local_p_gray 0 --local_crop_scale 0.3 0.7"
    samples, batch = make_batch(parse(*flags.split()))
    assert batch["colour"][:, 8].all() and not batch["colour0"][:, 8].any()
    assert samples.global_augment.crop_scale == [0.85, 1]
    assert samples.local_augment.crop_scale == [0.3, 0.7]
