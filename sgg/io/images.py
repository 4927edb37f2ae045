"""Decoding images to 8-bit RGB, and copying them upright for programs that ignore EXIF."""

import functools
import io
import logging
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from sgg.io.atomic import atomic_path
from sgg.io.diagnosis import explain_content
from sgg.io.guard import note_input
from sgg.structures.errors import OutputError, PhotoError, explain_failure, hint_for

logger = logging.getLogger(__name__)

PhotoLike = str | os.PathLike[str] | Image.Image | ArrayLike

MAX_PIXELS = 150_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".wmv", ".asf", ".flv", ".ogv", ".3gp", ".mxf", ".y4m", ".mjpeg", ".h264", ".h265", ".hevc"}
)

# Named, because some of Pillow's other formats hand the file to an interpreter (EPS).
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."

# Pillow warns from 89 megapixels on. Appended, so that an application's own filter wins.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)


def open_photo(path: Path, *, upright: bool = True) -> Image.Image:
    """Return the photo in 8-bit RGB.

    Args:
        path: the image file.
        upright: whether to apply its EXIF rotation.

    Raises:
        PhotoError: the file is missing, damaged, too large, or not an image.
    """
    with _opened(path) as stored:
        return _decode(stored, upright=upright)


def photo_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """Return the (width, height) that `open_photo` would give, from the header alone."""
    with _opened(path) as stored:
        on_its_side = upright and _orientation(stored) >= 5
        return (stored.height, stored.width) if on_its_side else stored.size


def as_photo(source: PhotoLike) -> Image.Image:
    """Return a path, a PIL image or an array as an upright photo in 8-bit RGB.

    Args:
        source: an array is (height, width, 3) in RGB order, (height, width, 4) in RGBA, or grey. It
            holds uint8 from 0 to 255, uint16 from 0 to 65535, or floats from 0 to 1.

    Raises:
        PhotoError: it cannot be read, or has another shape, type or range.
    """
    if isinstance(source, str | os.PathLike):
        return open_photo(Path(source))
    if isinstance(source, bytes | bytearray | io.IOBase):
        raise PhotoError(
            "The image is a file's bytes or an open file, not yet decoded. Give its path, or "
            "PIL.Image.open(io.BytesIO(content))."
        )
    with _explained(getattr(source, "filename", "") or "The image"):
        image = source if isinstance(source, Image.Image) else _from_array(source)
        _check_size(image)
        if isinstance(image, TiffImageFile):
            _load_unmapped(image)
        return _decode(image, upright=True)


def _load_unmapped(image: TiffImageFile) -> None:
    """Decode a TIFF that the caller opened by name, as `_opened` would."""
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


class _Unusable(Exception):
    """An error's cause and hint, to which `_explained` adds the photo's name."""


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except _Unusable as error:
        raise PhotoError(f"{name}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise PhotoError(f"{name}: {_TOO_LARGE}") from error
    except FileNotFoundError as error:
        raise PhotoError(f"{name}: no such photo. Check the path.") from error
    except _DAMAGE as error:
        if (isinstance(error, OSError) and hint_for(error, "")) or "\0" in str(name):
            # The path is at fault, and not the file's content.
            raise PhotoError(explain_failure(error, name)) from error
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise PhotoError(f"{name}: cannot be read as a photo ({cause}). Replace it.") from error


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    note_input(path)
    # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one on its side.
    with _explained(path), Path(path).open("rb") as file:
        try:
            stored = Image.open(file, formats=_readable_formats())
        except UnidentifiedImageError:
            raise _Unusable(_why_unidentified(Path(path))) from None
        with stored:
            _check_size(stored)
            yield stored


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _why_unidentified(path: Path) -> str:
    if cause := explain_content(path):
        return cause
    if path.suffix.lower() in HEIC_SUFFIXES and "HEIF" not in _readable_formats():
        return (
            "HEIC photos need the `heic` extra. Run `pip install pillow-heif`, "
            "or export the photo as JPEG."
        )
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return "is a video, not a photo. Give it to `sgg predict`, or in Python to `predict_video`."
    return "is damaged, or not a photo. Replace it with a JPEG, PNG, WebP, TIFF or BMP file."


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _Unusable(_TOO_LARGE)
    if 0 in image.size:
        raise _Unusable(f"is {image.width} × {image.height} pixels. Give one that is not empty.")


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied; 1 is upright."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The base method, because PNG's own decodes every pixel in search of a late tag.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DAMAGE:  # As in any viewer, damaged metadata does not spoil good pixels.
        return 1
    return orientation if orientation in _EXIF_TRANSPOSES else 1


def _decode(image: Image.Image, *, upright: bool) -> Image.Image:
    turn = _EXIF_TRANSPOSES.get(_orientation(image)) if upright else None
    photo = _to_rgb(image)
    if turn is not None:
        photo = photo.transpose(turn)
    photo.info = {}  # or the tag would turn it again in `as_photo`
    return photo


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        levels = np.asarray(image)
        return Image.fromarray(_to_8_bits(levels)).convert("RGB")
    if image.has_transparency_data:
        cutout = image.convert("RGBA")
        photo = Image.new("RGB", image.size, "white")
        photo.paste(cutout, mask=cutout)
        return photo
    return image.convert("RGB")


def _to_8_bits(levels: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Scale floats from 0 to 1, or integers from 0 to 65535."""
    is_float = levels.dtype.kind == "f"
    white = 1 if is_float else 65535
    low, high = levels.min().item(), levels.max().item()
    if not 0 <= low <= high <= white:
        raise _Unusable(
            f"holds {levels.dtype.name} values from {low:g} to {high:g}. "
            f"Scale them to run from 0 to {white}, or convert them to uint8."
        )
    scaled = np.rint(levels.astype(np.float32) * 255) if is_float else np.right_shift(levels, 8)
    return scaled.astype(np.uint8)


def _from_array(source: ArrayLike) -> Image.Image:
    try:
        pixels = np.asarray(source)
    except TypeError as error:  # a tensor on a GPU, or of a type that NumPy lacks
        raise _Unusable(f"is not an array ({error}). Give a NumPy array.") from error
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise _Unusable(
            f"has shape {pixels.shape}. Give one photo as (height, width, 3) in RGB order, "
            "(height, width, 4) in RGBA, or (height, width) in grey."
        )
    if pixels.dtype.kind == "f" or pixels.dtype.name == "uint16":
        pixels = _to_8_bits(pixels)
    elif pixels.dtype != np.uint8:
        raise _Unusable(
            f"holds {pixels.dtype.name} values. Give uint8 from 0 to 255, uint16 from 0 to "
            "65535, or floats from 0 to 1."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def place_as_jpeg(photo: Path, destination: Path) -> None:
    """Make `destination` an upright JPEG of `photo`: the same bytes, if it is one already."""
    if destination.exists() and destination.samefile(photo):
        return
    content = _upright_jpeg(photo)
    if not destination.exists():
        with atomic_path(destination) as partial:
            partial.write_bytes(content)
    elif destination.read_bytes() != content:
        raise OutputError(f"{destination}: is another photo. Remove it, or choose a new folder.")


def _upright_jpeg(photo: Path) -> bytes:
    with _opened(photo) as stored:
        if stored.format == "JPEG" and _orientation(stored) == 1:
            return photo.read_bytes()
    encoded = io.BytesIO()
    open_photo(photo).save(encoded, "JPEG", quality=95)
    return encoded.getvalue()


def resize(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize by Pillow's filter on 8-bit values, as the published weights saw; torch's differs."""
    return photo.resize(size, Image.Resampling.BILINEAR)


def sample_photo_path() -> Path:
    """Return the path of a real photo that comes with matplotlib: Grace Hopper's portrait."""
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


@functools.cache
def warn_of_other_size(image_id: str, recorded: tuple[int, int], actual: tuple[int, int]) -> None:
    """Warn, once, that an image is not of its recorded size."""
    logger.warning(
        "Image %s is recorded as %d x %d, but its photo is %d x %d. Its boxes are read in the "
        "recorded frame and stretched to the photo.",
        *(image_id, *recorded, *actual),
    )
