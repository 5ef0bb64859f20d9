"""One message for each way in which asking the hub can fail."""

import contextlib
import errno
import json
import re
from collections.abc import Iterator

from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..errors import DownloadError, InputError, LlamaloomError, ModelNotFoundError
from .request import Request, without_credentials

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOG_IN = "set HF_TOKEN to a token that may read it"


class HubUnavailableError(DownloadError):
    """The hub gave no answer about the repository, so a cached copy is the best there is."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause


def check_request(request: Request) -> None:
    if request.repo.startswith(("/", "./", "../", "~")):
        raise ModelNotFoundError(
            f"{request.repo} is not a folder. Name a folder or a repository here, and pass a GGUF "
            "file with -m."
        )
    try:
        validate_repo_id(request.repo)
    except ValueError:
        raise InputError(
            f"{without_credentials(request.repo)!r} is neither a folder nor the name of a "
            "repository. Write it as owner/model or owner/model:quant, without the hub's address."
        ) from None
    if not re.fullmatch(r"[^\s\\~^:?*\0/]+(/[^\s\\~^:?*\0/]+)*", request.revision) or (
        ".." in request.revision
    ):
        raise InputError(f"{request.revision!r} is not a revision. Name a branch, tag or commit.")
    if not re.fullmatch(r"https?://\S+", request.endpoint, re.IGNORECASE):
        raise InputError(
            f"The hub's address {request.host!r} is not a URL. "
            "Correct MODEL_ENDPOINT or HF_ENDPOINT: it starts with https:// or http://."
        )
    # An HTTP library would refuse it too, but with the token in its message.
    if request.token and not re.fullmatch(r"[!-~]+", request.token):
        raise InputError("The token holds spaces or characters that no token has. Copy it again.")


def offline_error(request: Request) -> HubUnavailableError:
    quant = f":{request.quant}" if request.quant else ""
    return HubUnavailableError(
        f"{request.repo}{quant} is not cached, and offline mode forbids asking {request.host}.",
        "Fetch it once without the offline option and HF_HUB_OFFLINE, or pass a file with -m.",
    )


@contextlib.contextmanager
def explained(request: Request, file: str | None = None) -> Iterator[None]:
    """For a block that lists the repository, or fetches `file` from it."""
    try:
        yield
    except LlamaloomError:
        raise
    # The types differ with huggingface_hub's version and transport, and share no base.
    except Exception as error:
        raise _explain(error, request, file) from error


def _explain(error: Exception, request: Request, file: str | None) -> LlamaloomError:
    causes = list(_causes(error))
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return _explain_status(cause, status, request, file)
        if isinstance(cause, OSError) and (cause.errno in _FULL or (file and cause.filename)):
            remedy = "Free some space" if cause.errno in _FULL else "Check its permissions"
            return DownloadError(
                f"{file} cannot be saved in {request.local_dir or request.downloads}: "
                f"{cause.strerror}. {remedy}, or choose another folder (HF_HUB_CACHE, cache_dir "
                "or local_dir)."
            )
    strange = (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError)
    if isinstance(error, strange) or any(
        isinstance(c, hub_errors.FileMetadataError) for c in causes
    ):
        return HubUnavailableError(
            f"{request.host} does not answer as a model hub when asked for {request.repo}.",
            "Check MODEL_ENDPOINT and HF_ENDPOINT, and look for a proxy or login page in the way.",
        )
    reason = without_credentials(str(causes[-1]).partition("\n")[0].rstrip(".")) or "no answer"
    if file:
        return DownloadError(
            f"The download of {file} of {request.repo} from {request.host} was interrupted "
            f"({reason}). Check the connection, and try again."
        )
    return HubUnavailableError(
        f"{request.host} cannot be reached to fetch {request.repo} ({reason}).",
        "Check the network and any proxy, set MODEL_ENDPOINT to a mirror, or pass a local file "
        "with -m.",
    )


def _explain_status(
    error: BaseException, status: int, request: Request, file: str | None
) -> LlamaloomError:
    repo, host = request.repo, request.host
    if isinstance(error, hub_errors.GatedRepoError):
        return DownloadError(
            f"The repository {repo} is gated. Accept its terms at {host}/{repo}, and {_LOG_IN}."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return ModelNotFoundError(
            f"The repository {repo} has no revision {request.revision!r}. "
            "Name one of its branches, tags or commits."
        )
    if file and status == 404:
        return ModelNotFoundError(
            f"{host} lists {file} in {repo}, but does not have it. Try again, or use another hub."
        )
    if status == 404 or isinstance(error, hub_errors.RepositoryNotFoundError):
        return ModelNotFoundError(
            f"The repository {repo} does not exist on {host}, or is private. "
            f"Check its name, and if it is private, {_LOG_IN}."
        )
    answer = f"{host} answered with HTTP {status} when asked for {file or 'the files'} of {repo}."
    if status in (401, 403):
        return DownloadError(
            f"{answer} Access is refused: check the repository's name, and {_LOG_IN}."
        )
    return HubUnavailableError(answer, "Try again later, or set MODEL_ENDPOINT to a mirror.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
