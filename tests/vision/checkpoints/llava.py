from tests.vision.checkpoints._parts import TEXT, VISION, Family, tiny_tokenizer


def _llava(transformers, folder, version=("Llava", "CLIP"), **grids):
    model, image = version
    tokenizer = tiny_tokenizer(transformers, folder, [], end="<|im_end|>", image_token="<image>")
    template = (
        "{% for m in messages %}{% if m.role != 'system' %}{{ m.role.upper() + ': ' }}{% endif %}"
        "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}"
        "{% endfor %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
        "{{ part.text + ' ' }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    images = getattr(transformers, f"{image}ImageProcessorPil")(
        size={"shortest_edge": 35}, crop_size={"height": 35, "width": 35}, **grids
    )
    config = getattr(transformers, f"{model}Config")(
        text_config=TEXT | {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id},
        vision_config=VISION
        | {"model_type": "clip_vision_model", "image_size": 35, "patch_size": 7},
        image_token_index=tokenizer.image_token_id,
        image_seq_length=25,
        **grids,
    )
    return config, getattr(transformers, f"{model}Processor")(
        images, tokenizer, 7, "default", chat_template=template, num_additional_image_tokens=1
    )


def _llava_next(transformers, folder):
    grids = [[35, 70], [70, 35], [70, 70], [35, 105], [35, 35]]
    return _llava(transformers, folder, ("LlavaNext",) * 2, image_grid_pinpoints=grids)


FAMILIES = {
    name: Family(make, unconverted="only its legacy scripts write CLIP")
    for name, make in {"llava": _llava, "llava-next": _llava_next}.items()
}
