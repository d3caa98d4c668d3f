"""Files past the limits are refused at once, by name. Large real ones are not."""

import gzip
import io
import json
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from common.data import tables, video
from common.data.images import list_images, read_image, read_size
from common.data.tables import read_json, read_table, read_text, read_yaml
from common.errors import Unreadable, UserError


def png_header(path, width, height):
    """A one-pixel PNG that claims another size."""
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "png")
    data = bytearray(buffer.getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


def sparse(path, size):
    path.write_text("path,tags\n")
    os.truncate(path, size)
    return path


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_pixels(tmp_path):
    assert read_size(png_header(tmp_path / "phone.png", 16320, 12240)) == (16320, 12240)
    for read in (read_size, read_image):
        with pytest.raises(Unreadable, match=r"vast\.png.*400000000 pixels"):
            read(png_header(tmp_path / "vast.png", 20_001, 20_000))


def test_video_frames(tmp_path, monkeypatch):
    video.write_video(tmp_path / "strip.mp4", np.zeros((2, 2, 400, 3), np.uint8), 4)
    with pytest.raises(Unreadable, match=r"strip\.mp4.*400 x 2.*100 to 1"):
        video.read_frames(tmp_path / "strip.mp4", [0], 112)
    video.write_video(tmp_path / "a.mp4", np.zeros((2, 32, 32, 3), np.uint8), 4)
    monkeypatch.setattr(video, "FRAME_PIXELS", 1000)
    with pytest.raises(Unreadable, match="1,000 pixels"):
        video.read_timeline(tmp_path / "a.mp4")


@pytest.mark.parametrize("read", [read_table, read_json, read_image])
def test_file_size(tmp_path, read):
    with pytest.raises(UserError, match=r"huge\.csv.*limit is 8,000,000,000"):
        read(sparse(tmp_path / "huge.csv", tables.FILE_BYTES + 1))


def test_configs_are_small(tmp_path):
    with pytest.raises(UserError, match="limit is 16,000,000"):
        read_yaml(sparse(tmp_path / "a.yaml", tables.NOTE_BYTES + 1))


def test_packed_files_count_as_unpacked(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 5000))
    assert read_text(path) == "a" * 5000
    with pytest.raises(UserError, match="limit is 4,999"):
        read_text(path, max_bytes=4999)


def test_folder_depth(tmp_path):
    (deepest := tmp_path.joinpath(*"d" * 100)).mkdir(parents=True)
    (deepest / "a.png").touch()
    assert list_images(tmp_path, "--photos") == [deepest / "a.png"]
    (deepest / "d").mkdir()
    with pytest.raises(UserError, match=r"--photos.*100 folders"):
        list_images(tmp_path, "--photos")


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_yaml, "[" * 5000, "recursion"),
        (read_yaml, "a: &a [*a]", "Circular"),
        (read_yaml, ALIASES, "100,000"),
        (read_json, "[" * 10**6, "recursion"),
        (read_table, "path,tags\na.png," + "x" * 200_000, "line 2.*limit"),
    ],
    ids=["deep", "a loop", "aliases", "json", "a cell"],
)
def test_nesting(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "file")


def test_ordinary_aliases_and_nesting_are_read(tmp_path):
    (tmp_path / "file").write_text("a: &scale [0.2, 1]\nb: {c: *scale}")
    assert read_yaml(tmp_path / "file")["b"] == {"c": [0.2, 1]}
    (tmp_path / "file").write_text(text := "[" * 100 + "]" * 100)
    assert json.dumps(read_json(tmp_path / "file")) == text
