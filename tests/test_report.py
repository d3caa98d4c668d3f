"""The report page."""

import re
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from common import _curves, report


def series(values, first_step=1):
    curve = _curves.Series()
    for step, value in enumerate(values, first_step):
        curve.add(step, value)
    return curve


def test_a_long_curve_keeps_few_evenly_spaced_points_and_both_ends():
    curve = series(range(100_000))
    steps = [step for step, _ in curve.points]
    assert 250 < len(steps) <= 500 and steps == list(range(1, 100_001, curve.stride))
    assert curve.last == (100_000, 99_999)


def test_report_keeps_text_as_text_and_replaces_a_section(tmp_path):
    for step, caption in enumerate(["earlier", "<script>x</script>"]):
        picture = report.Picture(Image.new("RGB", (2, 2)), caption)
        report.add_section(tmp_path, step, "<b>", [picture])
    report.show_reading("<b>", ["<u>"])
    report.write(tmp_path, "<i>", {"val/<u>": series([1.0, 2.0])}, ["<b>"], {"val/<u>": (0, "<i>")})
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "<i>", "<u>", "earlier", "http"))


def test_ticks_are_few_even_and_distinct_and_cover_the_values():
    rng = np.random.default_rng(0)
    ranges = [(0, 0), (5, 5), (-3, -3), (0.996, 0.99600001), (0, 1e-30), (-1e30, 1e30)]
    for _ in range(500):
        low = rng.normal() * 10 ** rng.uniform(-8, 8)
        ranges.append((low, low + abs(low) * 10 ** rng.uniform(-9, 3)))
    for low, high in ranges:
        ticks = _curves.ticks(low, high)
        gaps = [b - a for a, b in pairwise(ticks)]
        assert 2 <= len({f"{tick:.8g}" for tick in ticks}) == len(ticks) <= 6
        assert gaps == pytest.approx([gaps[0]] * len(gaps))
        assert ticks[0] <= low + gaps[0] / 1e6 and high - gaps[0] / 1e6 <= ticks[-1]


def test_a_curve_and_its_baseline_lie_where_the_ticks_say():
    figure = _curves.draw("val/mAP", series([20, 60, 80], first_step=0), (40, "guessing"))
    figure = ElementTree.fromstring(figure)
    labels = {text.text: text.attrib for text in figure.iter("text")}
    assert {"step", "val/mAP"} <= labels.keys()
    for step, value, dot in zip("012", ["20", "60", "80"], figure.iter("circle"), strict=True):
        assert float(dot.get("cx")) == float(labels[step]["x"])
        assert float(dot.get("cy")) == pytest.approx(float(labels[value]["y"]) - 4)
    line = figure.find(".//path[@class='baseline']").get("d")
    assert float(re.split("[ H]", line)[1]) == pytest.approx(float(labels["40"]["y"]) - 4)
    caption = "20 at step 0, 80 at step 2\nDashed, at 40: guessing"
    assert figure.find("figcaption").text == caption


def test_a_lone_value_is_drawn_only_beside_a_baseline(tmp_path):
    for baselines in ({}, {"val/r": (0.1, "chance")}):
        report.write(tmp_path, "", {"val/r": series([0.5]), "lr": series([1])}, [], baselines)
        page = (tmp_path / "report.html").read_text()
        assert page.count("<svg") == page.count("curves</h2>") == len(baselines)
