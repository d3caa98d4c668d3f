import gzip
import importlib.util
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from common.methods.mmvid import text
from common.methods.mmvid.text import (
    _SYMBOLS,
    PAD,
    LanguageModel,
    Tokenizer,
    learn_merges,
    read_merges,
)
from tests.benchmarks import mmvid as benchmark
from tests.helpers import vector


def decode(tokenizer, ids):
    byte_of = {symbol: byte for byte, symbol in _SYMBOLS.items()}
    symbols = "".join(tokenizer._tokens[number] for number in ids if number != PAD)
    return bytes(map(byte_of.get, symbols)).decode(errors="replace").replace("</w>", " ")


@pytest.fixture(scope="module")
def clip():
    path = os.environ.get("CLIP_BPE_PATH")
    if not path and (package := importlib.util.find_spec("open_clip")):
        path = Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz")
    if not path:
        pytest.skip("needs CLIP's merge file: set $CLIP_BPE_PATH")
    return Tokenizer(read_merges(path))


def test_reference_ids_on_a_toy_table():
    inputs, expected, _ = vector("mmvid", "bpe_toy")
    assert [Tokenizer(inputs["merges"]).encode(line) for line in inputs["texts"]] == expected


def test_reference_ids_with_clips_table(clip):
    inputs, expected, _ = vector("mmvid", "bpe_clip")
    assert clip.size == 49_408
    assert [clip.encode(line) for line in inputs["texts"]] == expected["ids"]
    assert [decode(clip, ids) for ids in expected["ids"]] == expected["decoded"]
    assert decode(clip, [40407]) == "berwick "
    inputs, expected, _ = vector("mmvid", "bpe_clip_pad_truncate")
    rows = [clip.row(line, inputs["length"]) for line in inputs["texts"]]
    assert rows == [[number or PAD for number in row] for row in expected]


def test_an_exclamation_mark_is_not_padding():
    tokenizer = Tokenizer([])
    assert tokenizer.size == 514
    assert tokenizer.row("!!", 4) == [0, 256, PAD, PAD]
    assert decode(tokenizer, tokenizer.row("!!", 4)) == "!! "


@given(st.lists(st.text("ab é男1!'s😀", max_size=12), max_size=5), st.integers(0, 30))
def test_decoding_returns_every_character(lines, limit):
    tokenizer = Tokenizer(learn_merges(lines, limit))
    for line in lines:
        assert decode(tokenizer, tokenizer.encode(line)).replace(" ", "") == line.replace(" ", "")


@given(st.lists(st.text("abc", min_size=1, max_size=7), max_size=12))
def test_learned_merges_are_those_of_recounting_each_time(words):
    spelled, expected = [text._spell(word) for word in words], []
    while counts := Counter(pair for word in spelled for pair in pairwise(word)):
        best = min(counts, key=lambda pair: (-counts[pair], pair))
        expected.append(" ".join(best))
        spelled = [benchmark.fused(word, best) for word in spelled]
    assert learn_merges([" ".join(words)], 1000) == expected
    assert learn_merges([" ".join(words)], 2) == expected[:2]


def test_sentences_without_spaces_give_the_plain_learners_merges():
    captions = benchmark.chinese_captions(25)
    captions += [*captions[:5], "哈哈哈哈哈 aaaaa <|endoftext|> 12"]
    assert learn_merges(captions, 300) == benchmark.merges_by_whole_pieces(captions, 300)


def test_merge_files(tmp_path):
    (tmp_path / "merges.txt").write_bytes(b"\xef\xbb\xbf#version: 0.2\r\nt h\r\nth e</w>\r\n\r\n")
    (tmp_path / "bare.txt.gz").write_bytes(gzip.compress(b"t h\nth e</w>"))
    for name in ("merges.txt", "bare.txt.gz"):
        assert read_merges(tmp_path / name) == ["t h", "th e</w>"]
    (tmp_path / "vocab.txt").write_text("header\nt h\nnot known\n")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"t h\n" * 50)[:15])
    (tmp_path / "empty.txt").touch()
    problems = {"vocab.txt": "not known", "cut.gz": "cannot read", "empty.txt": "no merges"}
    for name, message in problems.items():
        with pytest.raises(UserError, match=message):
            read_merges(tmp_path / name)


def test_mean_pooling():
    inputs, expected, _ = vector("mmvid", "mean_pooling")
    model = object.__new__(LanguageModel)
    model._tokenizer, model._model = Mock(pad_token_id=0), Mock(device=torch.device("cpu"))
    model._model.return_value.last_hidden_state = torch.tensor(inputs["hidden"])
    pooled = model.embed(torch.tensor(inputs["mask"]) - 1)  # 0 becomes PAD
    torch.testing.assert_close(pooled, torch.tensor(expected))
