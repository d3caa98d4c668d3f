"""Flags that contradict each other."""

import pytest

from common.errors import UserError
from tests.methods.tagger.test_script import flags


@pytest.mark.parametrize(
    "text", ["--zsl 1", "--decoder_embedding 20", "--start_epoch 2", "--mean 1 2"]
)
def test_contradictions_name_their_flag(text):
    with pytest.raises(UserError, match=text.split()[0]):
        flags(text)
