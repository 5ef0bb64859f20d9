"""Chat templates by the names that llama-cpp-python gives them."""

from collections.abc import Mapping

from ..errors import UnsupportedError


def _turns(start: str, end: str, *, role: str = "m.role", assistant: str = "assistant") -> str:
    """Each message between two marks, of which the first has its role in place of `@`."""
    before, after = start.split("@")
    return (
        f"{{% for m in messages %}}{{{{ {before!r} + {role} + {after!r} + m.content + {end!r} }}}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {start.replace('@', assistant)!r} }}}}"
        "{% endif %}"
    )


def _instructions(system: str, *, restart: bool) -> str:
    """A system message joins the first instruction, as `@` in `system`."""
    before, after = system.split("@")
    return (
        "{% set told = messages[0].role == 'system' %}"
        "{% for m in (messages[1:] if told else messages) %}{% if m.role == 'assistant' %}"
        f"{{{{ ' ' + m.content + {' ' * restart!r} + eos_token }}}}{{% else %}}"
        f"{{{{ bos_token if loop.first or {restart} else '' }}}}[INST] "
        f"{{{{ {before!r} + messages[0].content + {after!r} if told and loop.first else '' }}}}"
        "{{ m.content }} [/INST]{% endif %}{% endfor %}"
    )


_FORMATS = {
    "chatml": _turns("<|im_start|>@\n", "<|im_end|>\n"),
    "llama-3": _turns("<|start_header_id|>@<|end_header_id|>\n\n", "<|eot_id|>"),
    "gemma": _turns(
        "<start_of_turn>@\n",
        "<end_of_turn>\n",
        role="('model' if m.role == 'assistant' else 'user')",
        assistant="model",
    ),
    "zephyr": _turns("<|@|>\n", "</s>\n"),
    "llama-2": _instructions("<<SYS>>\n@\n<</SYS>>\n\n", restart=True),
    "mistral-instruct": _instructions("@\n\n", restart=False),
}


def named_template(name: str, metadata: Mapping[str, object]) -> str:
    """`chat_template.NAME` is one of the model's own."""
    own = metadata.get(f"tokenizer.{name}".removesuffix(".default"))
    if str(name).startswith("chat_template.") and isinstance(own, str):
        return own
    if not isinstance(name, str) or name not in _FORMATS:
        raise UnsupportedError(
            f"chat_format={name!r:.40}: not supported yet. Leave it out for the model's own "
            f"template, or use one of {', '.join(_FORMATS)}."
        )
    return _FORMATS[name]
