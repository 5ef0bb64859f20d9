"""`InputProcessor`: the one path from a caller's inputs and options to the engine's requests."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..config.chat import ChatOptions
from ..engine.model import LoadedModel
from ..engine.requests import pooling_request
from ..engine.requests.embedding_inputs import Truncation
from ..engine.requests.generation import GenerationRequest, generations
from ..engine.requests.generation_params import Prompt
from ..engine.requests.pooling_request import Pooling, PoolingRequest
from ..engine.state.disk_cache import DiskCache
from ..engine.state.prompt_cache import PromptCache
from ..errors import InputError, UnsupportedError
from .media import Media
from .params import RequestDefaults, RequestParams, Settings, parse_params

if TYPE_CHECKING:
    from ..chat import Chat
    from ..engine.multimodal.vision_encoder import ImageInput, VisionEncoder

OWN_MEDIA = Media()
Text = str | Sequence[int]
"""A text, or its tokens."""
Messages = Sequence[Mapping[str, Any]]


class InputProcessor:
    """Makes a model's requests: options become `params`, and each input a tokenized `prompt`.

    `generations`, `embeddings` and `rankings` give requests that are ready to be submitted.
    """

    def __init__(self, model: LoadedModel, defaults: RequestDefaults) -> None:
        self.model, self.defaults = model, defaults

    @functools.cached_property
    def chat(self) -> "Chat":
        """The chat template, which is compiled when it is first needed."""
        from ..chat import Chat

        model, source, origin = self.model, self.defaults.template, self.defaults.template_file
        return Chat(model.tokenizer, model.file, model.plugins, template=source, origin=origin)

    def params(self, options: Settings, *, chat: bool = False) -> RequestParams:
        return parse_params(self.model, options, self.defaults, chat=chat)

    def prompt(
        self, given: Any, params: RequestParams, media: Media = OWN_MEDIA, cache_salt: str = ""
    ) -> Prompt:
        """The prompt for messages if `params` are a chat's, and otherwise for a text."""
        if params.chat:
            return self.chat_prompt(
                with_images(given, params.images), params.chat, media, cache_salt
            )
        if params.images:
            return self.image_prompt(given, params.images, media)
        return self.text_prompt(given)

    def generations(
        self,
        prompts: Sequence[Prompt],
        params: RequestParams,
        *,
        stream: bool = False,
        cache: PromptCache | None = None,
    ) -> list[GenerationRequest]:
        if isinstance(cache, DiskCache) and self.model.cache_folder:
            raise InputError("The model has a cache_dir, and takes no DiskCache too. Give one.")
        if cache is not None:  # The weights are hashed here, and not on the engine's thread.
            self.model.identity(self.model.scales(params.sampling.options.lora))
        sampling = replace(params.sampling, stream=stream, cache=cache)
        return generations(self.model, prompts, sampling)

    def pooling(self, asked: Pooling | None = None) -> Pooling:
        """The pooling that applies: the call's, the default, the file's, or the fallback."""
        chosen = asked or self.defaults.pooling or pooling_request.own_pooling(self.model)
        return chosen or self.defaults.fallback_pooling

    def embeddings(
        self,
        texts: Sequence[Any],
        pooling: Pooling | None = None,
        *,
        normalize: bool,
        truncate: bool | Truncation,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> list[PoolingRequest]:
        for index, text in enumerate(texts):
            if not isinstance(text, Iterable):
                raise InputError(f"The input at index {index} is {text!r:.40}. Give a text.")
        model = self.model
        inputs = [as_text(t) if isinstance(t, str | bytes) else model.checked(t) for t in texts]
        return pooling_request.embeddings(
            model,
            inputs,
            pooling=self.pooling(pooling),
            normalize=normalize,
            truncate=truncate,
            prompt_name=prompt_name,
            dimensions=dimensions,
        )

    def rankings(
        self, query: str, documents: Sequence[str], *, truncate: bool | Truncation
    ) -> list[PoolingRequest]:
        texts = list(map(as_text, documents))
        return pooling_request.pairs(self.model, as_text(query), texts, truncate=truncate)

    def text_prompt(self, prompt: Text) -> Prompt:
        """Tokenize a text prompt, which may spell control tokens."""
        model = self.model
        if isinstance(prompt, str | bytes):
            tokens, bos = model.encode(text := as_text(prompt), special=True), model.tokenizer.bos
            return Prompt(tokens if tokens or bos is None else [bos], text)
        if isinstance(prompt, Mapping):
            raise InputError(f"The prompt is {prompt!r:.40}. Give a text, or chat with messages.")
        if not isinstance(prompt, Iterable):
            raise InputError(f"The prompt is {prompt!r:.40}. Give a text or token ids.")
        return Prompt(model.checked(prompt))

    def chat_prompt(
        self, messages: Any, options: ChatOptions, media: Media = OWN_MEDIA, cache_salt: str = ""
    ) -> Prompt:
        """Render and tokenize messages. The prompt's `reply` is the chat's `Turn`."""
        from ..chat.images import take_images

        chat, (messages, sources) = self.chat, take_images(messages)
        prepare = functools.partial(chat.prepare, messages, options, cache_salt=cache_salt)
        if not sources:
            turn = prepare()
            return Prompt(turn.tokens, reply=turn)
        encoder, images = self._load_images(sources, media)
        layouts = [one.layout for one in images]
        turn = prepare(layouts=layouts, placeholders=encoder.placeholders)
        tokens, image_spans = encoder.expand_placeholders(turn.tokens, images)
        return Prompt(tokens, reply=turn, image_spans=image_spans)

    def image_prompt(self, text: Any, sources: Sequence[Any], media: Media = OWN_MEDIA) -> Prompt:
        """A prompt with an image at each placeholder, or with all of them first if it has none."""
        from ..chat.images import MARK, encode_around

        named = [(f"The image at index {index}", one) for index, one in enumerate(sources)]
        tokenizer, (encoder, images) = self.model.tokenizer, self._load_images(named, media)
        marked = text = as_text(text)
        for placeholder in (*encoder.placeholders, "<__media__>"):
            marked = marked.replace(placeholder, MARK)
        marked = marked if MARK in marked else MARK * len(images) + marked
        encode = functools.partial(tokenizer.encode, special=True)
        tokens, bos = encode_around(marked, [one.layout for one in images], encode), tokenizer.bos
        opening = [bos] if tokenizer.adds_bos and bos is not None and tokens[0] != bos else []
        tokens, image_spans = encoder.expand_placeholders(opening + tokens, images)
        return Prompt(tokens, text, image_spans=image_spans)

    def infill_prompt(
        self,
        prefix: list[int],
        suffix: list[int],
        *,
        suffix_first: bool,
        context: Sequence[int] = (),
    ) -> Prompt:
        """A fill-in-the-middle prompt."""
        tokenizer = self.model.tokenizer
        if not tokenizer.infill:
            raise UnsupportedError(
                "This model has no tokens for filling in a middle. Use a code model."
            )
        opening = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
        before = [tokenizer.infill[0], *prefix[prefix[:1] == [tokenizer.bos] :]]
        after = [tokenizer.infill[1], *suffix]
        middle = after + before if suffix_first else before + after
        return Prompt([*opening, *context, *middle, tokenizer.infill[2]])

    def continuation(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a text that goes on from another, without the space that starts one."""
        if not self.model.tokenizer.adds_space:
            return encode(text)
        tokens, newline = encode("\n" + text), self.model.tokenizer.encode("\n")[-1:]
        return tokens[tokens.index(*newline) + 1 :] if newline and newline[0] in tokens else tokens

    def _load_images(
        self, sources: Sequence[tuple[str, Any]], media: Media
    ) -> tuple["VisionEncoder", list["ImageInput"]]:
        if (encoder := self.model.vision_encoder) is None:
            raise UnsupportedError(
                f"{self.model.file.path.name} was loaded without an image encoder, so it takes no "
                "images. If it has one, name that (--mmproj)."
            )
        images, tokens = [], 0
        for name, source in sources:
            images.append(encoder.prepare(media.read(source, name), name))
            tokens += sum(tile.rows * tile.columns for tile in images[-1].tiles)
            self.model.check_length(range(tokens), what=f"{name}, with any before it,")
        return encoder, images


def check_cache(cache: object) -> PromptCache | None:
    if cache is not None and not isinstance(cache, PromptCache):
        raise InputError(f"The cache is {cache!r:.40}. Give a RAM cache, a disk cache or None.")
    return cache


def as_text(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        raise InputError(f"Expected a str or bytes, not {text!r:.40}.")
    return text


def listed(inputs: Any, *, chat: bool = False) -> tuple[list[Any], bool]:
    """One input or several as a list, and whether it was one. An empty list is no inputs."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], True
    items = list(inputs)
    single = bool(items) and isinstance(items[0], Mapping if chat else int | np.integer)
    return [items] if single else items, single


def with_images(messages: Any, images: Sequence[Any]) -> Any:
    """Before the content of the last message. What is no list of messages is left to be refused."""
    match [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
        case [*earlier, {"content": str() | list() as content} as last] if images:
            parts: list[Any] = [{"type": "image", "image": image} for image in images]
            rest = ([content] if content else []) if isinstance(content, str) else content
            return [*earlier, {**last, "content": parts + rest}]
    if images:
        raise InputError("images go with a last message that has a content.")
    return messages
