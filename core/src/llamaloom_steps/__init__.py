"""Core's own plugin: the steps that every pipeline can use, and three drafters."""

from collections.abc import Iterator

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_steps() -> Iterator[Spec]:
    yield Spec("chat", f"{__name__}.asking:ChatStep")
    yield Spec("complete", f"{__name__}.asking:Complete")
    yield Spec("extract", f"{__name__}.asking:Extract")
    yield Spec("classify", f"{__name__}.asking:Classify")
    yield Spec("embed", f"{__name__}.vectors:Embed")
    yield Spec("rerank", f"{__name__}.vectors:Rerank")
    yield Spec("filter", f"{__name__}.filtering:Filter")


@hookimpl
def llamaloom_drafters() -> Iterator[Spec]:
    yield Spec("lookup-cache", "llamaloom.engine.speculative.ngram_lookup:CorpusLookup")
    yield Spec("model", "llamaloom.engine.speculative.draft_model:ModelDrafter")
    yield Spec("mtp", "llamaloom.engine.speculative.draft_head:HeadDrafter")
