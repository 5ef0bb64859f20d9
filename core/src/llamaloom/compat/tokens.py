"""The half of llama-cpp-python's `Llama` that deals in tokens: loading, eval, sample and state."""

import functools
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..api.callbacks import SomeCallbacks, make_callbacks
from ..api.companions import own_encoder, with_companions
from ..api.input_processor import InputProcessor, as_text, check_cache
from ..api.params import RequestDefaults
from ..config.engine import EngineOptions
from ..config.options import GenerationOptions
from ..config.validation import validate
from ..engine.model import LoadedModel
from ..engine.requests import state_transfer
from ..engine.requests.pooling_request import Pooling
from ..engine.state.format import State
from ..engine.state.prompt_cache import PromptCache
from ..errors import InputError, UnsupportedError, warn
from ..hub import fetch_model, local_model
from .arguments import load_options, named, passed_on
from .context import Context

_Self = TypeVar("_Self", bound="TokenModel")
_LENGTHS = ("context", "embedding")


class TokenModel:
    """The base of `TextModel`, with loading, tokenizing, eval, sampling and saved states."""

    _fallback_pooling: ClassVar[Pooling] = "mean"

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int | str = 0,
        split_mode: int | str = 1,
        main_gpu: int = 0,
        tensor_split: Sequence[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: Mapping[str, bool | int | float | str] | None = None,
        seed: int = 0xFFFFFFFF,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = -1,
        pooling_type: int = -1,
        attention_type: int = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        flash_attn: bool | None = None,
        op_offload: bool | None = None,
        swa_full: bool | None = None,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        lora_base: str | None = None,
        lora_scale: float = 1.0,
        lora_path: str | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: Callable[..., Any] | None = None,
        draft_model: object = None,
        tokenizer: Any = None,
        type_k: int | None = None,
        type_v: int | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        """Further keywords are load options, as `Engine` takes them.

        Every model can embed without `embedding`.
        """
        if not kwargs.pop("f16_kv", True):
            raise UnsupportedError(
                "f16_kv=False is no longer an argument. For a KV cache in F32, pass type_k=0 and "
                "type_v=0."
            )
        if lora_base:
            warn("lora_base has no effect: an adapter is never merged into the weights.")
        if lora_path and "lora" in kwargs:
            raise InputError("lora_path is one adapter, and lora several. Give one of the two.")
        rpc_servers = kwargs.pop("rpc_servers", None)  # Its name in older llama-cpp-python.
        options = validate(EngineOptions, load_options(locals()) | kwargs)
        if not isinstance(model_path, str | os.PathLike):
            raise InputError(f"model_path is {model_path!r:.40}. Give the path of a GGUF file.")
        if tokenizer is not None and not {"tokenize", "detokenize"} <= set(dir(tokenizer)):
            raise InputError(f"The tokenizer {tokenizer!r:.40} needs tokenize and detokenize.")
        if chat_handler is not None and not callable(chat_handler):
            raise InputError(f"chat_handler is {chat_handler!r:.40}. Give a function.")
        self._n_ctx = options.n_ctx
        defaults = RequestDefaults(
            pooling=named("pooling_type", pooling_type),
            fallback_pooling=self._fallback_pooling,
            file_sampling=False,  # As in llama-cpp-python, the methods' own defaults hold.
        )
        self._seed, self._seeding = _checked(seed), threading.Lock()
        self._own_tokenizer, self._no_perf = tokenizer, no_perf
        self.verbose, self.last_n_tokens_size = verbose, last_n_tokens_size
        self.chat_format, self.chat_handler, self.spm_infill = chat_format, chat_handler, spm_infill
        self.cache: PromptCache | None = None
        self.model_path = str(local_model(model_path, plugins=options.plugins, progress=verbose))
        if not vocab_only:
            options = with_companions(
                options, None if chat_handler else model_path, progress=verbose
            )
        self._model = LoadedModel(self.model_path, options, vocab_only=vocab_only)
        self._inputs = InputProcessor(self._model, defaults)
        self._context = Context(self._inputs, logits_all=logits_all)

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = True,
        cache_dir: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> _Self:
        """Load `repo[:quant]` from Hugging Face, or the file of it that matches `filename`.

        `local_dir` gets real files whatever `local_dir_use_symlinks` says, as in huggingface-hub.
        Unless a file or a folder is named, the repository's image encoder comes too.
        """
        if not isinstance(repo_id, str):
            raise InputError(f"repo_id is {repo_id!r:.40}. Give a name like 'owner/model'.")
        pins = validate(EngineOptions, {"plugins": kwargs.get("plugins", [])}).plugins
        path = fetch_model(
            repo_id,
            filename=filename,
            additional_files=additional_files or (),
            revision=revision,
            local_dir=None if local_dir is None else Path(local_dir),
            cache_dir=None if cache_dir is None else Path(cache_dir),
            plugins=pins,
            progress=kwargs.get("verbose", True),
        )
        chosen = filename or local_dir or cache_dir or kwargs.get("chat_handler")
        chosen = chosen or kwargs.get("vocab_only") or kwargs.get("mmproj")
        chosen = chosen or kwargs.get("optional_mmproj")
        if not chosen and kwargs.get("mmproj_auto", True):
            progress = kwargs.get("verbose", True)
            kwargs["optional_mmproj"] = own_encoder(
                repo_id, revision=revision, plugins=pins, progress=progress
            )
        return cls(path, **kwargs)

    def tokenize(self, text: str | bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """`add_bos` adds what the model expects around a text. `special` reads control tokens."""
        if self._own_tokenizer is not None:
            data = as_text(text).encode(errors="surrogateescape")
            return self._model.checked(self._own_tokenizer.tokenize(data, add_bos, special))
        return self._model.encode(as_text(text), add_special=add_bos, special=special)

    def set_seed(self, seed: int) -> None:
        """Make the sampling that follows repeat from run to run. -1 makes it differ."""
        self._seed = _checked(seed)
        self._context.restart_sampling()

    def set_cache(self, cache: PromptCache | None) -> None:
        """Keep each completion's state there, for prompts that start alike."""
        self.cache = check_cache(cache)

    def reset(self) -> None:
        """Empty the context, and forget the prompts that later ones would otherwise reuse."""
        self._context.become([])
        self._context.restart_sampling()
        self._model.loop.forget()

    def eval(self, tokens: Sequence[int]) -> None:
        """Add tokens to the context. A completion replaces it with its own."""
        self._context.extend(self._model.checked(tokens))

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.80,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: SomeCallbacks = None,
        grammar: object = None,
        idx: int | None = None,
    ) -> int:
        """A token to follow the context, or its token at `idx`. It is not added."""
        options = passed_on(locals(), "idx", "temp", "logits_processor") | {"temperature": temp}
        return self._sample(self._context, options, logits_processor, -1 if idx is None else idx)

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.80,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        stopping_criteria: SomeCallbacks = None,
        logits_processor: SomeCallbacks = None,
        grammar: object = None,
        penalize_nl: bool = True,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Tokens, end tokens included, until a criterion stops them or the context overflows.

        Without `reset`, `tokens` follow the context. Tokens that are sent to the generator follow
        the one that it gave last.
        """
        options = passed_on(
            locals(), "tokens", "reset", "temp", "stopping_criteria", "logits_processor"
        ) | {"temperature": temp}
        should_stop = make_callbacks(None, stopping_criteria).should_stop
        own = Context(self._inputs, logits_all=False)  # Other threads may be generating too.
        own.become(([] if reset else self._context.tokens) + self._model.checked(tokens))
        self._model.check_length(own.tokens, what="The prompt")
        while True:
            token = self._sample(own, options, logits_processor, -1)
            self._context.follow(own.tokens)
            if should_stop and should_stop(own.tokens, own.logits()):
                return
            sent = yield token
            own.extend([token, *self._model.checked(() if sent is None else sent)])

    def save_state(self) -> State:
        """The context, and the seed of the sampling to come if one was set."""
        self._context.restart_sampling()
        return state_transfer.save_state(self._model, *self._context.to_save(), seed=self._seed)

    def load_state(self, state: State) -> None:
        header = state_transfer.load_state(self._model, state)
        self._context.continue_from(header.tokens)
        self._context.restart_sampling()
        if header.seed is not None:
            self._seed = header.seed

    def close(self) -> None:
        """Free the weights, the KV cache and the threads now."""
        self._model.close()
        self._context.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_seed(self) -> int | None:
        with self._seeding:
            if (seed := self._seed) is not None:
                self._seed = int(np.random.default_rng([seed, 1 << 40]).integers(1 << 33, 1 << 62))
            return seed

    def _sample(
        self, context: Context, options: Mapping[str, Any], processors: SomeCallbacks, position: int
    ) -> int:
        options = {**options, "repeat_last_n": self.last_n_tokens_size}
        adjust = make_callbacks(processors, None, context.as_array).adjust
        with context.locked():
            logits = context.logits(position)
            if adjust:
                tokens = context.tokens if position == -1 else context.tokens[: position + 1]
                logits = adjust(tokens, logits.copy(), None)
            return context.chain(options, self._next_seed)(logits)

    def _bytes(
        self, tokens: Sequence[int], before: Sequence[int] | None, *, special: bool
    ) -> bytes:
        """Detokenize. With `before`, the tokens continue a text, and so keep any leading space."""
        if self._own_tokenizer is not None:
            return bytes(
                self._own_tokenizer.detokenize(tokens, prev_tokens=before, special=special)
            )
        decode = self._model.decode if before is None else self._model.pieces
        return decode(tokens, special=special)

    def _sizes(self) -> tuple[int, int]:
        """The context and the width. With `vocab_only`, what the arguments and the file say."""
        if not self._model.vocab_only:
            plan = self._model.runner.plan
            return plan.context, plan.model.config.width
        keys = self._model.file.metadata
        own = [keys.get(f"{keys.get('general.architecture')}.{k}_length", 0) for k in _LENGTHS]
        return self._n_ctx or own[0], own[1]

    def _special(self, role: str) -> int:
        """-1 if the model has none."""
        token: int | None = getattr(self._model.tokenizer, role)
        return -1 if token is None else token

    @functools.cached_property
    def _newline(self) -> int:
        return [-1, *self._model.tokenizer.encode("\n")][-1]


def _checked(seed: int) -> int | None:
    return validate(GenerationOptions, {"seed": seed}).seed
