"""Shorthands that several of the encoder's test files use."""

import numpy as np
import pytest
import torch

import train_neural as script


def parse(*flags):
    return script.parse_args([str(flag) for flag in flags])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def near(values, tolerance):
    return pytest.approx(np.array(values), **tolerance)
