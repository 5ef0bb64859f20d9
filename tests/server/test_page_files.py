"""Text and PDF attachments on the chat page, and its key and rate limit."""

import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server import serving
from tests.server.page_helpers import TEMPLATE, Tab, chromium

KEY = {"X-API-Key": "sesame"}


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def pdf(*pages):
    """With no table of offsets, which a reader rebuilds. F2 needs one of the reader's CMaps."""
    system = "/CIDSystemInfo << /Registry (Adobe) /Ordering (Japan1) /Supplement 2 >>"
    descriptor = "/FontDescriptor << /Type /FontDescriptor /FontName /HeiseiMin-W3 /Flags 6 >>"
    fonts = (
        "/F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> "
        "/F2 << /Type /Font /Subtype /Type0 /BaseFont /HeiseiMin-W3 /Encoding /UniJIS-UCS2-H "
        "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /HeiseiMin-W3 "
        f"{system} {descriptor} >>] >>"
    )
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 800] "
        f"/Resources << /Font << {fonts} >> >> >>",
    ]
    for operators in pages:
        stream = f"BT 50 700 Td 14 TL {operators} ET"
        objects.append(f"<< /Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF".encode()


@pytest.fixture(scope="module")
def server(small_file):
    flags = "--chat-template", TEMPLATE, "--reasoning", "off", "--max-body", 1, "-t", 1
    keys = {"LLAMA_API_KEY": "sesame,limited"}
    with serving("-m", small_file, *flags, "--rate-limit", 4, env=keys) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser, server):
    with browser.new_context() as context:
        yield (tab := Tab(context).open(server.url))
        tab.check()


def enter(tab, key):
    tab.page.get_by_label("API key").fill(key)
    tab.button("Use key").click()


def test_text_and_pdfs_reach_the_model_and_are_stored(tab):
    enter(tab, "sesame")
    paper = pdf("/F1 12 Tf (One) Tj T* (Two) Tj", "/F2 12 Tf <65E5672C> Tj")
    files = {"a.md": b"```\n<b>\n", "gone": b"x", "w.txt": "é".encode("utf-16"), "p.pdf": paper}
    tab.page.set_input_files("#chooser", [file(*one) for one in files.items()])
    expect(tab.page.locator("#attached summary")).to_contain_text(list(files))
    tab.button("Remove gone").click()
    tab.ask("Sum up", "Done")
    question = (
        "File: a.md\n````\n```\n<b>\n````\n\nFile: w.txt\n```\né\n```\n\n"
        "File: p.pdf\n```\nOne\nTwo\n\n日本\n```\n\nSum up"
    )
    assert tab.history() == [("user", question)]
    tab.reload()
    tab.page.locator("#transcript summary", has_text="p.pdf").click()
    expect(tab.page.get_by_text("日本")).to_be_visible()
    tab.click("Regenerate", "Again")
    assert tab.history() == [("user", question)]


def test_a_file_that_cannot_be_sent_is_refused_with_the_reason(tab):
    enter(tab, "sesame")
    Image.new("L", (8, 8)).save(scan := io.BytesIO(), "pdf")
    refused = {
        "“a.zip” is not an image, a PDF, or text": b"PK\3\4\0\0",
        "“latin.txt” is not an image, a PDF, or text": "café au lait".encode("latin-1"),
        "“empty.txt” is empty": b"",
        "“scan.pdf” has no text": scan.getvalue(),
        "“cut.pdf” cannot be read as a PDF": b"%PDF-1.4",
        "“long.txt” has more than a million characters": b"x" * 1_000_001,
        "“wide.txt” does not fit": "é".encode() * 600_000,
    }
    files = [file(why[1:].partition("”")[0], content) for why, content in refused.items()]
    tab.page.set_input_files("#chooser", files)
    expect(tab.page.locator("#attach-problems p")).to_contain_text(list(refused))
    expect(tab.page.locator("#attached li")).to_have_count(0)


def test_a_refused_key_is_forgotten_and_only_messages_use_up_the_rate_limit(tab, server):
    tab.page.get_by_label("Remember on this device").check()
    enter(tab, "wrong")
    expect(tab.page.get_by_text("The server refused this key.")).to_be_visible()
    expect(tab.page.get_by_label("API key")).to_have_value("")
    assert "wrong" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    tab.button("Cancel").click()
    tab.send("Hello")
    error = tab.page.locator("#transcript .error")
    expect(error).to_contain_text("API Key")
    enter(tab, "limited")
    expect(error).to_have_count(0)
    expect(tab.page.locator("#server-notice")).to_be_hidden()
    for _ in range(2):
        tab.reload()
        tab.button("Settings").click()
        expect(tab.page.get_by_label("Top-k")).to_have_attribute("placeholder", "40")
        tab.button("Cancel").click()
    tab.click("Try again", "Hi")
    paths = {url.removeprefix(server.url.rstrip("/")) for url in tab.requested}
    counted = {path for path in paths if not path.startswith(("/page/", "/#"))} - {"/", "/health"}
    assert counted == {"/v1/chat/completions"}


def test_the_pages_own_routes_need_the_key_and_are_not_counted(server):
    [name] = [one["id"] for one in server.get("/page/v1/models", headers=KEY).json()["data"]]
    for path in "/page/v1/models", "/page/mcp/tools", f"/page/props?model={name}":
        assert server.get(path).status_code == 401
        assert server.get(path, headers=KEY | {"Origin": "http://localhost:1"}).status_code == 403
        assert all(server.get(path, headers=KEY).json() for _ in range(5))


def test_a_library_is_sent_once_and_nothing_outside_the_page(server):
    path = "/page/vendor/katex/dist/katex.mjs"
    tag = server.get(path).headers["etag"]
    assert server.get(path, headers={"If-None-Match": tag}).status_code == 304
    for name in "absent.js", "..%2F..%2Fapp.py", "a%00.js", "x" * 300 + ".js":
        assert server.get(f"/page/vendor/{name}").status_code == 404
