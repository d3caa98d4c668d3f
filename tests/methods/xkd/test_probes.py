"""The scores of an evaluation, and the warning that follows from them."""

import numpy as np
import pytest
import torch

import train_xkd as xkd
from common.methods.xkd.probes import pair_gap, retrieval
from common.methods.xkd.report import warn_of_collapse


def test_pair_gap_and_retrieval():
    torch.manual_seed(0)
    student, targets = torch.randn(6, 5), torch.randn(6, 5).softmax(1)
    rolled = [xkd.distillation_loss(student.roll(i, 0), targets, 0.5).item() for i in range(6)]
    gap = np.mean(rolled[1:]) - rolled[0]
    assert pair_gap(student, targets, 0.5) == pytest.approx(gap, abs=1e-5)
    video, sound = torch.eye(4), torch.eye(4)[[1, 0, 2, 3]] + 9  # an offset must not matter
    assert retrieval(video, sound, torch.arange(4))["a2v_r1"] == 0.5
    by_class = retrieval(video, sound, torch.tensor([0, 0, 1, 1]))
    assert by_class["v2a_r1"] == 1 and by_class["r1_chance"] == 0.5


def test_collapse_is_reported(capsys):
    healthy = {"entropy_audio": 2.0, "batch_entropy_audio": 4.0}
    for each, overall, remedy in ((5.5, 5.54, "lower"), (0.01, 0.02, "raise")):
        warn_of_collapse(healthy | {"entropy_video": each, "batch_entropy_video": overall}, 256)
        said = capsys.readouterr().err
        assert f"{remedy} --video_teacher_temp" in said and "audio" not in said
