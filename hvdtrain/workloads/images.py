"""Decoding image files."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps


class Undecodable(Exception):
    """The bytes are not a whole image."""


@contextlib.contextmanager
def _opened(source: bytes | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise Undecodable("it is in no known image format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Undecodable(getattr(error, "strerror", None) or str(error)) from None


def decode(source: bytes | Path, *, upright: bool = True) -> Image.Image:
    """As RGB, and by default turned as a viewer shows it."""
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        if image.mode.startswith("I;16"):
            # Converting would clip it to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def sizes(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """The height and width when upright, and as stored."""
    with _opened(path) as image:
        # Pillow turns a TIFF file by itself.
        is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.size if is_turned else (image.height, image.width)), (image.height, image.width)


def resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    """uint8 of shape (height, width, 3)."""
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
