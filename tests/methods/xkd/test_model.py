"""The stock networks, against reference values and against plain versions."""

import math

import pytest
import torch
import torch.nn.functional as F

from common.methods.xkd.media import MODALITIES
from common.methods.xkd.model import Backbone, Decoder, Head, patchify
from tests.methods.xkd.helpers import case


@pytest.mark.parametrize("m", MODALITIES)
def test_patches(m):
    inputs, check = case(f"patchify_{m}")
    shape, patch = inputs.values()
    x = torch.arange(math.prod(shape)).view(shape)
    check("patches", patchify(x, patch)[0])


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
    head = Head(3, 4, 2, 5)
    head.load_state_dict(weights)
    check("logits", head(torch.tensor(inputs["x"])))


def test_masking_matches_embedding_all_and_unshuffling():
    torch.manual_seed(0)
    backbone = Backbone((4, 12), (2, 3), 8, 1, 2)
    decoder, x = Decoder(backbone, 6, 1, 2), torch.randn(1, 1, 4, 12)
    order = torch.randperm(8)
    kept = F.pad(order[:3] + 1, (1, 0))
    encoded = backbone.encoder_norm(backbone.encoder(backbone.embed(x)[:, kept]))
    tokens = decoder.mask_token.repeat(1, 9, 1).index_copy(1, kept, decoder.embed(encoded))
    plain = decoder.output(decoder.transformer(tokens + decoder.positions))[:, 1:]
    fast = decoder(backbone(x, order[None, :3]), order[None])
    torch.testing.assert_close(fast, plain[:, order[3:]])
