"""Fuzzers for the files and texts that llamaloom reads: `python -m fuzz --help`.

A target is a module of `fuzz.targets` whose name has no leading underscore. It defines:

    def seeds(folder: Path) -> Iterable[bytes]     sound inputs to start from
    def run(data: bytes, folder: Path) -> None     gives one input to llamaloom

`folder` is a scratch folder that lasts for the whole run. `seeds` is called before any `run`.
`run` may raise a `LlamaloomError`. Any other exception is a finding, as is a crash, or an input
that takes too much time or memory. A target may also define:

    MAX_BYTES = 4096     the longest input to try, if the seeds are not longer
    WORDS = [b"..."]     pieces that the format is made of
    FORKED = True        for inputs that reach ggml: atheris mutates nothing, and the `seeds`,
                         which may be endless, run in forks. `seeds` must leave no thread.
"""
