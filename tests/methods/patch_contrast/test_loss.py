"""The loss on one rank and on two, its schedules and the clipping of its gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import train_patch_contrast as pc
from common import distributed
from common.optim import clip_each_
from common.schedules import cosine
from common.sync_bn import convert_sync_bn
from tests import helpers
from tests.methods.patch_contrast.inputs import cases, random_batch, tiny, vector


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
@pytest.mark.slow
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


@pytest.mark.slow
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
