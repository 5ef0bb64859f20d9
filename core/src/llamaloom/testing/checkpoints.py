"""Tiny random checkpoints, written by transformers."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from .libraries import library

VOCAB_SIZE = 320
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = "The quick brown fox jumps over the lazy dog. What is the capital of France? It's Paris."
# fmt: off
_SIZES = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "max_position_embeddings": 1024, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32,
    "query_pre_attn_scalar": 32,
}
# fmt: on
_TABLES = "slope_rate", "query_decay", "key_decay", "diagonal_decay"
"""Tensors that transformers saves, although they follow from the config."""


def tiny_config(model_type: str, **settings: Any) -> Any:
    """transformers' config of that type, with the usual sizes made small, and then `settings`."""
    transformers = library("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model type {model_type!r}. See `model_type` in config.json."
        )
    kind = transformers.CONFIG_MAPPING[model_type]
    usual = kind().to_dict()
    named = {kind.attribute_map.get(name, name): size for name, size in _SIZES.items()}
    sizes = {name: size for name, size in named.items() if name in usual}
    sizes |= {"decoder_start_token_id": 0} if usual.get("is_encoder_decoder") else {}
    try:
        return kind(**sizes | settings)
    except Exception as error:  # Its validators raise errors of their own.
        raise InputError(f"transformers refuses this config of {model_type}: {error}") from error


def save_random_model(config: Any, folder: Path, model_class: str | None) -> Any:
    """With a tokenizer. The result is the model as transformers reads it back."""
    transformers = library("transformers")
    usual = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    kind = getattr(transformers, model_class or usual)
    with library("torch").random.fork_rng():
        library("torch").manual_seed(0)
        model = scramble(getattr(kind, "from_config", kind)(config))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return type(model).from_pretrained(folder, attn_implementation="eager").eval()


def scramble(model: Any) -> Any:
    """The usual weights give even attention, unit norms and no biases, which hide mistakes."""
    torch = library("torch")
    owners = dict(model.named_modules())
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            path, _, own = name.rpartition(".")
            if not weight.is_floating_point():
                if weight.ndim == 2 and not weight.any():  # A table of each token's experts.
                    ranks = torch.rand(len(weight), owners[path].num_experts).argsort()
                    weight.copy_(ranks[:, : weight.shape[1]])
                continue
            if own in _TABLES:
                continue
            if own == "A_log":  # Heads that remember for long, and for short.
                weight.uniform_(-5, 0)
            elif "bias" not in own and (
                "Norm" in type(owners[path]).__name__ or (weight == 1).all()
            ):
                weight += torch.empty_like(weight).uniform_(-0.3, 0.5)  # Some count from 0.
            else:
                weight.normal_(std=0.3 if weight.ndim < 2 else 1.2 * weight.shape[-1] ** -0.5)
        for module in owners.values():
            # Where attention has no scale, training has put it into the queries.
            queries = getattr(module, "q_norm", None) or getattr(module, "q", None)
            if queries and getattr(module, "scaling", 1) == 1:
                queries.weight *= 0.2
    return model.eval()


def save_tokenizer(folder: Path) -> None:
    """GPT-2's kind of tokenizer, with ChatML's control tokens."""
    tokenizers = library("tokenizers")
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
    library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    ).save_pretrained(folder)
