"""With SmolVLM's weights."""

import pytest

from benchmarks.vision import MODEL
from llamaloom.hub import find_projector
from tests.vision.checkpoints import features
from tests.vision.encoding import distance, encoded, opened, picture


@pytest.mark.weights
def test_smolvlm_gives_transformers_embeddings():
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    image = picture(451, 100)  # Five tiles.
    wanted, _ = features(model.eval(), processor, image)
    with opened(find_projector(f"{MODEL}:F16"), options={"n_threads": 2}) as projector:
        assert distance(encoded(projector, image), wanted) < 1e-2
