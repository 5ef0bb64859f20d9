"""A model's settings. Each is declared once, with its GGUF key and its Hugging Face name."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..errors import UnsupportedError
from .layers import LayerNorm, RMSNorm

_Self = TypeVar("_Self", bound="Config")

# Far above any real model, and low enough that a damaged file cannot exhaust memory or time.
_MAX_LAYERS = 1024
_MAX_SIZE = 1 << 24
_MAX_FLOAT = 1e30
_BY_LAYER = {"hidden_width", "heads", "kv_heads", "expert_width", "experts_used"}
NAMESPACES = ("prism.hadamard.", "xielu.", "lilicorr.")
"""The prefixes of keys that change the arithmetic, although they lack the architecture's name."""


def key(gguf: str, *, hf: str | tuple[str, ...] = (), **field: Any) -> Any:
    """Declare a setting: its GGUF key after the architecture's name, and its names in config.json.

    A key that starts with `tokenizer.` or with one of `NAMESPACES` stands without that name.
    Further arguments go to `pydantic.Field`.
    """
    return Field(
        alias=gguf, json_schema_extra={"hf": [hf] if isinstance(hf, str) else [*hf]}, **field
    )


class Config(BaseModel):
    """The base of model configs, with the hyperparameters that every architecture has."""

    model_config = ConfigDict(populate_by_name=True, allow_inf_nan=False, defer_build=True)

    old_keys: ClassVar[Mapping[str, str]] = {}
    """Keys that older files have, each with the key that replaced it."""
    harmless_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that files have and that do not change this family's arithmetic, beside its bases'.

    A file is refused if it has any other key that is not declared and may change it.
    """
    hf_defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for settings that a config.json leaves out."""
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Settings of a config.json that GGUF has no key for, each with the values that are run."""

    hf_mtp_layer: ClassVar[Mapping[str, Any]] = {}
    """The MTP layer's entries for lists in config.json that have one for each other layer."""

    vocab_size: int = key("vocab_size", hf="vocab_size", gt=0, le=_MAX_SIZE)
    context_length: int = key(
        "context_length", hf=("max_position_embeddings", "n_positions"), gt=0, lt=1 << 31
    )
    width: int = key(
        "embedding_length", hf=("hidden_size", "n_embd", "n_embed", "d_model"), gt=0, le=_MAX_SIZE
    )
    layers: int = key(
        "block_count", hf=("num_hidden_layers", "n_layer", "num_layers"), gt=0, le=_MAX_LAYERS
    )
    pooling: int | None = key("pooling_type", hf="pooling_type", default=None, ge=0, le=4)
    """How tokens' embeddings become a text's: 0 none, 1 mean, 2 first, 3 last, 4 rank."""
    draft_layers: int = key("nextn_predict_layers", default=0, ge=0)
    """How many of the last `layers` are for multi-token prediction (MTP), and are no blocks."""
    per_layer: dict[str, list[int]] = Field({}, exclude=True)
    """Whole numbers that were given for each layer. The field itself then has the largest."""
    layer: int = Field(0, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _accept_other_forms(cls, keys: dict[str, Any]) -> dict[str, Any]:
        keys = {new: keys[old] for old, new in cls.old_keys.items() if old in keys} | keys
        keys["per_layer"] = {}
        for name in _BY_LAYER & cls.model_fields.keys():
            for given in keys.keys() & {name, cls.model_fields[name].alias}:
                if isinstance(values := keys[given], list) and {*map(type, values)} == {int}:
                    keys["per_layer"][name], keys[given] = values, max(values)
        return keys

    @model_validator(mode="after")
    def _check_layers(self) -> "Config":
        if self.draft_layers >= self.layers:
            raise ValueError(f"{self.draft_layers} of {self.layers} layers cannot be drafts")
        for name, values in self.per_layer.items():
            if len(values) != self.layers or min(values) < 0:
                raise ValueError(f"{name} needs a size for each of {self.layers} layers")
        return self

    def at(self: _Self, layer: int) -> _Self:
        """The config with one layer's values of the per-layer settings."""
        own = {name: values[layer] for name, values in self.per_layer.items()}
        return self.model_copy(update=own | {"layer": layer})

    def each_layer(self: _Self) -> list[_Self]:
        return [self.at(layer) for layer in range(self.layers - self.draft_layers)]

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """The keys that a file's tensors tell better than its metadata does."""
        return {}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a checkpoint's config.json gives, by field name.

        Extend this for those that are not simply renamed.
        """
        for name, allowed in cls.hf_requires.items():
            if hf_config.get(name) not in (None, *allowed):
                raise UnsupportedError(f"{name} {hf_config[name]!r} is not supported.")
        return {
            name: hf_config[source]
            for name in cls.model_fields
            for source in cls.hf_names(name)[::-1]
            if hf_config.get(source) is not None
        }

    @classmethod
    def hf_names(cls, field: str) -> list[str]:
        extra: Any = cls.model_fields[field].json_schema_extra
        return list(extra.get("hf", ())) if isinstance(extra, dict) else []

    @classmethod
    def from_hf(cls: type[_Self], hf_config: Mapping[str, Any]) -> _Self:
        return cls.model_validate(cls.hf_settings({**cls.hf_defaults, **hf_config}))

    @classmethod
    def from_hf_with_mtp(cls: type[_Self], hf_config: Mapping[str, Any]) -> _Self:
        """With one more layer, for MTP. It is like the last that attends to all tokens."""
        count = hf_config["num_hidden_layers"]

        def usual(each: list[Any]) -> Any:
            whole = [one for one in each if one not in ("linear_attention", "sliding_attention")]
            return (whole or each)[-1]

        longer = {
            name: [*each, cls.hf_mtp_layer.get(name, usual(each))]
            for name, each in hf_config.items()
            if isinstance(each, list) and len(each) == count
        }
        config = cls.from_hf({**hf_config, **longer, "num_hidden_layers": count + 1})
        return config.model_copy(update={"draft_layers": 1})

    def to_gguf(self) -> dict[str, Any]:
        """The keys to write, without the architecture's name. Untouched defaults are left out."""
        keys = self.model_dump(by_alias=True, exclude_unset=True, exclude_none=True)
        fields = type(self).model_fields
        keys |= {str(fields[name].alias): values for name, values in self.per_layer.items()}
        return {key: value for key, value in keys.items() if value != []}


class DecoderConfig(Config):
    """The config of a transformer decoder with RMSNorm, grouped-query attention and RoPE."""

    old_keys: ClassVar[Mapping[str, str]] = {"rope.scale_linear": "rope.scaling.factor"}
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}
    hf_windows: ClassVar[bool] = False
    """Whether `sliding_window` counts in a config.json that has no `use_sliding_window`."""
    full_first: ClassVar[bool] = False
    """Whether each period of a `windowed` pattern starts with its full layer, or ends with it."""
    hf_truncates_yarn: ClassVar[bool] = True
    hf_ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn", "llama3")

    hidden_width: int = key("feed_forward_length", hf="intermediate_size", gt=0, le=_MAX_SIZE)
    epsilon: float = key("attention.layer_norm_rms_epsilon", hf="rms_norm_eps", ge=0, le=1)
    heads: int = key(
        "attention.head_count",
        hf=("num_attention_heads", "n_head", "num_heads"),
        gt=0,
        le=_MAX_SIZE,
    )
    # For these four, 0 means the usual value, which `_fill_in` works out.
    kv_heads: int = key("attention.head_count_kv", hf="num_key_value_heads", default=0, ge=0)
    head_size: int = key("attention.key_length", hf="head_dim", default=0, ge=0, le=4096)
    value_size: int = key("attention.value_length", default=0, ge=0, le=4096)
    rope_size: int = key("rope.dimension_count", default=0, ge=0)

    causal: bool = key("attention.causal", hf="is_causal", default=True)
    window: int = key("attention.sliding_window", default=0, ge=0, lt=1 << 31)
    windowed: list[bool] | int = key("attention.sliding_window_pattern", default=1)
    """Which layers have the sliding window. A number N means all but every Nth, and 0 all."""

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
        if isinstance(self.windowed, list) and len(self.windowed) != self.layers:
            raise ValueError(f"the pattern of windows is not for {self.layers} layers")
        if not 0 < self.rope_size <= self.head_size or self.rope_size % 2 or self.head_size % 2:
            raise ValueError(f"{self.rope_size} of a head's {self.head_size} values cannot rotate")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        rope = hf_rope(hf_config)
        if rope["rope_type"] == "yarn" and rope.get("truncate", True) != cls.hf_truncates_yarn:
            raise UnsupportedError(
                f"YaRN with `truncate` {not cls.hf_truncates_yarn} is not supported."
            )
        if (kind := rope["rope_type"]) not in cls.hf_ropes:
            raise UnsupportedError(f"RoPE scaling of the type {kind!r} is not supported.")
        size = settings.get("head_size") or settings.get("width", 0) // (settings.get("heads") or 1)
        return settings | _rope_settings(hf_config, size) | cls._window_settings(hf_config)

    @classmethod
    def _window_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if not (
            hf_config.get("use_sliding_window", cls.hf_windows) and hf_config.get("sliding_window")
        ):
            return {}
        usual = cls.model_fields["windowed"].default
        windowed = hf_config.get("sliding_window_pattern", usual if usual > 1 else 0)
        if kinds := hf_config.get("layer_types"):
            windowed = [kind == "sliding_attention" for kind in kinds]
        elif (first := hf_config.get("max_window_layers")) is not None:
            windowed = [layer >= first for layer in range(hf_config["num_hidden_layers"])]
        return {"window": hf_config["sliding_window"], "windowed": windowed}

    @property
    def own_window(self) -> int:
        """The sliding window of the layer that `at` chose, or 0."""
        if isinstance(self.windowed, list):
            return self.window if self.windowed[self.layer] else 0
        place = self.layer if self.full_first else self.layer + 1
        return 0 if self.windowed and place % self.windowed == 0 else self.window

    def norm(self, width: int = 0) -> RMSNorm | LayerNorm:
        """A new norm of the model's kind, and by default of its width."""
        return RMSNorm(width or self.width, self.epsilon)


class LayerNormConfig(DecoderConfig):
    """The config of a decoder that has LayerNorm in place of RMSNorm."""

    epsilon: float = key(
        "attention.layer_norm_epsilon",
        hf=("layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps"),
        ge=0,
        le=1,
    )

    def norm(self, width: int = 0) -> LayerNorm:
        return LayerNorm(width or self.width, self.epsilon)


def hf_rope(hf_config: Mapping[str, Any], layers: str = "full_attention") -> dict[str, Any]:
    """A checkpoint's RoPE settings in one table, from any form that transformers writes."""
    table = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    table = table.get(layers, table)
    return {
        "rope_theta": hf_config.get("rope_theta", 10000.0),
        "rope_type": table.get("type", "default"),
        "original_max_position_embeddings": hf_config.get("original_max_position_embeddings")
        or hf_config.get("max_position_embeddings"),
        **{name: value for name, value in table.items() if value is not None},
    }


def _rope_settings(hf_config: Mapping[str, Any], head_size: int) -> dict[str, Any]:
    rope = hf_rope(hf_config)
    kind = rope["rope_type"]
    settings = {"rope_base": rope["rope_theta"]}
    share = rope.get("partial_rotary_factor", hf_config.get("partial_rotary_factor")) or 1
    if share != 1 and kind != "proportional":
        settings["rope_size"] = int(head_size * share)
    if kind not in ("linear", "yarn"):  # The others are tensors: see Rope.derive_weights.
        return settings
    settings |= {"rope_scaling": kind, "rope_factor": rope["factor"]}
    if kind == "linear":
        return settings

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
