"""The report page."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from common import report

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)
DOT = Image.new("RGB", (2, 2))


@pytest.fixture(autouse=True)
def no_readings(monkeypatch):
    monkeypatch.setattr(report, "_readings", {})  # which other tests of this process have filled


def written(folder, rows, baselines, alerts=(), **summary):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report.RunReport(folder, "<i>", 9).write(report.Summary(baselines, **summary), alerts)
    return (folder / "report.html").read_text()


def test_text_stays_text_and_a_section_is_replaced(tmp_path):
    run = report.RunReport(tmp_path, "", 0)
    for step, title, caption in [(0, "<b>", "earlier"), (1, "<b>", "<script>"), (10, "c", "ahead")]:
        run.keep(step, title, report.section(title, [report.Picture(DOT, caption)]))
    run.keep(1, "table", report.table("<u>", [{"<i>": "<script>"}]))
    name = "val/<u>$^$"  # as mathtext, it would be an error
    rows = [{"step": step, name: step} for step in range(2)]
    page = written(tmp_path, rows, {name: (0, "<i>")}, ["<b>"])
    assert "&lt;script&gt;" in page and page == written(tmp_path, rows, {name: (0, "<i>")}, ["<b>"])
    assert page.count("&lt;b&gt;") == 2
    assert not any(text in page for text in ("<script", "<i>", "<u>", "earlier", "ahead"))


def test_each_curve_has_its_own_scale_and_baseline():
    series = {"loss": {0: 900.0, 2: 500.0}, "val/mAP": {0: 20, 1: 60, 2: 80}}
    loss, score = report._draw_curves(series, {"val/mAP": (35, "guessing")}).values()
    assert score.caption == "20 at step 0, 80 at step 2\nDashed, at 35: guessing"

    def heights(picture, colour):
        return np.flatnonzero((abs(np.array(picture.image, int) - colour) < 9).all(2).any(1))

    top, *_, bottom = heights(score, BLUE)
    assert abs((bottom - heights(score, ORANGE).mean()) / (bottom - top) - 0.25) < 0.03
    assert np.ptp(heights(loss, BLUE)) > 100 < bottom - top and not len(heights(loss, ORANGE))


def test_the_page_opens_with_the_headline_and_folds_the_rest(tmp_path):
    run = report.RunReport(tmp_path, "", 0)
    run.keep(1, "a", report.section("Rarely wanted", [report.Picture(DOT)], folded=True))
    run.keep(1, "b", report.table("Each class", [{"class": "dog", "AP": 0.12345}]))
    run.keep(1, "c", report.section("Photos", [report.Picture(DOT)]))
    fixed = {"val/r_low": 0.4, "val/r_high": 0.8, "val/chance": 0.1, "lr": 1}
    rows = [{"step": n, "val/r": 0.3 * n, "loss": -n, "other": n, **fixed} for n in range(3)]
    baselines = {"val/r": (0.1, "guessing"), "val/chance": (0, "nothing")}
    page = written(tmp_path, rows, baselines, facts={"Model": "a net"}, scores={"r": "correlation"})
    texts = [
        "a net",
        "val/r 0.6 (95% CI 0.4 to 0.8), against 0.1 for guessing",
        "correlation",
        "Photos",
    ]
    texts += ["<td>dog<td>0.123", "Curves", "<details>", "Rarely wanted", "Other curves"]
    places = [page.index(text) for text in texts]
    assert places == sorted(places)
    assert [part.count("<img") for part in page.split("<details>")] == [3, 1, 1, 0]  # no constant


def test_a_test_score_has_a_baseline_and_a_score_that_diverged_is_not_its_last_good_one(tmp_path):
    rows = [{"step": 1, "val/r": 0.5}, {"step": 2, "val/r": None}, {"step": 2, "test/r": 0.25}]
    page = written(tmp_path, rows, {"val/r": (0.1, "guessing")})
    assert "<b>val/r nan, against 0.1 for guessing</b>" in page
    assert "<b>test/r 0.25, against 0.1 for guessing on the validation set</b>" in page


def test_frames_become_an_animation_and_an_image_keeps_its_colours():
    frames = [Image.new("RGB", (2, 2), colour) for colour in (BLUE, ORANGE)]
    part = report.section("", [report.Picture(frames), report.Picture(frames[0])])
    files = [base64.b64decode(text) for text in re.findall(r'base64,([^"]*)', part)]
    moving, still = (Image.open(io.BytesIO(file)) for file in files)
    assert (moving.n_frames, moving.info["duration"]) == (2, 250)
    assert (still.format, still.getpixel((0, 0))) == ("PNG", BLUE)


def test_news_is_drawn_once_enough_time_has_passed(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").touch()
    run, page = report.RunReport(tmp_path, "", 0), tmp_path / "report.html"
    run.refresh(report.Summary({}), has_news=True)
    assert not page.exists()
    monkeypatch.setattr(report, "_REDRAW_SECONDS", 0)
    run.refresh(report.Summary({}), has_news=False)
    page.unlink()
    run.refresh(report.Summary({}), has_news=False)
    assert not page.exists()
