"""What a run says and draws about its model."""

from types import SimpleNamespace

import numpy as np
import torch

import train_xkd as xkd
from common.methods.xkd import report
from tests.methods.xkd.helpers import parse


def test_collapse_is_reported(capsys, monkeypatch):
    healthy = {"entropy_audio": 2.0, "batch_entropy_audio": 4.0}
    for each, overall, remedy in ((5.5, 5.54, "lower"), (0.01, 0.02, "raise")):
        metrics = healthy | {"entropy_video": each, "batch_entropy_video": overall}
        monkeypatch.setattr("common.log._warned", {})
        report.warn_of_collapse(metrics, 256)
        said = capsys.readouterr().err
        assert f"{remedy} --video_teacher_temp" in said and "audio" not in said


def test_a_reconstruction_puts_each_predicted_patch_in_its_place():
    """The decoder knows the truth, so the last panel equals the first."""
    model, view = xkd.XKD(parse()), torch.randn(1, 1, 32, 64)
    patches = xkd.nets.patchify(view, (32, 8))
    patches = (patches - patches.mean(2, keepdim=True)) / patches.std(2, keepdim=True)
    model.decoders["audio"].forward = lambda _, order: patches[:, order[0, 4:]]
    sheet = np.array(report.reconstruction(model, "audio", view, "a").image, int)
    whole, masked, rebuilt = sheet[:, :256], sheet[:, 262:518], sheet[:, -256:]
    assert abs(whole - rebuilt).max() <= 1
    assert (whole == masked).all((0, 2)).mean() == 0.5


def test_a_mistake_counts_for_each_true_class_and_a_hit_for_one(monkeypatch):
    matrices, draw = [], report.report.confusion_matrix
    monkeypatch.setattr(report, "_MISTAKES", 0)
    monkeypatch.setattr(
        report.report, "confusion_matrix", lambda *given: matrices.append(given) or draw(*given)
    )
    shown = {}
    run = SimpleNamespace(args=None, test_due=True, compare=lambda *given: None)
    run.show = run.show_table = shown.__setitem__
    source = SimpleNamespace(marks=np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 0]], bool))
    scored = {"index": torch.arange(4), "scores": torch.eye(3)[[0, 1, 1, 2]]}
    report.show_classifier(run, {"mAP": 1, "mAP_chance": 0}, source, [*"abc"], scored)
    ((true, given, _),) = matrices
    assert torch.stack([true, given], 1).tolist() == [[0, 0], [0, 1], [1, 1], [0, 2], [1, 2]]
    assert "a taken for b: 1" in shown["Confusion matrix"][0].caption
    rows = [list(row.values()) for row in shown["Classes, by average precision"]]
    assert rows == [["b", 2, 0.5, 0.5], ["a", 4, 0.25, 1]]
