"""Builds the speculator and the drafters that the options ask for."""

import functools

from ...config.engine import EngineOptions
from ...errors import InputError, LlamaloomError
from ...hookspecs import Tokenizer
from ...plugins import Plugins
from ...runtime.runner import ModelRunner
from .draft_model import EngineContext
from .drafter import CheckedDrafter
from .function import FunctionDrafter
from .speculator import Speculator


def make_speculator(
    runner: ModelRunner, tokenizer: Tokenizer, plugins: Plugins, options: EngineOptions
) -> Speculator | None:
    plan, wanted = runner.plan, options.named_drafters()
    function = options.draft_model if callable(options.draft_model) else None
    if not plan.model.causal or "logits" not in plan.signature.shapes:
        if wanted or function is not None:
            source = tokenizer.vocabulary.source
            raise InputError(f"{source} does not generate, so it has no use for drafts.")
        return None
    if not options.draft_max:
        return None
    automatic = options.lookup is None and "lookup" in plugins.drafters.offers
    if automatic and runner.batch_invariant:
        wanted.insert(0, ("lookup", None))
    if runner.definition.draft_path:  # That file is no model of its own.
        wanted = [(name, argument) for name, argument in wanted if name != "model"]
    if runner.definition.head:
        wanted.append(("mtp", None))
    drafters = [
        _start(
            name, EngineContext(tokenizer, runner.vocab_size, argument, runner, plugins, options)
        )
        for name, argument in dict.fromkeys(wanted)
    ]
    if function is not None:  # The user's own exceptions reach them as they are.
        own = FunctionDrafter(function, runner.vocab_size)
        drafters.append(CheckedDrafter(own, runner.vocab_size, lambda error: error))
    if not drafters:
        return None
    return Speculator(drafters, runner.hidden_states, max_tokens=options.draft_max)


def _start(name: str, context: EngineContext) -> CheckedDrafter:
    """Start a plugin's drafter, which is closed with the model."""
    catalog = context.plugins.drafters
    kind, blame = catalog.load(name), functools.partial(catalog.broken, name)
    if kind.argument and not context.argument:
        raise InputError(f"The drafter {name!r} needs an argument: {name}={kind.argument}.")
    if context.argument is not None and not kind.argument:
        raise InputError(f"The drafter {name!r} takes no argument. Leave out the = and the rest.")
    try:
        drafter = CheckedDrafter(kind(context), context.vocab_size, blame)
    except (LlamaloomError, MemoryError):
        raise
    except Exception as error:
        raise blame(error) from error
    if kind.reads_hidden_states:
        context.runner.keep_hidden_states()
    context.runner.companions.callback(drafter.close)
    return drafter
