"""Plugins that clash or fail, registered in this process."""

import sys
import types
from typing import ClassVar

import importlib_metadata
import pytest
from fastapi.testclient import TestClient

from llamaloom import Engine, cli
from llamaloom import plugins as discovery
from llamaloom.config.server import ServerOptions
from llamaloom.convert.hf.checkpoint import read_checkpoint
from llamaloom.convert.quantize.quant_rules import choose_types
from llamaloom.convert.quantize.quant_types import QUANTS
from llamaloom.errors import ConversionError, InputError, LlamaloomWarning, PluginError
from llamaloom.hookspecs import (
    Command,
    Drafter,
    DraftKind,
    QuantRules,
    Route,
    Spec,
    TokenizerConverter,
    hookimpl,
)
from llamaloom.server.app import Server
from llamaloom.server.registry import ModelRegistry
from llamaloom_architectures import llama

KIND = DraftKind("test", 0.9)


@pytest.fixture
def register(monkeypatch):
    """Adds a plugin with one class, as a distribution of its own."""
    found = list(importlib_metadata.entry_points(group=discovery.GROUP))

    def add(hook, name, thing, contract=2):
        module = types.ModuleType(f"outsider{len(found)}")
        spec = Spec(name, f"{module.__name__}:Thing")
        vars(module).update(Thing=thing, LLAMALOOM_CONTRACT=contract)
        setattr(module, f"llamaloom_{hook}", hookimpl(lambda: [spec]))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        found.append(importlib_metadata.EntryPoint("outsider", module.__name__, discovery.GROUP))
        discovery.installed_plugins.cache_clear()

    source = types.SimpleNamespace(entry_points=lambda group: found)
    monkeypatch.setattr(discovery, "importlib_metadata", source)
    yield add
    discovery.installed_plugins.cache_clear()


@pytest.mark.parametrize(("contract", "loads"), [(1, True), (2, True), (3, False)])
def test_only_a_plugin_for_a_later_contract_is_refused(register, contract, loads):
    register("architectures", "zebra", llama.Model, contract)
    assert ("zebra" in discovery.installed_plugins().architectures.names) == loads


@pytest.mark.parametrize(
    ("propose", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: [], "shorter"),
        (lambda *_: [[7]], "TypeError"),
        (lambda *_: [[(-1, KIND)]], "not a token and a DraftKind"),
        (lambda *_: [[(7, DraftKind("test", float("nan")))]], "not a token and a DraftKind"),
    ],
)
def test_a_faulty_drafter_fails_only_its_request(register, tiny_file, propose, cause):
    register("drafters", "odd", type("Odd", (Drafter,), {"propose": propose}))
    with Engine(tiny_file, drafters=["odd"]) as engine:
        with pytest.raises(PluginError, match=f"The drafter 'odd' of outsider.*{cause}"):
            engine.generate("fox", max_tokens=30, temperature=0)
        assert engine.generate("fox", max_tokens=30, temperature=0, draft_max=0).tokens


def test_a_draft_is_cut_to_its_limit_and_the_drafter_is_released_and_closed(register, tiny_file):
    events = []

    class Endless(Drafter):
        def propose(self, requests, budget):
            return [[(request.tokens[-1], KIND)] * 5000 for request in requests]

        def release(self, request):
            events.append("release")

        def close(self):
            events.append("close")

    register("drafters", "endless", Endless)
    with Engine(tiny_file, drafters=["endless"], lookup=False, draft_max=2) as engine:
        drafted = engine.generate("fox", max_tokens=30, temperature=0)
        plain = engine.generate("fox", max_tokens=30, temperature=0, draft_max=0)
    assert 0 < drafted.usage.drafted_tokens <= 60
    assert events == ["release", "close"]
    assert len(drafted.tokens) == len(plain.tokens)


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ("lokup", PluginError, "Installed: lookup, lookup-cache, model"),
        ("lookup=3", InputError, "takes no argument"),
        ("model", InputError, "model=PATH"),
    ],
)
def test_a_wrong_choice_of_drafter_is_refused(tiny_file, given, error, cause):
    with pytest.raises(error, match=cause):
        Engine(tiny_file, drafters=[given])


class Failing(Command):
    def execute(self, arguments):
        raise KeyError("lost")


def test_commands_that_fail_or_clash_are_reported(register, capsys):
    register("commands", "odd", Failing)
    assert cli.main(["odd"]) == 1
    assert "The command 'odd' of outsider" in capsys.readouterr().err
    register("commands", "odd", Failing)
    assert cli.main(["odd"]) == 1
    assert "provided more than once" in capsys.readouterr().err
    register("commands", "plugins", Failing)
    assert cli.main(["plugins"]) == 1
    assert "llamaloom has that command already" in capsys.readouterr().out


def test_a_built_in_command_starts_without_looking_for_commands(register):
    register("commands", "odd", Failing)
    assert cli.main(["cache"]) == 0
    assert discovery.installed_plugins.cache_info().misses == 0


class Probe(Route):
    method = "GET"
    path: str = ""

    async def respond(self, context):
        return await context.post(self.path, {}) if self.path else 1 / 0


def client():
    app = Server(ServerOptions(), ModelRegistry([], budget=0)).app
    return TestClient(app, base_url="http://localhost")


@pytest.mark.parametrize("path", ["/health", "/", "/page/x", "/tokenize", "/v1/{name}", "odd"])
def test_a_route_cannot_take_a_path_of_the_servers(register, path):
    register("routes", path, Probe)
    with pytest.warns(LlamaloomWarning, match="is not served.*(that path already|not a fixed)"):
        client()


def test_a_routes_faults_are_its_plugins(register):
    register("routes", "/probe", Probe)
    failed = client().get("/probe")
    assert failed.status_code == 500
    assert "plugin of /probe failed with ZeroDivisionError" in failed.text
    assert "can post only to" in client().get("/probe?path=/lora-adapters").text


def test_two_families_for_one_checkpoint_clash_until_one_is_pinned(register, tiny_folder):
    register("architectures", "a-llama", llama.Model)
    with pytest.raises(PluginError, match=r"'a-llama' of outsider\d+ and 'llama' of llamaloom-"):
        read_checkpoint(tiny_folder, None)
    pinned = discovery.installed_plugins().pinned(["llamaloom-architectures"])
    keys = read_checkpoint(tiny_folder, None, plugins=pinned).metadata
    assert keys["general.architecture"] == "llama"


def test_a_faulty_converter_is_named_only_if_no_other_serves(register, tiny_folder, tmp_path):
    register("tokenizer_converters", "odd", TokenizerConverter)
    assert read_checkpoint(tiny_folder, None).metadata["tokenizer.ggml.model"] == "gpt2"
    (tmp_path / "config.json").write_bytes((tiny_folder / "config.json").read_bytes())
    with pytest.raises(ConversionError, match="The tokenizer converter 'odd' of outsider"):
        read_checkpoint(tmp_path, None, weights=False)


def test_a_familys_quant_rules_come_before_the_general_ones(register):
    class Rules(QuantRules):
        rules: ClassVar = {"down": [("Q4_K_M", "first-2", "Q8_0")], "up": [("Q2_K", "", "Q9")]}

    register("quant_rules", "zebra", Rules)
    shapes = {f"blk.{n}.ffn_{m}.weight": (256, 256) for n in range(3) for m in ("down", "up")}
    keys = {"general.architecture": "zebra", "zebra.block_count": 32}
    types = choose_types(QUANTS["Q4_K_M"], shapes, keys)
    assert [types[f"blk.{n}.ffn_down.weight"].name for n in range(3)] == ["Q8_0", "Q8_0", "Q6_K"]
    with pytest.raises(PluginError, match="names no type: 'Q9'"):
        choose_types(QUANTS["Q2_K"], shapes, keys)
