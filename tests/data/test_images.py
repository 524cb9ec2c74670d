"""Image files with deep pixels, odd suffixes or bad tags."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from advnoise.data import ImageFolder, read_image
from tests.data.files import lay_out

RAMP = np.array([[0, 0.2, 0.6, 1]])


def grey(path, **options):
    return (read_image(path, channels=1, **options) * 255).round().flatten().tolist()


def directory(*entries):
    """A TIFF header and one directory of (tag, type, count, value), as EXIF has too."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


def unsigned_tiff(bits, width, pixels):
    tags = {256: width, 257: 1, 258: bits, 262: 1, 273: 86, 279: len(pixels)}
    return directory(*((tag, 4, 1, value) for tag, value in tags.items())) + pixels


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        *(("a.png", "uint16", bits) for bits in (8, 10, 12, 16)),
        *(("a.tif", "int32", bits) for bits in (8, 12, 16, 24, 31)),
        ("a.tif", ">u2", 12),
    ],
)
def test_deep_pixels_span_the_same_greys(name, dtype, bits, tmp_path):
    Image.fromarray((RAMP * (2**bits - 1)).round().astype(dtype)).save(tmp_path / name)
    assert grey(tmp_path / name) == [0, 51, 153, 255]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (unsigned_tiff(12, 2, bytes.fromhex("000333")), [0, 51]),
        (unsigned_tiff(32, 2, struct.pack("<II", 0x33333333, 2**32 - 1)), [51, 255]),
        (b"P5 2 1 4095 " + struct.pack(">HH", 0, 48), [0, 3]),
        (b"P5 2 1 65535 " + struct.pack(">HH", 819, 4095), [51, 255]),
    ],
    ids=["12-bit TIFF", "unsigned TIFF", "12-bit PGM", "but for the 65535 in any PGM"],
)
def test_a_stated_depth_is_believed(content, expected, tmp_path):
    (tmp_path / "a").write_bytes(content)
    assert grey(tmp_path / "a") == expected


def test_a_folder_has_one_depth(tmp_path):
    for name, value in (("a", 241), ("b", 4095)):
        Image.new("I;16", (2, 2), value).save(tmp_path / f"{name}.png")
    assert [round(255 * image.max().item()) for image in ImageFolder(tmp_path)] == [15, 255]
    assert round(255 * ImageFolder(tmp_path, bits=14)[1].max().item()) == 64
    with pytest.raises(ValueError, match="not 0 to 1023"):
        ImageFolder(tmp_path, bits=10)[1]


def test_a_folders_depth_does_not_depend_on_its_first_file(tmp_path):
    Image.new("L", (2, 2), 7).save(tmp_path / "a.png")
    for name, value in (("b", 241), ("c", 4095)):
        Image.new("I;16", (2, 2), value).save(tmp_path / f"{name}.png")
    assert [round(255 * image.max().item()) for image in ImageFolder(tmp_path)] == [7, 15, 255]


def test_a_deeper_file_does_not_blacken_the_others(tmp_path):
    Image.new("I", (2, 2), 2**28 - 1).save(tmp_path / "a.tif")
    Image.new("I;16", (2, 2), 65535).save(tmp_path / "b.png")
    assert [image.max().item() for image in ImageFolder(tmp_path)] == [1, 1]


@pytest.mark.parametrize("with_alpha", [False, True], ids=["RGB", "grey and alpha"])
def test_deep_colour_is_never_read_as_black(with_alpha, tmp_path):
    def write(value):
        kind, samples = (4, (value, 65535)) if with_alpha else (2, (value,) * 3)
        chunks = (
            b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, kind, 0, 0, 0),
            b"IDAT" + zlib.compress(struct.pack(f">B{len(samples)}H", 0, *samples)),
            b"IEND",
        )
        framed = (
            struct.pack(">I", len(c) - 4) + c + zlib.crc32(c).to_bytes(4, "big") for c in chunks
        )
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return tmp_path / "a.png"

    assert grey(write(51 * 257)) == [51]
    with pytest.raises(ValueError, match="12 bits or fewer"):
        read_image(write(4095))


def test_no_image_is_dropped_for_its_suffix(tmp_path):
    for suffix in ("pnm", "tga", "j2k", "pcx", "mpo"):
        Image.new("RGB", (16, 16)).save(tmp_path / f"a.{suffix}")
    for kind in ("BMP", "PPM"):
        Image.new("RGB", (16, 16)).save(tmp_path / f"{kind}.dat", kind)
    lay_out(tmp_path, "bare", "b.jpg_large", "b.png.bak")
    for name in ("notes", "weights.h5", "paper.pdf"):
        (tmp_path / name).write_text("BMW, P1 and others")
    assert len(list(ImageFolder(tmp_path))) == 9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(
    ("exif", "shape"),
    [
        (b"not a TIFF header", (2, 3)),
        (b"II*\0\xff\xff", (2, 3)),
        (directory((274, 3, 1, 6), (282, 2, 4, 0x636261)), (3, 2)),  # text for a resolution
        (directory((274, 3, 1, 6), (34665, 4, 1, 9999)), (3, 2)),  # a pointer past the end
    ],
    ids=["garbage", "cut", "wrong type", "bad pointer"],
)
def test_bad_exif_stops_nothing(exif, shape, suffix, tmp_path):
    Image.new("RGB", (3, 2), "white").save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif)
    assert torch.equal(read_image(tmp_path / f"a.{suffix}"), torch.ones(3, *shape))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_images_are_turned_once(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray((RAMP * 65535).astype("uint16")).save(tmp_path / f"a.{suffix}", exif=exif)
    assert grey(tmp_path / f"a.{suffix}") == [255, 153, 51, 0]
