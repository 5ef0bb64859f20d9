"""States of prompts with images."""

import pytest

from llamaloom import Engine, Llama, State
from llamaloom.cli import main
from llamaloom.errors import StateError
from tests.checkpoints import relative_error
from tests.models import with_one_weight_changed
from tests.vision.pictures import noise, png, question
from tests.vision.test_prompts import GREEDY, rows_of

IMAGE = png(noise(61, 43))


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_a_loaded_state_spares_the_encoder_and_gives_the_same_logits(family, seeing, tmp_path):
    """One has sliding windows and bidirectional images, and one recurrent layers and M-RoPE."""
    with seeing(family).engine() as engine:
        engine.save_state(question(IMAGE)).save(tmp_path / "state")
    with seeing(family).engine() as engine:
        _, expected = rows_of(engine, question(IMAGE))
    with seeing(family).engine() as engine:
        tokens = engine.load_state(tmp_path / "state")
        answer, rows = rows_of(engine, question(IMAGE))
        assert answer.usage.cached_tokens == len(tokens) - 1 == answer.usage.prompt_tokens - 1
        assert engine._model.vision_encoder.encodings == 0 and tokens.count(-1) >= 16
        assert relative_error(rows, expected) < 1e-3
        other = engine.chat(question(noise(61, 43, seed=1)), **GREEDY)
        assert other.usage.cached_tokens <= tokens.index(-1)


def test_a_raw_prompt_that_ends_with_an_image_is_saved(seeing, tmp_path):
    pair = seeing("llava")
    with pair.engine() as engine:
        state = engine.save_state("See <image>", images=IMAGE)
    with pair.engine() as engine:
        expected = engine.generate("See <image> now", images=IMAGE, **GREEDY)
    with pair.engine() as engine:
        engine.load_state(State(bytes(state)))
        answer = engine.generate("See <image> now", images=IMAGE, **GREEDY)
    assert (answer.tokens, answer.usage.cached_tokens) == (expected.tokens, state.n_tokens - 1)
    other = with_one_weight_changed(pair.mmproj, tmp_path / "other.gguf")
    with Engine(pair.path, mmproj=other) as engine, pytest.raises(StateError, match="encoder"):
        engine.load_state(state)


def test_llama_saves_its_last_completion_and_never_computes_without_the_image(seeing):
    pair = seeing("qwen2vl")
    with Llama(pair.path, mmproj=pair.mmproj, verbose=False) as llama:
        said = llama.create_chat_completion(question(IMAGE), **GREEDY)
        llama._model.loop.forget()  # So that saving has to encode the image again.
        state = llama.save_state()
    with Llama(pair.path, mmproj=pair.mmproj, verbose=False) as llama:
        llama.load_state(state)
        assert llama.save_state().input_ids.tolist() == state.input_ids.tolist()
        assert llama.create_chat_completion(question(IMAGE), **GREEDY)["choices"] == said["choices"]
        assert llama._model.vision_encoder.encodings == 0
        llama.load_state(state)
        llama._model.loop.forget()
        with pytest.raises(StateError, match="does not hold its images"):
            llama.save_state()
        llama.reset()
        assert llama.save_state().n_tokens == 0


def test_the_commands_prompt_cache_keeps_an_image(seeing, tmp_path, capsys):
    pair, image = seeing("qwen2vl"), tmp_path / "image.png"
    image.write_bytes(IMAGE)
    flags = ["-m", pair.path, "--mmproj", pair.mmproj, "--prompt-cache", tmp_path / "state"]
    command = ["run", *map(str, flags), "--temp", "0", "-n", "4", "-f", str(tmp_path / "prompt")]
    (tmp_path / "prompt").write_text("What?")
    outputs = []
    for _ in range(2):
        assert main([*command, "--image", str(image)]) == 0
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out
    assert "prompt: 1 token" in outputs[1].err and "prompt: 1 token" not in outputs[0].err
    (tmp_path / "prompt").write_text("")
    assert main(command) == 1 and "has images" in capsys.readouterr().err
