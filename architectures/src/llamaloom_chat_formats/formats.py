"""The formats that have a name. Any other is derived from the template.

They hold what no template tells: other ways in which models write a call, and the calls of models
whose templates write none.
"""

import hashlib
import re
from typing import ClassVar

from llamaloom.hookspecs import ChatFormat, Keywords, Message, Notation, Tagged


def _spaced(pattern: str) -> str:
    return re.sub(r"\|>(?=\w)", "|> ", pattern)


def _calls_in_content(before: str, call: str, after: str) -> str:
    """A prelude that appends calls to their message's content. In `call`, `f` is the function."""
    return (
        "{% set joined = namespace(messages=[]) %}{% for m in messages %}{% if m.tool_calls %}"
        "{% set text %}{{ m.content or '' }}"
        + before
        + "{% for f in m.tool_calls|map(attribute='function') %}"
        + call
        + "{{ '' if loop.last else ', ' }}{% endfor %}"
        + after
        + "{% endset %}{% set m = dict(m, content=text) %}{% endif %}"
        "{% set joined.messages = joined.messages + [m] %}{% endfor %}"
        "{% set messages = joined.messages %}"
    )


class Generic(ChatFormat):
    """With no signs, it serves every template that writes no calls of its own."""

    tentative = True
    calls = (
        '{ "name": "@name", "arguments": @arguments }',
        '```json\n{ "name": "@name", "arguments": @arguments }\n```',
    )


class Hermes(ChatFormat):
    """Also Qwen 2.5 and 3, and Granite 4."""

    signs = ("<tool_call>", '"arguments"')
    tentative = True
    calls = ('<tool_call>\n{ "name": "@name", "arguments": @arguments }\n</tool_call>',)


class QwenCoder(ChatFormat):
    """Also Qwen 3.5."""

    signs = ("<tool_call>", "<function=", "<parameter=")
    tentative = True
    calls = ("<tool_call>\n<function=@name>\n@arguments\n</function>\n</tool_call>",)
    arguments = Tagged("<parameter=@key>", "</parameter>", padding="\n")


class Glm(ChatFormat):
    signs = ("<tool_call>", "<arg_key>", "<arg_value>")
    tentative = True
    calls = ("<tool_call>@name\n@arguments\n</tool_call>",)
    arguments = Tagged("<arg_key>@key</arg_key>\n<arg_value>", "</arg_value>")


class Llama3(ChatFormat):
    signs = ("<|start_header_id|>ipython", '"parameters"')
    tentative = True
    calls = tuple(
        f'{tag}{{ {kind}"name": "@name", "parameters": @arguments }}'
        for tag in ("", "<|python_tag|> ")
        for kind in ("", '"type": "function", ')
    )
    parallel = False


class MistralNemo(ChatFormat):
    signs = ("[TOOL_CALLS]",)
    tentative = True
    calls = (
        '{ "name": "@name", "arguments": @arguments, "id": "@id" }',
        '{ "name": "@name", "arguments": @arguments }',
    )
    before, between, after = "[TOOL_CALLS] [", ", ", "]"

    @classmethod
    def adapt(cls, message: Message) -> Message:
        for call in message.get("tool_calls", ()):
            call["id"] = _nine_characters(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = _nine_characters(message["tool_call_id"])
        return message


class Mistral(ChatFormat):
    signs = ("[TOOL_CALLS]", "[ARGS]")
    calls = ("[TOOL_CALLS]@name[ARGS]@arguments", "[TOOL_CALLS]@name[CALL_ID]@id[ARGS]@arguments")
    between = ""
    reasoning = ("[THINK]", "[/THINK]")

    @classmethod
    def adapt(cls, message: Message) -> Message:
        if message["role"] == "assistant" and message.get("reasoning_content"):
            # The template refuses a reply that was cut off while it reasoned.
            message["content"] = message["content"] or ("" if "tool_calls" in message else " ")
        return MistralNemo.adapt(message)


class DeepSeekV31(ChatFormat):
    signs = ("<｜tool▁calls▁begin｜>",)
    tentative = True
    calls = ("<｜tool▁call▁begin｜>@name<｜tool▁sep｜>@arguments<｜tool▁call▁end｜>",)
    before, after = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"


class DeepSeekR1(ChatFormat):
    """Also V3."""

    signs = (*DeepSeekV31.signs, "```json")
    tentative = True
    calls = (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>@name\n```json\n@arguments\n```<｜tool▁call▁end｜>",
    )
    before, after = DeepSeekV31.before, DeepSeekV31.after


class Gemma4(ChatFormat):
    signs = ("<|tool_call>call:",)
    calls = ("<|tool_call>call:@name@arguments<tool_call|>",)
    arguments = Notation('<|"|>')
    between = ""
    reasoning = ("<|channel>thought", "<channel|>")


class Harmony(ChatFormat):
    signs: ClassVar[tuple[str, ...]] = ("<|channel|>commentary", "<|channel|>analysis")
    # The recipient makes a message a call, whatever its channel and its type.
    calls = tuple(
        f"{header.format(channel)}{kind}<|message|>@arguments"
        for header in ("<|channel|>{} to=functions.@name", "to=functions.@name<|channel|>{}")
        for channel in ("commentary", "analysis")
        for kind in (" <|constrain|> json", " ", " json", " code")
    )
    parallel = False
    answer_end = "<|end|><|start|>assistant"
    reasoning = ("<|channel|>analysis<|message|>", answer_end)
    answers: ClassVar[tuple[str, ...]] = (
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|> json<|message|>",
        "<|channel|>commentary<|message|>",
    )

    @classmethod
    def adapt(cls, message: Message) -> Message:
        if thinking := message.pop("reasoning_content", None):
            message["thinking"] = thinking
            if "tool_calls" in message and isinstance(said := message["content"], str) and said:
                # The template has one place for what comes before a call.
                message |= {"thinking": f"{thinking}\n\n{said}", "content": ""}
        return message


class LlmJp(Harmony):
    """Its tokenizer puts a space after each control token, and it may make several calls."""

    signs = (*Harmony.signs, "llm-jp-harmony")
    calls = tuple(map(_spaced, Harmony.calls))
    answers = tuple(map(_spaced, Harmony.answers))
    answer_end = _spaced(Harmony.answer_end)
    between = f"{answer_end} "
    reasoning = (_spaced(Harmony.reasoning[0]), answer_end)
    parallel = True


class KimiK2(ChatFormat):
    """Its published template writes a call's id alone, which therefore has to hold the name."""

    signs = ("<|tool_call_argument_begin|>",)
    tentative = True
    call_id = "functions.@name:@index"
    calls = (
        f"<|tool_call_begin|> {call_id} <|tool_call_argument_begin|>@arguments<|tool_call_end|>",
    )
    before, after = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"


class Lfm2(ChatFormat):
    signs = ("List of tools: ",)
    tentative = True
    calls = ("@name(@arguments)",)
    arguments = Keywords()
    before, between, after = "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"
    prelude = _calls_in_content(
        before,
        "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}="
        "{{ value if value is boolean or value is none else value|tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        after,
    )


class Granite3(ChatFormat):
    signs = ("<|tool_call|> followed by a JSON list",)
    tentative = True
    calls = ('{ "name": "@name", "arguments": @arguments }',)
    before, between, after = "<|tool_call|> [", ", ", "]"
    prelude = _calls_in_content("<|tool_call|>[", "{{ f|tojson }}", after)


class FireFunction(ChatFormat):
    """Its template takes the tools and the date in variables of its own."""

    signs = ("functools[",)
    tentative = True
    calls = Granite3.calls
    before, between, after = "functools[", ", ", "]"
    prelude = (
        "{% set functions = functions or (tools or [])|tojson(indent=2) %}"
        "{% set datetime = datetime or strftime_now('%b %d %Y') %}"
    )


class CommandR(ChatFormat):
    """Command R7B and Command A."""

    signs = ("<|START_ACTION|>", "<|START_RESPONSE|>")
    tentative = True
    calls = ('{ "tool_call_id": "@id", "tool_name": "@name", "parameters": @arguments }',)
    before, between, after = "<|START_ACTION|> [", ", ", "] <|END_ACTION|>"
    reasoning = ("<|START_THINKING|>", "<|END_THINKING|>")
    answers, answer_end = ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"


def _nine_characters(name: str) -> str:
    """Mistral's templates take no other id."""
    if re.fullmatch("[A-Za-z0-9]{9}", name):
        return name
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:9]
