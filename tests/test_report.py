"""The report page."""

from PIL import Image

from common import report


def series(values):
    curve = report._Series()
    for step, value in enumerate(values, 1):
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
        report._add_section(tmp_path, step, "<b>", [picture])
    report.show_reading("<b>", ["<u>"])
    report._write(tmp_path, "<i>", {"val/<u>": series([1.0, 2.0])}, ["<b>"])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "<i>", "<u>", "earlier", "http"))
