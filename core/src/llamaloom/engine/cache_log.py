"""Logs where each prompt left the prefix cache, and why. No line has a prompt's text."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..memory import Miss, PrefixCache
from .running_sequence import RunningSequence

log = logging.getLogger("llamaloom.cache")
_CAUSES: dict[Miss, str] = {
    "new": "It goes past the end of what is cached",
    "differs": "It differs from what is cached",
    "evicted": "What was cached has been evicted",
}


@contextmanager
def log_reuse(cache: PrefixCache, new: RunningSequence, in_memory: int) -> Iterator[None]:
    """Log how much of its prompt a sequence reuses, once the block has attached it."""
    request = new.request
    if not (log.isEnabledFor(logging.DEBUG) and request.output_positions):
        yield
        return
    matched, miss = cache.explain(request.cache_key, request.tokens)
    yield
    reused, total = new.length, len(request.tokens)
    causes = []
    if reused > in_memory:
        causes.append(f"{reused - in_memory} came from the disk cache or a state.")
    if not request.uses_prefix_cache:
        causes.append("It asked not to use the prefix cache.")
    elif matched == total:
        causes.append("All of it has run before.")
    elif not matched and miss == "new":
        causes.append("Nothing was cached in memory.")
    elif matched >= reused:
        where = request.describe_position(matched)
        causes.append(f"{_CAUSES[miss]} at token {matched}{', ' if where else ''}{where}.")
    again = min(matched, request.output_positions.start) - reused
    if again > 0 and request.uses_prefix_cache:
        causes.append(f"{again} run again, because the last checkpoint is at token {reused}.")
    summary = f"prompt of {total} tokens: {reused} cached, {total - reused} to compute."
    log.debug("%s", " ".join([summary, *causes]))
