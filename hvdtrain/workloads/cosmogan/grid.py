"""A picture of several maps side by side."""

import math

import matplotlib
import numpy as np
from PIL import Image

from hvdtrain.files import outputs
from hvdtrain.files.locations import Location

_GAP = 2


def write(path: Location, maps: np.ndarray, shown: tuple[float, float]) -> None:
    """Draw channel 0 of `maps`, of shape (n * n, side, side, channels), with colours over the range `shown`."""
    across, side = math.isqrt(len(maps)), maps.shape[1] + _GAP
    shades = (maps[..., 0] - shown[0]) / max(shown[1] - shown[0], 1e-12)
    tiles = matplotlib.colormaps["magma"](shades, bytes=True)[..., :3]
    tiles = np.pad(tiles, [(0, 0), (0, _GAP), (0, _GAP), (0, 0)], constant_values=255)
    picture = tiles.reshape(across, across, side, side, 3).swapaxes(1, 2).reshape(across * side, across * side, 3)
    with outputs.writing(path, "--run-dir") as partial:
        Image.fromarray(picture[:-_GAP, :-_GAP]).save(partial, compress_level=1)
