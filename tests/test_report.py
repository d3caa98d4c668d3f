"""The report page."""

import json

import numpy as np
from PIL import Image

from common import report

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


def written(folder, rows, baselines, alerts=()):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report.RunReport(folder, "<i>", 9).write(baselines, alerts)
    return (folder / "report.html").read_text()


def test_text_stays_text_and_a_section_is_replaced(tmp_path):
    run = report.RunReport(tmp_path, "", 0)
    for step, title, caption in [(0, "<b>", "earlier"), (1, "<b>", "<script>"), (10, "c", "ahead")]:
        run.show(step, title, [report.Picture(Image.new("RGB", (2, 2)), caption)])
    name = "val/<u>$^$"  # as mathtext, it would be an error
    rows = [{"step": step, name: step} for step in range(2)]
    page = written(tmp_path, rows, {name: (0, "<i>")}, ["<b>"])
    assert "&lt;script&gt;" in page and page == written(tmp_path, rows, {name: (0, "<i>")}, ["<b>"])
    assert not any(text in page for text in ("<script", "<b>", "<i>", "<u>", "earlier", "ahead"))


def test_each_curve_has_its_own_scale_and_baseline():
    series = {"loss": {0: 900.0, 2: 500.0}, "val/mAP": {0: 20, 1: 60, 2: 80}}
    loss, score = report._draw_curves(series, {"val/mAP": (35, "guessing")})
    assert score.caption == "20 at step 0, 80 at step 2\nDashed, at 35: guessing"

    def heights(picture, colour):
        return np.flatnonzero((abs(np.array(picture.image, int) - colour) < 9).all(2).any(1))

    top, *_, bottom = heights(score, BLUE)
    assert abs((bottom - heights(score, ORANGE).mean()) / (bottom - top) - 0.25) < 0.03
    assert np.ptp(heights(loss, BLUE)) > 100 < bottom - top and not len(heights(loss, ORANGE))


def test_a_lone_value_is_drawn_only_beside_a_baseline(tmp_path):
    for baselines in ({}, {"val/r": (0.1, "chance")}):
        page = written(tmp_path, [{"step": 0, "val/r": 0.5, "lr": 1, "loss": None}], baselines)
        assert page.count("<img") == len(baselines) and "<td>val/r<td>0.5<td>0.5" in page


def test_news_is_drawn_once_enough_time_has_passed(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").touch()
    run, page = report.RunReport(tmp_path, "", 0), tmp_path / "report.html"
    run.refresh({}, has_news=True)
    assert not page.exists()
    monkeypatch.setattr(report, "_REDRAW_SECONDS", 0)
    run.refresh({}, has_news=False)
    page.unlink()
    run.refresh({}, has_news=False)
    assert not page.exists()
