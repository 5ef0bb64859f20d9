"""A scripted agent's chat with a tiny model, under the templates of published models."""

import json
import random
import re

import tokenizers
from gguf import TokenType

from tests.architectures.families import prepared
from tests.llama_source import template_paths
from tests.models import force, rewritten

_SENTENCE = "the file has a bug so we read it and then fix each line of code with one small test"
WORDS = _SENTENCE.split()
_MARK = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
_TAGS = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
_TEXT, _VOCAB_SIZE = {"type": "string", "description": "Text."}, 1024
_PROPERTIES = {"path": _TEXT, "text": _TEXT, "line": {"type": "integer", "description": "From 1."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "It does what it says.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["path"]},
        },
    }
    for name in ("read", "write")
]


def _qwen(thought, text, name, arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    call = f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"
    return f"{thought}\n</think>\n\n{text or call}"


def _gemma(thought, text, name, arguments):
    spelled = {k: f'<|"|>{v}<|"|>' if isinstance(v, str) else v for k, v in arguments.items()}
    values = ",".join(f"{k}:{v}" for k, v in sorted(spelled.items()))
    call = f"<|tool_call>call:{name}{{{values}}}<tool_call|>"
    return f"<|channel>thought\n{thought}\n<channel|>{text or call}"


def _gpt_oss(thought, text, name, arguments):
    """The model's header and its compact JSON are not what the template writes."""
    values = json.dumps(arguments, separators=(",", ":"))
    call = f"commentary to=functions.{name} <|constrain|>json<|message|>{values}"
    rest = f"final<|message|>{text}" if text else call
    return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>{rest}"


def _ministral(thought, text, name, arguments):
    return text or f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def _glm(thought, text, name, arguments):
    values = "".join(
        f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items()
    )
    return f"{thought}</think>{text or f'<tool_call>{name}{values}</tool_call>'}"


WRITERS = {
    "Qwen3.5-4B": _qwen,
    "google-gemma-4-31B-it": _gemma,
    "openai-gpt-oss-120b": _gpt_oss,
    "mistralai-Ministral-3-14B-Reasoning-2512": _ministral,
    "GLM-4.7-Flash": _glm,
}
"""How each template's model writes a reply."""


def template(name):
    return next(path for path in template_paths() if path.stem == name).read_text("utf-8")


def tiny_model(family, folder, **sizes):
    """A random model whose vocabulary has the marks of all these templates."""
    sources = [template(name) for name in WRITERS]
    trained = tokenizers.ByteLevelBPETokenizer()
    corpus = [*sources, " ".join(WORDS * 99)]
    trained.train_from_iterator(corpus, _VOCAB_SIZE - 100, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    marks = {*_MARK.findall("".join(sources)), "<|constrain|>"}
    kinds = dict.fromkeys(["<s>", "</s>", *sorted(marks)], TokenType.CONTROL)
    kinds |= {f"<{s}{tag}>": TokenType.USER_DEFINED for tag in _TAGS for s in ("", "/")}
    kinds |= dict.fromkeys(model["vocab"], TokenType.NORMAL)
    kinds |= {f"[PAD{n}]": TokenType.UNUSED for n in range(len(kinds), _VOCAB_SIZE)}
    keys = {
        "tokens": list(kinds),
        "token_type": list(map(int, kinds.values())),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "eos_token_id": 1,
    }
    sizes |= {"vocab_size": _VOCAB_SIZE, "max_position_embeddings": 16384}
    _, path = prepared(family, folder, **sizes)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return rewritten(path, folder / "agent.gguf", keys=keys)


class Agent:
    """Sends chats, and counts their prompts' tokens: the computed ones, and the new ones.

    A token is new if no earlier prompt with its reply began with it and all those before it.
    """

    def __init__(self, engine, name, seed=0):
        self.engine, self._write, self.random = engine, WRITERS[name], random.Random(seed)
        self.computed, self.new, self.first_logits = [], [], []
        self.prompts, self._sequences = [], [[]]

    def words(self, least, most=None):
        count = self.random.randint(least, most or least)
        return " ".join(self.random.choices(WORDS, k=count))

    def say(self, role, least, most=None):
        return {"role": role, "content": self.words(least, most)}

    def answer(self, messages, *, tools=TOOLS):
        """The reply to a chat, as a message."""
        reply = self._send(messages, self._write(self.words(3, 9), self.words(3, 9), "", {}), tools)
        assert reply.text
        return {"role": "assistant", "content": reply.text, **_reasoning(reply)}

    def call(self, messages, *, respell=json.dumps, result=(40, 200), size=2):
        """The model's next call as a client sends it back, and the result."""
        name = self.random.choice(["read", "write"])
        arguments = {"path": self.words(1) + ".py", "text": self.words(size, size + 7), "line": 7}
        reply = self._send(messages, self._write(self.words(3, 9), "", name, arguments), TOOLS)
        [call] = reply.tool_calls
        assert json.loads(call.arguments) == arguments
        function = {"name": call.name, "arguments": respell(arguments)}
        calls = [{"id": call.id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": "", "tool_calls": calls, **_reasoning(reply)},
            self.say("tool", *result) | {"tool_call_id": call.id},
        ]

    def _send(self, messages, text, tools):
        forced, seen = force([*self.engine.tokenize(text), 1]), []

        def processor(tokens, logits):
            if not seen:
                seen.append(list(map(int, tokens)))
                self.first_logits.append(logits.copy())
            return forced(tokens, logits)

        options = {"tools": tools, "reasoning": self._write is not _ministral or None}
        reply = self.engine.chat(messages, logits_processor=processor, temperature=0, **options)
        [prompt] = seen
        known = max(_shared(prompt, one) for one in self._sequences)
        self.new.append(len(prompt) - known)
        self.computed.append(reply.usage.prompt_tokens - reply.usage.cached_tokens)
        self.prompts.append(prompt)
        self._sequences.append(prompt + reply.tokens)
        return reply


def _shared(a, b):
    return next((n for n, token in enumerate(a) if b[n : n + 1] != [token]), len(a))


def _reasoning(reply):
    return {"reasoning_content": reply.reasoning_content} if reply.reasoning_content else {}
