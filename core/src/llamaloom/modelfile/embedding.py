"""The `general.sentence_transformers.*` keys: how an embedding model or reranker takes its texts.

llama.cpp has no keys for these settings, and ignores ours.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..config.validation import describe
from ..errors import InputError, ModelFileError

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
"""llama.cpp's key for the text around a reranker's `{query}` and `{document}`."""
PROMPTS, PROMPT_TEMPLATES = "general.prompts.", "general.prompt_templates."
"""Before a prompt's name, the keys that replace `default_prompt` and `template` for it."""
_PREFIX = "general.sentence_transformers."

TruncationSide = Literal["left", "right"]


class EmbeddingSettings(BaseModel):
    """The sentence-transformers settings for a text and its embedding, under their own names."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    max_seq_length: int | None = Field(default=None, gt=0, lt=1 << 31)
    truncation_side: TruncationSide = "right"
    do_lower_case: bool = False
    default_prompt: str = ""
    """The prompt before each text, or before a pair's query."""
    include_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""
    truncate_dim: int | None = Field(default=None, gt=0, lt=1 << 31)
    template: str | None = None
    """The rendered chat template around each `{text}` that is embedded."""
    strip: bool = False
    """Whether the template, or that of a reranker, trims the texts."""

    @classmethod
    def from_gguf(
        cls, metadata: Mapping[str, Any], *, source: str, prompt_name: str | None = None
    ) -> "EmbeddingSettings":
        keys = {name: _PREFIX + name for name in cls.model_fields}
        if prompt_name is not None:
            _check_prompt_name(prompt_name, metadata, source)
            keys["default_prompt"] = PROMPTS + prompt_name
            keys["template"] = PROMPT_TEMPLATES + prompt_name
        try:
            return cls(**{name: metadata[key] for name, key in keys.items() if key in metadata})
        except ValidationError as error:
            raise ModelFileError(
                f"{source}: {_PREFIX}{describe(error)}. Download or convert the model again."
            ) from None

    def to_gguf(self) -> dict[str, Any]:
        return {_PREFIX + k: value for k, value in self.model_dump(exclude_defaults=True).items()}


def _check_prompt_name(name: str, metadata: Mapping[str, Any], source: str) -> None:
    names = [key.removeprefix(PROMPTS) for key in metadata if key.startswith(PROMPTS)]
    if not names:
        raise InputError(
            f"prompt_name is {name!r:.40}, but {source} has no named prompts. If its checkpoint "
            "has some, remove the file and let llamaloom convert it again. Otherwise write the "
            "prompt into the text."
        )
    if name not in names:
        raise InputError(f"prompt_name is {name!r:.40}. The model has: {', '.join(names)}.")
