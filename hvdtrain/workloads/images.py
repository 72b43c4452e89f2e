"""Decoding image files."""

import io

import numpy as np
from PIL import Image, ImageOps


class Undecodable(Exception):
    """The bytes are not a whole image."""


def decode(content: bytes) -> Image.Image:
    """As RGB, and upright as a viewer shows it."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if image.mode.startswith("I;16"):
            # Converting would clip it to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise Undecodable("it is in no known image format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Undecodable(str(error)) from None


def resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    """uint8 of shape (height, width, 3)."""
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
