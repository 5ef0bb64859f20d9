"""What every backend must pass: `pytest tests/conformance --device NAME[,NAME...]`.

The CPU is the reference, and other tests hold it against transformers. With no --device, the suite
runs on two RPC workers. It needs pytest, and skips what needs a download or torch if it must.
"""
