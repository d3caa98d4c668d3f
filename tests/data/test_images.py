"""Image files."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from common import log
from common.data import demo
from common.data.files import PathList
from common.data.images import find_white, list_images, read_image, read_size
from common.errors import Unreadable, UserError


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation(tmp_path, suffix):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = read_image(path)
    assert upright.size == read_size(path) == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > upright.getpixel((8, 28))[0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_once(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(LEVELS.astype(np.uint8)).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        for source in (path, image, read_image(path)):
            assert np.array_equal(read_image(source), upright)
        assert np.array_equal(image, LEVELS) and image.getexif()[0x0112] == orientation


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


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warn_once", lambda kind, message: said.append(message))
    return said


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def write_png(path, values, before=b"", after=b""):
    """16-bit `values` [H, W, bands], with further chunks before and after them."""
    height, width, bands = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][bands - 1])
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    body = chunk(b"IHDR", header) + before + chunk(b"IDAT", pixels) + after + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def write_tiff(path, values, order, packed, planar):
    """16-bit RGB or signed grey `values` [H, W, bands], which Pillow cannot write."""
    bands = values.shape[2]
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [plane.astype(order + "u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) if packed else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {
        256: [values.shape[1]],
        257: [len(values)],
        258: [16] * bands,
        259: [8 if packed else 1],
    }
    tags |= {262: [2 if bands == 3 else 1], 273: 8 + np.cumsum([0, *sizes[:-1]]), 277: [bands]}
    tags |= {278: [len(values)], 279: sizes, 284: [1 + planar], 339: [1 if bands == 3 else 2]}
    data, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        field = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(field) > 4:
            field, data = struct.pack(order + "I", 8 + len(data)), data + field
        entries += struct.pack(order + "HHI4s", tag, 3, len(numbers), field)
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    path.write_bytes(head + data + struct.pack(order + "H", len(tags)) + entries + bytes(4))
    return path


LEVELS = np.random.default_rng(0).integers(256, size=(4, 6, 3))


def scaled(bits):
    return (LEVELS * (2**bits - 1) / 255).round().astype(np.uint16)


def greys(path, white=None):
    return np.asarray(read_image(path, white=white))[0, :, 0].tolist()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_a_png_of_any_depth_fills_the_range(tmp_path, bits, bands):
    colours = [0, 1, 2] if bands > 2 else [0]
    opaque = np.full((4, 6, bands - len(colours)), 65535 if bits % 4 else 2**bits - 1)
    path = write_png(tmp_path / "a.png", np.dstack([scaled(bits)[:, :, colours], opaque]))
    assert (np.asarray(read_image(path)) == LEVELS[:, :, colours]).all()


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("packed", "planar"), [(False, False), (True, False), (False, True)])
def test_16_bit_colour_tiffs(tmp_path, bits, order, packed, planar):
    path = write_tiff(tmp_path / "a.tif", scaled(bits), order, packed, planar)
    assert (np.asarray(read_image(path)) == LEVELS).all()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("packed", [False, True])
def test_signed_16_bit_tiffs(tmp_path, order, packed):
    values = np.array([[[-1000], [600], [3000]]])
    assert greys(write_tiff(tmp_path / "a.tif", values, order, packed, False)) == [0, 102, 255]


def test_signed_bytes(tmp_path):
    values = np.array([[-100, -20, 100]], np.int8).view(np.uint8)
    Image.fromarray(values).save(tmp_path / "a.tif", tiffinfo={339: 2})
    assert greys(tmp_path / "a.tif") == [0, 102, 255]


@pytest.mark.parametrize("values", [LEVELS.astype(np.uint8), scaled(16)], ids=["8", "16"])
def test_a_grey_tiff_with_a_quarter_turn(tmp_path, values):
    Image.fromarray(values[:, :, 0]).save(path := tmp_path / "a.tif", tiffinfo={0x0112: 6})
    assert np.array_equal(read_image(path).getchannel(0), np.rot90(LEVELS[:, :, 0], -1))
    assert read_size(path) == (4, 6)


def test_a_stated_depth_is_honoured(tmp_path):
    dim, twelve = np.array([[[0], [257], [819]]], np.uint16), chunk(b"sBIT", b"\x0c")
    assert greys(write_png(tmp_path / "unscaled.png", dim, twelve)) == [0, 16, 51]
    assert greys(write_png(tmp_path / "scaled.png", dim * 16, twelve)) == [0, 16, 51]
    dark = (np.array([[[0], [128], [200]]]) * 65535 / 4095).round()
    assert greys(write_png(tmp_path / "rounded.png", dark, twelve)) == [0, 8, 12]
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 4095\n" + dim.astype(">u2").tobytes())
    assert greys(tmp_path / "a.pgm") == [0, 16, 51]
    Image.fromarray(dim[:, :, 0]).save(tmp_path / "a.tif", tiffinfo={281: 4095})
    assert greys(tmp_path / "a.tif") == [0, 16, 51]

    assert greys(write_png(tmp_path / "dark.png", dim, chunk(b"sBIT", b"\x10"))) == [0, 1, 3]
    (tmp_path / "dark.ppm").write_bytes(b"P6 1 1 65535\n" + dim.astype(">u2").tobytes())
    assert read_image(tmp_path / "dark.ppm").getpixel((0, 0)) == (0, 1, 3)
    assert find_white(list_images(tmp_path, "--x"), None) is None
    assert greys(tmp_path / "a.tif", white=[1023]) == [0, 16, 51]


@pytest.mark.parametrize(
    ("dtype", "values", "tags", "levels"),
    [
        ("f4", [-3, -0.6, 3], {}, [0, 102, 255]),
        ("i4", [-1000, 600, 3000], {}, [0, 102, 255]),
        ("f4", [0, 2, 5], {}, [0, 102, 255]),
        ("f4", [-0.01, 0.4, 1.02], {}, [0, 102, 255]),
        ("f4", [np.nan, 0.4, np.inf], {}, [0, 102, 255]),
        ("f4", [np.nan, np.nan], {}, [0, 0]),
        ("f4", [-2, -2], {}, [0, 0]),
        ("f4", [-9999, 0.4, 1], {42113: "-9999"}, [0, 102, 255]),
        ("f4", [-9999, 0.4, 1], {}, [0, 102, 255]),
        ("u2", [0, 257, 20 * 257], {}, [0, 1, 20]),
        (">u2", [0, 1638, 4095], {}, [0, 102, 255]),
    ],
)
def test_signed_float_and_missing_values(tmp_path, dtype, values, tags, levels):
    Image.fromarray(np.array([values], dtype)).save(tmp_path / "a.tif", tiffinfo=tags)
    assert greys(tmp_path / "a.tif") == levels


def write_set(folder, dtype, *rows):
    paths = [folder / f"{number}.tif" for number in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        Image.fromarray(np.array([row], dtype)).save(path)
    return paths


@pytest.mark.parametrize(
    ("dtype", "rows", "white", "level"),
    [
        ("u2", [[800, 1020], [800, 4000], [800, 0]], [0, 4095], 50),
        ("u2", [[800, 1020], [800, 40000]], [0, 65535], 3),
        ("u2", [[20 * 257, 0], [20 * 257, 257]], [0, 65535], 20),
        ("u2", [[800] * 4000 + [65535], [800, 4000]], [0, 4095], 50),  # a hot pixel
        ("f4", [[0.4, 0.5], [0.4, 2]], [0, 2], 51),
        ("i4", [[600, -1000], [600, 3000], [600, 700]], [-1000, 3000], 102),
    ],
)
def test_a_value_means_the_same_in_every_file_of_a_set(tmp_path, dtype, rows, white, level):
    paths = write_set(tmp_path, dtype, *rows)
    (tmp_path / "broken.png").write_text("no image")
    Image.new("L", (1, 1), level).save(tmp_path / "bytes.png")
    assert find_white(PathList(list_images(tmp_path, "--x")), None) == white
    assert {greys(path, white)[0] for path in [*paths, tmp_path / "bytes.png"]} == {level}


@pytest.mark.parametrize("other", ["a.jpg", "a.png"])
def test_deep_images_are_found_where_they_alternate_with_others(tmp_path, other):
    (deep,) = write_set(tmp_path, "u2", [800, 1020])
    assert find_white([tmp_path / other, deep] * 251, None) == [0, 1023]


def test_a_black_level_leaves_an_opaque_image_opaque(tmp_path):
    path = write_png(tmp_path / "a.png", np.array([[[20000, 20000, 20000, 65535]]]))
    assert greys(path, [20000, 30000]) == [0]


def test_an_image_on_another_scale_is_refused(tmp_path):
    near, far, unit, signed = write_set(tmp_path, "f4", [0, 4300], [0, 9000], [0, 1], [-3000, 0])
    assert greys(near, [4095]) == [0, 255]
    for path in (far, unit, signed):
        with pytest.raises(Unreadable, match=r"from 0 to 4095.*--white"):
            read_image(path, white=[4095])
    for wrong in ([0], [5, 5], [0, 1, 2], [np.nan]):
        with pytest.raises(UserError, match="--white takes"):
            find_white([near], wrong)


def test_pillow_does_not_cut_an_opened_deep_image_to_bytes(tmp_path):
    with Image.open(write_png(tmp_path / "a.png", scaled(12))) as image:
        assert np.array_equal(read_image(image, white=find_white([image], None)), LEVELS)
    with pytest.raises(Unreadable, match="compressed planes"):
        read_image(write_tiff(tmp_path / "a.tif", scaled(12), "<", packed=True, planar=True))


def raw_profile(name, data):
    return f"\n{name}\n{len(data):8}\n{data.hex()}\n".encode()


EXIF = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)
XMP = b"<rdf:Description tiff:Orientation='6'/>"
QUARTER_TURNS = [
    chunk(b"eXIf", EXIF),
    chunk(b"tEXt", b"Raw profile type exif\0" + raw_profile("exif", b"Exif\0\0" + EXIF)),
    chunk(b"zTXt", b"Raw profile type APP1\0\0" + zlib.compress(raw_profile("APP1", EXIF))),
    chunk(b"tEXt", b"Raw profile type xmp\0" + raw_profile("xmp", XMP)),
    chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    chunk(b"tEXt", b"XML:com.adobe.xmp\0<tiff:Orientation>6</tiff:Orientation>"),
    chunk(b"tEXt", b"exif:Orientation\0" + b"6"),
    chunk(b"orNT", b"\x06"),
]


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("note", QUARTER_TURNS, ids=range(len(QUARTER_TURNS)))
def test_a_png_is_turned_wherever_it_says_so(tmp_path, note, place):
    path = write_png(tmp_path / "a.png", scaled(16), **{place: note})
    assert np.array_equal(read_image(path), np.rot90(LEVELS, -1)) and read_size(path) == (4, 6)


def test_damaged_exif_leaves_the_pixels_readable(tmp_path, warnings):
    note = chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex")
    assert np.array_equal(read_image(write_png(tmp_path / "a.png", scaled(16), note)), LEVELS)
    assert "a.png: its EXIF data is damaged" in warnings[0]


def test_a_large_colour_profile(tmp_path):
    Image.new("RGB", (2, 2), "red").save(path := tmp_path / "a.png", icc_profile=bytes(3_000_000))
    assert read_image(path).getpixel((0, 0)) == (255, 0, 0)


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "a.jpg").write_text("<!DOCTYPE html><title>Not found</title>")
    with pytest.raises(Unreadable, match=r"a\.jpg.*not an image"):
        read_image(tmp_path / "a.jpg")


def test_an_image_in_memory_reads_as_its_file_does(real_data):
    for path in list_images(real_data / "image_formats", "--input"):
        with Image.open(path) as image:
            expected = read_image(path)
            assert read_image(image).tobytes() == expected.tobytes(), path
            assert read_size(image) == expected.size
            if image.mode == "I;16":
                with pytest.raises(UserError, match="give its path"):
                    read_image(image.copy())
            else:
                assert read_image(ImageOps.exif_transpose(image)).size == expected.size


def test_arrays_and_tensors_are_bytes_in_their_usual_order():
    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
    for image in (pixels, pixels[::-1][::-1], torch.from_numpy(pixels).permute(2, 0, 1)):
        assert np.array_equal(read_image(image), pixels)
    assert np.array_equal(read_image(pixels[:, :, 0]), pixels[:, :, [0, 0, 0]])
    wrong = [pixels / 255, pixels.transpose(2, 0, 1), pixels[None], pixels.ravel(), None, 3]
    for image in [*wrong, torch.zeros(5, 5, 3, dtype=torch.uint8)]:
        with pytest.raises(UserError, match="must be uint8"):
            read_image(image)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("size, error", [((2000, 1504), 1), ((2003, 1501), 3)])
def test_only_a_large_jpeg_is_decoded_at_a_reduced_scale(tmp_path, orientation, size, error):
    """A side that the scale does not divide is rounded up, which stretches by under a pixel."""
    exif = Image.Exif()
    exif[274] = orientation
    large, small = tmp_path / "large.jpg", tmp_path / "small.jpg"
    demo.photos()[0].resize(size).save(large, exif=exif)
    demo.photos()[0].resize((1100, 900)).save(small, exif=exif)
    assert read_image(small, 32) == read_image(small)
    scales = [round(size[1] / min(read_image(large, side).size)) for side in (600, 400, 224, 8)]
    assert scales == [1, 2, 4, 8]
    plain, fast = (
        np.asarray(read_image(large, side).resize((224, 224), Image.Resampling.BILINEAR), float)
        for side in (None, 224)
    )
    assert np.abs(plain - fast).mean() < error
