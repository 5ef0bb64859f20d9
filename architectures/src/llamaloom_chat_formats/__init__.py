"""Each family's named chat templates, and how it writes its reasoning and its tool calls."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2

_CLASSES = {
    "command-r": "CommandR",
    "deepseek-r1": "DeepSeekR1",
    "deepseek-v3.1": "DeepSeekV31",
    "firefunction": "FireFunction",
    "gemma4": "Gemma4",
    "generic": "Generic",
    "glm": "Glm",
    "gpt-oss": "Harmony",
    "granite3": "Granite3",
    "hermes": "Hermes",
    "kimi-k2": "KimiK2",
    "lfm2": "Lfm2",
    "llama3": "Llama3",
    "llm-jp": "LlmJp",
    "mistral": "Mistral",
    "mistral-nemo": "MistralNemo",
    "qwen3-coder": "QwenCoder",
}
_TEMPLATES = {
    "chatml chatml-function-calling qwen": "ChatML",
    "llama-3 llama3": "Llama3",
    "zephyr": "Zephyr",
    "phi3": "Phi3",
    "phi4": "Phi4",
    "granite": "Granite",
    "gemma": "Gemma",
    "llama-2 llama2 llama2-sys": "Llama2",
    "mistral mistral-instruct mistral-v1 mistral-v3": "Mistral",
    "mistral-v3-tekken": "MistralTekken",
    "mistral-v7": "MistralV7",
    "mistral-v7-tekken": "MistralV7Tekken",
    "deepseek3": "DeepSeek3",
    "command-r": "CommandR",
    "openchat": "OpenChat",
    "vicuna": "Vicuna",
    "alpaca": "Alpaca",
}


@hookimpl
def llamaloom_chat_formats() -> Iterator[Spec]:
    for name, target in _CLASSES.items():
        yield Spec(name, f"{__name__}.formats:{target}")


@hookimpl
def llamaloom_chat_templates() -> Iterator[Spec]:
    for names, target in _TEMPLATES.items():
        for name in names.split():
            yield Spec(name, f"{__name__}.templates:{target}")
