"""`llamaloom count-tokens`."""

from pathlib import Path

from llamaloom import Llama
from llamaloom.hookspecs import Command


class CountTokens(Command):
    """Count the tokens in each of some files."""

    def add_arguments(self, parser):
        parser.add_argument("-m", "--model", required=True, help="a GGUF file or a checkpoint")
        parser.add_argument("files", nargs="+", type=Path)

    def execute(self, arguments):
        with Llama(arguments.model, vocab_only=True, verbose=False) as model:
            for file in arguments.files:
                print(len(model.tokenize(file.read_bytes(), add_bos=False)), file)
        return 0
