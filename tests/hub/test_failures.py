import json
import logging
import socket
import time

import pytest

from llamaloom.errors import (
    ConversionError,
    DownloadError,
    InputError,
    LlamaloomWarning,
    ModelFileError,
    ModelNotFoundError,
)
from llamaloom.hub import fetch_model
from tests.hub.helpers import REPO, gguf_files, gguf_repo
from tests.standin_hub import WEB_PAGE, closed_port_url


@pytest.fixture
def refusal(hub, tmp_path):
    """The message of a fetch that fails, after which no model is found in the caches either."""

    def refusal(kind, name=REPO, **options):
        with pytest.raises(kind) as caught:
            fetch_model(name, **options)
        with pytest.raises((kind, DownloadError)):
            fetch_model(name, **options | {"offline": True})
        assert not list(tmp_path.glob("cache/records/*.json"))
        assert not list(tmp_path.glob("cache/models/*"))
        assert str(caught.value).count("\n") == (
            2 if "no installed plugin" in str(caught.value) else 0
        )
        return str(caught.value)

    return refusal


def test_no_network_fails_at_once_and_names_the_endpoint(refusal, monkeypatch):
    url = closed_port_url()
    monkeypatch.setenv("MODEL_ENDPOINT", url.replace("://", "://user:made-up@"))
    start = time.monotonic()
    message = refusal(DownloadError)
    assert time.monotonic() - start < 5
    assert message.startswith(f"{url} cannot be reached")
    assert "MODEL_ENDPOINT" in message
    assert "made-up" not in message


def test_no_network_is_the_cause_given_for_whatever_the_cache_lacks(hub, checkpoint):
    hub.publish(REPO, checkpoint | gguf_repo("m-Q4_K_XL.gguf"))  # No conversion makes it.
    fetch_model(f"{REPO}:F16")
    hub.close()
    for name in (f"{REPO}:Q4_K_XL", "owner/other:Q5_K_M"):
        with pytest.raises(DownloadError, match="cannot be reached"):
            fetch_model(name)


def test_a_hub_that_never_answers_times_out(refusal, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "timed out" in refusal(DownloadError)


def test_offline_mode_asks_nothing(hub, refusal, monkeypatch):
    hub.publish(REPO, gguf_repo("m.gguf"))
    assert "offline mode" in refusal(DownloadError, offline=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refusal(DownloadError)
    assert not hub.requests


def test_repositories_that_cannot_be_read_are_told_apart(hub, refusal):
    hub.publish("owner/private", gguf_repo("m.gguf"), token="made-up")
    hub.publish("owner/gated", gguf_repo("m.gguf"), token="made-up", gated=True)
    hub.publish("owner/open", gguf_repo("m.gguf"))
    assert f"{REPO} does not exist on {hub.url}" in refusal(ModelNotFoundError)
    assert "if it is private, set HF_TOKEN" in refusal(ModelNotFoundError, "owner/private")
    assert f"Accept its terms at {hub.url}/owner/gated" in refusal(DownloadError, "owner/gated")
    assert "no revision 'v9'" in refusal(ModelNotFoundError, "owner/open", revision="v9")


@pytest.mark.parametrize("name", ["", "a/b/c", "a b", "a/b:", "a/..", "https://host/a/b", "a/\0"])
def test_a_bad_name_is_refused_before_asking(hub, refusal, name):
    assert "owner/model:quant" in refusal(InputError, name)
    assert not hub.requests


def test_other_bad_arguments_are_refused_before_asking(hub, refusal, monkeypatch):
    assert "is not a folder" in refusal(ModelNotFoundError, "./absent")
    assert "is not a revision" in refusal(InputError, revision="../up")
    assert "made" not in refusal(InputError, token="made\nup")
    monkeypatch.setenv("MODEL_ENDPOINT", hub.url.removeprefix("http://"))
    assert "is not a URL" in refusal(InputError)
    assert not hub.requests


def test_a_missing_shard_is_named_before_downloading(hub, refusal):
    files = gguf_files("m.gguf", shards=3)
    del files["m-00002-of-00003.gguf"]
    hub.publish(REPO, files)
    assert "m-00002-of-00003.gguf" in refusal(ModelNotFoundError)
    assert not hub.downloads


def test_what_cannot_be_converted_is_refused_before_its_weights(hub, refusal, checkpoint):
    hub.publish(REPO, checkpoint)
    assert "Q4_K_M" in refusal(InputError, f"{REPO}:Q3_X")
    assert not hub.downloads
    config = json.loads(checkpoint["config.json"]) | {"architectures": ["OddForCausalLM"]}
    hub.publish(REPO, checkpoint | {"config.json": json.dumps(config).encode()})
    assert "OddForCausalLM" in refusal(ConversionError)
    small = {name: data for name, data in checkpoint.items() if name != "model.safetensors"}
    hub.publish(REPO, small | {"pytorch_model.bin": b"pickle"})
    assert "pickles" in refusal(ConversionError)
    hub.publish(REPO, small | {"model-00001-of-00002.safetensors": b"half"})
    assert "model-00002-of-00002.safetensors" in refusal(ModelNotFoundError)
    assert set(hub.downloads) <= set(small)


def test_a_repository_without_a_model_lists_its_files(hub, refusal):
    hub.publish(REPO, {"README.md": b"soon"})
    assert "It has: README.md" in refusal(ModelNotFoundError)


@pytest.mark.parametrize("local", [False, True], ids=["cache", "local_dir"])
@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [
        ("listing", 503, "HTTP 503"),
        ("listing", 403, "Access is refused"),
        ("listing", "page", "does not answer as a model hub"),
        ("m-00002-of-00002.gguf", 500, "HTTP 500"),
        ("m-00002-of-00002.gguf", "cut", "was interrupted"),
        ("m-00002-of-00002.gguf", "page", "is a web page"),
    ],
)
def test_a_failed_download_is_explained_and_can_be_repeated(
    hub, refusal, tmp_path, target, fault, cause, local
):
    files = gguf_files("m.gguf", shards=2)
    hub.publish(REPO, files)
    hub.faults[target] = fault
    options = {"local_dir": tmp_path / "my" if local else None}
    message = refusal(DownloadError, **options)
    assert cause in message
    assert hub.url in message
    assert not list(tmp_path.rglob("m-00002-of-00002.gguf"))
    hub.faults.clear()
    folder = fetch_model(REPO, **options).parent
    assert {name: (folder / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_web_page_in_a_checkpoint_is_not_kept(hub, refusal, checkpoint, file):
    hub.publish(REPO, checkpoint)
    hub.faults[file] = "page"
    assert f"{file} of {REPO} is a web page" in refusal(DownloadError)
    hub.faults.clear()
    assert fetch_model(REPO).read_bytes().startswith(b"GGUF")


def test_a_file_that_is_bad_on_the_hub_is_not_recorded(hub, refusal):
    hub.publish(REPO, {"m.gguf": WEB_PAGE})
    assert "web page" in refusal(DownloadError)
    hub.publish(REPO, {"m.gguf": gguf_files("m.gguf")["m.gguf"][:-100]})
    assert "truncated" in refusal(ModelFileError)


def test_retries_are_not_printed(hub, refusal, monkeypatch, tmp_path):
    hub.publish(REPO, gguf_repo("m.gguf"))
    hub.faults["m.gguf"] = "cut"
    handler = logging.getLogger("huggingface_hub").handlers[0]
    with (tmp_path / "stderr").open("w") as stream:
        monkeypatch.setattr(handler, "stream", stream)
        refusal(DownloadError)
        assert (stream.tell(), handler.filters) == (0, [])


def test_unwritable_caches_are_explained(hub, refusal, checkpoint, tmp_path, monkeypatch):
    hub.publish(REPO, checkpoint)
    hub.publish("owner/gguf", gguf_repo("m.gguf"))
    blocked = tmp_path / "file" / "folder"
    blocked.parent.touch()
    assert f"saved in {blocked}" in refusal(DownloadError, "owner/gguf", cache_dir=blocked)
    monkeypatch.setenv("LLAMALOOM_CACHE", str(blocked))
    message = refusal(ConversionError)
    assert f"{blocked}/models" in message
    assert "LLAMALOOM_CACHE" in message
    assert not hub.downloads
    with pytest.warns(LlamaloomWarning, match="LLAMALOOM_CACHE"):
        assert fetch_model("owner/gguf").name == "m.gguf"
