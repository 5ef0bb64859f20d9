import json
from pydoc_data.topics import topics

import numpy as np

from tests.cli import llamaloom

TEXT = topics["objects"][:2000]
OTHER_TEXT = topics["execmodel"][:2000]


def as_json(*arguments):
    done = llamaloom(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def types_of(written):
    return {tensor.name: tensor.type for tensor in written.tensors}


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
