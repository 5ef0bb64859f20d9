"""The chat page, in headless Chromium, against the real server."""

import json
import re

import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient

from llamaloom.config.server import ServerOptions
from llamaloom.server.app import Server
from llamaloom.server.registry import ModelRegistry
from tests.server import eventually, serving
from tests.server.mcp_helpers import notes_in, on_stdio, write_config
from tests.server.page_helpers import FIREFOX, TEMPLATE, Tab, chromium, saying

ENDLESS = {"ignore_eos": True, "context_shift": True, "tools": None, "logit_bias": {300: 100}}
NOTE = {"tool_choice": {"type": "function", "function": {"name": "notebook__note"}}}
CODE = "def f(x):\n    return x * 2 < 3  # **" + "long " * 40


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def server(browser, small_file, folder):
    servers = {
        "notebook": on_stdio(folder, tools=["note", "add"]),
        "broken": {"command": "no-such-program"},
    }
    config = write_config(folder, {"mcpServers": servers})
    flags = "--chat-template", TEMPLATE, "--reasoning", "off", "--mcp-config", config, "-t", 1
    with serving("-m", small_file, *flags) as server:
        eventually(lambda: server.get("/mcp/tools").json()["tools"])
        yield server


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new one for each test would double their time."""
    permissions = [] if FIREFOX else ["clipboard-read", "clipboard-write"]
    return Tab(browser.new_context(permissions=permissions))


@pytest.fixture
def tab(shared_tab, server, folder):
    """No test may make the page fail, or ask another origin for anything."""
    (folder / "notes").unlink(missing_ok=True)
    shared_tab.page.set_viewport_size({"width": 1000, "height": 700})
    yield shared_tab.open(server.url)
    shared_tab.forget()
    shared_tab.check()


def test_an_answer_streams_with_its_speed_until_it_is_stopped(tab, server):
    tab.send("Go on", **ENDLESS)
    expect(tab.answers).to_contain_text("word300 word300")
    expect(tab.page.locator(".speed")).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s$"))
    tab.button("Stop").click()
    expect(tab.page.locator(".speed")).to_contain_text("Stopped")
    eventually(lambda: server.get("/health").json()["slots_processing"] == 0)
    tab.ask("Thanks", "Welcome")
    assert "word300" in tab.history()[1][1]


def test_regenerating_and_editing_start_from_the_earlier_messages(tab):
    tab.ask("One", "First")
    tab.ask("Two", "Second")
    tab.click("Regenerate", "Another")
    assert tab.history() == [("user", "One"), ("assistant", "First"), ("user", "Two")]
    expect(tab.answers).to_have_text(["First", "Another"])
    tab.button("Edit").first.click()
    tab.page.get_by_label("Edited message").select_text()
    tab.page.keyboard.type("Uno")  # `fill` presses no key.
    tab.click("Resend", "Primero")
    assert tab.history() == [("user", "Uno")]
    expect(tab.questions).to_have_text(["Uno"])
    expect(tab.conversations).to_have_text(["Uno"])


def test_a_refusal_is_shown_and_loses_nothing(tab):
    tab.send("Hello", top_p="much")
    expect(tab.page.locator("#transcript .error")).to_contain_text("top_p")
    tab.click("Try again", "Hi")
    tab.fields = {"top_p": "much"}
    tab.button("Regenerate").click()
    expect(tab.page.locator("#transcript .error")).to_be_visible()
    expect(tab.answers).to_have_text(["Hi"])


def test_conversations_are_saved_reopened_and_deleted(tab):
    tab.ask("Cats", "Meow")
    tab.button("New chat").click()
    tab.ask("Dogs", "Woof")
    tab.reload()
    expect(tab.answers).to_have_text(["Woof"])
    expect(tab.conversations).to_have_text(["Dogs", "Cats"])
    tab.conversations.last.click()
    expect(tab.answers).to_have_text(["Meow"])
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete Cats").click()
    expect(tab.conversations).to_have_text(["Dogs"])
    assert [(record["version"], record["title"]) for record in tab.stored()] == [(3, "Dogs")]


def test_another_tab_follows_a_conversation(tab):
    tab.ask("Cats", "Meow")
    other = Tab(tab.page.context).open(tab.page.url)
    expect(other.answers).to_have_text(["Meow"])
    other.ask("Dogs", "Woof")
    expect(tab.answers).to_have_text(["Meow", "Woof"])
    other.page.close()
    assert len(tab.stored()) == 1


def test_a_record_of_version_1_opens_and_a_later_one_is_kept(tab):
    function = {"name": "notebook__add", "arguments": '{"a": 2, "b": 3}'}
    first = {
        "version": 1,
        "id": "old",
        "revision": 4,
        "title": "A sum",
        "updated": 1760000000000,
        "messages": [
            {"role": "user", "content": "2 + 3?"},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "Use the tool.",
                "tool_calls": [{"id": "c1", "type": "function", "function": function}],
                "finish": "tool_calls",
            },
            {"role": "tool", "tool_call_id": "c1", "content": "5", "outcome": "done"},
            {
                "role": "assistant",
                "content": "It is **5**.",
                "model": "gone.gguf",
                "finish": "stop",
                "timings": {"predicted_n": 7, "predicted_per_second": 12.34},
            },
        ],
    }
    unreadable = [first | {"version": 4, "id": "x"}, first | {"id": "y", "messages": [None]}]
    tab.stored(first, *unreadable)
    tab.reload()
    tab.conversations.click()
    expect(tab.answers.last).to_have_text("It is 5.")
    expect(tab.page.locator(".call")).to_contain_text("Result")
    expect(tab.page.locator(".speed").last).to_have_text("7 tokens · 12.3 tokens/s")
    expect(tab.page.locator("#unreadable")).to_contain_text("kept: 2")
    tab.ask("Sure?", "Yes")
    expect(tab.answers.last).to_have_text("Yes")
    assert tab.stored()[1:] == unreadable


def test_markdown_and_code_are_shown_and_copied(tab):
    text = (
        "## Title\n**Bold**, *slanted*, ~~gone~~, `a<b`, snake_case_name, 2 * 3 * 4 and "
        "[a link](https://example.org/a_(b)).\n\n3. Three\n   - Inner\n4. Four\n\n> Quote\n\n"
        f"| A | B |\n|---|--:|\n| 1 | 2 |\n\n```python\n{CODE}\n```"
    )
    tab.ask("Show", text)
    shown = {
        "h2": "Title",
        "strong": "Bold",
        "em": "slanted",
        "s": "gone",
        "p code": "a<b",
        "ol[start='3'] ul": "Inner",
        ".hljs-keyword:first-child": "def",
        "blockquote": "Quote",
        "td.right": "2",
        "pre": CODE,
        "a[href='https://example.org/a_(b)'][rel~=noopener]": "a link",
    }
    assert {at: tab.answers.locator(at).text_content() for at in shown} == shown
    expect(tab.answers).to_contain_text("snake_case_name, 2 * 3 * 4")
    tab.answers.get_by_role("button", name="Copy").click()
    expect(tab.button("Copied")).to_be_visible()
    assert tab.page.evaluate("navigator.clipboard.readText()") == CODE


def test_hostile_output_stays_text(browser, server):
    """Without the page's Content-Security-Policy, which would hide a mistake."""
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    tags = f"<script>ran=1</script> <img src={elsewhere}/x onerror=ran=1> <svg onload=ran=1>"
    text = (
        f"{tags}\n\n[a](javascript:ran=1) [b](JaVaScRiPt:ran=1) [c](data:text/html,x) "
        f"<javascript:ran=1> [d](/mcp/tools) ![e]({elsewhere}/secret)\n\n"
        "```<img/src/onerror=ran=1>\n</code><script>ran=1</script>\n```\n"
        "| <iframe> |\n|---|\n| <style> |"
    )
    with browser.new_context(bypass_csp=True) as context:
        tab = Tab(context).open(server.url)
        tab.ask(tags, text)
        expect(tab.answers).to_contain_text(tags)
        active = "script, img, svg, iframe, style"
        assert not tab.page.locator(f":is(#transcript, #conversations) :is({active})").count()
        expect(tab.answers.locator("a[href^='javascript' i], a[href^=data]")).to_have_count(0)
        links = tab.answers.locator("a").evaluate_all("links => links.map((link) => link.href)")
        assert links == [f"{elsewhere}/x", f"{elsewhere}/secret"]
        assert tab.page.evaluate("window.ran") is None
        tab.check()


def test_only_the_pages_files_are_served_and_under_a_policy(server):
    assert "default-src 'self'" in server.get("/").headers["content-security-policy"]
    for name in "absent.js", "..%2Fapp.py", "%2E%2E":
        assert server.get(f"/page/{name}").status_code == 404


def test_reasoning_is_folded_until_it_is_opened(tab):
    tab.ask("Think", "Done", reasoning=True, reasoning_budget=4, logit_bias={300: 100})
    expect(tab.answers).to_have_text("Done")
    expect(tab.page.get_by_text("word300")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.get_by_text("word300")).to_be_visible()


def test_settings_are_kept_and_sent(tab):
    expect(tab.page.get_by_label("Model")).to_be_visible()
    tab.button("Settings").click()
    expect(tab.page.get_by_label("Top-k")).to_have_attribute("placeholder", "40")
    settings = {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "3"}
    for label, value in settings.items():
        tab.page.get_by_label(label).fill(value)
    tab.button("Save").click()
    tab.reload()
    tab.send("Hello", **ENDLESS)
    expect(tab.page.locator(".speed")).to_contain_text("Reached the token limit · 3 tokens")
    assert tab.history() == [("system", "Be brief."), ("user", "Hello")]
    assert tab.sent[-1]["temperature"] == 0 and "top_k" not in tab.sent[-1]


def test_the_theme_follows_the_system_unless_one_is_chosen(tab):
    body, light, dark = tab.page.locator("body"), "rgb(255, 255, 255)", "rgb(23, 25, 28)"
    expect(body).to_have_css("background-color", light)
    tab.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    tab.button("Settings").click()
    tab.page.get_by_label("Theme").select_option("light")
    tab.button("Save").click()
    expect(body).to_have_css("background-color", light)


def test_it_fits_a_phone(tab):
    tab.ask("x" * 200, f"```\n{CODE}\n```\n" + "|wide" * 20 + "\n" + "|-" * 20)
    tab.send("Note it", **NOTE)
    expect(tab.button("Allow")).to_be_visible()
    tab.page.set_viewport_size({"width": 375, "height": 550})
    expect(tab.button("Allow")).to_be_in_viewport(ratio=1)
    widths = "[document.documentElement.scrollWidth, scroller.scrollWidth]"
    assert max(tab.page.evaluate(widths)) <= 375
    tab.button("Settings").click()
    expect(tab.button("Save")).to_be_in_viewport(ratio=1)
    tab.button("Cancel").click()
    expect(tab.conversations).to_be_hidden()
    tab.button("Conversations").click()
    tab.conversations.click()
    expect(tab.conversations).to_be_hidden()


def test_a_tool_runs_once_and_only_when_it_is_allowed(tab, folder):
    tab.send("Note it", **NOTE)
    expect(tab.button("Allow")).to_be_visible()
    tab.reload()
    expect(tab.page.locator(".call")).to_contain_text('"text": "Buy milk"')
    assert not notes_in(folder)
    tab.click("Allow", "It is noted.")
    assert tab.history()[-1] == ("tool", "Noted <b>Buy milk</b>")
    expect(tab.page.locator(".call details pre")).to_have_text("Noted <b>Buy milk</b>")
    tab.click("Regenerate", "Done.")
    assert notes_in(folder) == ["Buy milk"]


def test_a_call_that_is_denied_or_passed_over_does_not_run(tab, folder):
    denied = "tool", "The user did not allow this tool call."
    tab.send("Note it", **NOTE)
    tab.click("Deny", "As you wish.")
    assert tab.history()[-1] == denied
    tab.send("Note it after all", **NOTE)
    expect(tab.button("Allow")).to_be_visible()
    tab.ask("Never mind", "Fine.")
    assert tab.history()[-2] == denied
    expect(tab.page.locator(".call summary")).to_have_text(["Not run"] * 2)
    assert not notes_in(folder)


def test_each_of_several_calls_is_asked_about(tab, folder):
    """The stream is made up, since a random model cannot be held to two calls."""
    functions = [
        {"name": "notebook__add", "arguments": '{"a": 9007199254740993, "b": 0}'},
        {"name": "notebook__note", "arguments": '{"text": "\u202eBuy milk"}'},
    ]
    calls = [{"index": n, "id": f"c{n}", "function": one} for n, one in enumerate(functions)]
    chunk = {"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}]}
    stream = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream), times=1)
    tab.send("Do both")
    tab.button("Allow").click()
    second = tab.page.locator(".call").last
    expect(second).to_contain_text(r"\u{202e}Buy milk")
    second.get_by_role("button", name="Allow").dispatch_event("click", {"detail": 2})
    tab.click("Deny", "One of two.")
    assert tab.history()[-2] == ("tool", "9007199254740993")
    assert not notes_in(folder)


def test_tools_can_be_left_out_and_a_broken_server_is_shown(tab):
    tab.button("Tools (2) ⚠").click()
    expect(tab.page.locator("#tools .error")).to_contain_text("no-such-program")
    tab.page.get_by_label("Add two numbers.").uncheck()
    tab.button("Done").click()
    tab.ask("Hello", "Hi")
    assert [tool["function"]["name"] for tool in tab.sent[-1]["tools"]] == ["notebook__note"]


def test_it_works_with_a_prefix_a_key_and_several_models(shared_tab, small_file, tmp_path):
    model = f"source = {json.dumps(str(small_file))}\nchat_template = 'chatml'\n"
    (config := tmp_path / "models.toml").write_text(f"[models.one]\n{model}[models.two]\n{model}")
    with serving("--config", config, "--api-prefix", "/llm", "--api-key", "sesame") as server:
        assert server.get("/mcp/tools").status_code == 401
        tab = shared_tab.open(server.url)
        key = tab.page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(tab.page.get_by_text("The server refused this key.")).to_be_visible()
        expect(key).to_have_value("")
        key.fill("sesame")
        key.press("Enter")
        expect(tab.page.locator("#model option")).to_have_text(["one", "two"])
        tab.button("Settings").click()
        expect(tab.page.get_by_label("Top-k")).to_have_attribute("placeholder", "default")
        tab.button("Cancel").click()
        tab.page.select_option("#model", "two")
        tab.reload()
        tab.ask("Hello", "Hi")
        expect(tab.answers).to_have_text("Hi")
        expect(tab.page.locator("#open-tools")).to_be_hidden()
        models = server.get("/v1/models", headers={"X-API-Key": "sesame"}).json()["data"]
        assert [one["status"]["value"] for one in models] == ["unloaded", "loaded"]
        assert "sesame" not in tab.page.evaluate("JSON.stringify(localStorage)")
        assert all(url.startswith(server.url) for url in tab.requested)
    tab.send("Still there?", **saying("No"))
    expect(tab.page.locator("#transcript .error")).to_have_text("The server cannot be reached.")
    tab.check()


def test_no_ui_turns_off_the_page_and_its_tools():
    client = TestClient(Server(ServerOptions(ui=False), ModelRegistry([], budget=0)).app)
    responses = [client.get(path) for path in ("/", "/page/app.js", "/mcp/tools")]
    for response in *responses, client.post("/mcp/call", json={"name": "any"}):
        assert response.status_code == 404 and "--no-ui" in response.text
