"""The projection, against reference values and a plain softmax."""

import pytest
import torch
import torch.nn.functional as F

from common.methods.neural.interpretation import Projection
from tests.helpers import vector
from tests.methods.neural.helpers import near


@pytest.mark.parametrize("piece", [1, 3, 7])
def test_projection_reference(piece):
    inputs, expected, tolerance = vector("neural", "projection")
    weight, bank = torch.tensor([*inputs["weight"], [0, 0, 0, 0]]), torch.tensor(inputs["bank"])
    for scale in inputs["scales"]:
        projection = Projection(weight, torch.ones(4), 4, scale, top=2)
        for rows in torch.arange(len(bank)).split(piece):
            projection.add(F.normalize(bank[rows]), bank[rows], rows)
        blends, count = projection.result()
        assert blends[:3].numpy() == near(expected[f"scale_{scale}"], tolerance)
        assert blends[3].isnan().all()
        shares = (scale * F.normalize(weight[:3]) @ F.normalize(bank).T).softmax(1)
        torch.testing.assert_close(count[:3], 1 / shares.square().sum(1), atol=1e-3, rtol=0)
        top = (weight[:3] @ F.normalize(bank).T + 1).topk(2)
        assert torch.equal(projection.top_images[:3], top.indices)
        torch.testing.assert_close(projection.top_responses[:3], top.values)
