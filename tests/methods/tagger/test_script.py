"""The script's heads and loss, against reference values and plain versions."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import train_tagger as tagger
from common.errors import UserError
from common.methods.tagger import published
from common.methods.tagger.model import FReLU
from common.optim import adamw
from tests.helpers import vector

TAGS = list("abcde")


def flags(text=""):
    args = tagger.parse_args(text.split())
    args.resume_from = None  # as `launch` sets it
    return args


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def loss_and_grad(inputs):
    logits = torch.tensor(inputs["logits"], requires_grad=True)
    settings = inputs["gamma_neg"], inputs["gamma_pos"], inputs["clip"]
    loss = tagger.asymmetric_loss(logits, torch.tensor(inputs["targets"]).bool(), *settings)
    loss.backward()
    return loss.item(), logits.grad.numpy()


@pytest.mark.parametrize("case", ["asl_default", "asl_gamma_pos", "asl_is_bce"])
def test_loss_reference(case):
    inputs, expected, tolerance = vector("tagger", case)
    loss, grad = loss_and_grad(inputs)
    assert loss == pytest.approx(expected["loss"], **tolerance)
    assert grad == pytest.approx(np.array(expected["grad"]), **tolerance)


def test_a_badly_wrong_positive_keeps_its_gradient():
    inputs, expected, _ = vector("tagger", "asl_extreme")
    loss, grad = loss_and_grad(inputs)
    assert loss == pytest.approx(expected["loss"] + math.log(inputs["eps"]) + 20, abs=1e-4)
    assert grad[0] == pytest.approx([-1, *expected["grad"][0][1:]], abs=1e-6)


def test_soft_targets_weigh_the_two_hard_losses():
    logits = torch.linspace(-30, 30, 24).view(4, 6).requires_grad_()
    first, second = torch.rand(2, 4, 6, generator=torch.Generator().manual_seed(0)) < 0.5

    def loss_and_gradient(targets):
        loss = tagger.asymmetric_loss(logits, targets, gamma_pos=1)
        return torch.cat([loss[None], torch.autograd.grad(loss, logits)[0].flatten()])

    assert torch.equal(loss_and_gradient(first), loss_and_gradient(first.float()))
    mixed = 0.3 * loss_and_gradient(first) + 0.7 * loss_and_gradient(second)
    torch.testing.assert_close(loss_and_gradient(0.3 * first + 0.7 * second), mixed)


def test_group_shapes():
    inputs, expected, _ = vector("tagger", "group_shapes")
    assert [list(tagger.group_shape(*pair)) for pair in inputs["pairs"]] == expected["G_K"]
    assert tagger.group_shape(2001, 2000) == (2000, 2)


def test_group_read_out_reference():
    inputs, expected, _ = vector("tagger", "group_fc")
    head = tagger.GroupHead(3, 5, flags("--num_of_groups 2"), (1, 1))
    head.weight.data = torch.tensor(inputs["duplicate_pooling"])
    head.bias.data = torch.tensor(inputs["duplicate_pooling_bias"])
    head.decoder.forward = lambda answers, queries: answers
    assert head(torch.tensor(inputs["h"])).tolist() == expected["logits"]


def test_decay_groups_reference():
    expected = vector("tagger", "decay_groups")[1]
    head = nn.ModuleDict({"head": tagger.GroupHead(3, 5, flags("--num_of_groups 2"), (1, 1))})
    names = {parameter: name for name, parameter in head.named_parameters()}
    decayed, exempt = adamw(head, 1, 1).param_groups
    wanted = published.translate({f"head.{name}": torch.ones(1) for name in expected["decayed"]})
    assert {names[parameter] for parameter in decayed["params"]} == set(wanted)
    assert (len(exempt["params"]), exempt["weight_decay"]) == (expected["undecayed_count"], 0)


def test_decoder_layers_are_separate_and_queries_learn_on_request():
    head = tagger.GroupHead(
        3, 5, flags("--num_of_groups 2 --num_layers_decoder 2 --learn_query yes"), (1, 1)
    )
    first, second = head.decoder.layers
    assert not torch.equal(first.linear1.weight, second.linear1.weight)
    head(torch.randn(2, 4, 3)).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in (head.queries, first.linear1.weight))


@pytest.mark.slow
def test_the_published_default_steps_without_reading_the_device():
    with torch.device("meta"):
        model = tagger.Tagger(flags("--preset paper"), [""] * 12547)
        logits = model(torch.zeros(2, 3, 448, 448, dtype=torch.uint8))
        tagger.asymmetric_loss(logits, torch.zeros(2, 12547, dtype=torch.bool)).backward()
    assert (count(model.backbone), count(model.head)) == (44_662_976, 24_144_131)
    assert sum(isinstance(module, FReLU) for module in model.modules()) == 100
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_the_plain_head_adds_each_tags_own_peak():
    head = tagger.PlainHead(2, 2, flags("--use_ml_decoder 0 --peak_weight 0.5"))
    assert not head.weight.any()
    head.weight.data = torch.eye(2)
    head.bias.data = torch.tensor([0.0, 10.0])
    tokens = torch.tensor([[[4.0, -1.0], [0.0, -3.0], [2.0, 1.0]]])  # means 2, -1; peaks 4, 1
    assert head(tokens).tolist() == [[2 + 0.5 * 4, -1 + 0.5 * 1 + 10]]
    assert "--peak_weight has no effect" in flags("--peak_weight 0.5")._flags.notes[0]


@pytest.mark.parametrize(
    "text", ["--zsl 1", "--decoder_embedding 20", "--start_epoch 2", "--mean 1 2"]
)
def test_contradictions_name_their_flag(text):
    with pytest.raises(UserError, match=text.split()[0]):
        flags(text)
