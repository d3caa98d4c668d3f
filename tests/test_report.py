"""The report page."""

from PIL import Image

from common import report


def test_report_keeps_text_as_text_and_replaces_a_section(tmp_path):
    for step, caption in enumerate(["earlier", "<script>x</script>"]):
        picture = report.Picture(Image.new("RGB", (2, 2)), caption)
        report._add_section(tmp_path, step, "<b>", [picture])
    report._write(tmp_path, "<i>", [{"step": 1, "val/<u>": 1.0}, {"step": 2, "val/<u>": 2.0}])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "<i>", "<u>", "earlier", "http"))
