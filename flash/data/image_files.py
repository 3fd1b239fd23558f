"""Decodes an image file to the upright 8-bit RGB picture that a viewer would show."""

import warnings
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from flash.errors import first_line

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
# Not all that Pillow knows: some of its formats start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class BrokenImage(Exception):
    """What is wrong with an image, and what to do. The caller knows its row."""


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BrokenImage("is not a file. Check the path, which starts at the data's folder")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BrokenImage(f"is over {MAX_FILE_BYTES >> 20} MiB. Scale it down")
        return path.read_bytes()
    except OSError as error:
        raise BrokenImage(f"cannot be read ({error.strerror}). Check the path") from None


def decode(content: bytes) -> "Picture":
    from PIL import Image, ImageOps

    Image.init()
    huge = BrokenImage(f"has over {MAX_PIXELS // 10**6} million pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = Image.open(BytesIO(content), formats=[f for f in FORMATS if f in Image.OPEN])
            if picture.width * picture.height > MAX_PIXELS:
                raise huge
            picture.load()
            return _as_rgb(ImageOps.exif_transpose(picture))
    except (BrokenImage, Image.DecompressionBombError):
        raise huge from None
    except Image.UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise BrokenImage("is a Git LFS pointer. Run 'git lfs pull'") from None
        raise BrokenImage(
            "is not a whole PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PPM image. "
            "Convert it, or remove the row"
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        cause = first_line(error)
        raise BrokenImage(f"is damaged ({cause}). Replace it, or remove the row") from None


def _as_rgb(picture: "Picture") -> "Picture":
    from PIL import Image

    if picture.mode.startswith(("I", "F")):
        picture = _as_eight_bits(picture)
    if picture.has_transparency_data:
        # Dropping the alpha channel would turn black ink on a clear ground all black.
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture


def _as_eight_bits(picture: "Picture") -> "Picture":
    """Pillow's own conversion clips at 255, which leaves a 16-bit image nearly white."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    if picture.mode.startswith("I;16"):
        high = 65535
    else:
        # These modes have no fixed range.
        high = next((top for top in (1, 255, 65535) if high <= top), high)
    return Image.fromarray(((values - low) * (255 / (high - low))).round().astype(np.uint8))
