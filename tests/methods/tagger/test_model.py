"""The backbones."""

import numpy as np
import pytest
import torch

from common.methods.tagger.model import Backbone, FReLU
from tests.helpers import vector
from tests.methods.tagger.test_script import count


def test_frelu_reference():
    inputs, expected, tolerance = vector("tagger", "frelu_eval")
    layer = FReLU(1).eval()
    layer.conv.weight.data[0, 0] = torch.tensor(inputs["kernel"])
    for name in ("running_mean", "running_var", "weight", "bias"):
        getattr(layer.bn, name).data.fill_(inputs["bn"][name])
    x = torch.tensor(inputs["x"])[None, None]
    assert layer(x)[0, 0].detach().numpy() == pytest.approx(np.array(expected["y"]), **tolerance)
    assert torch.equal(FReLU(1, as_relu=True)(x), x.relu())


def test_frelu_has_the_gradients_of_a_maximum():
    layer, x = FReLU(3), torch.randn(2, 3, 5, 5, requires_grad=True)
    plain = torch.maximum(x, layer.bn(layer.conv(x)))
    inputs, upstream = [x, *layer.parameters()], torch.randn_like(x)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (layer(x), plain)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plain", "frelu"),
    [
        ("m", 29_340_032, 29_643_456),
        ("d", 34_071_168, 34_473_152),
        ("l", 44_125_824, 44_662_976),
        ("xl", 67_251_712, 68_076_096),
    ],
)
def test_backbone_parameter_counts(name, plain, frelu):
    with torch.device("meta"):
        nets = [Backbone(f"tresnet_{name}", [(448, 448)], False, on) for on in (False, True)]
    assert [count(net) for net in nets] == [plain, frelu]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "tokens"),
    [("test_convnext", 64, 4), ("test_vit", 32, 4), ("swin_tiny_patch4_window7_224", 64, 4)],
)
def test_timm_layouts_give_tokens_and_no_unused_parameter(name, size, tokens):
    backbone = Backbone(name, [(size, size)], False, True)
    output = backbone(torch.randn(2, 3, size, size))
    assert output.shape == (2, tokens, backbone.width)
    output.sum().backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


def test_a_vit_takes_any_bucket():
    backbone = Backbone("test_vit", [(32, 32), (48, 32)], False, False)
    assert backbone(torch.zeros(1, 3, 24, 40)).shape[1] == 6
