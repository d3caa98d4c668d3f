"""Memory, with many labels and over many steps. tests/benchmarks/size.py goes to a million."""

import sys

import pytest

from tests.benchmarks.size import measure_long_run, measure_start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_workers_share_the_index(tmp_path):
    few, many = (measure_start(tmp_path / str(n), n, steps=150) for n in (10_000, 100_000))
    assert many.worker_mb < few.worker_mb + 10
    assert many.peak_mb - few.peak_mb < 90_000 * 2e-3  # 2 kB an image


def test_memory_stays_flat_over_5000_steps(tmp_path):
    sizes = measure_long_run("neural", tmp_path, 5000)
    assert (sizes[-1] - sizes[0] < 20).all(), sizes
