"""A worker says which flash attention its devices have."""

import contextlib

from llamaloom.config.options import LoadOptions
from llamaloom.ggml.probes import FlashShape
from llamaloom.ggml.types import F16, TYPES_BY_NAME
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.planning.devices import open_machine

SHAPE = FlashShape(4, 2, 48, 48, F16.id, F16.id, row_lists=True)


def connected(workers):
    return contextlib.closing(open_machine(installed_plugins(), LoadOptions(rpc=workers)))


def test_a_worker_refuses_what_ggml_would_assert_on_and_goes_on(workers):
    with connected(workers) as machine:
        link = machine.links[0]
        for wrong in (
            {"kv_heads": 0},
            {"kv_heads": 3},
            {"head_size": 1 << 31},
            {"key_type": 1000},
            {"value_type": TYPES_BY_NAME["Q8_0"].id},
        ):
            assert link.flashes(0, SHAPE._replace(**wrong)) is False
        assert link.flashes(7, SHAPE) is False
        assert link.flashes(0, SHAPE) is True


def test_ggmls_own_server_is_not_asked_and_gets_no_row_lists(workers, monkeypatch):
    monkeypatch.setattr("llamaloom.remote.protocol.is_relay", lambda _: False)
    with connected(workers) as machine:
        device = next(iter(machine.gpus))
        assert not machine.flashes(device, SHAPE)
        assert machine.flashes(device, SHAPE._replace(row_lists=False))
