"""EAGLE-3: a draft head of one Llama block, which reads three depths of its target model."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import InputError


class Config(nn.DecoderConfig):
    taps: list[int] = nn.key("target_layers", hf="eagle_aux_hidden_state_layer_ids", default=[])
    """The target's layers whose inputs it reads. By default a low, a middle and a high one."""
    target_width: int = nn.key("target_hidden_size", hf="target_hidden_size", gt=0, le=1 << 24)
    outputs: int = nn.key("draft_vocab_size", hf="draft_vocab_size", gt=0, exclude=True)
    normed_residual: bool = nn.key("norm_before_residual", hf="norm_before_residual", default=False)
    normed_taps: bool = nn.key("norm_before_fc", hf="norm_before_fc", default=False)

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return {"draft_vocab_size": shapes.get("output.weight", (1,))[0]}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        own = {**hf_config, **hf_config.get("transformer_layer_config", {})}
        own, target = (own.get("eagle_config") or {}) | own, own.get("target_config", {})
        usual = {"target_width": target.get("hidden_size", own["hidden_size"])}
        usual |= {"taps": _usual_taps(target["num_hidden_layers"])} if target else {}
        return {"outputs": own["vocab_size"]} | usual | super().hf_settings(own)


def _usual_taps(layers: int) -> list[int]:
    return [2, layers // 2, layers - 3]


class Block(nn.Module):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        self.attn_norm, self.attn_norm_2 = c.norm(), c.norm()
        self.mixer = nn.SelfAttention(c.model_copy(update={"width": 2 * c.width}), rope)
        self.mixer.attn_output = nn.Linear(c.heads * c.value_size, c.width)
        self.ffn_norm, self.mlp, self._normed = c.norm(), nn.GatedMLP(c), c.normed_residual

    def __call__(self, hidden: nn.Tensor, embedded: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        normed = self.attn_norm_2(hidden)
        mixed = self.mixer(nn.join(self.attn_norm(embedded), normed), positions)
        x = (normed if self._normed else hidden) + mixed
        return x + self.mlp(self.ffn_norm(x))


class Model(nn.DraftModel, nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = (
        *("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"),
        *("Eagle3Speculator", "Eagle3DraftModel"),
    )
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "fc": "fc",
        "enc.output_norm": "input_norm",
        **nn.by_layer("model.layers.{}.", attn_norm_2="hidden_norm"),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd.optional = True  # Without them it uses the target's.
        self.output = nn.Linear(c.width, c.outputs)
        self.output.optional = True
        self.enc, self.fc = nn.Module(), nn.Linear(3 * c.target_width, c.width)
        vars(self.enc)["output_norm"] = c.norm(3 * c.target_width) if c.normed_taps else None
        self.spare = ("d2t",)

    @classmethod
    def hf_claims(cls, hf_config: Mapping[str, Any]) -> bool:
        """The authors' own checkpoints call themselves Llamas."""
        llama = hf_config["architectures"] == ["LlamaForCausalLM"]
        return super().hf_claims(hf_config) or (llama and "draft_vocab_size" in hf_config)

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs)

    def attach(self, target: nn.Decoder) -> None:
        c, stack = self.config, [target.token_embd, *target.blk[:-1], target.output_norm]
        taps = c.taps or _usual_taps(len(target.blk))
        if (c.target_width, c.vocab_size) != (target.config.width, target.config.vocab_size):
            raise InputError(f"It is for a width of {c.target_width} and {c.vocab_size:,} tokens.")
        if len(taps) != 3 or not 0 <= min(taps) <= max(taps) < len(stack):
            raise InputError(f"It reads the layers {taps}, and the model has {len(target.blk)}.")
        self._taps = tuple(stack[layer] for layer in taps)
        self._ends = self.token_embd or target.token_embd, self.output or target.output

    def read(self, results: Mapping[Any, Any]) -> nn.Tensor:
        x = functools.reduce(nn.join, (results[module] for module in self._taps))
        return self.fc(norm(x) if (norm := vars(self.enc)["output_norm"]) else x)

    def draft(self, batch: nn.Inputs, hidden: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        embedding, output = self._ends
        for block in self.blk:
            hidden = block(hidden, embedding(batch.tokens), batch.positions)
        return output(self.output_norm(hidden)), hidden

    def usual_hf_name(self, stored: str) -> str | None:
        name = stored.replace("midlayer.", "layers.0.")
        return None if name in ("d2t", "t2d") else super().usual_hf_name(name)
