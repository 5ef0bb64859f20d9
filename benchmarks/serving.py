"""What the server keeps of the engine's speed, its latencies, and llama-server's beside them."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import defaultdict
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np

from llamaloom import Engine

from .http import OURS, Address, Reply, serving
from .models import label, model_path
from .programs import peer_program

_STEPS, _PROMPT_WORDS, _SETTLE_SECONDS = 96, 24, 0.4
_WORDS = " ".join(topics.values()).split()


def report(cases: list[tuple[str, int]], *, threads: int, rounds: int) -> None:
    """Each case is a model and a number of clients."""
    print(
        "\n| Case | Server | Tokens/s | Ratio to the engine | First token, ms | Between tokens, ms "
        "| /health under load, ms |\n" + "|---" * 7 + "|"
    )
    for model, clients in cases:
        asyncio.run(_measure(model, clients, threads, rounds))


async def _measure(model: str, clients: int, threads: int, rounds: int) -> None:
    chance, path = random.Random(0), model_path(model)
    flags = "-m", path, "-t", threads, "-np", clients, "-c", 1024 * clients
    commands, peer = {"llamaloom": [*OURS, "--no-lookup"]}, str(peer_program("llama-server"))
    commands |= {f"llama-server -fa {fa}": [peer, "-fa", fa] for fa in ("on", "off")}

    def chats(words: int) -> list[list[dict[str, str]]]:
        texts = (" ".join(chance.choices(_WORDS, k=words)) for _ in range(clients))
        return [[{"role": "user", "content": text}] for text in texts]

    async with contextlib.AsyncExitStack() as stack:
        engine = stack.enter_context(
            Engine(path, n_threads=threads, n_ctx=1024 * clients, lookup=False)
        )
        servers = {
            name: await stack.enter_async_context(serving(command, *flags))
            for name, command in commands.items()
        }
        trials = {name: await _timed(servers[name], chats(1), _STEPS // 4) for name in servers}
        del servers[max(list(servers)[1:], key=lambda name: trials[name][0])]
        engine.chat(chats(1), max_tokens=_STEPS // 4)

        runs = defaultdict[str, list[tuple[float, float, list[Reply]]]](list)
        for turn in range(turns := rounds * (4 if clients > 1 else 12)):
            asked, results = chats(_PROMPT_WORDS), {}
            pair = ["engine", "llamaloom"][:: 1 if turn % 2 else -1]
            for name in pair + list(servers)[1:] * (turn % (turns // rounds) == 0):
                results[name] = await _timed(servers.get(name, engine), asked, _STEPS)
            for name, result in results.items():
                runs[name].append((results["engine"][0], *result))
        health = await _health(servers["llamaloom"], chats(10 * _PROMPT_WORDS))
    for name in servers:
        ratios = [engines / own for engines, own, _ in runs[name]]
        arrivals = [_arrivals(reply) for _, _, replies in runs[name] for reply in replies]
        cells = (
            f"{label(model)}, {clients} streaming",
            name,
            f"{clients * _STEPS / median(own for _, own, _ in runs[name]):.1f}",
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            _percentiles([times[0] for times in arrivals]),
            _percentiles([b - a for times in arrivals for a, b in itertools.pairwise(times)]),
            _percentiles(health, 100) if name == "llamaloom" else "",
        )
        print("| " + " | ".join(cells) + " |", flush=True)


async def _timed(who: Address | Engine, chats: list[Any], steps: int) -> tuple[float, list[Reply]]:
    time.sleep(_SETTLE_SECONDS)
    started, replies = time.perf_counter(), []
    if isinstance(who, Engine):
        who.chat(chats, max_tokens=steps, ignore_eos=True, seed=0)
    else:
        replies = await _together(who, chats, steps)
    return time.perf_counter() - started, replies


async def _together(server: Address, chats: list[Any], steps: int) -> list[Reply]:
    body = {"max_tokens": steps, "ignore_eos": True, "seed": 0, "stream": True}
    calls = (server.call("/v1/chat/completions", body | {"messages": chat}) for chat in chats)
    replies = await asyncio.gather(*calls)
    if not all(b"[DONE]" in reply.data for reply in replies):
        raise SystemExit(f"A request failed: {replies[0].data[-500:]!r}")
    return replies


def _arrivals(reply: Reply) -> list[float]:
    """Of each token, from the request on."""
    return [at - reply.sent for at, part in reply.parts for _ in range(part.count(b'"content":"'))]


async def _health(server: Address, chats: list[Any]) -> list[float]:
    """While long prompts are read and answered."""
    load, waits = asyncio.ensure_future(_together(server, chats, _STEPS)), []
    while not load.done():
        reply = await server.call("/health")
        waits.append(reply.parts[-1][0] - reply.sent)
        await asyncio.sleep(0.03)
    load.result()
    return waits


def _percentiles(seconds: list[float], *more: int) -> str:
    """The median and the 99th."""
    return " / ".join(f"{1e3 * one:.0f}" for one in np.percentile(seconds, [50, 99, *more]))
