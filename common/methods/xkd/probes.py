"""Scores for features that were trained without labels."""

from torch import Tensor


def linear_probe(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """The accuracy of logistic regression on standardised features."""
    from sklearn.linear_model import LogisticRegression

    mean, deviation = train.mean(0), train.std(0) + 1e-6
    classifier = LogisticRegression(max_iter=1000).fit((train - mean) / deviation, train_labels)
    return classifier.score((val - mean) / deviation, val_labels)
