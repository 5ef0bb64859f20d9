import logging
import time

import pytest

from llamaloom.ggml import library


def test_an_interrupt_within_ggmls_log_callback_is_not_lost(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(logging.Logger, "debug", interrupted)
    with pytest.raises(KeyboardInterrupt):
        library._log_callback(library.lib.GGML_LOG_LEVEL_WARN, b"a message", library.ffi.NULL)
        for _ in range(300):
            time.sleep(0.1)
