"""The learning-rate schedules."""

import pytest
import torch

from common.methods.mmvid.optim import LRSchedule
from tests.helpers import vector
from tests.methods.mmvid.test_script import parse


def test_reference_rates():
    inputs, expected, tolerance = vector("mmvid", "lr_schedules")
    flags = "--preset paper --iters 20000"
    for kind, rates in expected.items():
        rate = LRSchedule(parse(f"{flags} --lr_scheduler {kind}"))
        assert [rate.at(step) for step in inputs["updates"]] == pytest.approx(rates, **tolerance)
    assert LRSchedule(parse(f"{flags} --lr_scheduler_every 3")).at(301) == LRSchedule(
        parse(flags)
    ).at(100)
    assert LRSchedule(parse(f"{flags} --no_lr_decay")).at(0) == 1e-4


def test_the_plateau_schedule_is_pytorchs_on_window_means():
    rate = LRSchedule(parse("--lr_scheduler reducelronplateau --lr_scheduler_every 2"))
    optimizer = torch.optim.SGD([torch.zeros(1)], rate.at(0))
    options = {"factor": 0.5, "patience": 2, "cooldown": 5, "min_lr": 1e-6}
    plain = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    for window in torch.rand(150, 2, generator=torch.Generator()):
        for loss in window:
            rate.observe(loss)
        plain.step(window.mean())
        assert rate.at(0) == optimizer.param_groups[0]["lr"]
    assert rate.at(0) == 1e-6
