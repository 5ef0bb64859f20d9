"""Encoders and encoder-decoders."""

from . import Case
from .gemma import GEMMA3

T5 = {"d_ff": 96, "d_kv": 32, "decoder_start_token_id": 0}
RANKS = {"num_labels": 3}
DEEPER = "it takes no more layers in the decoder than in the encoder"
MODERN_BERT = {"layer_norm_eps": 1e-5}
NOMIC = (
    {"n_positions": 8192, "activation_function": "swiglu", "causal": False}
    | dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
    | {"rotary_emb_fraction": 1, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
)

CASES = {
    "bert": Case("bert", "bert", RANKS, "BertForSequenceClassification"),
    "xlm-roberta": Case(
        "bert", "xlm-roberta", RANKS | {"type_vocab_size": 1}, "XLMRobertaForSequenceClassification"
    ),
    "nomic-bert": Case("nomic-bert", "nomic_bert", {}, "NomicBertModel", published=NOMIC),
    "modern-bert": Case(
        "modern-bert",
        "modernbert",
        {"local_attention": 32, "num_hidden_layers": 4},
        "ModernBertModel",
        published=MODERN_BERT,
    ),
    "modern-bert, ranking": Case(
        "modern-bert",
        "modernbert",
        RANKS | {"local_attention": 32, "classifier_pooling": "mean"},
        "ModernBertForSequenceClassification",
        published=MODERN_BERT,
    ),
    "gemma-embedding": Case(
        "gemma-embedding",
        "gemma3_text",
        GEMMA3 | {"use_bidirectional_attention": True},
        "Gemma3TextModel",
    ),
    "t5": Case("t5", "t5", T5, unlike="it does not scale a tied output"),
    "t5 with a deeper decoder": Case(
        "t5", "t5", T5 | {"num_decoder_layers": 3}, unlike=DEEPER, unconverted=DEEPER
    ),
    "flan-t5": Case(
        "t5",
        "t5",
        T5
        | {
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
        },
        unconverted="transformers saves no output matrix, as the published checkpoints have",
    ),
}
