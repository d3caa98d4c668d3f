"""The backbone, the heads and the momentum branch."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import train_patch_contrast as pc
from common.errors import UserError
from common.methods.patch_contrast.model import ViT, _position_table
from tests.methods.patch_contrast.inputs import cases, load, model_of, random_batch, tiny, vector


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


def test_heads_are_guessed_only_for_the_published_position_table(tmp_path):
    args, path = tiny("--width", 384, "--depth", 1), tmp_path / "bare.pth"
    weights = ViT(pc.architecture(args)).net.state_dict()
    torch.save(weights, path)
    assert load(path).architecture["num_heads"] == 8

    weights["pos_embed"].normal_()  # learned, as in a ViT-S with 6 heads
    torch.save(weights, path)
    with pytest.raises(UserError, match="--heads"):
        load(path)
    assert load(path, "--heads", 6).architecture["num_heads"] == 6
    with pytest.raises(UserError, match="--heads"):
        model_of("--init", path)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.slow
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


def test_an_edited_backbone_keeps_its_depth_and_normalisation_in_an_export(tmp_path, monkeypatch):
    def build(sizes):
        backbone = ViT(sizes)
        backbone.neck = copy.deepcopy(backbone.net.blocks[0])
        backbone.mean.fill_(127.5)
        return backbone

    backbone, path = build(pc.architecture(tiny())), tmp_path / "backbone.safetensors"
    pc.write_backbone(backbone, path)
    about = json.loads(path.with_suffix(".vit.json").read_text())
    assert (about["mean"], about["std"]) == ([0.5] * 3, [0.229, 0.224, 0.225])
    with pytest.raises(UserError, match="neck"):
        load(path)
    monkeypatch.setattr(pc, "make_backbone", build)
    torch.testing.assert_close(load(path).state_dict(), backbone.state_dict())


@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (2, 2), (7, 5)])
def test_only_a_published_file_resizes_positions_as_published(tmp_path, rows, columns):
    ours = ViT(pc.architecture(tiny("--depth", 1))).eval()  # a grid of 4 x 4
    images = torch.randint(256, (2, 3, 8 * rows, 8 * columns))
    pc.write_backbone(ours, tmp_path / "export.pth")
    assert torch.equal(load(tmp_path / "export.pth").eval()(images), ours(images))
    torch.save(ours.net.state_dict(), tmp_path / "published.pth")
    published = load(tmp_path / "published.pth", "--heads", 4)

    if (rows, columns) != (4, 4):  # cell i samples the table at (i + 0.5) / (cells + 0.1)
        y, x = (2 * (torch.arange(cells) + 0.5) / (cells + 0.1) - 1 for cells in (rows, columns))
        points = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)[None]
        square = ours.net.pos_embed[:, 1:].mT.unflatten(2, (4, 4))
        table = torch.nn.functional.grid_sample(square, points, "bicubic", "border", False)
        ours.net.pos_embed.data = torch.cat([torch.zeros(1, 1, 64), table.flatten(2).mT], dim=1)
        ours.net.patch_embed.grid_size = (rows, columns)
    torch.testing.assert_close(published(images), ours(images), atol=1e-4, rtol=0)
