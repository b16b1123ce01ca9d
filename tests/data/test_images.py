import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_towers
from PIL import Image, ImageOps
from tiny_towers import encoded

from wholebatch.data import images
from wholebatch.data.captions import read_captions
from wholebatch.data.tables import read_table
from wholebatch.errors import Notice

RED, WHITE = (255, 0, 0), (255, 255, 255)


def palette():
    picture = Image.new("P", (4, 4), 1)
    picture.putpalette([0, 0, 0, *RED])
    return picture


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (encoded(Image.new("1", (4, 4), 1)), WHITE),
        (encoded(palette(), "GIF"), RED),
        (encoded(palette(), transparency=1), WHITE),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), WHITE),
        (encoded(Image.new("RGBA", (4, 4), (*RED, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), WHITE),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", quality=100), RED),
    ],
    ids=["grey", "16-bit", "1-bit", "palette", "clear palette", "clear", "half clear", "clear grey", "cmyk"],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(content, colour):
    assert images.decode(content).getpixel((1, 1)) == colour


def test_a_rotated_photograph_is_turned_upright():
    picture, exif = Image.new("RGB", (32, 16)), Image.Exif()
    picture.paste(WHITE, (0, 0, 16, 16))
    exif[0x0112] = 6
    upright = np.asarray(images.decode(encoded(picture, "JPEG", exif=exif)))
    assert upright.shape == (32, 16, 3)
    assert upright[:16].min() > 250
    assert upright[16:].max() < 5


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG"])
@pytest.mark.parametrize("exif", [b"damaged!", b"II*\0", b"II*\0\x08\0\0\0\xff\xff\x12\x01\x03"])
def test_damaged_exif_data_leaves_the_pixels(format, exif):
    picture = Image.new("RGB", (8, 4), RED)
    assert (
        images.decode(encoded(picture, format, exif=b"Exif\0\0" + exif)).tobytes()
        == images.decode(encoded(picture, format)).tobytes()
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_equals_pillows(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(Image.frombytes("L", (3, 2), bytes(range(6))), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    assert np.array_equal(images.decode(content), expected)


def test_a_png_may_have_a_large_profile():
    assert images.decode(encoded(Image.new("RGB", (4, 4), RED), icc_profile=bytes(1_500_000))).getpixel((1, 1)) == RED


def claiming(width, height):
    """A PNG whose header states that size."""
    content = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def noise(format, side=64):
    return encoded(Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side)), format)


@pytest.mark.parametrize("least", [None, 1])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "not an image"),
        (encoded(Image.new("L", (4, 4)), "EPS"), "not an image"),
        (noise("JPEG")[:-500], "is corrupt"),
        (noise("PNG")[:-500], "is corrupt"),
        (claiming(20_000, 20_000), "over the limit of 250,000,000 pixels"),
        (claiming(60_000, 60_000), "over the limit of 250,000,000 pixels"),
        (claiming(16_320, 12_240), "is corrupt"),  # A 200-megapixel camera's size gets past the limit.
        (encoded(Image.new("L", (1, 5000))), "sides differ"),
    ],
    ids=["page", "postscript", "cut jpeg", "cut png", "large", "huge", "camera", "thin"],
)
def test_a_bad_image_is_explained(content, message, least, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    images.raise_pillow_limit()
    with pytest.raises(images.BadImage, match=message):
        images.decode(content, least)


def test_a_cell_may_be_content_a_path_or_a_record_of_either(tmp_path):
    (tmp_path / "a.png").write_bytes(b"content")
    for cell in (b"content", "a.png", tmp_path / "a.png", {"bytes": b"content", "path": "b"}, {"path": "a.png"}):
        assert images.read(cell, tmp_path) == b"content"
    faults = {None: "is empty", "b.png": "does not exist", ".": "is not a file", 7: "of type int", "a\0": "not exist"}
    for cell, message in faults.items():
        with pytest.raises(images.BadImage, match=message):
            images.read(cell, tmp_path)


def test_images_are_checked_and_hashed_by_their_content(tmp_path):
    red, white = (encoded(Image.new("RGB", (2, 2), colour)) for colour in (RED, WHITE))
    rows = [{"caption": "a", "image": image} for image in (red, white, b"no image", red)]
    table = read_table(tiny_towers.parquet(tmp_path / "data.parquet", rows), skip_bad_rows=True)
    with ThreadPoolExecutor(2) as workers, pytest.warns(Notice, match=r"Skipped 1 of 4 .* images\.\n.*row 3"):
        data = read_captions(table, workers, lambda work: [work(worker, 3) for worker in range(3)])
    first, second, third = data.rows["image_id_0"]
    assert list(data.rows["row"]) == [0, 1, 3] and first == third != second
