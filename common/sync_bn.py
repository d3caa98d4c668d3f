"""BatchNorm over the batch of all ranks. Unlike PyTorch's, it also runs on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

from common import distributed


def convert_sync_bn(model: nn.Module) -> None:
    """Synchronise every BatchNorm inside `model`. State keys stay; one process needs no change."""
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and distributed.world_size() > 1:
            if norm.momentum is None or not norm.track_running_stats:
                raise ValueError("synchronised BatchNorm needs running statistics with a momentum")
            norm.__class__ = _SyncBatchNorm


class _SyncBatchNorm(_BatchNorm):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.num_batches_tracked += 1
            fuse = x.is_cuda and not torch.compiler.is_compiling()  # the compiler fuses by itself
            x = _Fused.apply(x, self.weight, self.bias, self) if fuse else self._normalise(x)
        else:
            mean, var = self.running_mean, self.running_var
            x = F.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)
        for child in self.children():  # timm keeps the activation inside the norm
            x = child(x)
        return x

    def _normalise(self, x: Tensor) -> Tensor:
        """By the statistics of all ranks. Their gradients go back through `all_cat`."""
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        var, mean = torch.var_mean(precise, [0, *range(2, x.ndim)], correction=0)
        own = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, var])  # [3, C]
        counts, means, variances = distributed.all_cat(own[None]).unbind(1)  # each [ranks, C]
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        var = (counts * (variances + (means - mean) ** 2)).sum(0) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * count / (count - 1).clamp(min=1), self.momentum)

        # As one scale and shift, the backward pass needs no tensor of this size but the input.
        scale = torch.rsqrt(var + self.eps) * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = [-1] + [1] * (x.ndim - 2)  # broadcasts a value for each channel
        return torch.addcmul(shift.view(shape), precise, scale.view(shape)).to(x.dtype)


class _Fused(SyncBatchNorm):
    """PyTorch's CUDA kernels and backward pass. Its forward pass reads the device three times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:  # type: ignore[override]
        x = x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()
        mean, invstd = torch.batch_norm_stats(x, norm.eps)
        own = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, invstd])  # [3, C]
        table = own.new_zeros(distributed.world_size(), *own.shape)
        table[distributed.rank()] = own  # summed, since a gather would take a kernel for each rank
        counts, means, invstds = distributed.all_sum(table).unbind(1)  # each [ranks, C]
        running = norm.running_mean, norm.running_var, norm.momentum
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, means, invstds, *running, norm.eps, counts[:, 0]
        )
        ctx.save_for_backward(x, weight, mean, invstd, counts[:, 0].int())
        ctx.process_group = None  # all ranks
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, norm.eps)
