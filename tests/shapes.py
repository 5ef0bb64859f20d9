"""The settings of published models and of tiny ones, for `write_random_model`."""

_COMMON = {"epsilon": 1e-6, "context_length": 262144}
QWEN35_9B = _COMMON | {
    "vocab_size": 248320,
    "layers": 32,
    "width": 4096,
    "hidden_width": 12288,
    "heads": 16,
    "kv_heads": 4,
    "head_size": 256,
    "rope_size": 64,
    "rope_base": 1e7,
    "taps": 4,
    "delta_size": 128,
    "delta_heads": 32,
    "key_heads": 16,
    "delta_width": 4096,
}
TINY_HYBRID = QWEN35_9B | {
    "vocab_size": 320,
    "layers": 4,
    "width": 64,
    "hidden_width": 64,
    "context_length": 8192,
    "heads": 2,
    "kv_heads": 1,
    "head_size": 64,
    "rope_size": 16,
    "delta_size": 32,
    "delta_heads": 4,
    "key_heads": 2,
    "delta_width": 128,
}

_WINDOWED = [layer % 6 != 5 for layer in range(60)]
GEMMA4_31B = _COMMON | {
    "vocab_size": 262144,
    "layers": 60,
    "width": 5376,
    "hidden_width": 21504,
    "heads": 32,
    "kv_heads": [16 if local else 4 for local in _WINDOWED],
    "head_size": 512,
    "window": 1024,
    "windowed": _WINDOWED,
    "window_head_size": 256,
    "window_value_size": 256,
    "rope_base": 1e6,
    "logit_cap": 30.0,
}
GEMMA4_31B_VALUES = {f"blk.{n}.attn_v.weight" for n, local in enumerate(_WINDOWED) if local}
"""Its other layers use their keys as values."""
TINY_WINDOWED = GEMMA4_31B | {
    "vocab_size": 320,
    "layers": 3,
    "width": 64,
    "hidden_width": 64,
    "heads": 2,
    "kv_heads": 2,
    "head_size": 32,
    "window_head_size": 32,
    "window_value_size": 32,
    "window": 128,
    "windowed": [True, True, False],
    "context_length": 8192,
}
