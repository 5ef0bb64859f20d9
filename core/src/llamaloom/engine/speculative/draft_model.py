"""Draft tokens from a smaller model.

The draft model follows each request in a sequence that has only accepted tokens, and drafts in a
copy of that. So nothing is ever wound back, which a recurrent model could not do.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from ...config.engine import EngineOptions
from ...errors import ContextOverflowError, InputError, UnsupportedError
from ...hookspecs import Draft, DraftBudget, DrafterContext, DraftRequest
from ...hub import find_model
from ...memory import Batch
from ...modelfile import ModelFile, TokenKind, Vocabulary
from ...plugins import Plugins
from ...runtime.runner import ModelRunner
from ..kv_cache_manager import KVCacheManager
from ..planning import plan_draft_model
from ..requests.base import Floats, Request
from ..running_sequence import RunningSequence
from .drafter import SpeculatedRequest
from .greedy import GreedyDrafter, kinds_by_confidence

_MAX_PADDING = 256  # Vocabularies of one family are rounded up differently.
_FEW = 8


@dataclass(frozen=True)
class EngineContext(DrafterContext):
    """A `DrafterContext` with the parts of the engine that loading a second model takes."""

    runner: ModelRunner
    plugins: Plugins
    options: EngineOptions


class ModelDrafter(GreedyDrafter):
    """A drafter that decodes greedily with a draft model."""

    argument, kinds = "PATH|REPO", kinds_by_confidence("model")

    def __init__(self, context: EngineContext) -> None:
        super().__init__()
        runner = _load_draft_model(context)
        self._runner, self._manager = runner, KVCacheManager(runner)
        self._followers: dict[DraftRequest, RunningSequence] = {}

    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Draft]:
        drafts: dict[DraftRequest, Draft] = {entry: [] for entry in requests}
        table, self.seconds = self._runner.pages, 0.0

        def step(going: list[DraftRequest]) -> dict[DraftRequest, Floats]:
            last = {-self._followers[entry].sequence: [drafts[entry][-1][0]] for entry in going}
            return dict(zip(going, self._run(last, wanted=last), strict=True))

        try:
            rows = self._catch_up(requests)
            for entry in rows:
                follower = self._followers[entry].sequence
                table.adopt(-follower, table.prefix(follower))
            self._decode(drafts, rows, budget, step)
        except ContextOverflowError:
            pass  # Its KV cache is smaller than the model's. The drafts so far will do.
        finally:
            for one in self._followers.values():
                table.truncate(-one.sequence, 0)
        return list(drafts.values())

    def release(self, request: DraftRequest) -> None:
        if follower := self._followers.get(request):
            self._manager.trim_prefix_cache(list(self._followers.values()))
            self._manager.free_pages(follower)
            del self._followers[request]

    def _catch_up(self, entries: Sequence[DraftRequest]) -> dict[DraftRequest, Floats]:
        """Run one step, and return the logits of the followers that it brings up to date."""
        plan, parts, ready = self._runner.plan, {}, {}
        room = plan.max_batch_tokens
        for entry in entries:
            if len(entry.tokens) + entry.max_draft_tokens > plan.context:
                continue
            follower = self._follower(entry)
            if count := min(follower.left, room):
                parts[follower] = follower.request.tokens[follower.length :][:count]
                room -= count
                if count == follower.left:
                    ready[follower.sequence] = entry
        logits = self._run({one.sequence: tokens for one, tokens in parts.items()}, wanted=ready)
        for follower, tokens in parts.items():
            follower.length += len(tokens)
        return dict(zip(ready.values(), logits, strict=True))

    def _follower(self, entry: DraftRequest) -> RunningSequence:
        follower = self._followers.get(entry) or RunningSequence(Request([], range(0)))
        request, size = follower.request, self._runner.vocab_size
        request.tokens += [
            token if token < size else 0 for token in entry.tokens[len(request.tokens) :]
        ]
        if entry not in self._followers:
            request.output_positions = range(len(request.tokens) - 1, len(request.tokens))
            request.cache_salt = entry.cache_salt
            request.uses_prefix_cache = cast(SpeculatedRequest, entry).request.uses_prefix_cache
            self._manager.attach(follower, *self._manager.find_prefix(request))
            self._followers[entry] = follower
        return follower

    def _run(self, parts: Mapping[int, list[int]], *, wanted: Mapping[int, object]) -> list[Floats]:
        if not parts:
            return []
        if not self._manager.make_room({one: len(tokens) for one, tokens in parts.items()}):
            raise ContextOverflowError
        tokens, positions, sequences, outputs = (list[int]() for _ in range(4))
        for sequence, own in parts.items():
            first = self._runner.pages.length(sequence)
            tokens += own
            positions += range(first, first + len(own))
            sequences += [sequence] * len(own)
            if sequence in wanted:
                outputs.append(len(tokens) - 1)
        started = time.perf_counter()
        logits = self._runner.run(Batch(tokens, positions, sequences, outputs))
        if len(tokens) <= _FEW * len(parts):
            self._times.append(time.perf_counter() - started)
        self.seconds += self._step_seconds()
        return list(logits)


def _load_draft_model(context: EngineContext) -> ModelRunner:
    """Load a draft model, which is closed with the target model."""
    target, plugins, options = context.runner, context.plugins, context.options
    if target.plan.model.is_encoder_decoder:
        raise UnsupportedError("An encoder-decoder cannot have a draft model. Use --lookup.")
    path = str(find_model(str(context.argument), plugins=options.plugins))
    with ModelFile(path) as file:
        _check_vocabulary(Vocabulary(file.metadata, source=path), context.tokenizer.vocabulary)
        planned = plan_draft_model(file, plugins, options, target.plan, target.machine)
        if not planned.plan.continues_text:
            planned.machine.close()
            raise InputError(f"{path} does not continue texts, so it cannot be a draft model.")
        runner = ModelRunner(file, planned, beside=target)
    target.companions.callback(runner.close)
    target.companion_guards += runner.guards
    return runner


def _check_vocabulary(own: Vocabulary, target: Vocabulary) -> None:
    """Tuning a model often renames tokens that are no text, and those may differ."""
    marks = (TokenKind.CONTROL, TokenKind.USER_DEFINED, TokenKind.UNUSED)
    pairs = enumerate(zip(own.tokens, target.tokens, strict=False))
    differing = (
        n
        for n, (a, b) in pairs
        if a != b and not (own.kinds[n] in marks and target.kinds[n] in marks)
    )
    if own.algorithm != target.algorithm:
        reason = f"its tokenizer is {own.algorithm!r}, and the model's is {target.algorithm!r}"
    elif abs(len(own.tokens) - len(target.tokens)) > _MAX_PADDING:
        reason = f"it has {len(own.tokens):,} tokens, and the model has {len(target.tokens):,}"
    elif (n := next(differing, None)) is not None:
        reason = f"its token {n} is {own.tokens[n]!r:.40}, and the model's {target.tokens[n]!r:.40}"
    else:
        return
    raise InputError(
        f"{own.source} cannot draft for {target.source}, because their vocabularies differ: "
        f"{reason}. Use a small model of the same family, or --lookup."
    )
