"""`--mcp-config`, with servers that the official SDK runs."""

import asyncio
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaloom.errors import InputError
from llamaloom.server.mcp import Bridge, read_config
from tests.cli import llamaloom
from tests.server import eventually, serving
from tests.server.mcp_helpers import listening, notes_in, number_in, on_stdio, url_of, write_config

TRANSPORTS = ["stdio", "sse", "http"]
DEAF = """
import os, pathlib, sys, time
pathlib.Path(sys.argv[1]).write_text(str(os.getpid()))
time.sleep(300)
"""


def listed(server):
    """Once no server is still connecting."""

    def settled():
        listing = server.get("/mcp/tools").json()
        return all(one["state"] != "waiting" for one in listing["servers"]) and listing

    return eventually(settled)


def state_of(server, name):
    return next(one for one in listed(server)["servers"] if one["name"] == name)


def call(server, tool, /, **arguments):
    return server.ok("/mcp/call", name=tool, arguments=arguments)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp")


@pytest.fixture(scope="module")
def server(small_file, folder):
    with listening("sse", folder / "sse"), listening("http", folder / "http"):
        headers = {"X-Token": "${TOKEN}"}
        sse, http = url_of("sse", folder / "sse"), url_of("http", folder / "http")
        servers = [
            {"name": "stdio", **on_stdio(folder / "stdio", env={"GIVEN": "${TOKEN}"})},
            {"name": "sse", "transport": "sse", "url": sse, "headers": headers},
            {"name": "http", "url": http + "?token=${TOKEN}", "headers": headers},
            {"name": "only add", "url": http, "tools": ["add", "nite"]},
            {"name": "absent", "command": "no-such-program"},
            {"name": "quitter", "command": sys.executable, "args": ["-c", ""]},
            {"name": "lost", "url": http + "/wrong?token=${TOKEN}"},
            {"name": "lost sse", "type": "sse", "url": sse + "/wrong?token=${TOKEN}"},
        ]
        flags = "-m", small_file, "--mcp-config", write_config(folder, {"servers": servers})
        with serving(*flags, "--chat-template", "chatml", env={"TOKEN": "hunter2"}) as server:
            listed(server)
            yield server
    assert "hunter2" not in server.log


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tools_are_listed_and_called(server, transport):
    add = next(tool for tool in listed(server)["tools"] if tool["name"] == f"{transport}__add")
    assert (add["server"], add["tool"]) == (transport, "add")
    assert add["description"] == "Add two numbers."
    assert add["parameters"]["required"] == ["a", "b"]
    result = call(server, add["name"], a=2**62, b=1)
    assert result == {"content": str(2**62 + 1), "is_error": False}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_tools_refusal_is_a_result(server, transport):
    result = call(server, f"{transport}__refuse")
    assert result["is_error"] and "The notebook is full." in result["content"]


@pytest.mark.parametrize("transport", ["sse", "http"])
def test_headers_are_sent(server, transport):
    assert call(server, f"{transport}__header", name="x-token")["content"] == "hunter2"


def test_a_child_gets_its_own_variables_and_not_the_servers(server):
    assert call(server, "stdio__variable", name="GIVEN")["content"] == "hunter2"
    assert call(server, "stdio__variable", name="TOKEN")["content"] == "unset"


def test_an_odd_name_is_made_safe_and_a_picture_is_left_out(server):
    name = next(one["name"] for one in listed(server)["tools"] if one["tool"] == "draw a picture")
    assert name.startswith("stdio__draw_a_picture-")
    assert call(server, name)["content"] == "[image/png left out: only text is supported]"


def test_a_rule_that_no_grammar_enforces_does_not_keep_a_tool_from_a_chat(server):
    [tag] = [tool for tool in listed(server)["tools"] if tool["name"] == "stdio__tag"]
    tools = [{"type": "function", "function": {"name": "tag", "parameters": tag["parameters"]}}]
    messages = [{"role": "user", "content": "Tag it"}]
    response = server.post("/v1/chat/completions", messages=messages, tools=tools, max_tokens=1)
    assert response.is_success and "not enforced" in response.headers["x-llamaloom-warning"]
    prompt = server.ok("/apply-template", messages=messages, tools=tools)["prompt"]
    assert '"contains"' in prompt and '"uniqueItems": true' in prompt
    tools[0]["function"]["strict"] = True
    assert server.post("/v1/chat/completions", messages=messages, tools=tools).status_code == 400


def test_only_allowed_tools_can_be_called(server, folder):
    offered = [tool["name"] for tool in listed(server)["tools"] if tool["server"] == "only add"]
    assert offered == ["only-add__add"]
    for name in "only-add__note", "nobody__note", "":
        response = server.post("/mcp/call", name=name, arguments={"text": "Buy milk"})
        assert response.status_code == 400 and "There is no MCP tool" in response.text
    assert not notes_in(folder / "http")
    assert "has no tool 'nite'. Did you mean" in server.log


def test_calls_are_logged_without_their_arguments(server):
    call(server, "http__variable", name="CONFIDENTIAL")
    eventually(lambda: "MCP call: server 'http', tool 'variable'" in server.log)
    assert "CONFIDENTIAL" not in server.log


def test_another_site_cannot_call_a_tool(server, folder):
    origin = {"Origin": "https://elsewhere.example"}
    response = server.post("/mcp/call", origin, name="http__note", arguments={"text": "Buy milk"})
    assert response.status_code == 403 and not notes_in(folder / "http")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("absent", "no-such-program: No such file or directory"),
        ("quitter", "closed"),
        ("lost", "Not Found"),
        ("lost sse", "HTTP status 404"),
    ],
)
def test_a_server_that_never_starts_says_why(server, name, reason):
    state = state_of(server, name)
    assert state["state"] == "failed" and reason in state["error"]
    assert "hunter2" not in state["error"]
    result = call(server, name.replace(" ", "-") + "__add")
    assert result["is_error"] and reason in result["content"]


def test_a_call_that_kills_its_server_is_not_repeated_and_the_server_is_restarted(server, folder):
    result = call(server, "stdio__crash")
    assert result["is_error"] and "The MCP server 'stdio' failed" in result["content"]
    assert call(server, "stdio__add", a=1, b=2)["content"] == "3"
    assert notes_in(folder / "stdio") == ["crash"]


def bridged(folder, servers):
    return Bridge(read_config(write_config(folder, {"mcpServers": servers})))


@pytest.mark.parametrize("transport", ["sse", "http"])
def test_a_remote_server_that_dies_in_a_call_fails_it(tmp_path, transport):
    async def use(bridge):
        async with bridge.connected():
            return await bridge.call("one__crash", {}), await bridge.call("one__add", {})

    with listening(transport, tmp_path):
        bridge = bridged(tmp_path, {"one": {"url": url_of(transport, tmp_path)}})
        for result in asyncio.run(use(bridge)):
            assert result["is_error"] and "no answer" not in result["content"]
    assert notes_in(tmp_path) == ["crash"]


def test_a_server_or_a_call_that_stays_silent_times_out(server, folder, tmp_path):
    async def use(bridge):
        async with bridge.connected():
            return await asyncio.gather(bridge.call("slow__wait", {}), bridge.call("mute__x", {}))

    mute = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    slow = {"url": url_of("http", folder / "http")}
    bridge = bridged(tmp_path, {"slow": slow | {"timeout": 1}, "mute": mute | {"timeout": 1}})
    for result in asyncio.run(use(bridge)):
        assert result["is_error"] and "no answer in 1 s" in result["content"]


def test_children_end_with_the_server_even_if_busy_or_deaf(small_file, tmp_path):
    deaf = {"command": sys.executable, "args": ["-c", DEAF, str(tmp_path / "deaf")]}
    config = write_config(tmp_path, {"mcpServers": {"busy": on_stdio(tmp_path), "deaf": deaf}})
    flags = "-m", small_file, "--mcp-config", config, "--drain-timeout", 1
    with ThreadPoolExecutor() as pool, serving(*flags, ready=False) as server:
        waiting = pool.submit(server.post, "/mcp/call", name="busy__wait")
        eventually((tmp_path / "waiting").exists)
        children = [number_in(tmp_path / name) for name in ("pid", "deaf")]
        assert all(map(is_running, children))
        server.process.send_signal(signal.SIGTERM)
        assert waiting.result().status_code == 503
        server.process.wait(60)
    assert not any(map(is_running, children))


def test_both_forms_mean_the_same(tmp_path):
    files = {"command": "npx", "args": ["-y", "files", "/allowed/path"]}
    search = {"url": "http://localhost:3001/sse"}
    as_list = [
        {"name": "filesystem", "transport": "stdio", **files},
        {"name": "web-search", "transport": "sse", **search},
    ]
    as_table = {"filesystem": files, "web-search": search}
    servers = read_config(write_config(tmp_path, {"servers": as_list}))
    assert [server.transport for server in servers] == ["stdio", "sse"]
    assert servers[0].args == ("-y", "files", "/allowed/path")
    for section in "mcpServers", "servers":
        assert read_config(write_config(tmp_path, {section: as_table})) == servers


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(tmp_path, encoding):
    text = '{"mcpServers":\r\n {"Zoë": {"type": "streamable-http", "url": "http://localhost/"}}}'
    (tmp_path / "mcp.json").write_bytes(text.encode(encoding))
    [server] = read_config(tmp_path / "mcp.json")
    assert (server.name, server.transport) == ("Zoë", "http")


def test_variables_are_filled_in_except_for_disabled_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("TOP", "/top")
    servers = {
        "on": {"command": "${TOP}/run", "args": ["${env:TOP}", "${UNSET:-else}", "$TOP", 80]},
        "off": {"url": "${UNSET}", "disabled": True},
    }
    [server] = read_config(write_config(tmp_path, {"mcpServers": servers}))
    assert (server.command, server.args) == ("/top/run", ("/top", "else", "$TOP", "80"))


def entry(**values):
    return json.dumps({"mcpServers": {"a": values}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", 'expected {"servers"'),
        ("[]", 'expected {"servers"'),
        ('{"servers": [\n{},]}', "is not JSON: line 2"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        ('{"mcpservers": {}}', "Did you mean"),
        ('{"servers": 1}', "must be a list or a table"),
        ('{"servers": ["npx"]}', "servers[0] must be a table"),
        ('{"servers": [{"command": "x"}]}', "servers[0]: name is missing"),
        ('{"mcpServers": {"a": {}, "a": {}}}', "'a' is given twice"),
        (json.dumps({"servers": [{"name": "a", "command": "x"}] * 2}), "the name 'a' is taken"),
        (entry(), "mcpServers.a: command is missing"),
        (entry(command="x", arg=[]), "arg is not an option. Did you mean"),
        (entry(command="x", args="-y"), "args is '-y'"),
        (entry(command="x", autoApprove=["note"]), "autoApprove is not an option"),
        (entry(command="x", timeout=30000), "timeout is 30000"),
        (entry(command="x", disabled="false"), "disabled is 'false'"),
        (entry(command="x", url="http://localhost"), "command does not apply to the http"),
        (entry(command="x", type="stdio", transport="stdio"), "Keep one"),
        (entry(command="x", env={"KEY": "${UNSET}"}), "env.KEY needs the environment variable"),
        (entry(url="localhost:3001"), "url must start with http"),
        (entry(url="http://localhost", type="websocket"), "transport is 'websocket'"),
        (entry(url="http://localhost", headers={"Key": "hunter2\n"}), "headers.Key must be"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    (path := tmp_path / "mcp.json").write_text(text)
    with pytest.raises(InputError) as raised:
        read_config(path)
    assert str(path) in str(raised.value) and message in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_a_bad_file_stops_the_command_before_it_listens(small_file, tmp_path):
    config = write_config(tmp_path, {"mcpServers": {"a": {}}})
    done = llamaloom("serve", "-m", small_file, "--port", 0, "--mcp-config", config)
    assert done.returncode and "command is missing" in done.stderr
    assert "listening" not in done.stderr
