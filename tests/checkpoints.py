"""Tiny random checkpoints that transformers writes, and transformers' answers for them."""

import numpy as np

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 320
_TEXT = "The quick brown fox jumps over the lazy dog. What is the capital of France? It's Paris."


def save_tokenizer(folder):
    """GPT-2's kind of tokenizer, with ChatML's control tokens."""
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,  # As in real models, the embedding has rows to spare.
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    ).save_pretrained(folder)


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


def scramble(model):
    import torch

    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name.lower() and "bias" not in name:
                weight.uniform_(0.7, 1.5)
                # Qwen3.5 adds 1 to these.
                weight -= float("qwen3_5" in model.config.model_type and "linear_" not in name)
            elif name.endswith("A_log"):  # Heads that remember for long, and for short.
                weight.uniform_(-5, 0)
            else:
                weight.normal_(std=0.3 if weight.ndim == 1 else 1.2 * weight.shape[-1] ** -0.5)
    return model.eval()


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].float().numpy()


def relative_error(ours, reference):
    """The worst row's relative L2 distance."""
    distance = np.linalg.norm(ours - reference, axis=-1)
    return float((distance / np.linalg.norm(reference, axis=-1)).max())
