"""HTTP errors in each API's shape, and their mapping from llamaloom's exceptions."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ...errors import (
    ChatTemplateError,
    ContextOverflowError,
    InputError,
    LlamaloomError,
    UnsupportedError,
)

log = logging.getLogger("llamaloom.server")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_OPENAI_PATHS = (
    *("/v1/chat/", "/chat/", "/v1/completions", "/v1/responses", "/responses"),
    *("/v1/embeddings", "/v1/models"),
)
_OPENAI_CODES = {
    "authentication_error": "invalid_api_key",
    "rate_limit_error": "rate_limit_exceeded",
    "exceed_context_size_error": "context_length_exceeded",
    "not_supported_error": "unsupported_parameter",
}
_TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Overloaded"}


class ErrorDetail(BaseModel):
    """The `error` object of a failed response."""

    message: str
    type: str
    code: int | str | None
    param: str | None


class ErrorResponse(BaseModel):
    """The body of a failed response."""

    error: ErrorDetail


class PlainErrorResponse(BaseModel):
    """The body of a failed response of Ollama's API or TEI's."""

    error: str


class MessageResponse(BaseModel):
    """The body of a failed response of Cohere's API."""

    message: str


class ClientDisconnected(Exception):
    """The client has left, or has stopped reading."""


class HTTPError(LlamaloomError):
    """An error with an HTTP status. A `code` among `more` is OpenAI's name for the cause."""

    def __init__(
        self, status: int, message: str, *, headers: Mapping[str, str] | None = None, **more: Any
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(headers or {})
        if status == 503:
            self.headers.setdefault("Retry-After", "1")
        kind = _TYPES.get(status, "invalid_request_error")
        self._error: dict[str, Any] = {"message": message, "type": kind, "param": None} | more

    def body(self, path: str) -> dict[str, Any]:
        """In the shape of the path's API. OpenAI's `code` is a name, llama-server's the status."""
        if path.startswith("/api/"):
            return {"error": str(self)}
        if path == "/embed":
            kind = _TEI_TYPES.get(self.status, "Validation")
            return {"error": str(self), "error_type": kind}
        if path == "/v2/rerank":
            return {"message": str(self)}
        named = self._error.get("code") or _OPENAI_CODES.get(self._error["type"])
        code = named if path.startswith(_OPENAI_PATHS) else self.status
        return {"type": "error", "error": self._error | {"code": code}}  # The type is Anthropic's.


def unsupported(field: str, advice: str) -> HTTPError:
    message = f"{field} is not supported. {advice}."
    return HTTPError(400, message, type="not_supported_error", param=field)


def as_http_error(error: Exception) -> HTTPError:
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, ContextOverflowError):
        counts = {"n_prompt_tokens": error.tokens, "n_ctx": error.context} if error.tokens else {}
        # Agents compact their conversation when they read these words, which are llama-server's.
        message = f"The request exceeds the available context size. {error}"
        return HTTPError(400, message, headers=None, type="exceed_context_size_error", **counts)
    if isinstance(error, UnsupportedError):
        return HTTPError(400, str(error), type="not_supported_error")
    if isinstance(error, InputError | ChatTemplateError):
        return HTTPError(400, str(error))
    if isinstance(error, LlamaloomError | MemoryError):
        return HTTPError(503, str(error) or "The server is out of memory.")
    # Its message may quote the prompt, so the log gets only where it came from.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s, which is a bug in llamaloom:\n%s", type(error).__name__, frames)
    return HTTPError(500, f"The server failed with {type(error).__name__}. Its log says where.")
