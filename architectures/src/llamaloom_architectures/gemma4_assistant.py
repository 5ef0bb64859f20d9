"""Gemma 4's draft head: a few small blocks that attend to their target model's KV cache."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from llamaloom import nn
from llamaloom.errors import InputError

from . import gemma4

_Caches = Mapping[int, nn.Attention]
"""The target's last attention layer of each kind, by its sliding window."""


class Config(gemma4.Config):
    harmless_keys = ("attention.sliding_window",)  # `attach` compares it with the target's.

    draft_layers: int = Field(0, exclude=True)
    blocks: int = nn.key("nextn_predict_layers", hf="num_hidden_layers", default=0)
    target_width: int = nn.key("embedding_length_out", hf="backbone_hidden_size", gt=0, le=1 << 24)


class Attention(nn.Module):
    flat = True

    def __init__(self, c: Config, rope: nn.Rope) -> None:
        self.heads, self.window, self._rope = c.heads, c.own_window, (rope,)
        self.size = size = c.window_head_size if c.own_window else c.head_size
        self.attn_q, self.attn_q_norm = nn.Linear(c.width, c.heads * size), c.norm(size)
        self.attn_output = nn.Linear(c.heads * size, c.width)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor, caches: _Caches) -> nn.Tensor:
        [rope], cache = self._rope, caches[self.window]
        times = cache.heads // self.heads  # The target's layer may take more queries.
        q = self.attn_q_norm(self.attn_q(x).split_heads(self.size)).repeat_heads(times)
        mixed = cache.attend(rope(q, positions), None).split_heads(self.size)
        return self.attn_output(mixed[:, ::times].join_heads())


class Projections(nn.Module):
    def __init__(self, c: Config) -> None:
        self.pre_projection = nn.Linear(2 * c.target_width, c.width)
        self.post_projection = nn.Linear(c.width, c.target_width)


class Model(nn.DraftModel, gemma4.Model):
    config_type = Config
    hf_classes = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
    hf_names: ClassVar = {
        **gemma4.Model.hf_names,
        **{f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")},
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        # Those would narrow the output to some clusters of tokens. All of it is computed.
        self.nextn, self.spare = Projections(c), ("masked_embd_",)

    def block(self, c: Any) -> gemma4.Block:
        mixer: Any = Attention(c, self.window_rope if c.own_window else self.rope_freqs)
        return gemma4.Block(c, mixer)

    def attach(self, target: nn.Decoder) -> None:
        c, caches = self.config, {one.window: one for one in target.layers_of(nn.Attention)}
        if not isinstance(target, gemma4.Model) or target.config.width != c.target_width:
            raise InputError(f"It is for a Gemma 4 with a width of {c.target_width}.")
        for own in self.layers_of(Attention):
            cache = caches.get(own.window)
            if not cache or cache.head_size != own.size or cache.heads % own.heads:
                raise InputError("Its attention heads or its sliding window differ.")
        self._target = target, caches

    def read(self, results: Mapping[nn.Module, nn.Tensor]) -> nn.Tensor:
        return results[self._target[0].output_norm]

    def draft(self, batch: nn.Inputs, hidden: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        target, caches = self._target
        embedded = target.token_embd(batch.tokens) * math.sqrt(self.config.target_width)
        x = self.nextn.pre_projection(nn.join(embedded, hidden))
        for block in self.blk:
            x = block(x, batch.positions, None, caches)
        x = self.output_norm(x)
        return self.output(x), self.nextn.post_projection(x)

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith("masked_embedding.") else super().usual_hf_name(stored)
