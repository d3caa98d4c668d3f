"""How sure a score is. The metrics NAME_low and NAME_high are the 95% interval of NAME."""

import math
from collections.abc import Mapping

_Z = 1.96


def of_share(name: str, hits: float, total: float) -> dict[str, float]:
    """The share of hits among the scored files, with Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = max(centre - reach, 0.0), min(centre + reach, 1.0)
    return {name: hits / total, f"{name}_low": low, f"{name}_high": high}


def as_texts(values: Mapping[str, float]) -> dict[str, str]:
    """Each value as text. A score with an interval ends at the first digit of its standard error,
    and so do its variants, such as mAP_ema beside mAP."""
    texts = {name: f"{value:.5g}" for name, value in values.items()}
    for name in values:
        low, high = values.get(f"{name}_low", math.nan), values.get(f"{name}_high", math.nan)
        if math.isfinite(high - low):
            error = (high - low) / (2 * _Z)
            decimals = max(0, -math.floor(math.log10(error))) if error > 0 else 0
            for other in texts:
                if other == name or other.startswith(f"{name}_"):
                    texts[other] = f"{values[other]:.{decimals}f}"
            texts[name] += f" ({texts.pop(f'{name}_low')} to {texts.pop(f'{name}_high')})"
    return texts
