"""The time to redraw a report, for a run of a usual length and one ten times as long.

python -m tests.benchmarks.report
"""

import json
import math
import tempfile
from pathlib import Path

from common import report
from tests.benchmarks.timing import best_time

NAMES = ["loss", "lr", "grad_norm", "a", "b", "c", "d", "e"]


def redraw_seconds(count):
    rows = ({"step": step} | dict.fromkeys(NAMES, math.sin(step)) for step in range(count))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        page = report.RunReport(Path(folder), "run", count)
        return best_time(lambda: page.write(report.Summary({})))


if __name__ == "__main__":
    usual, long = redraw_seconds(10_000), redraw_seconds(100_000)
    print(f"10,000 rows: {usual:.2f} s; 100,000: {long:.2f} s; {long / usual:.1f}x")
