"""The files of LLaVA 1.6 and Moondream 2, which only older scripts write, and their handlers."""

import numpy as np
import pytest

from llamaloom import llama_cpp
from llamaloom.llama_cpp.llama_chat_format import Llava16ChatHandler, MoondreamChatHandler
from tests.vision.checkpoints import WIDTH
from tests.vision.encoding import distance, encoded, opened, tiny
from tests.vision.pictures import data_url, noise
from tests.vision.test_encoders import CLOSE, IMAGE, _swapped, expected, rewritten

_OURS = "feature_layer", "image_aspect_ratio", "image_resize_algo", "projector.scale_factor"
LEGACY = {f"clip.vision.{key}": None for key in _OURS} | {"clip.has_llava_projector": True}


@pytest.mark.parametrize("newline", ["model.image_newline", None])
def test_older_files_of_llava_16_have_their_newline_elsewhere_or_none(newline, tmp_path):
    def legacy(tensors):
        values = tensors.pop("v.image_newline")
        return _swapped(tensors | ({newline: values} if newline else {}))

    wanted = expected("llava-next")
    if not newline:
        own = tiny("llava-next").model.model.image_newline.detach().numpy()
        wanted = wanted[(wanted != own).any(axis=1)]
    with opened(rewritten("llava-next", tmp_path / "m", keys=LEGACY, change=legacy)) as projector:
        assert distance(encoded(projector, IMAGE), wanted) < CLOSE


def test_moondreams_file_is_siglip_with_its_last_layer_twice_and_a_wide_mlp(tmp_path):
    import torch

    tower, random = tiny("gemma3").model.model.vision_tower, np.random.default_rng(0)
    shapes = {"0.weight": (160, 48), "0.bias": (160,), "2.weight": (WIDTH, 160), "2.bias": (WIDTH,)}
    mlp = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}

    def moondream(tensors):
        own = {name: values for name, values in tensors.items() if name.startswith("v.")}
        own |= {n.replace("blk.2.", "blk.3."): t for n, t in own.items() if "blk.2." in n}
        own["v.position_embd.weight"] = own["v.position_embd.weight"][None]
        return _swapped(own) | {f"mm.{name}": values for name, values in mlp.items()}

    keys = LEGACY | {"clip.projector_type": "mlp", "clip.vision.block_count": 4}
    pixels = tiny("gemma3").processor.image_processor(IMAGE, resample=3, return_tensors="pt")
    with torch.no_grad():
        x = tower(pixels["pixel_values"]).last_hidden_state[0]
        x = torch.nn.functional.gelu(
            torch.tensor(x.numpy() @ mlp["0.weight"].T + mlp["0.bias"]), approximate="tanh"
        )
    wanted = x.numpy() @ mlp["2.weight"].T + mlp["2.bias"]
    with opened(rewritten("gemma3", tmp_path / "m", keys=keys, change=moondream)) as projector:
        assert distance(encoded(projector, IMAGE), wanted) < CLOSE


@pytest.mark.parametrize(
    ("handler", "prompt"),
    [
        (Llava16ChatHandler, "Be brief.<image>\nWhat?A fox.Why?Answer:"),
        (
            MoondreamChatHandler,
            "<image>\n\nQuestion: What?\n\nAnswer:A fox.\n\nQuestion: Why?\n\nAnswer:",
        ),
    ],
)
def test_the_drop_ins_handlers_put_images_first(handler, prompt, seeing):
    pair, image = seeing("llava-next"), noise(40, 40)
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": data_url(image)}]
    turns = ("system", "Be brief."), ("user", parts), ("assistant", "A fox."), ("user", "Why?")
    messages = [{"role": role, "content": content} for role, content in turns]
    messages = messages if handler.DEFAULT_SYSTEM_MESSAGE else messages[1:]
    options = {"temperature": 0, "max_tokens": 6}
    with pair.engine() as engine:
        wanted = engine.generate(prompt, images=image, **options)
    with llama_cpp.Llama(pair.path, chat_handler=handler(str(pair.mmproj))) as llama:
        reply = llama.create_chat_completion(messages, **options)
    assert reply["usage"]["prompt_tokens"] == wanted.usage.prompt_tokens
    assert reply["choices"][0]["message"]["content"] == wanted.text
