"""What a generation request is made from: its prompt, its options and its callbacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...config.options import RequestOptions
from ...hookspecs import Sampler
from ..decoding.replies import Outline, ReplyForm
from ..multimodal.image_spans import ImageSpan
from ..results import Completion
from ..state.prompt_cache import PromptCache
from .base import Floats

if TYPE_CHECKING:
    from .generation import GenerationRequest


@dataclass(frozen=True)
class Callbacks:
    """A caller's hooks into generation. The first two get the tokens so far and the logits."""

    adjust: Callable[[list[int], Floats, int | None], Floats] | None = None
    """Changes the logits. Its last argument is the output's length so far, if that is known."""
    should_stop: Callable[[list[int], Floats], bool] | None = None
    piece: Callable[[list[int]], bytes] | None = None
    """The bytes of the last of some tokens, in place of the tokenizer's."""
    started: Callable[["GenerationRequest"], None] | None = None
    finished: Callable[[Completion], None] | None = None


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, with its images and the form of its reply."""

    tokens: list[int]
    text: str | None = None
    """What the tokens were made from, if they were."""
    given: int = 0
    """How many of the first tokens need no log-probability."""
    reply: ReplyForm | None = None
    """How a chat's reply is parsed."""
    image_spans: Sequence[ImageSpan] = ()
    """The images, in whose places `tokens` has pad tokens."""
    outline: Outline | None = None
    """Where a chat's messages are. `generations` finds that out if it is needed."""


@dataclass(frozen=True)
class SamplingParams:
    """The options, samplers and callbacks that the requests of a group share."""

    options: RequestOptions
    samplers: Sequence[Sampler]
    callbacks: Callbacks = Callbacks()
    cache: PromptCache | None = None
    stream: bool = False
    progress: bool = False
    """Post an empty chunk after each prefill chunk."""
    after_sampling: bool = False
    """Log-probabilities are among the candidates that the samplers leave."""
    output_type: Any = None
    """What `Completion.parsed` reads the answer as. `Any` is plain JSON."""
