"""report.html: one page of curves and pictures that needs no network and no other file."""

import base64
import gc
import hashlib
import io
import itertools
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
body { font: 15px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
section { display: flex; flex-wrap: wrap; align-items: start; gap: 16px }
figure { margin: 0; display: table }
figcaption { display: table-caption; caption-side: bottom; white-space: pre-line;
             overflow-wrap: anywhere; font-size: 12px }
img { max-width: 90vw; image-rendering: pixelated }
td, th { padding: 1px 16px 1px 0; text-align: left }
th { position: sticky; top: 0; background: #fff }
summary { margin: 1em 0; font-weight: bold; cursor: pointer }
li:first-child b { font-size: 22px }
.rows { max-height: 24em; width: fit-content; overflow: auto }
.alert { padding: 12px; background: #fde8e8; border-left: 4px solid #c00 }
"""
_readings: dict[str, str] = {}  # sections from `show_reading`, by title

Row = Mapping[str, str | float]  # of a table, by the column's title
_Series = dict[str, dict[int, float]]  # by name, the value at each step


@dataclass
class Picture:
    """An image, or the frames of an animation, with a caption of plain text."""

    image: Image.Image | Sequence[Image.Image]
    caption: str = ""
    fps: float = 4


@dataclass
class Summary:
    """What a report opens with. `scores` says what each main score means, the headline first."""

    baselines: dict[str, tuple[float, str]]  # by a curve's name: a value, and what scores it
    facts: dict[str, str] = field(default_factory=dict)  # the model and the data
    scores: dict[str, str] = field(default_factory=dict)

    def lines(self, latest: Mapping[str, float]) -> dict[str, tuple[str, str]]:
        """By a main score's name: its value with the interval and baseline, and what it means."""
        texts, lines = meters.as_texts(latest), {}
        scores = self.scores or {name.removeprefix("val/"): "" for name in self.baselines}
        for score, side in itertools.product(scores, ("val", "test")):
            if (name := f"{side}/{score}") in texts:
                text = texts[name] if "(" in texts[name] else f"{latest[name]:.3g}"
                text = text.replace("(", "(95% CI ")
                value, source = self.baselines.get(f"val/{score}", (math.nan, ""))
                source += " on the validation set" if side == "test" else ""
                against = f", against {value:.3g} for {source}" if math.isfinite(value) else ""
                lines[name] = f"{name} {text}{against}", scores[score]
        return lines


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
    from sklearn.metrics import ConfusionMatrixDisplay

    shown = range(min(len(classes), 1000))  # more would be less than a pixel each
    inches = min(4 + len(shown) / 8, 16)
    drawn = figure(inches, inches)
    axes = drawn.subplots()
    style = {"display_labels": [classes[i][:24] for i in shown], "xticks_rotation": 90}
    style |= {"include_values": len(shown) <= 15, "cmap": "Blues", "colorbar": False}
    ConfusionMatrixDisplay.from_predictions(true, given, labels=shown, ax=axes, **style)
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


def section(title: str, pictures: Sequence[Picture], folded: bool = False) -> str:
    body = f"<section>{''.join(map(_figure, pictures))}</section>"
    return _fold(title, body) if folded else f"<h2>{escape(title)}</h2>{body}"


def table(title: str, rows: Sequence[Row]) -> str:
    return f"<div><h2>{escape(title)}</h2>{_rows(rows)}</div>"


def write_page(folder: Path, title: str, *parts: str) -> None:
    """A page of `section`s and `table`s, for a mode that has no run. In a run, use `run.show`."""
    head = f'<!doctype html><meta charset="utf-8"><title>{escape(title)}</title>'
    head += f"<style>{_STYLE}</style><h1>{escape(title)}</h1>"
    write_text(folder / "report.html", "".join([head, *parts, *_readings.values()]))


def show_reading(title: str, lines: Sequence[str]) -> None:
    """Say how a user's file was read, in the log and at the end of this job's report."""
    log.info("\n  ".join([f"{title}:", *lines]))
    text = "\n".join(lines)
    _readings[title] = _fold(title, f"<pre>{escape(text)}</pre>")


class RunReport:
    """A run's page, from its metrics.jsonl and pictures/. Parts from after `step` are dropped."""

    def __init__(self, folder: Path, title: str, step: int) -> None:
        self._folder, self._title = folder, title
        self._written_at = time.monotonic()  # so the first steps do not wait for a page
        self._is_behind = True
        for path in self._parts():
            if int(path.name.partition("_")[0]) > step:
                path.unlink()

    def keep(self, step: int, title: str, part: str) -> None:
        """As a file, to outlive a restart. It replaces any part of the same title."""
        key = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:12]
        path = self._folder / "pictures" / f"{step:08d}_{key}.html"
        write_text(path, part)
        for old in set(self._parts(key)) - {path}:
            old.unlink()

    def refresh(self, summary: Summary, has_news: bool) -> None:
        """Call this after every step. News, such as an evaluation, is written soon."""
        self._is_behind |= has_news
        if self._is_behind and time.monotonic() - self._written_at > _REDRAW_SECONDS:
            self.write(summary)
            gc.collect()  # a figure is full of cycles, and a loop seldom causes a full collection

    def write(self, summary: Summary, alerts: Iterable[str] = ()) -> list[str]:
        """Return the main scores, as lines for the log."""
        series = _read_series(self._folder / "metrics.jsonl")
        scores = {name: series[name] for name in series if name.startswith(("val/", "test/"))}
        lines = summary.lines({name: points[max(points)] for name, points in scores.items()})
        top = [f'<p class="alert">warning: {escape(alert)}</p>' for alert in alerts]
        top += [f"<p><b>{name}:</b> {escape(fact)}</p>" for name, fact in summary.facts.items()]
        items = [f"<li><b>{escape(line)}</b><br>{escape(means)}" for line, means in lines.values()]
        top.append(f"<ul>{''.join(items)}</ul>")

        parts = sorted(path.read_text(encoding="utf-8") for path in self._parts())
        pictures, tables, folded = (  # told apart by how `section` and `table` begin them
            [part for part in parts if part.startswith(tag)] for tag in ("<h2", "<div", "<details")
        )
        curves = _draw_curves(series, summary.baselines)
        names = [name for name in lines if name.startswith("val/")]
        main = [curves.pop(name) for name in [*names[:2], "loss"] if name in curves]
        if curves:
            folded.append(section("Other curves", list(curves.values()), folded=True))
        if scores:
            folded.append(_fold("All scores", _rows(_first_and_last(scores))))
        shown = [*top, *pictures, *tables, section("Curves", main) if main else ""]
        write_page(self._folder, self._title, *shown, *folded)
        self._written_at, self._is_behind = time.monotonic(), False
        return [line for line, _ in lines.values()]

    def _parts(self, key: str = "*") -> list[Path]:
        return list((self._folder / "pictures").glob(f"[0-9]*_{key}.html"))


def _fold(title: str, body: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body}</details>"


def _rows(rows: Sequence[Row]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = ["".join(f"<th>{escape(title)}" for title in titles)]
    for row in rows:
        cells = [row.get(title, "") for title in titles]
        texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
        lines.append("".join(f"<td>{escape(text)}" for text in texts))
    return f'<div class="rows"><table><tr>{"<tr>".join(lines)}</table></div>'


def _read_series(path: Path) -> _Series:
    series: _Series = defaultdict(dict)
    for row in map(json.loads, path.read_text().splitlines()):
        for name, value in row.items():
            if name not in ("step", "epoch"):
                series[name][row["step"]] = math.nan if value is None else value
    return series


def _first_and_last(scores: _Series) -> list[Row]:
    first = meters.as_texts({name: each[0] for name, each in scores.items() if 0 in each})
    latest = meters.as_texts({name: each[max(each)] for name, each in scores.items()})
    rows: list[Row] = []
    for name, text in latest.items():
        before = {"before training": first[name]} if name in first else {}
        rows.append({"score": name, "latest": text, "at step": max(scores[name]), **before})
    return rows


def _draw_curves(series: _Series, baselines: Mapping[str, tuple[float, str]]) -> dict[str, Picture]:
    """Of the values that change. They share a figure, which is slow to make."""
    drawn = figure(3.6, 2.1, layout=None)
    axes = drawn.add_axes((0.21, 0.2, 0.75, 0.7), xlabel="step")
    axes.locator_params("x", nbins=5, integer=True)
    axes.ticklabel_format(useOffset=False)
    axes.tick_params(labelsize=8)
    axes.grid(color="0.9")
    (curve,) = axes.plot([], [], markersize=4)
    (dashes,) = axes.plot([], [], "--")

    pictures = {}
    for name, points in series.items():
        steps, values = list(points), list(points.values())
        is_bound = name.endswith(("_low", "_high")) and name.rpartition("_")[0] in series
        if is_bound or len(set(values)) == 1:
            continue
        caption = ", ".join(f"{values[end]:.4g} at step {steps[end]:,}" for end in (0, -1))
        baseline, source = baselines.get(name, (math.nan, ""))
        if math.isfinite(baseline):
            caption += f"\nDashed, at {baseline:.4g}: {source}"
        curve.set(data=(steps, values), marker="o" if len(steps) <= 30 else "")
        dashes.set_data([0, steps[-1]], [baseline, baseline])
        axes.set_title(name, fontsize=10, y=1)
        axes.relim()
        axes.autoscale_view()
        pictures[name] = plot(drawn, caption)
    return pictures


def _figure(picture: Picture) -> str:
    first, *rest = [picture.image] if isinstance(picture.image, Image.Image) else picture.image
    kind, data = "gif" if rest else "png", io.BytesIO()
    duration = 1000 / picture.fps
    first.save(data, kind, save_all=bool(rest), append_images=rest, duration=duration, loop=0)
    source = f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
    caption = escape(picture.caption)
    return f'<figure><img alt="" src="{source}"><figcaption>{caption}</figcaption></figure>'
