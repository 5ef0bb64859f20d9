"""The link's record of a worker's graphs, against a model of ggml's client and server."""

import random

from llamaloom.remote import protocol
from llamaloom.remote.graphs import GRAPH_ID, RemoteGraphs


def test_the_server_always_runs_the_graph_that_the_client_means(monkeypatch):
    monkeypatch.setattr("llamaloom.remote.graphs._MAX_HELD_BYTES", 4000)
    choose, stored, ran, uploads = random.Random(0), {}, [], []

    def server(command, body):
        _, uid = GRAPH_ID.unpack_from(body)
        if command == protocol.COMPUTE:
            stored[uid] = body[GRAPH_ID.size :]
            uploads.append(uid)
        ran.append(stored[uid])

    graphs, known = RemoteGraphs(0, server), {}
    for uid in range(1, 6000):
        if (event := choose.random()) < 0.01:  # A buffer is freed.
            stored.update(dict.fromkeys(stored))
            graphs.dropped()
        if event < 0.5 or not known:
            if len(known) >= 1024:
                known.clear()
            meant = known[uid] = choose.randbytes(choose.randrange(100, 300))
            graphs.compute(uid, meant)
        else:
            old = choose.choice(list(known))
            graphs.recompute(old)
            meant, count = known[old], len(uploads)
            graphs.recompute(old)
            assert len(uploads) == count
        assert ran[-1] == meant
    assert len(stored) <= 40
