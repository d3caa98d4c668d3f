"""Fingerprints follow what files and code hold, and not where they lie."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from common.data import fingerprints


@pytest.mark.parametrize("size", [1, 1000, 2**20, 2**21 + 5])
def test_any_changed_byte_of_a_file_counts(tmp_path, size):
    rng = np.random.default_rng(size)
    data = bytearray(rng.bytes(size))
    (tmp_path / "a").write_bytes(data)
    seen = {fingerprints.of_file(tmp_path / "a")}
    assert seen == {fingerprints.of_file((tmp_path / "a").rename(tmp_path / "b"))}
    for place in {0, size - 1, *rng.integers(size, size=3)}:
        data[place] ^= 1
        (tmp_path / "b").write_bytes(data)
        changed = fingerprints.of_file(tmp_path / "b")
        assert changed not in seen
        seen.add(changed)


def test_a_sampled_file_counts_by_its_size_and_both_ends(tmp_path):
    found = set()
    for data in (bytes(999), bytes(1000), b"x" + bytes(999), bytes(999) + b"x"):
        (tmp_path / "a").write_bytes(data)
        found.add(fingerprints.of_file(tmp_path / "a", max_bytes=40))
    assert len(found) == 4


def test_code_counts_with_what_it_imports_but_without_its_comments(tmp_path, monkeypatch):
    script = tmp_path / "idea.py"
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    script.write_text("import torch\ndef f():\n    from helpers.sizes import SIDE\n")
    (tmp_path / "helpers").mkdir()
    found = []
    for text in ("SIDE = 1", "SIDE = (1)  # one", "SIDE = 2"):
        (tmp_path / "helpers" / "sizes.py").write_text(text)
        (tmp_path / "other.py").write_text(f"{len(found)}")
        found.append(fingerprints.of_code(str(script)))
    assert found[0] == found[1] != found[2]
