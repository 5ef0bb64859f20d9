"""Tiny random models that see images, each with its family's processor and kind of template.

Every public module here has `FAMILIES`, from names to `Family`.
"""

import importlib
import json
import pkgutil
import re

from llamaloom.testing.checkpoints import scramble
from tests.vision.checkpoints._parts import WIDTH as WIDTH

FAMILIES = {
    name: family
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
    for name, family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES.items()
}
A_FEW = ("idefics3", "llava", "gemma3", "qwen3vl")
"""For tests of what all families share: tiles, a crop, bidirectional attention and M-RoPE."""


def tiny_vision_checkpoint(family, folder):
    """Save it in `folder`, and return transformers' (model, processor) as read back from there."""
    import torch
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    config, processor = FAMILIES[family].make(transformers, folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        bounds = {n: one.fill_(1) for n, one in model.named_buffers() if one.isinf().all()}
        scramble(model)
        for name, bound in bounds.items():  # Those of Gemma 4's clipped layers.
            bound *= -1.5 if name.endswith("_min") else 1.5
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "idefics3":  # As SmolVLM has it.
        (folder / "chat_template.jinja").unlink()
        template = {"chat_template": processor.chat_template}
        (folder / "chat_template.json").write_text(json.dumps(template))
    model = type(model).from_pretrained(folder, attn_implementation="eager").eval()
    FAMILIES[family].correct(model)
    return model, processor


def features(model, processor, image, **settings):
    """What transformers makes of an image: its embeddings, and the text that stands for it."""
    import torch

    turn = {"role": "user", "content": [{"type": "image"}]}
    inputs = processor(
        text=processor.apply_chat_template([turn]), images=[image], return_tensors="pt", **settings
    )
    pixels = {name: one for name, one in inputs.items() if re.match("pixel|image|spatial", name)}
    if gap := getattr(processor, "image_break_token_id", None):  # Pixtral fails on a lone token.
        pixels = {name: torch.cat([one, one]) for name, one in pixels.items()}
    with torch.no_grad():
        result = model.model.get_image_features(**pixels)
    levels = [result.pooler_output, *getattr(result, "deepstack_features", ())]
    rows = [torch.cat([one.reshape(-1, one.shape[-1]) for one in level]) for level in levels]
    rows, tokens = torch.cat(rows, dim=1).numpy(), inputs["input_ids"][0]
    if gap:  # Its tile includes these.
        within = tokens[(tokens == gap) | (tokens == processor.image_token_id)]
        own, rows = rows, model.get_input_embeddings()(within).detach().numpy()
        rows[(within != gap).numpy()] = own[: len(own) // 2]
        tokens[tokens == gap] = processor.image_token_id
    return rows, processor.decode(tokens)
