"""Keys, other web sites, TLS, limits, and what stays out of the log."""

import json
import ssl

import httpx2
import pytest
import trustme

from tests.server import serving

ANN, BOB = {"Authorization": "Bearer ann-secret"}, {"X-API-Key": "bob-secret"}
SHORT = {"prompt": "a", "n_predict": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("access") / "slots").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(small_file, folder):
    keys = folder.parent / "keys.txt"
    keys.write_bytes("# Bob\r\n bob-secret \r\n\r\n".encode("utf-8-sig"))
    flags = "--api-key", "ann-secret,other", "--api-key-file", keys, "--slot-save-path", folder
    sites = "--allowed-origin", "https://app.example", "--allowed-host", "llm.example"
    with serving("-m", small_file, *flags, *sites, "--max-body", 1, "-v") as server:
        yield server


def test_every_route_but_health_and_the_page_needs_a_key(server):
    paths = server.get("/openapi.json", headers=ANN).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert len(routes) > 20
    for method, path in [
        *routes,
        ("get", "/openapi.json"),
        ("post", "/page/app.js"),
        ("get", "/x"),
    ]:
        assert server.http.request(method, path).status_code == 401, path
    for path in "/health", "/v1/health", "/", "/page/app.js":
        assert server.get(path).status_code == 200
    for wrong in (
        "Bearer ann-secre",
        "Bearer ",
        "Basic ann-secret",
        "Bearer # Bob",
        "Bearer é".encode(),
    ):
        response = server.get("/v1/models", headers={"Authorization": wrong.strip()})
        assert response.json()["error"]["type"] == "authentication_error"
    assert server.get("/v1/models", headers=BOB).status_code == 200


def test_a_key_sees_and_reuses_nothing_of_anothers(server):
    asked = {"prompt": list(range(10, 90)), "n_predict": 1, "id_slot": 3}

    def reused(key):
        return server.ok("/completion", key, **asked)["timings"]["cache_n"]

    assert [reused(ANN), reused(ANN)] == [0, 79]
    server.ok("/slots/3?action=save", ANN, filename="mine")
    assert server.get("/slots", headers=BOB).json()[3]["n_tokens"] == 0
    assert server.post("/slots/3?action=restore", BOB, filename="mine").status_code == 400
    assert reused(BOB) == 0
    server.ok("/slots/3?action=erase", BOB)
    assert [reused(ANN), reused(BOB)] == [79, 0]


@pytest.mark.parametrize(
    "name", ["../out", "..", "a/b", "a\\b", "", "a\0", "C:x", "nul", "x" * 300, "ABSOLUTE"]
)
def test_a_slots_file_stays_in_its_folder(server, folder, name):
    before = set(folder.parent.rglob("*"))
    name = name.replace("ABSOLUTE", str(folder.parent / "out"))
    response = server.post("/slots/0?action=save", ANN, filename=name)
    assert response.status_code == 400 and set(folder.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "localhost:80", "Origin": "http://localhost:80"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "llm.example", "Origin": "https://llm.example"}, 200),
        ({"Origin": "https://app.example"}, 200),
    ],
)
def test_other_sites_are_kept_out(server, headers, status):
    response = server.post("/completion", ANN | headers, **SHORT)
    assert response.status_code == status
    shared = "https://app.example" if "https://app.example" in headers.values() else None
    assert response.headers.get("access-control-allow-origin") == shared


def test_an_allowed_site_passes_its_preflight_without_a_key(server):
    asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    response = server.http.options("/completion", headers=asking)
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (
        204,
        "authorization",
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/completion", b" " * (2**20 + 1), 413, "1 MiB"),
        ("/completion", [b" " * 2**19] * 3, 413, "1 MiB"),
        ("/completion", b"[" * 65 + b"]" * 65, 400, "nested"),
        ("/completion", b"[" * 100_000, 400, "nested"),
        ("/completion", b'{"prompt": "\xff"}', 400, "not JSON"),
        ("/completion", b'{"prompt": "\\ud800"}', 400, "not JSON"),
        ("/completion", b'{"prompt": "a", "top_p": NaN}', 400, "not JSON"),
        ("/completion", b"[]", 400, "JSON object"),
        ("/completion", b"[" + b"[]," * 2**18 + b"0]", 400, "brackets"),
        ("/completion", dict.fromkeys(map(str, range(257))), 400, "256 fields"),
        ("/apply-template", {"messages": [{}] * 4097}, 400, "4096"),
        ("/completion", {"prompt": "a", "logit_bias": [["a" * 999, 1]] * 66}, 400, "65,536"),
        ("/lora-adapters", b'[{"id": 0}]', 400, "no adapter 0"),
        ("/completion", b"", 400, "missing"),
        ("/completion", {"prompt": [-1]}, 400, "-1"),
        ("/completion", {"prompt": "a", "grammar": "root ::= x"}, 400, "line 1"),
        ("/completion", {"prompt": "a", "stop": ["x"] * 257}, 400, "256"),
        ("/completion", {"prompt": "a", "lora": [{"id": 0}]}, 400, "no adapter 0"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 65}, 400, "--max-answers"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "--max-inputs"),
        ("/v1/nothing", {}, 404, "openapi.json"),
        ("/props", {}, 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_in_openais_shape(server, path, body, status, said):
    content = (
        json.dumps(body)
        if isinstance(body, dict)
        else iter(body)
        if isinstance(body, list)
        else body
    )
    response = server.http.post(path, content=content, headers=ANN)
    error = response.json()["error"]
    assert response.status_code == status and said in error["message"]
    is_openais = "/v1/" in path and path != "/v1/nothing"
    assert isinstance(error["code"], str | None) if is_openais else error["code"] == status


def test_prompts_and_keys_stay_out_of_the_log(server):
    server.post("/completion?key=ann-secret", ANN, prompt="a private word", top_k="private")
    server.post("/private", BOB)
    server.post("/v1/chat/completions", ANN, messages=[{"role": "private"}], model="private")
    server.ok("/v1/completions", ANN, prompt="a private word", max_tokens=1)
    assert server.get("/v1/models/private", headers=BOB).is_success
    assert "private" not in server.log + server.get("/metrics", headers=ANN).text
    assert "secret" not in server.log and "POST /v1/completions 200" in server.log


def test_tls_and_a_rate_limit_for_each_key(tiny_file, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = "--ssl-cert-file", tmp_path / "cert.pem", "--ssl-key-file", tmp_path / "key.pem"
    keys = {"LLAMA_API_KEY": "ann-secret,bob-secret"}
    with serving("-m", tiny_file, *tls, "--rate-limit", 2, env=keys, verify=trust) as server:
        responses = [server.get("/v1/models", headers=key) for key in (ANN, ANN, BOB, ANN)]
        assert [one.status_code for one in responses] == [200, 200, 200, 429]
        assert 0 < int(responses[-1].headers["retry-after"]) <= 30
        assert server.url.startswith("https://") and server.get("/health").is_success
        with pytest.raises(httpx2.TransportError):
            httpx2.get(server.url.replace("https", "http"), trust_env=False)
