"""Chat handlers. Those for images can be imported, as clients do, but not yet used."""

from typing import Any, Protocol

from ..errors import UnsupportedError


class LlamaChatCompletionHandler(Protocol):
    """`create_chat_completion` hands it the model and all of its own arguments."""

    def __call__(self, *, llama: Any, messages: Any, **kwargs: Any) -> Any: ...


class Llava15ChatHandler:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(f"{type(self).__name__}: images are not supported yet.")

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> "Llava15ChatHandler":
        return cls()


class Llava16ChatHandler(Llava15ChatHandler):
    pass
