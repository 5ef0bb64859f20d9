"""What choosing a token costs, and what a JSON Schema costs or gains."""

import itertools
import json
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any

import numpy as np

from llamaloom import Engine
from llamaloom.engine.decoding.sampler_chain import SamplerChain, configure_samplers
from llamaloom.hookspecs import SamplerContext

from .models import label, model_path
from .workers import Worker, peer_python

_LOGITS, _STEPS, _TURNS = 150_000, 32, 20
_KEYS = [
    "customer_is_satisfied_with_the_delivery",
    "customer_would_recommend_the_product",
    "review_mentions_a_defect_or_damage",
    "review_asks_for_a_refund_or_replacement",
    "review_needs_an_answer_from_support",
    "review_contains_personal_information",
]
_REVIEW = "Review: The kettle came late and its lid was cracked.\nAs JSON: "
_STORY = "Write a long story about a lighthouse keeper, as JSON.\n"


def report(model: str, *, threads: int, rounds: int) -> None:
    def row(what: str, values: list[float], unit: str = "") -> None:
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(f"| {what} | {median(values):.3g}{unit} ({spread}) |", flush=True)

    print("\n| Measure | Median (lowest to highest) |\n|---|---|")
    with Engine(model_path(model), n_threads=threads, cache_ram=0, lookup=False) as engine:
        row(
            f"The default chain on {_LOGITS:,} logits",
            [_chain(engine) for _ in range(rounds)],
            " ms",
        )
        text = {"type": "string", "minLength": 1000, "maxLength": 5000}
        schema = {"type": "object", "properties": {"story": text}, "required": ["story"]}
        grammar = 'root ::= "[" root "]" | "\\"" [^"]{1000,} "\\""'
        for name, options in ("schema", {"json_schema": schema}), ("grammar", {"grammar": grammar}):
            shares = [_share_of_free(engine, options, seed) for seed in range(rounds)]
            row(f"Speed in a string under a {name}, to free speed, {label(model)}", shares)
        row(
            f"A schema with long keys, to llama.cpp, {label(model)}",
            _long_keys(engine, model, threads, rounds),
        )


def _chain(engine: Engine) -> float:
    numbers, model = np.random.default_rng(0), engine._model
    context = SamplerContext(model.tokenizer, [], numbers)
    choose, times = SamplerChain(configure_samplers(model.plugins, {}), context), []
    for _ in range(200):
        logits = 2 * numbers.standard_normal(_LOGITS, np.float32)
        times.append(_seconds(lambda: choose(logits)))  # noqa: B023
    return 1000 * median(times)


def _share_of_free(engine: Engine, constraint: dict[str, Any], seed: int) -> float:
    """Between tokens of a string, of which none is forced. The two take turns."""
    gaps: list[list[float]] = [[], []]
    for turn, held in itertools.product(range(_TURNS), (0, 1)):
        options = {"max_tokens": _STEPS + 8, "ignore_eos": True, "seed": _TURNS * seed + turn}
        stream = engine.stream(_STORY, **{**options, **(constraint if held else {})})
        moments = [time.perf_counter() for chunk in stream for _ in chunk.tokens]
        gaps[held].append(moments[-1] - moments[-1 - _STEPS])
    return float(median(free / held for free, held in zip(*gaps, strict=True)))


def _long_keys(engine: Engine, model: str, threads: int, rounds: int) -> list[float]:
    """Both are held to the same language, so both write the same keys."""
    schema = {"properties": {key: {"type": "boolean"} for key in _KEYS}, "required": _KEYS}
    members = ' ", " '.join(f"{json.dumps(json.dumps(key) + ': ')} truth" for key in _KEYS)
    grammar = f'root ::= "{{" {members} "}}"\ntruth ::= "true" | "false"'
    prompt = engine.tokenize(_REVIEW)
    settings = {"path": str(model_path(model)), "threads": threads, "context": 1024, "sequences": 1}

    def ours() -> object:
        prompt[0] += 1  # So that none of it is cached.
        return engine.generate(prompt, json_schema=schema | {"type": "object"}, seed=0)

    ours()
    by_flash = []
    for flash in False, True:
        worker = Worker(
            peer_python(), "run_llama_cpp.py", options={"flash_attn": flash}, **settings
        )
        with closing(worker) as peer:
            ratios = []
            for _ in range(rounds + 1):
                theirs = peer.ask(tokens=prompt, grammar=grammar)
                time.sleep(0.4)
                ratios.append(theirs / _seconds(ours))
            by_flash.append(ratios[1:])
    return min(by_flash, key=median)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
