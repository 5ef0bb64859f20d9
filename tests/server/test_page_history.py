"""What the chat page keeps: branches, drafts, a full context, search, export, import and tabs."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server import serving
from tests.server.page_helpers import TEMPLATE, Tab, chromium, saying

ENDLESS = {"ignore_eos": True, "context_shift": True, "logit_bias": {300: 100}}
STORED = Path(__file__).parents[1] / "stored"
SHORTEN = "Go on without the oldest turns"


@pytest.fixture(scope="module")
def server(small_file):
    flags = "--chat-template", TEMPLATE, "--reasoning", "off", "-c", 256, "-t", 1
    with serving("-m", small_file, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def shared_tab():
    with chromium() as browser:
        tab = Tab(browser.new_context())
        tab.page.on("dialog", lambda dialog: dialog.accept("Pets"))
        yield tab


@pytest.fixture
def tab(shared_tab, server):
    yield shared_tab.open(server.url)
    shared_tab.page.fill("#prompt", "")
    shared_tab.forget()
    shared_tab.check()


def edit(tab, text):
    tab.button("Edit").first.click()
    tab.page.get_by_label("Edited message").fill(text)


def import_file(tab, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": data}
    tab.page.set_input_files("#import-chooser", file)
    return tab.page.locator("#report")


def exported(*conversations):
    return {"format": "llamaloom-conversations", "conversations": conversations}


def said(title, *texts):
    """A conversation in version 2, whose messages need no ids."""
    roles = "user", "assistant"
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"version": 2, "id": title, "revision": 1, "title": title, "messages": messages}


def show(tab, *records):
    tab.stored(*(record | {"updated": -number} for number, record in enumerate(records)))
    tab.reload()
    tab.conversations.first.click()


def test_a_double_click_sends_and_a_stopped_answer_leaves_the_finished_one(tab):
    tab.fields = ENDLESS
    tab.page.fill("#prompt", "Go on")
    tab.button("Send").dblclick(delay=50)
    expect(tab.answers).to_contain_text("word300 " * 20)
    tab.button("Stop").click()
    tab.click("Regenerate", "Finished")
    tab.fields = ENDLESS
    tab.button("Regenerate").click()
    expect(tab.answers).to_contain_text("word300")
    tab.button("Stop").click()
    tab.wait()
    tab.reload()
    expect(tab.page.locator(".pager")).to_contain_text("3 / 3")
    tab.button("Previous version").press("Enter")
    expect(tab.answers).to_have_text("Finished")
    expect(tab.button("Previous version")).to_be_focused()
    tab.ask("Thanks", "Welcome")
    assert tab.history() == [("user", "Go on"), ("assistant", "Finished"), ("user", "Thanks")]


def test_an_edit_keeps_the_later_turns_when_the_server_is_down(tab):
    show(tab, said("One", "One", "First", "Two", "Second"))
    edit(tab, "Uno")
    tab.click("Regenerate", "Another")  # The editor stays open through that.
    tab.page.route("**/v1/chat/completions", lambda route: route.abort(), times=1)
    tab.button("Resend").click()
    expect(tab.page.locator("#transcript .error")).to_have_text("The server cannot be reached.")
    tab.reload()
    expect(tab.questions).to_have_text(["Uno"])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["First", "Another"])
    tab.button("Previous version").last.click()
    expect(tab.answers).to_have_text(["First", "Second"])


def test_deleting_takes_one_turn_or_one_version(tab):
    show(tab, said("Secret", "Secret", "Kept", "Two", "Second", "Three", "Third"))
    tab.click("Regenerate", "Another")
    tab.button("Delete").last.click()
    expect(tab.answers).to_have_text(["Kept", "Second", "Third"])
    tab.button("Delete").first.click()
    expect(tab.conversations).to_have_text(["Two"])
    [record] = tab.stored()
    assert [one["content"] for one in record["messages"]] == ["Two", "Second", "Three", "Third"]
    for left in 1, 0:
        tab.button("Delete").first.click()
        expect(tab.questions).to_have_count(left)
    expect(tab.conversations).to_have_count(0)
    assert not tab.stored()


def test_each_conversation_keeps_its_unsent_message_until_it_is_sent(tab):
    show(tab, said("Cats", "Cats", "Meow"))
    box = tab.page.locator("#prompt")
    box.fill("And\nkittens?")
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Buy milk"}
    tab.page.set_input_files("#chooser", notes)
    expect(tab.page.locator("#attached")).to_contain_text("notes.txt")
    tab.button("New chat").click()
    expect(box).to_have_value("")
    box.fill("Dogs")
    tab.reload()
    expect(box).to_have_value("Dogs")
    tab.ask("Dogs", "Woof")
    tab.conversations.last.click()
    expect(box).to_have_value("And\nkittens?")
    expect(tab.page.locator("#attached")).to_contain_text("notes.txt")
    tab.button("New chat").click()
    expect(box).to_have_value("")


def test_a_full_context_goes_on_without_the_oldest_turns(tab):
    long = [letter * 90 for letter in "abcd"]
    show(tab, said("Long", long[0], "A", long[1], "B", long[2], "C"))
    tab.send("Next", **saying("D"))
    tab.click(SHORTEN, "D")
    assert tab.history()[0][0] == "user" and long[0] not in json.dumps(tab.history())
    expect(tab.page.locator(".context-line")).to_be_visible()
    tab.reload()
    for text in long[:3]:  # It is not asked again.
        tab.ask(text, "E")
        expect(tab.answers.last).to_have_text("E")
    expect(tab.questions).to_have_count(7)
    tab.send("x" * 400)
    expect(tab.page.locator("#transcript .error")).to_contain_text("too long by itself")
    expect(tab.button(SHORTEN)).to_have_count(0)
    tab.button("Include them").click()
    tab.button("Try again").click()
    expect(tab.button(SHORTEN)).to_be_visible()
    assert len(tab.history()) == 15


def test_an_answer_that_filled_the_context_is_continued(tab):
    show(tab, said("Long", "a" * 150, "A"))
    tab.send("Go", ignore_eos=True, logit_bias={3 + ord("z"): 100})
    expect(tab.page.locator(".speed").last).to_contain_text("Reached the token limit")
    before = tab.answers.last.text_content()
    tab.fields["max_tokens"] = 2
    tab.button("Continue").click()
    tab.button(SHORTEN).click()
    expect(tab.answers.last).to_have_text(f"{before}zz")
    assert [role for role, _ in tab.history()] == ["user", "assistant"]
    assert tab.sent[-1]["continue_final_message"] and tab.answers.count() == 2


def test_an_answer_that_was_cut_while_reasoning_is_given_more_room(tab):
    record = said("Long", "One", "First", "Two", "")
    record["messages"][-1] |= {"reasoning_content": "Well", "finish": "length"}
    show(tab, record)
    expect(tab.button("Regenerate")).to_be_visible()
    expect(tab.button("Continue")).to_have_count(0)
    tab.click("Regenerate without the oldest turns", "Second")
    assert tab.history() == [("user", "Two")]


def test_renaming_searching_and_the_focus(tab):
    show(tab, said("Cats", "Cats", "Purr (softly)"), said("Dogs", "Dogs", "Woof"))
    tab.click("Regenerate", "Meow")
    tab.button("Rename Cats").click()
    edit(tab, "Kittens")
    tab.click("Resend", "Mew")
    tab.reload()
    search = tab.page.get_by_label("Search conversations")
    search.fill("(SOFT purr")
    expect(tab.conversations).to_have_text(["Pets"])
    tab.conversations.click()
    expect(tab.answers).to_have_text("Purr (softly)")
    search.fill("")
    tab.conversations.last.press("Enter")
    expect(tab.answers).to_have_text("Woof")
    expect(tab.page.locator("#prompt")).to_be_focused()
    tab.button("Delete Dogs").press("Enter")
    expect(tab.conversations).to_have_text(["Pets"])
    expect(tab.conversations).to_be_focused()
    tab.button("Delete Pets").press("Enter")
    expect(tab.button("New chat")).to_be_focused()


def test_a_chat_that_is_deleted_in_another_tab_stays_deleted(tab):
    tab.send("Go on", **ENDLESS)
    tab.page.fill("#prompt", "Unsent")
    other = Tab(tab.page.context).open(tab.url)
    other.page.once("dialog", lambda dialog: dialog.accept())
    other.button("Delete Go on").click()
    expect(tab.questions).to_have_count(0)
    expect(tab.page.locator("#prompt")).to_have_value("Unsent")
    other.page.close()
    assert not tab.stored() and not tab.conversations.count()


def test_what_is_exported_is_imported_whole_and_once(tab):
    records = json.loads((STORED / "0.2/browser.json").read_text())["records"]
    tab.stored(*records)
    tab.reload()
    with tab.page.expect_download() as download:
        tab.button("Export all").click()
    tab.requested.clear()
    data = Path(download.value.path()).read_bytes()
    assert json.loads(data) == json.loads((STORED / "0.2/page-export.json").read_text())
    expect(import_file(tab, data)).to_have_text("Imported 0 of 1. Here already: 1.")
    tab.page.locator("#conversations button").last.click()
    expect(tab.conversations).to_have_count(0)
    expect(import_file(tab, data)).to_have_text("Imported 1 of 1.")
    conversation, image = tab.stored()
    assert conversation | {"id": "tree", "revision": 5} == records[0]
    assert image["url"] == records[1]["url"]


def test_a_damaged_import_names_its_fault_and_harms_nothing(tab):
    good = said("<img src=x>", "Hi", "Hello")
    good["messages"][1] |= {"timings": {"predicted_n": {"toString": 0}}, "model": {"toString": 0}}
    loop = {"role": "user", "content": "", "id": "a", "parent": "a"}
    image = {"id": "i", "name": "x", "url": f"{tab.url}elsewhere"}
    refused = {
        "not JSON": json.dumps(exported(good)).encode()[:-5],
        "not made by": [good],
        "more than 10000 conversations": exported(*[0] * 10_001),
        "links between": exported(good | {"version": 3, "messages": [loop], "leaf": "a"}),
        "message 1 has": exported(good | {"messages": [{"role": "user", "content": 1}]}),
        "later version": exported(good | {"version": 4}),
        "not embedded": exported(good | {"messages": [loop | {"images": [image]}]}),
    }
    for fault, content in refused.items():
        expect(import_file(tab, content)).to_contain_text(fault)
    assert not tab.stored()
    report = import_file(tab, exported(good, None))
    expect(report).to_have_text("Imported 1 of 2. Conversation 2 has no messages.")
    tab.conversations.click()
    expect(tab.answers).to_have_text("Hello")
    expect(tab.conversations).to_have_text("<img src=x>")
