"""PaddleOCR-VL's language model: ERNIE 4.5 with M-RoPE, which makes it a Qwen2-VL."""

from typing import ClassVar

from . import _mrope, qwen2vl


class Config(_mrope.Config):
    hf_defaults: ClassVar = {"rope_theta": 5e5, "head_dim": 128}


class Model(qwen2vl.Model):
    config_type = Config
    hf_classes = ("PaddleOCRVLForConditionalGeneration",)

    def usual_hf_name(self, stored: str) -> str | None:
        projector = stored.startswith(("mlp_AR.", "model.projector."))
        return None if projector else super().usual_hf_name(stored)
