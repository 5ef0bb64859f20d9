"""A model that is ready to use: its tokenizer, its metadata, and one running sequence."""

import os
import threading
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from ..config.options import LoadOptions
from ..errors import ContextOverflowError, InputError
from ..memory import Batch
from ..modelfile import ModelFile
from ..plugins import Plugins, installed_plugins
from ..runtime.runner import Runner, check_tokens
from ..runtime.scheduler import make_plan, make_tokenizer

_SEQUENCE = 0
# Asking whether to cancel costs a Python call for each node, which only a long step can hide.
_LEAST_CANCELLABLE_BATCH = 16


class LoadedModel:
    def __init__(
        self,
        path: str | os.PathLike[str],
        options: LoadOptions,
        *,
        vocab_only: bool = False,
        plugins: Plugins | None = None,
    ) -> None:
        self.plugins = plugins or installed_plugins()
        with ModelFile(path, overrides=options.kv_overrides) as self.file:
            plan = None if vocab_only else make_plan(self.file, self.plugins, options)
            self.tokenizer = make_tokenizer(self.file, self.plugins)
            self._runner = Runner(self.file, plan) if plan else None
        self.vocab_size = len(self.tokenizer.vocabulary.tokens)
        self.lock = threading.RLock()
        """Held for each step. Hold it longer to keep other threads' steps from coming between."""
        self._held: list[int] = []

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise InputError(
                f"{self.file.path} was loaded with vocab_only, so it cannot run. Load it without."
            )
        return self._runner

    def encode(self, text: str, *, add_special: bool = True, special: bool = False) -> list[int]:
        """Tokens, with the BOS and EOS that the model expects around a text if `add_special`."""
        tokenizer = self.tokenizer
        tokens = tokenizer.encode(text, special=special)
        bos, eos = tokenizer.bos, tokenizer.eos
        if add_special and tokenizer.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        if add_special and tokenizer.adds_eos and eos is not None:
            tokens.append(eos)
        return tokens

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> bytes:
        """A whole text, without the space that encoding put before it."""
        if not isinstance(tokens, Iterable):
            raise InputError(f"Expected token ids, not {tokens!r:.40}.")
        tokens = list(tokens)
        check_tokens(tokens, self.vocab_size)
        text = b"".join(self.tokenizer.piece(int(token), special=special) for token in tokens)
        return text.removeprefix(b" ") if self.tokenizer.adds_space else text

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need not run again. The last one always does, for its logits."""
        held = self._held
        count = min(len(held), len(tokens) - 1)
        if held[:count] == tokens[:count]:
            return count
        return next(index for index in range(count) if held[index] != tokens[index])

    def logits_after(
        self, tokens: list[int], *, cancelled: Callable[[], bool] | None = None
    ) -> NDArray[np.float32]:
        """The logits that follow these tokens. Only what differs from the last call is run."""
        runner = self.runner
        if len(tokens) > runner.plan.context:
            raise self.overflow(len(tokens))
        with self.lock:
            self.truncate(self.reusable(tokens))
            while True:
                start = len(self._held)
                chunk = tokens[start : start + runner.plan.batch]
                end = start + len(chunk)
                outputs = [len(chunk) - 1] if end == len(tokens) else []
                batch = Batch(chunk, range(start, end), [_SEQUENCE] * len(chunk), outputs)
                slow = len(chunk) >= _LEAST_CANCELLABLE_BATCH
                logits = runner.run(batch, cancelled=cancelled if slow else None)
                self._held += chunk
                if outputs:
                    return logits.reshape(-1)

    def truncate(self, length: int) -> None:
        with self.lock:
            del self._held[length:]
            self.runner.pages.truncate(_SEQUENCE, length)

    def overflow(self, count: int) -> ContextOverflowError:
        return ContextOverflowError(
            f"The prompt has {count} tokens, but the context holds {self.runner.plan.context}, "
            "answer included. Shorten the prompt, or raise the context size (-c, n_ctx)."
        )

    def close(self) -> None:
        with self.lock:
            if self._runner is not None:
                self._runner.close()
