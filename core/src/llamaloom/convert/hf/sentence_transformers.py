"""Reads how sentence-transformers prepares the texts of an embedding model or a reranker."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...config.validation import describe
from ...errors import ConversionError
from ...modelfile.embedding import PROMPT_TEMPLATES, PROMPTS, RERANK_TEMPLATE, EmbeddingSettings
from .chat_templates import template_keys
from .files import interpreting, read_json
from .pooling import RANK, includes_prompt

_CLUSTERS = "tokenizer.ggml.normalizer.grapheme_clusters"
# White space and capitals show whether a template changes its texts.
_PROBES = {"query": " Why?\n", "document": "\nIt Is So. ", "user": " Some Text.\n"}


def embedding_metadata(folder: Path, config: Any) -> dict[str, Any]:
    """The keys of `EmbeddingSettings`, and a reranker's template. A language model has none."""
    if config.pooling is None and getattr(config, "causal", True):
        return {}
    tokenizer = read_json(folder / "tokenizer_config.json")
    module = _transformer_settings(folder)
    model = read_json(folder / "config_sentence_transformers.json")
    with interpreting(folder):
        prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
        tokenizer |= module.get("processor_kwargs") or module.get("tokenizer_args") or {}
        processing = module.get("processing_kwargs") or {}
        length = (processing.get("text") or {}).get("max_length") or module.get("max_seq_length")
        usual = min(tokenizer.get("model_max_length") or math.inf, config.context_length)
        fields: dict[str, Any] = {
            "max_seq_length": int(length or usual),
            "truncation_side": tokenizer.get("truncation_side") or "right",
            "do_lower_case": bool(module.get("do_lower_case")),
            "include_prompt": includes_prompt(folder),
            "truncate_dim": model.get("truncate_dim"),
        }
        # sentence-transformers normalizes text as Hugging Face does, and not as SentencePiece.
        unigram = "unk_id" in read_json(folder / "tokenizer.json").get("model", {})
        keys: dict[str, Any] = {_CLUSTERS: True} if unigram else {}
        if config.pooling != RANK:
            fields |= _prompt_fields(folder, module, prompt)
            keys |= _named_prompts(folder, module, model.get("prompts") or {})
        elif "message" in module.get("modality_config", ()):
            places = {"query": "{query}", "document": "{document}"}
            keys[RERANK_TEMPLATE], fields["strip"] = _flatten(folder, module, prompt, places)
        else:
            fields["default_prompt"] = prompt
    try:
        return keys | EmbeddingSettings(**fields).to_gguf()
    except ValidationError as error:
        raise ConversionError(
            f"The settings of sentence-transformers in {folder} are invalid: {describe(error)}. "
            "Correct them."
        ) from None


def _prompt_fields(folder: Path, module: Mapping[str, Any], prompt: str) -> dict[str, Any]:
    """The settings that put a prompt before a text to embed, or the chat template around both."""
    if "message" in module.get("modality_config", ()):
        template, strip = _flatten(folder, module, prompt, {"user": "{text}"})
        # A multimodal processor, unlike a tokenizer, adds special tokens to such a bare text.
        bare = template == prompt + "{text}" and not strip
        if not (bare and "image" in module["modality_config"]):
            return {"template": template, "strip": strip}
    return {"default_prompt": prompt}


def _named_prompts(
    folder: Path, module: Mapping[str, Any], prompts: Mapping[str, str | None]
) -> dict[str, str]:
    """In sentence-transformers every model has "query" and "document", which may be empty."""
    keys = {}
    for name, prompt in {"query": "", "document": "", **prompts}.items():
        with contextlib.suppress(ConversionError):  # The model still runs with its other prompts.
            if template := _prompt_fields(folder, module, prompt or "").get("template"):
                keys[PROMPT_TEMPLATES + name] = template
            keys[PROMPTS + name] = prompt or ""
    return keys


def _transformer_settings(folder: Path) -> dict[str, Any]:
    """The settings of the first module. Old releases named their file for the model's family."""
    usual = read_json(folder / "sentence_bert_config.json")
    older = sorted(folder.glob("sentence_*_config.json"))
    return usual or (read_json(older[0]) if older else {})


def _flatten(
    folder: Path, module: Mapping[str, Any], prompt: str, places: Mapping[str, str]
) -> tuple[str, bool]:
    """The chat template as a plain text with a place for each role, and whether it trims texts."""
    template = _render(folder, module, prompt, places)
    probed = _render(folder, module, prompt, {role: _PROBES[role] for role in places})
    for strip in False, True:
        filled = template
        for role, place in places.items():
            filled = filled.replace(place, _PROBES[role].strip() if strip else _PROBES[role])
        if filled == probed and all(place in template for place in places.values()):
            return template, strip
    raise ConversionError(
        f"The chat template in {folder} leaves out or rewrites the texts of the roles "
        f"{' and '.join(places)}, which is not supported. Use another model."
    )


def _render(folder: Path, module: Mapping[str, Any], prompt: str, texts: Mapping[str, str]) -> str:
    """The prompt that sentence-transformers makes of a message for each role."""
    from ...templating.limits import metered
    from ...templating.sandbox import compile_template

    tokenizer = read_json(folder / "tokenizer_config.json")
    given = dict((module.get("processing_kwargs") or {}).get("chat_template") or {})
    structured = module["modality_config"]["message"].get("format") == "structured"
    given["messages"] = [
        {"role": role, "content": [{"type": "text", "text": text}] if structured else text}
        for role, text in {"system": prompt, **texts}.items()
        if text
    ]
    for name in "bos_token", "eos_token", "sep_token", "pad_token":
        if token := tokenizer.get(name):
            given[name] = token["content"] if isinstance(token, dict) else token
    templates = template_keys(folder, tokenizer)
    chosen = given.pop("chat_template", None) or "default"
    key = "tokenizer.chat_template" + ("" if chosen == "default" else f".{chosen}")
    try:
        with metered(given):
            return compile_template(templates[key]).render(given)
    except Exception as error:
        cause = "it is missing" if key not in templates else error
        raise ConversionError(
            f"The chat template in {folder}, which sentence-transformers puts texts into, cannot "
            f"be rendered: {cause}. Check that all the files are of one model."
        ) from error
