"""The counterpart of `python -m llama_cpp.server`: its settings, on llamaloom's server."""
