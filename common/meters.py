"""Logged values: their means over passes, ranks and steps, and how sure a score is."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import scipy  # its parts load when they are first used
import torch
from torch import Tensor

from common import distributed

_Z = 1.96  # standard errors on each side of a 95% interval


@dataclass
class AverageMeter:
    total: float = 0.0
    count: float = 0.0

    def update(self, value: float, weight: float = 1.0) -> None:
        self.total += value * weight
        self.count += weight

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else float("nan")


class Meters:
    """Logged tensors wait on their device until `collect`, so logging never stalls a step."""

    def __init__(self) -> None:
        self._row: dict[str, AverageMeter] = defaultdict(AverageMeter)
        self._waiting: list[tuple[int, str, float, Tensor]] = []

    def add(self, step: int, name: str, weight: float, value: Tensor) -> None:
        self._waiting.append((step, name, weight, value.detach().float().reshape(())))

    def discard(self, step: int) -> None:
        self._waiting = [entry for entry in self._waiting if entry[0] != step]

    def collect(self) -> None:
        """Read the waiting values. All ranks call this. Sums run step by step and rank by rank,
        so the bits do not depend on when it is called."""
        tensors = [value.to(distributed.device()) for *_, value in self._waiting]
        numbers = torch.stack(tensors).tolist() if tensors else []
        mine = [(*entry[:3], number) for entry, number in zip(self._waiting, numbers, strict=True)]
        self._waiting = []
        steps: dict[tuple[int, str], AverageMeter] = defaultdict(AverageMeter)
        for step, name, weight, number in itertools.chain(*distributed.all_objects(mine)):
            steps[step, name].update(number, weight)
        for (_, name), meter in steps.items():
            self._row[name].update(meter.mean)

    def take(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        meters, self._row = self._row, defaultdict(AverageMeter)
        return {name: meter.mean for name, meter in meters.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"row": {name: astuple(meter) for name, meter in self._row.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._row.update({name: AverageMeter(*values) for name, values in state["row"].items()})


def of_share(name: str, hits: float, total: float) -> dict[str, float]:
    """The share of hits among the scored files, with Wilson's interval as NAME_low, NAME_high."""
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = max(centre - reach, 0.0), min(centre + reach, 1.0)
    return {name: hits / total, f"{name}_low": low, f"{name}_high": high}


def of_mean(name: str, values: Any) -> dict[str, float]:
    """The mean of a value for each scored file, with its interval as NAME_low and NAME_high."""
    values = torch.as_tensor(values).double()
    mean = values.mean().item()
    error = values.std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan
    reach = float(scipy.special.stdtrit(len(values) - 1, 0.975)) * error  # Student's t
    return {name: mean, f"{name}_low": mean - reach, f"{name}_high": mean + reach}


def as_texts(values: Mapping[str, float]) -> dict[str, str]:
    """Each value as text. A score with an interval ends at the first digit of its standard error,
    and so do its variants, such as mAP_ema beside mAP. With no error, they have three digits."""
    texts = {name: f"{value:.5g}" for name, value in values.items()}
    for name in values:
        low, high = values.get(f"{name}_low", math.nan), values.get(f"{name}_high", math.nan)
        if math.isfinite(error := (high - low) / (2 * _Z)):
            digits = f".{max(0, -math.floor(math.log10(error)))}f" if error > 1e-9 else ".3g"
            for other in texts:
                if other == name or other.startswith(f"{name}_"):
                    texts[other] = f"{values[other]:{digits}}"
            texts[name] += f" ({texts.pop(f'{name}_low')} to {texts.pop(f'{name}_high')})"
    return texts
