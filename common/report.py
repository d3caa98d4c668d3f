"""report.html: one page of curves and pictures that needs no network and no other file."""

import base64
import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from PIL import Image
from torch import Tensor

from common import _curves, intervals, log
from common.data.files import write_text
from common.data.images import to_image

_GAP = 6  # pixels between two panels
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
section { display: flex; flex-wrap: wrap; align-items: start; gap: 16px }
figure { margin: 0; display: table }
figcaption { display: table-caption; caption-side: bottom; white-space: pre-line;
             overflow-wrap: anywhere; font-size: 12px }
img { max-width: 90vw; image-rendering: pixelated }
text { font-size: 11px; fill: #555; text-anchor: middle } text.y { text-anchor: end }
polyline { fill: none; stroke: #1f6feb; stroke-width: 1.5 } circle { fill: #1f6feb }
.grid { stroke: #ddd } .baseline { stroke: #c2410c; stroke-dasharray: 5 3 }
td, th { padding: 1px 16px 1px 0; text-align: left }
.alert { padding: 12px; background: #fde8e8; border-left: 4px solid #c00 }
"""
_readings: dict[str, str] = {}  # sections from `show_reading`, by title


@dataclass
class Picture:
    """An image, or the frames of an animation, with a caption of plain text."""

    image: Image.Image | Sequence[Image.Image]
    caption: str = ""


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
    body = "".join(_section(name, pictures) for name, pictures in sections.items())
    write_text(folder / "report.html", _page(title, body))


def show_reading(title: str, lines: Sequence[str]) -> None:
    """Say how a user's file was read, in the log and at the end of this job's report."""
    log.info("\n  ".join([f"{title}:", *lines]))
    text = "\n".join(lines)
    _readings[title] = f"<h2>{escape(title)}</h2><pre>{escape(text)}</pre>"


def _page(title: str, body: str) -> str:
    body += "".join(_readings.values())
    head = f'<!doctype html><meta charset="utf-8"><title>{escape(title)}</title>'
    return f"{head}<style>{_STYLE}</style><h1>{escape(title)}</h1>{body}"


def _section(title: str, pictures: Sequence[Picture]) -> str:
    return f"<h2>{escape(title)}</h2><section>{''.join(map(_figure, pictures))}</section>"


def add_section(folder: Path, step: int, title: str, pictures: Sequence[Picture]) -> None:
    """Keep a section as a file, to outlive a restart. It replaces any of the same title."""
    key = hashlib.sha256(title.encode(errors="replace")).hexdigest()[:12]
    path = folder / "pictures" / f"{step:08d}_{key}.html"
    write_text(path, _section(title, pictures))
    for old in path.parent.glob(f"*_{key}.html"):
        if old != path:
            old.unlink()


def drop_sections_after(folder: Path, step: int) -> None:
    for path in (folder / "pictures").glob("[0-9]*_*.html"):
        if int(path.name.partition("_")[0]) > step:
            path.unlink()


def write(
    folder: Path,
    title: str,
    series: Mapping[str, _curves.Series],
    alerts: Iterable[str],
    baselines: Mapping[str, tuple[float, str]],
) -> None:
    body = "".join(f'<p class="alert">warning: {escape(alert)}</p>' for alert in alerts)
    table = "<tr><th><th>step 0<th>latest<th>at step"
    curves = {"Validation": "", "Training": ""}
    starts = {name: each.points[0][1] for name, each in series.items() if each.points[0][0] == 0}
    first = intervals.as_texts(starts)
    latest = intervals.as_texts({name: each.last[1] for name, each in series.items()})
    for name, text in latest.items():
        each = series[name]
        step, value = each.last
        is_validation = name.startswith(("val/", "test/"))
        if is_validation:
            table += f"<tr><td>{escape(name)}<td>{first.get(name, '')}<td>{text}<td>{step}"
        if name in baselines or any(other != value for _, other in each.points):
            kind = "Validation" if is_validation else "Training"
            curves[kind] += _curves.draw(name, each, baselines.get(name))
    if "<td>" in table:
        body += f"<table>{table}</table>"
    for kind, figures in curves.items():
        if figures:
            body += f"<h2>{kind} curves</h2><section>{figures}</section>"
    for path in sorted((folder / "pictures").glob("[0-9]*_*.html"), reverse=True):
        body += path.read_text(encoding="utf-8")
    write_text(folder / "report.html", _page(title, body))


def _figure(picture: Picture) -> str:
    data = io.BytesIO()
    if isinstance(picture.image, Image.Image):
        kind = "png"
        picture.image.save(data, kind)
    else:
        kind = "gif"
        first, *rest = picture.image
        first.save(data, kind, save_all=True, append_images=rest, duration=250, loop=0)
    source = f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
    caption = escape(picture.caption)
    return f'<figure><img alt="" src="{source}"><figcaption>{caption}</figcaption></figure>'
