"""How images are sized at the published settings, and within a user's limits."""

import json

import numpy as np
import pytest

from llamaloom import nn
from llamaloom.convert.hf.family import read_family
from llamaloom.errors import InputError, UnsupportedError
from llamaloom.plugins import installed_plugins
from llamaloom.tools import convert
from tests.vision.checkpoints import features
from tests.vision.checkpoints._pillow import on_pillow
from tests.vision.encoding import distance, encoded, opened, picture, tiny
from tests.vision.test_encoders import CLOSE, edited

SIZES = [*np.exp(np.random.default_rng(0).uniform(3.3, 8.5, (400, 2))).astype(int).tolist()]
SIZES += [(512, 512), (1024, 1024), (2048, 2048), (1024, 512), (4000, 20), (336, 336)]


def published(folder, model_type, processor, **settings):
    """The encoder of transformers' default config, with no weights."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.architectures = [
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__
    ]
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor.to_dict()))
    return read_family(folder, installed_plugins(), encoder=True).model


def tokens(encoder, size):
    tiles = [part for part in encoder.lay_out(*size) if isinstance(part, nn.Tile)]
    assert max(tile.rows * tile.columns for tile in tiles) <= encoder.most_tokens
    return sum(tile.rows * tile.columns for tile in tiles)


@pytest.mark.parametrize("budget", [0, 70, 1120])
def test_gemma_4_fills_its_budget(budget, tmp_path):
    from transformers.models.gemma4 import image_processing_pil_gemma4 as theirs

    encoder = published(tmp_path, "gemma4", theirs.Gemma4ImageProcessorPil(), vision_config={})
    encoder.limit_tokens(0, budget)
    for width, height in SIZES:
        sides = theirs.get_aspect_ratio_preserving_size(height, width, 16, 9 * (budget or 280), 3)
        assert encoder.lay_out(width, height)[1] == nn.Tile(sides[0] // 48, sides[1] // 48)


def test_lfm2_chooses_its_tiles(tmp_path):
    import transformers

    images = on_pillow("lfm2_vl.image_processing_lfm2_vl", "Lfm2VlImageProcessor")()
    processor = transformers.Lfm2VlProcessor(images, tiny("lfm2").processor.tokenizer)
    wanted = processor._get_num_multimodal_tokens([size[::-1] for size in SIZES]).num_image_tokens
    encoder = published(tmp_path, "lfm2_vl", images)
    assert [tokens(encoder, size) for size in SIZES] == wanted


def test_llava_16_chooses_its_grid(tmp_path):
    import transformers

    images = transformers.LlavaNextImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
    tokenizer = tiny("llava").processor.tokenizer
    processor = transformers.LlavaNextProcessor(images, tokenizer, 14, "full")
    wanted = processor._get_num_multimodal_tokens([size[::-1] for size in SIZES]).num_image_tokens
    encoder = published(tmp_path, "llava_next", images)
    assert [tokens(encoder, size) for size in SIZES] == wanted


@pytest.mark.parametrize(("family", "most"), [("mistral3", 29), ("mistral3", 28), ("lfm2", 50)])
def test_a_most_bounds_a_whole_image(family, most):
    with opened(tiny(family).mmproj, image_max_tokens=most) as projector:
        assert most / 2 < len(encoded(projector, picture(500, 500))) <= most


def test_a_limit_that_cannot_be_honoured_is_refused(seeing):
    for family in "mistral3", "gemma3":
        with pytest.raises(UnsupportedError, match="--image-min-tokens"):
            opened(tiny(family).mmproj, image_min_tokens=20)
    with pytest.raises(InputError, match="sliding window has 24"):
        seeing("gemma4-31b").engine(image_max_tokens=25)


@pytest.mark.parametrize(("width", "wanted"), [(1536, False), (2560, False), (5376, True)])
def test_without_a_key_only_gemma_4s_larger_models_look_ahead(width, wanted):
    with opened(tiny("gemma4-31b").mmproj) as projector:
        encoder = projector.encoder
    config = encoder.config.model_copy(update={"bidirectional": None, "output_width": width})
    assert type(encoder)(config).bidirectional == wanted


def test_pan_and_scan_crops_as_transformers_does(tmp_path):
    _, mmproj, model, processor = tiny("gemma3")
    asked = {"do_pan_and_scan": True, "pan_and_scan_max_num_crops": 3}
    small = asked | {"pan_and_scan_min_crop_size": 20, "pan_and_scan_min_ratio_to_activate": 1.5}
    change = lambda config: config["image_processor"].update(small)  # noqa: E731
    folder = edited("gemma3", tmp_path / "c", "processor_config.json", change)
    convert(folder, tmp_path / "m.gguf", "F32", mmproj=True)
    prompt = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    for runner, settings, sizes in (
        (
            opened(tmp_path / "m.gguf"),
            small,
            {(131, 77): 3, (50, 203): 4, (70, 50): 1, (99, 19): 1},
        ),
        (opened(mmproj, image_max_tokens=4 * 16), asked, {(1100, 260): 4, (131, 77): 1}),
    ):
        with runner as projector:
            for size, squares in sizes.items():
                wanted, text = features(model, processor, image := picture(*size), **settings)
                pads = "<image_soft_token>" * 16
                parts = (p if isinstance(p, str) else pads for p in projector.lay_out(*size))
                assert prompt.replace("<start_of_image>", "".join(parts)) == text
                assert len(wanted) == squares * 16
                assert distance(encoded(projector, image), wanted) < CLOSE
