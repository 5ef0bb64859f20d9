"""Tiny random models that see images, each with its family's processor and kind of template."""

import json
from unittest import mock

from llamaloom.testing.checkpoints import save_tokenizer, scramble

FAMILIES = ("idefics3", "llava", "gemma3", "qwen3vl")
WIDTH = 128
_ROWS = 384
# fmt: off
_TEXT = {
    "vocab_size": _ROWS, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "max_position_embeddings": 2048, "bos_token_id": 0, "pad_token_id": 1,
}
_VISION = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2,
}
# fmt: on


def tiny_vision_checkpoint(family, folder):
    """Save it in `folder`, and return transformers' (model, processor) as read back from there."""
    import torch
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    config, processor = _MAKERS[family](transformers, folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = scramble(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family == "idefics3":  # As SmolVLM has it.
        (folder / "chat_template.jinja").unlink()
        template = {"chat_template": processor.chat_template}
        (folder / "chat_template.json").write_text(json.dumps(template))
    return type(model).from_pretrained(folder, attn_implementation="eager").eval(), processor


def _tokenizer(transformers, folder, special, *, end, **roles):
    save_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token="<|endoftext|>",
        eos_token=end,
        pad_token="<|endoftext|>",
        additional_special_tokens=[*special, *roles.values()],
        model_specific_special_tokens=roles,
    )


def _content(image):
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}"
    )


def _idefics3(transformers, folder):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<fake_token_around_image>", "<image>", "<global-img>", *places]
    tokenizer = _tokenizer(transformers, folder, special, end="<end_of_utterance>")
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
        "{{ ':' if m.content is not string and m.content[0].type == 'image' else ': ' }}"
        + _content("<image>")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id},
        vision_config=_VISION | {"image_size": 32, "patch_size": 4},
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=1,
    )
    return config, transformers.Idefics3Processor(images, tokenizer, 4, chat_template=template)


def _llava(transformers, folder):
    tokenizer = _tokenizer(transformers, folder, [], end="<|im_end|>", image_token="<image>")
    template = (
        "{% for m in messages %}{% if m.role != 'system' %}{{ m.role.upper() + ': ' }}{% endif %}"
        "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}"
        "{% endfor %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
        "{{ part.text + ' ' }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 35}, crop_size={"height": 35, "width": 35}
    )
    config = transformers.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id},
        vision_config=_VISION
        | {"model_type": "clip_vision_model", "image_size": 35, "patch_size": 7},
        image_token_index=tokenizer.image_token_id,
        image_seq_length=25,
    )
    return config, transformers.LlavaProcessor(
        images, tokenizer, 7, "default", chat_template=template, num_additional_image_tokens=1
    )


def _gemma3(transformers, folder):
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    roles |= {"image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(transformers, folder, ["<start_of_turn>"], end="<end_of_turn>", **roles)
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
        + _content("<start_of_image>")
        + "{{ '<end_of_turn>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
    )
    text = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text |= {"query_pre_attn_scalar": 32, "eos_token_id": tokenizer.eos_token_id}
    # Like the real one's, its heads are no multiple of 16.
    vision = {"hidden_size": 48, "image_size": 56, "patch_size": 7, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=_TEXT | text,
        vision_config=_VISION | vision,
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    return config, transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)


def _qwen3vl(transformers, folder):
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = _tokenizer(transformers, folder, special, end="<|im_end|>")
    start, pad, end, video = tokenizer.convert_tokens_to_ids(special)
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        + _content("".join(special[:3]))
        + "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    rope = {"rope_type": "default", "rope_theta": 1e4}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    # fmt: off
    vision = {
        "hidden_size": 64, "intermediate_size": 96, "depth": 4, "num_heads": 2, "patch_size": 4,
        "out_hidden_size": WIDTH, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2],
    }
    # fmt: on
    config = transformers.Qwen3VLConfig(
        text_config=_TEXT | {"rope_parameters": rope, "eos_token_id": tokenizer.eos_token_id},
        vision_config=vision,
        vision_start_token_id=start,
        image_token_id=pad,
        vision_end_token_id=end,
        video_token_id=video,
    )
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 4 * 64, "longest_edge": 48 * 64},
        patch_size=4,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )

    class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
        """Without the processor of videos, which needs torchvision."""

        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

        def __init__(self):
            with mock.patch.object(transformers.ProcessorMixin, "__init__", return_value=None):
                super().__init__(images, tokenizer)
            transformers.ProcessorMixin.__init__(self, images, tokenizer, chat_template=template)

    return config, Qwen3VLProcessor()


_MAKERS = dict(zip(FAMILIES, (_idefics3, _llava, _gemma3, _qwen3vl), strict=True))


def features(model, processor, image):
    """What transformers makes of an image: its embeddings, and the text that stands for it."""
    import torch

    turn = {"role": "user", "content": [{"type": "image"}]}
    inputs = processor(
        text=processor.apply_chat_template([turn]), images=[image], return_tensors="pt"
    )
    grid = {name: inputs[name] for name in inputs.keys() & {"image_grid_thw"}}
    with torch.no_grad():
        result = model.model.get_image_features(inputs["pixel_values"], **grid)
    levels = [result.pooler_output, *getattr(result, "deepstack_features", ())]
    rows = [torch.cat([one.reshape(-1, one.shape[-1]) for one in level]) for level in levels]
    return torch.cat(rows, dim=1).numpy(), processor.decode(inputs["input_ids"][0])
