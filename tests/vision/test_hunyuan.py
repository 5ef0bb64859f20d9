"""HunyuanOCR in its published form, which transformers no longer writes."""

from llamaloom.modelfile import ModelFile
from llamaloom.tools import convert
from tests.vision.encoding import tiny
from tests.vision.test_encoders import edited


def test_a_flat_config_with_the_rope_type_xdrope_gives_the_same_keys(tmp_path):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config |= text | {"model_type": "hunyuan_vl", "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "xdrope", "alpha": 2.0, "xdrope_section": [4] * 4}

    def keys(folder):
        convert(folder, path := tmp_path / f"{folder.name}.gguf")
        with ModelFile(path) as file:
            return {k: str(v) for k, v in file.metadata.items() if k.startswith("hunyuan_vl.")}

    flat = keys(edited("hunyuanvl", tmp_path / "flat", "config.json", flatten))
    assert flat == keys(tiny("hunyuanvl").folder) and "hunyuan_vl.rope.dimension_sections" in flat
