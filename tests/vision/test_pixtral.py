"""Mistral's checkpoints in their published forms."""

import pytest

from llamaloom.convert.hf.family import read_family
from llamaloom.errors import ConversionError
from llamaloom.plugins import installed_plugins
from llamaloom.tools import convert
from tests.convert.test_tekken import CONTROLS, saved, tekken
from tests.vision.encoding import distance, encoded, opened, tiny
from tests.vision.test_encoders import CLOSE, IMAGE, edited, expected


def test_a_checkpoint_with_tekken_json_needs_no_processor(tmp_path):
    folder = edited("mistral3", tmp_path / "c", "processor_config.json", dict.clear)
    for path in [*folder.glob("tokenizer*"), folder / "chat_template.jinja"]:
        path.unlink()
    with pytest.raises(ConversionError, match=r"lacks \[IMG_BREAK\]"):
        convert(saved(folder, tekken()), tmp_path / "mmproj.gguf", mmproj=True)
    listed = [{"rank": n, "token_str": text} for n, text in enumerate([*CONTROLS, "[IMG_BREAK]"])]
    convert(
        saved(folder, tekken(special_tokens=listed)), tmp_path / "mmproj.gguf", "F32", mmproj=True
    )
    rows = tiny("mistral3").model.get_input_embeddings().weight.detach().numpy()
    wanted = expected("mistral3")
    gaps = (wanted == rows[tiny("mistral3").processor.image_break_token_id]).all(axis=1)
    wanted[gaps] = rows[len(CONTROLS)]
    with opened(tmp_path / "mmproj.gguf") as projector:
        assert gaps.any() and distance(encoded(projector, IMAGE), wanted) < CLOSE


def test_pixtrals_config_states_few_of_its_settings(tmp_path):
    """It has the class of LLaVA, and leaves out the sizes that transformers has by default."""
    text = {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "vocab_size": 384}
    text |= {"intermediate_size": 14336, "num_hidden_layers": 40, "num_key_value_heads": 8}
    text |= {"max_position_embeddings": 1024000, "rms_norm_eps": 1e-5, "rope_theta": 1e9}
    vision = {"model_type": "pixtral", "head_dim": 64, "rope_theta": 10000.0}

    def sparse(config):
        config |= {"text_config": text, "vision_config": vision}

    folder = edited("pixtral", tmp_path / "c", "config.json", sparse)
    model, encoder = (read_family(folder, installed_plugins(), encoder=on) for on in (False, True))
    assert (model.architecture, model.model.config.heads) == ("llama", 32)
    c = encoder.model.config
    assert (encoder.architecture, c.layers, c.width, c.output_width) == (
        "clip-pixtral",
        24,
        1024,
        5120,
    )
