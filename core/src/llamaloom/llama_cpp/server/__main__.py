"""`python -m llamaloom.llama_cpp.server`."""

import os
import signal
import sys
import warnings

from ...cli import say, serve
from ...errors import LlamaloomError
from ...server.registry import ModelRegistry
from ._settings import read_settings
from ._translation import model_specs, server_options


def main() -> int:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        server, models = read_settings(sys.argv[1:], os.environ)
        options, specs = server_options(server), model_specs(models)
        serve.start_log(verbose=any(model.verbose for model in models))
        # As in the original, one model is loaded at a time.
        serve.run_server(options, ModelRegistry(specs, budget=None, most=1))
    except LlamaloomError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
