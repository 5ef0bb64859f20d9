"""LoRA adapters for tests: as peft saves them, and as the gguf package writes them."""

import copy
import warnings

import gguf
import numpy as np

from tests.models import finish

LORA_KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}


def make_peft_adapter(base, folder, *, seed=0, strength=0.3, **settings):
    """Save a random adapter in `folder`, and return peft's model, whose logits are the reference.

    `base` is a model of transformers, which is left as it is, or the folder of one. `settings` are
    those of LoraConfig. Each weight changes by about `strength` times its size.
    """
    import peft
    import torch
    import transformers

    if isinstance(base, torch.nn.Module):
        model = copy.deepcopy(base)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(), torch.random.fork_rng(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config)
        for name, weight in adapted.named_parameters():
            if ".lora_A." in name:
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif ".lora_embedding_A." in name:
                weight.normal_(std=0.1)
            elif ".lora_B." in name or ".lora_embedding_B." in name:
                weight.normal_(std=strength * config.r**0.5 / (config.lora_alpha or 1))
        adapted.save_pretrained(folder)
    return adapted.eval()


def write_tensors(path, architecture, tensors, keys=None):
    """A tensor is an array, or its bytes by row and their type. A key of None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def read_tensors(path):
    """As float32, unless they are ids."""
    return {
        tensor.name: np.array(tensor.data)
        if tensor.tensor_type.name == "I32"
        else np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        for tensor in gguf.GGUFReader(path).tensors
    }
