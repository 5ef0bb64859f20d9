"""A model's settings. Each is declared once, with its GGUF key and its Hugging Face name."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..errors import UnsupportedError

_Self = TypeVar("_Self", bound="Config")

# Far above any real model, and low enough that a damaged file cannot exhaust memory or time.
_MAX_LAYERS = 1024
_MAX_SIZE = 1 << 24
_MAX_FLOAT = 1e30


def key(gguf: str, *, hf: str | None = None, **field: Any) -> Any:
    """Declare a setting: its GGUF key after the architecture's name, and its name in config.json.

    A key that starts with `tokenizer.` stands without that name.
    Further arguments go to `pydantic.Field`.
    """
    return Field(alias=gguf, json_schema_extra={"hf": hf}, **field)


class Config(BaseModel):
    """What every architecture has."""

    model_config = ConfigDict(populate_by_name=True, allow_inf_nan=False, defer_build=True)

    old_keys: ClassVar[Mapping[str, str]] = {}
    """Keys that older files have, each with the key that replaced it."""

    vocab_size: int = key("vocab_size", hf="vocab_size", gt=0, le=_MAX_SIZE)
    context_length: int = key("context_length", hf="max_position_embeddings", gt=0, lt=1 << 31)
    width: int = key("embedding_length", hf="hidden_size", gt=0, le=_MAX_SIZE)
    layers: int = key("block_count", hf="num_hidden_layers", gt=0, le=_MAX_LAYERS)
    pooling: int | None = key("pooling_type", hf="pooling_type", default=None, ge=0, le=4)
    """How tokens' embeddings become a text's: 0 none, 1 mean, 2 first, 3 last, 4 rank."""

    @model_validator(mode="before")
    @classmethod
    def _accept_old_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {new: keys[old] for old, new in cls.old_keys.items() if old in keys} | keys

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a checkpoint's config.json gives, by field name.

        Extend this for those that are not simply renamed.
        """
        settings = {}
        for name, field in cls.model_fields.items():
            extra = field.json_schema_extra
            value = hf_config.get(str(extra.get("hf"))) if isinstance(extra, dict) else None
            if value is not None:
                settings[name] = value
        return settings

    @classmethod
    def from_hf(cls: type[_Self], hf_config: Mapping[str, Any]) -> _Self:
        return cls.model_validate(cls.hf_settings(hf_config))

    def to_gguf(self) -> dict[str, Any]:
        """The keys to write, without the architecture's name. Untouched defaults are left out."""
        keys = self.model_dump(by_alias=True, exclude_unset=True, exclude_none=True)
        return {key: value for key, value in keys.items() if value != []}


class DecoderConfig(Config):
    """A transformer decoder with RMS norms, grouped-query attention and rotary positions."""

    old_keys: ClassVar[Mapping[str, str]] = {"rope.scale_linear": "rope.scaling.factor"}

    hidden_width: int = key("feed_forward_length", hf="intermediate_size", gt=0, le=_MAX_SIZE)
    epsilon: float = key("attention.layer_norm_rms_epsilon", hf="rms_norm_eps", ge=0, le=1)
    heads: int = key("attention.head_count", hf="num_attention_heads", gt=0, le=_MAX_SIZE)
    # For these four, 0 means the usual value, which `_fill_in` works out.
    kv_heads: int = key("attention.head_count_kv", hf="num_key_value_heads", default=0, ge=0)
    head_size: int = key("attention.key_length", hf="head_dim", default=0, ge=0, le=4096)
    value_size: int = key("attention.value_length", default=0, ge=0)
    rope_size: int = key("rope.dimension_count", default=0, ge=0)

    rope_base: float = key("rope.freq_base", default=10000.0, gt=1, le=_MAX_FLOAT)
    rope_scaling: Literal["none", "linear", "yarn"] = key("rope.scaling.type", default="linear")
    rope_factor: float = key("rope.scaling.factor", default=0.0, ge=0, le=_MAX_FLOAT)
    rope_trained_context: int = key(
        "rope.scaling.original_context_length", default=0, ge=0, lt=1 << 31
    )
    rope_magnitude: float = key("rope.scaling.attn_factor", default=1.0, gt=0, le=_MAX_FLOAT)
    yarn_mix: float = key("rope.scaling.yarn_ext_factor", default=1.0, ge=0, le=_MAX_FLOAT)
    yarn_beta_fast: float = key("rope.scaling.yarn_beta_fast", default=32.0, gt=0, le=_MAX_FLOAT)
    yarn_beta_slow: float = key("rope.scaling.yarn_beta_slow", default=1.0, gt=0, le=_MAX_FLOAT)

    @model_validator(mode="after")
    def _fill_in(self) -> "DecoderConfig":
        self.kv_heads = self.kv_heads or self.heads
        self.head_size = self.head_size or self.width // self.heads
        self.value_size = self.value_size or self.head_size
        self.rope_size = self.rope_size or self.head_size
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if self.value_size != self.head_size:
            raise ValueError(f"keys of size {self.head_size} have values of size {self.value_size}")
        if not 0 < self.rope_size <= self.head_size or self.rope_size % 2 or self.head_size % 2:
            raise ValueError(f"{self.rope_size} of a head's {self.head_size} values cannot rotate")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if hf_config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise UnsupportedError(f"hidden_act {hf_config['hidden_act']!r} is not supported.")
        if hf_config.get("use_sliding_window"):
            raise UnsupportedError("use_sliding_window is not supported yet.")
        return super().hf_settings(hf_config) | _rope_settings(hf_config)


def hf_rope(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's RoPE settings in one table, from either form that transformers writes."""
    table = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    return {
        "rope_theta": hf_config.get("rope_theta", 10000.0),
        "rope_type": table.get("type", "default"),
        "original_max_position_embeddings": hf_config.get("max_position_embeddings"),
        **{name: value for name, value in table.items() if value is not None},
    }


def _rope_settings(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    rope = hf_rope(hf_config)
    kind = rope["rope_type"]
    settings = {"rope_base": rope["rope_theta"]}
    share = rope.get("partial_rotary_factor", hf_config.get("partial_rotary_factor")) or 1
    if share != 1:
        size = (
            hf_config.get("head_dim")
            or hf_config["hidden_size"] // hf_config["num_attention_heads"]
        )
        settings["rope_size"] = int(size * share)
    if kind in ("default", "llama3"):  # Llama 3's scaling is a tensor: see Rope.derive_weights.
        return settings
    if kind not in ("linear", "yarn"):
        raise UnsupportedError(f"RoPE scaling of the type {kind!r} is not supported.")
    settings |= {"rope_scaling": kind, "rope_factor": rope["factor"]}
    if kind == "linear":
        return settings
    if not rope.get("truncate", True):
        raise UnsupportedError("YaRN with `truncate: false` is not supported.")

    def magnitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(rope["factor"], 1))

    settings["rope_trained_context"] = rope["original_max_position_embeddings"]
    settings |= {f"yarn_{name}": rope[name] for name in ("beta_fast", "beta_slow") if name in rope}
    if "attention_factor" in rope:
        settings["rope_magnitude"] = rope["attention_factor"] / magnitude(1)
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
        settings["rope_magnitude"] = wanted / magnitude(1)
    return settings
