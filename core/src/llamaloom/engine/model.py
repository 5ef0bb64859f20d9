"""A loaded model, to which requests are submitted."""

import functools
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from ..config.adapters import Selection
from ..config.engine import EngineOptions
from ..config.options import LoadOptions
from ..errors import (
    ComputeError,
    ContextOverflowError,
    InputError,
    LlamaloomError,
    StateError,
    UnsupportedError,
    did_you_mean,
    warn,
)
from ..hub.projectors import warn_of_unusable_encoder
from ..modelfile import ModelFile
from ..modelfile.damage import refuse_damage
from ..modelfile.digest import WeightsDigest
from ..plugins import Plugins, installed_plugins
from ..runtime.base_runner import closed
from ..runtime.planning.plan import ModelTraits
from ..runtime.planning.scheduler import PlannedModel, make_tokenizer
from ..runtime.runner import ModelRunner, check_tokens
from .decoding.sampling_defaults import SamplingDefaults, read_sampling_defaults
from .loop import EngineLoop
from .lora import Scales, identity_with, select
from .planning import plan_model
from .requests.base import Request, RequestGroup
from .speculative.loader import make_speculator
from .speculative.speculator import Speculator
from .state.disk_sequence import DiskScope, arithmetic_of
from .state.folder import CacheFolder
from .state.format import StateIdentity, identify

if TYPE_CHECKING:
    from .multimodal.vision_encoder import VisionEncoder

_ABSENT = {
    "logits": "is an embedding or reranking model, and cannot generate. Use a language model.",
    "scores": "has no classifier, so it cannot rank. Use a reranking model.",
}


def require_result(file: ModelFile, known: Collection[str], name: str) -> None:
    if not isinstance(name, str) or name not in known:
        hint = f"has no result named {name!r}.{did_you_mean(str(name), known)}"
        raise InputError(f"{file.path} {_ABSENT.get(str(name), hint)}")


def _check_attention(file: ModelFile, model: ModelTraits, asked: str) -> None:
    if model.is_encoder_decoder or model.causal != (asked == "causal"):
        raise UnsupportedError(
            f"The attention of {file.path} cannot be made {asked}. Leave that option out."
        )


class LoadedModel:
    """A model with its tokenizer, runner and engine loop.

    Speculative decoding and the vision encoder need `options` to be `EngineOptions`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: LoadOptions,
        *,
        vocab_only: bool = False,
        plugins: Plugins | None = None,
    ) -> None:
        self.plugins = (plugins or installed_plugins()).pinned(options.plugins)
        with ModelFile(path, overrides=options.kv_overrides, shards=options.shards) as self.file:
            if options.check_tensors:
                refuse_damage(self.file)
            planned = None if vocab_only else plan_model(self.file, self.plugins, options)
            try:
                if planned and options.attention:
                    _check_attention(self.file, planned.plan.model, options.attention)
                self.tokenizer = make_tokenizer(self.file, self.plugins, options.tokenizer)
                self._identity = identify(self.file, planned, options) if planned else ""
                self._weights = WeightsDigest(self.file) if planned else None
            except BaseException:
                if planned:
                    planned.machine.close()
                raise
            self._runner = self._start(planned, options) if planned else None
        self.vocab_only, self._closed = vocab_only, False
        self.vocab_size = len(self.tokenizer.vocabulary.tokens)
        self._options, self._attaching = options, threading.Lock()
        self.vision_encoder: VisionEncoder | None = None
        self._loop: EngineLoop | None = None
        self.cache_folder: CacheFolder | None = None
        self._used_folders: weakref.WeakSet[CacheFolder] = weakref.WeakSet()
        if self._runner:
            try:
                speculator = self._load_companions()
                if isinstance(options, EngineOptions) and options.cache_dir:
                    self._open_cache_folder(options.cache_dir, options.cache_disk << 20)
            except BaseException:
                self._runner.close()
                raise
            self._loop = EngineLoop(
                self._runner,
                speculator,
                self.tokenizer.end_tokens,
                max_queue=options.max_queue,
                overlap=self._runner.asynchronous if options.overlap is None else options.overlap,
            )

    @property
    def runner(self) -> ModelRunner:
        """The model runner. Run batches on it directly only while no request is submitted."""
        if self._runner is None:
            raise self._no_weights()
        return self._runner

    @functools.cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        return read_sampling_defaults(self.file, self.plugins)

    def identity(self, scales: Scales | None) -> StateIdentity:
        """The digests that tell its saved states from those of other models and adapters.

        The first call may read every weight.
        """
        runner = self.runner
        encoder = self.vision_encoder.weights_digest.hexdigest if self.vision_encoder else None
        assert self._weights
        limit = runner.plan.model.short_rope_limit
        own = StateIdentity(self._identity, self._weights.hexdigest(), encoder, limit)
        return identity_with(own, runner.definition.adapters, scales or runner.scales)

    def scales(self, chosen: Selection | None) -> Scales:
        """The LoRA scales of a selection, or with None those that the model was loaded with."""
        return (
            self.runner.scales
            if chosen is None
            else select(self.runner.definition.adapters, chosen)
        )

    def load_vision_encoder(self, path: str | os.PathLike[str], *, offload: bool = True) -> None:
        """Load a vision encoder, unless that one is loaded."""
        from .multimodal.vision_encoder import VisionEncoder

        assert isinstance(self._options, EngineOptions)
        options = self._options.model_copy(update={} if offload else {"mmproj_offload": False})
        with self._attaching:
            if not self.vision_encoder:
                self.vision_encoder = VisionEncoder(
                    path, self.runner, self.tokenizer, self.plugins, options
                )
            elif self.vision_encoder.path != os.fspath(path):
                raise InputError(
                    f"The model has the vision encoder {self.vision_encoder.path} already."
                )

    @property
    def loop(self) -> EngineLoop:
        if self._loop is None:
            raise self._no_weights()
        return self._loop

    def submit(self, requests: Sequence[Request]) -> RequestGroup:
        for request in requests:
            request.scales = request.scales or self.runner.scales
            request.short_rope_limit = self.runner.plan.model.short_rope_limit
            request.choose_rope()
            if (folder := request.cache_folder or self.cache_folder) and request.uses_prefix_cache:
                request.disk_scope = self._disk_scope(folder, request)
        return self.loop.submit(requests)

    def run(self, requests: Sequence[Request]) -> None:
        """Wait until they have all ended."""
        for _ in self.submit(requests):
            pass

    async def arun(self, requests: Sequence[Request]) -> None:
        async for _ in self.submit(requests):
            pass

    def encode(
        self,
        text: str,
        *,
        add_special: bool = True,
        special: bool = False,
        literal: Sequence[tuple[int, int]] = (),
    ) -> list[int]:
        """Tokens, with the BOS and EOS that the model expects around a text if `add_special`."""
        tokenizer = self.tokenizer
        tokens = tokenizer.encode(text, special=special, literal=literal)
        bos, eos = tokenizer.bos, tokenizer.eos
        if add_special and tokenizer.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        if add_special and tokenizer.adds_eos and eos is not None:
            tokens.append(eos)
        return tokens

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> bytes:
        """A whole text, without the space that encoding put before it."""
        text = self.pieces(tokens, special=special)
        return text.removeprefix(b" ") if self.tokenizer.adds_space else text

    def pieces(self, tokens: Iterable[int], *, special: bool = False) -> bytes:
        return b"".join(self.tokenizer.piece(t, special=special) for t in self.checked(tokens))

    def checked(self, tokens: Iterable[int]) -> list[int]:
        """Copy token ids into a list, and check that they are in the vocabulary."""
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise InputError(f"Expected token ids, not {tokens!r:.40}.")
        tokens = list(tokens)
        check_tokens(tokens, self.vocab_size)
        return list(map(int, tokens))

    def require(self, name: str) -> None:
        if self._closed:
            raise closed()
        require_result(self.file, self.runner.plan.signature.shapes, name)

    def check_length(self, tokens: Sequence[int], *, what: str, spare: int = 0) -> None:
        """`spare` is the room that must be left for the output."""
        context = self.runner.plan.context
        if not tokens:
            raise InputError(f"{what} is empty, and the model has no start token. Give a text.")
        if len(tokens) + spare > context:
            table = self.runner.plan.signature.limits.get("positions")
            remedy = "" if table == context else ", or raise the context size (-c, n_ctx)"
            error = ContextOverflowError(
                f"{what} has {len(tokens)} tokens, but the context holds {context}"
                f"{', answer included' if spare else ''}. Shorten it{remedy}."
            )
            error.tokens, error.context = len(tokens), context
            raise error

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
        for folder in list(self._used_folders):
            folder.writer.flush()
        self._closed = True
        self.tokenizer.release()
        if self._weights and self._runner:
            for digest in self._weights, *(one.weights for one in self._runner.definition.adapters):
                digest.close()

    @functools.cached_property
    def _arithmetic(self) -> str:
        return arithmetic_of(self.runner.plan, self.plugins)

    def _disk_scope(self, folder: CacheFolder, request: Request) -> DiskScope:
        self._used_folders.add(folder)
        encoder = self.vision_encoder.arithmetic if self.vision_encoder else ""
        identity, salt = self.identity(request.scales), str(request.cache_salt or "")
        return DiskScope(folder, identity, self._arithmetic, encoder, salt)

    def _open_cache_folder(self, path: str, capacity_bytes: int) -> None:
        """Do all that is slow now, so that no request waits for it."""
        runner = self.runner
        if not runner.plan.model.decoder_only:
            warn(f"cache_dir has no effect on {self.file.path.name}, which reuses no prefix.")
            return
        self.cache_folder = CacheFolder(path, capacity_bytes)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise StateError(
                f"{path} cannot hold a cache: it is not writable. Name another folder."
            )
        self.cache_folder.refresh()
        if encoder := self.identity((1.0,) * len(runner.scales)).encoder:
            encoder()

    def _start(self, planned: PlannedModel, options: LoadOptions) -> ModelRunner:
        """Load the weights. An MTP layer that no option asked for must not make that fail."""
        try:
            return ModelRunner(self.file, planned)
        except (ComputeError, MemoryError):
            asked = not isinstance(options, EngineOptions) or options.names_draft_head
            if asked or not planned.definition.head:
                raise
        without = options.model_copy(update={"mtp": False})
        return ModelRunner(self.file, plan_model(self.file, self.plugins, without))

    def _load_companions(self) -> Speculator | None:
        if not isinstance(options := self._options, EngineOptions):
            return None
        if (encoder := options.encoder_path()) is not None:
            try:
                self.load_vision_encoder(encoder)
            except LlamaloomError as error:
                if options.needs_encoder():
                    raise
                warn_of_unusable_encoder(error)
        return make_speculator(self.runner, self.tokenizer, self.plugins, options)

    def _no_weights(self) -> InputError:
        return InputError(
            f"{self.file.path} was loaded with vocab_only, so it cannot run. Load it without."
        )
