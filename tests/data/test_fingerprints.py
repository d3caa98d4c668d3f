"""Fingerprints follow what files and code hold, and not where they lie."""

import hashlib
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from common.cache import cache_folder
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


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in "abc"]
    for path, data in zip(paths, (b"one", b"two", b"one"), strict=True):
        path.write_bytes(data)
    read, opened = fingerprints._read, []
    monkeypatch.setattr(fingerprints, "_read", lambda path: opened.append(path) or read(path))
    first = fingerprints.hashes(paths).tolist()
    assert first == [int(hashlib.sha256(p.read_bytes()).hexdigest()[:16], 16) for p in paths]

    monkeypatch.setattr(fingerprints, "_FRESH_SECONDS", 0.02)
    time.sleep(0.05)
    for _ in range(3):
        assert fingerprints.hashes(paths).tolist() == first
    assert len(opened) == 6  # fresh files are not remembered

    before = paths[0].stat()
    paths[0].write_bytes(b"two")  # as `cp -p` would: the same size, inode and time
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.05)
    assert fingerprints.hashes([*paths, tmp_path / "gone"]).tolist() == [first[1], *first[1:], 0]

    (cache_folder("hashes") / "files.npy").write_text("damaged")
    assert fingerprints.hashes(paths[1:]).tolist() == first[1:]


@pytest.mark.parametrize(
    "statement",
    [
        "def f():\n    from helpers.sizes import SIDE",
        "import os, helpers.sizes as sizes",
        "import os; from helpers import sizes",
        "from helpers import (\n    colours,  # (all)\n    sizes,\n)",
        "from helpers \\\n    import colours, \\\n    sizes",
        "from helpers.sizes import *",
    ],
)
def test_code_counts_with_what_it_imports(statement, tmp_path, monkeypatch):
    script = tmp_path / "idea.py"
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    script.write_text(f"import torch  # and not: import other\n{statement}\n")
    (tmp_path / "helpers").mkdir()
    found = []
    for text in ("SIDE = 1", "SIDE = 1", "SIDE = 2"):
        (tmp_path / "helpers" / "sizes.py").write_text(text)
        (tmp_path / "other.py").write_text(f"{len(found)}")
        found.append(fingerprints.of_code(str(script)))
    assert found[0] == found[1] != found[2]
