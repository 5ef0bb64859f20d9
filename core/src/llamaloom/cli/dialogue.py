"""`Dialogue`: the conversation of `llamaloom run`, and its plain output."""

import base64
import bisect
import contextlib
import mimetypes
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from ..api.input_processor import OWN_MEDIA, InputProcessor
from ..api.params import Settings
from ..engine.multimodal.image_spans import has_image_tokens
from ..engine.requests.generation_params import Prompt
from ..engine.results import Chunk, Completion, describe_speed
from ..errors import ContextOverflowError, InputError
from ..modelfile.images import read_image
from ..system.terminal import escape_controls
from . import say
from .prompt_file import PromptFile

Message = dict[str, Any]
MAX_RESERVED = 4096
"""The most tokens that are kept free for an answer by leaving out turns."""


class Turn(NamedTuple):
    """A user's message and its answer, in OpenAI's form."""

    question: Message
    answer: Message


class Display(Protocol):
    """Where answers and remarks about them go."""

    def stream(self, chunks: Iterable[Chunk]) -> None: ...
    def note(self, text: str) -> None: ...


class PlainDisplay:
    """Writes the answer to standard output as it is, and all else to standard error."""

    def stream(self, chunks: Iterable[Chunk]) -> None:
        # Standard error lets progress bars move the cursor, and reasoning must not pass for one.
        shown: Callable[[str], str] = escape_controls if sys.stderr.isatty() else str
        reasoning = False
        for chunk in chunks:
            print(shown(chunk.reasoning_content), end="", file=sys.stderr, flush=True)
            reasoning |= bool(chunk.reasoning_content)
            if reasoning and (chunk.text or chunk.completion):
                print("\n", file=sys.stderr)
                reasoning = False
            print(chunk.text, end="", flush=True)
        print(flush=True)

    def note(self, text: str) -> None:
        say(text)


class Dialogue:
    """Keeps a conversation's turns, and streams each answer to a display."""

    def __init__(
        self, inputs: InputProcessor, system: str | None, saved: PromptFile | None, *, chat: bool
    ) -> None:
        self._inputs, self._saved, self.model = inputs, saved, inputs.model
        self.params = inputs.params({}, chat=chat)
        self.settings: Settings = {}
        """Options over those of the flags."""
        self.display: Display = PlainDisplay()
        self.system, self.timed = system, True
        self.truncates = False
        """Whether a full context leaves out the oldest turns. Otherwise it is an error."""
        self.clear()

    def clear(self) -> None:
        self.turns: list[Turn] = []
        self.images: list[str] = []
        self.documents: list[str] = []
        """These and the images go with the next message."""
        self._unanswered: Message | None = None
        self._left_out = 0

    def configure(self, settings: Settings) -> None:
        self.params, self.settings = self._inputs.params(settings, chat=True), settings

    def attach_image(self, source: str) -> None:
        if self.model.vision_encoder is None:
            raise InputError("Images need an encoder (--mmproj).")
        if not source:
            raise InputError("Write the image's path after /image.")
        self.images.append(image_url(source))

    def answer(self, text: str) -> bool:
        """Return False if Ctrl-C cut the answer short. What was said of it stays in the history."""
        images, text = self.images, "\n\n".join([*self.documents, text])
        self.images, self.documents = [], []
        if not self.params.chat:
            prompt = self._inputs.prompt(text, replace(self.params, images=images))
            return _finished(self._generate(prompt))
        parts: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        content = [*parts, {"type": "text", "text": text}] if images else text
        return self._ask({"role": "user", "content": content})

    def retry(self) -> None:
        """Answer the last message again. Its answer is replaced only by a finished one."""
        if self._unanswered:
            self._ask(self._unanswered)
            return
        if not self.turns:
            raise InputError("There is no message to answer again.")
        question = self.turns[-1].question
        answer = self._generate(self._prompt(self.turns[:-1], question))
        if _finished(answer):
            self.turns[-1] = Turn(question, answer.message)
        else:
            self.display.note("the earlier answer stays")

    def undo(self) -> str:
        """Take back the last thing that was added, and say what that was."""
        if self.images or self.documents:
            self.images, self.documents = [], []
            return "the attachments"
        self._left_out = 0
        if self._unanswered:
            self._unanswered = None
            return "the unanswered message"
        if not self.turns:
            raise InputError("There is nothing to undo.")
        self.turns.pop()
        return "the last message and its answer"

    def resume(self, tokens: list[int]) -> bool:
        if has_image_tokens(tokens):
            raise InputError("The saved prompt has images. Give it again, with -p and --image.")
        return _finished(self._generate(Prompt(list(tokens))))

    def messages(self, turns: Iterable[Turn]) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *(message for turn in turns for message in turn)]

    def _ask(self, question: Message) -> bool:
        self._unanswered = question
        answer = self._generate(self._prompt(self.turns, question))
        if answer.text or _finished(answer):
            self.turns.append(Turn(question, answer.message))
            self._unanswered = None
        return _finished(answer)

    def _prompt(self, turns: list[Turn], question: Message) -> Prompt:
        """The prompt for a question, without the oldest turns if the answer needs their room."""

        def since(start: int) -> Prompt:
            return self._inputs.prompt([*self.messages(turns[start:]), question], self.params)

        def fitting(start: int, room: int) -> Prompt | None:
            with contextlib.suppress(ContextOverflowError):
                return prompt if len((prompt := since(start)).tokens) <= room else None
            return None

        options, context = self.params.sampling.options, self.model.runner.plan.context
        if not self.truncates or options.context_shift:
            return since(0)
        wanted = options.max_tokens if options.max_tokens > 0 else context
        room = context - min(wanted, context // 4, MAX_RESERVED)
        if whole := fitting(self._left_out, room):
            return whole
        # A new first turn costs a whole prefill, so make room for several turns at once.
        start = bisect.bisect_left(
            range(len(turns)), True, self._left_out, key=lambda n: bool(fitting(n, room * 3 // 4))
        )
        prompt = since(start)
        self.model.check_length(prompt.tokens, what="The message", spare=1)
        if start > self._left_out:
            oldest = "turn is" if start == 1 else f"{start} turns are"
            self.display.note(f"the context of {context} is full: the oldest {oldest} left out")
        self._left_out = start
        return prompt

    def _generate(self, prompt: Prompt) -> Completion:
        [request] = self._inputs.generations([prompt], self.params, stream=True)
        call = self.model.submit([request])
        with _on_interrupt(call.cancel):
            self.display.stream(call)
        answer, context = request.completion, self.model.runner.plan.context
        if answer.finish_reason == "length" and len(request.tokens) + 1 >= context:
            self.display.note(f"the answer was cut off: the context of {context} is full (see -c)")
        if self.timed:
            self.display.note(describe_speed(answer))
        if self._saved and (answer.tokens or _finished(answer)):
            self._saved.update(self.model, prompt, request.tokens)
        return answer


def image_url(source: str) -> str:
    """The image at a path or a URL, as a data URL."""
    name = f"The image {source!r:.100}"
    data: bytes = OWN_MEDIA.read(os.path.expanduser(source), name)
    read_image(data, name=name)  # So that a bad one is reported at once, and by its name.
    kind = mimetypes.guess_type(source)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _finished(answer: Completion) -> bool:
    return answer.finish_reason != "cancelled"


@contextlib.contextmanager
def _on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """A second Ctrl-C does what it did before, should the first have had no effect."""

    def once(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        action()

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, once)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
