"""Sampler stages, with llama.cpp's order and defaults."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl


@hookimpl
def llamaloom_samplers() -> Iterator[Spec]:
    yield Spec("penalties", f"{__name__}.penalties:Penalties")
    yield Spec("greedy", f"{__name__}.choice:Greedy")
    yield Spec("top_k", f"{__name__}.truncation:TopK")
    yield Spec("top_p", f"{__name__}.truncation:TopP")
    yield Spec("min_p", f"{__name__}.truncation:MinP")
    yield Spec("temperature", f"{__name__}.choice:Temperature")
    yield Spec("dist", f"{__name__}.choice:Draw")
