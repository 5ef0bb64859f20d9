"""T5's encoder alone, for embeddings."""

from typing import ClassVar

from llamaloom import nn

from . import t5


class Config(t5.Config):
    hf_defaults: ClassVar = {**t5.Config.hf_defaults, "is_causal": False}

    causal: bool = nn.key("attention.causal", hf="is_causal", default=False)


class Model(nn.Model):
    config_type = Config
    hf_classes = ("T5EncoderModel", "MT5EncoderModel")
    hf_names: ClassVar = t5.Model.hf_names
    spare = ("output.",)

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.enc = t5.Stack(c, c.layers, sees=None)

    def __call__(self, batch: nn.Inputs) -> nn.Encoding:
        return nn.Encoding(self.enc(self.token_embd(batch.tokens)))

    def usual_hf_name(self, stored: str) -> str | None:
        return "shared.weight" if stored == "encoder.embed_tokens.weight" else stored
