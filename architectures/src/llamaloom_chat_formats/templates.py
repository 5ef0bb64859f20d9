"""Chat templates by the names that llama.cpp and llama-cpp-python give them."""

from collections.abc import Sequence

from llamaloom.hookspecs import NamedTemplate

_Parts = tuple[str, Sequence[str]]
"""A template's source and its stop strings."""


def _roles(*, prompt: str | None = None, stop: str, **turns: str) -> _Parts:
    """A role's turn has `@` for the content. `other` is for the rest, and may name `<role>`."""
    halves = {role: turn.split("@") for role, turn in turns.items()}
    opening = halves.get("assistant", halves["other"])[0].replace("<role>", "assistant")
    prompt = opening if prompt is None else prompt
    return (
        f"{{% set turns = {halves!r} %}}{{% for m in messages %}}"
        "{% set turn = turns[m.role] if m.role in turns else turns.other %}"
        "{{ turn[0].replace('<role>', m.role) + m.content + turn[1] }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}",
        [stop],
    )


def _instructions(system: str, *, restart: bool, space: str = " ") -> _Parts:
    """A system message joins the first instruction, as `@` in `system`."""
    before, after = system.split("@")
    return (
        "{% set told = messages[0].role == 'system' %}"
        "{% for m in (messages[1:] if told else messages) %}{% if m.role == 'assistant' %}"
        f"{{{{ {space!r} + m.content + {(' ' if restart else '')!r} + eos_token }}}}{{% else %}}"
        f"{{{{ bos_token if loop.first or {restart} else '' }}}}[INST]{space}"
        f"{{{{ {before!r} + messages[0].content + {after!r} if told and loop.first else '' }}}}"
        f"{{{{ m.content }}}}{space}[/INST]{{% endif %}}{{% endfor %}}",
        (),
    )


def _alike(start: str, end: str) -> _Parts:
    return _roles(other=f"{start}@{end}", stop=end.strip())


class ChatML(NamedTemplate):
    source, stop = _alike("<|im_start|><role>\n", "<|im_end|>\n")


class Llama3(NamedTemplate):
    source, stop = _alike("<|start_header_id|><role><|end_header_id|>\n\n", "<|eot_id|>")


class Zephyr(NamedTemplate):
    source, stop = _alike("<|<role>|>\n", "</s>\n")


class Phi3(NamedTemplate):
    source, stop = _alike("<|<role>|>\n", "<|end|>\n")


class Phi4(NamedTemplate):
    source, stop = _alike("<|im_start|><role><|im_sep|>", "<|im_end|>")


class Granite(NamedTemplate):
    source, stop = _alike("<|start_of_role|><role><|end_of_role|>", "<|end_of_text|>\n")


class Gemma(NamedTemplate):
    source, stop = _roles(
        other="<start_of_turn>user\n@<end_of_turn>\n",
        assistant="<start_of_turn>model\n@<end_of_turn>\n",
        stop="<end_of_turn>",
    )


class Llama2(NamedTemplate):
    source, stop = _instructions("<<SYS>>\n@\n<</SYS>>\n\n", restart=True)


class Mistral(NamedTemplate):
    source, stop = _instructions("@\n\n", restart=False)


class MistralTekken(NamedTemplate):
    source, stop = _instructions("@\n\n", restart=False, space="")


class MistralV7(NamedTemplate):
    source, stop = _roles(
        system="[SYSTEM_PROMPT] @[/SYSTEM_PROMPT]",
        other="[INST] @[/INST]",
        assistant=" @</s>",
        prompt="",
        stop="</s>",
    )


class MistralV7Tekken(NamedTemplate):
    source, stop = _roles(
        system="[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]",
        other="[INST]@[/INST]",
        assistant="@</s>",
        prompt="",
        stop="</s>",
    )


class DeepSeek3(NamedTemplate):
    source, stop = _roles(
        system="@\n\n",
        other="<｜User｜>@",
        assistant="<｜Assistant｜>@<｜end▁of▁sentence｜>",
        stop="<｜User｜>",
    )


class CommandR(NamedTemplate):
    source, stop = _roles(
        **{
            role: f"<|START_OF_TURN_TOKEN|><|{name}_TOKEN|>@<|END_OF_TURN_TOKEN|>"
            for role, name in (("system", "SYSTEM"), ("other", "USER"), ("assistant", "CHATBOT"))
        },
        stop="<|END_OF_TURN_TOKEN|>",
    )


class OpenChat(NamedTemplate):
    source, stop = _roles(
        system="@<|end_of_turn|>",
        other="GPT4 Correct User: @<|end_of_turn|>",
        assistant="GPT4 Correct Assistant: @<|end_of_turn|>",
        prompt="GPT4 Correct Assistant:",
        stop="<|end_of_turn|>",
    )


class Vicuna(NamedTemplate):
    source, stop = _roles(
        system="@\n\n",
        other="USER: @\n",
        assistant="ASSISTANT: @</s>\n",
        prompt="ASSISTANT:",
        stop="\nUSER:",
    )


class Alpaca(NamedTemplate):
    source, stop = _roles(
        system="@\n\n",
        other="### Instruction:\n@\n\n",
        assistant="### Response:\n@\n\n",
        stop="\n\n### Instruction:",
    )
