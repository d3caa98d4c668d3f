"""The kNN and correspondence probes."""

import numpy as np
import pytest
import torch

import train_patch_contrast as pc
from common.methods.patch_contrast import probes
from common.methods.patch_contrast.model import ViT
from common.run import Run
from tests.methods.patch_contrast.inputs import tiny


@pytest.mark.parametrize("size", [7, 60])
@pytest.mark.slow
def test_knn_equals_scikit_learn(size):
    from sklearn.neighbors import KNeighborsClassifier

    rng = np.random.default_rng(0)
    queries, bank = rng.normal(size=(1100, 5)), rng.normal(size=(size, 5))
    labels = rng.integers(4, size=size)
    peer = KNeighborsClassifier(
        min(20, size), weights=lambda distance: np.exp((1 - distance) / 0.07), metric="cosine"
    )
    found = probes._knn_predict(*map(torch.from_numpy, (queries, bank, labels)))
    assert found.tolist() == peer.fit(bank, labels).predict(queries).tolist()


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
    probes.judge(run, first | baselines | changes, probes.first_values(first))
    assert run._progress["alerts"].keys() == warned
    assert run._progress["baselines"]["val/correspondence"][0] == 0.2
