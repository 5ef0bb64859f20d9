"""`Llama`: a model behind the interface that llama-cpp-python's users know."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.options import GenerationOptions, LoadOptions
from ..config.validation import validate
from ..engine.generation import Generation
from ..engine.model import LoadedModel
from ..engine.sampling import configure_samplers
from ..errors import InputError
from ..hub import fetch_model, local_model
from . import arguments
from .arguments import Callback
from .completion import Completion, CompletionChunk, CreateCompletionResponse


class Llama:
    """A GGUF model, or a folder of safetensors that is converted on first use.

    Arguments that llama-cpp-python has and this class does not list are accepted at their
    defaults, and raise `UnsupportedError` otherwise. With `verbose`, progress and timings go to
    standard error.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int = 0,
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
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        flash_attn: bool | None = None,
        type_k: int | None = None,
        type_v: int | None = None,
        kernels: bool = True,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        given = {
            "n_gpu_layers": n_gpu_layers,
            "use_mmap": use_mmap,
            "use_mlock": use_mlock,
            "kv_overrides": kv_overrides or {},
            "n_ctx": n_ctx,
            "n_batch": n_batch,
            "n_ubatch": n_ubatch,
            "n_threads": n_threads or 0,
            "n_threads_batch": n_threads_batch or 0,
            "rope_scaling": arguments.rope_scaling_name(rope_scaling_type),
            "rope_freq_base": rope_freq_base,
            "rope_freq_scale": rope_freq_scale,
            "yarn_ext_factor": yarn_ext_factor,
            # These three defaults are not a wish to override a model that has other values.
            "yarn_attn_factor": -1 if yarn_attn_factor == 1 else yarn_attn_factor,
            "yarn_beta_fast": -1 if yarn_beta_fast == 32 else yarn_beta_fast,
            "yarn_beta_slow": -1 if yarn_beta_slow == 1 else yarn_beta_slow,
            "yarn_orig_ctx": yarn_orig_ctx,
            "flash_attn": flash_attn,
            "cache_type_k": arguments.cache_type_name("type_k", type_k),
            "cache_type_v": arguments.cache_type_name("type_v", type_v),
            "kernels": kernels,
            **arguments.without_pending(kwargs, arguments.PENDING_LOAD_ARGUMENTS),
        }
        options = validate(LoadOptions, given)
        if not isinstance(model_path, str | os.PathLike):
            raise InputError(f"model_path is {model_path!r:.40}. Give the path of a GGUF file.")
        self.set_seed(seed)
        self.model_path = str(local_model(model_path, progress=verbose))
        self._report_timings = verbose and not no_perf
        self._last_n_tokens_size = last_n_tokens_size
        self._model = LoadedModel(self.model_path, options, vocab_only=vocab_only)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        *,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> "Llama":
        """Load `repo[:quant]` from Hugging Face, or the file of it that matches `filename`."""
        if not isinstance(repo_id, str):
            raise InputError(f"repo_id is {repo_id!r:.40}. Give a name like 'owner/model'.")
        # huggingface-hub always writes real files there.
        kwargs.pop("local_dir_use_symlinks", None)
        path = fetch_model(
            repo_id,
            filename=filename,
            additional_files=additional_files or (),
            revision=revision,
            local_dir=None if local_dir is None else Path(local_dir),
            cache_dir=None if cache_dir is None else Path(cache_dir),
            progress=kwargs.get("verbose", True),
        )
        return cls(path, **kwargs)

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        *,
        model: str | None = None,
        stopping_criteria: Callback | Sequence[Callback] | None = None,
        logits_processor: Callback | Sequence[Callback] | None = None,
        **kwargs: Any,
    ) -> CreateCompletionResponse | Iterator[CompletionChunk]:
        """Continue a text or a list of tokens. No chat template is applied.

        A `max_tokens` of None, 0 or -1 means until the model stops or the context is full.
        Further keywords are options of sampler plugins.
        """
        kwargs |= {"suffix": suffix, "typical_p": typical_p, "logprobs": logprobs}
        sampling = {
            "temperature": temperature,
            "top_p": top_p,
            "min_p": min_p,
            "top_k": top_k,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "repeat_penalty": repeat_penalty,
            "repeat_last_n": self._last_n_tokens_size,
            **arguments.without_pending(kwargs, arguments.PENDING_COMPLETION_ARGUMENTS),
        }
        limits = {
            "max_tokens": max_tokens or -1,
            "stop": [stop] if isinstance(stop, str) else stop or [],
            "seed": int(self._seeds.integers(1 << 62)) if seed is None else seed,
        }
        generation = Generation(
            self._model,
            self._prompt_tokens(prompt),
            validate(GenerationOptions, limits),
            configure_samplers(self._model.plugins, sampling),
            arguments.make_callbacks(logits_processor, stopping_criteria),
        )
        echoed = ""
        if echo:
            echoed = prompt if isinstance(prompt, str) else str(self.detokenize(generation.tokens))
        completion = Completion(generation, model=model or self.model_path, echo=echoed)
        if stream:
            return self._stream(completion, generation)
        with self._model.lock:
            response = completion.whole()
        self._report(generation)
        return response

    __call__ = create_completion

    def tokenize(self, text: str | bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """`add_bos` adds what the model expects around a text. `special` reads control tokens."""
        return self._model.encode(arguments.as_text(text), add_special=add_bos, special=special)

    def detokenize(
        self, tokens: Sequence[int], decode: bool = True, *, special: bool = False
    ) -> str | bytes:
        """The text of tokens, or its bytes if not `decode`. `special` shows control tokens."""
        data = self._model.decode(tokens, special=special)
        return data.decode(errors="replace") if decode else data

    def set_seed(self, seed: int) -> None:
        """Make the completions that follow repeat from run to run. -1 makes them differ."""
        self._seeds = np.random.default_rng(validate(GenerationOptions, {"seed": seed}).seed)

    def reset(self) -> None:
        """Forget the last completion, whose start the next one would otherwise reuse."""
        self._model.truncate(0)

    @property
    def n_ctx(self) -> int:
        return self._model.runner.plan.context

    @property
    def n_embd(self) -> int:
        return int(self._model.runner.plan.model.config.width)

    @property
    def n_vocab(self) -> int:
        return self._model.vocab_size

    @property
    def token_bos(self) -> int:
        """-1 if the model has none."""
        return -1 if self._model.tokenizer.bos is None else self._model.tokenizer.bos

    @property
    def token_eos(self) -> int:
        """-1 if the model has none."""
        return -1 if self._model.tokenizer.eos is None else self._model.tokenizer.eos

    def close(self) -> None:
        """Free the weights, the KV memory and the threads now."""
        self._model.close()

    def __enter__(self) -> "Llama":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt_tokens(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if isinstance(prompt, str | bytes):
            tokens = self.tokenize(prompt, special=True)
            return tokens if tokens or self.token_bos < 0 else [self.token_bos]
        try:
            return list(prompt)
        except TypeError:
            raise InputError(f"The prompt is {prompt!r:.40}. Give a text or token ids.") from None

    def _stream(self, completion: Completion, generation: Generation) -> Iterator[CompletionChunk]:
        yield from completion.chunks()
        self._report(generation)

    def _report(self, generation: Generation) -> None:
        if self._report_timings:
            print(generation.timings, file=sys.stderr)
