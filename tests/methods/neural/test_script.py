"""The script's flags, loss and training step."""

import pytest
import torch
import torch.nn.functional as F

import train_neural as script
from common.errors import UserError
from common.methods.neural.model import CLIP, Tower
from common.optim import adamw, set_lr
from tests.helpers import vector
from tests.methods.neural.helpers import double, near, parse


def test_defaults_and_schedule_are_the_published_ones():
    args = parse("--images", "a", "--responses", "b")
    assert (args.solver, args.backbone, args.epochs, args.batch_size) == ("adamw", CLIP, 100, 32)
    assert (args.gain, args.shift, args.noise, args.weight_decay) == (0.05, 4, 0.05, 0.015)
    inputs, expected, tolerance = vector("neural", "lr_schedule")
    args.epochs = inputs["epochs"]
    rates = [script.learning_rate(epoch, args) for epoch in range(args.epochs)]
    assert rates == pytest.approx(expected["lr"], **tolerance)


def test_published_flags(tmp_path):
    args = parse("--save_loc", tmp_path, "--exp_name", "s{}", "--subject_id", "1,2", "--gpus", 2)
    assert (args.out_dir, args.subject_id, args.nproc) == (str(tmp_path / "s1_2"), [1, 2], 2)


def test_two_names_for_the_run_folder_are_refused(tmp_path):
    with pytest.raises(UserError, match="but not both"):
        parse("--save_loc", tmp_path, "--out_dir", tmp_path)


def test_adamw_reference():
    inputs, expected, tolerance = vector("neural", "adamw_three_epochs")
    args = parse(*(f"--{name}={inputs[name]}" for name in ("lr_init", "lr_decay", "epochs")))
    linear = torch.nn.Linear(3, 2).double()
    linear.load_state_dict({name: double(inputs[name]) for name in ("weight", "bias")})
    optimizer = adamw(linear, args.lr_init, inputs["weight_decay"], decay_all=True)
    features = F.normalize(double(inputs["features"]))
    assert linear(features).detach().numpy() == near(expected["initial_prediction"], tolerance)
    for epoch, wanted in enumerate(expected["loss_before_each_step"]):
        loss = script.squared_error(linear(features), double(inputs["targets"]), 2)
        assert loss.item() == pytest.approx(wanted, **tolerance)
        optimizer.zero_grad()
        loss.backward()
        set_lr(optimizer, script.learning_rate(epoch, args))
        optimizer.step()
    for name, value in linear.state_dict().items():
        assert value.numpy() == near(expected[f"linear.{name}"], tolerance)


def test_a_step_never_reads_the_device_and_leaves_the_tower_frozen():
    model = script.Encoder(Tower(parse()), {"a": 3, "b": 2}).to("meta").train()
    with torch.device("meta"):
        images, target = torch.zeros(4, 3, 48, 48), torch.zeros(4, 5)
        batch = {"image": images, "noise": images, "offset": torch.zeros(4, 2).long()}
        batch["gain"] = torch.ones(4)
    inputs = script.augmented(batch, model.tower, parse())
    script.squared_error(model(inputs), target, 5).backward()
    trained = [name for name, value in model.named_parameters() if value.grad is not None]
    assert trained == ["linear.weight", "linear.bias"]
    assert not any(module.training for module in model.tower.modules())
