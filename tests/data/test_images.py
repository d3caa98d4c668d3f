"""Image files."""

import struct

import numpy as np
import pytest
from PIL import Image

from common.data.images import list_images, read_image, read_size
from common.errors import Unreadable


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation(tmp_path, suffix):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = read_image(path)
    assert upright.size == read_size(path) == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > upright.getpixel((8, 28))[0]


def test_sloppy_exif_beside_the_orientation(tmp_path):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (32, 16)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").size == (16, 32)


def test_alpha_sixteen_bits_and_truncation(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1000])
    with pytest.raises(Unreadable, match=r"cut\.jpg"):
        read_image(cut)


def test_real_image_formats_match_their_references(real_data):
    folder = real_data / "image_formats"
    for path in list_images(folder, "--x"):
        name = f"{path.stem[:-1]}1.jpg" if path.name.startswith("exif") else "cat_reference.png"
        image, reference = read_image(path), read_image(folder / name)
        if "animated" in path.name:  # these pan over the photo
            reference = reference.crop((0, 10, 150, 160))
        assert image.size == reference.size == read_size(path), path
        small = [np.asarray(i.convert("L").resize((12, 12)), float) for i in (image, reference)]
        opaque = small[0] < 235 if "alpha" in path.name else np.ones((12, 12), bool)
        assert np.median(abs(small[0] - small[1])[opaque]) < 4, path


@pytest.mark.parametrize(("dtype", "white"), [("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 65535)])
def test_32_bit_tiffs_fill_the_range(tmp_path, dtype, white):
    Image.fromarray(np.array([[0, white * 0.4, white]], dtype)).save(tmp_path / "a.tif")
    assert np.asarray(read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 102, 255]
