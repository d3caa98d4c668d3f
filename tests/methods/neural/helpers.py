"""Shorthands that several of the encoder's test files use."""

import csv

import numpy as np
import pytest
import torch

import train_neural as script
from common.methods.neural.data import read_training_data


def parse(*flags):
    return script.parse_args([str(flag) for flag in flags])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def near(values, tolerance):
    return pytest.approx(np.array(values), **tolerance)


def read(*flags):
    return read_training_data(parse("--preset", "tiny", *flags))


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
