"""What `--precision auto` takes on a CPU that has bf16, and on one that lacks it."""

import sys
from argparse import Namespace

import pytest
import torch
from torch import nn

import train_tagger
from common import precision
from common.launch import launch
from common.run import Run
from tests import toy
from tests.helpers import on_ranks


@pytest.mark.parametrize(
    ("flag", "has_bf16", "shape", "expected"),
    [
        ("auto", True, (256, 256), torch.bfloat16),
        ("auto", True, (64, 4096), torch.float32),
        ("auto", False, (256, 256), torch.float32),
        ("fp32", True, (256, 256), torch.float32),
        ("bf16", False, (4, 4), torch.bfloat16),
    ],
)
def test_auto_takes_bf16_only_where_it_pays(monkeypatch, flag, has_bf16, shape, expected):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: has_bf16)
    model = nn.Linear(*shape)
    with precision.evaluating(model, Namespace(precision=flag)):
        assert model(torch.ones(shape[0])).dtype == expected


@pytest.mark.parametrize(("probe", "expected"), [(True, "fp32"), (False, "bf16")])
def test_a_taggers_probe_predicts_in_fp32(monkeypatch, probe, expected):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: True)
    flags = f"--preset tiny --use_ml_decoder 0 --probe {probe}"
    args = train_tagger.parse_args(flags.split())
    args.mode = "predict"
    model = train_tagger.Tagger(args, ["a", "b"])
    model.wide = nn.Linear(256, 256)
    assert precision.chosen_for(model, args) == expected


def type_in_a_step(has_bf16, out_dir, step):
    """Take one more step of a run, on such a CPU."""
    precision._cpu_has_bf16, found = lambda: has_bf16, []

    def train(args):
        model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256))
        optimizer = torch.optim.SGD(model.parameters())
        with Run(args, model=model, optimizer=optimizer) as run:
            for batch in run.batches(toy.TrainLoader(toy.Points(args), args)):
                with run.forward(model):
                    output = model(batch["x"])
                run.backward(output.float().mean())
                found.append(output.dtype)

    sys.argv = ["toy.py", "--device=cpu", f"--out_dir={out_dir}", f"--stop_after={step}"]
    with pytest.raises(SystemExit):
        launch(toy.parse_args, train=train)
    return found == [torch.bfloat16]


@pytest.mark.slow
def test_a_resumed_run_keeps_its_precision_where_it_can(tmp_path):
    machines = enumerate([True, True, False, True], start=1)
    found = [on_ranks(type_in_a_step, has, tmp_path, step, ranks=1)[0] for step, has in machines]
    assert found == [True, True, False, False]
