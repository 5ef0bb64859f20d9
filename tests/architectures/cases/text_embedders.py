"""Encoders for embeddings, most of them made from a decoder or an encoder-decoder."""

from . import Case, CustomCase
from .encoders import T5
from .llama_variants import LLAMA3, SIZES, llama_shapes

BERT = {
    "hidden_size": 192,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 1024,
    "layer_norm_eps": 1e-5,
}

CASES = {
    "llama without a head": Case("llama", "llama", {"tie_word_embeddings": True}, "LlamaModel"),
    "eurobert": Case(
        "eurobert", "eurobert", {"mask_token_id": 3, "classifier_pooling": "mean"}, "EuroBertModel"
    ),
    "llama-embed": CustomCase(
        "llama-embed",
        SIZES | LLAMA3 | {"architectures": ["LlamaBidirectionalModel"]},
        {name.removeprefix("model."): shape for name, shape in llama_shapes().items()},
    ),
    "t5encoder": Case("t5encoder", "t5", T5 | {"is_encoder_decoder": False}, "T5EncoderModel"),
    "mt5": Case(
        "t5", "mt5", T5, unconverted="transformers ties its output, unlike any published model's"
    ),
    "jina-bert-v2": CustomCase(
        "jina-bert-v2",
        BERT | {"architectures": ["JinaBertForMaskedLM"], "feed_forward_type": "geglu"},
        {
            "embeddings.word_embeddings.weight": (320, 192),
            "embeddings.token_type_embeddings.weight": (2, 192),
            "embeddings.LayerNorm.{weight,bias}": (192,),
            "encoder.layer.{0,1}.attention.{self.query,self.key,self.value}.weight": (192, 192),
            "encoder.layer.{0,1}.attention.{self.query,self.key,self.value}.bias": (192,),
            "encoder.layer.{0,1}.{attention.output.dense,mlp.gated_layers}.weight": (192, 192),
            "encoder.layer.{0,1}.{attention.output.dense,mlp.wo}.bias": (192,),
            "encoder.layer.{0,1}.{attention.output.LayerNorm,mlp.layernorm}.{weight,bias}": (192,),
            "encoder.layer.{0,1}.mlp.wo.weight": (192, 96),
        },
    ),
    "jina-bert-v3": Case(
        "jina-bert-v3",
        "jina_embeddings_v3",
        {},
        "JinaEmbeddingsV3Model",
        published={"architectures": ["XLMRobertaModel"], "lora_adaptations": ["retrieval"]},
    ),
}
