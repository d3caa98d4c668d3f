"""Shorthands that several of the encoder's test files use."""

import csv

import numpy as np
import pytest
import torch

import train_neural as script
from common.methods.neural import data, splitting


def parse(*flags):
    args = script.parse_args([str(flag) for flag in flags])
    args.resume_from = None  # as `launch` sets it
    return args


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def near(values, tolerance):
    return pytest.approx(np.array(values), **tolerance)


def read(*flags):
    """The study, split. Random features stand in for a backbone's."""
    study = data.read_study(parse("--preset", "tiny", *flags))
    features = torch.randn(len(study.keys), 50) if study.features is None else study.features
    splitting.split(study, features)
    return study


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
