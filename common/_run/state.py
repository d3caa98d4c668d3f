"""What a run saves in a checkpoint, and how it is restored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, log, upgrade
from common.errors import UserError, refuse_if

# A script's state under a name that checkpoints use for something else is stored under another.
_RENAMED = {name: f"script_{name}" for name in ("format", "step", "meters", "scaler", "progress")}


def with_stored_names(state: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        problem = f"Run cannot save {name}: give it a module, an optimiser or a dict of tensors"
        refuse_if(not (isinstance(value, dict) or hasattr(value, "state_dict")), problem)
    return {_RENAMED.get(name, name): value for name, value in state.items()}


def state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, dict) else value.state_dict()
        for name, value in state.items()
    }


def check_same_data(saved: Mapping[str, Any], data: Mapping[str, Any], path: Path) -> None:
    saved = upgrade.data_description(saved, data)
    changes = [
        f"{name} was {saved[name]}, now {value}"
        for name, value in data.items()
        if saved.get(name, value) != value
    ]
    if changes:
        raise UserError(
            f"the data has changed since {path}: {'; '.join(changes)}. "
            "Restore it, or start anew in another --out_dir."
        )


def restore_state(state: Mapping[str, Any], saved: Mapping[str, Any], path: Path) -> None:
    for name, value in state.items():
        if name not in saved and name in _RENAMED.values():
            log.warn(f"{path} has no '{name.removeprefix('script_')}', so that starts afresh")
        elif name not in saved:
            raise UserError(f"{path} has no '{name}'. Was it written by another script?")
        elif isinstance(value, dict):
            value.update(saved[name])
        elif isinstance(value, nn.Module):
            checkpoint.load_weights(value, saved[name], path)
        else:
            value.load_state_dict(saved[name])
        if isinstance(value, Optimizer):
            _match_layouts(getattr(value, "optim", value))  # a sharded one wraps its own


def _match_layouts(optimizer: Optimizer) -> None:
    """Fused Adam walks raw memory, and a run may be channels-last on one device but not another."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_moment and value.is_floating_point() and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
