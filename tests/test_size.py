"""Memory, with many labels and over many steps. tests/benchmarks/size.py goes to a million."""

import sys

import pytest

from tests.benchmarks.size import measure_long_run, measure_start, write_labelled_set

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_workers_share_the_index(tmp_path):
    sets = [write_labelled_set(tmp_path / str(count), count) for count in (5_000, 50_000)]
    few, many = (measure_start(labels, steps=150) for labels in sets)
    assert many.worker_mb < few.worker_mb + 5
    assert many.peak_mb - few.peak_mb < 45_000 * 2e-3  # 2 kB an image


def test_memory_stays_flat_over_2500_steps(tmp_path, monkeypatch):
    # The first whole set of curves takes memory once. Left to the clock, that may come at any step.
    monkeypatch.setenv("FAULTS", '{"redraw_seconds": 0}')
    sizes = measure_long_run("neural", tmp_path, 2500, through=["tests/faulty.py"])
    assert (sizes[-1] - sizes[0] < 10).all(), sizes
