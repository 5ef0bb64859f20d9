"""The model that a step calls. It reads images, and reuses the answers of earlier runs.

Steps always run, and only their calls are cached. So a key need not know how a prompt came about:
a template, a column's notation, an earlier step and a plugin's code all show in the call itself.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..errors import InputError
from ..hookspecs import Message
from ..hookspecs.templates import Rendered
from ..modelfile.images import read_file
from .models import BoundModel, Reply

Recall = Callable[[str], str | None]
"""Gives the JSON of an earlier answer with this key, if there is one."""


class Answer(NamedTuple):
    """One call of a model, as the cache keeps it."""

    key: str
    json: str | None
    """Of its `Reply`, or None if it failed."""
    reused: bool = False


class RecordModel:
    """A `hookspecs.StepModel` for one step and one record."""

    def __init__(
        self, load: Callable[[], BoundModel], digest: str, recall: Recall | None, folder: str | None
    ) -> None:
        """`digest` is of the model and the step's sampling. Images may be read from `folder`."""
        self._load, self._digest, self._recall, self._folder = load, digest, recall, folder
        self.answers: list[Answer] = []
        self.cut = 0
        """How many of the answers `max_tokens` cut off."""

    async def chat(self, messages: Sequence[Message]) -> str:
        return cast(str, await self._call("chat", self._with_images(messages)))

    async def complete(self, prompt: str) -> str:
        literal = prompt.literal if isinstance(prompt, Rendered) else None
        return cast(str, await self._call("complete", prompt, literal))

    async def weigh(self, messages: Sequence[Message], choices: Sequence[str]) -> list[float]:
        return cast(list[float], await self._call("weigh", self._with_images(messages), choices))

    async def embed(
        self, text: str, *, normalize: bool = True, truncate: bool = False
    ) -> list[float]:
        return cast(list[float], await self._call("embed", text, normalize, truncate))

    async def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False
    ) -> list[float]:
        return cast(list[float], await self._call("rerank", query, documents, truncate))

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._recall is None:
            reply = await getattr(self._load(), method)(*arguments)
        else:
            spelled = json.dumps([self._digest, method, arguments], default=_stand_in)
            key, index = hashlib.sha256(spelled.encode()).hexdigest()[:32], len(self.answers)
            known = self._recall(key)
            self.answers.append(Answer(key, known, reused=known is not None))
            if known is None:
                reply = await getattr(self._load(), method)(*arguments)
                self.answers[index] = Answer(key, json.dumps(reply, separators=(",", ":")))
            else:
                reply = Reply(*json.loads(known))
        self.cut += reply.cut
        return reply.value

    def _with_images(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with the bytes of each image file that they name."""
        if self._folder is None:
            return messages
        return [
            one | {"content": list(map(self._read, one["content"]))}
            if isinstance(one.get("content"), list)
            else one
            for one in messages
        ]

    def _read(self, part: Any) -> Any:
        name = part.get("image") if isinstance(part, dict) else None
        if not isinstance(name, str) or name.startswith("data:") or self._folder is None:
            return part
        if "://" in name:
            raise InputError(f"The image {name!r:.80} is a URL. Download it, and name the file.")
        path = Path(os.path.normpath(os.path.join(self._folder, name)))
        if not path.is_relative_to(self._folder):  # A record may come from anyone.
            raise InputError(
                f"The image {name!r:.200} is outside {self._folder}. Name the folder that has the "
                "images with --image-folder."
            )
        return part | {"image": read_file(path, "The image")}


def _stand_in(value: Any) -> Any:
    """What is no JSON in a key. An object of an unknown kind makes a key that never recurs."""
    if isinstance(value, bytes):
        return {"sha256": hashlib.sha256(value).hexdigest()}
    return secrets.token_hex()
