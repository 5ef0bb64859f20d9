"""What a worker does about backends that keep state in their tensors, which RPC loses."""

import os

import pytest

from llamaloom.errors import InputError
from llamaloom.ggml.devices import Device
from llamaloom.hookspecs import Backend
from llamaloom.plugins import installed_plugins
from llamaloom.plugins.backends import Started, start_backends
from llamaloom.tools import device_server


class Local(Backend):
    runs_on_workers = False


def test_a_device_that_ggmls_server_cannot_run_is_not_lent(monkeypatch):
    started = start_backends(installed_plugins(), gpus=True)[0]
    started = [one for one in started if one.has_cpu or not one.devices]
    started.append(Started("local", Local(), (Device("Local0", "invented", "gpu"),)))
    monkeypatch.setattr(device_server, "start_backends", lambda *_, **__: (started, []))
    _, [lent], [problem] = device_server.devices_to_lend([])
    assert lent.is_cpu and "cannot run the backend 'local'" in problem
    assert device_server.devices_to_lend(["CPU"])[1:] == ([lent], [])
    with pytest.raises(InputError, match="cannot run the backend 'local'"):
        device_server.devices_to_lend(["Local0"])


def test_a_server_gets_the_environment_that_a_backend_asks_for(monkeypatch):
    monkeypatch.setenv("INVENTED_REORDERING", "1")
    backend = installed_plugins().backends.load("cpu")
    monkeypatch.setattr(backend, "worker_environment", {"INVENTED_REORDERING": "0"})
    device_server.set_environment()
    assert os.environ["INVENTED_REORDERING"] == "0"
