"""Checkpoint files."""

import numpy as np
import pytest
import torch
from torch import nn

from common import checkpoint
from common.data.files import write_atomically
from common.errors import RunError, UserError


class NotATensor:
    pass


def test_checkpoints_are_data(tmp_path):
    torch.save({"model": NotATensor()}, tmp_path / "code.pt")
    (tmp_path / "text.pt").write_text("hello")
    torch.save({"format": 2}, tmp_path / "future.pt")
    for name, message in (("code", "unpickled"), ("text", "not a checkpoint"), ("future", "newer")):
        with pytest.raises(UserError, match=message):
            checkpoint.load(tmp_path / f"{name}.pt")


def test_numpy_scalars_in_published_checkpoints_load(tmp_path):
    torch.save({"lr": np.float64(0.5)}, tmp_path / "published.pth")
    assert checkpoint.load(tmp_path / "published.pth") == {"lr": 0.5}


def test_wrapped_keys_load_and_others_are_named():
    source, target = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    wrapped = {f"_orig_mod.module.{name}": value for name, value in source.state_dict().items()}
    checkpoint.load_weights(target, wrapped, "file")
    assert torch.equal(source[0].weight, target[0].weight)
    with pytest.raises(UserError, match=r"1 missing \(0.bias\).*0.weight is \[3\]"):
        checkpoint.load_weights(target, {"0.weight": torch.zeros(3)}, "file")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(RunError, match="No space"), write_atomically(path) as temporary:
        temporary.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]
