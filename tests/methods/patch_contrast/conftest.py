import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def seeded():
    torch.manual_seed(0)
