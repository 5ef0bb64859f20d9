"""The options of the HTTP server, and of each model that it serves."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator, model_validator

from .base import Options, option


def _split_commas(value: Any) -> Any:
    """A list may be given as one text, or as several. Anything else is left to be refused."""
    parts = [value] if isinstance(value, str) else value
    if not (isinstance(parts, list) and all(isinstance(part, str) for part in parts)):
        return value
    return [piece.strip() for part in parts for piece in part.split(",")]


_CommaList = Annotated[list[str], BeforeValidator(_split_commas)]


class ServerOptions(Options):
    """The HTTP server's options: address, authentication, limits and routes."""

    host: str = option(
        "127.0.0.1",
        "--host",
        "address to listen on, or a Unix socket's path ending in .sock",
        min_length=1,
    )
    port: int = option(8080, "--port", "0 takes any that is free", ge=0, lt=1 << 16)
    api_prefix: str = option(
        "", "--api-prefix", "a path that all routes are under", metavar="/PATH"
    )
    api_key: _CommaList = option(
        [], "--api-key", "keys, of which a request needs one", metavar="KEY,...", repr=False
    )
    api_key_file: str | None = option(
        None, "--api-key-file", "more keys, one on each line", metavar="PATH"
    )
    rate_limit: int = option(
        0, "--rate-limit", "requests a minute for each key; 0 is no limit", ge=0, le=10**9
    )
    ssl_cert_file: str | None = option(
        None, "--ssl-cert-file", "serve HTTPS with this PEM certificate", metavar="PATH"
    )
    ssl_key_file: str | None = option(None, "--ssl-key-file", "its private key", metavar="PATH")
    allowed_host: _CommaList = option(
        [], "--allowed-host", "names that the Host header may have, or *", metavar="NAME,..."
    )
    allowed_origin: _CommaList = option(
        [],
        "--allowed-origin --cors-origins",
        "origins that CORS allows, or *",
        metavar="URL,...",
    )
    max_body: int = option(16, "--max-body", "MiB in a request", gt=0)
    max_text: int = option(
        0, "--max-text", "characters in a prompt; 0 is 2,097,152 or 16 times the context", ge=0
    )
    max_connections: int = option(
        4096, "--max-connections", "open at once; the longest idle is closed", gt=0, le=1 << 20
    )
    max_answers: int = option(128, "--max-answers", "prompts times n in a request", gt=0, le=4096)
    max_inputs: int = option(2048, "--max-inputs", "texts to embed or rank in a request", gt=0)
    timeout: float = option(
        600,
        "-to --timeout",
        "seconds for a body to arrive, or a stalled reader to go on",
        gt=0,
        le=1e9,
    )
    drain_timeout: int = option(
        60, "--drain-timeout", "seconds that requests get to finish after SIGTERM", gt=0, le=10**9
    )
    sse_ping_interval: float = option(
        10,
        "--sse-ping-interval",
        "seconds of silence before a stream gets a keep-alive; 0 or -1 is never",
        ge=-1,
        le=1e9,
    )
    responses_memory: int = option(
        64, "--responses-memory", "MiB of stored responses for each key; 0 stores none", ge=0
    )
    threads_http: int = option(
        -1, "--threads-http", "threads that prepare requests; -1 is 8", ge=-1
    )
    cache_prompt: bool = option(True, "--cache-prompt", "reuse the KV cache of earlier prompts")
    slot_save_path: str | None = option(
        None, "--slot-save-path", "a folder in which slots may be saved", metavar="PATH"
    )
    media_path: str | None = option(
        None, "--media-path", "a folder whose images file:// URLs may name", metavar="PATH"
    )
    media_host: _CommaList = option(
        [], "--media-host", "hosts that images may be fetched from, or *", metavar="NAME[:PORT],..."
    )
    slots: bool = option(True, "--slots", "serve GET /slots")
    metrics: bool = option(True, "--metrics", "serve /metrics")
    ui: bool = option(True, "--ui --webui", "serve the chat page")
    mcp_config: str | None = option(
        None,
        "--mcp-config --mcp-servers-config",
        "a JSON file of MCP servers for the page",
        metavar="PATH",
    )
    models_memory: int = option(
        0, "--models-memory", "MiB for all loaded models, of several; 0 is what is free", ge=0
    )
    keep_alive: float = option(
        -1,
        "--keep-alive --sleep-idle-seconds",
        "seconds until an idle model is unloaded; -1 is never. With no model named it is 300",
        ge=-1,
        le=1e9,
    )
    models_max: int = option(0, "--models-max", "most models loaded at once; 0 is no limit", ge=0)
    allow_pull: bool = option(False, "--allow-pull", "let clients download models, by /api/pull")
    allow_delete: bool = option(
        False, "--allow-delete", "let clients remove cached models, by /api/delete"
    )

    @field_validator("allowed_host")
    @classmethod
    def _read_hosts(cls, names: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\*|[\w.-]+", name) for name in names):
            raise ValueError("should be names like llm.example.com, with no scheme or port")
        return [name.lower().rstrip(".") for name in names]

    @field_validator("media_host")
    @classmethod
    def _check_media_hosts(cls, names: list[str]) -> list[str]:
        if not all(re.fullmatch(r"(\*|(\*\.)?[\w.-]+)(:\d+)?", name) for name in names):
            raise ValueError("should be names like example.com or *.example.com, with no scheme")
        return names

    @field_validator("allowed_origin")
    @classmethod
    def _read_origins(cls, urls: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\*|null|[\w+.-]+://[^/*\s]+/?", url) for url in urls):
            raise ValueError("should be origins like https://example.com:8443, with no path")
        return [url.lower().rstrip("/") for url in urls]

    @field_validator("api_prefix")
    @classmethod
    def _read_prefix(cls, path: str) -> str:
        if not re.fullmatch(r"(/[\w.~-]+)*/?", path, re.ASCII):
            raise ValueError("should be a path like /llm")
        return path.rstrip("/")

    @model_validator(mode="after")
    def _key_needs_a_certificate(self) -> "ServerOptions":
        if self.ssl_key_file is not None and self.ssl_cert_file is None:
            raise ValueError("ssl_key_file needs ssl_cert_file")
        return self


class ServingOptions(Options):
    """The options of one served model, beside those of loading, chat and sampling."""

    alias: _CommaList = option([], "-a --alias", "the model's names in the API", metavar="NAME,...")
    chat_template: str | None = option(
        None, "--chat-template", "a format's name or Jinja, in place of the model's", metavar="NAME"
    )
    chat_template_file: str | None = option(
        None, "--chat-template-file", "the same from a file", metavar="PATH"
    )
    prefill_assistant: bool = option(
        True, "--prefill-assistant", "continue a last message that is the assistant's"
    )
    pooling: Literal["none", "mean", "cls", "last", "rank"] | None = option(
        None, "--pooling", "for embeddings; by default the model's, or else mean"
    )
    embd_normalize: int = option(
        2, "--embd-normalize", "-1 is none, 0 scales to 16 bits, and N is the N-norm", ge=-1, le=16
    )
    spm_infill: bool = option(False, "--spm-infill", "put the suffix before the prefix")

    @model_validator(mode="after")
    def _one_template(self) -> "ServingOptions":
        if self.chat_template is not None and self.chat_template_file is not None:
            raise ValueError("chat_template and chat_template_file exclude each other")
        return self
