"""Encoders for embeddings, most of them made from a decoder or an encoder-decoder."""

from . import Case, CustomCase
from .encoders import NOMIC, T5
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
    "nomic-bert-moe": CustomCase(
        "nomic-bert-moe",
        NOMIC
        | {"architectures": ["NomicBertModel"], "activation_function": "gelu"}
        | {"n_embd": 128, "n_inner": 64, "n_layer": 2, "n_head": 4, "layer_norm_epsilon": 1e-5}
        | {"num_experts": 8, "moe_top_k": 2, "moe_every_n_layers": 2, "rotary_emb_base": 10000}
        | dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), True),
        {
            "embeddings.word_embeddings.weight": (320, 128),
            "embeddings.token_type_embeddings.weight": (2, 128),
            "emb_ln.{weight,bias}": (128,),
            "encoder.layers.{0,1}.norm{1,2}.{weight,bias}": (128,),
            "encoder.layers.{0,1}.attn.Wqkv.weight": (384, 128),
            "encoder.layers.{0,1}.attn.Wqkv.bias": (384,),
            "encoder.layers.{0,1}.attn.out_proj.weight": (128, 128),
            "encoder.layers.{0.attn.out_proj,1.attn.out_proj,0.mlp.fc2}.bias": (128,),
            "encoder.layers.0.mlp.fc1.weight": (64, 128),
            "encoder.layers.0.mlp.fc1.bias": (64,),
            "encoder.layers.0.mlp.fc2.weight": (128, 64),
            "encoder.layers.1.mlp.router.layer.weight": (8, 128),
            "encoder.layers.1.mlp.experts.mlp.w{1,2}": (512, 128),
            "encoder.layers.1.mlp.experts.bias": (0,),  # It may have no value but 0.
        },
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
