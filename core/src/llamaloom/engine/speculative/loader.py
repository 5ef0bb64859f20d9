"""Builds the speculator and the drafters that the options ask for."""

from ...config.engine import EngineOptions
from ...errors import InputError, UnsupportedError
from ...hub import find_model
from ...modelfile import Vocabulary
from ...modelfile.ngrams import read_ngrams
from ...plugins import Plugins
from ...runtime.runner import ModelRunner
from .draft_model import ModelDrafter, load_draft_model
from .drafter import Drafter
from .function import FunctionDrafter
from .ngram_lookup import ContextLookup, CorpusLookup
from .speculator import Speculator


def make_speculator(
    runner: ModelRunner, vocabulary: Vocabulary, plugins: Plugins, options: EngineOptions
) -> Speculator | None:
    plan, given, corpus = runner.plan, options.draft_model, options.lookup_cache_static
    asked = given is not None or corpus is not None or options.lookup
    if not plan.model.causal or "logits" not in plan.signature.shapes:
        if asked:
            raise InputError(f"{vocabulary.source} does not generate, so it has no use for drafts.")
        return None
    if plan.model.encodes and isinstance(given, str):
        raise UnsupportedError("An encoder-decoder cannot have a draft model. Use --lookup.")
    if not options.draft_max:
        return None
    free: list[Drafter] = []
    if options.lookup or (
        options.lookup is None and runner.batch_invariant and not plan.kv_cache.states
    ):
        free.append(ContextLookup())
    if corpus is not None:
        free.append(CorpusLookup(read_ngrams(corpus, vocab_size=runner.vocab_size)))
    costly: Drafter | None = None
    if isinstance(given, str):
        path = str(find_model(given))
        costly = ModelDrafter(load_draft_model(path, runner, vocabulary, plugins, options))
    elif given is not None:
        costly = FunctionDrafter(given, runner.vocab_size)
    if not (free or costly):
        return None
    return Speculator(plan, free, costly, max_tokens=options.draft_max)
