"""How each family of models writes its reasoning and its tool calls."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 1

_CLASSES = {
    "command-r": "CommandR",
    "deepseek-r1": "DeepSeekR1",
    "deepseek-v3.1": "DeepSeekV31",
    "gemma4": "Gemma4",
    "generic": "Generic",
    "glm": "Glm",
    "gpt-oss": "Harmony",
    "hermes": "Hermes",
    "llama3": "Llama3",
    "mistral": "Mistral",
    "mistral-nemo": "MistralNemo",
    "qwen3-coder": "QwenCoder",
}


@hookimpl
def llamaloom_chat_formats() -> Iterator[Spec]:
    for name, target in _CLASSES.items():
        yield Spec(name, f"{__name__}.formats:{target}")
