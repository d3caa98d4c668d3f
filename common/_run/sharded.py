"""PyTorch's ZeRO optimiser, with checkpoints that any world size reads, sharded or not."""

from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer


class Sharded(ZeroRedundancyOptimizer):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Hand this rank's part to the inner optimiser. The base class would keep a second copy,
        and leave step counts on the CPU, where fused AdamW cannot read them."""
        everything = [parameter for group in self.param_groups for parameter in group["params"]]
        index = {parameter: number for number, parameter in enumerate(everything)}
        groups = [
            {**saved, "params": [index[parameter] for parameter in own["params"]]}
            for saved, own in zip(state_dict["param_groups"], self.optim.param_groups, strict=True)
        ]
        mine = {number for group in groups for number in group["params"]}
        state = {number: value for number, value in state_dict["state"].items() if number in mine}
        self.optim.load_state_dict({"state": state, "param_groups": groups})
        for outer, saved in zip(self.param_groups, groups, strict=True):
            outer.update({name: value for name, value in saved.items() if name != "params"})
