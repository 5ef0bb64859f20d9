"""Images, adapters and drafts over HTTP."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.api.test_adapters import adapted
from tests.cli import llamaloom
from tests.server import serving
from tests.vision.pictures import data_url, noise, png, question

IMAGE = noise(50, 40)
GREEDY = {"temperature": 0, "max_tokens": 8}
CHAT = "/v1/chat/completions"


def asking(url):
    return question({"type": "image_url", "image_url": {"url": url}})


@pytest.fixture(scope="module")
def site():
    """A web server of the test's own, with the paths that it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            moves = {"/near": "/a.png", "/far": f"http://localhost:{server.server_port}/b.png"}
            self.send_response(302 if self.path in moves else 404 if "no" in self.path else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(png(IMAGE))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def expected(seeing):
    with seeing("idefics3").engine() as engine:
        return engine.chat(question(IMAGE), **GREEDY).text


@pytest.fixture(scope="module")
def server(seeing):
    pair = seeing("idefics3")
    with serving("-m", pair.path, "--mmproj", pair.mmproj, "-c", 2048) as server:
        yield server


def test_a_slot_with_an_image_is_saved_and_restored(seeing, expected, tmp_path):
    pair, body = seeing("idefics3"), {"messages": asking(data_url(IMAGE)), **GREEDY}
    flags = "-m", pair.path, "--mmproj", pair.mmproj, "-c", 2048, "--slot-save-path", tmp_path
    with serving(*flags) as server:
        server.ok(CHAT, id_slot=0, **body)
        saved = server.ok("/slots/0?action=save", filename="seen")
        server.ok("/slots/0?action=erase")
        restored = server.ok("/slots/0?action=restore", filename="seen")
        assert restored["n_restored"] == saved["n_saved"]
        reply = server.ok(CHAT, **body)
    assert reply["choices"][0]["message"]["content"] == expected
    usage = reply["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_each_api_takes_an_image(server, expected):
    url, words = data_url(IMAGE), "What is this?"
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    reply = client.chat.completions.create(model="m", messages=asking(url), **GREEDY)
    assert reply.choices[0].message.content == expected
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": words}]
    given = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 8}
    assert client.responses.create(model="m", temperature=0, **given).output_text == expected
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model="m",
        messages=question({"type": "image", "source": source}),
        max_tokens=8,
        extra_body={"temperature": 0},
    )
    assert message.content[0].text == expected and message.usage.cache_read_input_tokens > 20
    text = server.ok("/apply-template", messages=asking(url))["prompt"]
    prompt = {"prompt_string": text, "multimodal_data": [source["data"]]}
    assert server.ok("/completion", prompt=prompt, **GREEDY)["content"] == expected
    assert server.get("/props").json()["modalities"]["vision"] is True


def test_by_default_nothing_is_fetched_or_read(server, site, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    before = list(site.asked)
    for url, said in (
        (f"{site.url}/a.png", "--media-host"),
        *((one, "--media-path") for one in (str(path), path.as_uri(), "file://a.png")),
        ("data:image/png;base64,!!", "not valid base64"),
        ("data:image/png;base64,AAAA", "not in a format"),
        (data_url(IMAGE)[:300], "damaged|base64"),
        (5, "is a int"),
    ):
        response = server.post(CHAT, messages=asking(url), **GREEDY)
        assert response.status_code == 400
        assert any(one in response.json()["error"]["message"] for one in said.split("|"))
    assert server.post(CHAT, messages=question({"type": "image", "path": str(path)})).is_error
    assert site.asked == before and server.get("/health").is_success


def test_an_operator_may_allow_a_folder_and_hosts(seeing, site, expected, tmp_path):
    (media := tmp_path / "media").mkdir()
    for path in media / "in.png", tmp_path / "out.png":
        IMAGE.save(path)
    (media / "link.png").symlink_to(tmp_path / "out.png")
    flags = "--media-path", media, "--media-host", f"127.0.0.1:{site.server_port}"
    with serving("-m", f"{seeing('idefics3').folder}:F32", *flags, "-c", 1024) as server:
        for url in "file://in.png", f"{site.url}/a.png", f"{site.url}/near":
            reply = server.ok(CHAT, messages=asking(url), **GREEDY)
            assert reply["choices"][0]["message"]["content"] == expected
        files = "../out.png", "link.png", tmp_path / "out.png", "%2e%2e/out.png", "none.png", "\0"
        for url in *(f"file://{one}" for one in files), f"{site.url}/far", f"{site.url}/no":
            response = server.post(CHAT, messages=asking(url))
            assert response.status_code == 400 and str(tmp_path) not in response.text
    assert "/b.png" not in site.asked


def test_the_command_takes_images(seeing, expected, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    run = "run", "-m", f"{seeing('idefics3').folder}:F32", "-n", 8, "--temp", 0
    assert llamaloom(*run, "--image", path, "-p", "What is this?").stdout == expected + "\n"
    typed = f"/image {path}\nWhat is this?\n".encode()
    assert llamaloom(*run, "-i", stdin=typed).stdout == expected + "\n"
    path.write_text("no image")
    assert "a.png' is not in a format" in llamaloom(*run, "--image", path, "-p", "?").stderr


def test_adapters_are_listed_changed_and_chosen(tiny_folder, tiny_file, tmp_path):
    paths = [adapted(tiny_folder, tmp_path / f"a{n}", seed=n)[1] for n in range(2)]
    (config := tmp_path / "serve.toml").write_text(
        f'[models.m]\nsource = "{tiny_file}"\nn_ctx = 1024\ndraft_model = "{tiny_file}"\n'
        'lora = ["a0.gguf", { path = "a1.gguf", scale = 0.5 }]\n'
    )
    with serving("--config", config, "--slot-save-path", tmp_path) as server:

        def said(**more):
            return server.ok("/completion", prompt="Hello there", **GREEDY, **more)["content"]

        def scales():
            return [one["scale"] for one in server.get("/lora-adapters").json()]

        assert server.get("/lora-adapters").json()[1] == {
            "id": 1,
            "path": str(paths[1]),
            "scale": 0.5,
        }
        choices = [[{"id": 0, "scale": 0}], [{"id": 0, "scale": 1}], [{"id": 1, "scale": 2}], []]
        with ThreadPoolExecutor(4) as pool:
            base, first, second, usual = pool.map(lambda one: said(lora=one), choices)
        assert len({base, first, second, usual}) == 4 and said(id_slot=0) == usual
        server.ok("/slots/0?action=save", filename="both")

        assert server.http.post("/lora-adapters", json=choices[1]).is_success
        assert (scales(), said()) == ([1, 0], first)
        assert "other adapters" in server.post("/slots/0?action=restore", filename="both").text
        server.ok("/lora-adapters", adapters=choices[2])
        assert (scales(), said()) == ([0, 2], second)
        assert server.ok("/models/unload") and (scales(), said()) == ([0, 2], second)
        for bad in [{"id": 2, "scale": 1}], [{"id": 0, "scale": "x"}], {"id": 0}, [None]:
            assert server.http.post("/lora-adapters", json=bad).status_code == 400
        assert scales() == [0, 2] and server.http.delete("/lora-adapters").is_success
        assert (scales(), said()) == ([0, 0], base)

        long = {"prompt": "Hi", "temperature": 0, "max_tokens": 100, "ignore_eos": True}
        drafted = server.ok("/completion", **long)
        plain = server.ok("/completion", **long, speculative={"n_max": 0})
        assert drafted["content"] == plain["content"] and "draft_n" not in plain["timings"]
        assert server.get("/slots").json()[0]["speculative"] is True
