from tests.vision.checkpoints._parts import TEXT, VISION, Family, content, tiny_tokenizer


def _idefics3(transformers, folder):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<fake_token_around_image>", "<image>", "<global-img>", *places]
    tokenizer = tiny_tokenizer(transformers, folder, special, end="<end_of_utterance>")
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
        "{{ ':' if m.content is not string and m.content[0].type == 'image' else ': ' }}"
        + content("<image>")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id},
        vision_config=VISION | {"image_size": 32, "patch_size": 4},
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=1,
    )
    return config, transformers.Idefics3Processor(images, tokenizer, 4, chat_template=template)


FAMILIES = {"idefics3": Family(_idefics3)}
