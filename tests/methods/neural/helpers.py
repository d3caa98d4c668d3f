"""Shorthands that several of the encoder's test files use."""

import csv

import numpy as np
import pytest
import torch

import train_neural as script
from common.methods.neural import data
from common.methods.neural.data import Split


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
    study = data.Study(parse("--preset", "tiny", *flags))
    study.split(torch.randn(len(study.stimuli), 50) if study.features is None else study.features)
    return study


def rows_of(responses, folds=None):
    """A set of independent stimuli."""
    numbers = np.arange(len(responses))
    repeats, groups = np.ones_like(numbers), np.full(len(numbers), "")
    return Split(numbers, responses.numpy(), repeats, numbers, numbers, groups, folds)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
