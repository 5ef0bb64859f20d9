"""Images on the chat page. The server is real, but the browser makes up its models."""

import base64
import io
import json
import random

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.server.page_helpers import Tab, chromium, modelless_server

ATTACH = "Attach images, text or PDFs"
ANSWER = {"choices": [{"delta": {"content": "Seen"}, "finish_reason": "stop"}]}
_HAND_OVER = """([type, name, bytes, texts]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  for (const kind of texts) data.setData(kind, "Cells");
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
  return !document.getElementById("prompt").dispatchEvent(event);
}"""

_EMPTY = """async () => {
  const store = await import("./page/store.js");
  for (const { id } of (await store.loadAll()).conversations) await store.remove(id);
  new BroadcastChannel("llamaloom:/").postMessage(null);  // As another tab would.
  localStorage.clear();
}"""


class SeeingTab(Tab):
    """Of its models only `blind` does not see. `asleep` and `dozing` are not loaded."""

    def __init__(self, context):
        super().__init__(context)
        self.devtools = context.new_cdp_session(self.page)
        self.attached = self.page.locator("#attached img")
        self.shown = self.page.locator("#transcript img")
        self.refusals = self.page.locator("#attach-problems p")
        self.error = self.page.locator("#transcript .error")
        self.page.route("**/v1/models", self._models)
        self.page.route("**/props?*", self._props)

    def open(self, url):
        self.loaded = {"seeing", "blind"}
        super().open(url)
        expect(self.button(ATTACH)).to_be_visible()
        return self

    def _models(self, route):
        names = "seeing", "blind", "asleep", "dozing"
        status = {name: "loaded" if name in self.loaded else "unloaded" for name in names}
        data = [{"id": name, "status": {"value": status[name]}} for name in names]
        models = [{"name": name, "capabilities": ["completion"]} for name in names]
        route.fulfill(json={"data": data, "models": models})

    def _props(self, route):
        path, _, model = route.request.url.partition("?model=")
        if not path.endswith("/page/props"):
            self.loaded.add(model)
        props = {"modalities": {"vision": model != "blind"}} if model in self.loaded else None
        route.fulfill(body=json.dumps(props))

    def _amend(self, route):
        self.sent.append(body := route.request.post_data_json)
        self.loaded.add(body["model"])
        route.fulfill(body=f"data: {json.dumps(ANSWER)}\n\ndata: [DONE]\n\n")

    def limit_storage(self, size):
        quota = {"origin": self.url.rstrip("/"), "quotaSize": size}
        self.devtools.send("Storage.overrideQuotaForOrigin", quota)

    def attach(self, *files):
        self.page.set_input_files("#chooser", files)

    def hand_over(self, how, file, texts=()):
        """Pastes or drops. Returns whether the page took the event from the browser."""
        return self.page.evaluate(_HAND_OVER, [how, file["name"], list(file["buffer"]), texts])

    def submit(self, text="", button=None):
        """Returns the content of each question in the request."""
        with self.page.expect_response("**/v1/chat/completions"):
            if button:
                self.button(button).press("Enter")
            else:
                self.page.fill("#prompt", text)
                self.page.press("#prompt", "Enter")
        self.wait()
        return [content for role, content in self.history() if role == "user"]


def file(name, image, **options):
    kind = "jpeg" if name.endswith(".jpg") else name.rpartition(".")[2]
    image.save(buffer := io.BytesIO(), kind, **options)
    return {"name": name, "mimeType": f"image/{kind}", "buffer": buffer.getvalue()}


def plain(colour):
    return file(f"{colour}.png", Image.new("RGB", (40, 30), colour))


def noise(name, side):
    pixels = random.Random(0).randbytes(3 * side * side)
    return file(name, Image.frombytes("RGB", (side, side), pixels))


def decoded(part):
    header, data = part["image_url"]["url"].split(",")
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (part["type"], header) == ("image_url", f"data:{Image.MIME[image.format]};base64")
    return image


def colours(parts):
    return [decoded(part).convert("RGB").getpixel((0, 0)) for part in parts]


@pytest.fixture(scope="module")
def url():
    with modelless_server() as url:
        yield url


@pytest.fixture(scope="module")
def shared_tab():
    with chromium() as browser:
        yield SeeingTab(browser.new_context(viewport={"width": 375, "height": 550}))


@pytest.fixture
def tab(shared_tab, url):
    """Loading the page again for each test would double their time."""
    if shared_tab.page.url == "about:blank":
        shared_tab.open(url)
    shared_tab.sent.clear()
    shared_tab.page.evaluate("document.getElementById('new-chat').click()")
    shared_tab.page.select_option("#model", "seeing")
    yield shared_tab
    shared_tab.stored()
    shared_tab.page.evaluate(_EMPTY)
    shared_tab.check()


def test_full_storage_loses_nothing_that_was_stored(tab):
    """The first test, since Chromium remembers for a while how much room a write found."""
    tab.limit_storage(300_000)
    tab.submit("Hello")
    [before] = tab.stored()
    assert before["version"] == 3
    tab.attach(noise("one.jpg", 800))
    [_, [image]] = tab.submit()
    expect(tab.page.locator("#storage-notice")).to_contain_text("storage is full")
    assert tab.stored() == [before]
    tab.limit_storage(1 << 30)
    tab.submit("Again")
    expect(tab.page.locator("#storage-notice")).to_be_hidden()
    assert tab.stored()[1]["url"] == image["image_url"]["url"]


def test_images_are_chosen_pasted_dropped_and_removed_on_a_phone(tab):
    with tab.page.expect_file_chooser() as choosing:
        tab.button(ATTACH).press("Enter")
    hostile = file("<img src=x onerror=alert(1)>" * 5 + ".gif", Image.new("P", (900, 9)))
    choosing.value.set_files([plain("red"), plain("black"), hostile])
    assert tab.hand_over("paste", plain("lime")) and tab.hand_over("drop", plain("blue"))
    assert not tab.hand_over("paste", plain("gray"), ["text/plain", "text/html"])
    expect(tab.attached).to_have_count(5)
    tab.button("Remove black.png").press("Enter")
    expect(tab.button(f"Remove {hostile['name']}")).to_be_focused()
    expect(tab.page.get_by_role("status")).to_have_text("Removed black.png.")
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    [[*images, text]] = tab.submit("Which?")
    assert colours(images) == [(255, 0, 0), (0, 0, 0), (0, 255, 0), (0, 0, 255)]
    assert text == {"type": "text", "text": "Which?"}
    assert (tab.attached.count(), tab.shown.count()) == (0, 4)
    tab.button(f"View {hostile['name']}").press("Enter")
    expect(tab.page.get_by_role("dialog")).to_contain_text(hostile["name"])
    expect(tab.button("Close")).to_be_in_viewport(ratio=1)
    tab.page.keyboard.press("Escape")
    assert tab.page.evaluate("Math.max(document.body.scrollWidth, scroller.scrollWidth)") <= 375


def test_the_same_bytes_are_sent_until_an_image_is_removed(tab):
    tab.attach(plain("red"), plain("blue"))
    [[red, blue]] = tab.submit()
    expect(tab.conversations).to_have_text(["red.png"])
    tab.reload()
    expect(tab.shown.first).to_have_js_property("naturalWidth", 40)
    assert tab.submit("And?") == tab.submit(button="Regenerate") == [[red, blue], "And?"]
    tab.button("Edit").first.press("Enter")
    tab.button("Remove red.png").press("Enter")
    assert tab.submit(button="Resend") == [[blue]]
    assert len(tab.stored()) == 3  # The first version of the question has both images.
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Previous version").first.press("Enter")
    tab.button("Delete").first.press("Enter")
    conversation, image = tab.stored()
    assert image["url"] == blue["image_url"]["url"] and "data:" not in json.dumps(conversation)
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.page.locator("#conversations button").last.dispatch_event("click")
    expect(tab.conversations).to_have_count(0)
    assert not tab.stored()


def test_a_photo_is_made_small_and_upright_and_transparency_white(tab):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "Camera"
    photo = file("photo.jpg", Image.new("L", (3000, 2250)), exif=exif)
    photo["buffer"] += bytes(1 << 20)
    tab.attach(photo, file("clear.webp", Image.new("RGBA", (8, 8))))
    [[photo, clear]] = tab.submit()
    assert decoded(photo).size == (1500, 2000) and not decoded(photo).getexif()
    assert colours([clear]) == [(255, 255, 255)]


def test_what_is_no_image_or_too_large_is_refused(tab):
    notes = {"name": "<b>notes.png", "mimeType": "image/png", "buffer": b"Buy milk"}
    tab.attach(notes, noise("huge.jpg", 1200), noise("one.jpg", 800), noise("two.jpg", 800))
    refusals = ["“<b>notes.png” is not an image", "“huge.jpg” is too large", "“two.jpg” does not"]
    expect(tab.refusals).to_contain_text(refusals)
    expect(tab.refusals.last).to_contain_text("the server takes 1 MiB")
    assert [len(parts) for parts in tab.submit()] == [1] and not tab.refusals.count()
    tab.attach(noise("three.jpg", 800))
    expect(tab.refusals).to_contain_text(["“three.jpg” does not fit"])
    settings = json.dumps({"version": 1, "system": "é" * 250_000})
    tab.page.evaluate("(text) => localStorage.setItem('llamaloom:/:settings', text)", settings)
    tab.send("And?")
    expect(tab.error).to_contain_text("the server takes 1 MiB")
    assert len(tab.sent) == 1


def test_only_a_model_that_sees_is_given_images(tab):
    tab.attach(plain("red"))
    expect(tab.attached).to_have_count(1)
    tab.page.select_option("#model", "blind")
    expect(tab.button(ATTACH)).to_be_hidden()
    assert tab.hand_over("drop", plain("blue"))
    expect(tab.refusals).to_have_text(["blind does not see images."])
    tab.page.press("#prompt", "Enter")
    expect(tab.refusals).to_contain_text(["Remove them"])
    with tab.page.expect_response("**/props?*"):
        tab.page.select_option("#model", "asleep")
    expect(tab.button(ATTACH)).to_be_hidden()
    assert not tab.sent and "asleep" not in tab.loaded
    assert colours(*tab.submit()) == [(255, 0, 0)]
    expect(tab.button(ATTACH)).to_be_visible()
    tab.page.select_option("#model", "dozing")
    tab.hand_over("paste", plain("blue"))
    assert colours(tab.submit()[1]) == [(0, 0, 255)]


def test_a_damaged_image_is_neither_fetched_nor_left_out_silently(tab, url):
    tab.attach(plain("red"))
    tab.submit()
    tab.stored(tab.stored()[1] | {"url": f"{url}elsewhere"})
    tab.reload()
    tab.button("Regenerate").press("Enter")
    expect(tab.error).to_contain_text("“red.png” is no longer in the browser's storage")
    assert len(tab.sent) == 1 and not any("elsewhere" in one for one in tab.requested)
    assert "; img-src 'self' data:;" in tab.page.request.get(url).headers["content-security-policy"]
