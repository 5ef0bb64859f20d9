"""Sampler stages, with llama.cpp's order and defaults."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl


@hookimpl
def llamaloom_samplers() -> Iterator[Spec]:
    yield Spec("logit_bias", f"{__name__}.penalties:LogitBias")
    yield Spec("penalties", f"{__name__}.penalties:Penalties")
    yield Spec("greedy", f"{__name__}.choice:Greedy")
    yield Spec("top_k", f"{__name__}.truncation:TopK")
    yield Spec("tail_free", f"{__name__}.shape:TailFree")
    yield Spec("typical", f"{__name__}.shape:Typical")
    yield Spec("top_p", f"{__name__}.truncation:TopP")
    yield Spec("min_p", f"{__name__}.truncation:MinP")
    yield Spec("temperature", f"{__name__}.choice:Temperature")
    yield Spec("mirostat", f"{__name__}.mirostat:Mirostat")
    yield Spec("dist", f"{__name__}.choice:Draw")
