"""BatchNorm over the batch of all ranks. Unlike PyTorch's, it also runs on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from common import distributed


def convert_sync_bn(model: nn.Module) -> None:
    """Synchronise every BatchNorm inside `model`. State keys stay; one process needs no change."""
    if distributed.world_size() == 1:
        return
    for name, child in model.named_children():
        if isinstance(child, _BatchNorm):
            setattr(model, name, _SyncBatchNorm(child))
        convert_sync_bn(getattr(model, name))


class _SyncBatchNorm(nn.Module):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, norm: _BatchNorm) -> None:
        super().__init__()
        if norm.momentum is None or not norm.track_running_stats:
            raise ValueError("synchronised BatchNorm needs running statistics with a momentum")
        self.eps, self.momentum = norm.eps, norm.momentum
        self.training = norm.training
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        for name, child in norm.named_children():  # timm keeps the activation inside the norm
            self.add_module(name, child)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            x = _Normalise.apply(x, self.weight, self.bias, self)
        else:
            mean, var = self.running_mean, self.running_var
            x = F.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)
        for child in self.children():
            x = child(x)
        return x


class _Normalise(torch.autograd.Function):
    """Normalises with the global statistics, and keeps only the input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, norm: _SyncBatchNorm) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        var, mean = torch.var_mean(precise, [0, *range(2, x.ndim)], correction=0)
        own = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, var])  # [3, C]
        counts, means, variances = distributed.all_cat(own[None]).unbind(1)  # each [ranks, C]
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        var = (counts * (variances + (means - mean) ** 2)).sum(0) / count

        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(var * count / (count - 1).clamp(min=1), norm.momentum)
        norm.num_batches_tracked += 1
        ctx.save_for_backward(x, weight, count, mean, torch.rsqrt(var + norm.eps))
        return F.batch_norm(x, mean, var, weight, bias, eps=norm.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, inverse_std = ctx.saved_tensors
        dims = [0, *range(2, x.ndim)]  # all but the channels
        shape = [1, -1] + [1] * (x.ndim - 2)  # broadcasts a value for each channel
        grad = grad.to(mean.dtype)
        normalised = (x - mean.view(shape)) * inverse_std.view(shape)
        grad_bias = grad.sum(dims)
        grad_weight = (grad * normalised).sum(dims)
        # What flows through the mean and the variance involves the samples of every rank.
        via_mean, via_var = distributed.all_sum(torch.stack([grad_bias, grad_weight])) / count
        scale = inverse_std if weight is None else inverse_std * weight
        centred = grad - via_mean.view(shape) - normalised * via_var.view(shape)
        grad_x = centred * scale.view(shape)
        affine = (None, None) if weight is None else (grad_weight, grad_bias)
        return grad_x.to(x.dtype), *affine, None
