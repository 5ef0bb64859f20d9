"""Remote devices: `ray` joins a Ray cluster, and the other modules relay ggml's RPC.

ggml's RPC client and its server each talk only to a relay of ours.

    ggml's client -- Link ==== network ==== Worker -- ggml's server, in a process of its own

ggml aborts when a connection breaks, waits for ever on a silent one, and serves one client at a
time with no limit on memory. The relays put all of that right without a change to ggml. A worker
also caches weights on disk, and a third relay in the server's process brings in the CPU's kernels.
"""
