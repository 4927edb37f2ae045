import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from sgg.io.images import as_photo, open_photo, photo_size
from sgg.structures.errors import PhotoError

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)


def saved(image, path, **options):
    image.save(path, **options)
    return path


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def png_that_claims(path, width, height):
    data = bytearray(saved(Image.new("L", (1, 1)), path).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["a.png", "a b.TIFF", "猫.bmp", "a.webp", "a.ppm"])
def test_lossless_formats_give_their_pixels(tmp_path, name):
    path = saved(Image.fromarray(PIXELS), tmp_path / name, lossless=True)
    np.testing.assert_array_equal(open_photo(path), PIXELS)


def test_the_content_decides_the_format(tmp_path):
    path = saved(Image.fromarray(PIXELS), tmp_path / "really-png.jpg", format="PNG")
    np.testing.assert_array_equal(open_photo(path), PIXELS)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("8.png", GREY),
        ("16.png", GREY.astype("<u2") * 257),
        ("16.tif", GREY.astype("<u2") * 256),
        ("16-big-endian.tif", (GREY.astype("<u2") * 257).astype(">u2")),
        ("16.pgm", GREY.astype("<u2") * 257),
        ("float.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth_is_scaled_not_clipped(tmp_path, name, levels):
    path = saved(Image.fromarray(levels), tmp_path / name)
    np.testing.assert_array_equal(open_photo(path), GREY_AS_RGB)


def test_a_float_file_with_no_known_white_is_refused(tmp_path):
    path = saved(Image.fromarray(np.full((4, 4), 300, np.float32)), tmp_path / "depth.tif")
    with pytest.raises(PhotoError, match=r"depth\.tif: holds float32 values from 300 to 300"):
        open_photo(path)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("RGBA", (10, 20, 30, 255), "a.png", {}, (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), "a.png", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 51), "a.tif", {}, (204, 204, 204)),
        ("LA", (0, 51), "a.png", {}, (204, 204, 204)),
        ("P", (10, 20, 30), "a.png", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "a.png", {"transparency": 0}, (255, 255, 255)),
        ("P", (10, 20, 30), "a.gif", {}, (10, 20, 30)),
        ("1", 1, "a.bmp", {}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "a.tif", {}, (255, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "a.jpg", {"quality": 100}, (255, 0, 0)),
    ],
)
def test_colour_modes_look_as_on_a_white_page(tmp_path, mode, colour, name, options, expected):
    photo = open_photo(saved(Image.new(mode, (8, 8), colour), tmp_path / name, **options))
    assert (photo.mode, photo.getcolors()) == ("RGB", [(64, expected)])


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_and_header_size(tmp_path, suffix, orientation):
    path = saved(Image.fromarray(PIXELS), tmp_path / f"a.{suffix}", exif=tagged(orientation))
    unturned = Image.open(saved(Image.fromarray(PIXELS), tmp_path / f"plain.{suffix}"))
    unturned = Image.fromarray(np.asarray(unturned))
    unturned.getexif()[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(unturned)
    np.testing.assert_array_equal(open_photo(path), expected)
    np.testing.assert_array_equal(as_photo(open_photo(path)), expected)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(as_photo(opened), expected)
    assert photo_size(path) == expected.size
    assert photo_size(path, upright=False) == open_photo(path, upright=False).size


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_an_orientation_in_xmp_counts_where_exif_has_none(tmp_path, suffix):
    xmp, chunks = b'<rdf:Description tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
    image, metadata = Image.fromarray(PIXELS), {"xmp": xmp, "pnginfo": chunks}
    path = saved(image, tmp_path / f"a.{suffix}", **metadata)
    turned = open_photo(saved(image, tmp_path / f"exif.{suffix}", exif=tagged(6)))
    np.testing.assert_array_equal(open_photo(path), turned)
    assert photo_size(path) == (12, 20)
    assert photo_size(saved(image, tmp_path / f"b.{suffix}", exif=tagged(1), **metadata)) == (
        20,
        12,
    )


def test_rotation_can_be_left_out(tmp_path):
    path = saved(Image.fromarray(PIXELS), tmp_path / "a.png", exif=tagged(6))
    np.testing.assert_array_equal(open_photo(path, upright=False), PIXELS)


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", tagged(0), tagged(9)])
def test_damaged_exif_does_not_spoil_a_photo(tmp_path, exif):
    path = saved(Image.fromarray(PIXELS), tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(open_photo(path), PIXELS)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_the_size_decodes_no_pixels(tmp_path, monkeypatch, suffix):
    path = saved(Image.fromarray(PIXELS), tmp_path / f"a.{suffix}")
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    assert photo_size(path) == (20, 12)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_a_truncated_file_is_named(tmp_path, suffix, kept):
    path = saved(Image.fromarray(np.tile(PIXELS, (4, 4, 1))), tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(PhotoError, match=rf"cut\.{suffix}: .* Replace it"):
        open_photo(path)


@pytest.mark.parametrize("read", [open_photo, photo_size, as_photo])
def test_a_missing_file_a_folder_and_postscript_are_refused(tmp_path, read):
    with pytest.raises(PhotoError, match=r"gone\.jpg: no such photo"):
        read(tmp_path / "gone.jpg")
    with pytest.raises(PhotoError, match="cannot be read"):
        read(tmp_path)
    with pytest.raises(PhotoError, match="not a photo"):
        read(saved(Image.fromarray(PIXELS), tmp_path / "program.jpg", format="EPS"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [10_001, 100_000])
def test_the_pixel_limit_is_applied_to_the_header(tmp_path, height):
    assert photo_size(png_that_claims(tmp_path / "at.png", 15_000, 10_000)) == (15_000, 10_000)
    with pytest.raises(PhotoError, match=r"past\.png: has more than the limit of 150 megapixels"):
        open_photo(png_that_claims(tmp_path / "past.png", 15_000, height))


def test_fifty_megapixels(tmp_path):
    path = saved(Image.new("L", (8660, 5774), 90), tmp_path / "large.jpg")
    photo = open_photo(path)
    assert (photo.size, photo.getpixel((8659, 5773))) == ((8660, 5774), (90, 90, 90))


@pytest.fixture
def phone_photo(tmp_path):
    """Stored with red on the left, and tagged so that red is seen on top."""
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 32))
    heif = pillow_heif.from_bytes("RGB", image.size, image.tobytes())
    return saved(heif, tmp_path / "IMG_1.HEIC", exif=tagged(6).tobytes())


def test_heic_is_read_upright(phone_photo):
    photo = open_photo(phone_photo)
    assert photo.size == photo_size(phone_photo) == (32, 64)
    assert np.argmax(photo.getpixel((16, 8))) == 0
    assert np.argmax(photo.getpixel((16, 56))) == 2


def test_heic_without_the_extra_names_the_hint(phone_photo):
    script = (
        "import sys; sys.modules['pillow_heif'] = None\n"
        "from sgg.io.images import as_photo; as_photo(sys.argv[1])"
    )
    run = subprocess.run([sys.executable, "-c", script, phone_photo], capture_output=True)
    assert b"IMG_1.HEIC: HEIC photos need the `heic` extra" in run.stderr


@pytest.mark.parametrize("pixels", [PIXELS, GREY, np.dstack([PIXELS, GREY]), PIXELS[::2, ::-1]])
def test_an_array_gives_the_pixels_of_its_lossless_file(tmp_path, pixels):
    expected = as_photo(str(saved(Image.fromarray(pixels), tmp_path / "a.png")))
    for same in (pixels, pixels / 255, pixels.astype(np.uint16) * 257, Image.fromarray(pixels)):
        np.testing.assert_array_equal(as_photo(same), expected)


def test_one_channel_is_grey():
    np.testing.assert_array_equal(as_photo(GREY[..., None]), GREY_AS_RGB)


def test_the_callers_image_is_left_alone():
    image = Image.fromarray(PIXELS)
    image.info["note"] = "mine"
    as_photo(image).paste("red", (0, 0, 5, 5))
    np.testing.assert_array_equal(image, PIXELS)
    assert image.info == {"note": "mine"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PIXELS.transpose(2, 0, 1), r"shape \(3, 12, 20\).*RGB order"),
        (PIXELS[None], "shape"),
        (PIXELS[:0], "shape"),
        (PIXELS.ravel(), "shape"),
        (None, "shape"),
        (PIXELS.astype(np.int64), "int64 values"),
        (PIXELS.astype(np.float32), "from 0 to 255. Scale them"),
        (np.full((4, 4, 3), -0.5), "from -0.5"),
        (np.full((4, 4, 3), np.nan), "nan"),
        (Image.new("RGB", (0, 4)), "0 × 4"),
    ],
)
def test_what_is_not_a_photo_is_refused(source, message):
    with pytest.raises(PhotoError, match=message):
        as_photo(source)


@pytest.mark.parametrize("mode", ["L", "I;16", "RGBA", "CMYK", "P"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_an_uncompressed_tiff_on_its_side_is_turned(tmp_path, mode, orientation):
    deep = Image.fromarray(GREY.astype("<u2") * 257)
    image = deep if mode == "I;16" else Image.fromarray(PIXELS).convert(mode)
    flat = np.asarray(as_photo(image))
    turned = np.rot90(flat, -1 if orientation in (5, 6) else 1)
    expected = turned[:, ::-1] if orientation in (5, 7) else turned
    path = saved(image, tmp_path / "a.tif", exif=tagged(orientation))
    np.testing.assert_array_equal(open_photo(path), expected)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(as_photo(opened), expected)
