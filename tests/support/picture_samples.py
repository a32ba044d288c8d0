"""Small folders of pictures for the tests."""

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def colour_folder(folder, counts=None, shape=(8, 8), seed=0):
    """Noisy patches, in a subfolder for each colour."""
    generator = np.random.default_rng(seed)
    for name, count in (counts or {"red": 10, "blue": 5}).items():
        for number in range(count):
            noise = generator.integers(-30, 30, (*shape, 3))
            pixels = (noise + COLOURS.get(name.lower(), (200, 200, 30))).astype(np.uint8)
            write(folder / name / f"{number}.png", pixels)
    return folder
