"""Timing for the benchmarks: one thread's CPU time, so that a busy machine changes little."""

import time

import torch


def best_time(function, repeats=5):
    """The fastest of some calls, in seconds, after one to warm up if there are several."""
    torch.set_num_threads(1)
    if repeats > 1:
        function()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def compare(name, ours, theirs, target):
    times = f"{1e3 * ours:9.1f} ms {1e3 * theirs:9.1f} ms"
    print(f"{name:58} {times} {theirs / ours:6.1f}x  (target {target}x)")
