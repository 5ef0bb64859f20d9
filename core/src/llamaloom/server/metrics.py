"""Prometheus metrics: llama-server's, and ours. Each is a sum over models and keys."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.results import Completion, generating_steps
from ..memory import PAGE_SIZE
from .registry import ModelRegistry
from .served_model import ServedModel

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600)
_COUNTERS = {
    "prefilled": ("llamacpp:prompt_tokens", "Tokens of prompts that were computed"),
    "prefill_time": ("llamacpp:prompt_seconds", "Time until first tokens"),
    "decoded": ("llamacpp:tokens_predicted", "Tokens that were generated"),
    "decode_time": ("llamacpp:tokens_predicted_seconds", "Time after first tokens"),
    "steps": ("llamacpp:n_decode", "Steps of the model"),
    "sequences": ("llamaloom:step_sequences", "Sequences in all those steps"),
    "cached": ("llamacpp:prompt_tokens_cached", "Tokens of prompts that were reused"),
    "drafted": ("llamacpp:spec_decode_num_draft_tokens", "Draft tokens verified"),
    "accepted": ("llamacpp:spec_decode_num_accepted_tokens", "Draft tokens accepted"),
    "hits": ("llamaloom:cache_hits", "Answers that reused some of their prompt"),
    "misses": ("llamaloom:cache_misses", "Answers that reused none"),
}


class Metrics:
    """A server's Prometheus counters, gauges and histograms."""

    def __init__(self, model_registry: ModelRegistry) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"llamaloom:{name}_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, registry=registry).set_function(read)

        def total(read: Callable[[ServedModel], int]) -> Callable[[], int]:
            return lambda: sum(map(read, model_registry.loaded))

        def ratio(above: str, below: str) -> Callable[[], float]:
            return lambda: self._sums[above] / (self._sums[below] or 1)

        self._counters = {key: counter(*described) for key, described in _COUNTERS.items()}
        self._sums = dict.fromkeys(self._counters, 0.0)
        self._longest = 0
        self._answers = counter("llamaloom:answers", "Answers that have ended", "finish_reason")
        self._responses = counter("llamaloom:responses", "HTTP responses", "route", "status")
        self._response = histogram("response", "From a request's start to its end", "route")
        self._queue = histogram("queue", "An answer's wait for its turn")
        self._first = histogram("time_to_first_token", "Queueing and prefill")
        self._next = histogram("time_per_token", "Each answer's mean time between tokens")

        waiting = total(lambda one: one.model.loop.waiting)
        used = total(lambda one: one.model.runner.pages.allocator.used)
        capacity = total(lambda one: one.model.runner.pages.allocator.capacity)
        cached = total(lambda one: one.batch_scheduler.kv_cache_manager.prefix_cache.pages)
        running = total(lambda one: one.batch_scheduler.running)
        prefill, decode = ratio("prefilled", "prefill_time"), ratio("decoded", "decode_time")
        batch = ratio("sequences", "steps")
        gauge("llamacpp:prompt_tokens_seconds", "Mean prefill speed", prefill)
        gauge("llamacpp:predicted_tokens_seconds", "Mean decode speed", decode)
        gauge("llamacpp:n_busy_slots_per_decode", "Mean sequences in a step", batch)
        gauge("llamacpp:n_tokens_max", "The longest sequence so far", lambda: self._longest)
        gauge("llamacpp:requests_processing", "Running", running)
        gauge("llamacpp:requests_deferred", "Waiting for a slot", waiting)
        gauge(
            "llamacpp:kv_cache_tokens",
            "Tokens in the KV cache's used pages",
            lambda: used() * PAGE_SIZE,
        )
        gauge(
            "llamacpp:kv_cache_usage_ratio",
            "Used share of the KV cache",
            lambda: used() / (capacity() or 1),
        )
        gauge(
            "llamaloom:queue_length",
            "Waiting for a slot or a model",
            lambda: waiting() + model_registry.awaiting_loads,
        )
        gauge("llamaloom:pages_cached", "KV pages in the prefix cache", cached)
        gauge(
            "llamaloom:pages_held",
            "KV pages that only running requests hold",
            lambda: used() - cached(),
        )
        gauge("llamaloom:models_loaded", "Models in memory", lambda: len(model_registry.loaded))

    def watch(self, served: ServedModel) -> None:
        served.executor.on_step = lambda requests: self._add(steps=1, sequences=requests)

    def responded(self, route: str, status: int, seconds: float) -> None:
        self._responses.labels(route, status).inc()
        self._response.labels(route).observe(seconds)

    def prefilled(self, tokens: int, seconds: float) -> None:
        self._add(prefilled=tokens, prefill_time=seconds)

    def answered(self, answer: Completion) -> None:
        usage, timings = answer.usage, answer.timings
        self._answers.labels(answer.finish_reason).inc()
        if answer.finish_reason == "cancelled" and not answer.tokens:
            return
        cached = usage.cached_tokens
        self.prefilled(max(0, usage.prompt_tokens - cached), timings.prompt)
        self._add(decoded=usage.completion_tokens, decode_time=timings.generation)
        self._add(drafted=usage.drafted_tokens, accepted=usage.accepted_tokens)
        self._add(cached=cached, hits=cached > 0, misses=cached == 0)
        self._longest = max(self._longest, usage.prompt_tokens + usage.completion_tokens)
        self._queue.observe(timings.queue)
        self._first.observe(timings.queue + timings.prompt)
        if steps := generating_steps(answer):
            self._next.observe(timings.generation / steps)

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._counters[name].inc(amount)
            self._sums[name] += amount
