"""Messages in any order, under every template that llama.cpp has."""

import functools
import random
import re
from types import SimpleNamespace

import pytest

from llamaloom.chat import Chat
from llamaloom.config.chat import ChatOptions
from llamaloom.plugins import installed_plugins
from tests.llama_source import template_paths
from tests.tokenizers_.helpers import small_bpe

SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOLS = [{"name": "look", "description": "Looks.", "parameters": SCHEMA}]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
NO_CHATS = re.compile("tts|ASR|translategemma")
"""These show one message, or want fields of their own."""
ROUNDS = 6
MINISTRAL, THINKS = "mistralai-Ministral-3-14B-Reasoning-2512", "<|im_start|>assistant\n<think>\n"
LATE = [("au", late) for late in ("aus", "asu", "auu", "aau", "adsu", "aur")]
LATE += [("ct", late) for late in ("cts", "cst", "ctd")]
"""An ordinary way for a chat to go on, and one with a misplaced message."""


@functools.cache
def chat_of(source):
    tokenizer = small_bpe(control=["<s>", "</s>"], bos_token_id=257, eos_token_id=258)
    file = SimpleNamespace(metadata={"tokenizer.chat_template": source}, path="model.gguf")
    return Chat(tokenizer, file, installed_plugins())


def messages_of(shape):
    """Beside `ROLES`: c is a call and p two, t the result of the oldest open call, r of none."""
    messages, unanswered = [], []
    for number, letter in enumerate(shape):
        text = f"«{number}»"
        if letter in "cp":
            ids = [f"call_{number}_{n}" for n in range(1 + (letter == "p"))]
            calls = [{"id": one, "name": "look", "arguments": {"x": f"v{number}v"}} for one in ids]
            messages.append({"role": "assistant", "tool_calls": calls, "reasoning_content": "Hm."})
            unanswered += ids
        elif letter in "tr":
            call = unanswered.pop(0) if letter == "t" and unanswered else f"lost_{number}"
            messages.append({"role": "tool", "tool_call_id": call, "content": text})
        else:
            content = [{"type": "text", "text": text}] if number % 3 == 2 else text
            messages.append({"role": ROLES[letter], "content": content})
    return messages


def prompt_of(source, shape, **options):
    options = {"add_generation_prompt": True} | options
    return chat_of(source).prepare(messages_of(shape), ChatOptions(**options)).render()


@pytest.fixture(scope="module")
def sources():
    return {path.stem: path.read_text("utf-8") for path in template_paths()}


def shared_length(one, other):
    differences = (
        at for at, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1
    )
    return next(differences, min(len(one), len(other)))


def chats(sources):
    return {name: source for name, source in sources.items() if not NO_CHATS.search(name)}


def test_no_message_is_dropped_or_refused_for_its_place(sources):
    numbers, faults = random.Random(0), []
    for name, source in chats(sources).items():
        for _ in range(ROUNDS):
            shape = "".join(numbers.choices("sduuuaacpttr", k=numbers.randint(1, 9)))
            tools = numbers.choice([None, TOOLS, TOOLS])
            try:
                prompt = prompt_of(source, shape, tools=tools)
            except Exception as error:
                faults.append((name, shape, bool(tools), repr(error)[-150:]))
                continue
            texts = [f"v{n}v" if letter in "cp" else f"«{n}»" for n, letter in enumerate(shape)]
            if lost := [text for text in texts if text not in prompt]:
                faults.append((name, shape, bool(tools), lost))
    assert not faults, "\n".join(map(str, faults))


def test_a_late_message_leaves_the_earlier_prompt_as_an_ordinary_turn_does(sources):
    """Templates may rewrite earlier turns by themselves, such as to drop their reasoning."""
    numbers, faults = random.Random(1), []
    for name, source in chats(sources).items():
        for _ in range(ROUNDS // 2):
            start = "".join(
                numbers.choices(["s", "u", "a", "ct", "ptt", "r"], k=numbers.randint(0, 3))
            )
            start += numbers.choice(["u", "us", "uct", "ucts"])
            usual, late = numbers.choice(LATE)
            earlier, *later = (
                prompt_of(source, start + more, tools=TOOLS) for more in ("", usual, late)
            )
            kept_usually, kept = (shared_length(earlier, one) for one in later)
            if kept < kept_usually:
                faults.append(
                    (name, start, late, earlier[kept : kept + 40], later[1][kept : kept + 40])
                )
    assert not faults, "\n".join(map(str, faults))


def test_a_template_that_takes_any_order_gets_the_messages_as_they_are(sources):
    roles = [ROLES[letter] for letter in "ssausuuaasu"]
    messages = [{"role": role, "content": role} for role in roles]
    prompt = chat_of(sources["Qwen-Qwen2.5-7B-Instruct"]).prepare(messages, ChatOptions()).render()
    turns = "".join(f"<|im_start|>{role}\n{role}<|im_end|>\n" for role in roles)
    assert prompt == turns + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "shape", "ending"),
    [
        ("Qwen3.5-4B", "sus", "user\n«1»\n\nSystem message: «2»<|im_end|>\n" + THINKS),
        (
            "Qwen3.5-4B",
            "ucts",
            "«2»\n\nSystem message: «3»\n</tool_response><|im_end|>\n" + THINKS,
        ),
        (MINISTRAL, "dduu", "«0»\n\n«1»[/SYSTEM_PROMPT][INST]«2»\n\n«3»[/INST]"),
        (MINISTRAL, "uctu", "«2»[/TOOL_RESULTS] </s>[INST]«3»[/INST]"),
        (MINISTRAL, "au", "[INST][/INST]«0»</s>[INST]«1»[/INST]"),
        (MINISTRAL, "ru", "[INST]The result of the call: «0»\n\n«1»[/INST]"),
        (
            "openai-gpt-oss-120b",
            "uadu",
            "user<|message|>System message: «2»<|end|><|start|>user<|message|>«3»<|end|>"
            "<|start|>assistant",
        ),
    ],
)
def test_where_a_misplaced_message_goes(sources, name, shape, ending):
    assert prompt_of(sources[name], shape).endswith(ending)


def test_a_last_call_without_a_result_is_shown(sources):
    assert "v1v" in prompt_of(sources["NVIDIA-Nemotron-Nano-v2"], "uc", tools=TOOLS)


def test_a_joined_last_message_is_continued(sources):
    prompt = prompt_of(sources[MINISTRAL], "uaa", add_generation_prompt=None)
    assert prompt.endswith("[/INST]«1»\n\n«2»")
