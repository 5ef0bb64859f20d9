"""Tiny random checkpoints that transformers writes, and transformers' answers for them."""

import numpy as np

from llamaloom.testing.checkpoints import CHATML, VOCAB_SIZE, save_tokenizer, scramble

__all__ = ["CHATML", "VOCAB_SIZE", "save_tokenizer"]


def save_checkpoint(folder, model_type="llama", *, max_shard_size="1GB", **settings):
    """Save a random model with a tokenizer, and return the model.

    transformers' own initial weights give almost uniform attention, unit norms and zero biases,
    which would hide most mistakes.
    """
    import torch
    import transformers

    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
    torch.manual_seed(0)
    model = scramble(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    return model


def save_hybrid(folder, **settings):
    """Qwen3.5, with two value heads for each key head."""
    hybrid = {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return save_checkpoint(folder, "qwen3_5_text", **hybrid | settings)


def save_bert(folder, kind="BertModel", **settings):
    import torch
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fox", ".", "?", *letters]
    words += ["##" + letter for letter in letters]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 64}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=2, num_attention_heads=4, **sizes | settings
    )
    torch.manual_seed(0)
    model = scramble(getattr(transformers, kind)(config))
    model.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].float().numpy()


def relative_error(ours, reference):
    """The worst row's relative L2 distance."""
    distance = np.linalg.norm(ours - reference, axis=-1)
    return float((distance / np.linalg.norm(reference, axis=-1)).max())
