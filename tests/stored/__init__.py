"""Files that releases wrote, in a folder for each. They never change: a new format gets a new one.

Binary files are kept in hexadecimal. Their model is made from a formula.
"""

import zlib
from pathlib import Path

import gguf
import numpy as np

TEXT = "a fox and a dog and a fox"
IMAGE = b"P6 2 2 255 " + bytes(range(0, 240, 20))
_WIDTH, _HIDDEN, _TOKENS = 64, 32, 259
_KEYS = {
    "context_length": 128,
    "block_count": 1,
    "embedding_length": _WIDTH,
    "feed_forward_length": _HIDDEN,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
}
_SHAPES = {
    "token_embd": (_TOKENS, _WIDTH),
    "output_norm": (_WIDTH,),
    "blk.0.attn_norm": (_WIDTH,),
    "blk.0.attn_q": (_WIDTH, _WIDTH),
    "blk.0.attn_k": (_WIDTH // 2, _WIDTH),
    "blk.0.attn_v": (_WIDTH // 2, _WIDTH),
    "blk.0.attn_output": (_WIDTH, _WIDTH),
    "blk.0.ffn_norm": (_WIDTH,),
    "blk.0.ffn_gate": (_HIDDEN, _WIDTH),
    "blk.0.ffn_up": (_HIDDEN, _WIDTH),
    "blk.0.ffn_down": (_WIDTH, _HIDDEN),
}


def write_latent_model(path, rank):
    """A DeepSeek whose keys have `rank` values, and 32 that rotate."""
    keys = {
        "attention.key_length": rank + 32,
        "attention.value_length": rank,
        "attention.key_length_mla": 48,
        "attention.value_length_mla": 32,
        "attention.kv_lora_rank": rank,
        "rope.dimension_count": 32,
        "leading_dense_block_count": 1,
        "expert_count": 2,
        "expert_used_count": 1,
        "expert_feed_forward_length": _HIDDEN,
        "expert_shared_count": 0,
    }
    shapes = {name: shape for name, shape in _SHAPES.items() if name[-2:] not in ("_k", "_v")} | {
        "output": (_TOKENS, _WIDTH),
        "blk.0.attn_q": (2 * 48, _WIDTH),
        "blk.0.attn_kv_a_mqa": (rank + 32, _WIDTH),
        "blk.0.attn_kv_a_norm": (rank,),
        "blk.0.attn_k_b": (2, rank, 16),
        "blk.0.attn_v_b": (2, 32, rank),
    }
    write_model(path, "deepseek2", _KEYS | keys, shapes)


def write_mtp_model(path):
    """A dense GLM whose second layer is for MTP."""
    keys = {"block_count": 2, "nextn_predict_layers": 1, "leading_dense_block_count": 2}
    shapes = {n.replace("ffn_norm", "post_attention_norm"): shape for n, shape in _SHAPES.items()}
    shapes |= {name.replace("blk.0", "blk.1"): shape for name, shape in shapes.items()}
    shapes |= {f"blk.1.nextn.{name}": (_WIDTH,) for name in ("enorm", "hnorm")}
    shapes["blk.1.nextn.eh_proj"] = _WIDTH, 2 * _WIDTH
    write_model(path, "glm4moe", _KEYS | keys, shapes)


def write_model(path, architecture="llama", keys=_KEYS, shapes=_SHAPES):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_token_scores([0.0] * _TOKENS)
    _write(writer, shapes)


def _write(writer, shapes):
    for name, shape in shapes.items():
        places = np.arange(np.prod(shape), dtype=np.int64) + zlib.crc32(name.encode()) % 9973
        values = (places**3 % 8191 - 4095) / 8192 + (len(shape) == 1)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32).reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_encoder(path):
    """A vision encoder for that model, which makes 4 tokens of an image."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"image_size": 8, "patch_size": 2, "projector.scale_factor": 2, "block_count": 1}
    sizes |= {"embedding_length": _HIDDEN, "feed_forward_length": _HIDDEN}
    for key, value in (sizes | {"projection_dim": _WIDTH, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for key in "image_mean", "image_std":
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    matrices = "attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"
    shapes = {f"v.blk.0.{name}": (_HIDDEN, _HIDDEN) for name in matrices}
    shapes |= dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"], (_HIDDEN,))
    shapes |= {"v.patch_embd": (_HIDDEN, 3, 2, 2), "v.position_embd": (16, _HIDDEN)}
    shapes |= {"mm.soft_emb_norm": (_HIDDEN,), "mm.input_projection": (_HIDDEN, _WIDTH)}
    _write(writer, shapes)


def unpack(release, folder):
    for file in Path(__file__).with_name(release).iterdir():
        content = bytes.fromhex(file.read_text()) if file.suffix == ".hex" else file.read_bytes()
        (folder / file.name.removesuffix(".hex")).write_bytes(content)
    write_model(folder / "model.gguf")
