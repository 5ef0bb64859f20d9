"""Five families: their templates, their added tokens, and how their models write a reply.

The spellings follow the templates and the publishers' guides, and not our chat formats.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    thought: str
    text: str = ""
    tool: str = ""
    arguments: dict | None = None


@dataclass(frozen=True)
class Family:
    template: str
    layers: str
    """The kind of the real model's layers: dense, hybrid or windowed."""
    write: Callable[[Reply, str], str]
    """From a reply and its prompt to all that the model writes, with its end token."""
    openings: tuple[str, ...]
    """How a prompt may end if it is the model's turn."""
    roles: dict[str, str]
    control: str
    user_defined: str = ""


def _qwen(reply, prompt):
    said = f"{reply.thought}\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    said += reply.text
    if reply.tool:
        pairs = (f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in reply.arguments.items())
        said += "\n\n" if reply.text else ""
        said += f"<tool_call>\n<function={reply.tool}>\n{''.join(pairs)}</function>\n</tool_call>"
    return said + "<|im_end|>"


def _gemma(reply, prompt):
    thinks = "<|think|>" in prompt and not prompt.endswith("<channel|>")
    said = f"<|channel>thought\n{reply.thought}\n<channel|>" if thinks else ""
    said += reply.text
    if not reply.tool:
        return said + "<turn|>"
    pairs = (
        f'{key}:<|"|>{value}<|"|>' if isinstance(value, str) else f"{key}:{value}"
        for key, value in reply.arguments.items()
    )
    return f"{said}<|tool_call>call:{reply.tool}{{{','.join(pairs)}}}<tool_call|><|tool_response>"


def _harmony(reply, _):
    turn = "<|end|><|start|>assistant"
    said = f"<|channel|>analysis<|message|>{reply.thought}{turn}"
    if not reply.tool:
        return f"{said}<|channel|>final<|message|>{reply.text}<|return|>"
    said += f"<|channel|>commentary<|message|>{reply.text}{turn}" if reply.text else ""
    header = f"<|channel|>commentary to=functions.{reply.tool} <|constrain|>json<|message|>"
    return f"{said}{header}{json.dumps(reply.arguments, separators=',:')}<|call|>"


def _ministral(reply, _):
    call = f"[TOOL_CALLS]{reply.tool}[ARGS]{json.dumps(reply.arguments)}" if reply.tool else ""
    return f"[THINK]{reply.thought}[/THINK]{reply.text}{call}</s>"


def _glm(reply, prompt):
    said = f"{reply.thought}</think>" if prompt.endswith("<think>") else ""
    said += reply.text
    if not reply.tool:
        return said + "<|user|>"
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in reply.arguments.items()
    )
    return f"{said}<tool_call>{reply.tool}{''.join(pairs)}</tool_call><|observation|>"


_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FAMILIES = {
    "qwen3.5": Family(
        "Qwen3.5-4B",
        "hybrid",
        _qwen,
        ("assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"),
        {"eos": "<|im_end|>"},
        control="<|im_start|> <|im_end|>",
        user_defined=_TAGS,
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "windowed",
        _gemma,
        ("<|turn>model\n", "<|channel>thought\n<channel|>", "<tool_response|>"),
        {"bos": "<bos>", "eos": "<turn|>"},
        control="<bos> <|turn> <turn|> <|think|> <|tool> <tool|>",
        user_defined="<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> "
        '<tool_response|> <|"|>',
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "windowed",
        _harmony,
        ("<|start|>assistant",),
        {"eos": "<|return|>"},
        control="<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    ),
    "ministral3": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "dense",
        _ministral,
        ("[/INST]", "[/TOOL_RESULTS]"),
        {"bos": "<s>", "eos": "</s>"},
        control="<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK] [ARGS] "
        "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    ),
    "glm": Family(
        "GLM-4.7-Flash",
        "dense",
        _glm,
        ("<|assistant|><think>", "<|assistant|></think>"),
        {"eos": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"},
        control="<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        user_defined=f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
}
