"""Qwen2-VL in its published forms, which transformers no longer writes."""

import pytest

from llamaloom import nn
from llamaloom.errors import ConversionError, PluginError
from llamaloom.modelfile import ModelFile
from llamaloom.tools import convert
from tests.vision.encoding import distance, encoded, opened
from tests.vision.test_encoders import CLOSE, IMAGE, edited, expected, rewritten


def test_a_flat_config_with_the_rope_type_mrope_converts(tmp_path):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config |= text | {"model_type": "qwen2_vl", "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config |= {"sliding_window": 32768, "use_sliding_window": False}
        for usual in "hidden_act", "mlp_ratio", "rope_parameters":
            del config["vision_config"][usual]

    folder = edited("qwen2vl", tmp_path / "c", "config.json", flatten)
    convert(folder, tmp_path / "m.gguf")
    convert(folder, tmp_path / "mmproj.gguf", "F32", mmproj=True)
    with ModelFile(tmp_path / "m.gguf") as file, opened(tmp_path / "mmproj.gguf") as projector:
        assert list(file.metadata["qwen2vl.rope.dimension_sections"]) == [4, 6, 6, 0]
        assert file.metadata["qwen2vl.rope.freq_base"] == 100
        assert distance(encoded(projector, IMAGE), expected("qwen2vl")) < CLOSE


@pytest.mark.parametrize("family", ["qwen2vl", "qwen25vl"])
def test_a_file_from_llama_cpps_first_script_is_read(family, tmp_path):
    def swapped(tensors):
        names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        return {".".join(names.get(p, p) for p in n.split(".")): t for n, t in tensors.items()}

    keys = {"clip.vision.feed_forward_length": 0, "clip.has_qwen2vl_merger": True}
    with opened(rewritten(family, tmp_path / "m", keys=keys, change=swapped)) as projector:
        assert distance(encoded(projector, IMAGE), expected(family)) < CLOSE


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("fullatt_block_indexes", [0, 3], "not every Nth"),
        ("rope_parameters", {"rope_type": "axial", "rope_theta": 50.0}, "rope_theta"),
        ("hidden_act", "gelu", "hidden_act"),
    ],
)
def test_a_setting_that_gguf_cannot_hold_is_refused(setting, value, cause, tmp_path):
    def change(config):
        config["vision_config"][setting] = value

    folder = edited("qwen25vl", tmp_path / "c", "config.json", change)
    with pytest.raises(ConversionError, match=cause):
        convert(folder, tmp_path / "m.gguf", mmproj=True)


def test_windows_that_do_not_add_up_are_a_mistake_of_the_plugin():
    heads = nn.constant([[[1.0]]] * 3)
    with pytest.raises(PluginError, match="these windows"):
        nn.attend_to_all(heads, heads, heads, [2, 2])
