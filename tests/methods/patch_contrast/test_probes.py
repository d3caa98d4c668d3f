"""The kNN and correspondence probes."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import train_patch_contrast as pc
from common import meters
from common.methods.patch_contrast import probes, report
from common.methods.patch_contrast.model import ViT
from common.run import Run
from tests.methods.patch_contrast.inputs import tiny


@pytest.mark.parametrize("size", [7, 60])
@pytest.mark.slow
def test_knn_is_a_weighted_vote_of_the_20_nearest(size, monkeypatch):
    tokens, classes = torch.randn(size + 300, 5).double(), torch.randint(4, [size + 300])
    monkeypatch.setattr(probes, "_mean_tokens", lambda _, at, __: (tokens[at], classes[at].numpy()))
    unit = F.normalize(tokens, dim=1)
    cosines, nearest = (unit[size:] @ unit[:size].T).topk(min(20, size))
    votes = (F.one_hot(classes[nearest]) * (cosines / 0.07).exp()[:, :, None]).sum(1)
    classes[size:] = votes.argmax(1)
    scores = probes.knn(None, slice(size), slice(size, None), None)
    majority = (classes[size:] == classes[:size].bincount().argmax()).double().mean()
    assert (scores["knn"], scores["knn_majority"]) == (1, pytest.approx(majority))


def test_the_interval_counts_photos_and_not_their_tokens():
    hits, tokens = torch.arange(400)[:, None] % 2, torch.ones(400, 1)
    scores = probes.mean_ratio("score", 50 * hits, 50 * tokens)
    assert scores == pytest.approx(meters.of_share("score", 200, 400), abs=0.005)


def test_the_interval_holds_for_a_few_photos():
    hits, tokens = torch.tensor([[20], [25], [33]]), torch.full((3, 1), 50)
    scores = probes.mean_ratio("score", hits, tokens)
    expected = stats.ttest_1samp([0.4, 0.5, 0.66], 0).confidence_interval()
    assert (scores["score_low"], scores["score_high"]) == pytest.approx(tuple(expected))
    alone = probes.mean_ratio("score", hits[:1], tokens[:1])
    assert alone == {"score": 0.4, "score_low": 0, "score_high": 1}


def test_correspondence_counts_hits_and_near_misses():
    args = tiny()
    backbone, view = ViT(pc.architecture(args)), torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    views, recoloured = (torch.stack([view, view.roll(step, 2)])[None] for step in (8, 16))
    partners = torch.arange(1, 17).view(1, 4, 4)  # one token to the right
    partners[:, :, 2:] = -1
    backbone.net.pos_embed.zero_()
    batch = {"index": torch.tensor([0]), "views": views, "partners": partners.flatten(1)}
    metrics = probes.correspondence(backbone, [batch | {"recoloured": recoloured}], args)
    names = ["", "_colour", "_raw_patches", "_same_index"]
    assert [metrics[f"correspondence{name}"] for name in names] == [1, 0, 1, 0]
    assert [metrics[f"within_one{name}"] for name in names] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        ({"miou": 0.51}, set()),
        ({"miou": 0.49, "correspondence": 0.6}, set()),
        ({"miou": 0.49}, {"correspondence"}),
        ({"miou": 0.47, "correspondence": 0.6}, {"miou"}),
        ({"miou": 0.51, "miou_position": 0.6}, {"miou"}),
        ({"miou": 0.51, "knn": 0.1}, {"knn"}),
        ({"miou": 0.51, "correspondence": 0.1}, {"correspondence"}),
    ],
)
def test_an_adapted_run_warns_of_harm_and_of_no_gain(tmp_path, changes, warned):
    args = pc.parse_args(["--out_dir", str(tmp_path)])
    args.init = "a model"
    run, first = Run(args), {"correspondence": 0.5, "knn": 0.7, "miou": 0.5}
    baselines = {"correspondence_same_index": 0.2, "knn_majority": 0.1, "miou_position": 0.15}
    baselines["correspondence_raw_patches"] = 0.55
    stored = {f"first_{name}": value for name, value in first.items()}
    report.judge(run, first | baselines | changes, stored)
    assert run._progress["alerts"].keys() == warned
    assert run._progress["baselines"]["val/correspondence"] == (0.55, "comparing raw pixels")
    assert run._progress["baselines"]["val/knn"] == (0.7, "the model before training")
