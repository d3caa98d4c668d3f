import pytest
from scipy.stats import binomtest

from common import meters


@pytest.mark.parametrize("hits, total", [(0, 5), (27, 29), (29, 29), (700, 1000)])
def test_a_share_has_wilsons_interval(hits, total):
    expected = binomtest(hits, total).proportion_ci(method="wilson")
    found = meters.of_share("top1", hits, total)
    assert list(found.values()) == pytest.approx([hits / total, *expected], abs=1e-4)


def test_a_score_has_no_more_digits_than_its_interval_supports():
    row = {"mAP": 93.412, "mAP_low": 84.6, "mAP_high": 98.2, "mAP_ema": 91.27, "loss": 0.123456}
    assert meters.as_texts(row) == {"mAP": "93 (85 to 98)", "mAP_ema": "91", "loss": "0.12346"}
    many = meters.of_share("top1", 38_123, 50_000)
    assert meters.as_texts(many) == {"top1": "0.762 (0.759 to 0.766)"}


@pytest.mark.parametrize("value, text", [(0.5, "0.5"), (0.1, "0.1"), (100, "100")])
def test_an_interval_without_width_keeps_its_digits(value, text):
    assert meters.as_texts(meters.of_mean("r", [value] * 7)) == {"r": f"{text} ({text} to {text})"}
