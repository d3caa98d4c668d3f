"""report.html: one page of curves and pictures that needs no network and no other file."""

import base64
import gc
import hashlib
import io
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from common import log, meters
from common.data.files import write_text
from common.data.images import to_image

_NAMED_CLASSES = 101  # the most that fit on the axes of a confusion matrix
_GAP = 6  # pixels between two panels
_REDRAW_SECONDS = 30  # at the least, since the curves take about half a second
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
section { display: flex; flex-wrap: wrap; align-items: start; gap: 16px }
figure { margin: 0; display: table }
figcaption { display: table-caption; caption-side: bottom; white-space: pre-line;
             overflow-wrap: anywhere; font-size: 12px }
img { max-width: 90vw; image-rendering: pixelated }
td, th { padding: 1px 16px 1px 0; text-align: left }
.alert { padding: 12px; background: #fde8e8; border-left: 4px solid #c00 }
"""
_readings: dict[str, str] = {}  # sections from `show_reading`, by title

Baselines = Mapping[str, tuple[float, str]]  # by a curve's name: a value, and what scores it
_Series = dict[str, dict[int, float]]  # by name, the value at each step


@dataclass
class Picture:
    """An image, or the frames of an animation, with a caption of plain text."""

    image: Image.Image | Sequence[Image.Image]
    caption: str = ""
    fps: float = 4


def figure(width: float, height: float, layout: Any = "constrained") -> Any:
    """An empty matplotlib figure, in inches of 100 pixels. Draw on it, then give it to `plot`."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout=layout)


def plot(drawn: Any, caption: str = "") -> Picture:
    """A figure as a picture. Its text stays plain text, also between two dollar signs."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.text import Text

    for text in drawn.findobj(Text):
        text.set_parse_math(False)
    pixels, size = FigureCanvasAgg(drawn).print_to_buffer()
    return Picture(Image.frombytes("RGBA", size, pixels).convert("RGB"), caption)


def confusion_matrix(true: Any, given: Any, classes: Sequence[str]) -> Picture:
    """Of each file's true and given class number. The caption lists the commonest mistakes."""
    from sklearn import metrics

    shown = range(min(len(classes), 1000))  # more would be less than a pixel each
    counts = metrics.confusion_matrix(true, given, labels=shown)
    inches = min(4 + len(shown) / 8, 16)
    drawn = figure(inches, inches)
    axes = drawn.subplots()
    display = metrics.ConfusionMatrixDisplay(
        counts, display_labels=[classes[i][:24] for i in shown]
    )
    has_room = len(shown) <= 15  # for the counts
    display.plot(ax=axes, include_values=has_room, cmap="Blues", xticks_rotation=90, colorbar=False)
    if len(shown) > _NAMED_CLASSES:
        axes.set(xticks=[], yticks=[])
    pairs = zip(true.tolist(), given.tolist(), strict=True)
    mistakes = Counter(f"{classes[a]} taken for {classes[b]}" for a, b in pairs if a != b)
    return plot(drawn, "\n".join(f"{text}: {count}" for text, count in mistakes.most_common(5)))


def side_by_side(panels: Iterable[Tensor], height: int = 192) -> Image.Image:
    """Images [3, H, W], as uint8 or from 0 to 1, brought to one height without smoothing."""
    images = [to_image(pixels) for pixels in panels]
    widths = [image.width * height // image.height for image in images]
    sheet = Image.new("RGB", (sum(widths) + _GAP * (len(widths) - 1), height), "white")
    left = 0
    for image, width in zip(images, widths, strict=True):
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), (left, 0))
        left += width + _GAP
    return sheet


def animation(clips: Tensor) -> list[Image.Image]:
    """The frames of clips [clips, T, 3, H, W] that play side by side."""
    return [side_by_side(frames, 128) for frames in clips.unbind(1)]


def write_page(folder: Path, title: str, sections: Mapping[str, Sequence[Picture]]) -> None:
    """A report of pictures alone, for a mode that has no run. In a run, use `run.show`."""
    _write(folder, title, "".join(_section(name, each) for name, each in sections.items()))


def show_reading(title: str, lines: Sequence[str]) -> None:
    """Say how a user's file was read, in the log and at the end of this job's report."""
    log.info("\n  ".join([f"{title}:", *lines]))
    text = "\n".join(lines)
    _readings[title] = f"<h2>{escape(title)}</h2><pre>{escape(text)}</pre>"


def _write(folder: Path, title: str, body: str) -> None:
    head = f'<!doctype html><meta charset="utf-8"><title>{escape(title)}</title>'
    page = f"{head}<style>{_STYLE}</style><h1>{escape(title)}</h1>{body}"
    write_text(folder / "report.html", page + "".join(_readings.values()))


def _section(title: str, pictures: Sequence[Picture]) -> str:
    return f"<h2>{escape(title)}</h2><section>{''.join(map(_figure, pictures))}</section>"


class RunReport:
    """A run's page, from its metrics.jsonl and pictures/. Pictures after `step` are dropped."""

    def __init__(self, folder: Path, title: str, step: int) -> None:
        self._folder, self._title = folder, title
        self._written_at = time.monotonic()  # so the first steps do not wait for a page
        self._is_behind = True
        for path in self._sections():
            if int(path.name.partition("_")[0]) > step:
                path.unlink()

    def show(self, step: int, title: str, pictures: Sequence[Picture]) -> None:
        """Keep a section as a file, to outlive a restart. It replaces any of the same title."""
        key = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:12]
        path = self._folder / "pictures" / f"{step:08d}_{key}.html"
        write_text(path, _section(title, pictures))
        for old in set(self._sections(key)) - {path}:
            old.unlink()

    def refresh(self, baselines: Baselines, has_news: bool) -> None:
        """Call this after every step. News, such as an evaluation, is written soon."""
        self._is_behind |= has_news
        if self._is_behind and time.monotonic() - self._written_at > _REDRAW_SECONDS:
            self.write(baselines)
            gc.collect()  # a figure is full of cycles, and a loop seldom causes a full collection

    def write(self, baselines: Baselines, alerts: Iterable[str] = ()) -> None:
        series = _read_series(self._folder / "metrics.jsonl")
        scores = {name: series[name] for name in series if name.startswith(("val/", "test/"))}
        training = {name: series[name] for name in series if name not in scores}
        body = "".join(f'<p class="alert">warning: {escape(alert)}</p>' for alert in alerts)
        body += _table(scores)
        for title, group in [("Validation curves", scores), ("Training curves", training)]:
            if pictures := _draw_curves(group, baselines):
                body += _section(title, pictures)
        body += "".join(path.read_text(encoding="utf-8") for path in self._sections())
        _write(self._folder, self._title, body)
        self._written_at, self._is_behind = time.monotonic(), False

    def _sections(self, key: str = "*") -> list[Path]:
        return sorted((self._folder / "pictures").glob(f"[0-9]*_{key}.html"), reverse=True)


def _read_series(path: Path) -> _Series:
    series: _Series = defaultdict(dict)
    for row in map(json.loads, path.read_text().splitlines()):
        for name, value in row.items():
            if name not in ("step", "epoch") and isinstance(value, int | float):
                series[name][row["step"]] = value
    return series


def _table(scores: _Series) -> str:
    first = meters.as_texts({name: each[0] for name, each in scores.items() if 0 in each})
    latest = meters.as_texts({name: each[max(each)] for name, each in scores.items()})
    rows = "".join(
        f"<tr><td>{escape(name)}<td>{first.get(name, '')}<td>{text}<td>{max(scores[name])}"
        for name, text in latest.items()
    )
    start = "step 0" if first else ""
    return f"<table><tr><th><th>{start}<th>latest<th>at step{rows}</table>" if rows else ""


def _draw_curves(series: _Series, baselines: Baselines) -> list[Picture]:
    """Of the values that change, or have a baseline. They share a figure, which is slow to make."""
    drawn = figure(3.6, 2.1, layout=None)
    axes = drawn.add_axes((0.21, 0.2, 0.75, 0.7), xlabel="step")
    axes.locator_params("x", nbins=5, integer=True)
    axes.ticklabel_format(useOffset=False)
    axes.tick_params(labelsize=8)
    axes.grid(color="0.9")
    (curve,) = axes.plot([], [], markersize=4)
    (dashes,) = axes.plot([], [], "--")

    pictures = []
    for name, points in series.items():
        steps, values = list(points), list(points.values())
        is_bound = name.endswith(("_low", "_high")) and name.rpartition("_")[0] in series
        if is_bound or (len(set(values)) == 1 and name not in baselines):
            continue
        ends = sorted({steps[0], steps[-1]})
        caption = ", ".join(f"{points[step]:.4g} at step {step:,}" for step in ends)
        baseline, source = baselines.get(name, (math.nan, ""))
        if math.isfinite(baseline):
            caption += f"\nDashed, at {baseline:.4g}: {source}"
        curve.set(data=(steps, values), marker="o" if len(steps) <= 30 else "")
        dashes.set_data([0, max(steps[-1], 1)], [baseline, baseline])
        axes.set_title(name, fontsize=10, y=1)
        axes.relim()
        axes.autoscale_view()
        pictures.append(plot(drawn, caption))
    return pictures


def _figure(picture: Picture) -> str:
    data = io.BytesIO()
    if isinstance(picture.image, Image.Image):
        kind = "png"
        picture.image.save(data, kind)
    else:
        kind = "gif"
        first, *rest = picture.image
        duration = 1000 / picture.fps
        first.save(data, kind, save_all=True, append_images=rest, duration=duration, loop=0)
    source = f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
    caption = escape(picture.caption)
    return f'<figure><img alt="" src="{source}"><figcaption>{caption}</figcaption></figure>'
