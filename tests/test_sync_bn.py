"""The synchronised BatchNorm that runs on CUDA, against one process with PyTorch's plain one."""

import pytest
import torch
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils.checkpoint import checkpoint

from common import distributed, sync_bn
from tests.helpers import on_ranks


def results(device, recompute):
    """Outputs, gradients and state after five rows, which two ranks split 3 + 2."""
    from timm.layers import BatchNormAct2d

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 1), BatchNormAct2d(3), nn.Flatten(), nn.BatchNorm1d(12, affine=False)]
    model = nn.Sequential(*layers).to(device, torch.float64, memory_format=torch.channels_last)
    sync_bn.convert_sync_bn(model)
    x, target = (torch.randn(5, *shape).double().to(device) for shape in [(2, 2, 2), (12,)])
    rows = torch.arange(5).tensor_split(distributed.world_size())[distributed.rank()]
    outputs = torch.zeros_like(target)
    outputs[rows] = checkpoint(model, x[rows], use_reentrant=False) if recompute else model(x[rows])
    (outputs * target).sum().backward()
    found = {f"grad {name}": distributed.all_sum(p.grad) for name, p in model.named_parameters()}
    found |= {"train": distributed.all_sum(outputs), "eval": model.eval()(x).detach()}
    return {name: value.cpu() for name, value in (found | model.state_dict()).items()}


class Kernels:
    """What PyTorch's five CUDA kernels compute. Each takes and gives a value for each channel."""

    def batch_norm_stats(x, eps):
        var, mean = torch.var_mean(x.movedim(1, 0).flatten(1), 1, correction=0)
        return mean, (var + eps).rsqrt()

    def batch_norm_gather_stats_with_counts(
        x, means, invstds, old_mean, old_var, rate, eps, counts
    ):
        mean = counts @ means / counts.sum()
        squares = counts @ (invstds**-2 - eps + (means - mean) ** 2)
        old_mean.lerp_(mean, rate)
        old_var.lerp_(squares / (counts.sum() - 1), rate)
        return mean, (squares / counts.sum() + eps).rsqrt()

    def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
        y = (x.movedim(1, -1) - mean) * invstd
        return (y if weight is None else y * weight + bias).movedim(-1, 1).contiguous()

    def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
        grad, x = (each.movedim(1, -1).flatten(0, -2) for each in (grad, x))
        total, product = grad.sum(0), (grad * (x - mean)).sum(0)
        return total, product, product * invstd, total.clone()

    def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, product, counts):
        assert counts.dtype == torch.int32 and counts.is_contiguous()
        shared = (total + (x.movedim(1, -1) - mean) * invstd**2 * product) / counts.sum()
        scale = invstd * (1 if weight is None else weight)
        return ((grad.movedim(1, -1) - shared) * scale).movedim(-1, 1)


def with_plain_kernels():
    """Ours, also with recomputation; then PyTorch's forward pass, which checks the kernels."""
    library = torch.library.Library("aten", "IMPL")
    for name in (name for name in vars(Kernels) if name.startswith("batch_norm")):
        library.impl(name, getattr(Kernels, name), "CPU")

    def ours(norm, x):
        return sync_bn._Fused.apply(x, norm.weight, norm.bias, norm)

    def theirs(norm, x):
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var
        group = torch.distributed.group.WORLD
        return SyncBatchNorm.apply(x, *state, norm.eps, norm.momentum, group, 2)

    found = []
    for normalise, recompute in [(ours, 0), (ours, 1), (theirs, 0)]:
        sync_bn._SyncBatchNorm._normalise = normalise
        found.append(results("cpu", recompute))
    return found


@pytest.mark.slow
def test_the_fused_norm_with_plain_kernels_equals_one_process():
    expected = [results("cpu", recompute) for recompute in (0, 1, 0)]
    for found in on_ranks(with_plain_kernels):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.gpu
def test_the_fused_norm_on_a_gpu_equals_one_process():
    """Both ranks share one GPU, and talk by gloo."""
    for found in on_ranks(results, "cuda", False):
        torch.testing.assert_close(found, results("cpu", False), rtol=1e-6, atol=1e-6)
