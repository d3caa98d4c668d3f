"""The scores of single voxels."""

import numpy as np
import pytest
import torch

from common.methods.neural.report import finite_mean, score_voxels
from tests.helpers import vector
from tests.methods.neural.helpers import double, near


def test_scores_reference():
    inputs, expected, tolerance = vector("neural", "metrics")
    ceiling = np.array(inputs["noise_ceiling"])
    scores = score_voxels(double(inputs["prediction"]), double(inputs["target"]), ceiling)
    for ours, theirs in (("r", "pearson_r"), ("r2", "r2"), ("score", "score")):
        assert scores[ours] == near(expected[theirs], tolerance)
    assert finite_mean(scores["score"]) == pytest.approx(expected["mean_score"], **tolerance)


def test_unusable_voxels_score_nan_and_a_flat_prediction_scores_zero():
    predicted, measured = torch.randn(2, 9, 4)
    measured[:, 0], measured[2, 1], predicted[:, 2], predicted[:, 3] = 0.1, np.inf, np.nan, 1
    for values in score_voxels(predicted, measured, np.ones(4)).values():
        assert np.isnan(values).tolist() == [True, True, True, False]
    assert score_voxels(predicted, measured)["r"][3] == 0
