"""Made-up pictures of people: each identity has its own pattern, under noise."""

import numpy as np
from PIL import Image


def write(folder, identities=7, each=5):
    """Writes the images and `train.csv`, and returns the folder. The first identity has only two images."""
    rng, rows = np.random.default_rng(0), []
    (folder / "some images").mkdir(parents=True)
    for identity in range(identities):
        pattern = np.kron(rng.uniform(50, 200, (6, 3, 3)), np.ones((8, 8, 1)))
        for shot in range(each if identity else 2):
            name = f"some images/{identity:04d}_c{shot + 1}s1_00.png"
            Image.fromarray((pattern + rng.uniform(-50, 50, pattern.shape)).astype("uint8")).save(folder / name)
            rows.append(f"{identity:04d},{name}\n")
    (folder / "train.csv").write_text("".join(rows))
    return folder
