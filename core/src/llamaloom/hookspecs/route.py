"""The contract of route plugins, which add a path to the server."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict


class RouteContext(Protocol):
    """An HTTP request that the server has authenticated and admitted."""

    @property
    def caller(self) -> str:
        """The digest of the API key, or empty. Keep what is stored for one caller from others."""

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """The JSON answer of a built-in route that runs a model, such as `/v1/embeddings`.

        It runs in this process, under the caller's limits and with the caller's prefix cache.
        """


class Route(BaseModel, abc.ABC):
    """A server route. Its fields are the JSON body of a POST, or the query of a GET."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    method: ClassVar[Literal["GET", "POST"]] = "POST"

    @abc.abstractmethod
    async def respond(self, context: RouteContext) -> Any:
        """The response, as a JSON value. It runs on the event loop, so it must not block."""
