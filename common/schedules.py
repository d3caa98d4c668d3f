"""Schedules: pure functions of the step, counted from 0, that return Python floats."""

import math


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def cosine(
    step: int, total: int, base: float, final: float, warmup: int = 0, start: float = 0.0
) -> float:
    """A line from `start` to `base` over `warmup` steps, then half a cosine towards `final`."""
    if step < warmup:
        return start + (base - start) * step / max(1, warmup - 1)
    return _half_cosine(base, final, (step - warmup) / max(1, total - warmup))


def one_cycle(step: int, total: int, peak: float, rise: float = 0.2) -> tuple[float, float]:
    """The learning rate and Adam's beta1 of PyTorch's OneCycleLR, also for very short runs."""
    top = max(rise * total - 1, 0)
    if step < top:
        progress = step / top
        return _half_cosine(peak / 25, peak, progress), _half_cosine(0.95, 0.85, progress)
    progress = (step - top) / max(total - 1 - top, 1)
    return _half_cosine(peak, peak / 250_000, progress), _half_cosine(0.85, 0.95, progress)


def ema_decay(decay: float, updates: int) -> float:
    """`decay`, or less if the average would remember more than a tenth of a run this short."""
    return min(decay, max(0.0, 1 - 10 / updates))
