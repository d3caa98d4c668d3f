"""PyTorch's ZeRO optimiser, with checkpoints that any world size reads, sharded or not."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from common import distributed


class Sharded(ZeroRedundancyOptimizer):
    _param_to_index: dict[Tensor, int]  # the base class's
    _whole: dict[int, Any] | None = None  # by parameter, on the rank that has gathered it

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Send every tensor as it is. The base class pickles them, at some MB a second."""
        index = self._param_to_index
        mine = {index[parameter]: state for parameter, state in self.optim.state.items()}
        outlines = distributed.all_objects(tree_map_only(Tensor, lambda x: x.to("meta"), mine))
        if self.rank != to:
            tree_map_only(Tensor, lambda x: dist.send(x.cpu().contiguous(), to), mine)
            return
        self._whole = dict(tree_map_only(Tensor, Tensor.cpu, mine))
        for rank, outline in enumerate(outlines):
            if rank != to:
                self._whole |= tree_map_only(Tensor, partial(_receive, rank), outline)

    def state_dict(self) -> dict[str, Any]:
        assert self._whole is not None, "call consolidate_state_dict on all ranks first"
        return Optimizer.state_dict(self) | {"state": dict(sorted(self._whole.items()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Hand this rank's part to the inner optimiser. The base class would keep a second copy,
        and leave step counts on the CPU, where fused AdamW cannot read them."""
        index = self._param_to_index
        groups = [
            {**saved, "params": [index[parameter] for parameter in own["params"]]}
            for saved, own in zip(state_dict["param_groups"], self.optim.param_groups, strict=True)
        ]
        mine = {number for group in groups for number in group["params"]}
        state = {number: value for number, value in state_dict["state"].items() if number in mine}
        self.optim.load_state_dict({"state": state, "param_groups": groups})
        for outer, saved in zip(self.param_groups, groups, strict=True):
            outer.update({name: value for name, value in saved.items() if name != "params"})


def _receive(sender: int, outline: Tensor) -> Tensor:
    tensor = torch.empty(outline.shape, dtype=outline.dtype)
    dist.recv(tensor, sender)
    return tensor
