"""What the tests of image encoders share."""

import contextlib
import functools
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from llamaloom import nn
from llamaloom.config.engine import EngineOptions
from llamaloom.ggml.executor import AbortFlag
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.planning.devices import open_machine
from llamaloom.runtime.planning.vision_plan import plan_encoder
from llamaloom.runtime.vision_runner import VisionRunner
from llamaloom.tools.commands.convert import convert
from tests.vision.checkpoints import tiny_vision_checkpoint


class Tiny(NamedTuple):
    folder: Path
    mmproj: Path
    model: Any
    processor: Any


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def tiny(family):
    folder = Path(_scratch().name, family)
    model, processor = tiny_vision_checkpoint(family, folder)
    convert(folder, mmproj := folder.with_suffix(".gguf"), "F32", mmproj=True)
    return Tiny(folder, mmproj, model, processor)


def as_released(family, folder):
    """A copy with the names that the published checkpoints of CLIP and SigLIP have."""
    from safetensors.numpy import load_file, save_file

    shutil.copytree(tiny(family).folder, folder)
    if not re.match("clip|siglip", tiny(family).model.config.vision_config.model_type):
        return folder
    tensors = load_file(path := folder / "model.safetensors")
    level = re.compile(r"(?<=vision_tower\.)(?!vision_model)")
    save_file({level.sub("vision_model.", name): t for name, t in tensors.items()}, path)
    return folder


def picture(width, height):
    """With detail at every scale, so that another filter or a shift by a pixel shows."""
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    coarse = Image.fromarray(noise[:5, :5]).resize((width, height))
    return Image.blend(coarse, Image.fromarray(noise), 0.4)


def opened(path, *, options=None, abort_flag=None, machine=None, **settings):
    options = EngineOptions(**{"n_threads": 1} | (options or {}) | settings)
    machine = machine or open_machine(installed_plugins(), options)
    with ModelFile(path) as file:
        planned = plan_encoder(file, installed_plugins(), machine, options)
        return contextlib.closing(VisionRunner(file, planned, abort_flag or AbortFlag()))


def encoded(projector, image):
    tiles = [part for part in projector.lay_out(*image.size) if isinstance(part, nn.Tile)]
    return np.concatenate([projector.encode(image, index) for index in range(len(tiles))])


def distance(ours, theirs):
    """The relative L2 of the worst token."""
    assert ours.shape == theirs.shape
    return (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
