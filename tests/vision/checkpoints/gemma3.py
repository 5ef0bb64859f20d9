from tests.vision.checkpoints._parts import TEXT, VISION, Family, content, tiny_tokenizer


def _gemma3(transformers, folder):
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    roles |= {"image_token": "<image_soft_token>"}
    tokenizer = tiny_tokenizer(
        transformers, folder, ["<start_of_turn>"], end="<end_of_turn>", **roles
    )
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
        + content("<start_of_image>")
        + "{{ '<end_of_turn>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
    )
    text = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text |= {"query_pre_attn_scalar": 32, "eos_token_id": tokenizer.eos_token_id}
    # Like the real one's, its heads are no multiple of 16.
    vision = {"hidden_size": 48, "image_size": 56, "patch_size": 7, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=TEXT | text,
        vision_config=VISION | vision,
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessorPil(
        size={"height": 56, "width": 56}, image_seq_length=16
    )
    return config, transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)


FAMILIES = {
    "gemma3": Family(
        _gemma3,
        pad="<image_soft_token>",
        bidirectional=True,
        stand_ins={"<image_soft_token>": "<start_of_image>"},
    )
}
