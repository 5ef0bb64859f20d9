from tests.vision.checkpoints._parts import TEXT, VISION, Family, tiny_tokenizer
from tests.vision.checkpoints.qwen import LIMITS, chatml, rope

_START, _PAD, _END = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"


def _paddleocr(transformers, folder):
    special = [_START, _END]
    tokenizer = tiny_tokenizer(transformers, folder, special, end="<|im_end|>", image_token=_PAD)
    start, end = tokenizer.convert_tokens_to_ids(special)
    config = transformers.PaddleOCRVLConfig(
        text_config=TEXT | rope([4, 6, 6]) | {"eos_token_id": tokenizer.eos_token_id},
        vision_config=VISION
        | {"image_size": 26, "patch_size": 4, "architectures": ["PaddleOCRVisionModel"]},
        vision_start_token_id=start,
        image_token_id=tokenizer.image_token_id,
        vision_end_token_id=end,
    )
    least, most = LIMITS.values()
    images = transformers.PaddleOCRVLImageProcessorPil(
        size={"shortest_edge": least, "longest_edge": most}, patch_size=4
    )
    images.min_pixels, images.max_pixels = least, most  # As published, for llama.cpp's converter.
    template = chatml(_START + _PAD + _END)
    return config, transformers.PaddleOCRVLProcessor(images, tokenizer, template)


FAMILIES = {"paddleocr": Family(_paddleocr, pad=_PAD, spatial=True)}
