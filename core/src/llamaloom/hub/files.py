"""Single files of a repository, for what is not a whole model."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from ..config.host import cache_folder
from ..errors import ModelNotFoundError
from .download import warn_of_copy
from .failures import HubUnavailableError, check_request
from .repository import CachedRepository, RemoteRepository, Repository
from .request import DEFAULT_REVISION, Request, hub_cache, hub_is_offline


class RepositoryFiles:
    """As the hub lists them, or if it cannot be reached, as the download cache has them."""

    def __init__(
        self, repo: str, *, revision: str | None, token: str | None, offline: bool, progress: bool
    ) -> None:
        self._request = request = Request(
            repo=repo,
            quant=None,
            revision=revision or DEFAULT_REVISION,
            downloads=hub_cache(),
            cache=cache_folder().absolute(),
            token=token,
            offline=offline or hub_is_offline(),
            progress=progress,
        )
        check_request(request)
        self._failure: HubUnavailableError | None = None
        self._repository: Repository
        try:
            self._repository = RemoteRepository(request)
        except HubUnavailableError as error:
            self._repository, self._failure = CachedRepository(request), error
        self.names: Collection[str] = self._repository.files

    def fetch(self, *names: str) -> Path:
        """The folder that then holds them."""
        for name in names:
            if name not in self.names:
                raise self._failure or ModelNotFoundError(f"{self._request.source} has no {name}.")
        paths = [self._repository.get(name) for name in names]
        if self._failure:
            warn_of_copy(self._request, self._failure)
        elif isinstance(self._repository, RemoteRepository):
            self._repository.remember_revision()
        # `llamaloom cache` knows of it by this record, which must not pass for a model's.
        dataclasses.replace(self._request, quant="files").record.save(paths)
        return paths[0].parent
