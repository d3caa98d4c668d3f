"""Checkpoint files: written whole or not at all, checked when read, and never unpickled.
The last section puts a script's own objects into one, and takes them out again."""

import filecmp
import functools
import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import distributed, log, upgrade
from common.data.files import write_atomically
from common.errors import RunError, UserError, refuse_if, some
from common.optim import EMA

FORMAT = 1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError)
# Published checkpoints hold rates and scores as NumPy scalars, under NumPy 1's name or NumPy 2's.
_scalar = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [_scalar, (_scalar, "numpy.core.multiarray.scalar"), np.dtype]
_NUMPY_SCALARS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


def save(path: str | Path, state: Mapping[str, Any]) -> None:
    """Write tensors and plain values, so that `torch.load(weights_only=True)` reads them."""
    with write_atomically(path) as temporary:
        try:
            with temporary.open("wb") as file:
                torch.save(dict(state), file)
        except RuntimeError as error:  # how torch reports a failed write
            raise RunError(f"cannot write {path}: {error.__context__ or error}") from error
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            if others := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
                log.warn(f"{path} will not load: it needs {some(others)}. Save tensors instead.")


def save_safetensors(path: str | Path, weights: Mapping[str, Tensor], **fields: Any) -> None:
    """Write weights with JSON fields beside them. `load` returns {"model": weights, **fields}."""
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in weights.items()}
    metadata = {"format": "pt", "fields": json.dumps({"format": FORMAT, **fields})}
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def load(path: str | Path, verify: bool = True) -> dict[str, Any]:
    """Read a PyTorch or safetensors file onto the CPU. `verify` also checks every byte's CRC."""
    path = Path(path)
    refuse_if(not path.is_file(), f"{path}: no such file")
    if verify:
        _verify(path)
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:  # loading names any other fault
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            problem = "is a TorchScript archive, as OpenAI's CLIP files are, and so holds code"
            advice = "Use timm's name for the model or, if you trust the file, run"
            command = f"torch.save(torch.jit.load({str(path)!r}, 'cpu').state_dict(), 'clip.pt')"
            raise UserError(f"{path} {problem}. {advice} {command}")
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                fields = json.loads((file.metadata() or {}).get("fields", "{}"))
            state = {"model": safetensors.torch.load_file(path), **fields}
        else:
            mmap = not verify and zipfile.is_zipfile(path)  # a quick look need not read the tensors
            with torch.serialization.safe_globals(_NUMPY_SCALARS):
                state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        problem = "is not a checkpoint of tensors and plain values, and nothing else is unpickled"
        raise UserError(f"{path} {problem}") from error
    except (*_DAMAGE, IndexError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint ({error!r})") from error
    if not isinstance(state, dict):
        raise UserError(f"{path} holds a {type(state).__name__}, not a checkpoint")
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise UserError(f"{path} has format {state['format']}, which needs a newer release")
    return upgrade.stored_file(state)


def find(path: str | Path, best: bool = False) -> Path:
    """The file itself or, for a run folder, its last checkpoint. With `best`, any best.pt."""
    path = Path(path)
    refuse_if(not path.exists(), f"{path}: no such checkpoint or run folder")
    if not path.is_dir():
        _verify(path)
        return path
    folder = path.parent if path.name == "checkpoints" else path
    if best and (folder / "best.pt").exists() and _is_whole(folder / "best.pt"):
        return folder / "best.pt"
    if last := newest(folder):
        return last
    exports = list(path.glob("*.safetensors"))
    runs = [config.parent for config in path.glob("*/config.yaml")]
    if len(exports) == 1 and not runs:
        return exports[0]
    choices = sorted(exports + runs, reverse=True)
    hint = f". Name one of: {some(choices)}" if choices else ""
    raise UserError(f"{path} holds no checkpoint{hint}")


def weights_in(saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's tensors in a loaded file, under whichever of the usual names it keeps them."""
    for found in (saved.get("model"), saved.get("state_dict"), saved):
        if isinstance(found, Mapping) and any(isinstance(x, Tensor) for x in found.values()):
            return strip_wrappers({name: x for name, x in found.items() if isinstance(x, Tensor)})
    return {}


def strip_wrappers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the `module.` and `_orig_mod.` that DDP and torch.compile put into keys."""
    return renamed(weights, {r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.": ""})


def renamed(weights: Mapping[str, Tensor], spellings: Mapping[str, str]) -> dict[str, Tensor]:
    """Replace each pattern of `spellings` in the keys, in turn. A table may mark separate query,
    key and value tensors as <q>, <k> and <v>: they become one, under their name without that."""
    for pattern, spelling in spellings.items():
        weights = {re.sub(pattern, spelling, name): value for name, value in weights.items()}
    result = dict(weights)
    for name in [name for name in weights if "<q>" in name]:
        parts = [result.pop(name.replace("<q>", mark)) for mark in ("<q>", "<k>", "<v>")]
        result[name.replace("<q>", "")] = torch.cat(parts)
    return result


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str | Path) -> None:
    """Load strictly, and name the keys that do not fit."""
    own = model.state_dict()
    counters = {name: own[name] for name in own if name.endswith("num_batches_tracked")}
    weights = counters | strip_wrappers(weights)  # older files lack BatchNorm's counters
    misfits = [name for name in own if name in weights and weights[name].shape != own[name].shape]
    shapes = [f"{x} is {list(weights[x].shape)}, not {list(own[x].shape)}" for x in misfits]
    problems = {
        "missing": [name for name in own if name not in weights],
        "unexpected": [name for name in weights if name not in own],
        "of another shape": shapes,
    }
    found = [f"{len(names)} {kind} ({some(names, 3)})" for kind, names in problems.items() if names]
    refuse_if(found, f"{source} does not fit the model's flags. Tensors: {'; '.join(found)}")
    model.load_state_dict(weights)


def step_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step_{step:08d}.pt"


def steps(folder: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    paths = (folder / "checkpoints").glob("step_*.pt")
    return sorted(path for path in paths if re.fullmatch(r"step_\d+", path.stem))


def run_folder(path: Path) -> Path:
    return path.parent.parent if path.parent.name == "checkpoints" else path.parent


def newest(folder: Path) -> Path | None:
    """The whole checkpoint with the highest step, which may be best.pt."""
    candidates = steps(folder)
    best = folder / "best.pt"
    if best.exists():
        best_step = load(best, verify=False).get("step", 0) if _is_whole(best) else 0
        is_newest = candidates and step_path(folder, best_step) > candidates[-1]
        candidates = [*candidates, best] if is_newest else [best, *candidates]
    for path in reversed(candidates):
        if _is_whole(path):
            return path
    problem = f"every checkpoint in {folder} is damaged ({some(path.name for path in candidates)})"
    refuse_if(candidates, f"{problem}. Restore one, or start anew in another --out_dir.")
    return None


def prune(folder: Path, step: int, keep: int) -> None:
    """Keep the `keep` newest checkpoints up to `step`. A later one is damaged, and stays."""
    older = [path for path in steps(folder) if path <= step_path(folder, step)]
    for path in older[:-keep] if keep else []:
        path.unlink()


def share_with_best(folder: Path, step: int) -> None:
    """If best.pt has the bytes of this step's checkpoint, make them one file with two names."""
    best, path = folder / "best.pt", step_path(folder, step)
    if best.exists() and filecmp.cmp(best, path, shallow=False):
        with suppress(UserError, RunError), write_atomically(best) as temporary:
            temporary.hardlink_to(path)  # where there are no hard links, both copies stay


def _is_whole(path: Path) -> bool:
    if problem := _damage(path):
        log.warn_once(str(path), f"{path} is damaged ({problem}); using an earlier checkpoint")
    return not problem


def _verify(path: Path) -> None:
    """For safetensors and PyTorch's old format, which have no checksums, loading is the check."""
    if zipfile.is_zipfile(path) and (problem := _damage(path)):
        raise UserError(f"{path} is damaged ({problem})")


def _damage(path: Path) -> str | None:
    """What is wrong with a file, if anything. torch.load itself does not notice a flipped bit."""
    status = path.stat()
    return _check_crcs(path, (status.st_mtime_ns, status.st_size))


@functools.cache
def _check_crcs(path: Path, version: tuple[int, int]) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            record = archive.testzip()
    except _DAMAGE as error:
        return str(error) or type(error).__name__
    return record and f"bad checksum in {record}"


# --------------------------------------------------------------------------------- a script's state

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
        problem = f"has no '{name.removeprefix('script_')}', so it cannot continue this script"
        advice = "If every start builds that module alike, and it is frozen, set is_rebuilt = True."
        refuse_if(name not in saved, f"{path} {problem}. {advice}")
        if isinstance(value, dict):
            _fill(value, saved[name])
        elif isinstance(value, nn.Module):
            load_weights(value, saved[name], path)
        elif saved[name] != {}:  # as a loss scaler's is, unless the run used fp16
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
