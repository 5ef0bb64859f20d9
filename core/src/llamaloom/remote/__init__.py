"""Other machines. `ray` joins a cluster, and the rest is for RPC.

That is the network between ggml's RPC client and its server. Each talks only to a relay of ours.

    ggml's client -- Link ==== network ==== Worker -- ggml's server, in a process of its own

ggml aborts when a connection breaks, waits for ever on a silent one, and serves one client at a
time with no limit on memory. The relays put all of that right without a change to ggml.
"""
