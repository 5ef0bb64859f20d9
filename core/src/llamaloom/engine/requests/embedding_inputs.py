"""Tokenizes and truncates the inputs of embedding and reranking, as sentence-transformers does."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...memory import common_length
from ...modelfile import TokenKind
from ...modelfile.embedding import RERANK_TEMPLATE, EmbeddingSettings, TruncationSide
from ..model import LoadedModel

_Piece = tuple[str, bool]
"""A part of an input, and whether it is literal: a special token spelled in it stays text."""


@dataclass(frozen=True)
class Truncation:
    """How an input that is too long is cut. What is None follows the model's settings."""

    length: int | None = None
    side: TruncationSide | None = None


@dataclass(frozen=True)
class EncodedInput:
    """The tokens of one text to embed, or of one pair to rerank."""

    tokens: list[int]
    unpooled: int = 0
    """How many of the first tokens belong to a prompt that pooling leaves out."""
    second: int | None = None
    """Where the second text of a pair starts."""


def embedding_settings(model: LoadedModel, prompt_name: str | None = None) -> EmbeddingSettings:
    metadata, source = model.file.metadata, str(model.file.path)
    return EmbeddingSettings.from_gguf(metadata, source=source, prompt_name=prompt_name)


class InputEncoder:
    """Turns the texts of one call into tokens. Without `truncate`, nothing is cut."""

    def __init__(
        self, model: LoadedModel, truncate: bool | Truncation, prompt_name: str | None = None
    ) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._settings = settings = embedding_settings(model, prompt_name)
        plan, tokenizer = model.runner.plan, model.tokenizer
        chosen = truncate if isinstance(truncate, Truncation) else Truncation()
        length = min(chosen.length or settings.max_seq_length or plan.context, plan.context)
        self._limit = length if truncate else None
        self._side = chosen.side or settings.truncation_side
        # A language model's control tokens mark turns, which a text to embed has no use for.
        self._reads_special = not plan.model.causal or plan.model.config.pooling is not None
        self._opening = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
        self._closing = [tokenizer.eos] if tokenizer.adds_eos and tokenizer.eos is not None else []

    def single(self, given: str | list[int]) -> EncodedInput:
        """One text to embed. Token ids are taken as they are, and only cut."""
        settings, unpooled = self._settings, 0
        if not isinstance(given, str):
            tokens = given
        elif settings.template is not None:
            return self._templated(settings.template, {"{text}": given})
        else:
            tokens = self._opening + self._encode(settings.default_prompt + given) + self._closing
            if settings.default_prompt and not settings.include_prompt:
                unpooled = len(self._opening + self._encode(settings.default_prompt))
        return EncodedInput(self._cut(tokens, len(self._opening), len(self._closing)), unpooled)

    def pairs(self, query: str, documents: Sequence[str]) -> list[EncodedInput]:
        """A reranker's inputs: its template, or start, query, separator, document and end."""
        if isinstance(template := self._model.file.metadata.get(RERANK_TEMPLATE), str):
            return [
                self._templated(template, {"{query}": query, "{document}": document})
                for document in documents
            ]
        end = [] if self._tokenizer.eos is None else [self._tokenizer.eos]
        separator = end * self._model.runner.definition.model.pair_separators
        asked, inputs = self._encode(self._settings.default_prompt + query), []
        for document in documents:
            first, second = asked, self._encode(document)
            if self._limit is not None:
                room = max(0, self._limit - len(self._opening + separator + end))
                sizes = _longest_first(len(first), len(second), room)
                first, second = self._keep(first, sizes[0]), self._keep(second, sizes[1])
            start = self._opening + first + separator
            inputs.append(EncodedInput(start + second + end, second=len(start)))
        return inputs

    def _templated(self, template: str, texts: Mapping[str, str]) -> EncodedInput:
        """Cutting keeps the template's end, where the model gives its result."""
        tokens = self._fill(template, texts)
        if self._limit is None or len(tokens) <= self._limit:
            return EncodedInput(tokens)
        one, other = (self._fill(template, dict.fromkeys(texts, text)) for text in ("a", "7"))
        return EncodedInput(self._cut(tokens, 0, common_length(one[::-1], other[::-1])))

    def _fill(self, template: str, texts: Mapping[str, str]) -> list[int]:
        """Only the template's own text gives control tokens."""
        if self._settings.strip:
            texts = {place: text.strip() for place, text in texts.items()}
        parts = re.split(f"({'|'.join(map(re.escape, texts))})", template)
        return self._tokenize([(texts.get(part, part), part in texts) for part in parts], True)

    def _encode(self, text: str) -> list[int]:
        return self._tokenize([(text, False)], self._reads_special)

    def _tokenize(self, pieces: Sequence[_Piece], special: bool) -> list[int]:
        if self._settings.do_lower_case:
            pieces = [part for piece in pieces for part in self._lowered(*piece)]
        text, literal = "", []
        for part, is_literal in pieces:
            if is_literal and part:
                literal.append((len(text), len(text) + len(part)))
            text += part
        return self._tokenizer.encode(text, special=special, literal=literal)

    def _lowered(self, text: str, literal: bool) -> list[_Piece]:
        """Special tokens keep their case. A capital sigma is lowered alike wherever it stands."""
        parts = [text] if literal else self._special_spellings.split(text)
        return [
            (part, False) if index % 2 else (part.replace("\u03a3", "\u03c3").lower(), True)
            for index, part in enumerate(parts)
        ]

    @functools.cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        vocabulary = self._tokenizer.vocabulary
        added = (vocabulary.kinds == int(TokenKind.USER_DEFINED)).nonzero()[0].tolist()
        spellings = [vocabulary.tokens[id] for id in (*self._tokenizer.control_tokens, *added)]
        longest_first = sorted(filter(None, spellings), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _cut(self, tokens: list[int], head: int, tail: int) -> list[int]:
        """The first `head` tokens and the last `tail` stay."""
        if self._limit is None or len(tokens) <= self._limit:
            return tokens
        end, room = len(tokens) - tail, max(0, self._limit - head - tail)
        return tokens[:head] + self._keep(tokens[head:end], room) + tokens[end:]

    def _keep(self, tokens: list[int], count: int) -> list[int]:
        return tokens[:count] if self._side == "right" else tokens[len(tokens) - count :]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths of a pair that is cut to `room`. The longer text loses first, to half or more."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
