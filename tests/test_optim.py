"""Schedules, meters, the optimiser and weight averages."""

import pytest
import torch
from torch import nn

from common import distributed
from common.errors import UserError
from common.meters import AverageMeter
from common.optim import EMA, adamw, clip_each_, set_lr
from common.schedules import cosine, one_cycle
from tests.helpers import column, run, vector
from tests.stages import make_stage


def test_one_cycle_reference():
    inputs, expected, tolerance = vector("tagger", "one_cycle")
    lr, beta1 = zip(*(one_cycle(step, 20, inputs["peak"]) for step in range(20)), strict=True)
    assert lr == pytest.approx(expected["lr"], **tolerance, abs=0)
    assert beta1 == pytest.approx(expected["beta1"], **tolerance)


@pytest.mark.parametrize("total", range(1, 8))
def test_one_cycle_trains_in_very_short_runs(total):
    rates = [one_cycle(step, total, 1.0)[0] for step in range(total)]
    assert min(rates) > 0 and 0.5 < max(rates) <= 1


def test_cosine():
    values = [cosine(step, 7, 1.0, 0.2, warmup=3) for step in (0, 1, 2, 3, 5, 7)]
    assert values == pytest.approx([0, 0.5, 1, 1, 0.6, 0.2])


def test_average_meter():
    meter = AverageMeter()
    meter.update(1.0, 3)
    meter.update(5.0)
    assert meter.mean == 2


def test_ema_reference_averages_statistics_and_copies_counters():
    inputs, expected, tolerance = vector("tagger", "ema")
    model = nn.BatchNorm1d(2)
    ema = EMA(model)
    for values, wanted in zip(inputs["values"], expected["weight_after_each"], strict=True):
        with torch.no_grad():
            model.weight[:] = model.running_mean[:] = torch.tensor(values)
        model.num_batches_tracked += 1
        ema.update(inputs["decay"])
        assert ema.model.weight.tolist() == pytest.approx(wanted, **tolerance)
    wanted = expected["correct_running_mean"]
    assert ema.model.running_mean.tolist() == pytest.approx(wanted, **tolerance)
    assert ema.model.num_batches_tracked == 3


def test_schedules_reach_the_right_groups():
    optimizer = adamw(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 1, 1, lr_scales={"1": 0.5})
    set_lr(optimizer, 0.2, beta1=0.8, weight_decay=0.3)
    groups = [(g["lr"], g["weight_decay"], g["betas"][0]) for g in optimizer.param_groups]
    assert groups == [(0.2, 0.3, 0.8), (0.2, 0, 0.8), (0.1, 0.3, 0.8), (0.1, 0, 0.8)]


@pytest.mark.slow
def test_sharded_8_bit_adam_follows_one_process_or_refuses(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    stage = make_stage("tagger", tmp_path / "data")
    for ranks in (1, 2):
        flags = ["--adam_8bit", "--shard_optimizer", "--stop_after", 2]
        run(stage.script, *stage.command(ranks), *flags, "--out_dir", tmp_path / str(ranks))
    assert column(tmp_path / "2", "loss") == pytest.approx(column(tmp_path / "1", "loss"), rel=1e-4)
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    with pytest.raises(UserError, match="channels-last"):
        adamw(nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last), 1, 0, eight_bit=True)


def test_clip_each():
    small, large = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    small.grad, large.grad = torch.tensor([0.3, 0.4]), torch.tensor([30.0, 40.0])
    clip_each_([small, large, nn.Parameter(torch.zeros(1))], 1.0)
    assert [*small.grad, *large.grad] == pytest.approx([0.3, 0.4, 0.6, 0.8])
