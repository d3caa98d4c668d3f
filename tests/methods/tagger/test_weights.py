"""Carrying weights over to another vocabulary, and word vectors."""

import pytest
import torch
from torch import nn

import train_tagger as tagger
from common import checkpoint
from common.errors import UserError
from common.methods.tagger.weights import Stored, read_word_vectors, start_from
from tests.methods.tagger.test_script import TAGS, flags


@pytest.mark.parametrize("head", ["--num_of_groups 2", "--num_of_groups 512", "--use_ml_decoder 0"])
@pytest.mark.parametrize("tags", [["E", "x", "a", "y", "z", "c", "w", "v"], ["e", "a"]])
def test_old_tags_keep_their_logits_on_a_changed_vocabulary(tmp_path, head, tags):
    old = tagger.Tagger(flags(head), TAGS).eval()
    nn.init.normal_(old.head.bias)
    checkpoint.save(
        tmp_path / "old.pt",
        {
            "model": old.state_dict(),
            "about": {"tags": TAGS},
            "args": {"model_name": "tresnet_tiny"},
        },
    )
    start = Stored(tmp_path / "old.pt")
    new = tagger.Tagger(flags(head), tags, start).eval()
    start_from(new, start)
    images = torch.rand(2, 3, 48, 48)
    before, after = old(images), new(images)
    for index, tag in enumerate(tags):
        if tag.lower() in TAGS:
            torch.testing.assert_close(after[:, index], before[:, TAGS.index(tag.lower())])
    assert len(after[0].unique()) == len(tags)  # no two tags share an output


def test_fine_tuning_fails_if_nothing_fits(tmp_path):
    checkpoint.save(tmp_path / "other.pt", {"state_dict": {"encoder.weight": torch.ones(2, 2)}})
    with pytest.raises(UserError, match="no weight"):
        start_from(tagger.Tagger(flags(), TAGS), Stored(tmp_path / "other.pt"))


def test_word_vectors(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("3 2\nsky 1 2\nred car 3 4\n1984 5 6\n")
    assert read_word_vectors(path, None)[0] == ["sky", "red car", "1984"]
    assert read_word_vectors(path, ["red_car", "sky"])[1].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(UserError, match="no vector for 1 tags: tree"):
        read_word_vectors(path, ["tree"])
