"""The parts of patch contrast: matching, views, model, loss and probes."""

import colorsys
import itertools
import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch._subclasses import FakeTensorMode

import train_patch_contrast as pc
from common import distributed
from common.augment import Box, _turn_hue, random_box
from common.data.arrays import write_rows
from common.errors import UserError
from common.methods.patch_contrast import probes
from common.methods.patch_contrast.data import (
    _centre_view,
    knn_bank,
    read_photos,
    read_training_data,
)
from common.methods.patch_contrast.model import ViT, _position_table, load_backbone
from common.optim import clip_each_
from common.schedules import cosine
from common.sync_bn import convert_sync_bn
from tests import helpers

CASES = json.loads((helpers.ROOT / "tests/vectors/patch_contrast.json").read_text())
PAPER_LEVELS = pc.make_levels(pc.parse_args(["--preset", "paper"]))
corners, sides = st.integers(0, 40), st.integers(1, 90)
boxes = st.builds(Box, corners, corners, sides, sides, st.booleans())


@pytest.fixture(autouse=True, scope="module")
def seeded():
    torch.manual_seed(0)


def cases(prefix):
    return [case["name"] for case in CASES if case["name"].startswith(prefix)]


def vector(name):
    return helpers.vector("patch_contrast", name)


def tiny(*flags):
    return pc.parse_args(["--preset", "tiny", *map(str, flags)])


def random_batch(args, size):
    rng, levels = np.random.default_rng(0), pc.make_levels(args)
    crops = [pc.two_boxes((640, 480), pc.Augmentation(), rng) for _ in range(size)]
    table = torch.tensor([[p for x in levels for p in pc.match_cells(*two, x)] for two in crops])
    views = rng.integers(256, size=(size, 2, 3, args.image_size, args.image_size), dtype=np.uint8)
    return {
        "views": torch.from_numpy(views),
        "cells": table[:, :, :2].long(),
        "weights": table[:, :, 2],
    }


# ------------------------------------------------------------------------------------- matching


@pytest.mark.parametrize("name", cases("pairs_"))
def test_pairs_match_the_published_ones(name):
    inputs, expected, tolerance = vector(name)
    a, b = (Box(**inputs[f"box{view}"], flipped=inputs[f"flip{view}"]) for view in (1, 2))
    levels = [
        pc.Level(
            inputs["image_size"] // x["cell"],
            x["max_pairs"],
            tuple(x["row_stride"]),
            tuple(x["col_stride"]),
        )
        for x in inputs["levels"]
    ]
    assert len(levels) == 1 or levels == PAPER_LEVELS
    for level, wanted in zip(levels, expected.values(), strict=True):
        found = pc.match_cells(a, b, level)
        real = sorted(pair for pair in found if pair[2] > 0)
        assert found[len(real) :] == [(0, 0, 0)] * wanted["padding_rows"]
        if "pairs" in wanted:
            assert np.array(real) == pytest.approx(np.array(wanted["pairs"]), **tolerance)
        else:
            weights = sorted(weight for *_, weight in real)
            assert weights == pytest.approx(wanted["sorted_weights"], **tolerance)


def rectangle(left, top, width, height):
    return left, top, left + width, top + height


def cell_of(box, row, column, n):
    width, height = Fraction(box.width, n), Fraction(box.height, n)
    return rectangle(box.left + column * width, box.top + row * height, width, height)


def shared_area(a, b):
    width = min(a[2], b[2]) - max(a[0], b[0])
    return max(min(a[3], b[3]) - max(a[1], b[1]), 0) * width if width > 0 else 0


def brute_force(a, b, level):
    """Intersect every kept cell with every cell of the other view, in exact fractions."""
    n, whole = level.grid, rectangle(*b[:4])
    places = list(itertools.product(range(n), repeat=2))
    first, second = ({place: cell_of(box, *place, n) for place in places} for box in (a, b))
    touching = [place for place in places if shared_area(first[place], whole)]
    shared = shared_area(rectangle(*a[:4]), whole)
    iou = Fraction(shared, a.area + b.area - shared)
    strides = (level.row_stride, level.column_stride)
    steps = [min(max(math.floor(m * iou), low), high) for m, low, high in strides]
    pairs = []
    for place, other in itertools.product(touching, places):
        if any((place[axis] - touching[0][axis]) % steps[axis] for axis in (0, 1)):
            continue
        if area := shared_area(first[place], second[other]):
            cells = [
                r * n + (n - 1 - c if x.flipped else c) for (r, c), x in ((place, a), (other, b))
            ]
            order = (-area, place[0], other[0], place[1], other[1])
            pairs.append((order, (*cells, float(area * n * n / (a.area + b.area)))))
    return ([pair for _, pair in sorted(pairs)] + [(0, 0, 0)] * level.pairs)[: level.pairs]


@settings(max_examples=120)
@given(boxes, boxes, st.sampled_from([*PAPER_LEVELS, pc.Level(1, 1), pc.Level(3, 30)]))
def test_matching_equals_brute_force(a, b, level):
    assert pc.match_cells(a, b, level) == brute_force(a, b, level)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 999))
def test_boxes_fit_and_overlap(width, height, seed):
    a, b = pc.two_boxes((width, height), pc.Augmentation(), np.random.default_rng(seed))
    for box in (a, b):
        assert 0 <= box.left < box.left + box.width <= width
        assert 0 <= box.top < box.top + box.height <= height
    assert a.iou(b) > 0.2 or b[:4] == (0, 0, width, height)
    assert all(pc.match_cells(a, b, level)[0][2] > 0 for level in PAPER_LEVELS)


def test_boxes_follow_the_published_distribution():
    rng = np.random.default_rng(0)
    pairs = [pc.two_boxes((640, 480), pc.Augmentation(), rng) for _ in range(2000)]
    quantiles = np.quantile([a.iou(b) for a, b in pairs], [0.05, 0.5, 0.95])
    assert quantiles == pytest.approx([0.25, 0.49, 0.80], abs=0.02)
    assert np.mean([[a.flipped, b.flipped] for a, b in pairs], 0) == pytest.approx(0.5, abs=0.04)
    assert random_box((900, 30), (0.2, 1), rng) == Box(430, 0, 40, 30)


def test_matched_cells_and_probe_targets_show_the_same_place(tmp_path):
    """In this image a pixel's colour is its position, so the views say where they came from."""
    y, x = np.mgrid[:200, :256].astype(np.uint8)
    Image.fromarray(np.dstack([x, y, x])).save(tmp_path / "ramp.png")
    photos, args = read_photos(tmp_path, "--data_root"), tiny("--image_size", 64)
    samples = pc.Samples(photos, args)
    for seed in range(20):
        sample = samples.load(0, np.random.default_rng(seed))
        pixels = sample["views"][:, :2].float()
        extent = (pixels.amax((2, 3)) - pixels.amin((2, 3))).sum(0)
        levels = [level for level in samples.levels for _ in range(level.pairs)]
        for level, (i, j), weight in zip(levels, sample["cells"], sample["weights"], strict=True):
            centres = F.adaptive_avg_pool2d(pixels, level.grid).flatten(2)
            apart = (centres[0, :, i] - centres[1, :, j]).abs()
            assert weight == 0 or (apart < extent / level.grid / 2 + 1).all()

        a, b = pc.two_boxes((256, 200), pc.Augmentation(), np.random.default_rng(seed))
        partners = torch.from_numpy(pc.true_partners(a, b, 8))
        centres = F.adaptive_avg_pool2d(pixels, 8).flatten(2).mT
        apart = (centres[0] - centres[1][partners])[partners >= 0].abs()
        assert (apart < torch.tensor([b.width, b.height]) / 16 + 1).all()
        assert len(apart) / 64 == pytest.approx(
            shared_area(rectangle(*a[:4]), rectangle(*b[:4])) / a.area, abs=0.2
        )


# ---------------------------------------------------------------------------------------- views


@given(st.floats(-0.5, 0.5), st.sampled_from([1, 85]))
def test_hue_equals_a_turn_in_hsv(turns, step):
    pixels = np.random.default_rng(0).integers(256, size=(1, 200, 3), dtype=np.uint8) // step * step
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels[0].tolist()]
    exact = [colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv]
    assert np.abs(np.asarray(_turn_hue(Image.fromarray(pixels), turns))[0] - exact).max() < 0.501


def test_each_colour_step_obeys_its_flag():
    pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    off = {"jitter": 0, "greyscale": 0, "blur": (0, 0), "solarize": (0, 0)}

    def result(view, **on):
        how, rng = pc.Augmentation(**off | on), np.random.default_rng(1)
        return np.asarray(pc.recolour(Image.fromarray(pixels), view, how, rng))

    assert (result(0) == pixels).all() and (result(0, solarize=(0, 1)) == pixels).all()
    assert (result(1, solarize=(0, 1)) == np.where(pixels < 128, pixels, 255 - pixels)).all()
    assert np.ptp(result(0, greyscale=1), axis=2).max() == 0
    assert result(0, blur=(1, 0)).std() < 0.9 * pixels.std() < result(1, blur=(1, 0)).std()
    assert (result(0, jitter=1, jitter_strength=[0] * 4) == pixels).all()
    for strengths in 0.4 * np.eye(4):
        assert (result(0, jitter=1, jitter_strength=strengths) != pixels).mean() > 0.5


def test_centre_view_is_a_resize_and_a_centre_crop():
    pixels = np.random.default_rng(0).integers(256, size=(512, 640, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    plain = image.resize((320, 256), Image.Resampling.BICUBIC).crop((48, 16, 272, 240))
    assert np.array_equal(_centre_view(image, 224), plain)


# ---------------------------------------------------------------------------------------- model


@pytest.mark.parametrize("name", cases("token_pool"))
def test_pooling(name):
    inputs, expected, tolerance = vector(name)
    cells = pc.pool(torch.tensor(inputs["tokens"]), inputs["grid"] // inputs["block"])
    assert cells.numpy() == pytest.approx(np.array(expected), **tolerance)


def test_position_table():
    inputs, expected, tolerance = vector("position_embedding")
    table = _position_table(inputs["grid"], inputs["dim"])
    assert table.numpy() == pytest.approx(np.array(expected), **tolerance)


def test_backbone_equals_a_plain_vit():
    vit = ViT({"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2})
    w = {name: value.normal_(std=0.3) for name, value in vit.net.state_dict().items()}
    images = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)

    def linear(x, name):
        return x @ w[f"{name}.weight"].flatten(1).T + w[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, [16], w[f"{name}.weight"], w[f"{name}.bias"], eps=1e-6)

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x = linear(F.unfold((images / 255 - mean) / std, 8, stride=8).mT, "patch_embed.proj")
    x = torch.cat([w["cls_token"].expand(3, 1, 16), x], dim=1) + w["pos_embed"]
    for block in ("blocks.0.", "blocks.1."):
        qkv = linear(norm(x, block + "norm1"), block + "attn.qkv")
        q, k, v = qkv.view(3, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = ((q @ k.mT / 8**0.5).softmax(3) @ v).transpose(1, 2).flatten(2)
        x = x + linear(attended, block + "attn.proj")
        x = x + linear(
            F.gelu(linear(norm(x, block + "norm2"), block + "mlp.fc1")), block + "mlp.fc2"
        )
    torch.testing.assert_close(vit(images), norm(x, "norm")[:, 1:])


def test_heads_are_guessed_only_for_the_published_position_table(tmp_path, monkeypatch):
    args, path, warnings = tiny("--width", 384, "--depth", 1), tmp_path / "bare.pth", []
    weights = ViT(pc.architecture(args)).net.state_dict()
    torch.save(weights, path)
    assert load_backbone(path).architecture["num_heads"] == 8

    weights["pos_embed"].normal_()  # learned, as in a ViT-S with 6 heads
    torch.save(weights, path)
    with pytest.raises(UserError, match="--heads"):
        load_backbone(path)
    assert load_backbone(path, heads=6).architecture["num_heads"] == 6
    monkeypatch.setattr(pc.log, "warn", warnings.append)
    pc.start_from(pc.PatchContrast(args), path)
    assert len(warnings) == 1 and "--heads is 4" in warnings[0]


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_published_sizes():
    with torch.device("meta"):
        model = pc.PatchContrast(pc.parse_args(["--preset", "paper"]))
        base = ViT(pc.architecture(pc.parse_args(["--preset", "paper", "--arch", "vit-base"])))
    assert count(model.backbone) == 21_665_664 and len(model.backbone.net.state_dict()) == 150
    assert [count(head) for head in model.projectors] == [18_890_752] * 3
    assert [count(head) for head in model.predictors] == [1_056_768] * 3
    trainable = [p.numel() for p in model.parameters() if p.requires_grad]
    assert (sum(trainable), len(trainable)) == (81_432_576, 182)
    assert [vit.net.blocks[0].attn.num_heads for vit in (model.backbone, base)] == [8, 12]
    assert isinstance(model.projectors[0][2], nn.ReLU)
    assert count(base) == 85_798_656


def test_momentum_branch_starts_equal_and_follows_slowly():
    args = tiny("--drop_path_rate", 0.5)
    model, batch = pc.PatchContrast(args), random_batch(args, 4)
    state = model.state_dict()
    slow = {name: value.clone() for name, value in state.items() if name.startswith("momentum_")}
    online = {f"momentum_{k}": v for k, v in state.items() if k.startswith(("backb", "proj"))}
    torch.testing.assert_close(slow, online, rtol=0, atol=0)

    first, second = (model(batch["views"], batch["cells"]) for _ in range(2))
    assert not torch.equal(first[0], second[0]), "stochastic depth acts on the queries"
    assert torch.equal(first[1], second[1]) and not first[1].requires_grad

    for name, parameter in model.named_parameters():
        if not name.startswith("momentum_"):
            parameter.data += 1
    model.update_momentum_branch(0.9)
    for name, parameter in model.named_parameters():
        if name.startswith("momentum_"):
            torch.testing.assert_close(parameter, slow[name] + 0.1)


def plain_loss(model, batch, args):
    """The method one view, one level and one row at a time."""
    total, start = 0, 0
    for number, (side, pairs) in enumerate(zip(args.cells, args.pairs, strict=True)):
        cells = batch["cells"][:, start : start + pairs].flatten(0, 1)
        weights = batch["weights"][:, start : start + pairs].flatten()
        images, start = torch.arange(len(cells)) // pairs, start + pairs

        def rows(backbone, view, cells=cells, images=images, block=side // args.patch_size):
            maps = backbone(batch["views"][:, view]).mT.unflatten(2, (4, 4))
            return F.avg_pool2d(maps, block).flatten(2)[images, :, cells[:, view]]

        for view in (0, 1):
            q = model.predictors[number](model.projectors[number](rows(model.backbone, view)))
            k = model.momentum_projectors[number](rows(model.momentum_backbone, 1 - view))
            logits = F.normalize(q) @ F.normalize(k).T / args.temp
            if args.loss == "published":
                total += pairs * F.cross_entropy(logits, torch.arange(len(q)))
                continue
            for i in weights.nonzero().flatten():
                twins = (images == images[i]) & (cells == cells[i]).any(1)
                scores = torch.cat([logits[i, i, None], logits[i, ~twins & (weights > 0)]])
                total -= pairs * scores.log_softmax(0)[0] * weights[i] / weights.sum()
    return total / sum(args.pairs)


@pytest.mark.parametrize("kind", ["weighted", "published"])
def test_model_and_loss_equal_the_plain_version(kind):
    args = tiny("--loss", kind)
    model, batch = pc.PatchContrast(args), random_batch(args, 5)
    loss, _ = pc.contrastive_loss(*model(batch["views"], batch["cells"]), batch, args)
    assert loss.item() == pytest.approx(plain_loss(model, batch, args).item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["weighted", "published"])
@helpers.needs_fake_cuda
def test_a_step_never_reads_the_device_or_mixes_devices(kind):
    args = tiny("--loss", kind)
    model = pc.PatchContrast(args).to("meta")
    batch = {name: value.to("meta") for name, value in random_batch(args, 2).items()}
    pc.contrastive_loss(*model(batch["views"], batch["cells"]), batch, args)[0].backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)

    def on_fake_gpu(tensors):
        return {name: torch.empty(x.shape, dtype=x.dtype, device="cuda") for name, x in tensors}

    with FakeTensorMode(), torch.no_grad():
        state = on_fake_gpu([*model.named_parameters(), *model.named_buffers()])
        batch = on_fake_gpu(batch.items())
        codes = torch.func.functional_call(model, state, (batch["views"], batch["cells"]))
        assert pc.contrastive_loss(*codes, batch, args)[0].device.type == "cuda"


# ----------------------------------------------------------------------------------------- loss


def one_direction(inputs, published, rank=0, ranks=1):
    q = torch.tensor(inputs["q"]).chunk(ranks)[rank].requires_grad_()
    distinct = range(len(inputs["q"]))
    cells = torch.tensor([inputs.get("cell1", distinct), inputs.get("cell2", distinct)]).T
    cells = cells.view(-1, inputs["pairs_per_image"], 2).chunk(ranks)[rank]
    keys, weights = F.normalize(torch.tensor(inputs["k"])), torch.tensor(inputs["weights"])
    return q, pc.info_nce(
        F.normalize(q)[None], keys[None], weights, cells, inputs["temp"], published
    )


@pytest.mark.parametrize("name", [*cases("loss_published"), "loss_duplicate", "loss_weighted"])
def test_reference_losses(name):
    inputs, expected, tolerance = vector(cases(name)[0])
    if name == "loss_weighted":  # here the padding key is a negative, as is one that weighs little
        inputs["weights"][-1] = 1e-12
    q, values = one_direction(inputs, published=name != "loss_weighted")
    assert values["loss"].item() == pytest.approx(expected["loss"], **tolerance)
    if "grad_q" in expected:
        values["loss"].backward()
        assert q.grad.numpy() == pytest.approx(np.array(expected["grad_q"]), **tolerance)
    if name == "loss_published":
        assert values["cosine"].item() == pytest.approx(expected["positive_cosine"], **tolerance)


def test_masked_loss_and_its_split_over_ranks(monkeypatch):
    inputs, expected, tolerance = vector("loss_weighted_masked")
    _, values = one_direction(inputs, published=False)
    assert values["loss"].item() == pytest.approx(expected["loss"], **tolerance)

    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    losses = []
    for rank in (0, 1):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        losses.append([one_direction(inputs, x, rank, 2)[1]["loss"].item() for x in (False, True)])
    weighted, published = np.array(losses).T
    assert weighted.mean() == pytest.approx(expected["loss"], **tolerance)
    assert published == pytest.approx(
        vector("loss_two_ranks")[1]["published_per_rank"], **tolerance
    )


def test_collapse_shows_in_the_signs():
    args = tiny()
    batch, collapsed = random_batch(args, 8), torch.ones(8, 11, 2, 32)

    def logged(queries, keys):
        _, values = pc.contrastive_loss(queries, keys, batch, args)
        return {name: value.item() for name, value in values.items()}

    signs = logged(collapsed, collapsed)
    for side in args.cells:
        assert signs[f"cell{side}/loss"] == pytest.approx(signs[f"cell{side}/uniform"], abs=1e-4)
        assert signs[f"cell{side}/spread"] < 1e-5 and signs[f"cell{side}/top1"] == 0
    assert signs["cell32/uniform"] == pytest.approx(2 * math.log(8))

    perfect = torch.randn(8, 11, 2, 32, generator=torch.Generator().manual_seed(0))
    signs = logged(perfect, perfect.flip(2))
    assert [signs["cell8/top1"], signs["cell8/cosine"]] == pytest.approx([1, 1], abs=1e-5)
    assert signs["cell8/spread"] > 0.9
    batch["weights"].zero_()
    assert pc.contrastive_loss(perfect, perfect, batch, args)[0] == 0


def loss_and_gradients(kinds):
    results = {}
    for kind in kinds:
        args = tiny("--loss", kind)
        torch.manual_seed(0)
        model = pc.PatchContrast(args)
        convert_sync_bn(model)
        net, ranks, rank = distributed.wrap(model), distributed.world_size(), distributed.rank()
        batch = {name: x.chunk(ranks)[rank] for name, x in random_batch(args, 8).items()}
        for _ in range(2):  # DDP notices an unused parameter only in the second step
            loss = pc.contrastive_loss(*net(batch["views"], batch["cells"]), batch, args)[0]
            loss.backward()
            model.update_momentum_branch(0.9)
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        results[kind] = distributed.all_sum(loss) / ranks, nn.utils.parameters_to_vector(gradients)
    return results


def test_two_ranks_give_the_loss_and_gradients_of_one():
    kinds = ["weighted", "published"]
    alone = loss_and_gradients(kinds)
    for results in helpers.on_ranks(loss_and_gradients, kinds):
        for kind, (loss, gradients) in results.items():
            assert loss.item() == pytest.approx(alone[kind][0].item(), rel=1e-5)
            assert (gradients - alone[kind][1]).norm() < 1e-4 * gradients.norm()


@pytest.mark.parametrize("name", cases("schedule_"))
def test_schedules(name):
    x, expected, tolerance = vector(name)
    total, warmup = x["epochs"] * x["steps_per_epoch"], x["warmup_epochs"] * x["steps_per_epoch"]
    values = [cosine(step, total, x["base"], x["final"], warmup) for step in range(total)]
    assert values == pytest.approx(expected, **tolerance)


def test_each_gradient_is_clipped_on_its_own():
    inputs, expected, tolerance = vector("clip_per_parameter")
    parameters = [torch.zeros(np.shape(grad)) for grad in inputs["grads"]]
    for parameter, grad in zip(parameters, inputs["grads"], strict=True):
        parameter.grad = torch.tensor(grad)
    clip_each_(parameters, inputs["clip"])
    for parameter, grad in zip(parameters, expected["grads"], strict=True):
        assert parameter.grad.numpy() == pytest.approx(np.array(grad), **tolerance)


# ------------------------------------------------------------------------------ probes and data


@pytest.mark.parametrize("size", [7, 60])
def test_knn_equals_scikit_learn(size):
    from sklearn.neighbors import KNeighborsClassifier

    rng = np.random.default_rng(0)
    queries, bank = rng.normal(size=(1100, 5)), rng.normal(size=(size, 5))
    labels = rng.integers(4, size=size)
    peer = KNeighborsClassifier(
        min(20, size), weights=lambda distance: np.exp((1 - distance) / 0.07), metric="cosine"
    )
    found = probes._knn_predict(*map(torch.from_numpy, (queries, bank, labels)))
    assert found.tolist() == peer.fit(bank, labels).predict(queries).tolist()


def test_correspondence_counts_hits_and_near_misses():
    args = tiny()
    backbone, view = ViT(pc.architecture(args)), torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    views = torch.stack([view, view.roll(8, 2), view, view.roll(16, 2)])[None]
    partners = torch.arange(1, 17).view(1, 4, 4)  # one token to the right
    partners[:, :, 2:] = -1
    backbone.net.pos_embed.zero_()
    metrics = pc.evaluate(backbone, [{"views": views, "partners": partners.flatten(1)}], args)
    names = ["", "_colour", "_raw_patches", "_same_index"]
    assert [metrics[f"correspondence{name}"] for name in names] == [1, 0, 1, 0]
    assert [metrics[f"within_one{name}"] for name in names] == [1, 1, 1, 1]


def test_features_file_grows_batch_by_batch(tmp_path):
    features = torch.randn(1003, 2, 3)
    assert write_rows(tmp_path / "x.npy", features.split([3, 90, 910])) == (1003, 2, 3)
    assert np.array_equal(np.load(tmp_path / "x.npy"), features)


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_held_out_images_survive_a_move_and_leave_a_batch(tmp_path):
    def held_out(folder, *flags):
        root = touch(tmp_path / folder, [f"{number}.jpg" for number in range(50)])
        train, val = read_training_data(tiny("--data_root", root, *flags))
        return len(train), [path.name for path in val.paths], set(train.paths) & set(val.paths)

    size, names, both = held_out("here")
    assert (size, len(names), both) == (45, 5, set())
    assert held_out("there", "--seed", 1)[1] == names
    assert held_out("here", "--batch_size", 48)[0] == 48
    assert held_out("here", "--val_images", 0)[0] == 50


def test_knn_needs_class_folders_and_unseen_images(tmp_path):
    def photos(folder, *names):
        return read_photos(touch(tmp_path / folder, names), "--val_root")

    train = photos("train", "cat/1.jpg", "dog/deep/2.jpg", "dog/3.jpg")
    assert knn_bank(train, photos("val", "dog/4.jpg"), 9).classes.tolist() == ["cat", "dog", "dog"]
    assert len(knn_bank(train, photos("val"), 2)) == 2
    for val in (train, photos("flat", "4.jpg"), photos("other", "fox/4.jpg")):
        assert knn_bank(train, val, 9) is None


def test_published_flags():
    words = (
        "--data-root x --nepoch 3 --divide-size 112 --divide_size2 224 --max_size 7 --max-size3 1"
    )
    args = pc.parse_args(words.split())
    assert (args.epochs, args.cells, args.pairs) == (3, [16, 112, 224], [7, 10, 1])
    args = pc.parse_args(["--preset", "imagenet"])
    assert (args.epochs, args.warmup_epoch, args.batch_size) == (200, 30, 512)


@pytest.mark.parametrize(
    "flags",
    [
        "--image_size 40",
        "--patch_size 16",
        "--cells 8 16",
        "--cells 8 8 32",
        "--cells 32 16 8",
        "--heads 5",
        "--batch_size 1",
        "--min_iou 1",
        "--jitter_strength 0 0 0 0.6",
        "--max_size 1 2",
    ],
)
def test_bad_flags_are_named(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        tiny(*flags.split())
