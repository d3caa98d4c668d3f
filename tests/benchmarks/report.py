"""The time to redraw a report, for a run of a usual length and one ten times as long.

python -m tests.benchmarks.report
"""

import math
import tempfile
from collections import defaultdict
from pathlib import Path

from common import report
from common._curves import Series
from tests.benchmarks.timing import best_time

NAMES = ["loss", "lr", "grad_norm", "a", "b", "c", "d", "e"]


def redraw_seconds(rows):
    series = defaultdict(Series)
    for step in range(rows):
        for name in NAMES:
            series[name].add(step, math.sin(step))
    with tempfile.TemporaryDirectory() as folder:
        return best_time(lambda: report.write(Path(folder), "run", series, [], {}))


if __name__ == "__main__":
    usual, long = redraw_seconds(10_000), redraw_seconds(100_000)
    print(f"10,000 rows: {1e3 * usual:.1f} ms; 100,000: {1e3 * long:.1f} ms; {long / usual:.1f}x")
