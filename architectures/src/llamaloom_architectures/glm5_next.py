"""GLM-5.3-Flash's text side: KDA, sparse attention over pooled keys, and hyper-connections."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from llamaloom import nn

from . import _kda, deepseek32, glm_dsa


class Config(glm_dsa.Config, _kda.Config, nn.HyperConfig, nn.ClampedConfig):
    hf_requires: ClassVar = {**_kda.Config.hf_requires, "qk_rope_head_dim": (0,), "mhc": (True,)}
    hf_defaults: ClassVar = {"linear_lower_bound": -5.0, "swiglu_limit": 10.0}

    bound: float | None = nn.key(
        "kda.gate_lower_bound", hf="linear_lower_bound", default=None, lt=0
    )
    block: int = nn.key("attention.indexer.kpool", hf="index_kpool", gt=1, le=4096)
    sees_tail: Literal[True] = nn.key(
        "attention.indexer.kpool_select_tail", hf="index_kpool_always_select_tail", default=True
    )
    index_epsilon: float = nn.key("attention.layer_norm_epsilon", default=1e-6, ge=0, le=1)

    @model_validator(mode="after")
    def _correct(self) -> "Config":
        self.rope_size = 0  # Here that means none, and not the whole head.
        self.shared_limits = self.shared_limits or self.expert_limits
        return self

    def usually_indexed(self, layer: int) -> bool:
        return True

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        linear = hf_config.get("linear_attn_config") or {}
        names = {
            "head_dim": "head_dim",
            "num_heads": "num_heads",
            "short_conv_kernel_size": "conv_kernel_dim",
            "gate_lower_bound": "lower_bound",
        }
        own = {f"linear_{new}": linear[old] for old, new in names.items() if old in linear}
        if linear and linear.get("safe_gate", True) and own.get("linear_lower_bound", 0) is None:
            own["linear_lower_bound"] = -5.0
        given = super().hf_settings({**hf_config, **own})
        return given | {"expert_limits": hf_config["swiglu_limit"], "index_epsilon": 1e-6}


class Delta(_kda.Delta):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.ssm_a, self.bound = nn.Weight(c.heads), c.bound

    def decay(self, step: nn.Tensor) -> nn.Tensor:
        rates = self.ssm_a[:, None]
        return nn.sigmoid(step * -rates) * self.bound if self.bound else nn.softplus(step) * rates


class Places(nn.Module):
    def __init__(self, c: Config) -> None:
        self.weight = nn.Weight(c.block, c.index_size, exact=True)


class Attention(deepseek32.Attention):
    """With no positions. A block's index key is the mean of its tokens', weighted by a gate."""

    def __init__(self, c: Config, indexer: deepseek32.Indexer) -> None:
        super().__init__(c, None, 1.0, indexer, shared=c.shares)
        if not c.shares:
            self.indexer_compressor_gate = nn.Linear(c.width, c.index_size)
            self.indexer_compressor_ape = Places(c)
            self.pooling = nn.BlockPooling(c.index_size, c.block)

    def mix(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        def pool(k: nn.Tensor) -> nn.Tensor:
            gates, bias = self.indexer_compressor_gate(x), self.indexer_compressor_ape.weight
            return self.pooling(k, positions, gates, bias)

        low_q, latent = nn.project(x, self.attn_q_a, self.attn_kv_a_mqa)
        low_q, latent, c = self.attn_q_a_norm(low_q), self.attn_kv_a_norm(latent), self._config
        q = self.attn_k_b(self.attn_q_b(low_q).split_heads(c.full_head_size))
        mixed = self.attend(q, latent.split_heads(c.rank), x, low_q, positions, pool)
        return self.attn_v_b(mixed.split_heads(c.rank)).join_heads()


class DenseAttention(Attention):
    """For the MTP layer, which can have no state to pool keys in. It sees every token."""

    def __init__(self, c: Config) -> None:
        super().__init__(c, indexer := deepseek32.Indexer(c, None, block=c.block))
        del self.pooling, indexer.select  # The weights still convert.
        sizes, scale = (c.heads, 1, c.head_size), self.attention.scale
        self.attention: Any = nn.Attention(*sizes, value_size=c.rank, scale=scale, latent=True)

    def attend(self, q: nn.Tensor, k: nn.Tensor, *inputs: Any) -> nn.Tensor:
        mixed: nn.Tensor = self.attention(q, k)
        return mixed


class Model(glm_dsa.Model):
    config_type = Config
    hf_classes = ("Glm5NextForConditionalGeneration",)
    hf_names: ClassVar = {
        **glm_dsa.Model.hf_names,
        **_kda.NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            indexer_compressor_gate__weight="self_attn.indexer.index_kpool_compress_gate",
            indexer_compressor_ape__weight="self_attn.indexer.index_kpool_compress_ape",
            **{
                f"hc_{branch}_{part}__weight": f"hc_{branch}_{part}"
                for branch in ("attn", "ffn")
                for part in ("fn", "base", "scale")
            },
        ),
    }

    def begin(self, c: Any) -> None:
        """It needs no positions."""

    def block(self, c: Any) -> Any:
        if c.kv_heads and not c.shares:
            self._latest = (deepseek32.Indexer(c, None, block=c.block, epsilon=c.index_epsilon),)
        mixer = Attention(c, *self._latest) if c.kv_heads else Delta(c)
        return nn.HyperBlock(c, mixer, nn.feed_forward(c, *c.gates()))

    def mtp(self, c: Any) -> nn.MTP:
        return nn.MTP(self, c, nn.Block(c, DenseAttention(c), nn.feed_forward(c, *c.gates())))

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return super().embed(batch)[:, None].repeat_heads(self.config.streams)

    def finish(self, x: nn.Tensor) -> nn.Tensor:
        return self.logits(nn.mean(x, 1))
