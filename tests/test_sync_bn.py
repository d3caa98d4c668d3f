"""BatchNorm and collectives on two ranks."""

import copy

import torch
from torch import nn

from common import distributed
from common.sync_bn import convert_sync_bn
from tests.helpers import on_ranks


def norm_results():
    """Five rows, split 3 + 2 on two ranks, through three kinds of BatchNorm and a gather."""
    from timm.layers import BatchNormAct2d

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 1), BatchNormAct2d(3), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(8, affine=False)).double()
    keys = list(model.state_dict())
    convert_sync_bn(model)
    assert list(model.state_dict()) == keys
    x, target = torch.randn(5, 2, 2, 2).double(), torch.randn(5, 8).double()
    rows = torch.arange(5).tensor_split(distributed.world_size())[distributed.rank()]
    total = distributed.all_cat((model(x[rows]) * target[rows]).sum(0, keepdim=True)).sum(0)
    (total.square().sum() / distributed.world_size()).backward()
    grads = {name: distributed.all_sum(p.grad) for name, p in model.named_parameters()}
    return grads, model.state_dict(), copy.deepcopy(model).eval()(x).detach()


def test_sync_bn_and_gather_on_two_ranks_equal_one_process():
    for result in on_ranks(norm_results):
        torch.testing.assert_close(result, norm_results(), rtol=1e-9, atol=1e-9)
