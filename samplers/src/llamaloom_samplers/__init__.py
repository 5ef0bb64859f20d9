"""Sampler stages and constraints, with llama.cpp's order and defaults."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_samplers() -> Iterator[Spec]:
    yield Spec("logit_bias", f"{__name__}.penalties:LogitBias")
    yield Spec("min_length", f"{__name__}.ending:MinLength")
    yield Spec("ignore_eos", f"{__name__}.ending:IgnoreEnd")
    yield Spec("penalties", f"{__name__}.penalties:Penalties")
    yield Spec("dry", f"{__name__}.dry:Dry")
    yield Spec("constraint", f"{__name__}.constraint:Constraint")
    yield Spec("top_n_sigma", f"{__name__}.shape:TopNSigma")
    yield Spec("greedy", f"{__name__}.choice:Greedy")
    yield Spec("top_k", f"{__name__}.truncation:TopK")
    yield Spec("tail_free", f"{__name__}.shape:TailFree")
    yield Spec("typical", f"{__name__}.shape:Typical")
    yield Spec("top_p", f"{__name__}.truncation:TopP")
    yield Spec("min_p", f"{__name__}.truncation:MinP")
    yield Spec("xtc", f"{__name__}.shape:ExcludeTop")
    yield Spec("temperature", f"{__name__}.choice:Temperature")
    yield Spec("mirostat", f"{__name__}.mirostat:Mirostat")
    yield Spec("adaptive_p", f"{__name__}.choice:AdaptiveP")
    yield Spec("dist", f"{__name__}.choice:Draw")


@hookimpl
def llamaloom_drafters() -> Iterator[Spec]:
    yield Spec("lookup", f"{__name__}.prompt_lookup:ContextLookup")
