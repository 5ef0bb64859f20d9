"""Random models that are cheap on long prompts, with a real vocabulary and a family's template."""

import json
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download

from benchmarks.random_models import write_random_model
from tests.llama_source import template_paths

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"
# fmt: off
_SIZES = {
    "context_length": 131072, "layers": 2, "width": 32, "hidden_width": 32, "heads": 1,
    "kv_heads": 1, "head_size": 32, "epsilon": 1e-5,
}
_ARCHITECTURES = {
    "dense": ("llama", {}),
    "windowed": ("gemma3", {"window": 128, "windowed": 2}),
    "hybrid": ("qwen35", {
        "interval": 2, "rope_size": 16, "rope_sections": [3, 3, 2, 0], "taps": 4,
        "delta_size": 32, "delta_heads": 1, "key_heads": 1, "delta_width": 32,
    }),
}
# fmt: on


def write_model(family, path):
    published = json.loads(Path(hf_hub_download(*TOKENIZER, local_files_only=True)).read_text())
    own = {token["content"] for token in published["added_tokens"]}
    kinds = {word: gguf.TokenType.NORMAL for word in published["model"]["vocab"] if word not in own}
    kinds |= dict.fromkeys(family.control.split(), gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(family.user_defined.split(), gguf.TokenType.USER_DEFINED)
    [template] = (one for one in template_paths() if one.stem == family.template)

    def add_tokenizer(writer, _):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(list(kinds))
        writer.add_token_types(list(kinds.values()))
        writer.add_token_merges(published["model"]["merges"])
        writer.add_add_bos_token("bos" in family.roles)
        for role, token in family.roles.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", list(kinds).index(token))
        writer.add_chat_template(template.read_text())

    architecture, settings = _ARCHITECTURES[family.layers]
    settings = _SIZES | settings | {"vocab_size": len(kinds)}
    write_random_model(path, architecture, settings, "Q8_0", gain=1.2, add_tokenizer=add_tokenizer)
    return path
