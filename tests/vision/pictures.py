"""Images for tests, and a tiny model of each family in all its forms."""

import base64
import io

import numpy as np
from PIL import Image

from llamaloom import Engine
from llamaloom.tools import convert
from tests.vision.checkpoints import tiny_vision_checkpoint


class Seeing:
    def __init__(self, family, folder):
        self.folder = folder / family
        self.model, self.processor = tiny_vision_checkpoint(family, self.folder)
        self.path, self.mmproj = folder / "model.gguf", folder / "mmproj.gguf"
        convert(self.folder, self.path, "F32")
        convert(self.folder, self.mmproj, "F32", mmproj=True)

    def engine(self, **options):
        return Engine(self.path, mmproj=self.mmproj, **options)


def noise(width, height, seed=0):
    levels = np.random.default_rng(seed).integers(256, size=(height // 4, width // 4, 3))
    return Image.fromarray(levels.astype(np.uint8)).resize((width, height))


def png(image):
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def question(image, text="What is this?"):
    return [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
