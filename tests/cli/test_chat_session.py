"""The chat in a pseudo-terminal. A constraint decides what the tiny model answers."""

import json
import os
import stat

import pytest

from llamaloom.cli.terminal_chat.editor import OptInHistory
from tests.cli.screen import Chat
from tests.stored import IMAGE, unpack, write_encoder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Its model has a token for each byte."""
    unpack("0.2", folder := tmp_path_factory.mktemp("chat"))
    write_encoder(folder / "mmproj.gguf")
    flags = "-m", "model.gguf", "--mmproj", "mmproj.gguf", "--chat-template", "chatml"
    with Chat(folder, *flags, "-c", 60_000) as chat:
        yield chat
        assert chat.quit("\x04") == 0


@pytest.fixture
def chat(running):
    running.screen.reset()
    running.screen.feed(">")
    for line in "/clear", "/system off":
        running.type(line)
    running.script("OK")
    (running.folder / "chat.json").unlink(missing_ok=True)
    return running


def test_a_message_may_have_several_lines(chat):
    chat.type("\x1b[200~  one\r/help\r  three\x1b[201~")
    chat.type("a\x1b\rb")
    chat.type('"""c\r\rd"""')
    assert chat.contents()[::2] == ["  one\n/help\n  three", "a\nb", "c\n\nd"]


def test_commands_do_not_go_to_the_model_but_paths_do(chat):
    assert "/retry" in chat.type("/help")
    assert "Did you mean '/retry'?" in chat.type("/rety")
    assert "nothing to undo" in chat.type("/undo")
    assert chat.type("/etc/hosts is what?") == chat.type(" /help") == "OK"
    assert chat.contents()[::2] == ["/etc/hosts is what?", "/help"]


def test_options_are_set_checked_and_reset(chat):
    assert chat.type("/set parameter temperature 0.25") == "temperature is 0.25"
    assert "top_p is '7'" in chat.type("/set top-p 7")
    assert "Did you mean 'temperature'?" in chat.type("/set temperatur 1")
    assert "0.25" in chat.type("/set")
    assert "0.25" not in chat.type("/set temperature default")
    for line in "/set max_tokens 1", "/set timings on":
        chat.type(line)
    assert chat.type("Hi").startswith("O\n\nprompt: ")
    for line in "/set max_tokens default", "/set timings off":
        chat.type(line)
    assert chat.type("Hi") == "OK"


def test_retry_and_undo_change_the_last_turn(chat):
    for line in "/system Be brief.", "one", "two", "three", "/undo":
        chat.type(line)
    chat.script("Again")
    assert chat.type("/retry") == "Again"
    assert chat.contents() == ["Be brief.", "one", "OK", "two", "Again"]


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(chat):
    def stopped(line):
        before = chat.screen.text()
        chat.process.send(f"{line}\r")
        chat.wait(lambda text: "go go" in text[len(before) :])
        chat.process.sendintr()
        return chat.wait_for_prompt(before)

    chat.type("one")
    chat.type("/set choices default")
    chat.type("/set regex (go ){19000}")
    assert "the earlier answer stays" in stopped("/retry")
    assert "^C" not in stopped("two")
    chat.type("/set regex default")
    chat.process.sendintr()
    chat.wait(lambda text: text.endswith("Ctrl-D quits.\n>"))
    *kept, partial = chat.contents()
    assert kept == ["one", "OK", "two"] and partial.startswith("go go") and len(partial) < 57_000


def test_files_and_images_go_with_the_next_message_and_are_saved(chat):
    (chat.folder / "my notes.md").write_bytes("é\r\n```\x1b]0;A\x07[/b]".encode("utf-16"))
    (chat.folder / "dot.ppm").write_bytes(IMAGE)
    (chat.folder / "big.txt").write_text("a" * 61_000)
    for name, fault in ("big.txt", "context holds"), ("dot.ppm", "line 1"), (".", "regular file"):
        assert fault in chat.type(f"/file {name}")
    for line in r"/file my\ notes.md", "/image 'dot.ppm'", "What?", "And?":
        chat.type(line)
    saved = chat.messages()
    image, text = saved[0]["content"]
    assert text["text"] == "my notes.md:\n````\né\n```\x1b]0;A\x07[/b]\n````\n\nWhat?"
    assert image["image_url"]["url"].startswith("data:image/") and saved[2]["content"] == "And?"
    assert stat.S_IMODE((chat.folder / "chat.json").stat().st_mode) == 0o600
    chat.type("/clear")
    assert r"```\x1b]0;A\x07[/b]" in chat.type("/load chat.json") and "\x1b]" not in chat.raw
    assert chat.messages() == saved


def test_save_replaces_no_other_file_and_another_chat_only_if_told(chat):
    for text in "mine", "", "[]", '{"format": "llamaloom-chat", "version": 2}':
        (other := chat.folder / "other.json").write_text(text)
        assert "is not overwritten" in chat.type("/save other.json").replace("\n", " ")
        assert other.read_text() == text
    other.write_text(stored := (chat.folder / "saved-chat.json").read_text())
    for reply in "n", "y":
        before = chat.screen.text()
        chat.process.send("/save other.json\r")
        chat.wait(lambda text: text.endswith("[y/N]"))
        chat.process.send(f"{reply}\r")
        chat.wait_for_prompt(before)
        assert (other.read_text() == stored) == (reply == "n")


def test_a_chat_of_version_1_goes_on_and_a_damaged_one_changes_nothing(chat):
    stored = (chat.folder / "saved-chat.json").read_text()
    assert "It is a dot." in chat.type("/load saved-chat.json")
    for old, new, fault in (
        ("data:image/x-portable-pixmap;base64,", "", "damaged at messages.1"),
        ("base64,UDYg", "base64,", "is not in a format"),
        ('"system"', '"user"', "one answer"),
        ('"0.25"', '"hot"', "temperature is 'hot'"),
        ('"temperature"', '"images"', "images is not a key"),
    ):
        (chat.folder / "bad.json").write_text(stored.replace(old, new))
        assert fault in chat.type("/load bad.json").replace("\n", " ")
    assert chat.type("/set temperature") == "temperature is 0.25"
    chat.script("OK")
    chat.type("More")
    assert chat.messages()[:-2] == json.loads(stored)["messages"]


def test_a_full_context_leaves_out_the_oldest_turns(tiny_file, tmp_path):
    with Chat(tmp_path, "-m", tiny_file, "-c", 256, "--choice", "OK", "-i", "-p", "/help") as chat:
        answers = [chat.type(f"{number} {'z' * 20}") for number in range(8)]
        assert all(answer.endswith("OK") for answer in answers) and answers[0] == "OK"
        assert any("the context of 256 is full: the oldest" in answer for answer in answers)
        assert "but the context holds 256" in chat.type("z" * 300)
        assert chat.type("Hi").endswith("OK")
        contents = chat.contents()
        assert (len(contents), contents[0]) == (20, "/help")


def test_history_is_kept_only_after_consent(tiny_file, tmp_path):
    flags, history = ("-m", tiny_file, "--choice", "OK"), tmp_path / "state/llamaloom/history"
    with Chat(tmp_path, *flags) as chat:
        chat.type("secret")
        assert list(tmp_path.iterdir()) == []
        chat.type("/history on")
        chat.type("remembered")
        assert chat.quit("/bye\r") == 0
    assert stat.S_IMODE(history.stat().st_mode) == 0o600 and "secret" not in history.read_text()
    with Chat(tmp_path, *flags, "-mli") as chat:
        chat.process.send("\x1b[A\x1b[A")
        chat.wait(lambda text: text.endswith("> remembered"))
        chat.type("\rtoo\\")
        assert chat.contents() == ["remembered\ntoo", "OK"]
        chat.type("/history off")
        chat.type("later\\")
    assert not history.exists()


def test_a_stored_history_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "llamaloom").mkdir()
    unpack("0.2", folder)
    assert list(OptInHistory().load_history_strings()) == ["two\nlines, café", "/help"]
