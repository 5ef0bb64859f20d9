"""What 500 tools add to a chat request before its first token, new and repeated."""

import time
from statistics import median
from typing import Any

import numpy as np

from llamaloom import Engine
from llamaloom.hookspecs import Candidates, SamplerContext
from llamaloom_samplers.constraint import Constraint

from .models import model_path

_TOOLS = 500
_TEMPLATES = (
    "Qwen3.5-4B",
    "Qwen-Qwen3-0.6B",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "google-gemma-2-2b-it",
)


def mixed_tool(n: int) -> dict[str, Any]:
    """A tool with six arguments, whose keys, constants and bounds no other tool has."""
    text = {"type": "string"}
    row = {
        "type": "object",
        "properties": {f"k{n}": text, "n": {"type": "number"}},
        "required": ["n"],
    }
    kinds: list[dict[str, Any]] = [
        text,
        {"type": "integer", "minimum": 1, "maximum": 100 + n},
        {"type": "boolean"},
        text | {"enum": ["a", f"b{n}"]},
        {"type": "array", "items": row},
        text | {"maxLength": 2000 + n},
    ]
    properties = {f"p{n}_{index}": kind for index, kind in enumerate(kinds)}
    schema = {"type": "object", "properties": properties, "required": [f"p{n}_0"]}
    return {"name": f"t{n}", "description": "A tool.", "parameters": schema}


def report(model: str, *, rounds: int) -> None:
    """It covers options, template, tokenizer, grammar and first mask, but not the prefill."""
    from tests.llama_source import template_paths  # It needs buildkit on the path.

    print(f"\n| Template | Tokens of {_TOOLS} tools | First request, s | Repeated, s of CPU time |")
    print("|---|---|---|---|")
    tools, paths = list(map(mixed_tool, range(_TOOLS))), {p.stem: p for p in template_paths()}
    for name in _TEMPLATES:
        template = paths[name].read_text("utf-8")
        with Engine(model_path(model), chat_template=template, n_ctx=256) as engine:
            _request(engine, tools[:1], 0)  # This probes the template and starts llguidance.
            started = time.perf_counter()
            tokens, _ = _request(engine, tools, 0)
            first = time.perf_counter() - started
            added = [
                _request(engine, tools, n)[1] - _request(engine, [], n)[1]
                for n in range(1, rounds + 1)
            ]
        spread = f"{min(added):.2f} to {max(added):.2f}"
        print(f"| {name} | {tokens:,} | {first:.1f} | {median(added):.2f} ({spread}) |", flush=True)


def _request(engine: Engine, tools: list[dict[str, Any]], turn: int) -> tuple[int, float]:
    """The size of the prompt, and the CPU time up to where a token could be chosen."""
    inputs, started = engine._inputs, time.process_time()
    params = inputs.params({"tools": tools}, chat=True)
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": "Go."} for n in range(2 * turn + 1)
    ]
    prompt = inputs.prompt(messages, params)
    tokenizer, frame = inputs.model.tokenizer, prompt.reply.frame if prompt.reply else None
    context = SamplerContext(tokenizer, prompt.tokens, np.random.default_rng(0), frame)
    if guide := Constraint().start(context):
        ids = np.arange(len(tokenizer.vocabulary.tokens))
        guide(Candidates(ids, np.zeros(len(ids), np.float32)))
    return len(prompt.tokens), time.process_time() - started
