"""The formats, as the families' own templates write them."""

import hashlib
import re

from llamaloom.hookspecs import ChatFormat, Message, Notation, Tagged


class Generic(ChatFormat):
    """With no signs, it serves every template that is of no other format."""

    calls = (
        '{ "name": "@name", "arguments": @arguments }',
        '```json\n{ "name": "@name", "arguments": @arguments }\n```',
    )


class Hermes(ChatFormat):
    """Also Qwen 2.5 and 3, and Granite 4."""

    signs = ("<tool_call>", '"arguments"')
    calls = ('<tool_call>\n{ "name": "@name", "arguments": @arguments }\n</tool_call>',)


class QwenCoder(ChatFormat):
    """Also Qwen 3.5."""

    signs = ("<tool_call>", "<function=", "<parameter=")
    calls = ("<tool_call>\n<function=@name>\n@arguments\n</function>\n</tool_call>",)
    arguments = Tagged("<parameter=@key>", "</parameter>", padding="\n")


class Glm(ChatFormat):
    signs = ("<tool_call>", "<arg_key>", "<arg_value>")
    calls = ("<tool_call>@name\n@arguments\n</tool_call>",)
    arguments = Tagged("<arg_key>@key</arg_key>\n<arg_value>", "</arg_value>")


class Llama3(ChatFormat):
    signs = ("<|start_header_id|>ipython", '"parameters"')
    calls = tuple(
        f'{tag}{{ {kind}"name": "@name", "parameters": @arguments }}'
        for tag in ("", "<|python_tag|> ")
        for kind in ("", '"type": "function", ')
    )
    parallel = False


class MistralNemo(ChatFormat):
    signs = ("[TOOL_CALLS]",)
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
    calls = ("<｜tool▁call▁begin｜>@name<｜tool▁sep｜>@arguments<｜tool▁call▁end｜>",)
    before, after = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"


class DeepSeekR1(ChatFormat):
    """Also V3."""

    signs = (*DeepSeekV31.signs, "```json")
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
    signs = ("<|channel|>commentary", "<|channel|>analysis")
    calls = (
        "<|channel|>commentary to=functions.@name <|constrain|> json<|message|>@arguments",
        "<|channel|>commentary to=functions.@name<|message|>@arguments",
        "<|channel|>analysis to=functions.@name <|constrain|> json<|message|>@arguments",
        "to=functions.@name<|channel|>commentary json<|message|>@arguments",
        "to=functions.@name<|channel|>commentary <|constrain|> json<|message|>@arguments",
    )
    parallel = False
    answer_end = "<|end|><|start|>assistant"
    reasoning = ("<|channel|>analysis<|message|>", answer_end)
    answers = (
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


class CommandR(ChatFormat):
    """Command R7B and Command A."""

    signs = ("<|START_ACTION|>", "<|START_RESPONSE|>")
    calls = ('{ "tool_call_id": "@id", "tool_name": "@name", "parameters": @arguments }',)
    before, between, after = "<|START_ACTION|> [", ", ", "] <|END_ACTION|>"
    reasoning = ("<|START_THINKING|>", "<|END_THINKING|>")
    answers, answer_end = ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"


def _nine_characters(name: str) -> str:
    """Mistral's templates take no other id."""
    if re.fullmatch("[A-Za-z0-9]{9}", name):
        return name
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:9]
