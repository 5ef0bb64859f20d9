"""A person at the chat page."""

import contextlib
import json
import os
import shutil
import socket
import threading
from urllib.parse import urljoin

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from llamaloom.config.server import ServerOptions
from llamaloom.server.app import Server
from llamaloom.server.registry import ModelRegistry

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "assistant:{% if enable_thinking %}<think>{% endif %}"
)
QUIET = [
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic"),
]
FIREFOX = os.environ.get("LLAMALOOM_FIREFOX")
"""The program to test in place of Chromium."""
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    if FIREFOX:
        # Firefox calls Mozilla's services on its own.
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run it with tox -e firefox."
        assert (program := shutil.which(FIREFOX)), f"There is no {FIREFOX} on the PATH."
    elif not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        if FIREFOX:  # This channel drives an unpatched Firefox, through WebDriver BiDi.
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextlib.contextmanager
def modelless_server():
    """Yields the URL of a server with no model, which starts at once."""
    app = Server(ServerOptions(max_body=1), ModelRegistry([], budget=0)).app
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


class Tab:
    """`fields` are added to the page's chat requests, to make a random model say a given thing."""

    def __init__(self, context):
        self.page = page = context.new_page()
        self.questions, self.answers = page.locator(".bubble"), page.locator(".answer")
        self.conversations = page.locator("#conversations a")
        if FIREFOX:  # There, a route does not get the request's body.
            page.expose_function("amended", self._amended)
            page.add_init_script(_AMEND_FETCH)
        else:
            page.route("**/v1/chat/completions", self._amend)
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("pageerror", self._problem)
        page.on("console", lambda one: "Security Policy" in one.text and self._problem(one.text))

    def open(self, url):
        self.url, self.fields, self.sent, self.requested, self.problems = url, {}, [], [], []
        self.page.goto(url)
        return self

    def _problem(self, problem):
        self.problems.append(problem)

    def _amend(self, route):
        route.continue_(post_data=self._amended(route.request.post_data))

    def _amended(self, text):
        self.sent.append(body := json.loads(text))
        return json.dumps(body | self.fields)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text, **fields):
        self.fields = fields
        self.page.fill("#prompt", text)
        self.page.press("#prompt", "Enter")
        expect(self.questions.last).to_have_text(text)

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def ask(self, text, answer, **fields):
        self.send(text, **saying(answer), **fields)
        self.wait()

    def click(self, name, answer):
        """A button that leads to an answer."""
        self.fields = saying(answer)
        self.button(name).last.click()
        expect(self.answers.last).to_have_text(answer)
        self.wait()

    def history(self):
        """Of the last request."""
        return [(message["role"], message["content"]) for message in self.sent[-1]["messages"]]

    def stored(self, *records):
        """Adds the records to the browser's database, and returns all that it has."""
        return self.page.evaluate(_STORED, records)

    def reload(self):
        """A write that is under way would be lost, and `stored` waits for those."""
        self.stored()
        self.page.reload()

    def forget(self):
        self.stored()
        self.page.evaluate(
            """() => {
              localStorage.clear();
              indexedDB.deleteDatabase(`llamaloom:${location.pathname}`);
            }"""
        )

    def check(self):
        assert not self.problems
        assert all(url.startswith(urljoin(self.url, "/")) for url in self.requested)


def saying(text):
    return {"choices": [text], "tools": None}


_AMEND_FETCH = """{
  const { fetch } = window;
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return fetch(path, options);
    return fetch(path, { ...options, body: await amended(options.body) });
  };
}"""
_STORED = """async (records) => {
  const done = (request) => new Promise((resolve) => {
    request.onsuccess = () => resolve(request.result);
  });
  await (await import("./page/store.js")).loadAll();
  const database = await done(indexedDB.open(`llamaloom:${location.pathname}`));
  const store = database.transaction("conversations", "readwrite").objectStore("conversations");
  for (const record of records) store.put(record);
  const all = await done(store.getAll());
  await new Promise((resolve) => (store.transaction.oncomplete = resolve));
  return all;
}"""
