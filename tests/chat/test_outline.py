"""An outline finds the messages in the prompts of published templates."""

from types import SimpleNamespace

import pytest

from llamaloom.chat import Chat
from llamaloom.config.chat import ChatOptions
from llamaloom.plugins import installed_plugins
from tests.llama_source import template_paths
from tests.memory.agent import TOOLS
from tests.tokenizers_.helpers import decode, small_bpe

CALL = {"id": "a" * 9, "function": {"name": "read", "arguments": {"path": "QUESTION"}}}
MESSAGES = [
    {"role": "system", "content": "RULES: " + "é " * 40},
    {"role": "user", "content": "\n QUESTION one"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": 'OUTCOME "a"\nb'},
    {"role": "assistant", "content": "ANSWER"},
    {"role": "user", "content": "QUESTION two"},
]


@pytest.mark.filterwarnings("ignore")
def test_messages_are_found_where_their_words_are():
    tokenizer, checked = small_bpe(control=["<s>", "</s>"], bos_token_id=257, eos_token_id=258), 0
    others = [{"name": f"tool{n}", "description": "Another."} for n in range(3)]
    for path in template_paths():
        source = path.read_text("utf-8")
        if "tool_calls" not in source or "tts" in path.stem:
            continue
        file = SimpleNamespace(metadata={"tokenizer.chat_template": source}, path=path.name)
        chat = Chat(tokenizer, file, installed_plugins())
        turn = chat.prepare(MESSAGES, ChatOptions(tools=TOOLS + others))
        outline, checked = turn.outline(turn.tokens), checked + 1

        def place(word, tokens=turn.tokens):
            pieces = [decode(tokenizer, [token])[:1] or b"?" for token in tokens]
            return b"".join(pieces).index(word)

        first, last = place(b"QUESTION one"), place(b"QUESTION two")
        assert outline.branch_points() == {first, last + 11}, path.stem
        assert outline.describe(first) == "in message 1 (user)", path.stem
        assert outline.describe(last + 12) == "after message 5 (user)", path.stem
        assert outline.describe(place(b"OUTCOME")) == "in message 3 (tool)", path.stem
        assert outline.describe(place(b"tool1")) == "in the tools", path.stem
    assert checked > 50
