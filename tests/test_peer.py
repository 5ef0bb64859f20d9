"""llama.cpp and llamaloom in one process, each on its own ggml."""

import subprocess
import sys

import numpy as np
import pytest

from tests.checkpoints import relative_error
from tests.models import converted, logits_of

pytestmark = pytest.mark.peer

LOADS = {
    "ours": "import llamaloom; ours = llamaloom.Llama(path, verbose=False)",
    "theirs": "import llama_cpp; theirs = llama_cpp.Llama(path, verbose=False)",
}
ANSWERS = """
for model in (ours, theirs):
    print(model("The capital of France is", max_tokens=2, temperature=0)["choices"][0]["text"])
"""


@pytest.mark.parametrize("order", [("ours", "theirs"), ("theirs", "ours")], ids="-".join)
def test_both_answer_whichever_is_loaded_first(smollm_f16, order):
    script = "\n".join([f"path = {str(smollm_f16)!r}", *map(LOADS.get, order), ANSWERS])
    assert subprocess.check_output([sys.executable, "-c", script]) == b" Paris.\n Paris.\n"


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_a_quantized_file_is_as_close_to_f16_here_as_there(
    smollm_folder, smollm_f16, tmp_path, quant
):
    import llama_cpp

    path = converted(smollm_folder, tmp_path / "model.gguf", quant)
    peer = llama_cpp.Llama(str(path), logits_all=True, verbose=False)
    tokens = peer.tokenize(llama_cpp.Llama.__init__.__doc__.encode())[:128]
    peer.eval(tokens)
    exact = logits_of(smollm_f16, tokens).reshape(1, -1)
    theirs = relative_error(np.reshape(peer.scores[: len(tokens)], (1, -1)), exact)
    assert relative_error(logits_of(path, tokens).reshape(1, -1), exact) < 1.1 * theirs
