"""`Llama` with llama-cpp-python's own signatures."""

import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api.input_processor import listed
from ..api.openai import shapes
from ..compat import callbacks
from ..compat.callbacks import (
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from ..compat.texts import TextModel
from ..config.engine import DiskCacheOptions, EngineOptions
from ..engine.requests.base import Floats
from ..engine.requests.embedding_inputs import Truncation
from ..engine.requests.pooling_request import POOLINGS, PoolingRequest
from ..engine.state.format import State
from ..errors import InputError, UnsupportedError, did_you_mean, warn
from ..memory import common_length
from ..modelfile import ModelFile
from ._handles import Pointee
from ._state import LlamaState
from .llama_cache import LlamaCache, LlamaDiskCache, LlamaRAMCache
from .llama_cpp import LLAMA_DEFAULT_SEED
from .llama_grammar import LlamaGrammar
from .llama_tokenizer import LlamaTokenizer

__all__ = [
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
]

# The original has dropped these too, but clients still pass them.
_STALE = {"n_parts", "f16_kv", "low_vram", "mul_mat_q"}
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(TextModel.__init__).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def _with_tail(method: Callable[..., Any], *tail: str) -> Any:
    """The method, with these as its last parameters. The original has them in another order."""
    signature = inspect.signature(method)
    order = [*(name for name in signature.parameters if name not in tail), *tail]
    signature = signature.replace(parameters=[signature.parameters[name] for name in order])

    @functools.wraps(method)
    def reordered(*args: Any, **kwargs: Any) -> Any:
        return method(**signature.bind(*args, **kwargs).arguments)

    reordered.__signature__ = signature  # type: ignore[attr-defined]
    return reordered


class MinTokensLogitsProcessor(callbacks.MinTokensLogitsProcessor):
    """Forbids a token until there are `min_tokens`, with the original's signature."""

    def __init__(self, min_tokens: int, token_eos: int) -> None:
        super().__init__(min_tokens, token_eos)


class Llama(TextModel):
    """A drop-in for llama-cpp-python's `Llama`."""

    _fallback_pooling = "none"

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        """Load a model with the arguments of `llamaloom.Llama`, and warn of unknown ones."""
        # Programs pass it a cache_dir that is meant for downloads, and not to store their prompts.
        known = {*_DEFAULTS, *EngineOptions.model_fields} - DiskCacheOptions.model_fields.keys()
        given = {name: value for name, value in kwargs.items() if value is not None}
        for name in given.keys() - known - _STALE:
            warn(f"Llama has no argument {name}, so it has no effect.{did_you_mean(name, known)}")
        self._given = {name: value for name, value in given.items() if name in known}
        if {"n_parts", "f16_kv"} <= given.keys():  # LangChain always passes these two.
            for name in _unwanted_rope_arguments(model_path, given):
                del self._given[name]
        super().__init__(model_path, **self._given)
        self._settings = settings = _DEFAULTS | self._given
        self._table: Floats | None = None
        self._tabled: dict[int, Floats] = {}
        self.n_batch = min(settings["n_batch"], self.n_ctx() or settings["n_batch"])
        plan = None if settings["vocab_only"] else self._model.runner.plan
        self.n_threads, self.n_threads_batch = (
            (plan.threads.decode, plan.threads.prefill) if plan else (0, 0)
        )
        self.draft_model, self.lora_path = settings["draft_model"], settings["lora_path"]
        self.lora_base, self.lora_scale = settings["lora_base"], settings["lora_scale"]
        self.tensor_split, self.kv_overrides = settings["tensor_split"], settings["kv_overrides"]
        self.numa = int(settings["numa"])
        self.tokenizer_ = settings["tokenizer"] or LlamaTokenizer(self)
        self._pointee = Pointee(self._model, self._context)
        self.model = self.ctx = self._pointee.handle  # For the functions of the C API.

    sample = _with_tail(
        TextModel.sample, "mirostat_tau", "penalize_nl", "logits_processor", "grammar", "idx"
    )
    generate = _with_tail(TextModel.generate, "logits_processor", "stopping_criteria", "grammar")

    @functools.wraps(TextModel.create_completion)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # A subclass may have replaced it.
        return self.create_completion(*args, **kwargs)

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        """The file's keys that hold one value, as text."""
        return {
            key: _spelled(value)
            for key, value in self._model.file.metadata.items()
            if not isinstance(value, list | np.ndarray)
        }

    @property
    def context_params(self) -> SimpleNamespace:
        """A copy of the settings in force."""
        settings = self._settings
        copied = ("pooling_type", "rope_freq_base", "rope_freq_scale")
        return SimpleNamespace(
            n_ctx=self.n_ctx(),
            n_batch=self.n_batch,
            n_ubatch=min(self.n_batch, settings["n_ubatch"]),
            n_threads=self.n_threads,
            n_threads_batch=self.n_threads_batch,
            embeddings=settings["embedding"],
            **{name: settings[name] for name in copied},
        )

    @property
    def model_params(self) -> SimpleNamespace:
        copied = ("n_gpu_layers", "split_mode", "main_gpu", "vocab_only", "use_mmap", "use_mlock")
        return SimpleNamespace(**{name: self._settings[name] for name in copied})

    @property
    def n_tokens(self) -> int:
        """Lower it to take tokens back."""
        return len(self._context.tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        if not 0 <= count <= self.n_tokens:
            raise InputError(f"n_tokens can be lowered from {self.n_tokens}, not set to {count}.")
        self._context.become(self._context.tokens[:count])

    @property
    def input_ids(self) -> NDArray[np.intc]:
        """A read-only copy with `n_ctx` entries, of which the first `n_tokens` count."""
        ids = self._input_ids
        ids = np.pad(ids, (0, self.n_ctx() - len(ids)))
        ids.flags.writeable = False
        return ids

    @property
    def scores(self) -> Floats:
        """Row i has the logits after token i. Without `logits_all`, only the last is filled in."""
        with self._context.locked():
            if self._table is None or len(self._table) < self.n_tokens:
                rows = min(self.n_ctx(), max(self.n_batch, 2 * self.n_tokens))
                self._table, self._tabled = np.zeros((rows, self.n_vocab()), np.float32), {}
            for position in self._context.scored():
                row = self._context.logits(position)
                if self._tabled.get(position) is not row:
                    self._table[position] = row
                    if self._settings["logits_all"]:
                        self._tabled[position] = row
            return self._table

    @property
    def _input_ids(self) -> NDArray[np.intc]:
        return np.array(self._context.tokens, np.intc)

    @property
    def _scores(self) -> Floats:
        return self.scores[: self.n_tokens]

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._context.tokens, maxlen=self.n_ctx())

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque(self._context.logits(position).tolist() for position in self._context.scored())

    def detokenize(
        self,
        tokens: Sequence[int],
        prev_tokens: Sequence[int] | None = None,
        special: bool = False,
        *,
        decode: bool = False,
    ) -> Any:
        """Bytes, or with `decode` their text."""
        if self._own_tokenizer is None:
            tokens = self._model.checked(tokens)
            # As in the original, only a text that starts with BOS loses its leading space.
            prev_tokens = None if tokens[:1] == [self.token_bos()] else ()
        data = self._bytes(tokens, prev_tokens, special=special)
        return data.decode(errors="replace") if decode else data

    def save_state(self) -> LlamaState:
        with self._context.locked():
            state = LlamaState(bytes(super().save_state()))
            rows = [self._context.logits(position) for position in self._context.scored()]
        state.scores = np.array(rows, np.float32).reshape(-1, self.n_vocab())
        return state

    def load_state(self, state: State) -> None:
        super().load_state(state)
        if isinstance(state, LlamaState) and state.seed != LLAMA_DEFAULT_SEED:
            self.set_seed(state.seed)

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """A model that does not say how it pools gives a vector for each token."""
        texts, single = listed(input)
        requests = self._embeddings(texts, normalize=normalize, truncate=truncate)
        vectors = [vector.tolist() for vector in self._embed(requests)]
        result = vectors[0] if single else vectors
        return (result, sum(len(one.tokens) for one in requests)) if return_count else result

    def create_embedding(
        self, input: str | Sequence[str], model: str | None = None, encoding_format: str = "float"
    ) -> shapes.CreateEmbeddingResponse:
        requests = self._embeddings(listed(input)[0], normalize=False, truncate=True)
        return self._embedding_response(requests, model, encoding_format)

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """`create_chat_completion`, with the `openai` package's objects in place of dicts."""
        try:
            types = import_module("openai.types.chat")
        except ImportError as error:
            raise UnsupportedError("This method needs `pip install openai`.") from error
        response = self.create_chat_completion(*args, **kwargs)
        if isinstance(response, Iterator):
            return (types.ChatCompletionChunk(**chunk) for chunk in response)
        return types.ChatCompletion(**response)

    def n_ctx(self) -> int:
        return self._sizes()[0]

    def n_embd(self) -> int:
        return self._sizes()[1]

    def n_vocab(self) -> int:
        return self._model.vocab_size

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self)

    def token_bos(self) -> int:
        return self._special("bos")

    def token_eos(self) -> int:
        return self._special("eos")

    def token_nl(self) -> int:
        return self._newline

    def pooling_type(self) -> int:
        return POOLINGS.index(self._inputs.pooling())

    @staticmethod
    def logits_to_logprobs(logits: Any, axis: int = -1) -> Floats:
        logits = np.asarray(logits, np.float64)
        result: Floats = (logits - np.logaddexp.reduce(logits, axis, keepdims=True)).astype("f4")
        return result

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_length(a, b)

    def __reduce__(self) -> tuple[Any, ...]:
        """As in the original, a copy loads the model anew."""
        return functools.partial(type(self), **self._given), (self.model_path,)

    def _embeddings(
        self, texts: list[Any], *, normalize: bool, truncate: bool
    ) -> list[PoolingRequest]:
        inputs, context = self._tokenized(texts), self.n_ctx()
        cut = Truncation(context, "right") if truncate else False  # As in the original.
        requests = self._inputs.embeddings(inputs, normalize=normalize, truncate=cut)
        if long := sum(isinstance(one, Sized) and len(one) > context for one in inputs):
            warn(f"{long} of {len(inputs)} texts were cut to the context of {context} tokens.")
        return requests


def _unwanted_rope_arguments(model_path: object, given: Mapping[str, Any]) -> list[str]:
    """Those of LangChain's RoPE defaults that would replace other values of the model.

    One that equals the model's value stays, because it is part of a saved state's identity.
    """
    own = {}
    if isinstance(model_path, str | os.PathLike) and os.path.isfile(model_path):
        with ModelFile(model_path) as file:
            keys = {**file.metadata, **given.get("kv_overrides", {})}
        prefix = f"{keys.get('general.architecture')}.rope."
        own = {
            "rope_freq_base": keys.get(prefix + "freq_base", 10000),
            "rope_freq_scale": keys.get(prefix + "scaling.factor")
            or keys.get(prefix + "scale_linear", 1),
        }
    defaults = {"rope_freq_base": 10000, "rope_freq_scale": 1}
    return [name for name, value in defaults.items() if given.get(name) == value != own.get(name)]


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:f}" if isinstance(value, float) else str(value)
