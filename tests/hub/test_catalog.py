"""Models by name: what a name means, and `pull`, `list` and `rm`."""

import io
import json
import shutil

import pytest

from llamaloom.cli import main, prompts
from llamaloom.errors import DownloadError, InputError, ModelNotFoundError
from llamaloom.hub import fetch_model, local_model
from llamaloom.hub.catalog import cached_models, find_cached, resolve_name
from llamaloom.hub.model_name import ModelName
from llamaloom.hub.pull import pull_model
from llamaloom.system.locks import lock
from tests.hub.helpers import gguf_files, gguf_repo, key


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, at a terminal if something is `typed`."""
    monkeypatch.setattr("llamaloom.cli._exit_on", lambda *_: {})

    def run(*words, typed=None):
        monkeypatch.setattr(prompts, "at_terminal", lambda: typed is not None)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def pulled(hub):
    hub.publish("acme/Tiny-Chat", gguf_repo("t-Q4_K_M.gguf", "t-Q8_0.gguf", "mmproj-F16.gguf"))
    hub.publish("acme/Tiny-Chat-Large", gguf_repo("l-Q4_0.gguf", "l-Q8_0.gguf"))
    for name in "Chat", "Chat:Q8_0", "Chat-Large:Q4_0", "Chat-Large:Q8_0":
        pull_model(f"acme/Tiny-{name}")
    hub.requests.clear()


def names():
    return {model.name for model in cached_models()}


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a/b:q4_0", ("Q4_0",)),
        ("a/b:latest", ()),
        ("hf.co/a/b:Q4_0", ("Q4_0",)),
        ("https://huggingface.co/a/b/", ()),
        ("https://huggingface.co/a/b/tree/v2", (None, None, "v2")),
        ("https://huggingface.co/a/b/resolve/main/x/m.gguf?download=true", (None, "x/m.gguf")),
        ("https://huggingface.co/a/b/blob/refs%2Fpr%2F1/config.json", (None, None, "refs/pr/1")),
        ("a/b@v2:m.gguf", (None, "m.gguf", "v2")),
    ],
)
def test_a_hub_name_or_url_is_read_and_can_be_written_back(text, parts):
    assert resolve_name(text) == ModelName("a/b", *parts) == resolve_name(str(resolve_name(text)))


def test_paths_stay_paths_and_other_hosts_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a" / "b").mkdir(parents=True)
    for path in "a/b", "a/b:Q4_0", "missing.gguf", "models/missing.gguf", "./c/d":
        assert resolve_name(path) == path
    with pytest.raises(InputError, match="not on the model hub"):
        resolve_name("https://example.com/a/b")


def test_a_short_name_must_be_unambiguous_and_needs_no_network(hub, pulled):
    for text in "tiny-chat", "ACME/tiny-chat", "Tiny-Chat:latest":
        assert str(resolve_name(text)) == find_cached(text).name == "acme/Tiny-Chat"
    assert find_cached("large:q4_0").name == "acme/Tiny-Chat-Large:Q4_0"
    assert str(resolve_name("large:f16")) == "acme/Tiny-Chat-Large:F16"
    for text in "tiny", "large":
        with pytest.raises(InputError, match="could be any of"):
            resolve_name(text)
    with pytest.raises(ModelNotFoundError, match="Did you mean 'tiny-chat'"):
        resolve_name("tiny-caht")
    with pytest.raises(ModelNotFoundError):
        find_cached("large:q4_0", whole=True)
    assert not hub.requests


def test_a_model_that_a_pattern_chose_is_named_by_its_file(hub, command):
    hub.publish("acme/m", gguf_repo("m-Q4_0.gguf", "m-Q8_0.gguf"))
    fetch_model("acme/m", filename="*Q4*")
    assert names() == {"acme/m:m-Q4_0.gguf"}
    assert (command("rm", "m:m-Q4_0.gguf")[0], names()) == (0, set())


def test_pull_reports_progress_and_updates(hub, command):
    hub.publish("acme/m", first := gguf_files("m.gguf"))
    seen, size = [], len(first["m.gguf"])
    pull_model("acme/m", on_download=lambda *state: seen.append(state))
    assert seen[-1] == ("m.gguf", size, size)
    hub.publish("acme/m", gguf_files("m.gguf", note="second"))
    assert command("pull", "m")[0] == 0
    [listed] = json.loads(command("list", "--json")[1])
    assert (listed["name"], key(listed["path"], "general.name")) == ("acme/m", "m.gguf second")
    assert "acme/m " in command("list")[1]


def test_an_interrupted_pull_leaves_no_partial_file_and_rm_finds_the_rest(hub, command, tmp_path):
    def interrupt(file, *_):
        if "00002-of" in file:
            raise DownloadError("stopped")

    hub.publish("acme/m", gguf_files("m.gguf", shards=2))
    with pytest.raises(DownloadError, match="stopped"):
        pull_model("acme/m", on_download=interrupt)
    storage = tmp_path / "downloads" / "models--acme--m"
    assert (names(), len(list((storage / "blobs").iterdir()))) == (set(), 1)
    assert (command("rm", "acme/m")[0], storage.exists()) == (1, True)
    assert (command("rm", "acme/m", "-y")[0], storage.exists()) == (0, False)


def test_the_next_download_removes_what_a_killed_one_left(hub, tmp_path):
    hub.publish("acme/m", gguf_files("m.gguf"))
    (blobs := tmp_path / "downloads" / "models--acme--m" / "blobs").mkdir(parents=True)
    (locks := tmp_path / "downloads" / ".locks" / "models--acme--m").mkdir(parents=True)
    for name in "dead.0123abcd", "live.0123abcd", "resumable":
        (blobs / f"{name}.incomplete").touch()
    with (locks / "live.lock").open("ab") as held:
        lock(held)
        fetch_model("acme/m")
    assert {path.stem for path in blobs.glob("*.incomplete")} == {"live.0123abcd", "resumable"}


def test_rm_takes_one_quantization_and_shared_files_go_with_the_last(pulled, command, tmp_path):
    gone, kept = find_cached("tiny-chat"), find_cached("tiny-chat:q8_0")
    blob = gone.path.resolve()
    assert command("rm", "acme/Tiny-Chat")[0] == 0
    assert (blob.exists(), kept.path.exists(), kept.projector.exists()) == (False, True, True)
    assert command("rm", "acme/Tiny-Chat")[0] == 1  # It is not the name of the one that is left.
    assert command("rm", "tiny-chat:q8_0")[0] == 0
    assert not (tmp_path / "downloads" / "models--acme--Tiny-Chat").exists()
    assert len(names()) == 2


def test_rm_asks_unless_the_name_is_exactly_one_models(pulled, command):
    before = names()
    for words in (
        *(["tiny-chat-large"], ["large:q4_0"], ["large:q4_0", "-y"], ["tiny", "-y"], ["*", "-y"]),
        *(["", "-y"], ["tiny-chat:f16", "-y"], ["tiny-chat", "absent", "-y"], ["acme", "-y"]),
    ):
        assert (command("rm", *words)[0], names()) == (1, before), words
    assert (command("rm", "tiny-chat-large", typed="\n")[0], names()) == (1, before)
    status, said = command("rm", "tiny-chat-large", typed="y\n")
    assert (status, "Remove these 2?" in said) == (0, True)
    assert names() == {"acme/Tiny-Chat", "acme/Tiny-Chat:Q8_0"}


def test_rm_removes_a_conversion_and_then_its_checkpoint(hub, checkpoint, command, tmp_path):
    commit = hub.publish("acme/m", checkpoint)
    paths = [fetch_model(name) for name in ("acme/m", "acme/m:F16")]
    snapshot = tmp_path / "downloads" / "models--acme--m" / "snapshots" / commit
    (foreign := snapshot / "model.onnx").write_text("another program's")
    assert command("rm", "acme/m:q8_0")[0] == 0
    assert [one.exists() for one in (*paths, snapshot / "model.safetensors")] == [False, True, True]
    assert "of other files are left" in command("rm", "m:f16")[1]
    assert (files_in(snapshot), files_in(snapshot.parents[1] / "blobs")) == ({foreign}, set())
    assert not paths[1].exists()


def test_rm_never_removes_a_users_own_files(hub, tiny_folder, command, tmp_path):
    hub.publish("acme/m", gguf_files("m.gguf"))
    folder = shutil.copytree(tiny_folder, (own := tmp_path / "own") / "checkpoint")
    converted, copy = local_model(folder), fetch_model("acme/m", local_dir=own)
    (link := fetch_model("acme/m")).unlink()
    link.symlink_to(copy)
    before = files_in(own)
    assert names() == {"acme/m", str(folder)}
    assert command("rm", copy, "-y")[0] == command("rm", own, "-y")[0] == 1
    assert command("rm", folder)[0] == command("rm", "acme/m")[0] == 0
    assert (files_in(own), converted.exists(), names()) == (before, False, set())


def test_run_takes_a_short_name_and_a_prompt(hub, checkpoint, command):
    hub.publish("acme/Tiny-Chat", checkpoint)
    flags = "-n", 4, "--temp", 0, "--log-disable", "--display-prompt"
    fetch_model("acme/Tiny-Chat")
    expected = command("run", "-hf", "acme/Tiny-Chat", "-p", "two words", *flags)
    assert expected[0] == 0 and expected[1].startswith("two words")
    assert command("run", "tiny", *flags, "two words") == expected
    assert command("run", "-hf", "acme/Tiny-Chat", "two", "words", *flags) == expected
    assert "both give a prompt" in command("run", "tiny", "one", "-p", "two")[1]


@pytest.mark.parametrize(
    ("words", "meant"),
    [("pul", "pull"), ("ls", "list"), ("run m --tmep 1", "--temp"), ("serve --prot=1", "--port")],
)
def test_a_mistyped_command_or_flag_gets_a_suggestion(command, words, meant):
    status, said = command(*words.split())
    assert (status, f"Did you mean {meant!r}?" in said, said.count("\n") < 4) == (2, True, True)


@pytest.mark.parametrize("name", ["run", "serve"])
def test_help_is_short_and_help_all_has_the_rest(command, name):
    short, whole = command(name, "--help")[1], command(name, "--help-all")[1]
    assert short.count("\n") < 50 and "--ctx-size" in short
    assert ("--mirostat" in short, "--mirostat" in whole) == (False, True)
