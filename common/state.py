"""What a run saves in a checkpoint, and how it is put back into the script's own objects."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, distributed
from common.errors import refuse_if
from common.optim import EMA

# A script's state under a name that checkpoints use for something else is stored under another.
_RENAMED = {name: f"script_{name}" for name in ("format", "step", "meters", "scaler", "progress")}


def with_stored_names(state: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        problem = f"Run cannot save {name}: give it a module, an optimiser or a dict of tensors"
        refuse_if(not (isinstance(value, dict) or hasattr(value, "state_dict")), problem)
    return {_RENAMED.get(name, name): value for name, value in state.items()}


def modules_left_out(variables: Mapping[str, Any], state: Iterable[Any]) -> dict[str, nn.Module]:
    """The modules among a function's variables, or in its lists and dicts, that have weights or
    buffers which `state` does not hold."""
    named = dict(variables)
    for name, value in variables.items():
        if type(value) in (dict, list, tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named |= {f"{name}[{key}]": x for key, x in items if isinstance(x, nn.Module | EMA)}
    held = _tensor_ids(nn.ModuleList(value for value in state if isinstance(value, nn.Module)))
    left_out = {}
    for name, value in named.items():
        module = value.model if isinstance(value, EMA) else value
        is_saved = isinstance(module, nn.Module) and not getattr(module, "is_rebuilt", False)
        if is_saved and not _tensor_ids(module) <= held:
            left_out[f"script_{name}"] = module
            held |= _tensor_ids(module)
    return left_out


def _tensor_ids(module: nn.Module) -> set[int]:
    return set(map(id, module.state_dict(keep_vars=True).values()))


def saved_form(state: Mapping[str, Any]) -> dict[str, Any]:
    on_gpu = []  # the entries of dicts to move back, as a checkpoint is read onto the CPU
    for name, entries in state.items():
        for key, value in entries.items() if isinstance(entries, dict) else []:
            if isinstance(value, Tensor) and value.is_cuda:
                on_gpu.append([name, key])
    saved = {name: x if isinstance(x, dict) else x.state_dict() for name, x in state.items()}
    return saved | {"on_gpu": on_gpu}


def restore(state: Mapping[str, Any], saved: Mapping[str, Any], path: Path) -> None:
    for name, value in state.items():
        refuse_if(
            name not in saved,
            f"{path} has no '{name.removeprefix('script_')}', so it cannot continue this script. "
            "If that is a frozen module which every start builds alike, set its is_rebuilt = True.",
        )
        if isinstance(value, dict):
            _fill(value, saved[name])
        elif isinstance(value, nn.Module):
            checkpoint.load_weights(value, saved[name], path)
        else:
            value.load_state_dict(saved[name])
        if isinstance(value, Optimizer):
            _match_layouts(getattr(value, "optim", value))  # a sharded one wraps its own
    for name, key in saved.get("on_gpu", []):
        if name in state:
            state[name][key] = state[name][key].to(distributed.device())


@torch.no_grad()
def _fill(own: dict[Any, Any], saved: Mapping[Any, Any]) -> None:
    """Restore in place, since the script may also hold an entry by a name of its own."""
    for key, value in saved.items():
        old = own.get(key)
        if isinstance(old, Tensor) and isinstance(value, Tensor):
            if (old.shape, old.dtype) == (value.shape, value.dtype):
                old.copy_(value)
            else:
                old.data = value.to(old.device)
        elif isinstance(old, dict) and isinstance(value, dict):
            for gone in old.keys() - value.keys():
                del old[gone]
            _fill(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            old[:] = value
        else:
            own[key] = value


def _match_layouts(optimizer: Optimizer) -> None:
    """Fused Adam walks raw memory, and a run may be channels-last on one device but not another."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_moment and value.is_floating_point() and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
