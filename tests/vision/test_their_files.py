"""mmproj files from llama.cpp's own converter, which are what users download."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.architectures.llama_cpp_converter import their_file
from tests.models import rewritten
from tests.vision.checkpoints import FAMILIES
from tests.vision.encoding import as_released, distance, encoded, opened, picture, tiny


@pytest.mark.parametrize("family", [name for name, one in FAMILIES.items() if not one.unconverted])
def test_its_file_gives_the_embeddings_of_ours(family, tmp_path):
    ours = shutil.copy(tiny(family).mmproj, tmp_path / "mmproj.gguf")
    folder = as_released(family, tmp_path / "checkpoint")
    if tiny(family).model.config.vision_config.model_type == "pixtral":
        # It drops all with this prefix before it takes the embedding of [IMG_BREAK] from there.
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name.removeprefix("language_model."): t for name, t in tensors.items()}, path)
    theirs = their_file(folder, ours, mmproj=True)
    keys = {f"clip.vision.{key}": value for key, value in FAMILIES[family].unwritten.items()}
    theirs, image = rewritten(theirs, tmp_path / "theirs.gguf", keys=keys), picture(131, 77)
    with opened(ours) as expected, opened(theirs) as projector:
        assert projector.lay_out(*image.size) == expected.lay_out(*image.size)
        assert projector.encoder.bidirectional == expected.encoder.bidirectional
        # It stores a few matrices in F16, whatever type it is asked for.
        assert distance(encoded(projector, image), encoded(expected, image)) < 1e-3
