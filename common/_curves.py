"""The report's curves, as SVG. A plotting library would take longer than a demo's epoch."""

import math
from html import escape

_POINTS = 500  # the most that a curve keeps
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 320, 12, 152  # the plot's edges, in pixels


class Series:
    """A curve of evenly spaced points. It is thinned as it grows, so drawing costs no more."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.count = 0
        self.stride = 1

    def add(self, step: int, value: float) -> None:
        self.last = step, value
        if self.count % self.stride == 0:
            self.points.append(self.last)
        self.count += 1
        if len(self.points) > _POINTS:
            del self.points[1::2]
            self.stride *= 2


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """A few round numbers, evenly spaced, from `low` or below to `high` or above."""
    if high - low <= 1e-6 * abs(high):  # a flat line lies in the middle
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    wanted = max((high - low) / 4, least_gap)
    power = 10 ** math.floor(math.log10(wanted))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def draw(name: str, series: Series, baseline: tuple[float, str] | None) -> str:
    """A figure of one curve. `baseline` is a value for a dashed line, and what scores it."""
    points = sorted({*series.points, series.last})
    if baseline and not math.isfinite(baseline[0]):
        baseline = None
    values = [value for _, value in points] + ([baseline[0]] if baseline else [])
    y_ticks = ticks(min(values), max(values))
    last_step = max(points[-1][0], 1)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        share = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    parts = []
    for value in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT - 4} {y(value)}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{y(value) + 4}">{value:.8g}</text>')
    for step in ticks(0, last_step, least_gap=1):
        if step <= last_step:
            parts.append(f'<path class="grid" d="M{x(step)} {_TOP}V{_BOTTOM + 4}"/>')
            parts.append(f'<text x="{x(step)}" y="{_BOTTOM + 16}">{step:,.0f}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 31}">step</text>')
    parts.append(f'<text transform="translate(11 88) rotate(-90)">{escape(name)}</text>')

    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    parts.append(f'<polyline points="{line}"/>')
    if len(points) <= 30:  # so few that each is worth seeing, and one alone makes no line
        parts += [f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in points]
    ends = sorted({points[0], points[-1]})
    caption = ", ".join(f"{value:.4g} at step {step:,}" for step, value in ends)
    if baseline:
        parts.append(f'<path class="baseline" d="M{_LEFT} {y(baseline[0])}H{_RIGHT}"/>')
        caption += f"\nDashed, at {baseline[0]:.4g}: {baseline[1]}"
    svg = f'<svg width="344" height="188">{"".join(parts)}</svg>'
    return f"<figure>{svg}<figcaption>{escape(caption)}</figcaption></figure>"
