"""Pictures as people have them. What the model is to see is built here from plain arrays."""

import os
import pickle
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.errors import UserError
from coati.images.image import BadImage, Image, thumbnail
from coati.images.stored import ByteFile, Stored
from tests.support.pictures import file_bytes, from_data_url, picture, pixels

UPRIGHT = np.asarray(picture(size=(48, 32)))
GREY = UPRIGHT[..., 0]
# For each value of EXIF's tag, how a camera stores an upright picture.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: np.rot90(UPRIGHT)[:, ::-1],
    8: np.rot90(UPRIGHT, -1),
}


def assert_shows(source, wanted, error=0.0):
    image = Image.of(source)
    for seen in (image.open(), from_data_url(image.plain().data_url())):
        assert seen.mode == "RGB" and seen.size == image.size == wanted.shape[1::-1]
        assert np.abs(np.asarray(seen, float) - wanted).mean() <= error


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_picture_is_turned_upright(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    options = {"lossless": True} if kind == "WEBP" else {"subsampling": 0, "quality": 98} if kind == "JPEG" else {}
    data = file_bytes(PIL.Image.fromarray(STORED[orientation]), kind, exif=exif, **options)
    assert_shows(data, UPRIGHT, error=3 * (kind == "JPEG"))


def test_a_pil_image_is_turned_upright_too(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(STORED[6]).save(tmp_path / "a.png", exif=exif)
    with PIL.Image.open(tmp_path / "a.png") as opened:
        assert_shows(opened, UPRIGHT)


def test_grey_cmyk_palettes_and_16_bits_keep_their_shades():
    grey = np.stack([GREY] * 3, -1)
    sixteen = PIL.Image.fromarray(GREY.astype(np.uint16) * 257)
    for source in (file_bytes(PIL.Image.fromarray(GREY)), file_bytes(sixteen), file_bytes(sixteen, "TIFF"), sixteen):
        assert_shows(source, grey)
    assert_shows(file_bytes(PIL.Image.fromarray(GREY > 127)), 255 * (grey > 127))
    assert_shows(file_bytes(PIL.Image.fromarray(UPRIGHT).quantize(4), "GIF"), UPRIGHT)
    inks = np.dstack([255 - UPRIGHT, np.zeros_like(GREY)])
    assert_shows(file_bytes(PIL.Image.frombytes("CMYK", (48, 32), inks.tobytes()), "JPEG", quality=98), UPRIGHT, 3)


def test_what_is_transparent_lies_on_white():
    """A black drawing on nothing would otherwise be all black."""
    drawn = np.median(GREY) < GREY
    alpha, wanted = (255 * drawn).astype(np.uint8), np.stack([255 * ~drawn] * 3, -1)
    rgba = PIL.Image.fromarray(np.dstack([np.zeros_like(UPRIGHT), alpha]))
    palette = PIL.Image.fromarray(drawn.astype(np.uint8))
    palette.putpalette([0, 0, 0, 0, 0, 0])
    files = file_bytes(rgba.convert("LA")), file_bytes(rgba, "WEBP", lossless=True), file_bytes(palette, transparency=0)
    for source in (rgba, file_bytes(rgba), *files):
        assert_shows(source, wanted)


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + file_bytes(picture())[24:29]
    return file_bytes(picture())[:12] + header + struct.pack(">I", zlib.crc32(header)) + file_bytes(picture())[33:]


def animated(kind):
    return file_bytes(picture(), kind, save_all=True, append_images=[picture(1)])


NOISE = PIL.Image.effect_noise((64, 64), 50).convert("RGB")
BAD = {
    "empty": (b"", "no PNG, JPEG"),
    "a page": (b"<html>Not found</html>", "no PNG, JPEG"),
    "PostScript": (file_bytes(picture(), "EPS"), "no PNG, JPEG"),
    **{f"half a {kind}": (file_bytes(NOISE, kind)[:-400], "cannot be read") for kind in ("PNG", "JPEG", "WEBP")},
    "just too large": (png_that_claims(8001, 8000), "64,000,000"),
    "a bomb": (png_that_claims(10**5, 10**5), "64,000,000"),
    **{f"a moving {kind}": (animated(kind), "no video") for kind in ("GIF", "PNG", "WEBP")},
    "floats": (file_bytes(PIL.Image.new("F", (4, 4)), "TIFF"), "32 bits"),
    "no pixels": (PIL.Image.new("RGB", (0, 4)), "0 by 4"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_picture_is_refused_when_it_is_first_read(name):
    source, message = BAD[name]
    with pytest.raises(BadImage, match=message):
        Image.of(source)


def test_only_a_plain_file_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    for path in (tmp_path / "pipe.png", tmp_path, tmp_path / "none.png"):
        with pytest.raises(BadImage, match="no image file"):
            Image.of(path)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.floats(0, 0.99), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_is_refused_or_opens_at_its_stated_size(kind, share, patch, is_cut):
    data = file_bytes(picture(), kind)
    place = int(share * len(data))
    try:
        image = Image.of(data[:place] + patch + (b"" if is_cut else data[place + len(patch) :]))
    except BadImage as error:
        assert "\n" not in str(error)
    else:
        assert image.open().size == image.size


def test_a_file_that_changes_during_a_run_is_noticed(tmp_path):
    picture().save(path := tmp_path / "a.png")
    image = Image.of(path, "rows.jsonl, line 3")
    picture(1).save(path)
    with pytest.raises(UserError, match=r"^rows.jsonl, line 3: .*a.png' has changed"):
        image.open()


def test_another_process_gets_the_bytes_of_a_stored_image():
    file, read = ByteFile(), Image.of(file_bytes(picture()))
    file.append(b"another image")
    sent = pickle.loads(pickle.dumps(Image(read.digest, read.size, Stored(file, *file.append(read.source)))))
    assert pixels([sent.open()]) == pixels([picture()])


def test_a_thumbnail_is_small_and_alike():
    small = from_data_url(thumbnail(Image.of(picture(size=(1600, 800)))))
    assert small.size == (160, 80) and np.abs(np.asarray(small, float) - np.asarray(picture(size=(160, 80)))).mean() < 5
